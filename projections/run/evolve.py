"""The fold that everything else reads. It sees envelopes alone, so it gives the same after an erasure."""

from collections.abc import Callable
from typing import Any

from firstcause.eventstore import events, own_events
from firstcause.eventstore.catalog import ERRORS, is_newer
from firstcause.eventstore.records import Record
from firstcause.eventstore.stored import BareEvent, Event
from firstcause.projections.run import transitions
from firstcause.projections.run.state import RunState
from firstcause.projections.run.transitions import begin_step, move_past_calls, wait_until


def evolve(state: RunState, event: Record) -> None:
    """Brings the state past one more event, in place."""
    state.seq = event.seq
    state.updated_at = event.recorded_at
    state.errors += event.type in ERRORS
    apply = _APPLY.get(event.type)
    if (apply is None or event.version > 1) and is_newer(event.type, event.version):
        state.newer_event = event.type
        return
    if apply is None:
        return
    # Tokens were spent whether or not the response counts.
    if usage := event.facts.get("usage"):
        state.input_tokens += usage[0]
        state.output_tokens += usage[1]
    if (event.late or "ignored" in event.facts) and not counts(event):
        return
    for tool, effect in event.facts.get("effects", {}).items():
        state.tools[tool] = {"effect": effect}
    apply(state, event)


def counts(event: Record | Event | BareEvent) -> bool:
    """Of what a worker sends after it has lost the run, only what tells of a side effect counts."""
    if event.facts.get("ignored"):
        return False
    return not event.late or event.type in ("tool.succeeded", "tool.failed") or reports_success(event)


def reports_success(event: Record | Event | BareEvent) -> bool:
    return event.type == "tool.succeeded" or event.facts.get("outcome") == "applied"


def _run_started(state: RunState, event: Record[events.RunStarted.Facts]) -> None:
    state.started_at = event.recorded_at
    state.agent = event.facts.get("agent")
    state.mode = event.facts.get("mode", "guarded")
    state.parent = event.facts.get("parent")
    _take_over(state, event.facts)


def _run_reopened(
    state: RunState, event: Record[events.RunReopened.Facts] | Record[own_events.RunResumed.Facts]
) -> None:
    if state.phase != "running":
        state.model_failures = 0
    state.phase, state.stop_reason, state.cancellation = "running", None, None
    state.deadline = event.facts.get("deadline")
    transitions.ask_again_for_voided(state, event.seq)


def _run_resumed(state: RunState, event: Record[own_events.RunResumed.Facts]) -> None:
    _run_reopened(state, event)
    state.requested = state.next_turn = state.request_dropped = False
    _take_over(state, event.facts)
    transitions.redeclared(state, event)


def _take_over(state: RunState, facts: events.TakeoverFacts) -> None:
    state.epoch = facts.get("epoch", 0)
    state.worker = facts.get("worker")
    state.deadline = facts.get("deadline")
    state.tools.update(facts.get("tools", {}))
    state.guards_undeclared = facts.get("format", 1) > 1


def _message_added(state: RunState, event: Record[events.MessageAdded.Facts]) -> None:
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
            state.request_dropped = not state.responded
            transitions.drop_unmade(state)
    else:
        state.system_seq = event.seq


def _model_requested(state: RunState, event: Record) -> None:
    step = event.step or 0
    if step < state.step_to_request:
        return
    begin_step(state, step)
    move_past_calls(state)
    state.provider, state.model = event.provider, event.model
    state.requested, state.wants_model = True, True
    state.unseen_message = state.next_turn = state.request_dropped = False
    state.requested_seq = event.seq
    state.model_action = state.model_not_before = None


def _model_responded(state: RunState, event: Record[events.ModelResponded.Facts]) -> None:
    step = event.step or 0
    begin_step(state, step)
    transitions.named_by_model(state, event)
    if state.request_dropped and state.requested:
        transitions.drop_unmade(state)
    if "saw_until" in event.facts:
        state.in_step_order = False
    if step == state.step:
        state.wants_model = bool(event.facts.get("calls")) or state.unseen_message
        state.next_turn = state.unseen_message
        state.responded, state.requested, state.unseen_message = True, False, False
        state.model_failures, state.model_action, state.model_not_before = 0, None, None


def _model_failed(state: RunState, event: Record[events.ModelFailed.Facts]) -> None:
    step = event.step or 0
    if step < state.step_to_request:
        return
    begin_step(state, step)
    state.requested, state.wants_model, state.unseen_message = False, True, False
    if event.facts["action"] != "stop":
        state.model_failures += 1
        state.model_action, state.model_error_seq = event.facts["action"], event.seq
        state.model_not_before = wait_until(event)


def _error_reclassified(state: RunState, event: Record[events.ErrorReclassified.Facts]) -> None:
    action = event.facts.get("action")
    if event.tool_call_id is not None:
        transitions.reclassified(state, event)
    elif action and state.model_action and state.model_error_seq == event.facts["error_seq"]:
        state.model_action = None if action == "stop" else action


def _run_cancelled(state: RunState, event: Record[events.RunCancelled.Facts]) -> None:
    # A cancellation that loses the race with the run's end has nothing to stop.
    if state.phase == "completed":
        return
    stands = cancellation_stands(event.facts.get("reason"), event.actor)
    if stands or not state.cancellation:
        state.phase, state.stop_reason, state.stop_seq = "cancelled", event.facts.get("reason"), event.seq
    if stands and state.guarded and state.cancellation != "own":
        state.cancellation = "with_parent" if event.facts.get("with_parent") else "own"
    if stands and event.facts.get("voids"):
        transitions.void_approvals(state)


def cancellation_stands(reason: str | None, actor: str | None) -> bool:
    """All but that of Ctrl-C or a cancelled task, after which running the program again goes on."""
    return reason != "interrupt" or actor is not None


def _run_failed(state: RunState, event: Record[events.RunFailed.Facts]) -> None:
    # A cancellation stands until a resume. An observed run goes on without one, and may then fail anew.
    if state.phase != "cancelled" or not (state.guarded or event.category == "cancelled"):
        state.phase, state.stop_reason, state.stop_seq = "failed", event.facts.get("stop_reason"), event.seq
    state.model_action = state.model_not_before = None
    transitions.give_up_failed(state)


def _run_completed(state: RunState, event: Record[events.RunCompleted.Facts]) -> None:
    # The worker may complete a turn just after the user has opened the next.
    state.wants_model = state.next_turn = (
        state.next_turn and state.guarded and state.user_seq > state.stop_seq
    )
    state.phase, state.stop_reason, state.stop_seq = "completed", event.facts.get("stop_reason"), event.seq
    state.model_action = state.model_not_before = state.cancellation = None
    move_past_calls(state)


def _sets(flag: str, value: bool) -> Callable[[RunState, Record], None]:
    return lambda state, _: setattr(state, flag, value)


# The other types change nothing. An error's own facts carry what its classification decided.
_APPLY: dict[str, Callable[[RunState, Record[Any]], None]] = {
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
    "approval.requested": transitions.approval_requested,
    "decision.recorded": transitions.decided,
    "tool.started": transitions.started,
    "tool.succeeded": transitions.succeeded,
    "tool.failed": transitions.failed,
    "receipt.checked": transitions.receipt_checked,
    "write.repeated": transitions.repeated,
    "error.reclassified": _error_reclassified,
    "run.erased": _sets("erased", True),
    "hold.placed": _sets("legal_hold", True),
    "hold.lifted": _sets("legal_hold", False),
}
