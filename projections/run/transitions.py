"""The state machine of a tool call. Nothing else changes a call.

The state, the transcripts and the causes all read a call from here, so they cannot disagree about whether a
write happened. A call is three small machines that run side by side, and each is a table below, from a
status and a trigger to the next status. A trigger that a row lacks changes nothing. The functions after the
tables turn events into triggers, and note the times, counts and seqs that go with them.
"""

from typing import Any, Literal

from firstcause.eventstore import events, own_events
from firstcause.eventstore.records import Record
from firstcause.eventstore.signals import Action, Effect
from firstcause.projections.run.calls import Attempt, AttemptStatus, Call, CallKey, Gate
from firstcause.projections.run.repeats import warning_of
from firstcause.projections.run.state import STRICTNESS, RunState
from firstcause.projections.run.views import Settlement

_Inheriting = Record[own_events.WriteInherited.Facts]
_Naming = Record[events.ApprovalRequested.Facts] | Record[events.ToolStarted.Facts] | _Inheriting
_Succeeding = Record[events.ToolSucceeded.Facts] | Record[events.ReceiptChecked.Facts]

AttemptTrigger = Literal[
    "doubt", "refusal", "harmless_failure", "ruled_out", "refusal_proved", "questioned", "refused_again"
]
SettlementTrigger = Literal["success", "reject", "supply"]
GateTrigger = Literal["declared", "asked", "returned", "cancelled", "reopened", "passed_over", "answered"]

# What one attempt did. It begins `open`.
#   doubt             it failed, and may have taken effect
#   refusal           a write was told no, and its tool may have acted before that
#   harmless_failure  it failed, and is known to have done nothing
#   ruled_out         a receipt shows that it did not take effect, so it may be made again
#   refusal_proved    a receipt shows that a refused write did nothing, and the refusal stands
#   questioned        a person reclassified its failure as one that needs a receipt, or withdrew theirs
#   refused_again     a person withdrew their receipt of a refused write
# Only a receipt ends a doubt, and no report of a failure undoes a receipt.
ATTEMPT: dict[AttemptStatus, dict[AttemptTrigger, AttemptStatus]] = {
    "open": {
        "doubt": "doubtful",
        "refusal": "refused",
        "harmless_failure": "failed",
        "ruled_out": "not_applied",
        "questioned": "doubtful",
    },
    "refused": {
        "doubt": "doubtful",
        "harmless_failure": "failed",
        "ruled_out": "not_applied",
        "refusal_proved": "failed",
        "questioned": "doubtful",
    },
    "failed": {
        "doubt": "doubtful",
        "refusal": "refused",
        "ruled_out": "not_applied",
        "questioned": "doubtful",
        "refused_again": "refused",
    },
    "doubtful": {"ruled_out": "not_applied"},
    "not_applied": {"questioned": "doubtful", "refused_again": "refused"},
}

# How the call ended. A success always wins, however late it comes, because the write has happened.
SETTLEMENT: dict[Settlement | None, dict[SettlementTrigger, Settlement]] = {
    None: {"success": "succeeded", "reject": "rejected", "supply": "supplied"},
    "rejected": {"success": "succeeded"},
    "supplied": {"success": "succeeded"},
    "succeeded": {},
}

# Whether it needs an approval. Only a `gated` call that has no decision waits for a person.
#   declared     its tool needs approval
#   asked        someone requested approval, or the same write has succeeded as another call
#   returned     it went back to the model, so nobody is waiting for it. It still cannot start unapproved
#   cancelled    the run's cancellation took away an approval that no attempt had used
#   reopened     the run goes on after that
#   passed_over  an observed run went on without a decision
#   answered     a fork gave it the result of an earlier write, so nothing will run
GATE: dict[Gate, dict[GateTrigger, Gate]] = {
    "free": {"declared": "gated", "asked": "gated", "returned": "free_returned", "cancelled": "voided"},
    "free_returned": {"declared": "gated_returned", "asked": "gated", "cancelled": "voided"},
    "gated": {"returned": "gated_returned", "cancelled": "voided", "passed_over": "free", "answered": "free"},
    "gated_returned": {"asked": "gated", "cancelled": "voided", "passed_over": "free_returned"},
    "voided": {"returned": "voided_returned", "reopened": "gated"},
    "voided_returned": {"asked": "voided", "cancelled": "voided", "reopened": "gated_returned"},
}

_CUT_OFF_KEPT = 5
_SETTINGS_REMEMBERED = 64
"""Of an older one, a person is asked whether it is meant again."""

RETRY: dict[Effect, Action] = {
    "read": "retry_read",
    "write": "retry_write",
    "idempotent_write": "retry_write",
}


def _move_attempt(attempt: Attempt, trigger: AttemptTrigger) -> None:
    attempt.status = ATTEMPT[attempt.status].get(trigger, attempt.status)


def _move_gate(call: Call, trigger: GateTrigger) -> None:
    call.gate = GATE[call.gate].get(trigger, call.gate)


def _settle(call: Call, trigger: SettlementTrigger, seq: int) -> bool:
    """Whether this event is now the call's answer."""
    if settlement := SETTLEMENT[call.settled].get(trigger):
        call.settled, call.answer_seq = settlement, seq
    return settlement is not None


def _went_on(state: RunState, call: Call) -> None:
    if not state.guarded:
        _move_gate(call, "passed_over")
    state.calls.put(call)


def begin_step(state: RunState, step: int) -> None:
    if step > state.step:
        move_past_calls(state)
        state.step, state.responded, state.requested = step, False, False
        state.model_failures, state.model_action, state.model_not_before = 0, None, None
    elif step < state.step:
        state.in_step_order = False


def move_past_calls(state: RunState) -> None:
    """The model moves on. A guarded call that waits is not dropped, and neither is an unknown outcome."""
    for call in [*state.calls.current.values(), *(() if state.guarded else state.calls.waiting.values())]:
        call.current = False
        _went_on(state, call)


def void_approvals(state: RunState) -> None:
    for call in state.calls.open():
        # A tool may ask from inside an attempt, which is then known to have done nothing.
        is_due = call.decision == "approve" and call.settled is None and call.cleared_for_retry
        if call.has_unused_approval or is_due:
            call.decision = None
            _move_gate(call, "cancelled")
            state.calls.put(call)


def forget_approvals(state: RunState) -> None:
    """For a fork: also those under which a call would be sent again."""
    for call in state.calls.open():
        is_due = call.has_unused_approval or (call.action in (None, *RETRY.values()) and not call.given_up)
        if call.decision == "approve" and call.settled is None and is_due:
            call.decision = None
            _move_gate(call, "cancelled")
            state.calls.put(call)


def ask_again_for_voided(state: RunState, seq: int) -> None:
    for call in state.calls.open():
        if call.voided:
            _move_gate(call, "reopened")
            call.asked_seq, call.expires_at = seq, None
            state.calls.put(call)


def drop_unmade(state: RunState, *, spare_given_up: bool = False) -> None:
    """What was cancelled stays so when the user goes on. A write of unknown outcome is still settled."""
    for call in state.calls.open():
        if call.settled is None and not (spare_given_up and call.given_up):
            _move_gate(call, "reopened")
            call.dropped, call.current = True, False
            state.calls.put(call)


def give_up_failed(state: RunState) -> None:
    """The run has ended over these failures, so a resume asks the model instead."""
    for call in state.calls.current.values():
        if call.action and not call.cleared_for_retry:
            call.given_up = True


def redeclared(state: RunState, event: Record[Any]) -> None:
    for call in state.calls.open():
        if call.settled is None and call.tool in event.facts.get("tools", ()):
            effect = state.effect_of(call.tool)
            # An attempt that began as a write stays one, whatever the tool is declared to be now.
            if not call.attempts or STRICTNESS[effect] > STRICTNESS[call.effect]:
                call.effect = effect
            if not call.attempts and not call.gated and state.spec(call.tool).get("needs_approval"):
                _move_gate(call, "declared")
                call.asked_seq = event.seq
            state.calls.put(call)


def note_cut_off(state: RunState, call: Call) -> None:
    """Another worker or a person is taking over, so a write that is still open has lost its worker."""
    if not (state.guarded and call.in_flight and call.effect != "read"):
        return
    attempt = [*call.key, call.newest_attempt]
    if call.attempts[-1].epoch == state.epoch and all(each[:3] != attempt for each in state.cut_off_writes):
        state.cut_off_writes = [*state.cut_off_writes, [*attempt, state.worker]][-_CUT_OFF_KEPT:]


def parked(state: RunState, since: int) -> None:
    for call in state.calls.open():
        if call.unsettled_attempt and call.parked_at is None:
            call.parked_at = since


def start_expiries(state: RunState, now: int) -> None:
    for call in state.calls.waiting.values():
        if call.expires_at is None and (timeout_s := state.spec(call.tool).get("approval_timeout_s")):
            call.expires_at = now + int(timeout_s * 1e6)


def wait_until(event: Record[events.ModelFailed.Facts] | Record[events.ToolFailed.Facts]) -> int | None:
    wait_s = event.facts.get("wait_s")
    return event.recorded_at + int(wait_s * 1e6) if wait_s else None


def new_call(
    state: RunState, key: CallKey, tool: str | None, fingerprint: str, compared_as: str | None, seq: int
) -> Call:
    call = Call(*key, tool, fingerprint, state.effect_of(tool), seq, seq, current=key[0] >= state.step)
    call.compared_as = compared_as
    if state.guarded and state.spec(tool).get("needs_approval"):
        _move_gate(call, "declared")
    elif state.earlier_success(call, call.identity):
        _move_gate(call, "asked")
    return call


def _name_call(
    state: RunState,
    event: Record[Any],
    call_id: str,
    tool: str | None,
    fingerprint: str,
    compared_as: str | None = None,
) -> Call:
    step = event.step or 0
    begin_step(state, step)
    call = new_call(state, (step, call_id), tool, fingerprint, compared_as, event.seq)
    state.named_step = max(state.named_step, step)
    state.wants_model = state.wants_model or (step == state.step and state.phase != "completed")
    state.calls.put(call)
    return call


def named_by_model(state: RunState, event: Record[events.ModelResponded.Facts]) -> None:
    step = event.step or 0
    ran_early = step <= state.named_step
    named: set[str] = set()
    for call_id, tool, fingerprint, *compared_as in event.facts.get("calls", ()):
        # A tool may have started, and so named its call, before the response was recorded.
        call = state.find(call_id, step) if call_id in named or ran_early else None
        if call is None:
            _name_call(state, event, call_id, tool, fingerprint, *compared_as).place = len(named)
        elif call_id in named or (state.guarded and fingerprint != call.fingerprint):
            # The model's words replace an earlier naming, unless something was done in that name.
            if call_id in named or call.attempts or call.settled:
                call.ambiguous = True
            else:
                _rename(state, call, event.seq, tool, fingerprint, *compared_as)
            if call.settled is None and state.guarded and state.spec(tool).get("needs_approval"):
                _move_gate(call, "declared")
            state.calls.put(call)
        named.add(call_id)


def _named(state: RunState, event: _Naming) -> Call | None:
    """The event's call. An event that carries a name and arguments can be the first to name it."""
    call = state.find(event.tool_call_id, event.step)
    if call is None and event.tool_call_id is not None and "fp" in event.facts:
        return _name_call(state, event, event.tool_call_id, event.tool, *_fingerprints(event))
    return call


def _fingerprints(event: _Naming) -> tuple[str, str | None]:
    return event.facts["fp"], event.facts.get("compared_as")


def _rename(
    state: RunState, call: Call, seq: int, tool: str | None, fingerprint: str, compared_as: str | None = None
) -> None:
    """Other arguments make it another request, which no earlier decision covers."""
    if call.settled is None and fingerprint != call.fingerprint:
        effect = state.effect_of(tool)
        call.effect = max(call.effect, effect, key=STRICTNESS.__getitem__) if call.attempts else effect
        call.tool, call.fingerprint, call.compared_as = tool, fingerprint, compared_as
        call.named_seq = call.asked_seq = seq
        call.decision = None


def _edit(state: RunState, call: Call, seq: int, fingerprint: str, compared_as: str | None = None) -> None:
    if call.before_edit is None or call.edited_after != len(call.attempts):
        call.before_edit = [call.fingerprint, call.compared_as, call.named_seq, call.before_edit]
        call.edited_after = len(call.attempts)
    call.fingerprint, call.compared_as, call.named_seq = fingerprint, compared_as, seq
    call.asked_seq, call.operation_id = seq, None
    if state.earlier_success(call, call.identity):
        call.decision = None
        _move_gate(call, "asked")


def withdrawn(state: RunState, event: Record[events.DecisionWithdrawn.Facts]) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None:
        return
    if event.facts.get("of") == "receipt":
        _move_attempt(
            call.attempts[-1], "refused_again" if call.before_receipt == "refused" else "questioned"
        )
        call.action = call.action if call.before_receipt == "refused" else "query_receipt"
        call.before_receipt = None
    elif event.facts.get("of") == "approval":
        if call.before_edit and len(call.attempts) == call.edited_after:
            call.fingerprint, call.compared_as, call.named_seq, call.before_edit = call.before_edit
            call.edited_after = -1
        call.overruled = None if event.actor == call.decided_by else call.approval
        call.decision, call.approves_edit = None, False
        _move_gate(call, "asked")
    call.asked_seq = event.seq
    state.calls.put(call)


def approval_requested(state: RunState, event: Record[events.ApprovalRequested.Facts]) -> None:
    call = _named(state, event)
    if call is None or call.settled is not None:
        return
    if "earlier" in event.facts:
        call.earlier, call.asked_seq = event.facts["earlier"], event.seq
    if call.waits and call.tool is not None:
        return
    if not call.unsettled_attempt:
        _rename(state, call, event.seq, event.tool, *_fingerprints(event))
        call.compared_as = event.facts.get("compared_as", call.compared_as)
    if event.facts.get("anew"):
        call.decision = None
    if call.decision is None:
        _move_gate(call, "asked")
        call.asked_seq = event.seq
    state.calls.put(call)


def decided(state: RunState, event: Record[events.DecisionRecorded.Facts]) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None:
        return
    decision = event.facts["decision"]
    takes_it_as_shown = state.guarded and decision == "approve" and "edits" not in event.facts
    warning = warning_of(state, call) if takes_it_as_shown else None
    if warning and warning.of.key != call.key:
        call.warned_of = list(warning.of.key)
    elif not (takes_it_as_shown and call.attempts):  # another try of an approved repeat stays approved
        call.warned_of = None
    call.decision, call.decision_seq, call.decided_after = decision, event.seq, len(call.attempts)
    call.supplied, call.approval = event.facts.get("supplied"), event.facts.get("approval")
    call.decided_by = event.actor
    call.expires_at, call.approves_edit = None, "edits" in event.facts
    if call.approves_edit:
        _edit(state, call, event.seq, *event.facts["edits"])
    if decision != "approve":
        if _settle(call, decision, event.seq) and decision == "supply":
            _claim(state, call, event.seq)
    elif call.settled is None:
        call.failures, call.action, call.not_before = 0, None, None
        call.current, call.given_up = call.current or state.guarded, False
    state.calls.put(call)


def started(state: RunState, event: Record[events.ToolStarted.Facts]) -> None:
    call = _named(state, event)
    if call is None:
        return
    # The rules let other arguments past a decision only if it was made before the call had any.
    decision = call.decision if call.gated else None
    _rename(state, call, event.seq, event.tool, *_fingerprints(event))
    call.compared_as = event.facts.get("compared_as", call.compared_as)
    call.decision = call.decision or decision
    call.attempts.append(Attempt(event.facts["attempt"], "open", state.epoch))
    call.operation_id, call.started_at = event.facts.get("operation_id"), event.recorded_at
    call.action = call.not_before = call.parked_at = call.before_receipt = None
    call.current, call.given_up = call.current or call.step == state.step, False
    if call.effect != "read":
        state.last_write = call.identity
    if call.effect == "idempotent_write":
        call.claimed_seq = event.seq
    if target := event.facts.get("target"):
        others = [each for each in state.recent_settings if each[0] != call.identity]
        state.recent_settings = [*others, [call.identity, target]][-_SETTINGS_REMEMBERED:]
    _went_on(state, call)


def succeeded(state: RunState, event: _Succeeding) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None or not _settle(call, "success", event.seq):
        return
    call.winning_attempt = event.facts.get("attempt") if len(call.attempts) > 1 else None
    call.action = call.not_before = None
    _claim(state, call, event.seq)
    _went_on(state, call)


def inherited(state: RunState, event: _Inheriting) -> None:
    call = _named(state, event)
    if call is None:
        return
    _rename(state, call, event.seq, event.tool, *_fingerprints(event))
    _settle(call, "success", event.seq)
    _move_gate(call, "answered")
    call.inherited, call.action, call.not_before = event.facts["uses"], None, None
    _claim(state, call, event.seq)
    state.calls.put(call)


def _claim(state: RunState, call: Call, seq: int) -> None:
    """From now on, the same write needs a decision."""
    if not state.writes_once(call.tool):
        return
    call.claimed_seq = seq
    for other in state.calls.open_duplicates(call, call.identity):
        # A call that is past its attempts, or that the model has left behind, asks nothing of anyone.
        if other.settled is None and not other.gated and not other.outcome_unknown:
            _move_gate(other, "asked")
            other.asked_seq = seq
            if other.action is not None:
                _move_gate(other, "returned")
            state.calls.put(other)


def repeated(state: RunState, event: Record[own_events.WriteRepeated.Facts]) -> None:
    if (key := [event.step, event.tool_call_id]) not in state.repeated_writes:
        state.repeated_writes.append(key)


def counts_as_failure(call: Call, number: int) -> bool:
    """A second report of one attempt's failure spends no more of the budget."""
    attempt = call.attempt(number)
    if attempt is None:
        return number >= call.newest_attempt and not call.in_flight
    return attempt.status == "open"


def failed(state: RunState, event: Record[events.ToolFailed.Facts]) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None or call.settled == "succeeded":
        return
    facts = event.facts
    number, doubtful = facts.get("attempt", 0), facts.get("unknown", False)
    counts = counts_as_failure(call, number)
    attempt = call.attempt(number)
    is_harmless = call.effect == "read" or facts.get("not_applied") or not state.guarded
    trigger: AttemptTrigger = "doubt" if doubtful else "harmless_failure" if is_harmless else "refusal"
    if facts.get("withdraws"):
        _move_gate(call, "returned")
    elif attempt is None and number > call.newest_attempt and (counts or doubtful):
        call.attempts.append(Attempt(number, ATTEMPT["open"][trigger]))
    elif attempt is not None:
        _move_attempt(attempt, trigger)
    if call.refused_attempt and state.writes_once(call.tool):
        state.refused_writes[call.identity] = list(call.key)
    if counts and facts["action"] != "stop":
        call.failures += 1
    if counts and number == call.newest_attempt and call.settled is None:
        call.action = RETRY[call.effect] if facts["action"] == "stop" else facts["action"]
        call.given_up = call.given_up or state.phase == "failed"
        call.max_attempts, call.not_before = facts.get("max_attempts", 0), wait_until(event)
        call.answer_seq = event.seq
        call.asked_seq = call.asked_seq if call.waits else event.seq
    _went_on(state, call)


def receipt_checked(state: RunState, event: Record[events.ReceiptChecked.Facts]) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call and not event.facts.get("by_worker"):
        note_cut_off(state, call)
    if event.facts["outcome"] == "applied":
        if event.facts.get("sees_to_repeat"):
            seen_to = [event.step, event.tool_call_id]
            state.repeated_writes = [key for key in state.repeated_writes if key != seen_to]
        succeeded(state, event)
        return
    attempt = call.attempt(event.facts.get("attempt", 0)) if call else None
    if call is None or attempt is None or attempt.status == "not_applied" or call.settled == "succeeded":
        return
    if not event.facts.get("by_worker") and attempt is call.attempts[-1]:
        call.before_receipt = attempt.status
    if attempt.status == "refused" and call.unsettled_attempt is None and call.action != "retry_write":
        _move_attempt(attempt, "refusal_proved")
        state.calls.put(call)
        return
    # The attempts of an idempotent write share one id, so a receipt speaks for all that came before.
    for each in call.attempts:
        if each is attempt or (call.effect == "idempotent_write" and each.number < attempt.number):
            _move_attempt(each, "ruled_out")
    if not call.in_flight and call.settled is None and call.action in (None, "query_receipt", "retry_write"):
        spent = call.failures >= max(call.max_attempts, 1)
        call.action, call.given_up = "human" if spent else RETRY[call.effect], False
        call.asked_seq = call.asked_seq if call.waits else event.seq
    state.calls.put(call)


def reclassified(state: RunState, event: Record[events.ErrorReclassified.Facts]) -> None:
    call = state.find(event.tool_call_id, event.step)
    action = event.facts.get("action")
    if call is None or not action or not call.action or call.answer_seq != event.facts["error_seq"]:
        return
    if action == "query_receipt":
        if not call.attempts:
            return
        _move_attempt(call.attempts[-1], "questioned")
    call.action, call.not_before = RETRY[call.effect] if action == "stop" else action, None
    state.calls.put(call)
