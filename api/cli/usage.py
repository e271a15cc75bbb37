"""`usage`: tokens and cost across runs, or in one."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.indexing import catch_up
from firstcause.api.cli.options import Labels, Since, Until, labels_of, text_option
from firstcause.api.cli.output import Part, Span, clock_time
from firstcause.eventstore.queries import checked
from firstcause.projections.usage.views import KEYS, RunUsage, Spent, UsageQuery, UsageRow

_HEADINGS = ("requests", "failed", "input", "cached", "output", "reasoning", "cost")


def usage(
    cli: Cli,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Without one: across all runs.")] = None,
    by: Annotated[
        list[str] | None,
        text_option("--by", f"Any of {', '.join(KEYS)} and label:KEY, with commas between.", "KEYS"),
    ] = None,
    agent: Annotated[str | None, text_option("--agent", "In runs of this agent.")] = None,
    provider: Annotated[str | None, text_option("--provider", "Requests to this provider.")] = None,
    model: Annotated[str | None, text_option("--model", "Requests to this model.")] = None,
    label: Labels = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Total the tokens and cost of model requests."""
    filters = {"agent": agent, "provider": provider, "model": model, "since": since, "until": until}
    if run is not None:
        if given := [name for name, value in {"by": by, "label": label, **filters}.items() if value]:
            raise typer.BadParameter("it is for usage without RUN", param_hint=f"--{given[0]}")
        cli.print(cli.open().run_usage(run), lambda found: _print_run(cli, found))
        return
    keys = [key.strip() for listed in by or () for key in listed.split(",")]
    query = checked(UsageQuery, by=keys, labels=labels_of(label), **filters)
    catch_up(cli, "usage")
    store = cli.open()
    rows = store.usage_rows(query)

    def readable(_: object) -> None:
        # Asked for apart, since a run may count under several values of a label.
        totals = store.usage_rows(query.model_copy(update={"by": []})) if len(rows) > 1 else []
        _print_rows(cli, query, rows, totals)

    cli.print_all(rows, readable)


def _print_rows(cli: Cli, query: UsageQuery, rows: list[UsageRow], totals: list[UsageRow]) -> None:
    if not rows:
        cli.out.line("No model request matches.")
        return
    names = [query.label_key() or name if name == "label" else name for name in query.fields]
    lines = [[*(_key(getattr(row, name)) for name in query.fields), *_cells(row)] for row in rows]
    lines += ([Span("total", "bold"), *[""] * (len(names) - 1), *_cells(total)] for total in totals)
    cli.out.table([*names, *_HEADINGS], lines)
    _explain_unknown(cli, totals or rows)


def _print_run(cli: Cli, found: RunUsage) -> None:
    named: list[tuple[Part, Spent]] = [(str(step.step), step) for step in found.steps]
    named.append((Span("this run", "bold"), found.own))
    if found.total != found.own:
        named.append((Span("with child runs", "bold"), found.total))
    cli.out.table(["step", *_HEADINGS], ([name, *_cells(spent)] for name, spent in named))
    _explain_unknown(cli, [found.total])


def _key(value: object) -> Part:
    if value is None:
        return Span("(none)", "dim")
    return clock_time(value) if isinstance(value, datetime) else str(value)


def _cells(spent: Spent) -> list[Part]:
    numbers = (
        spent.requests,
        spent.failed_requests,
        spent.input_tokens,
        spent.cached_tokens,
        spent.output_tokens,
        spent.reasoning_tokens,
    )
    cost = Span(narration.cost_words(spent), "warn" if spent.usd is None else "plain")
    return [*(f"{number:,}" for number in numbers), cost]


def _explain_unknown(cli: Cli, totals: Iterable[Spent]) -> None:
    if unpriced := sum(total.unpriced_requests for total in totals):
        requests = narration.counted(unpriced, "request")
        cli.err.line(f"{requests} had no known price or reported no usage. A policy can give prices.")
