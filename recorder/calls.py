"""Guards one tool call: replays what the log knows of it, and otherwise runs it as the policy allows."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Classification
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Sent
from firstcause.projections.run.digests import call_fingerprint
from firstcause.projections.run.views import CallState
from firstcause.recorder.context import CallContext, named_in
from firstcause.recorder.defaults import without_defaults
from firstcause.recorder.error_results import error_in
from firstcause.recorder.failures import failure_of, record_failure
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Misdeclared, Rejected, classification_in, could_not_go_on
from firstcause.recorder.receipts import (
    check_receipt,
    check_refusal,
    needs_receipt,
    paused_for,
    settle_call,
)
from firstcause.recorder.schemas import Mismatch, arguments_in
from firstcause.recorder.screening import ambiguity, needs_approval
from firstcause.recorder.steps import Ended, Invoke, Plan, PutOff, ended_by

RUNNABLE = ("run_tool", "retry_read", "retry_write")
NEVER_BEGAN = "the worker stopped before it called the tool"


def guard(
    held: HeldRun,
    tool_call_id: str,
    function: Callable[[CallContext], Any],
    *,
    name: str | None = None,
    arguments: Any = None,
    step: int | None = None,
    received: Mapping[str, Any] | None = None,
    again: bool = False,
    not_run: tuple[type[BaseException], ...] = (),
    with_outcome: Callable[[], Sequence[Sent]] = list,
) -> Plan[Any]:
    """Returns the call's result from the log, or else runs `function(call)`. That may be sync or async.

    Raises `Paused`, `Rejected`, `Failed`, `Cancelled` or `Refused`. `name` and `arguments` are needed if no
    recorded response named the call. `again` gives a call that has failed one more attempt. `not_run` lists
    exceptions that prove that the tool did nothing, such as a framework's own pause: they pass through.
    `received` has the arguments as the function will get them, by which two writes are then compared.
    `with_outcome()` gives events of your own to store in one transaction with each attempt's outcome.
    """
    guarded = _Guarded(held, tool_call_id, step, function, name, codec.json_safe(arguments), again, not_run)
    guarded.received, guarded.with_outcome = codec.json_safe(received), with_outcome
    return (yield from guarded.run())


@dataclass
class NextRequest:
    """The model request that follows a step's last result, and so can share its commit."""

    event: Callable[[], Sent | None]
    step: int | None = None
    """Set once the store has allowed it."""


def run_call(
    held: HeldRun, call: CallState, function: Callable[[CallContext], Any], then: NextRequest | None
) -> Plan[Any]:
    """`guard` for a call that has just been looked up."""
    return (
        yield from _Guarded(held, call.tool_call_id, call.step, function, None, None, then=then).run(call)
    )


def run_first_call(
    held: HeldRun, response: dict[str, Any], function: Callable[[CallContext], Any], then: NextRequest | None
) -> Plan[Any]:
    """`guard` for the first call of a response that is not stored yet, and shares a commit with its start."""
    named = response["data"]["tool_calls"][0]
    arguments = codec.json_safe(named.get("arguments"))
    guarded = _Guarded(held, named["id"], response["step"], function, named["name"], arguments, then=then)
    guarded._follows_the_log = True
    return (yield from guarded.run_after(response))


def request_approval(
    held: HeldRun,
    tool_call_id: str,
    *,
    name: str | None = None,
    arguments: Any = None,
    step: int | None = None,
    reason: str | None = None,
) -> CallState:
    """Makes the call wait for a decision, unless it has one on these arguments. Returns where it stands."""
    return _ask(_Guarded(held, tool_call_id, step, None, name, codec.json_safe(arguments)), reason)


def _ask(guarded: "_Guarded", reason: str | None, *, is_refused: bool = False) -> CallState:
    """`is_refused` says that the store wants a decision, whatever the call has. It explains only a repeat."""
    held, is_a_repeat = guarded.held, is_refused and reason is not None
    call = guarded.find()
    if call is None or not (call.settled or call.dropped or call.action == "await_decision"):
        naming = guarded.naming(call)
        if (
            call is None
            or call.decision is None
            or call.refused_attempt
            or naming
            or (is_refused and call.edited)
            or is_a_repeat
        ):
            comparison = guarded.comparison() if is_a_repeat else {}
            held.record(guarded.event("approval.requested", naming | comparison | {"reason": reason}))
    return held.journal.call(guarded.id, guarded.step)


@dataclass
class _Guarded:
    held: HeldRun
    id: str
    step: int | None
    function: Callable[[CallContext], Any] | None
    name: str | None
    arguments: Any
    again: bool = False
    not_run: tuple[type[BaseException], ...] = ()
    received: dict[str, Any] | None = None
    with_outcome: Callable[[], Sequence[Sent]] = list
    then: NextRequest | None = None
    _follows_the_log: bool = False
    """Its caller gave no arguments, so it has whatever a person changes them to."""

    def event(self, type: str, data: dict[str, Any]) -> dict[str, Any]:
        return {"type": type, "step": self.step, "tool_call_id": self.id, "data": data}

    def find(self) -> CallState | None:
        try:
            call = self.held.journal.call(self.id, self.step)
        except Refused as refusal:
            if refusal.code != "not_found" or self.name is None:
                raise
            return None
        self.step = call.step
        return call

    def naming(self, call: CallState | None) -> dict[str, Any]:
        """What an event must say of name and arguments: nothing if the log has the same."""
        if call is not None:
            logged = named_in(self.held, call.named_seq, self.id)[0].get("arguments")
            self.name = self.name or call.tool
            if self.arguments is None or (self._follows_the_log and self.arguments != logged):
                self.arguments, self._follows_the_log = logged, True
                vars(self).pop("_compared_as", None)
            if call.ambiguous or self._fingerprint() == call_fingerprint(b"", call.tool, logged):
                return {}
        return {"name": self.name, "arguments": {} if self.arguments is None else self.arguments}

    def _fingerprint(self) -> str:
        return call_fingerprint(b"", self.name, self.arguments)

    @cached_property
    def _compared_as(self) -> Any:
        """The arguments by which this write is the same as another."""
        tool = self.held.tools.get(self.name or "")
        try:
            arguments = arguments_in(self.arguments) if self.received is None else self.received
        except Mismatch:
            return self.arguments
        if (
            tool
            and tool.name in self.held.undeclared
            and (tool.spec.repeatable or tool.spec.effect == "read")
        ):
            # The log takes it for a write, which would have to be approved each time after the first.
            return {"step": self.step, "tool_call_id": self.id}
        return tool.compared_as(arguments) if tool else without_defaults(arguments, {})

    def _identity(self) -> str:
        return call_fingerprint(b"", self.name, self._compared_as)

    def comparison(self) -> dict[str, Any]:
        """What an event must say for the store to compare this write with others."""
        return {} if self._identity() == self._fingerprint() else {"compared_as": self._compared_as}

    def run(self, known: CallState | None = None) -> Plan[Any]:
        alone = self.held.alone
        if answered := (yield from alone(self.id, self._unless_it_writes(known))):
            return answered.value
        # The second of two equal writes must know how the first ended. It may have to settle the first, and
        # so wait for that id's turn: nobody may hold an id's turn while waiting for the write's.
        return (yield from alone(("write", self._identity()), alone(self.id, self._until_answered(None))))

    def run_after(self, response: Sent) -> Plan[Any]:
        held = self.held
        with held.journal.replica() as replica:
            writes = replica.state.effect_of(self.name) != "read"
        plan = held.alone(self.id, self._start_with(response, writes))
        return (yield from held.alone(("write", self._identity()), plan) if writes else plan)

    def _start_with(self, response: Sent, writes: bool) -> Plan[Any]:
        held, ended = self.held, None
        with held.writing() if writes else nullcontext():
            if started := (yield from held.record_with_intent([response], self._start({}, writes))):
                ended = yield from self._act(started, writes)
        if started is None:
            held.record(response)
        return ended.value if isinstance(ended, Ended) else (yield from self._until_answered(None, ended))

    def _start(self, naming: dict[str, Any], writes: bool, named_seq: int | None = None) -> dict[str, Any]:
        data = naming | (self.comparison() if writes else {})
        return self.event("tool.started", data | ({"named_seq": named_seq} if named_seq else {}))

    def _unless_it_writes(self, known: CallState | None) -> Plan[Ended | None]:
        call = known or self.find()
        self.naming(call)
        if call and (call.effect == "read" or call.settled):
            return Ended((yield from self._until_answered(call)))
        return None

    def _until_answered(self, call: CallState | None, verdict: Classification | None = None) -> Plan[Any]:
        held = self.held
        while True:
            call = call or self.find()
            if call is not None and call.settled:
                return self._replay(call)
            if call is not None and needs_receipt(held, call):
                if not (yield from check_receipt(held, call)):
                    held.check()
                    raise paused_for(held, call)
            elif call is not None and call.dropped:
                raise Rejected(self.id, "its run was cancelled", None)
            elif call is None or not (yield from self._checks_before_giving_up(call)):
                held.check()
                if call is not None:
                    yield from self._wait_for_turn(call, verdict)
                ended = yield from self._attempt(call)
                if isinstance(ended, Ended):
                    return ended.value
                verdict = ended
            call = None

    def _checks_before_giving_up(self, call: CallState) -> Plan[bool]:
        """Whether a receipt moved the call on. An idempotent write needs none while it is being retried."""
        if call.action in (*RUNNABLE, "await_decision"):
            return False
        if call.effect == "idempotent_write" and call.unsettled_attempt is not None:
            return (yield from check_receipt(self.held, call))
        return (yield from check_refusal(self.held, call))

    def _wait_for_turn(self, call: CallState, verdict: Classification | None) -> Plan[None]:
        """Returns when another attempt is due. `verdict` is that of the failure that was just seen."""
        held = self.held
        if call.ambiguous:
            if call.answer_seq is None:
                held.record(*(ambiguity(call.step, self.id) for _ in named_in(held, call.named_seq, self.id)))
            raise failure_of(held, held.journal.call(self.id, self.step))
        if call.action == "await_decision":
            raise paused_for(held, call)
        if verdict and verdict.action == "stop":  # the tool was cancelled, and the run was not
            raise failure_of(held, call)
        if call.action not in RUNNABLE and (verdict or not (self.again or self._was_failed_over(call))):
            raise failure_of(held, call)
        if verdict and verdict.action != "query_receipt":  # the wait for a receipt counts towards its own
            yield from held.sleep(verdict.wait_s or 0)
        elif call.not_before:
            yield from held.sleep(seconds_until(held, call.not_before))

    def _was_failed_over(self, call: CallState) -> bool:
        """The run failed over this call and was resumed, and its loop has come back to the call."""
        after = {"after_seq": call.answer_seq}
        return bool(
            call.attempts
            and self.held.journal.newest("run.failed", **after)
            and not self.held.journal.newest("model.requested", **after)
        )

    def _replay(self, call: CallState) -> Any:
        assert call.answer_seq
        if call.settled == "succeeded" and self.naming(call):
            raise Refused("call_settled", f"call {self.id} of step {call.step} ran with other arguments")
        answer = self.held.journal.at(call.answer_seq)
        if call.settled == "rejected":
            raise Rejected(self.id, answer.data.get("reason"), answer.actor)
        return codec.json_safe(answer.data.get("result"))

    def _attempt(self, call: CallState | None) -> Plan[Ended | Classification | None]:
        """The result, the failure's classification, or None if the call must be looked at again."""
        held, naming = self.held, self.naming(call)
        writes = call is None or call.effect != "read"
        is_approved = call is not None and call.decision == "approve" and not naming
        # The log knows neither a rule that is a function nor a tool that was added since the run was taken.
        if not is_approved and needs_approval(held.tools.get(self.name or ""), self.arguments):
            refused = Refused("decision_required", f"call {self.id} needs a decision on these arguments")
        else:
            with held.writing() if writes else nullcontext():
                try:
                    started = held.record_intent(
                        self._start(naming, writes, call.named_seq if call and call.decision else None)
                    )[0]
                except Refused as refusal:
                    refused = refusal
                else:
                    return (yield from self._act(started, writes))
        if refused.code == "decision_required":
            if (earlier := refused.data.get("unproven")) and (
                yield from check_receipt(held, held.journal.call(earlier["tool_call_id"], earlier["step"]))
            ):
                return None
            reason = refused.data.get("reason")
            asked = _ask(self, reason, is_refused=True)
            if asked == call or not (asked.action == "await_decision" or asked.settled or asked.decision):
                raise refused
        elif refused.code == "outcome_unknown":
            for other in refused.data["calls"]:
                yield from self._settle(other["tool_call_id"], other["step"])
        elif refused.code != "call_settled" and not refused.data.get("renamed"):
            raise refused
        return None

    def _settle(self, tool_call_id: str, step: int) -> Plan[None]:
        """Returns once that write no longer stands in this one's way."""
        held = self.held
        if tool_call_id != self.id:  # else this worker has that id's turn already
            yield from settle_call(held, tool_call_id, step)
        # Such a write may also wait for a decision, and then `settle_call` leaves it alone.
        while (other := held.journal.call(tool_call_id, step)).outcome_unknown:
            if tool_call_id != self.id or not (yield from check_receipt(held, other)):
                raise paused_for(held, other)

    def _act(self, started: Event, writes: bool) -> Plan[Ended | Classification | None]:
        held, attempt = self.held, started.facts["attempt"]
        assert self.function and started.step is not None
        self.step = started.step
        if held.stand_in:
            return (
                yield from self._end_as_recorded(held.stand_in.outcome(self.step, self.id), attempt, writes)
            )
        operation_id = started.facts["operation_id"]
        call = CallContext(
            held.run_id, self.step, self.id, self.name, operation_id, attempt, self.arguments, held
        )
        ended = yield from _call_if_still_allowed(call, self.function, writes)
        if ended.still_running:
            held.keep_until(ended.still_running)
        if ended.error is None and (reported := error_in(ended.value)):
            ended = replace(ended, error=reported)
        if ended.error is None and not ended.given_up:
            succeeded = self.event("tool.succeeded", {"result": ended.value, "attempt": attempt})
            if ended.interruption or not (yield from self._record_with_next_request(succeeded)):
                held.journal.record_result(succeeded, self.with_outcome())
            ended.raise_interruption()
            return ended
        if not ended.began or isinstance(ended.error, self.not_run):
            has_acted = writes and (yield from self._has_acted(ended, attempt))
            ended.raise_interruption()
            return None if has_acted else ended.result()
        if ended.error and could_not_go_on(ended.error):  # the next attempt resumes the child run
            ended.raise_interruption()
            raise ended.error
        error = ended.error or {"code": "cancelled"}
        stored = record_failure(
            held, self.event("tool.failed", {"attempt": attempt}), error, self.with_outcome()
        )
        ended.raise_interruption()
        if isinstance(ended.error, Misdeclared):
            raise ended.error
        return self._verdict_in(stored)

    def _record_with_next_request(self, succeeded: Sent) -> Plan[bool]:
        """False if the result is yet to be recorded."""
        request = self.then and self.then.event()
        requested = request and (yield from self.held.record_with_intent([succeeded], request))
        if self.then and requested:
            self.then.step = requested.step
        return bool(requested)

    def _end_as_recorded(
        self, outcome: Event, attempt: int, writes: bool
    ) -> Plan[Ended | Classification | None]:
        if outcome.type == "approval.requested":  # the tool did nothing but ask
            not_applied = self.event("receipt.checked", {"outcome": "not_applied", "attempt": attempt})
            self.held.record(*[not_applied] * writes, self.event(outcome.type, outcome.data))
            return None
        recorded = self.event(outcome.type, outcome.data | {"attempt": attempt})
        if outcome.type == "tool.succeeded":
            if not (yield from self._record_with_next_request(recorded)):
                self.held.record(*self.with_outcome(), recorded)
            return Ended(codec.json_safe(outcome.data.get("result")))
        stored = self.held.record(*self.with_outcome(), recorded)
        return self._verdict_in(stored) if outcome.type == "tool.failed" else None

    def _verdict_in(self, stored: list[Event]) -> Classification:
        verdict = classification_in(stored[-1])
        if stored[0].late or verdict.action == "stop":
            self.held.refresh()
        return verdict

    def _has_acted(self, ended: Ended, attempt: int) -> Plan[bool]:
        """A tool may act first and ask afterwards. It would then act again on the answer."""
        held = self.held
        asking = held.journal.call(self.id, self.step)
        if ended.began and (yield from check_receipt(held, asking, waits=False)):
            return held.journal.call(self.id, self.step).settled is not None
        reason = f"the tool raised {type(ended.error).__name__}" if ended.began else NEVER_BEGAN
        data = {"outcome": "not_applied", "attempt": attempt, "reason": reason}
        held.journal.record(self.event("receipt.checked", data))
        return False


def _call_if_still_allowed(
    call: CallContext, function: Callable[[CallContext], Any], writes: bool
) -> Plan[Ended]:
    held = call.held
    until = None if writes else held.stopping
    while True:
        held.confirm_lease()
        if held.cancelled:
            return replace(ended_by(held.check), began=False)
        unless = partial(held.must_confirm_again, time.monotonic()) if writes else None
        ended = yield Invoke(
            partial(function, call), call.entered(), until, in_place=True, writes=writes, unless=unless
        )
        if not isinstance(ended.error, PutOff):
            return ended


def seconds_until(held: HeldRun, moment: datetime) -> float:
    """Another clock set the moment, so the wait is bounded."""
    return min((moment - datetime.now(UTC)).total_seconds(), held.store.policy.max_wait_s)
