"""An agent's whole loop.

A step takes two commits: the response with its tool's start, and the result with the next request.
"""

from collections.abc import Callable
from typing import Any

from firstcause.eventstore.events import HaltReason
from firstcause.recorder.calls import NextRequest
from firstcause.recorder.ending import complete, complete_at_once
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Paused
from firstcause.recorder.replies import Reply
from firstcause.recorder.steps import Plan
from firstcause.recorder.tool_calls import work_off
from firstcause.recorder.turns import Asking, record_response, response_event, screened

MOST_STEPS_A_TURN = 200
MOST_SAME_FAILURES = 5


def loop(held: HeldRun, create: Callable[..., Any], /, *, parallel: bool = False, **params: Any) -> Plan[Any]:
    """Asks and runs tools until the model has answered, completes the run, and returns its output.

    It takes the keywords of `ask` and `run_tools`, and raises what they raise.
    """
    asking = Asking(held, create, **params)
    response = None

    def request() -> dict[str, Any] | None:
        return None if _runaway(held) else asking.request(after_a_result=True)

    while (yield from work_off(held, parallel, response, then := NextRequest(request))):
        with held.ending_on_a_stop():
            if then.step is None and (reason := _runaway(held)):
                held.record({"type": "run.halted", "data": {"reason": reason}})
                raise Paused(held.run_id, [], reason)
            reply = yield from asking.reply(then.step)
            response = _unless_stored(held, reply)
            if not reply.tool_calls and (completed := complete_at_once(held)):
                return asking.output_of(completed["output"])
    output = yield from complete(held)
    return asking.output_of(output)


def _runaway(held: HeldRun) -> HaltReason | None:
    with held.journal.replica() as replica:
        state = replica.state
        if state.turn_steps >= MOST_STEPS_A_TURN and "steps" not in state.budget:
            return "turn_steps"
        is_stuck = any(count >= MOST_SAME_FAILURES for _, count in state.same_failures.values())
        return "repeated_failure" if is_stuck else None


def _unless_stored(held: HeldRun, reply: Reply) -> dict[str, Any] | None:
    """The reply as an event that can share a commit with its first call's start. Else stores it."""
    events = screened(held, reply)
    tool = held.tools.get(reply.tool_calls[0]["name"]) if reply.tool_calls else None
    if events or tool is None or tool.function is None:
        record_response(held, reply, events)
        return None
    return response_event(reply)
