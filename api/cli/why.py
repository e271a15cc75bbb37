"""`why`: the first cause of one run, or the first causes across runs."""

from collections.abc import Iterable
from typing import Annotated

import typer

from firstcause.api import narration
from firstcause.api.cli.cause_tree import print_causes
from firstcause.api.cli.context import Cli
from firstcause.api.cli.indexing import catch_up
from firstcause.api.cli.next_steps import print_next, print_writes
from firstcause.api.cli.options import Since, Until, text_option
from firstcause.api.cli.output import Span, clock_time
from firstcause.api.cli.runs import print_heading
from firstcause.api.pages import LISTED
from firstcause.api.store import Store
from firstcause.eventstore.queries import MAX_PAGE
from firstcause.projections.causes.views import CauseGroup, Causes


def why(
    cli: Cli,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Without one: across all runs.")] = None,
    every: Annotated[bool, typer.Option("--all", help="With RUN: every error, however many.")] = False,
    agent: Annotated[str | None, text_option("--agent", "In runs of this agent.")] = None,
    tool: Annotated[str | None, text_option("--tool", "Errors of this tool, also behind a router.")] = None,
    provider: Annotated[str | None, text_option("--provider", "Errors of this provider.")] = None,
    category: Annotated[str | None, text_option("--category", "Errors of this category.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit", "-n", min=1, max=MAX_PAGE, metavar="N", help=f"At most so many; {LISTED} by default."
        ),
    ] = None,
) -> None:
    """Name a run's first cause, or group first causes across runs."""
    filters = {"agent": agent, "tool": tool, "provider": provider, "category": category}
    given = {name: value for name, value in {**filters, "since": since, "until": until}.items() if value}
    if run is not None:
        if given or limit:
            raise typer.BadParameter(
                "it is for why without RUN", param_hint=f"--{next(iter(given), 'limit')}"
            )
        store = cli.open()
        cli.print(store.causes(run), lambda causes: print_why(cli, store, causes, every=every))
        return
    limit = limit or (MAX_PAGE if every else LISTED)
    catch_up(cli, "first_causes")
    groups = cli.open().first_causes(limit=limit, **given)
    cli.print_all(groups, lambda _: _print_groups(cli, groups, filtered=bool(given)))
    if len(groups) == limit:
        cli.err.line(f"These are the {limit} most common. There may be more: raise --limit, or filter.")


def print_why(cli: Cli, store: Store, causes: Causes, *, every: bool = False) -> None:
    run = store.run(causes.run_id)
    state = store.state(run.run_id)
    print_heading(cli, run)
    print_writes(cli, store, run, state, causes)
    cli.out.line()
    if causes.errors:
        print_causes(cli, store, causes, every=every)
    else:
        cli.out.wrapped([], "No first cause: this run has no error.")
        cli.out.wrapped(
            [], Span("Only recorded errors are explained. A wrong answer may involve none.", "dim")
        )
        if not run.erased:
            command = cli.command("diff", ids=[run.run_id, "OTHER"])
            cli.out.line("To compare it with a run that went well: ", Span(command, "name"))
    if causes.newer_seqs:
        lacking = narration.counted(len(causes.newer_seqs), "event")
        cli.out.wrapped(
            [], Span(f"This leaves out {lacking} of a newer release: upgrade firstcause.", "warn")
        )
    if run.mode == "guarded":
        print_next(cli, store, run, state)


def _print_groups(cli: Cli, groups: list[CauseGroup], *, filtered: bool) -> None:
    out = cli.out
    if not groups:
        out.line("No first cause matches." if filtered else "No run has a first cause.")
        return
    digits = max(len(f"{groups[0].runs:,}"), len("RUNS"))
    margin = [" " * (digits + 2)]
    out.line(Span(f"{'RUNS':>{digits}}  FIRST CAUSE", "dim"))
    for group in groups:
        title = ": ".join(part for part in (group.tool or group.provider, group.message) if part)
        out.wrapped(
            [Span(f"{group.runs:>{digits},}  ", "bad")],
            Span(narration.brief(title) or group.category, "bold"),
        )
        out.wrapped(margin, " · ".join(_notes(group)))
        out.wrapped(margin, Span("as in " + "  ".join(group.examples), "dim"))
        out.line()
    out.line("For one run: ", Span(cli.command("why", ids=groups[0].examples[:1]), "name"))


def _notes(group: CauseGroup) -> Iterable[str]:
    yield f"{group.category} → {group.action}"
    if group.recovered_runs:
        yield f"{group.recovered_runs:,} more recovered"
    first, last = clock_time(group.first_seen), clock_time(group.last_seen)
    yield f"seen {first}" if first == last else f"first seen {first}, last {last}"
