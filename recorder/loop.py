"""An agent's whole loop.

A step takes two commits: the response with its tool's start, and the result with the next request.
The last response shares its commit with the run's end.
"""

import contextvars
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import HaltReason
from firstcause.projections.providers import provider_of_format, render
from firstcause.recorder.calls import NextRequest
from firstcause.recorder.ending import complete, complete_at_once
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Paused
from firstcause.recorder.own_log import check_keep_steps, compact
from firstcause.recorder.replies import Reply
from firstcause.recorder.steps import Invoke, Plan
from firstcause.recorder.tool_calls import work_off
from firstcause.recorder.turns import Asking, record_response, response_event, screened

MOST_STEPS_A_TURN = 200
MOST_SAME_FAILURES = 5

Summarize = Callable[[dict[str, Any]], Any]


def loop(
    held: HeldRun,
    create: Callable[..., Any],
    /,
    *,
    parallel: bool = False,
    summarize: Summarize | None = None,
    keep_steps: int = 4,
    **params: Any,
) -> Plan[Any]:
    """Asks and runs tools until the model has answered, completes the run, and returns its output.

    It takes the keywords of `ask` and `run_tools`, and raises what they raise. If the history is too long
    for the model, `summarize` gets its earlier part as request fields, and returns what `compact` takes.
    At most `keep_steps` steps then stay whole.
    """
    if not (summarize is None or callable(summarize)):
        raise Refused("invalid_request", "summarize is a function of the history that returns text")
    check_keep_steps(keep_steps)
    asking = Asking(held, create, **params)
    shorten = partial(_shorten, held, asking, summarize, keep_steps) if summarize else None
    response = None

    def request() -> dict[str, Any] | None:
        return None if _runaway(held) else asking.request(after_a_result=True)

    while (yield from work_off(held, parallel, response, then := NextRequest(request))):
        with held.ending_on_a_stop():
            if then.step is None and (reason := _runaway(held)):
                held.record({"type": "run.halted", "data": {"reason": reason}})
                raise Paused(held.run_id, [], reason)
            reply = yield from asking.reply(then.step, shorten)
            if completed := (yield from complete_at_once(held, unstored=reply)):
                return asking.output_of(completed["output"])
            response = _unless_stored(held, reply)
    output = yield from complete(held)
    return asking.output_of(output)


def _shorten(held: HeldRun, asking: Asking, summarize: Summarize, keep_steps: int) -> Plan[bool]:
    """Replaces at least half of the steps that the model was sent, so it can be done only so often."""
    with held.journal.replica() as replica:
        state = replica.state
        sent = state.step_to_request - state.from_step
        if asking.last_steps is not None:
            sent = min(sent, asking.last_steps)
        if not (sent or state.spared_steps):
            return False
        keep_steps = min(keep_steps, sent // 2)
        before = state.from_step, state.spared_steps.copy()
        replaced = replica.transcript.conversation.history_before(state.first_step_to_keep(keep_steps))
        history = provider_of_format(asking.format).with_bytes(deepcopy(render(replaced, asking.format)))
    if held.stand_in and (recorded := held.stand_in.summary()) is not None:
        summarize = partial(_recorded_summary, recorded)
    ended = yield Invoke(partial(summarize, history), contextvars.copy_context(), held.stopping)
    ended.raise_interruption()
    held.check()
    compact(held, ended.result(), keep_steps=keep_steps)
    with held.journal.replica() as replica:
        return (replica.state.from_step, replica.state.spared_steps) != before


def _recorded_summary(summary: str, history: dict[str, Any]) -> str:
    return summary


def _runaway(held: HeldRun) -> HaltReason | None:
    with held.journal.replica() as replica:
        state = replica.state
        if state.turn_steps >= MOST_STEPS_A_TURN and "steps" not in state.budget:
            return "turn_steps"
        is_stuck = any(count >= MOST_SAME_FAILURES for _, count, _ in state.same_failures.values())
        return "repeated_failure" if is_stuck else None


def _unless_stored(held: HeldRun, reply: Reply) -> dict[str, Any] | None:
    """The reply as an event that can share a commit with its first call's start. Else stores it."""
    events = screened(held, reply)
    tool = held.tools.get(reply.tool_calls[0]["name"]) if reply.tool_calls else None
    if events or tool is None or tool.function is None:
        record_response(held, reply, events)
        return None
    return response_event(reply)
