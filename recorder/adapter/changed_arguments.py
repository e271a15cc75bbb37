"""Guards a call whose arguments a framework's hooks may change up to the moment that its function runs."""

from collections.abc import Awaitable, Callable
from typing import Any

from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.adapter.arguments import Received, as_object
from firstcause.recorder.adapter.recording import Recording
from firstcause.recorder.context import current_call
from firstcause.recorder.outcomes import Paused
from firstcause.recorder.screening import needs_approval
from firstcause.recorder.tools import Tool

RECEIVED = "x.received"
"""The function got other arguments than its start shows, and they needed no decision."""
_NAMING = {"step", "tool_call_id", "tool"}

Confirm = Callable[[Received], Awaitable[None]]


class _Changed(Exception):
    def __init__(self, shown: dict[str, Any]) -> None:
        super().__init__("the arguments changed, and need a decision")
        self.shown = shown


async def changed_now(recording: Recording, call: CallState) -> dict[str, Any] | None:
    if not (call.decision or call.attempts or call.action == "await_decision"):
        return None
    return (await recording.log_of_step(call.step)).changed_arguments(call.tool_call_id, call.step)


async def ask_about(recording: Recording, call: CallState, shown: dict[str, Any] | None) -> None:
    """Makes the call wait for a decision, on `shown` if that is not what the model gave."""
    naming: dict[str, Any] = {} if shown is None else {"name": call.tool, "arguments": shown}
    await recording.run.request_approval(call.tool_call_id, step=call.step, **naming)


async def guard_as_received(
    recording: Recording,
    call: CallState,
    given: Any,
    first: Received,
    act: Callable[[Confirm], Awaitable[Any]],
    *,
    may_change: bool = False,
    not_run: tuple[type[BaseException], ...] = (),
    **more: Any,
) -> Any:
    """`Recording.guard`. `act` confirms the arguments just before the function gets them.

    `may_change` says that those need not be `first`. Raises `Paused` if they need a decision.
    """
    tool = recording.run.tools.get(call.tool or "")
    if tool and tool.spec.key:  # only now is the schema known, by which a misspelt key is refused
        Tool(name=tool.name, key=tool.spec.key, schema=first.schema)
    changed = await changed_now(recording, call)
    logged = as_object(given) if changed is None else changed
    is_fixed = call.attempts or call.settled or (may_change and changed is not None)
    expected = logged if is_fixed else first.shown

    async def attempt() -> Any:
        # A person may have changed the arguments since the framework was given them.
        started = current_call()
        is_other = started is not None and as_object(started.arguments) != expected
        if is_other and (await recording.call(call.tool_call_id, call.step)).edited:
            raise _Changed(expected)
        return await act(confirm)

    async def confirm(last: Received) -> None:
        if last.shown == expected:
            return
        if call.decision == "approve" or needs_approval(tool, last.shown):
            raise _Changed(last.shown)
        event = {"type": RECEIVED, "step": call.step, "tool_call_id": call.tool_call_id}
        await recording.run.append(event | {"data": {"arguments": last.shown}})

    more |= {"step": call.step, "received": first.compared, "not_run": (*not_run, _Changed)}
    if expected != logged:
        more |= {"name": call.tool, "arguments": expected}
    try:
        return await recording.guard(call.tool_call_id, attempt, **more)
    except _Changed as change:
        await ask_about(recording, call, change.shown)
    raise Paused(recording.run_id, [Next(action="await_decision", **call.model_dump(include=_NAMING))])
