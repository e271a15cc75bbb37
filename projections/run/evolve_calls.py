"""How the events of a tool call change it."""

from firstcause.eventstore.records import Record
from firstcause.eventstore.signals import Action, Effect
from firstcause.projections.run.calls import Attempt, AttemptStatus, Call, CallKey
from firstcause.projections.run.state import STRICTNESS, RunState

RETRY: dict[Effect, Action] = {
    "read": "retry_read",
    "write": "retry_write",
    "idempotent_write": "retry_write",
}


def begin_step(state: RunState, step: int) -> None:
    if step > state.step:
        leave_calls(state)
        state.step, state.responded, state.requested = step, False, False
        state.model_failures, state.model_action, state.model_not_before = 0, None, None


def leave_calls(state: RunState) -> None:
    """The model moves on. A guarded call that waits is not dropped, and neither is an unknown outcome."""
    for call in [*state.calls.current.values(), *(() if state.guarded else state.calls.waiting.values())]:
        call.current = False
        call.gated = call.gated and state.guarded
        state.calls.put(call)


def void_approvals(state: RunState) -> None:
    for call in state.calls.open():
        # A tool may ask from inside an attempt, which is then known to have done nothing.
        is_due = call.decision == "approve" and call.settled is None and call.cleared_for_retry
        if call.has_unused_approval or is_due:
            call.decision, call.gated, call.withdrawn, call.voided = None, True, False, True
            state.calls.put(call)


def ask_again_for_voided(state: RunState, event: Record) -> None:
    for call in state.calls.open():
        if call.voided:
            call.voided, call.asked_seq = False, event.seq
            state.calls.put(call)


def drop_unmade(state: RunState) -> None:
    """What was cancelled stays so when the user goes on. A write of unknown outcome is still settled."""
    for call in state.calls.open():
        if call.settled is None:
            call.dropped, call.voided, call.current = True, False, False
            state.calls.put(call)


def wait_until(event: Record) -> int | None:
    wait_s = event.facts.get("wait_s")
    return event.recorded_at + int(wait_s * 1e6) if wait_s else None


def new_call(
    state: RunState, key: CallKey, tool: str | None, fingerprint: str, compared_as: str | None, seq: int
) -> Call:
    call = Call(*key, tool, fingerprint, state.effect_of(tool), seq, seq, current=key[0] >= state.step)
    call.compared_as = compared_as
    call.gated = state.guarded and bool(
        state.spec(tool).get("needs_approval") or state.earlier_success(call, call.identity)
    )
    return call


def name_call(
    state: RunState,
    event: Record,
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


def _named(state: RunState, event: Record) -> Call | None:
    """The event's call. An event that carries a name and arguments can be the first to name it."""
    call = state.find(event.tool_call_id, event.step)
    if call is None and event.tool_call_id is not None and "fp" in event.facts:
        return name_call(state, event, event.tool_call_id, event.tool, *_fingerprints(event))
    return call


def _fingerprints(event: Record) -> tuple[str, str | None]:
    return event.facts["fp"], event.facts.get("compared_as")


def rebind(
    state: RunState, call: Call, seq: int, tool: str | None, fingerprint: str, compared_as: str | None = None
) -> None:
    """Other arguments make it another request, which no earlier decision covers."""
    if call.settled is None and fingerprint != call.fingerprint:
        effect = state.effect_of(tool)
        call.effect = max(call.effect, effect, key=STRICTNESS.__getitem__) if call.attempts else effect
        call.tool, call.fingerprint, call.compared_as = tool, fingerprint, compared_as
        call.named_seq = call.asked_seq = seq
        call.decision = None


def approval_requested(state: RunState, event: Record) -> None:
    call = _named(state, event)
    if call is None or call.settled is not None or (call.waits and call.tool is not None):
        return
    if not call.unsettled_attempt:
        rebind(state, call, event.seq, event.tool, *_fingerprints(event))
    if event.facts.get("anew"):
        call.decision = None
    if call.decision is None:
        call.gated, call.withdrawn, call.asked_seq = True, False, event.seq
    state.calls.put(call)


def decided(state: RunState, event: Record) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None:
        return
    call.decision, call.decision_seq = event.facts["decision"], event.seq
    call.supplied, call.approval = event.facts.get("supplied"), event.facts.get("approval")
    if call.settled is None and call.decision == "approve":
        call.failures, call.action, call.not_before = 0, None, None
        call.current, call.left = call.current or state.guarded, False
    elif call.settled is None:
        call.settled = "rejected" if call.decision == "reject" else "supplied"
        call.answer_seq = event.seq
        if call.settled == "supplied":
            _claim(state, call, event)
    state.calls.put(call)


def started(state: RunState, event: Record) -> None:
    call = _named(state, event)
    if call is None:
        return
    # The rules let other arguments past a decision only if it was made before the call had any.
    decision = call.decision if call.gated else None
    rebind(state, call, event.seq, event.tool, *_fingerprints(event))
    call.compared_as = event.facts.get("compared_as", call.compared_as)
    call.decision = call.decision or decision
    call.attempts.append(Attempt(event.facts["attempt"], "open", state.epoch))
    call.operation_id, call.started_at = event.facts.get("operation_id"), event.recorded_at
    call.action = call.not_before = None
    call.current, call.left = call.current or call.step == state.step, False
    call.gated = call.gated and state.guarded
    if call.effect != "read":
        state.last_write = call.identity
    if call.effect == "idempotent_write":
        call.claimed_seq = event.seq
    state.calls.put(call)


def succeeded(state: RunState, event: Record) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None or call.settled == "succeeded":
        return
    call.settled, call.answer_seq = "succeeded", event.seq
    call.winning_attempt = event.facts.get("attempt") if len(call.attempts) > 1 else None
    call.action = call.not_before = None
    call.gated = call.gated and state.guarded
    _claim(state, call, event)
    state.calls.put(call)


def _claim(state: RunState, call: Call, event: Record) -> None:
    if not state.writes_once(call.tool):
        return
    call.claimed_seq = event.seq
    for twin in state.calls.open_twins(call, call.identity):
        # A twin that is past its attempts, or that the model has left behind, asks nothing of anyone.
        if twin.settled is None and not twin.gated and not twin.outcome_unknown:
            twin.gated, twin.asked_seq = True, event.seq
            twin.withdrawn = twin.action is not None
            state.calls.put(twin)


def repeated(state: RunState, event: Record) -> None:
    if (key := [event.step, event.tool_call_id]) not in state.repeated_writes:
        state.repeated_writes.append(key)


def counts_as_failure(call: Call, number: int) -> bool:
    """A second report of one attempt's failure spends no more of the budget."""
    attempt = call.attempt(number)
    if attempt is None:
        return number >= call.newest_attempt and not call.in_flight
    return attempt.status == "open"


def failed(state: RunState, event: Record) -> None:
    call = state.find(event.tool_call_id, event.step)
    if call is None or call.settled == "succeeded":
        return
    facts = event.facts
    number, doubtful = facts.get("attempt", 0), facts.get("unknown", False)
    counts = counts_as_failure(call, number)
    attempt = call.attempt(number)
    is_harmless = call.effect == "read" or facts.get("not_applied") or not state.guarded
    status: AttemptStatus = "doubtful" if doubtful else "failed" if is_harmless else "refused"
    if facts.get("withdraws"):
        call.withdrawn = True
    elif attempt is None and number > call.newest_attempt and (counts or doubtful):
        call.attempts.append(Attempt(number, status))
    elif attempt is not None and attempt.status in ("open", "refused", "failed"):
        attempt.status = status
    if call.refused_attempt and state.writes_once(call.tool):
        state.refused_writes[call.identity] = list(call.key)
    if counts and facts["action"] != "stop":
        call.failures += 1
    if counts and number == call.newest_attempt and call.settled is None:
        call.action = RETRY[call.effect] if facts["action"] == "stop" else facts["action"]
        call.left = call.left or state.phase == "failed"
        call.max_attempts, call.not_before = facts.get("max_attempts", 0), wait_until(event)
        call.answer_seq = event.seq
        call.asked_seq = call.asked_seq if call.waits else event.seq
    call.gated = call.gated and state.guarded
    state.calls.put(call)


def receipt_checked(state: RunState, event: Record) -> None:
    if event.facts["outcome"] == "applied":
        if event.facts.get("sees_to_repeat"):
            state.repeated_writes.remove([event.step, event.tool_call_id])
        succeeded(state, event)
        return
    call = state.find(event.tool_call_id, event.step)
    attempt = call.attempt(event.facts.get("attempt", 0)) if call else None
    if call is None or attempt is None or attempt.status == "not_applied" or call.settled == "succeeded":
        return
    if attempt.status == "refused" and call.unsettled_attempt is None and call.action != "retry_write":
        attempt.status = "failed"  # its refusal stands, and is now proved
        state.calls.put(call)
        return
    # The attempts of an idempotent write share one id, so a receipt speaks for all that came before.
    for each in call.attempts:
        if each is attempt or (call.effect == "idempotent_write" and each.number < attempt.number):
            each.status = "not_applied"
    if not call.in_flight and call.settled is None and call.action in (None, "query_receipt", "retry_write"):
        spent = call.failures >= max(call.max_attempts, 1)
        call.action, call.left = "human" if spent else RETRY[call.effect], False
        call.asked_seq = call.asked_seq if call.waits else event.seq
    state.calls.put(call)


def reclassified(state: RunState, event: Record) -> None:
    call = state.find(event.tool_call_id, event.step)
    action = event.facts.get("action")
    if call is None or not action or not call.action or call.answer_seq != event.facts["error_seq"]:
        return
    if action == "query_receipt":
        if not call.attempts:
            return
        call.attempts[-1].status = "doubtful"
    call.action, call.not_before = RETRY[call.effect] if action == "stop" else action, None
    state.calls.put(call)
