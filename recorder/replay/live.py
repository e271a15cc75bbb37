"""A replay with a live model: it may ask what it likes, and each call is looked up in the record."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from firstcause.eventstore.stored import Event
from firstcause.projections.run.digests import digest
from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.defaults import without_defaults
from firstcause.recorder.loop import MOST_STEPS_A_TURN
from firstcause.recorder.replay.player import Await, Player
from firstcause.recorder.replay.script import Arrival, RecordedCall, Script
from firstcause.recorder.store import RunStore
from firstcause.recorder.worker.job import Agent


class LivePlayer(Player):
    is_live = True

    def __init__(self, script: Script, store: RunStore, agent: Agent, wait_for: Await) -> None:
        super().__init__(script, store, agent, wait_for)
        self._matched: dict[tuple[int | None, str], RecordedCall] = {}
        self._used: set[RecordedCall] = set()
        self._decided: set[tuple[int, str]] = set()

    def _most_steps(self) -> int:
        """A read can be answered any number of times, and each request is paid for."""
        return self.script.state.step + MOST_STEPS_A_TURN

    def _completes(self) -> bool:
        return True

    def _recorded_call(self, step: int | None, tool_call_id: str) -> RecordedCall | None:
        return self._matched.get((step, tool_call_id))

    def _play(self) -> None:
        failures = [event for event in self.script.events if event.type == "run.failed"]
        for turn in self._turns():
            if turn and not [arrival for arrival in turn if self.deliver(arrival)]:
                continue  # the code has said them itself
            error = self.call_the_handler()
            while error is None and (waiting := self._waiting()):
                if not all(self._decide(each) for each in waiting):
                    return  # the recorded run still waits here too
                error = self.call_the_handler()
            stopped = self.how_it_stopped(error)
            is_as_recorded = any(self.has_failed_as(each, error) for each in failures)
            if stopped.get("status") != "completed" and not is_as_recorded:
                recorded = {"status": self.script.state.status}
                self.diverge("ending", self.state.step, "the turn gets no answer", recorded, stopped)
        for call in self.script.calls.values():
            if call.result and call not in self._used and self._writes(call):
                detail = f"the recorded write {call.asked['tool']} is not made"
                self.diverge("call", call.step, detail, call.ran or call.asked, self.how_it_stopped(None))

    def _turns(self) -> Iterator[list[Arrival]]:
        """The user's messages, together where no request came between them."""
        turn: list[Arrival] = []
        for arrival in self.script.arrivals:
            if arrival.ordinal or arrival.event.type.startswith("x."):
                between = self.script.events[turn[-1].event.seq : arrival.event.seq] if turn else ()
                if any(event.type in ("model.requested", "model.responded") for event in between):
                    yield turn
                    turn = []
                turn.append(arrival)
        yield turn

    def _waiting(self) -> list[Next]:
        state = self.state
        return [each for each in state.next if each.action == "await_decision" and state.status == "waiting"]

    def _writes(self, call: RecordedCall) -> bool:
        return self.script.state.effect_of(call.asked["tool"]) != "read"

    def _identity(self, call: Mapping[str, Any]) -> str:
        tool, arguments = self.held.tools.get(call["tool"]), call["arguments"]
        if tool and isinstance(arguments, dict):
            arguments = without_defaults(arguments, tool.spec.schema_ or {})
        return digest(b"", [call["tool"], arguments], 16)

    @cached_property
    def _by_identity(self) -> dict[str, list[RecordedCall]]:
        found = defaultdict(list)
        for call in self.script.calls.values():
            for identity in {self._identity(each) for each in (call.asked, call.ran or call.asked)}:
                found[identity].append(call)
        return found

    def _match(self, step: int, tool_call_id: str) -> RecordedCall:
        """The first equal call that is unused. Only a read is answered twice from one."""
        if known := self._recorded_call(step, tool_call_id):
            return known
        made = self.call_now(step, tool_call_id)
        equal = self._by_identity[self._identity(made)]
        unused = [call for call in equal if call not in self._used]
        if not (unused or (equal and not self._writes(equal[-1]))):
            left = (call.asked for call in self.script.calls.values() if call not in self._used)
            nearest = next((call for call in left if call["tool"] == made["tool"]), None)
            self.diverge(
                "call", step, f"{made['tool']} is called, and the record has no such call", nearest, made
            )
        found = self._matched[step, tool_call_id] = unused[0] if unused else equal[-1]
        self._used.add(found)
        return found

    def _decision_on(self, call: RecordedCall) -> Event | None:
        tracked = self.script.state.find(call.id, call.step)
        if call.result and call.result.type == "write.inherited":
            return call.result
        return self.script.at(tracked.decision_seq) if tracked and tracked.decision else None

    def _decide(self, due: Next) -> bool:
        """Gives the call the decision of its recorded equal. False if that has yet to be decided."""
        key = (due.step, due.tool_call_id or "")
        recorded = self._match(*key)
        decision = self._decision_on(recorded)
        if decision is None and not recorded.has_run:
            return False
        call = self.call_now(*key)
        if key in self._decided or not (decision and self.append(decision, step=key[0], tool_call_id=key[1])):
            detail = f"the call of {due.tool} now waits for a decision"
            self.diverge("approval", due.step, detail, call | {"waits": False}, call | {"waits": True})
        self._decided.add(key)
        return True

    # The rest of `StandIn`

    def before(self, intent: Mapping[str, Any]) -> None:
        self.check_goes_on()

    def reply(self, format: str, last_steps: int | None) -> None:
        return None

    def summary(self) -> None:
        return None

    def outcome(self, step: int, tool_call_id: str) -> Event:
        with self.lock:
            self.check_goes_on()
            recorded, call = self._match(step, tool_call_id), self.call_now(step, tool_call_id)
            now = self.held.journal.call(tool_call_id, step)
            act = recorded.attempts.get(now.attempts)
            if act and act.outcome and act.has_only_asked and not now.decision:
                self.attempts += 1
                return act.outcome
            if self._decision_on(recorded) and not (now.decision or recorded.was_asked_by_a_fork):
                detail = f"the call of {call['tool']} no longer waits for a decision"
                self.diverge("approval", step, detail, call | {"waits": True}, call | {"waits": False})
            outcome = recorded.result or (act.outcome if act else None)
            if outcome is None:
                detail = f"{call['tool']} is called, and the record has no outcome of that call"
                self.diverge("call", step, detail, recorded.asked, call)
            if outcome.type == "write.inherited":
                result = {"result": outcome.data.get("result")}
                outcome = outcome.model_copy(update={"type": "tool.succeeded", "data": result})
            self.attempts += 1
            self.force(step, tool_call_id, act.verdict if act else None)
            return outcome

    def receipt(self, call: CallState) -> dict[str, Any] | None:
        recorded = self._recorded_call(call.step, call.tool_call_id)
        found = recorded and recorded.receipts.get(call.unsettled_attempt or call.attempts)
        return dict(found.data) if found else None
