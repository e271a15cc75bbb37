"""Runs the calls that the model has asked for, and does all else that the log leaves open."""

import inspect
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.answers import is_turn_paused
from firstcause.recorder.calls import RUNNABLE, NextRequest, run_call, run_first_call
from firstcause.recorder.context import CallContext, named_in
from firstcause.recorder.failures import failed_event
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Failed, Paused, Rejected, Stopped
from firstcause.recorder.receipts import needing_a_person, settle_call
from firstcause.recorder.screening import screen
from firstcause.recorder.steps import Plan, Together

_NOTHING_TO_RUN = {
    "code": "unknown_method",
    "not_applied": True,
    "message": "The call was approved, but its tool has no function: supply its result, or reject it.",
}


def run_tools(held: HeldRun, *, parallel: bool = False) -> Plan[bool]:
    """Runs the calls that are due, and returns whether the model is to be asked next.

    Raises `Paused`, `Cancelled` or `Failed` after letting go of the run.
    """
    return (yield from work_off(held, parallel))


def work_off(
    held: HeldRun, parallel: bool, response: dict[str, Any] | None = None, then: NextRequest | None = None
) -> Plan[bool]:
    """`run_tools`. A `response` is not stored yet, and has calls that have been screened."""
    if held.was_complete:
        return False
    with held.ending_on_a_stop():
        if response:
            named = response["data"]["tool_calls"]
            due = [
                Next(action="run_tool", step=response["step"], tool_call_id=call["id"], tool=call["name"])
                for call in named
            ]
        else:
            held.check()
            if not (due := held.journal.due()):
                return is_turn_paused(held)
        seen_seq = None
        while calls := [each for each in due if each.tool_call_id]:
            stops = yield from _run_all(held, calls, parallel, response, then)
            for stop in stops:
                if isinstance(stop, Failed):
                    if held.is_cancelled():
                        held.check()
                    held.close(failed_event(held, stop, None))
                    raise stop
            held.check()
            for stop in stops:
                if isinstance(stop, Paused) and (stop.run_id != held.run_id or stop.halted):
                    raise stop
            if not stops:
                break
            held.refresh()
            state = held.journal.state()
            if waiting := needing_a_person(held, state.next):
                raise Paused(held.run_id, waiting)
            # A person may have answered while the other calls ran. If nothing happened, nothing will.
            if state.seq == seen_seq:
                raise stops[0]
            due, seen_seq, response = state.next, state.seq, None
        return True


def _run_all(
    held: HeldRun,
    calls: list[Next],
    parallel: bool,
    response: dict[str, Any] | None,
    then: NextRequest | None,
) -> Plan[list[Stopped]]:
    stops: list[Stopped | None] = []
    if parallel and len(calls) > 1:
        if response:
            held.record(response)
        plans = [_run_one(held, call) for call in calls]
        together = (yield Together(plans, lambda: held.cancel("interrupt"))).result()
        for ended in together:
            ended.raise_interruption()
        stops = [ended.result() for ended in together]
    else:
        for call in calls:
            is_last = call is calls[-1] and not any(stops)
            unstored = response if call is calls[0] else None
            stops.append((yield from _run_one(held, call, unstored, then if is_last else None)))
            if isinstance(stops[-1], Failed):
                break
    return [stop for stop in stops if stop]


def _run_one(
    held: HeldRun, due: Next, response: dict[str, Any] | None = None, then: NextRequest | None = None
) -> Plan[Stopped | None]:
    """None if the model can be told how the call ended."""
    tool = held.tools.get(due.tool or "")
    try:
        if response:
            yield from run_first_call(held, response, _function_of(tool), then)
        elif due.action == "query_receipt" and not (
            yield from settle_call(held, due.tool_call_id or "", due.step)
        ):
            return Paused(held.run_id, [due])
        else:
            yield from run_call(held, _screened(held, due), _function_of(tool), then)
    except Rejected:
        return None
    except Failed as failed:
        return None if failed.to_model else failed
    except Paused as paused:
        return paused
    return None


def _screened(held: HeldRun, due: Next) -> CallState:
    """The call, once the log says if its arguments are wrong or it needs a person."""
    call_id, name = due.tool_call_id or "", due.tool or ""
    tool = held.tools.get(name)
    call = held.journal.call(call_id, due.step)
    if not (call.attempts or call.answer_seq or call.ambiguous):
        arguments = named_in(held, call.named_seq, call_id)[0].get("arguments")
        event = screen(held, call.step, call_id, name, arguments)
        if event and (event["type"] == "tool.failed" or (call.action == "run_tool" and not call.decision)):
            held.record(event)
            call = held.journal.call(call_id, due.step)
    if call.action in RUNNABLE and not (tool and tool.function):
        if tool is None or call.started_at:
            detail = f"call {call_id} is due, and this worker has no function for {name}"
            raise Refused("invalid_request", detail)
        # An approved call takes no other decision, and a failed one does.
        failure = {"type": "tool.failed", "step": call.step, "tool_call_id": call_id}
        held.record(failure | {"data": {"error": _NOTHING_TO_RUN}})
        call = held.journal.call(call_id, due.step)
    return call


def _function_of(tool: Any) -> Any:
    def called(call: CallContext) -> Any:
        return tool.call(call.arguments, call.operation_id)

    async def awaited(call: CallContext) -> Any:
        return await called(call)

    # Under asyncio, a function that is not known to be async gets a thread.
    return awaited if tool and inspect.iscoroutinefunction(tool.function) else called


def not_run(due: Next) -> Refused:
    return Refused("invalid_request", f"call {due.tool_call_id} has not run: call run_tools first")
