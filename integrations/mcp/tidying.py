"""Ends the runs that a person has settled or a crash has left, since no call may come for them."""

from contextlib import suppress
from datetime import timedelta

from firstcause import Refused
from firstcause.integrations.mcp.runs import REPEAT, Runs, Standing


def tidy(runs: Runs, repeat_window_s: float) -> None:
    # Only a reason to look, since a run's start is by its writer's clock.
    long_ago = runs.now() - timedelta(seconds=repeat_window_s)
    for run in (
        *runs.store.runs("running", agent=runs.name),
        *runs.store.runs("waiting", agent=runs.name, until=long_ago),
    ):
        if not run.held and run.run_id.startswith(f"{runs.name}:"):
            with suppress(Refused):
                _tidy_one(runs, runs.standing(run.run_id), repeat_window_s)


def _tidy_one(runs: Runs, standing: Standing, repeat_window_s: float) -> None:
    if standing.waits:
        repeat = runs.newest(standing.run_id, REPEAT)
        age_s = repeat and runs.age_s(runs.standing(repeat.caused_by or standing.run_id))
        if age_s and age_s >= repeat_window_s:
            runs.withdraw_repeat(standing)
    elif standing.can_be_ended and not (
        standing.is_being_run or standing.is_approved or standing.call.outcome_unknown
    ):
        runs.close(standing)
