"""The page of one call, and the answers that people give to it."""

from typing import Any

from starlette.responses import Response

from firstcause.api.web import edits, history, outcomes
from firstcause.api.web.asks import Asks, asks_of, cards, kind_of
from firstcause.api.web.visit import Visit
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import check_name
from firstcause.projections.run.views import CallState
from firstcause.projections.secrets.redaction import mask

_DECISIONS = ("approve", "edit", "reject", "supply")
_RECEIPTS = ("applied", "not_applied")
_RECORDED_AS = {"edit": "approve", "withdraw": "decision.withdrawn"}
_ANSWERS_SHOWN = 10


def show_call(visit: Visit, status: int = 200, problem: str | None = None) -> Response:
    with asks_of(visit.caller, visit.text("run")) as (connection, asks):
        call = asks.call(*_call_named(visit))
        shown = cards(connection, visit.store.tenant, asks.about(call))
    run_id, answers = asks.run.run_id, _answers(visit, call)
    stops = history.newest(visit.caller, run_id, ["run.cancelled"], 1) if asks.state.cancellation else []
    return visit.render(
        "call",
        status,
        run=asks.run,
        call=call,
        ask=shown[0] if shown else None,
        answers=outcomes.outcomes_of(visit.caller, answers),
        stops=stops,
        problem=problem,
        is_stale=status == 409,
        back=outcomes.way_back(visit),
    )


def answer_call(visit: Visit) -> Response:
    answer = visit.form.get("answer", "")
    visit.caller.require("intervene" if answer in (*_RECEIPTS, "withdraw") else "decide")
    asks, call = _named(visit)
    # An observed run checks nothing, so it would store every click.
    if not asks.takes_answers:
        raise Refused("not_pending", "this run cannot be resumed, so it takes no decisions or receipts")
    content: dict[str, Any] = {}
    try:
        content = _content(visit, answer)
        if _first_answer(visit, call):
            raise Refused("not_pending", "the call has been answered since this page was loaded")
        event = _record(visit, asks, call, answer, content)
    except Refused as refusal:
        if refusal.code in ("invalid_request", "invalid_event", "too_large"):
            return show_call(visit, 422, edits.in_words(refusal, call.tool))
        return _too_late(visit, answer, content, refusal)
    is_own = event.recorded_by == visit.caller.token.name
    return outcomes.confirm(visit, event, again=event.seq <= asks.run.seq or not is_own)


def _named(visit: Visit) -> tuple[Asks, CallState]:
    with asks_of(visit.caller, visit.text("run")) as (_, asks):
        return asks, asks.call(*_call_named(visit))


def _call_named(visit: Visit) -> tuple[str, int]:
    check_name("call", visit.text("call"))
    return visit.text("call"), visit.required_number("step")


def _answers(visit: Visit, call: CallState) -> list[Event]:
    where = (call.step, call.tool_call_id)
    return history.newest(visit.caller, visit.text("run"), history.OF_A_CALL, _ANSWERS_SHOWN, *where)


def _first_answer(visit: Visit, call: CallState) -> Event | None:
    """Since the form was drawn."""
    seen_seq = visit.required_number("seen_seq")
    return next((event for event in _answers(visit, call) if event.seq > seen_seq), None)


def _too_late(visit: Visit, answer: str, content: dict[str, Any], refusal: Refused) -> Response:
    """A second click is told what the first recorded. Anybody else is told who answered first."""
    asks, call = _named(visit)
    first = _first_answer(visit, call)
    if first is None:
        return show_call(visit, 409, refusal.detail)
    is_same = outcomes.answer_in(first) == _RECORDED_AS.get(answer, answer) and all(
        first.data.get(name) == mask(content).get(name) for name in ("result", "arguments")
    )
    asks_again = answer != "withdraw" and kind_of(asks.run, asks.state, call) not in (None, "withdrawal")
    is_own = first.actor == visit.caller.token.name
    if is_own and is_same and not asks_again:
        return outcomes.confirm(visit, first, again=True)
    if first.facts.get("expired"):
        return show_call(visit, 409, "the time for a decision had run out")
    who = "you" if is_own else first.actor or "somebody else"
    return show_call(visit, 409, f"it was answered first by {who}")


def _content(visit: Visit, answer: str) -> dict[str, Any]:
    """The result or the arguments that go with the answer. Nothing that was typed is dropped in silence."""
    if answer not in (*_DECISIONS, *_RECEIPTS, "withdraw"):
        raise Refused("invalid_request", "choose one of the buttons")
    result = visit.typed("result")
    if result and answer not in ("supply", "applied"):
        detail = "that button takes no result: clear the result, or use the other one"
        raise Refused("invalid_request", detail)
    if answer == "approve" and visit.has_edited():
        detail = "you have changed the arguments: use the button below them, or undo the change"
        raise Refused("invalid_request", detail)
    if answer == "edit":
        return {"arguments": edits.typed_arguments(visit.typed("arguments"))}
    return {"result": _parsed(result)} if result or answer == "supply" else {}


def _record(visit: Visit, asks: Asks, call: CallState, answer: str, content: dict[str, Any]) -> Event:
    store, ids = visit.store, (asks.run.run_id, call.tool_call_id)
    given: dict[str, Any] = {
        "step": call.step,
        "actor": visit.caller.token.name,
        "reason": visit.typed("reason") or None,
    }
    content = {**given, **content}
    match answer:
        case "withdraw":
            return store.withdraw(*ids, **content)
        case "applied" | "not_applied":
            return store.receipt(*ids, answer, attempt=visit.required_number("attempt"), **content)
    if asks.state.cancellation:
        raise Refused("run_stopped", "the run has been cancelled")
    seen_seq = visit.required_number("seen_seq")
    match answer:
        case "reject" | "supply":
            return store.decide(*ids, answer, seen_seq=seen_seq, **content)
    if max([asks.read.state.user_seq, *(each.seq for each in asks.state.queued)]) > seen_seq:
        raise Refused("not_pending", "the user has written since this page was loaded: read that first")
    return store.decide(*ids, "approve", seen_seq=seen_seq, **content)


def _parsed(result: str) -> Any:
    try:
        return codec.parse(result)
    except ValueError as error:
        detail = f'the result must be JSON, such as {{"paid": true}}, or text in "double quotes" ({error})'
        raise Refused("invalid_request", detail) from None
