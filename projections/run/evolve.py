"""The fold that everything else reads. It sees envelopes alone, so it gives the same after an erasure."""

from collections.abc import Callable
from typing import Any

from firstcause.eventstore.catalog import ERRORS, is_newer
from firstcause.eventstore.records import Record
from firstcause.projections.run import evolve_calls
from firstcause.projections.run.evolve_calls import begin_step, leave_calls, name_call, rebind, wait_until
from firstcause.projections.run.state import STRICTNESS, RunState


def evolve(state: RunState, event: Record) -> None:
    """Brings the state past one more event, in place."""
    state.seq = event.seq
    state.updated_at = event.recorded_at
    state.errors += event.type in ERRORS
    apply = _APPLY.get(event.type)
    if (apply is None or event.version > 1) and is_newer(event.type, event.version):
        state.foreign = event.type
        return
    if apply is None:
        return
    # Tokens were spent whether or not the response counts.
    if usage := event.facts.get("usage"):
        state.input_tokens += usage[0]
        state.output_tokens += usage[1]
    if event.facts.get("ignored") or (event.late and not _tells_of_a_side_effect(event)):
        return
    for tool, effect in event.facts.get("effects", {}).items():
        state.tools[tool] = {"effect": effect}
    apply(state, event)


def _tells_of_a_side_effect(event: Record) -> bool:
    return event.type in ("tool.succeeded", "tool.failed") or event.facts.get("outcome") == "applied"


def _run_started(state: RunState, event: Record) -> None:
    state.started_at = event.recorded_at
    state.agent = event.facts.get("agent")
    state.mode = event.facts.get("mode", "guarded")
    state.parent = event.facts.get("parent")
    _take_over(state, event.facts)


def _run_reopened(state: RunState, event: Record) -> None:
    if state.phase != "running":
        state.model_failures = 0
    state.phase, state.stop_reason, state.cancellation = "running", None, None
    state.deadline = event.facts.get("deadline")
    evolve_calls.ask_again_for_voided(state, event)


def _run_resumed(state: RunState, event: Record) -> None:
    _run_reopened(state, event)
    state.requested = state.next_turn = False
    _take_over(state, event.facts)
    for call in state.calls.open():
        if call.settled is None and call.tool in event.facts.get("tools", ()):
            effect = state.effect_of(call.tool)
            # An attempt that began as a write stays one, whatever the tool is declared to be now.
            if not call.attempts or STRICTNESS[effect] > STRICTNESS[call.effect]:
                call.effect = effect
            if not call.attempts and not call.gated and state.spec(call.tool).get("needs_approval"):
                call.gated, call.asked_seq = True, event.seq
            state.calls.put(call)


def _take_over(state: RunState, facts: dict[str, Any]) -> None:
    state.epoch = facts.get("epoch", 0)
    state.worker = facts.get("worker")
    state.deadline = facts.get("deadline")
    state.tools.update(facts.get("tools", {}))
    state.guards_undeclared = facts.get("format", 1) > 1


def _message_added(state: RunState, event: Record) -> None:
    state.wants_model = True
    state.unseen_message = state.requested
    if event.facts.get("role") == "user":
        state.user_seq = event.seq
        state.user_messages += 1
        state.next_turn = state.next_turn or state.responded or state.requested or state.phase == "completed"
        if not event.facts.get("repeats"):
            state.request_seq, state.refused_writes = event.seq, {}
        if event.facts.get("reopens"):
            state.cancellation = None
            state.deadline = None if state.is_past_deadline(event.recorded_at) else state.deadline
            evolve_calls.drop_unmade(state)


def _model_requested(state: RunState, event: Record) -> None:
    step = event.step or 0
    if step < state.step_to_request:
        return
    begin_step(state, step)
    leave_calls(state)
    state.provider, state.model = event.provider, event.model
    state.requested, state.wants_model = True, True
    state.unseen_message = state.next_turn = False
    state.model_action = state.model_not_before = None


def _model_responded(state: RunState, event: Record) -> None:
    step = event.step or 0
    begin_step(state, step)
    ran_early = step <= state.named_step
    named: set[str] = set()
    for call_id, tool, fingerprint, *compared_as in event.facts.get("calls", ()):
        # A tool may have started, and so named its call, before the response was recorded.
        call = state.find(call_id, step) if call_id in named or ran_early else None
        if call is None:
            name_call(state, event, call_id, tool, fingerprint, *compared_as).place = len(named)
        elif call_id in named or (state.guarded and fingerprint != call.fingerprint):
            # The model's words replace an earlier naming, unless something was done in that name.
            if call_id in named or call.attempts or call.settled:
                call.ambiguous = True
            else:
                rebind(state, call, event.seq, tool, fingerprint, *compared_as)
            if call.settled is None and state.guarded and state.spec(tool).get("needs_approval"):
                call.gated = True
            state.calls.put(call)
        named.add(call_id)
    if step == state.step:
        state.wants_model = bool(named) or state.unseen_message
        state.next_turn = state.unseen_message
        state.responded, state.requested, state.unseen_message = True, False, False
        state.model_failures, state.model_action, state.model_not_before = 0, None, None


def _model_failed(state: RunState, event: Record) -> None:
    step = event.step or 0
    if step < state.step_to_request:
        return
    begin_step(state, step)
    state.requested, state.wants_model, state.unseen_message = False, True, False
    if event.facts["action"] != "stop":
        state.model_failures += 1
        state.model_action, state.model_error_seq = event.facts["action"], event.seq
        state.model_not_before = wait_until(event)


def _error_reclassified(state: RunState, event: Record) -> None:
    action = event.facts.get("action")
    if event.tool_call_id is not None:
        evolve_calls.reclassified(state, event)
    elif action and state.model_action and state.model_error_seq == event.facts["error_seq"]:
        state.model_action = None if action == "stop" else action


def _run_cancelled(state: RunState, event: Record) -> None:
    # A cancellation that loses the race with the run's end has nothing to stop.
    if state.phase == "completed":
        return
    stands = cancellation_stands(event.facts.get("reason"), event.actor)
    if stands or not state.cancellation:
        state.phase, state.stop_reason, state.stop_seq = "cancelled", event.facts.get("reason"), event.seq
    if stands and state.guarded and state.cancellation != "own":
        state.cancellation = "with_parent" if event.facts.get("with_parent") else "own"
    if stands and event.facts.get("voids"):
        evolve_calls.void_approvals(state)


def cancellation_stands(reason: str | None, actor: str | None) -> bool:
    """All but that of Ctrl-C or a cancelled task, after which running the program again goes on."""
    return reason != "interrupt" or actor is not None


def cancellation_outlasts(failure_category: str | None, *, guarded: bool) -> bool:
    """A cancellation stands until a resume. An observed run goes on without one, and may then fail anew."""
    return guarded or failure_category == "cancelled"


def _run_failed(state: RunState, event: Record) -> None:
    if state.phase != "cancelled" or not cancellation_outlasts(event.category, guarded=state.guarded):
        state.phase, state.stop_reason, state.stop_seq = "failed", event.facts.get("stop_reason"), event.seq
    state.model_action = state.model_not_before = None
    for call in state.calls.current.values():
        if call.action and not call.cleared_for_retry:
            call.left = True


def _run_completed(state: RunState, event: Record) -> None:
    # The worker may complete a turn just after the user has opened the next.
    state.wants_model = state.next_turn = (
        state.next_turn and state.guarded and state.user_seq > state.stop_seq
    )
    state.phase, state.stop_reason, state.stop_seq = "completed", event.facts.get("stop_reason"), event.seq
    state.model_action = state.model_not_before = state.cancellation = None
    leave_calls(state)


def _sets(flag: str, value: bool) -> Callable[[RunState, Record], None]:
    return lambda state, _: setattr(state, flag, value)


# The other types change nothing. An error's own facts carry what its classification decided.
_APPLY: dict[str, Callable[[RunState, Record], None]] = {
    "run.started": _run_started,
    "run.resumed": _run_resumed,
    "run.cancelled": _run_cancelled,
    "run.reopened": _run_reopened,
    "run.failed": _run_failed,
    "run.completed": _run_completed,
    "message.added": _message_added,
    "model.requested": _model_requested,
    "model.responded": _model_responded,
    "model.failed": _model_failed,
    "approval.requested": evolve_calls.approval_requested,
    "decision.recorded": evolve_calls.decided,
    "tool.started": evolve_calls.started,
    "tool.succeeded": evolve_calls.succeeded,
    "tool.failed": evolve_calls.failed,
    "receipt.checked": evolve_calls.receipt_checked,
    "write.repeated": evolve_calls.repeated,
    "error.reclassified": _error_reclassified,
    "run.erased": _sets("erased", True),
    "hold.placed": _sets("legal_hold", True),
    "hold.lifted": _sets("legal_hold", False),
}
