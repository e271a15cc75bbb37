"""`erase` and `hold`."""

import sys
from datetime import datetime
from typing import Annotated

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.options import Actor, Labels, RunId, labels_of, login_name, time_option
from firstcause.api.cli.output import Output, Span, clock_time
from firstcause.api.cli.proof import NeededReason, wrong_usage
from firstcause.api.narration import counted
from firstcause.eventstore.errors import Refused
from firstcause.projections.proof.views import EraseRequest, Erasure


def erase(
    cli: Cli,
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="This run. Else by label or age.")
    ] = None,
    label: Labels = None,
    older_than: Annotated[datetime | None, time_option("--older-than", "With no event since")] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Why. It stays in the log for good, so name no person.")
    ] = None,
    actor: Actor = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be erased and spared.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    vacuum: Annotated[
        bool,
        typer.Option(help="Rewrite a SQLite file afterwards, so that no copy of the text is left in it."),
    ] = True,
) -> None:
    """Remove the content of runs and of their child runs, for good."""
    if reason is None and not dry_run:
        raise typer.BadParameter("an erasure is recorded with its reason", param_hint="--reason")
    with wrong_usage():
        request = EraseRequest.model_validate(
            {
                "run_id": run,
                "labels": labels_of(label),
                "before": older_than,
                "reason": "dry run" if reason is None else reason,
                "actor": actor or login_name(),
                "dry_run": dry_run,
                "vacuum": vacuum,
            }
        )
    store = cli.open()
    if not (dry_run or yes):
        planned = store.erasure(request.model_copy(update={"dry_run": True}))
        if planned.erased:
            _confirm(cli.err, planned)
        # A run that comes to match meanwhile was not agreed to.
        request = request.model_copy(update={"only": [each.run_id for each in planned.erased]})
    result = store.erasure(request)
    cli.print(result, lambda _: _print(cli.out, result))
    if result.warning:
        cli.err.line("firstcause: ", result.warning)
    # Runs that a sweep spares are expected. A damaged one is not, nor is a named run erased only in part.
    is_incomplete = any(run or each.why == "damaged" for each in result.spared)
    if not dry_run and ((result.warning and vacuum) or is_incomplete):
        raise typer.Exit(1)


def _confirm(err: Output, planned: Erasure) -> None:
    _print(err, planned)
    err.line(Span("This cannot be undone. Erase? [y/N]", "warn"))
    err.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refused("invalid_request", "nothing was erased: answer y, or give --yes")


def _print(out: Output, result: Erasure) -> None:
    events = sum(run.events for run in result.erased)
    what = f"{counted(len(result.erased), 'run')} with {counted(events, 'event')}" if events else "nothing"
    out.line(Span(f"{'Would erase' if result.dry_run else 'Erased'} {what}.", "bold"))
    for run in result.erased:
        child = f", child of {run.parent_id}" if run.parent_id else ""
        out.line(
            "  ", Span(run.run_id, "name"), Span(f"  last event {clock_time(run.updated_at)}{child}", "dim")
        )
    if result.spared:
        out.line(
            Span(
                f"{'Would spare' if result.dry_run else 'Spared'} {counted(len(result.spared), 'run')}.",
                "warn",
            )
        )
    for spared in result.spared:
        out.line("  ", Span(spared.run_id, "name"), f"  {spared.detail}")
    if result.already_erased:
        out.line(f"Already erased: {counted(result.already_erased, 'run')}.")


def hold(
    cli: Cli,
    run: RunId,
    reason: NeededReason,
    lift: Annotated[bool, typer.Option("--lift", help="End the hold.")] = False,
    actor: Actor = None,
) -> None:
    """Place a legal hold, which spares a run and its child runs from every erasure."""
    held = cli.open().hold(run, reason=reason, actor=actor or login_name(), lift=lift)
    words = " is under a legal hold." if held.legal_hold else " is not under a legal hold."
    cli.print(held, lambda _: cli.out.line("Run ", Span(run, "name"), words))
