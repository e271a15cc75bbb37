"""`runs`, `state` and `transcript`."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Unpack

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.filters import RunFilters
from firstcause.api.cli.indexing import catch_up
from firstcause.api.cli.next_steps import print_next
from firstcause.api.cli.options import Labels, Limit, RunId, labels_of
from firstcause.api.cli.output import Part, Span, clock_time
from firstcause.projections.providers import FORMATS, provider_of_format
from firstcause.projections.run.views import RunSummary, State

Provider: Any = Literal[FORMATS]


def runs(
    cli: Cli,
    waiting: Annotated[bool, typer.Option("--waiting", help="That wait for a decision.")] = False,
    abandoned: Annotated[bool, typer.Option("--abandoned", help="Whose worker died or froze.")] = False,
    needs_person: Annotated[
        bool, typer.Option("--needs-person", help="With a call to decide or a write to settle.")
    ] = False,
    ready: Annotated[bool, typer.Option("--ready", help="That a worker could take now.")] = False,
    interrupted: Annotated[
        bool, typer.Option("--interrupted", help="Stopped by Ctrl-C or a cancelled task.")
    ] = False,
    with_first_cause: Annotated[
        bool, typer.Option("--with-first-cause", help="That have a first cause.")
    ] = False,
    label: Labels = None,
    newest: Annotated[bool, typer.Option("--newest", help="Newest first.")] = False,
    limit: Limit = None,
    **filters: Unpack[RunFilters],
) -> None:
    """List runs, oldest first."""
    if waiting:
        if (status := filters["status"]) not in (None, "waiting"):
            raise typer.BadParameter(f"a run that is {status} does not wait", param_hint="--waiting")
        filters["status"] = "waiting"
    labels = labels_of(label)
    if filters["tool"]:
        catch_up(cli, "requested_calls")
    if with_first_cause:
        catch_up(cli, "first_causes")
    found = cli.open().runs(
        ready=ready,
        interrupted=interrupted,
        abandoned=abandoned,
        needs_person=needs_person,
        with_first_cause=with_first_cause,
        labels=labels,
        newest_first=newest,
        **filters,
    )

    def readable(found: Iterable[RunSummary]) -> None:
        if not cli.out.table(("run", "status", "step", "errors", "started", "agent"), map(_row, found)):
            cli.err.line("No run matches.")

    cli.print_all(itertools.islice(found, limit), readable)


def _row(run: RunSummary) -> list[Part]:
    return [
        Span(run.run_id, "name"),
        Span(narration.status_words(run), narration.status_tone(run)),
        str(run.step),
        Span(str(run.errors), "bad" if run.errors else "dim"),
        clock_time(run.started_at),
        run.agent or "",
    ]


def state(
    cli: Cli,
    run: RunId,
    at_seq: Annotated[
        int | None, typer.Option("--at-seq", min=1, metavar="SEQ", help="As it was just after this event.")
    ] = None,
) -> None:
    """Show where a run stands, and what a worker that takes over must do."""
    store = cli.open()

    def readable(state: State) -> None:
        now = store.run(run) if at_seq is None else None
        print_heading(cli, now or state)
        usage = state.usage
        cli.out.fields(
            [
                ("agent", state.agent),
                ("mode", state.mode),
                ("step", str(state.step)),
                ("events", f"{state.seq:,}"),
                ("epoch", str(state.epoch) if state.epoch else None),
                ("worker", now.worker if now else None),
                ("deadline", clock_time(state.deadline) if state.deadline else None),
                ("stop reason", state.stop_reason if now else None),
                (
                    "tokens",
                    f"{usage.input_tokens:,} in, {usage.output_tokens:,} out" if usage.total_tokens else None,
                ),
                *(("next", narration.next_words(each)) for each in state.next if not now),
            ],
            indent="  ",
        )
        if now:
            print_next(cli, store, now, state)

    cli.print(store.state(run, at_seq), readable)


def print_heading(cli: Cli, run: RunSummary | State) -> None:
    status = Span(narration.status_words(run), narration.status_tone(run))
    cli.out.line(Span("Run ", "bold"), Span(run.run_id, "name"), ": ", status)


def transcript(
    cli: Cli,
    run: RunId,
    format: Annotated[Provider, typer.Option(help="Whose request format.")] = "openai",
    last_steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last steps.")] = None,
) -> None:
    """Print a run's history as a provider takes it. Exact, so credentials in it are not masked."""
    fields = cli.open().transcript(run, format, last_steps=last_steps)
    cli.out.json(provider_of_format(format).with_base64(fields), indented=not cli.json)
