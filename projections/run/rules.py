"""What a guarded run allows. Each check reads the state, and refuses or returns."""

from typing import Any

from firstcause.eventstore.errors import RefusalCode, Refused
from firstcause.eventstore.events import DecisionRecordedData, HaltReason
from firstcause.projections.run.calls import Call
from firstcause.projections.run.repeats import repeat_in, repeat_of_another, warning_of, was_warned
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import HALTS

_NAMED_IN_A_REFUSAL = 10
_AMBIGUOUS = (
    "{} is ambiguous: the step has two calls with that id. "
    "A tool.failed with the phase `arguments` sends them back to the model"
)


def check_understood(state: RunState) -> None:
    if state.newer_event:
        raise Refused(
            "not_resumable",
            f"run {state.run_id} holds a {state.newer_event} event of a newer release: upgrade firstcause",
        )


def check_not_forked(state: RunState) -> None:
    if state.forked_to:
        raise forked(state.run_id, state.forked_to)


def forked(run_id: str, fork_id: str) -> Refused:
    detail = f"run {run_id} is closed for good, as the fork {fork_id} has taken its place: go on with that"
    return Refused("not_resumable", detail, {"forked_to": fork_id})


def check_epoch(state: RunState, epoch: int | None) -> None:
    if epoch is not None and epoch != state.epoch:
        raise stale_epoch(state.run_id, epoch, state.epoch)


def stale_epoch(run_id: str, given: int, current: int) -> Refused:
    detail = f"this worker has lost run {run_id}: it has epoch {given}, and the run is at {current}"
    return Refused("stale_epoch", detail, {"epoch": current})


def run_held(state: RunState) -> Refused:
    return Refused("run_held", f"run {state.run_id} is held by {state.worker or 'another worker'}")


def check_running(state: RunState, now: int) -> None:
    if state.phase != "running":
        how = "add a user message and resume it" if state.phase == "completed" else "resume it"
        raise Refused(
            "run_stopped", f"run {state.run_id} is {state.phase}: {how} first", {"status": state.phase}
        )
    if state.is_past_deadline(now):
        detail = f"run {state.run_id} is past its deadline: resume it with a new one"
        raise Refused("run_stopped", detail, {"status": state.phase, "reason": "deadline"})


def check_all_decided(state: RunState) -> None:
    if state.calls.waiting:
        raise _about(
            [call for call in state.calls.open() if call.waits],
            "decision_required",
            "a decision is missing for {}",
        )


def halted(run_id: str, reason: HaltReason) -> Refused:
    detail = f"run {run_id} waits for a person to reopen it: {HALTS[reason]}"
    return Refused("decision_required", detail, {"calls": [], "halted": reason, "run_id": run_id})


def check_not_halted(state: RunState) -> None:
    if state.halted:
        raise halted(state.run_id, state.halted)


def check_not_expired(call: Call, now: int) -> None:
    if call.waits and call.expires_at is not None and now >= call.expires_at:
        raise _about([call], "not_pending", "the time for a decision on {} has expired")


def check_editable(call: Call) -> None:
    if call.unsettled_attempt:
        raise _about([call], "not_pending", "{} may have taken effect, so its arguments cannot change")


def no_such_call(run_id: str, call_id: str | None, step: int | None) -> Refused:
    where = "" if step is None else f" in step {step}"
    return Refused("not_pending", f"run {run_id} has no call {call_id}{where}")


def nothing_to_withdraw(call: Call) -> Refused:
    if call.attempts and (call.decision == "approve" or call.in_flight or call.settled == "succeeded"):
        return _about([call], "not_pending", "{} has started, so it is too late to withdraw")
    return _about([call], "not_pending", "{} has no unused approval or `not_applied` to withdraw")


def check_model_request(state: RunState, now: int) -> None:
    check_running(state, now)
    check_not_halted(state)
    check_all_decided(state)
    # The model would take the silence for a failure and ask for the write again.
    if state.calls.unknown:
        raise _may_have_landed(list(state.calls.unknown.values()))


def check_start(state: RunState, call: Call, started: Call, identity: str) -> None:
    """`started` is the call with the name and arguments of this start, which a writer may have changed."""
    if call.settled is not None:
        raise _about([call], "call_settled", "{} is settled: " + call.settled)
    if call.dropped:
        raise _about([call], "call_settled", "{} was cancelled with its run")
    # A second attempt at a write that may have landed could pay twice.
    if call.outcome_unknown:
        raise _may_have_landed([call])
    if duplicates := [
        other for other in state.calls.open_duplicates(call, identity) if other.outcome_unknown
    ]:
        raise _may_have_landed(duplicates)
    # An approval that named no tool covers none that is declared to need one.
    if started is not call and (started.gated or (call.gated and call.tool is not None)):
        raise _about([call], "decision_required", "{} needs a decision on these arguments")
    if repeat := repeat_in(state, call, identity):
        refusal = _about([call], "decision_required", "{} needs a decision before it starts")
        earlier = _named(repeat.of) if repeat.is_unproven else None
        detail = f"{refusal.detail}: {repeat.reason}"
        raise Refused(refusal.code, detail, refusal.data | {"reason": repeat.reason, "unproven": earlier})
    if call.gated and (call.decision != "approve" or call.decision_seq < state.fork_seq):
        raise _about([call], "decision_required", "{} needs a decision before it starts")
    if call.ambiguous:
        raise _about([call], "invalid_event", _AMBIGUOUS)
    if started is not call and call.unsettled_attempt:
        raise _about([call], "invalid_event", "{} may have taken effect, so its arguments cannot change")


def check_names_one_call(state: RunState, call: Call) -> None:
    """Providers reuse ids, so a decision by id alone, late or resent, could reach a call nobody saw."""
    for earlier in state.calls.before(call):
        if earlier.gated or earlier.decision or earlier.action in ("human", "request_access"):
            raise step_needed(call.id, earlier.step, call.step)


def step_needed(call_id: str, earlier: int | None, newest: int) -> Refused:
    detail = f"steps {earlier} and {newest} both have a call {call_id}: give its `step`"
    return Refused("invalid_request", detail)


def check_knows_of_repeat(state: RunState, call: Call, data: DecisionRecordedData, approval: str) -> None:
    """An approval may come from a page that is older than the warning, or be a late copy of one that was."""
    if call.decision is not None or call.settled:
        return
    if data.seen_seq is not None:
        # An edit can make a twin of a call that has not run yet.
        warning = warning_of(state, call)
        if warning and max(warning.of.answer_seq or 0, warning.of.named_seq) > data.seen_seq:
            raise _about([call], "not_pending", "{} has changed since it was looked at")
        return
    if not (call.waits and call.approval and repeat_in(state, call, call.identity)):
        return
    if call.approves_edit and data.arguments is not None:
        return  # The edit is sent again, and an edit into a repeat is always asked about anew.
    found = "{} was found to repeat a write after its approval: to make the write again, approve it with "
    if of_another := repeat_of_another(state, call, call.identity):
        # A colleague's late approval has its own actor and reason, so neither shows that it saw the warning.
        if not was_warned(state, call, of_another):
            raise _about([call], "not_pending", found + "`seen_seq`, the run's present `seq`")
    elif approval == call.approval:
        raise _about([call], "not_pending", found + "a new reason")


def is_new_decision(
    state: RunState,
    call: Call,
    decision: str,
    supplied: str | None,
    approval: str | None,
    seen_seq: int | None,
) -> bool:
    """False for the same decision again. `approval` is a digest of who approves, and why."""
    if call.ambiguous:
        raise _about([call], "not_pending", _AMBIGUOUS)
    if call.voided:
        raise _about(
            [call], "not_pending", "{} lost its approval when the run was cancelled: reopen it first"
        )
    if call.dropped:
        raise _about([call], "not_pending", "{} was cancelled with its run")
    changed = seen_seq is not None and call.asked_seq > seen_seq
    may_be_resent = approval is not None and approval == call.approval and seen_seq is None
    if may_be_resent and call.takes_optional_decision and call.effect == "write" and call.refused_attempt:
        advice = "to try it again, approve it with a new reason"
        raise _about([call], "not_pending", "{} was refused after this same approval: " + advice)
    if approval is not None and approval == call.overruled and seen_seq is None and call.waits:
        advice = "to let it run after all, approve it with a new reason"
        raise _about([call], "not_pending", "somebody withdrew this same approval of {}: " + advice)
    would_repeat = not (call.attempts or call.settled or call.decision) and repeat_in(
        state, call, call.identity
    )
    if (call.waits or call.takes_optional_decision or would_repeat) and not changed:
        if decision != "approve" and call.started_at and _may_have_acted(call):
            raise _about([call], "not_pending", "{} has started: record its receipt instead")
        return True
    if (call.decision, call.supplied) == (decision, supplied):
        return False
    if call.decision is not None and not changed:
        raise _about([call], "not_pending", "{} already has the decision " + call.decision)
    reason = "has changed since it was looked at" if changed else "does not wait for a decision"
    raise _about([call], "not_pending", "{} " + reason)


def _may_have_acted(call: Call) -> bool:
    return call.effect != "read" and (call.settled == "succeeded" or call.outcome_unknown or call.in_flight)


def check_whole(state: RunState) -> None:
    """Its log has all that it did, and this release can read it."""
    if not state.guarded:
        raise Refused(
            "not_resumable",
            f"run {state.run_id} was only observed: a call that crashed may have left no trace, "
            "so it cannot be resumed safely",
        )
    if state.erased:
        raise Refused("not_resumable", f"run {state.run_id} is erased")
    check_understood(state)


def check_resumable(state: RunState) -> None:
    check_whole(state)
    check_not_forked(state)


def needs_reopening(state: RunState) -> bool:
    """What its worker lacked, such as a receipt function, may have been mended since."""
    return state.parked and state.parked_for_person


def check_reopenable(state: RunState, now: int) -> None:
    check_resumable(state)
    is_stopped = (
        state.phase != "running" or state.halted or needs_reopening(state) or state.is_past_deadline(now)
    )
    if state.phase == "completed" or not is_stopped:
        raise Refused("not_pending", f"run {state.run_id} is {state.status}, so there is nothing to reopen")


def check_not_cancelled(state: RunState) -> None:
    if state.cancellation:
        detail = f"run {state.run_id} is cancelled: reopen it, resume it on purpose, or send a new message"
        raise Refused("run_stopped", detail, {"status": "cancelled"})


def check_has_next_turn(state: RunState) -> None:
    if state.phase == "completed" and not state.next_turn:
        raise Refused(
            "run_stopped",
            f"run {state.run_id} is completed: it resumes only after a new user message",
            {"status": "completed"},
        )


def _may_have_landed(calls: list[Call]) -> Refused:
    return _about(calls, "outcome_unknown", "{} may have taken effect: check its receipt first")


def _about(calls: list[Call], code: RefusalCode, sentence: str) -> Refused:
    named = ", ".join(map(str, calls[:_NAMED_IN_A_REFUSAL]))
    if len(calls) > _NAMED_IN_A_REFUSAL:
        named += f" and {len(calls) - _NAMED_IN_A_REFUSAL} more"
    return Refused(code, sentence.format(named), {"calls": [_named(call) for call in calls]})


def _named(call: Call) -> dict[str, Any]:
    return {"step": call.step, "tool_call_id": call.id, "name": call.tool}
