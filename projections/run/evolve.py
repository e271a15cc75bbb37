"""The fold that everything else reads. It sees envelopes alone, so it gives the same after an erasure."""

from collections.abc import Callable
from typing import Any

from firstcause.eventstore import events, own_events
from firstcause.eventstore.catalog import ERRORS, is_newer
from firstcause.eventstore.records import EARLY, Record
from firstcause.eventstore.stored import BareEvent, Event
from firstcause.projections.run import transitions
from firstcause.projections.run.readiness import ready_at
from firstcause.projections.run.state import RunState
from firstcause.projections.run.transitions import begin_step, move_past_calls, wait_until
from firstcause.projections.usage.charges import REPLIES, needs_recount

# The worker's own events in the middle of a turn, which leave a run as ready as it was.
_ROUTINE = frozenset({"model.requested", "model.responded", "tool.started", "tool.succeeded"})
_WAKING = frozenset(
    {
        "decision.recorded",
        "decision.withdrawn",
        "error.reclassified",
        "run.reopened",
        "run.woken",
        "run.cancelled",
    }
)
# A user's later message raises no question, so it costs the run no place in the line for a person.
_ASKING = frozenset(
    {
        "model.responded",
        "approval.requested",
        "tool.started",
        "tool.failed",
        "write.repeated",
        "run.halted",
        "run.reopened",
        "decision.withdrawn",
    }
)
_FAILURES_COUNTED = 64
_NOT_INHERITED = (
    *("input_tokens", "output_tokens", "cost", "steps", "turn_steps", "unpriced", "undercounted"),
    *("budget", "allowance", "halted", "errors", "same_failures", "crashes", "legal_hold"),
    *("model_failures", "model_action", "model_not_before", "requested", "request_dropped", "unseen_message"),
    *("parked", "nudged", "assigned", "between_turns", "repeated_writes", "cut_off_writes"),
    *("last_write", "recent_settings"),
)


def evolve(state: RunState, event: Record) -> None:
    """Brings the state past one more event, in place."""
    state.seq = event.seq
    state.updated_at = event.recorded_at
    state.errors += event.type in ERRORS
    if EARLY in event.facts:
        state.first_early_error = state.first_early_error or event.seq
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
        state.cost += event.facts.get("cost", 0)
    if event.type in REPLIES and needs_recount(event.facts):
        state.undercounted = True
    if (event.late or "ignored" in event.facts) and not counts(event):
        return
    if event.type in _ASKING:
        state.asked_at = event.recorded_at
    for tool, effect in event.facts.get("effects", {}).items():
        state.tools[tool] = {"effect": effect}
        state.tools[tool].update(event.facts.get("undoing", {}).get(tool, {}))
    if event.type in _ROUTINE and not (state.parked or event.late):
        apply(state, event)
    else:
        _apply_and_wake(state, event, apply)
    if event.step is not None and (event.step < state.step or event.step < state.from_step) and state.guarded:
        _note_news(state, event, event.step)
    if state.has_approval_timeouts:
        transitions.start_expiries(state, event.recorded_at)


def _note_news(state: RunState, event: Record, step: int) -> None:
    """A summary may say that a call failed which has since turned out to have taken effect."""
    if not (reports_success(event) or state.calls.is_open((step, event.tool_call_id or ""))):
        return
    if step not in state.steps_with_news:
        state.steps_with_news.append(step)
    if step < state.from_step and step not in state.spared_steps:
        state.spared_steps.append(step)


def _apply_and_wake(state: RunState, event: Record, apply: Callable[[RunState, Record[Any]], None]) -> None:
    was_ready_at = ready_at(state)
    if wakes(event):
        state.parked, state.nudged = False, True
    apply(state, event)
    # A run that has had its turn goes to the back of the line, and one that is in line keeps its place.
    if was_ready_at != state.ready_since or event.type == "run.completed":
        state.ready_since = event.recorded_at


def wakes(event: Record) -> bool:
    """Whether the event may end what a parked run waits for."""
    if event.type == "receipt.checked":
        return event.late or not event.facts.get("by_worker")
    return event.late or event.type in _WAKING


def counts(event: Record | Event | BareEvent) -> bool:
    """Of what a worker sends after it has lost the run, only what tells of a side effect counts."""
    if event.facts.get("ignored"):
        return False
    return not event.late or event.type in ("tool.succeeded", "tool.failed") or reports_success(event)


def reports_success(event: Record | Event | BareEvent) -> bool:
    return event.type in ("tool.succeeded", "write.inherited") or event.facts.get("outcome") == "applied"


def _run_started(state: RunState, event: Record[events.RunStarted.Facts]) -> None:
    # A clock that is ahead must not keep a run at the top of the list, or put off its erasure.
    state.started_at = min(event.happened_at, event.recorded_at)
    state.ready_since = event.recorded_at
    state.agent = event.facts.get("agent")
    state.mode = event.facts.get("mode", "guarded")
    state.parent = event.facts.get("parent")
    state.for_workers = not event.facts.get("not_for_workers")
    state.forked_from, state.fork_id = event.facts.get("forked_from"), event.facts.get("fork")
    state.family_id, state.generation = event.facts.get("family"), event.facts.get("generation")
    state.system_seq = event.seq if event.facts.get("system") else 0
    _take_over(state, event.facts)


def _run_forked(state: RunState, event: Record[own_events.RunForked.Facts]) -> None:
    """The conversation goes on. What was spent, allowed or suffered until here belongs to the source."""
    blank = RunState(state.run_id)
    for name in _NOT_INHERITED:
        setattr(state, name, getattr(blank, name))
    state.fork_seq, state.ready_since = event.seq, event.recorded_at
    state.tools_wording = None
    transitions.forget_approvals(state)
    _go_on(state, event)
    _take_over(state, event.facts)
    transitions.redeclared(state, event)


def _run_superseded(state: RunState, event: Record[own_events.RunSuperseded.Facts]) -> None:
    state.forked_to = event.facts["data"]["fork_id"]
    if state.guarded:
        state.epoch += 1  # which fences a worker whose lease has run out
        state.queued, state.halted, state.deadline = [], None, None
        state.parked = state.next_turn = False
        transitions.drop_unmade(state)


def _run_reopened(state: RunState, event: Record[events.RunReopened.Facts]) -> None:
    if budget := event.facts.get("budget"):
        state.budget = state.allowance = budget
    elif state.halted in state.allowance:
        state.budget = {name: limit + state.allowance[name] for name, limit in state.budget.items()}
    state.halted, state.unpriced, state.crashes = None, False, 0
    state.turn_steps, state.same_failures = 0, {}
    _go_on(state, event)
    if state.between_turns:
        state.phase = "completed"


def _run_extended(state: RunState, event: Record) -> None:
    state.phase, state.stop_reason, state.between_turns = "running", None, False


def _go_on(state: RunState, event: Record[Any]) -> None:
    if state.phase != "running":
        state.model_failures = 0
    state.phase, state.stop_reason, state.cancellation = "running", None, None
    state.deadline = event.facts.get("deadline")
    transitions.ask_again_for_voided(state, event.seq)


def _run_resumed(state: RunState, event: Record[own_events.RunResumed.Facts]) -> None:
    for call in state.calls.open():
        transitions.note_cut_off(state, call)
    _go_on(state, event)
    state.parked = state.nudged = state.between_turns = False
    state.assigned = event.facts.get("assigned", False)
    if event.facts.get("after_progress_below"):
        state.crashes = 0
    state.crashes += event.facts.get("after_crash", False)
    state.requested = state.next_turn = state.request_dropped = False
    _take_over(state, event.facts)
    transitions.redeclared(state, event)


def _take_over(state: RunState, facts: events.TakeoverFacts) -> None:
    state.epoch = facts.get("epoch", 0)
    state.worker = facts.get("worker")
    state.deadline = facts.get("deadline")
    state.tools.update(facts.get("tools", {}))
    state.tools_wording = facts.get("wording", state.tools_wording)
    state.guards_undeclared = facts.get("format", 1) > 1
    if budget := facts.get("budget"):
        state.budget = state.allowance = budget
    for tool, guards in facts.get("tools", {}).items():
        state.declared_at[tool] = state.seq
        state.has_approval_timeouts |= "approval_timeout_s" in guards


def _message_queued(state: RunState, event: Record[events.MessageQueued.Facts]) -> None:
    state.queued.append([event.seq, event.facts["message_id"]])


def _run_parked(state: RunState, event: Record[own_events.RunParked.Facts]) -> None:
    transitions.parked(state, event.facts["since"])
    state.parked, state.parked_until = not state.nudged, event.facts.get("until")
    state.parked_for_person = event.facts.get("for_person", False)


def _run_halted(state: RunState, event: Record[events.RunHalted.Facts]) -> None:
    if state.guarded:
        state.halted = event.facts["reason"]


def _tool_succeeded(state: RunState, event: Record[events.ToolSucceeded.Facts]) -> None:
    state.crashes = 0
    state.same_failures.pop(event.facts.get("fp", ""), None)
    transitions.succeeded(state, event)


def _tool_failed(state: RunState, event: Record[events.ToolFailed.Facts]) -> None:
    state.crashes = 0
    # The policy limits the attempts of one call. This counts the calls that a model makes again.
    if state.guarded and "fp" in event.facts and event.facts.get("attempt", 0) <= 1:
        error, count, step = state.same_failures.pop(event.facts["fp"], (None, 0, None))
        count = count + (step != event.step) if error == event.facts["sig"] else 1
        state.same_failures[event.facts["fp"]] = [event.facts["sig"], count, event.step]
        if len(state.same_failures) > _FAILURES_COUNTED:
            del state.same_failures[next(iter(state.same_failures))]
    transitions.failed(state, event)


def _receipt_checked(state: RunState, event: Record[events.ReceiptChecked.Facts]) -> None:
    if event.facts["outcome"] == "applied":
        state.crashes = 0
    transitions.receipt_checked(state, event)


def _message_added(state: RunState, event: Record[events.MessageAdded.Facts]) -> None:
    state.wants_model = True
    state.unseen_message = state.requested
    if event.facts.get("role") == "user":
        state.user_seq = event.seq
        state.user_messages += 1
        still_queued = [each for each in state.queued if each[1] != event.id]
        was_queued, state.queued = len(still_queued) < len(state.queued), still_queued
        state.outside_message |= not event.facts.get("by_worker")
        state.turn_steps, state.same_failures, state.parked = 0, {}, False
        state.next_turn = state.next_turn or state.responded or state.requested or state.phase == "completed"
        if not event.facts.get("repeats"):
            state.request_seq, state.refused_writes = event.seq, {}
        if event.facts.get("reopens"):
            state.cancellation = None
            state.deadline = None if state.is_past_deadline(event.recorded_at) else state.deadline
            state.request_dropped = not state.responded
            transitions.drop_unmade(state)
        elif was_queued and state.phase in ("failed", "cancelled"):
            # What the stopped turn left undone must not run before the model has read this.
            transitions.drop_unmade(state, spare_given_up=True)
    else:
        state.system_seq = event.seq


def _history_compacted(state: RunState, event: Record[events.HistoryCompacted.Facts]) -> None:
    state.compacted_seq, state.from_step = event.seq, event.facts.get("from_step", 0)
    state.unpriced |= "unpriced" in event.facts
    unsettled = {*state.steps_with_news, *(call.step for call in state.calls.open())}
    state.spared_steps = sorted(step for step in unsettled if step < state.from_step)
    # The next request is another one than that which was too long.
    if state.model_action in ("reduce_context", "human"):
        state.model_failures, state.model_action, state.model_not_before = 0, None, None


def _model_requested(state: RunState, event: Record[events.ModelRequested.Facts]) -> None:
    step = event.step or 0
    if step < state.step_to_request:
        return
    state.priced = "priced" in event.facts
    begin_step(state, step)
    move_past_calls(state)
    state.provider, state.model = event.provider, event.model
    state.requested, state.wants_model = True, True
    state.unseen_message = state.next_turn = state.request_dropped = state.outside_message = False
    state.requested_seq, state.steps_with_news = event.seq, []
    state.model_action = state.model_not_before = None


def _model_responded(state: RunState, event: Record[events.ModelResponded.Facts]) -> None:
    step = event.step or 0
    begin_step(state, step)
    transitions.named_by_model(state, event)
    state.steps, state.turn_steps, state.crashes = state.steps + 1, state.turn_steps + 1, 0
    state.unpriced |= "unpriced" in event.facts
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
    state.unpriced |= "unpriced" in event.facts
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
    stands = cancellation_stands(event.facts.get("reason"), event.actor)
    stops_a_message = stands and event.facts.get("voids") and (state.queued or state.next_turn)
    # A cancellation that loses the race with the run's end has nothing else to stop.
    if state.phase == "completed" and not stops_a_message:
        return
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
        state.next_turn and state.outside_message and state.guarded and state.user_seq > state.stop_seq
    )
    if not (state.cancellation and state.queued):  # which would still stop those messages
        state.phase, state.stop_reason, state.stop_seq = (
            "completed",
            event.facts.get("stop_reason"),
            event.seq,
        )
        state.cancellation = None
    state.model_action = state.model_not_before = None
    state.halted, state.crashes, state.between_turns = None, 0, True
    move_past_calls(state)


def _sets(flag: str, value: bool) -> Callable[[RunState, Record], None]:
    return lambda state, _: setattr(state, flag, value)


# The other types change nothing. An error's own facts carry what its classification decided.
_APPLY: dict[str, Callable[[RunState, Record[Any]], None]] = {
    "run.started": _run_started,
    "run.resumed": _run_resumed,
    "run.forked": _run_forked,
    "run.superseded": _run_superseded,
    "write.inherited": transitions.inherited,
    "run.cancelled": _run_cancelled,
    "run.reopened": _run_reopened,
    "run.extended": _run_extended,
    "run.failed": _run_failed,
    "run.completed": _run_completed,
    "run.parked": _run_parked,
    "run.woken": _sets("parked", False),
    "run.halted": _run_halted,
    "message.queued": _message_queued,
    "message.added": _message_added,
    "history.compacted": _history_compacted,
    "model.requested": _model_requested,
    "model.responded": _model_responded,
    "model.failed": _model_failed,
    "approval.requested": transitions.approval_requested,
    "decision.recorded": transitions.decided,
    "decision.withdrawn": transitions.withdrawn,
    "tool.started": transitions.started,
    "tool.succeeded": _tool_succeeded,
    "tool.failed": _tool_failed,
    "receipt.checked": _receipt_checked,
    "write.repeated": transitions.repeated,
    "error.reclassified": _error_reclassified,
    "run.erased": _sets("erased", True),
    "hold.placed": _sets("legal_hold", True),
    "hold.lifted": _sets("legal_hold", False),
}
