"""Settles a write of unknown outcome by asking the service."""

import time
from functools import partial
from typing import Any

from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.context import CallContext, is_inside_a_call_of, named_in
from firstcause.recorder.error_results import error_in
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.journal import logger
from firstcause.recorder.outcomes import Failed, Paused
from firstcause.recorder.steps import Invoke, Plan, wait
from firstcause.recorder.tools import Receipt

_FIRST_PAUSE_S = 0.25
_NOT_REFUSED = ("run_tool", "await_decision", "query_receipt")


def paused_for(held: HeldRun, call: CallState) -> Paused:
    action = call.action or "await_decision"
    attempt = call.unsettled_attempt or call.attempts + (action == "await_decision")
    fields = call.model_dump(include={"step", "tool_call_id", "tool", "operation_id", "expires_at"})
    return Paused(held.run_id, [Next(action=action, attempt=attempt, **fields)])


def waiting_calls(held: HeldRun) -> list[Next]:
    return needing_a_person(held, held.journal.state().next)


def needing_a_person(held: HeldRun, due: list[Next]) -> list[Next]:
    return [
        each
        for each in due
        if each.action == "await_decision"
        or (
            each.action == "query_receipt"
            and needs_receipt(held, held.journal.call(each.tool_call_id or "", each.step))
        )
    ]


def needs_receipt(held: HeldRun, call: CallState) -> bool:
    """An idempotent write that was left behind needs none: nobody is asked, and it is safe to send again."""
    if call.action != "query_receipt" or call.left_behind:
        return False
    if call.outcome_unknown or call.answer_seq is None:
        return True
    # A child run that failed leaves nothing to ask a service: its own log has what it did.
    raised = (held.journal.at(call.answer_seq).data.get("error") or {}).get("exception") or ""
    # A stored error names the module that the class had then.
    return not (raised.startswith("firstcause.") and raised.endswith(f".{Failed.__name__}"))


def settle(held: HeldRun) -> Plan[list[Next]]:
    """Checks the receipt of each write of unknown outcome. Returns the calls that still need a person."""
    held.check()
    if not is_inside_a_call_of(held):
        yield from _check_refusals(held)
    waiting = waiting_calls(held)
    unknown = [each for each in waiting if each.action == "query_receipt"]
    # From inside a call, waiting for the calls in flight would be waiting for oneself.
    if not unknown or is_inside_a_call_of(held):
        return waiting
    for each in unknown:
        yield from settle_call(held, each.tool_call_id or "", each.step)
    return waiting_calls(held)


def _check_refusals(held: HeldRun) -> Plan[None]:
    """A worker may have died between a write's refusal and the look at its receipt."""
    checkable = {name for name, tool in held.tools.items() if tool.receipt}
    for each in held.journal.state().next if checkable else ():
        if each.tool_call_id and each.tool in checkable and each.action not in _NOT_REFUSED:
            yield from check_refusal(held, held.journal.call(each.tool_call_id, each.step))


def check_refusal(held: HeldRun, call: CallState) -> Plan[bool]:
    """Asks once, before the model is told no: a tool may pay, and then have its next request refused."""
    if (
        call.refused_attempt is None
        or (call.step, call.tool_call_id, call.refused_attempt) in held.first_seen
    ):
        return False
    return (yield from check_receipt(held, call, waits=False))


def settle_call(held: HeldRun, tool_call_id: str, step: int) -> Plan[bool]:
    def once_it_has_ended() -> Plan[bool]:
        while needs_receipt(held, call := held.journal.call(tool_call_id, step)):
            if not (yield from check_receipt(held, call)):
                return False
        return True

    settled: bool = yield from held.alone(tool_call_id, once_it_has_ended())
    return settled


def check_receipt(held: HeldRun, call: CallState, *, waits: bool = True) -> Plan[bool]:
    """Whether a receipt moved the call on. A cancellation does not stop this: it leaves no write in doubt."""
    tool = held.tools.get(call.tool or "")
    if tool is None or tool.receipt is None or call.operation_id is None:
        return False
    attempt = call.unsettled_attempt or call.attempts
    # No two clocks are compared. The attempt began before we saw it, whoever made it.
    key = (call.step, call.tool_call_id, attempt)
    settled_at = held.first_seen.setdefault(key, time.monotonic()) + tool.receipt.settle_s
    arguments = named_in(held, call.named_seq, call.tool_call_id)[0].get("arguments")
    context = CallContext(
        held.run_id, call.step, call.tool_call_id, call.tool, call.operation_id, attempt, arguments, held
    )
    if held.stand_in:
        found = held.stand_in.receipt(call)
    else:
        found = yield from _look_up(tool.receipt, context, settled_at, waits)
    if found is None:
        return False
    event = {"type": "receipt.checked", "step": call.step, "tool_call_id": call.tool_call_id}
    if held.journal.record_result(event | {"data": found | {"attempt": attempt}})[0].late:
        held.refresh()
    held.first_seen.pop(key, None)
    return held.journal.call(call.tool_call_id, call.step) != call


def _look_up(
    receipt: Receipt, call: CallContext, settled_at: float, waits: bool
) -> Plan[dict[str, Any] | None]:
    held, policy = call.held, call.held.store.policy
    failures, pause = 0, _FIRST_PAUSE_S
    while not held.is_gone():
        # An answer says how things stood when it was asked for, however late it comes.
        asked_at = time.monotonic()
        ended = yield Invoke(partial(receipt.find, call.operation_id), call.entered())
        ended.raise_interruption()
        if (error := error_in(ended.value) if ended.error is None else ended.error) is not None:
            failures += 1
            _warn(call, f"raised {type(error).__name__}")
            if failures >= policy.max_attempts:
                return None
            yield from wait(min(policy.backoff_s * failures, policy.max_backoff_s), held.gone)
        elif ended.value is None or ended.value is False:
            if asked_at >= settled_at:
                return {"outcome": "not_applied"}
            if not waits:
                return None
            left_s = settled_at - time.monotonic()
            if held.assignment and left_s > held.assignment.longest_sleep_s:
                yield from held.sleep(left_s)
            yield from wait(min(pause, left_s), held.gone)
            pause *= 2
        elif isinstance(ended.value, list | tuple | dict | set | str | bytes | int) and not ended.value:
            # No rows, or a 200 with no body? One guess loses the write and the other repeats it.
            _warn(call, "gave an empty value, which is neither a result nor None")
            return None
        else:
            return {"outcome": "applied", "result": ended.value}
    held.check()
    return None


def _warn(call: CallContext, what: str) -> None:
    ids = call.held.journal.ids | {"step": call.step, "tool_call_id": call.tool_call_id, "tool": call.tool}
    logger.warning("run %r: the receipt function of %r %s", call.run_id, call.tool, what, extra=ids)
