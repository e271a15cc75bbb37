"""What a worker that takes over now must do."""

from datetime import datetime
from typing import Literal, NamedTuple

from firstcause.eventstore.clock import to_time
from firstcause.eventstore.events import CallRef
from firstcause.eventstore.signals import Effect
from firstcause.projections.prices import budget_of
from firstcause.projections.run import readiness
from firstcause.projections.run.calls import Call
from firstcause.projections.run.inheritance import reason_to_ask, write_ref
from firstcause.projections.run.repeats import warning_of
from firstcause.projections.run.state import RunState
from firstcause.projections.run.transitions import RETRY
from firstcause.projections.run.views import (
    CallState,
    CutOffWrite,
    EarlierWrite,
    Next,
    NextAction,
    QueuedMessage,
    State,
    Usage,
)


def action_of(call: Call) -> NextAction | None:
    if call.outcome_unknown and not call.waits:
        return "query_receipt"
    if call.waits or call.voided:
        return "await_decision"
    if call.settled is not None or call.dropped:
        return None
    if call.action is not None:
        return call.action
    if call.attempts:
        return RETRY[call.effect]
    return "human" if call.ambiguous else "run_tool"


def is_due(call: Call) -> bool:
    """Whether the run must see to it before it goes on. A guard pauses for no other call."""
    return call.waits or call.outcome_unknown or (call.current and not call.given_up)


class Standing(NamedTuple):
    """Where a call stands that has no result, for whoever must tell the model."""

    stage: Literal["not_started", "awaiting_decision", "cut_off", "failed", "not_applied"]
    may_have_acted: bool


def standing_of(state: RunState, call: Call) -> Standing:
    # A call that was dropped may never have had its receipt asked.
    may_have_acted = call.unsettled_attempt is not None or bool(call.dropped and call.refused_attempt)
    if call.attempts:
        status = call.attempts[-1].status
        if status == "not_applied":
            return Standing("not_applied", may_have_acted)
        return Standing("cut_off" if status == "open" else "failed", may_have_acted)
    if call.gated and call.decision is None:
        return Standing("awaiting_decision", False)
    return standing_without_start(state, call.effect)


def standing_without_start(state: RunState, effect: Effect) -> Standing:
    """An observed run need not record its starts, so there a missing one proves nothing."""
    return Standing("not_started", False) if state.guarded else Standing("cut_off", effect != "read")


def next_actions(state: RunState) -> list[Next]:
    found = []
    for call in state.calls.open():
        action = action_of(call)
        if action is not None and is_due(call):
            checks = action == "query_receipt"
            found.append(
                Next(
                    action=action,
                    step=call.step,
                    tool_call_id=call.id,
                    tool=call.tool,
                    operation_id=call.operation_id,
                    attempt=(call.unsettled_attempt or call.newest_attempt)
                    if checks
                    else call.newest_attempt + 1,
                    not_before=_time(call.not_before),
                    expires_at=_expiry_of(call),
                )
            )
    if found or state.forked_to or not state.wants_model:
        return found
    if state.halted:
        return [Next(action="human", step=state.step_to_request)]
    return [
        Next(
            action=state.model_action or "call_model",
            step=state.step_to_request,
            attempt=state.model_failures + 1,
            not_before=_time(state.model_not_before),
        )
    ]


def state_view(state: RunState, stop_reason: str | None = None) -> State:
    due = readiness.next_message(state)
    return State(
        run_id=state.run_id,
        status=state.status,
        seq=state.seq,
        step=state.step,
        epoch=state.epoch,
        stop_reason=stop_reason or state.stop_reason,
        usage=Usage(
            input_tokens=state.input_tokens,
            output_tokens=state.output_tokens,
            total_tokens=state.input_tokens + state.output_tokens,
        ),
        next=next_actions(state),
        agent=state.agent,
        mode=state.mode,
        deadline=_time(state.deadline),
        cancellation=state.cancellation,
        halted=state.halted,
        budget=budget_of(state.budget),
        needs_person=readiness.needs_person(state),
        ready_at=_time(readiness.ready_at(state)),
        for_workers=state.for_workers,
        queued=[QueuedMessage(seq=seq, message_id=name) for seq, name in state.queued],
        next_message=QueuedMessage(seq=due[0], message_id=due[1]) if due else None,
        repeated_writes=[CallRef(step=step, tool_call_id=call_id) for step, call_id in state.repeated_writes],
        cut_off_writes=[
            CutOffWrite(step=step, tool_call_id=call_id, attempt=attempt, worker=worker)
            for step, call_id, attempt, worker in state.cut_off_writes
        ],
        forked_from=state.forked_from,
        forked_to=state.forked_to,
        erased=state.erased,
        legal_hold=state.legal_hold,
        newer_event=state.newer_event,
    )


def call_view(state: RunState, call: Call) -> CallState:
    is_asked = call.effect != "read" and call.settled is None and (call.gated or call.takes_optional_decision)
    warning = warning_of(state, call) if is_asked else None
    reason = warning.reason if warning else None
    earlier = EarlierWrite(**call.earlier) if call.earlier else None
    if earlier and call.settled is None:
        reason = reason_to_ask(earlier)
    return CallState(
        step=call.step,
        tool_call_id=call.id,
        tool=call.tool,
        effect=call.effect,
        on_error=state.spec(call.tool).get("on_error", "fail-run"),
        action=action_of(call),
        operation_id=call.operation_id,
        attempts=call.newest_attempt,
        failures=call.failures,
        in_flight=call.in_flight,
        outcome_unknown=call.outcome_unknown,
        unsettled_attempt=call.unsettled_attempt,
        refused_attempt=call.refused_attempt,
        repeated=list(call.key) in state.repeated_writes,
        dropped=call.dropped,
        left_behind=call.settled is None and not is_due(call),
        edited=call.before_edit is not None,
        repeats=reason,
        earlier=earlier,
        inherited=write_ref(call.inherited) if call.inherited else None,
        can_withdraw=call.can_withdraw,
        expires_at=_expiry_of(call),
        ambiguous=call.ambiguous,
        decision=call.decision,
        settled=call.settled,
        started_at=_time(call.started_at),
        started_epoch=call.attempts[-1].epoch if call.attempts else None,
        not_before=_time(call.not_before),
        named_seq=call.named_seq,
        answer_seq=call.answer_seq,
    )


def _expiry_of(call: Call) -> datetime | None:
    return _time(call.expires_at) if call.waits else None


def _time(micros: int | None) -> datetime | None:
    return None if micros is None else to_time(micros)
