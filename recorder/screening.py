"""What stands between a call and its start: wrong arguments, or the need of a person."""

from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.run.decide_tool_events import ONLY_A_PERSON_ANSWERS
from firstcause.recorder.failures import Error, failure_of, record_failure, signal_for
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Failed
from firstcause.recorder.schemas import Mismatch
from firstcause.recorder.tools import Tool

_AMBIGUOUS = "Two calls of one response have this id, so neither was run. Make each again with its own id."


def screen(held: HeldRun, step: int, tool_call_id: str, name: str, arguments: Any) -> dict[str, Any] | None:
    call = {"step": step, "tool_call_id": tool_call_id}
    tool = held.tools.get(name)
    try:
        if tool is None:
            if not held.tools or _was_declared(held, name):
                return None  # not the model's mistake: this worker was not given the tool
            raise Mismatch(f"There is no such tool. The tools are: {', '.join(held.tools)}.")
        tool.keywords(arguments)
    except Mismatch as mismatch:
        return {"type": "tool.failed", **call, "data": {"error": mismatch.signal("arguments")}}
    if tool.function is None:
        reason = ONLY_A_PERSON_ANSWERS
    elif needs_approval(tool, arguments):
        reason = "the tool needs approval"
    else:
        return None
    return {"type": "approval.requested", **call, "data": {"reason": reason}}


def refuse_arguments(held: HeldRun, tool_call_id: str, error: Error, *, step: int | None = None) -> Failed:
    """Records that the call's arguments failed its schema. Its `to_model` says whether budget is left."""
    call = held.journal.call(tool_call_id, step)
    if call.settled or call.attempts:
        raise Refused("not_pending", f"call {tool_call_id} is past the check of its arguments")
    if call.answer_seq is None:
        signal = codec.json_safe(signal_for(error)) | {"phase": "arguments"}
        event = {"type": "tool.failed", "step": call.step, "tool_call_id": tool_call_id}
        if record_failure(held, event, signal)[0].late:
            held.refresh()
    return failure_of(held, held.journal.call(tool_call_id, call.step))


def ambiguity(step: int | None, tool_call_id: str) -> dict[str, Any]:
    error = {"code": "bad_argument", "phase": "arguments", "message": _AMBIGUOUS}
    return {"type": "tool.failed", "step": step, "tool_call_id": tool_call_id, "data": {"error": error}}


def needs_approval(tool: Tool | None, arguments: Any) -> bool:
    """A rule that breaks on these arguments has not waived the approval."""
    try:
        return tool is not None and tool.needs_approval(arguments)
    except Exception:
        return True


def _was_declared(held: HeldRun, name: str) -> bool:
    events = held.journal.events(type="run.started") + held.journal.events(type="run.resumed")
    return any(name in event.facts.get("tools", ()) for event in events)
