"""`search`."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Any, Unpack

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.filters import RunFilters
from firstcause.api.cli.options import Labels, Limit, labels_of, text_option
from firstcause.api.cli.output import Span, clock_time
from firstcause.api.cli.progress import progress
from firstcause.projections.search import Hit


def search(
    cli: Cli,
    text: Annotated[list[str], typer.Argument(metavar="TEXT", help="A word, a phrase or an identifier.")],
    run: Annotated[str | None, text_option("--run", "Only in this run.", "RUN")] = None,
    phrase: Annotated[bool, typer.Option("--phrase", help="Only these words in this order.")] = False,
    is_id: Annotated[bool, typer.Option("--id", help="The text is an event's or an operation's id.")] = False,
    label: Labels = None,
    newest: Annotated[bool, typer.Option("--newest", help="Newest first.")] = False,
    limit: Limit = None,
    **filters: Unpack[RunFilters],
) -> None:
    """Find text in messages, arguments, results and errors."""
    chosen: dict[str, Any] = {"run_id": run, "labels": labels_of(label), "newest_first": newest, **filters}
    store = cli.open()
    if run is not None:
        store.run(run)
    with progress(cli.err, "Indexing", "events") as report:
        hits = store.search(" ".join(text), on_progress=report, phrase=phrase, is_id=is_id, **chosen)
        first = list(itertools.islice(hits, 1))

    def readable(found: Iterable[Hit]) -> None:
        for hit in found:
            lead = [
                Span(clock_time(hit.at) + "  ", "dim"),
                Span(f"{hit.run_id}  ", "name"),
                Span(f"#{hit.seq:<3} ", "dim"),
                Span(f"{hit.type:<18} "),
            ]
            cli.out.wrapped(lead, hit.snippet, hang="    ")
        if not first:
            cli.err.line("No event holds that text.")

    cli.print_all(itertools.islice(itertools.chain(first, hits), limit), readable)
