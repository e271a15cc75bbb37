"""Judges a call by the log: it starts, is answered without the server, or waits.

Every change here is made on condition that what was read still holds. So a race ends in a refusal, after
which the call is judged again, and no proxy needs a lock.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from mcp.types import INVALID_PARAMS

from firstcause import Refused
from firstcause.adapter import CallStart, Claim, LeaseTerms, ProxyPolicy, RunSummary
from firstcause.integrations.mcp import answers
from firstcause.integrations.mcp.attempts import Attempt, Attempts
from firstcause.integrations.mcp.calls import Call
from firstcause.integrations.mcp.json_values import Json
from firstcause.integrations.mcp.replies import Answer, Reply, error_reply, is_question
from firstcause.integrations.mcp.runs import (
    CALL_ID,
    CLIENT_LEFT,
    REPEAT,
    Runs,
    Standing,
    event_of_call,
    id_in,
    new_id,
    state_digest,
)

_LOOKS_WITHOUT_A_PAUSE = 10


@dataclass(frozen=True)
class Wait:
    answer: Answer
    """For the client, if the wait outlasts the hold."""
    unproven: Standing | None = None
    """A write whose receipt would end the wait."""


Verdict = Attempt | Answer | Reply | Wait


@dataclass
class Arrival:
    """What is remembered of one request between the looks at it."""

    has_run: bool = False
    """It has begun a run that asks a person."""
    ahead: dict[str, float] | None = None
    """The writes of its tool that others were running when it came, each with when that was seen."""
    unsettled: dict[str, float] = field(default_factory=dict)
    """By run: for how long its write had been seen unsettled when this request last asked its receipt."""


@contextmanager
def unless_overtaken() -> Iterator[None]:
    """Leaves the block if another proxy or a person has acted since it read the run."""
    try:
        yield
    except Refused as refusal:
        if refusal.code not in ("id_conflict", "seq_conflict", "run_held"):
            raise


class Gate:
    def __init__(self, runs: Runs, attempts: Attempts, settings: ProxyPolicy) -> None:
        self._runs, self._store, self._attempts, self._settings = runs, runs.store, attempts, settings

    def judge(self, call: Call, arrival: Arrival) -> Verdict:
        if not (call.tool.is_compared or call.approval_reason):
            return self._begin(self._runs.lone_id(call), call, arrival)
        for _ in range(_LOOKS_WITHOUT_A_PAUSE):
            with unless_overtaken():
                if verdict := self._judge_in_series(call, arrival):
                    return verdict
        return Wait(answers.overtaken())

    def _judge_in_series(self, call: Call, arrival: Arrival, edited: str | None = None) -> Verdict | None:
        """None after a change, which calls for another look.

        `edited` is a run of another series, whose approval has made it this call.
        """
        runs = self._runs
        series = runs.series_of(call)
        length = runs.length_of_series(series)
        next_id = id_in(series, length + 1)
        if length:
            latest = runs.standing(id_in(series, length))
            if latest.is_being_run:
                return Wait(answers.still_running(latest.run_id))
            if latest.call.outcome_unknown and not latest.run.erased:
                return Wait(answers.outcome_unknown(latest.run_id), latest)
            if latest.waits:
                return self._while_it_waits(call, latest, series, length)
            if latest.is_approved or (latest.may_be_sent_again and runs.arguments(latest) == call.arguments):
                approved = replace(call, arguments=runs.arguments(latest))
                if runs.series_of(approved) != series and edited is None:
                    return self._judge_in_series(approved, arrival, latest.run_id)
                return self._resume(latest, approved, arrival)
            if latest.may_be_sent_again:  # so that no other proxy resumes it beside the next run
                self._store.append(latest.run_id, [runs.ending("not made")], latest.run.seq)
                return None
            if latest.can_be_ended:
                runs.close(latest)
                return None
            if call.answers_question and is_question(question := runs.answer(latest).get("result")):
                return self._go_on_after(question, latest, next_id, call, arrival, edited)
        earlier = self._precedent(call, series, length)
        if earlier and (verdict := self._after(earlier, next_id, call, arrival)):
            return verdict
        if edited:
            self._store.append(next_id, [runs.opening(call, parent=edited), runs.ending()], expected_seq=0)
            return None
        if reason := call.approval_reason:
            self._ask(next_id, call, arrival, reason)
            return None
        return self._begin(next_id, call, arrival, _inherited_id(call, earlier))

    def _precedent(self, call: Call, series: str, length: int) -> Standing | None:
        """The run that bears on this call. A write that is known to be overwritten is as good as not made.

        Only the policy can know that. A guess leads to asking a person.
        """
        earlier, tool = self._newest_equal(call, series, length), call.tool
        overwrites = tool.is_compared and tool.declared_writes == "overwrite"
        if earlier and overwrites and self._runs.writer_since(earlier, tool.declared_undoers):
            stands = earlier.call.outcome_unknown or earlier.call.settled == "rejected"
            return earlier if stands else None
        return earlier

    def _newest_equal(self, call: Call, series: str, length: int) -> Standing | None:
        """In its own series, or else in one that was restored here."""
        if earlier := self._precedent_in(series, length):
            return earlier
        runs = self._runs
        found = (
            self._precedent_in(each, runs.length_of_series(each)) for each in runs.restored_series_of(call)
        )
        return next(filter(None, found), None)

    def _precedent_in(self, series: str, length: int) -> Standing | None:
        """The newest recent run of the series that did something, or else one that a person rejected."""
        rejected = None
        for number in range(length, 0, -1):
            standing = self._runs.standing(id_in(series, number))
            if standing.call.outcome_unknown:
                return standing
            if (self._runs.age_s(standing) or 0) >= self._settings.repeat_window_s:
                break
            if standing.call.settled == "rejected":
                rejected = rejected or standing
            elif not standing.left_no_trace:
                return rejected or standing
        return rejected

    def _after(self, earlier: Standing, next_id: str, call: Call, arrival: Arrival) -> Verdict | None:
        """None if the earlier run does not stand in this call's way."""
        if earlier.call.settled == "rejected":
            if repeat := self._runs.newest(earlier.run_id, REPEAT):
                first = self._runs.standing(repeat.caused_by or earlier.run_id)
                advice = "A person has refused to let it be made again."
                return answers.from_earlier(
                    self._runs, first, call, advice, self._runs.overwriter(first, call)
                )
            return answers.rejected(earlier.run_id, self._runs.answer(earlier).get("reason"))
        # Under its first operation id, the last of A, B, A would be taken for a resend, and leave B.
        overwriter = self._runs.overwriter(earlier, call)
        if earlier.call.settled == "supplied":
            return answers.from_earlier(self._runs, earlier, call, "", overwriter)
        if not (call.tool.writes_once or overwriter):
            return None
        result = self._runs.answer(earlier).get("result")
        if is_question(result) and result.get("requestState") is None:
            return None  # the server remembers nothing of it, so its own next round would begin anew too
        if self._is_worth_a_receipt(earlier, call, arrival):
            return Wait(answers.from_earlier(self._runs, earlier, call, "Call it again in a while."), earlier)
        reason = f"it repeats {earlier.run_id}, which {answers.fate(earlier, result, overwriter)}"
        self._ask(next_id, call, arrival, reason, repeats=earlier.run_id)
        return self._answer_to_repeat(earlier, call, next_id, overwriter)

    def _answer_to_repeat(
        self, earlier: Standing, call: Call, asking_id: str, overwriter: str | None
    ) -> Answer:
        """The earlier result, if that still says how things stand. It is not held, as nobody expects it."""
        if earlier.call.settled and overwriter:
            return answers.waiting_as_a_repeat(self._runs, earlier, call, asking_id, overwriter)
        return answers.from_earlier(self._runs, earlier, call, answers.how_to_allow(asking_id))

    def _is_worth_a_receipt(self, earlier: Standing, call: Call, arrival: Arrival) -> bool:
        """For a refused write, until its receipt has had the time to say no."""
        receipt = call.tool.rules.receipt
        if receipt is None or not earlier.call.refused_attempt or earlier.run.erased:
            return False
        return arrival.unsettled.get(earlier.run_id, -1.0) < receipt.settle_s

    def _while_it_waits(self, call: Call, latest: Standing, series: str, length: int) -> Verdict | None:
        if self._runs.newest(latest.run_id, REPEAT) is None:
            return Wait(answers.waiting(latest.run_id))
        if earlier := self._precedent(call, series, length - 1):
            return self._answer_to_repeat(earlier, call, latest.run_id, self._runs.overwriter(earlier, call))
        self._runs.withdraw_repeat(latest)
        return None

    def _go_on_after(
        self, question: Json, latest: Standing, next_id: str, call: Call, arrival: Arrival, edited: str | None
    ) -> Verdict | None:
        """A call's next round has the arguments, the approval and the operation id of its first."""
        if question.get("requestState") not in (None, state_digest(call.request_state)):
            return error_reply(INVALID_PARAMS, "requestState is not that of this call's newest result")
        same = replace(call, arguments=self._runs.arguments(latest))
        if self._runs.series_of(same) != self._runs.series_of(call) and edited is None:
            return self._judge_in_series(same, arrival, latest.run_id)
        return self._begin(next_id, same, arrival, latest.call.operation_id)

    def _ask(
        self, run_id: str, call: Call, arrival: Arrival, reason: str, repeats: str | None = None
    ) -> None:
        events = [self._runs.opening(call, with_schema=True)]
        if repeats:  # in the envelope, so that it outlives an erasure
            events.append({"type": REPEAT, "caused_by": repeats, "data": {"of": repeats}})
        named = {"name": call.tool.name, "arguments": call.arguments}
        events.append(event_of_call("approval.requested", reason=reason, **named))
        self._store.append(run_id, events, expected_seq=0)
        arrival.has_run = True

    def _begin(self, run_id: str, call: Call, arrival: Arrival, operation_id: str | None = None) -> Verdict:
        if wait := self._wait_for_tool(call, arrival):
            return wait
        operation_id = operation_id or f"op_{new_id()}"
        named = {"name": call.tool.name, "arguments": call.arguments}
        events = [self._runs.opening(call), event_of_call("tool.started", operation_id=operation_id, **named)]
        with self._attempts.starting(run_id, call, operation_id, number=1, epoch=1) as attempt:
            self._store.begin(
                run_id, events, LeaseTerms(worker=attempt.worker, lease_s=self._settings.lease_s)
            )
        return attempt

    def _resume(self, standing: Standing, call: Call, arrival: Arrival) -> Verdict:
        if wait := self._wait_for_tool(call, arrival):
            return wait
        run, operation_id = standing.run, standing.call.operation_id or f"op_{new_id()}"
        number = standing.call.attempts + 1
        with self._attempts.starting(run.run_id, call, operation_id, number, run.epoch + 1) as attempt:
            claim = Claim(
                worker=attempt.worker,
                lease_s=self._settings.lease_s,
                reopen=False,
                take_over=True,  # its call is not in flight, so a lease that still runs guards nothing
                expected_seq=run.seq,
                start=CallStart(tool_call_id=CALL_ID, operation_id=operation_id),
            )
            self._store.claim(run.run_id, claim)
        return attempt

    def _wait_for_tool(self, call: Call, arrival: Arrival) -> Wait | None:
        """Any write may be a reworded retry of one whose client never heard how it ended."""
        if not call.tool.writes:
            return None
        prefix = self._runs.prefix_of(call.tool.name)
        listed = self._store.runs(unsettled=True, agent=self._runs.name)
        open_writes = [
            run
            for run in listed
            if run.run_id.startswith(prefix) and not self._attempts.is_awaited(run.worker)
        ]
        if arrival.ahead is None:
            arrival.ahead = {run.run_id: time.monotonic() for run in open_writes if run.held}
        for run in open_writes:
            if run.held:
                if run.run_id in arrival.ahead and self._may_be_lost(run, arrival.ahead[run.run_id]):
                    return Wait(answers.still_running(run.run_id))
            elif (standing := self._runs.standing(run.run_id)).call.outcome_unknown:
                if standing.is_being_run:
                    return Wait(answers.still_running(run.run_id))
                return Wait(answers.outcome_unknown(standing.run_id), standing)
        return None

    def _may_be_lost(self, run: RunSummary, seen_at: float) -> bool:
        """A lease that has outlasted its term was renewed, so its proxy did not die before this call came."""
        is_alive = time.monotonic() - seen_at > self._settings.lease_s * 1.1
        return not is_alive or self._runs.newest(run.run_id, CLIENT_LEFT) is not None


def _inherited_id(call: Call, earlier: Standing | None) -> str | None:
    is_idempotent = call.tool.is_compared and not call.tool.writes_once
    return earlier.call.operation_id if earlier and is_idempotent else None
