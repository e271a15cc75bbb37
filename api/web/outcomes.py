"""What an answer recorded, and what follows from it. It is read from the log, so no link can claim one."""

import re
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import Response

from firstcause.api import narration
from firstcause.api.access.caller import Caller
from firstcause.api.web import history
from firstcause.api.web.asks import asks_of
from firstcause.api.web.links import ROOT, url
from firstcause.api.web.reading import masked
from firstcause.api.web.text import readable
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.scattered import at_seqs
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import CallState

_PLACE_IN_THE_INBOX = re.compile(rf"{ROOT}/inbox(\?[!-~]*|#[\w-]+)?")
_FOLLOWS = {
    "reject": "The tool will not run, and the model will be told so.",
    "supply": "The tool will not run: the model will get this result in its place.",
    "applied": "The write will not be sent again.",
    "decision.withdrawn": "The call waits for a person again.",
    "run.cancelled": "Nothing more starts. A write that is already on its way may still take effect.",
    "run.reopened": "The run goes on when a worker takes it.",
}


@dataclass(frozen=True)
class Outcome:
    event: Event
    follows: str
    arguments: str | None = None
    first_arguments: str | None = None
    withdraw_at: str | None = None
    needs_reopening: bool = False
    decide_at: str | None = None
    """The call's page, if its changed arguments repeat a write, so that it waits again."""


def answer_in(event: Event) -> str:
    return str(event.facts.get("decision") or event.facts.get("outcome") or event.type)


def outcomes_of(caller: Caller, events: list[Event]) -> list[Outcome]:
    """Of answers to one call, which is read once for all of them."""
    if not events or events[0].tool_call_id is None:
        return [Outcome(event, _FOLLOWS[event.type]) for event in events]
    run_id, call_id, step = events[0].run_id, events[0].tool_call_id, events[0].step or 0
    with asks_of(caller, run_id) as (connection, asks):
        call = asks.call(call_id, step)
        seqs = (call.named_seq, asks.unedited_seq(call))
        naming = {each.seq: masked(each) for each in at_seqs(connection, {asks.read.key: seqs})[run_id]}
    named, unedited = (narration.arguments_of(naming[seq], call_id) for seq in seqs)
    [latest] = history.newest(caller, run_id, history.OF_A_CALL, 1, step, call_id)
    page = url("call", run=run_id, step=step, call=call_id)

    def outcome(event: Event) -> Outcome:
        stands, is_edit = latest.seq == event.seq, "edits" in event.facts
        arguments = event.data.get("arguments") if is_edit else named if call.named_seq < event.seq else None
        may_withdraw = stands and call.can_withdraw and caller.may("intervene")
        follows = _follows(answer_in(event), call) if stands else f"Since then, {narration.summary(latest)}"
        waits_again = stands and is_edit and call.action == "await_decision"
        repeat = call.repeats if waits_again else None
        return Outcome(
            event,
            f"The tool will not run yet: {repeat}" if repeat else follows,
            decide_at=page if repeat else None,
            arguments=None if arguments is None else readable(arguments),
            first_arguments=readable(unedited) if is_edit and unedited is not None else None,
            withdraw_at=page if may_withdraw else None,
            needs_reopening=asks.run.status == "failed",
        )

    return list(map(outcome, events))


def _follows(answer: str, call: CallState) -> str:
    if answer in _FOLLOWS:
        return _FOLLOWS[answer]
    if answer == "not_applied" and call.can_withdraw and call.action == "retry_write":
        return "The write will be sent again. If it did take effect, it will then have done so twice."
    if answer == "approve" and call.can_withdraw:
        return "The tool runs when a worker takes the run."
    if call.settled or call.in_flight:
        return "The call has gone on since."
    return f"Next: {narration.advice(call.action)}" if call.action else "The call will not be made."


def told(visit: Visit, run_parameter: str) -> Outcome | None:
    """The answer that was just given."""
    with suppress(Refused):
        event = history.event_at(visit.caller, visit.text(run_parameter), visit.required_number("told"))
        if event.type in (*history.OF_A_CALL, *history.OF_A_RUN):
            return outcomes_of(visit.caller, [event])[0]
    return None


def confirm(visit: Visit, event: Event, *, again: bool) -> Response:
    """Leads to a page that has no button that decides, where a second click can do no harm."""
    outcome, back = {"told": event.seq, "again": 1 if again else None}, visit.query.get("back")
    if back == "run":
        return redirect(url("run", id=event.run_id, **outcome))
    return redirect(url("answered", run=event.run_id, **outcome, back=back))


def show_outcome(visit: Visit) -> Response:
    outcome = told(visit, "run")
    if outcome is None:
        raise Refused("not_found", "that event is nobody's answer")
    return visit.render("answered", told=outcome, back=way_back(visit))


def way_back(visit: Visit) -> str:
    back = visit.query.get("back", "")
    return back if _PLACE_IN_THE_INBOX.fullmatch(back) else url("inbox")
