"""Reads the decisions in a `DeferredToolResults`."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import DeferredToolResults, ToolApproved, ToolDenied
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturn

from firstcause import Refused
from firstcause.adapter import RunLog, as_object
from firstcause.integrations.pydantic_ai.messages import as_recorded, dumped


def decisions_in(
    results: DeferredToolResults, history: Sequence[ModelMessage], log: RunLog
) -> list[dict[str, Any]]:
    decisions = []
    for call_id, result in results.to_tool_call_results().items():
        step = _step_of(call_id, history, log)
        if _is_on_other_arguments(call_id, step, history, log):
            continue
        about = {"tool_call_id": call_id, "step": step, "actor": results.answered_by.get(call_id)}
        decisions.append(about | _decision(result))
    return decisions


def _is_on_other_arguments(
    call_id: str, step: int | None, history: Sequence[ModelMessage], log: RunLog
) -> bool:
    """A decision that is sent again must not answer the question that a hook's change raised since."""
    if (changed := log.arguments_asked_again(call_id, step)) is None:
        return False
    calls = [part for each in history if isinstance(each, ModelResponse) for part in each.tool_calls]
    seen = [as_object(part.args) for part in calls if part.tool_call_id == call_id]
    if not seen:
        detail = f"call {call_id} has other arguments now: give the message_history that shows them"
        raise Refused("invalid_request", detail)
    return seen[-1] != changed


def _step_of(call_id: str, history: Sequence[ModelMessage], log: RunLog) -> int:
    """A history answers its own last response, which is known by the time at which it was made."""
    if answered := next((each for each in reversed(history) if isinstance(each, ModelResponse)), None):
        made_at = dumped([answered])[0]["timestamp"]
        step = log.step_meant_by(call_id, lambda reply, _: made_at == (reply.raw or {}).get("timestamp"))
    else:
        step = log.step_meant_by(call_id, advice="give the message_history that showed it")
    if step is None:
        raise Refused("not_pending", "these results answer no response of this run")
    return step


def _decision(result: Any) -> dict[str, Any]:
    match result:
        case ToolApproved(override_args=None):
            return {"decision": "approve"}
        case ToolApproved():
            return {"decision": "approve", "arguments": result.override_args}
        case ToolDenied():
            return {"decision": "reject", "reason": result.message}
        case ToolReturn():
            return {"decision": "supply", "result": as_recorded(result)}
    return {"decision": "reject", "reason": getattr(result, "message", None) or result.model_response()}
