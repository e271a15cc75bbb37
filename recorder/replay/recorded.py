"""A replay on the recorded responses: the code must do just what the record has, hold by hold."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import COPIED
from firstcause.eventstore.stored import Event
from firstcause.projections.providers.finishes import is_complete
from firstcause.projections.run.views import CallState
from firstcause.recorder.outcomes import Suspended
from firstcause.recorder.replay.player import Await, Player, ending_in
from firstcause.recorder.replay.requests import RecordedRequests
from firstcause.recorder.replay.script import Act, RecordedCall, Script
from firstcause.recorder.replies import Reply
from firstcause.recorder.schemas import WRONG_OUTPUT
from firstcause.recorder.store import RunStore
from firstcause.recorder.worker.job import Agent

_UNLIMITED_STEPS = 2**31 - 1
_ASKS = {"asks": "the model"}


class RecordedPlayer(Player):
    def __init__(self, script: Script, store: RunStore, agent: Agent, wait_for: Await) -> None:
        super().__init__(script, store, agent, wait_for)
        self._hold = script.holds[0]
        self._arrivals = deque(script.arrivals)
        self._requests = RecordedRequests(script.events)
        self._played_seq = 0
        self._decided_seqs: dict[str | None, int] = {}

    def _most_steps(self) -> int | None:
        """Where a budget ran out, the record's hold ends. Having one lifts the loop's own limit."""
        return _UNLIMITED_STEPS if "steps" in self.script.state.budget else None

    def _completes(self) -> bool:
        ending = self._hold.ending
        return ending is not None and ending.type == "run.completed" and not self._hold.unplayed

    def _recorded_call(self, step: int | None, tool_call_id: str) -> RecordedCall | None:
        return self.script.calls.get((step, tool_call_id))

    def _play(self) -> None:
        holds = [hold for hold in self.script.holds if hold.has_acted]
        if not holds:  # any code would match
            raise Refused("invalid_request", f"run {self.run_id} has done nothing yet that could be replayed")
        for hold in holds:
            self._hold = hold
            self._catch_up(max(hold.seq, self.script.opened_seq + 1), is_idle=True)
            error = self.call_the_handler()
            while error is None and hold.first and self._catch_up(hold.first.event.seq, is_idle=True):
                error = self.call_the_handler()
            if hold.first:
                self._diverge_over_missing(hold.first, self.how_it_stopped(error))
            self._check_ending(error)

    def _catch_up(self, until_seq: int, *, is_idle: bool = False) -> bool:
        """Delivers what came before that event and before all that is unplayed. Whether anything did."""
        first, has_come = self._hold.first, False
        until_seq = min(until_seq, first.event.seq) if first else until_seq
        while self._arrivals and self._arrivals[0].event.seq < until_seq:
            arrival = self._arrivals.popleft()
            if arrival.event.type == "decision.recorded":
                self._decided_seqs[arrival.event.tool_call_id] = arrival.event.seq
            # Code at work says its own messages. If it has none at all, the first was never its own.
            if is_idle or not arrival.may_be_own or arrival.ordinal == 1:
                has_come |= self.deliver(arrival)
        return has_come

    def _check_ending(self, error: Exception | None) -> None:
        ending, stopped = self._hold.ending, self.how_it_stopped(None)
        recorded = ending_in(ending) if ending else {"status": "running"}
        if ending and ending.type == "run.failed":
            is_same = self.has_failed_as(ending, error)
        elif ending:
            is_same = error is None and codec.canonical(stopped) == codec.canonical(recorded)
        else:
            is_same = error is None and stopped["status"] != "failed"
        if not is_same:
            detail = "the run ends in another way"
            self.diverge("ending", self.state.step, detail, recorded, self.how_it_stopped(error))

    def _diverge_over_missing(self, act: Act, replayed: Any) -> NoReturn:
        event, state = act.event, self.state
        for due in state.next:
            if due.action == "await_decision" and due.tool_call_id:
                call = self.call_now(due.step, due.tool_call_id)
                detail = f"the call of {due.tool} now waits for a decision"
                self.diverge("approval", due.step, detail, call | {"waits": False}, call | {"waits": True})
        if act.call is None:
            self.diverge("ending", event.step, "the code stops where it asked the model", _ASKS, replayed)
        if event.type == "receipt.checked":
            detail = f"the receipt of {event.tool} is no longer checked"
            self.diverge("call", event.step, detail, act.call | {"receipt": event.data["outcome"]}, replayed)
        failure = self.newest("tool.failed", step=event.step, tool_call_id=event.tool_call_id)
        if failure and not failure.facts.get("attempt"):
            replayed = {"refused": failure.data["error"].get("message")}
        elif "raised" in replayed:
            self.diverge(
                "ending", event.step, f"the code fails before it calls {event.tool}", act.call, replayed
            )
        self.diverge("call", event.step, f"{event.tool} is no longer called", act.call, replayed)

    def _expected(self) -> Any:
        first, ending = self._hold.first, self._hold.ending
        return (first.call or _ASKS) if first else ending and ending_in(ending)

    def _take(self, act: Act) -> Event:
        """The act's outcome, once all that came before it has been delivered."""
        hold = self._hold
        hold.play(act)
        self._played_seq = act.event.seq
        if act.outcome is None:
            raise Suspended(self.run_id)
        # Ctrl-C is recorded as the failure of the work in hand, and only then as the cancellation.
        is_interrupted = act.verdict and act.verdict.action == "stop" and hold.cancelled_seq
        self._catch_up(max(act.outcome.seq, (hold.cancelled_seq or 0) + 1 if is_interrupted else 0))
        return act.outcome

    # The rest of `StandIn`

    def before(self, intent: Mapping[str, Any]) -> None:
        kind, call_id = intent.get("type"), intent.get("tool_call_id")
        if kind not in ("model.requested", "tool.started"):
            return
        with self.lock:
            self.check_goes_on()
            if act := self._hold.next_of(kind, call_id):
                self._catch_up(act.event.seq)
            elif seq := self._hold.fork_seqs.pop(call_id, None):
                self._catch_up(seq + 1)
            elif self._has_stopped_before(call_id):
                raise Suspended(self.run_id)

    def is_next(self, intent: Mapping[str, Any]) -> bool:
        with self.lock:
            act = self._hold.next_of(intent["type"], intent.get("tool_call_id"))
            if act is None or self.divergence or self._obstacle:
                return False
            return not (self._arrivals and self._arrivals[0].event.seq < act.event.seq)

    def _has_stopped_before(self, call_id: str | None) -> bool:
        """The recorded worker got no further. Otherwise the store may refuse this work, as it did then."""
        hold = self._hold
        if call_id is None:
            return not (hold.ending or hold.unplayed)
        checks_receipt = hold.first is not None and hold.first.event.type == "receipt.checked"
        if hold.ending or hold.next_of("model.requested") or checks_receipt or self._waited(call_id):
            return False
        return hold.first is None or any(known == call_id for _, known in self.script.calls)

    def _waited(self, call_id: str) -> bool:
        """The recorded call waited for a decision in this hold, and none has been delivered since."""
        return self._hold.asked_seqs.get(call_id, 0) > self._decided_seqs.get(call_id, 0)

    def reply(self, format: str, last_steps: int | None) -> Reply:
        with self.lock:
            self.check_goes_on()
            act = self._request_due()
            # A fork's copied requests were made by the code and the model that the fork was to replace.
            is_own = COPIED not in act.event.facts
            if is_own and (difference := self._requests.difference(act.event, self.held, format, last_steps)):
                self.diverge(difference.kind, act.event.step, *difference[1:])
            outcome = self._take(act)
            self.force(None, None, None)
            if outcome.type == "model.responded":
                return _reply_in(outcome.data, outcome)
            partial, error = outcome.data.get("partial"), outcome.data.get("error") or {"code": "unknown"}
            reply = _reply_in(partial if isinstance(partial, dict) else {}, outcome)
            # An answer that did not fit `output` is for today's schema to judge.
            is_an_answer = partial and is_complete(reply.finish_reason) and not reply.failure
            if self.has_adapter or not (is_an_answer and error.get("code") == WRONG_OUTPUT):
                reply.error = error
                self.force(None, None, act.verdict)
            return reply

    def _request_due(self) -> Act:
        hold = self._hold
        # A framework retries by the class of an exception, which a record cannot raise again.
        while (
            self.has_adapter and len(hold.unplayed) > 1 and hold.first and _is_a_retried_request(hold.first)
        ):
            hold.play(hold.first)
        if (act := hold.first) is None:
            self.diverge("ending", self.state.step, "the code asks the model again", self._expected(), _ASKS)
        if act.call:
            self._diverge_over_missing(act, _ASKS)
        return act

    def outcome(self, step: int, tool_call_id: str) -> Event:
        with self.lock:
            self.check_goes_on()
            act, call = self._hold.next_of("tool.started", tool_call_id), self.call_now(step, tool_call_id)
            needs_approval = act.was_approved if act else self._waited(tool_call_id)
            if needs_approval and not (act and self.held.journal.call(tool_call_id, step).decision):
                detail = f"the call of {call['tool']} no longer waits for a decision"
                self.diverge("approval", step, detail, call | {"waits": True}, call | {"waits": False})
            if act is None:
                detail = f"{call['tool']} is called, and the record has no such attempt"
                self.diverge("call", step, detail, self._expected(), call)
            if codec.canonical(act.call) != codec.canonical(call):
                self.diverge("call", step, "another call is made", act.call, call)
            outcome = self._take(act)
            self.attempts += 1
            self.force(step, tool_call_id, act.verdict)
            return outcome

    def receipt(self, call: CallState) -> dict[str, Any] | None:
        with self.lock:
            act = self._hold.next_of("receipt.checked", call.tool_call_id)
            if act is None or act.event.facts.get("attempt") != (call.unsettled_attempt or call.attempts):
                return None
            return dict(self._take(act).data)

    def summary(self) -> str:
        with self.lock:
            first = self._hold.first
            event = next((each for each in self._hold.compactions if each.seq > self._played_seq), None)
            if event is None or (first and first.event.seq < event.seq):
                detail = "the code shortens the history, and the record has no summary"
                self.diverge("history", self.state.step, detail, self._expected(), {"asks": "for a summary"})
            return str(event.data["summary"])


def _is_a_retried_request(act: Act) -> bool:
    return act.call is None and act.verdict is not None and act.verdict.action == "retry_read"


def _reply_in(data: Mapping[str, Any], event: Event) -> Reply:
    """A copy, since the code may change it, and the record is still to be compared with."""
    known = {name: value for name, value in data.items() if name in Reply.__dataclass_fields__}
    return Reply(**codec.json_safe(known | {"request_id": event.request_id}))
