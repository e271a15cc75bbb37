"""Retrying a run from before one of its steps, which forks it."""

from starlette.responses import Response

from firstcause.api.web.links import run_url
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import checked
from firstcause.projections.drafts import present
from firstcause.projections.run.views import ForkRequest, RunSummary


def can_be_forked(run: RunSummary) -> bool:
    return run.mode == "guarded" and not run.erased and run.parent is None


def show_fork(visit: Visit, status: int = 200, problem: str | None = None) -> Response:
    run = visit.store.run(visit.text("run"))
    return visit.render(
        "fork",
        status,
        run=run,
        step=visit.required_number("step"),
        can_be_forked=can_be_forked(run),
        # The form carries the fork's id, so a second click finds the fork that the first made.
        new_id=visit.form.get("new_id") or ForkRequest().new_id,
        problem=problem,
    )


def fork_run(visit: Visit) -> Response:
    typed = {name: visit.typed(name) or None for name in ("new_id", "system", "reason")}
    try:
        request = checked(ForkRequest, before_step=visit.required_number("step"), **present(**typed))
        fork = visit.caller.fork_run(visit.text("run"), request)
    except Refused as refusal:
        if refusal.code in ("forbidden", "not_found"):
            raise
        return show_fork(visit, 422 if refusal.code == "invalid_request" else 409, refusal.detail)
    return redirect(run_url(fork.run_id))
