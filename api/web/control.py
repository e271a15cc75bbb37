"""Cancelling a run, and reopening it."""

from contextlib import suppress

from starlette.responses import Response

from firstcause.api import narration
from firstcause.api.web import history, outcomes
from firstcause.api.web.asks import Asks, asks_of, cards
from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Budget
from firstcause.eventstore.queries import checked
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import State

_RECORDED_AS = {"cancel": "run.cancelled", "reopen": "run.reopened"}


def offered(asks: Asks) -> list[str]:
    """What can be done to the run as it stands."""
    state = asks.state
    if not asks.takes_answers or state.forked_to or state.status == "completed":
        return []
    if state.status in ("cancelled", "failed"):
        return ["reopen"]
    return ["reopen", "cancel"] if state.halted else ["cancel"]


def show_control(visit: Visit, status: int = 200, problem: str | None = None) -> Response:
    with asks_of(visit.caller, visit.text("run")) as (connection, asks):
        halts = cards(connection, visit.store.tenant, asks.halt())
    return visit.render(
        "control",
        status,
        run=asks.run,
        state=asks.state,
        offered=offered(asks),
        halt=halts[0] if halts else None,
        said=history.newest(visit.caller, asks.run.run_id, history.OF_A_RUN, 1),
        problem=problem,
    )


def control_run(visit: Visit) -> Response:
    visit.caller.require("intervene")
    with asks_of(visit.caller, visit.text("run")) as (_, asks):
        answer = visit.form.get("answer", "")
    seen_seq = visit.required_number("seen_seq")
    for last in history.newest(visit.caller, asks.run.run_id, history.OF_A_RUN, 1):
        if last.seq <= seen_seq:
            break
        if (last.actor, last.type) == (visit.caller.token.name, _RECORDED_AS.get(answer)):
            return outcomes.confirm(visit, last, again=True)
        return show_control(visit, 409, f"since this page was loaded, the run was {narration.summary(last)}")
    if answer not in offered(asks):
        return show_control(visit, 409, f"that cannot be done to a run that is {asks.state.status}")
    try:
        event = _record(visit, asks.state, answer)
    except Refused as refusal:
        return show_control(visit, 422 if refusal.code == "invalid_request" else 409, refusal.detail)
    return outcomes.confirm(visit, event, again=False)


def _record(visit: Visit, state: State, answer: str) -> Event:
    actor, reason = visit.caller.token.name, visit.typed("reason")
    if answer == "cancel":
        return visit.store.cancel(state.run_id, reason or "user", actor=actor)
    return visit.store.reopen(state.run_id, actor=actor, reason=reason or None, budget=_budget(visit, state))


def _budget(visit: Visit, state: State) -> Budget | None:
    """A limit that is left empty stays as it is, since a new budget replaces the whole of the old."""
    typed = {name: _number(text) for name in Budget.model_fields if (text := visit.typed(name))}
    return checked(Budget, **(state.budget.model_dump() if state.budget else {}) | typed) if typed else None


def _number(text: str) -> float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
