"""Judges how a reply ended. Only the reasons listed here let it run tools or end a run.

The good reasons are listed and not the bad ones, since providers keep adding ways to fail.
"""

from collections.abc import Collection, Mapping
from typing import Any

from firstcause.projections.classification.protocols import FINISH_REASONS

# Of OpenAI, Anthropic, Bedrock, Gemini, Cohere, Together and Hugging Face. Other servers use these words too.
_ANSWERED = ("stop", "completed", "end_turn", "stop_sequence", "complete", "eos", "eos_token")
_CALLED = ("tool_calls", "tool_call", "tool_use", "function_call", "requires_action")
PAUSED = "pause_turn"
_TO_BE_CONTINUED = (PAUSED, "compaction")

CALL_ITEMS = ("function_call", "custom_tool_call")
ENDED_EARLY = {"code": "connection_error", "message": "The stream ended before the response was complete."}
LOST_CALL = {
    "finish_reason": "malformed_function_call",
    "message": "The reply was to call a tool, and its call cannot be read (malformed_function_call).",
}


def _plain(reason: Any) -> str:
    """An enum may come as `FinishReason.STOP`."""
    return str(reason or "").lower().rpartition(".")[2]


def is_complete(reason: Any) -> bool:
    """A scripted model need give no reason."""
    return not reason or _plain(reason) in _ANSWERED + _CALLED


def is_to_be_continued(reason: Any) -> bool:
    return _plain(reason) in _TO_BE_CONTINUED


def promises_calls(reason: Any) -> bool:
    return _plain(reason) in _CALLED


def is_known_as_unfinished(reason: Any) -> bool:
    return _plain(reason) in FINISH_REASONS


def worst_of(*reasons: Any) -> Any:
    """Of several reasons for one reply, the first that is not complete, or else the first."""
    given = [reason for reason in reasons if reason]
    return next((reason for reason in given if not is_complete(reason)), given[0] if given else None)


def unmapped(mapped: Any, native: Any) -> Any:
    """Gateways and frameworks map some failures to `stop`, and keep the provider's own word beside it."""
    return native if not mapped or is_known_as_unfinished(native) else mapped


def reason_in_choice(choice: Mapping[str, Any]) -> Any:
    """OpenRouter has the native reason in the choice, and LiteLLM among the choice's own fields."""
    mapped = choice.get("finish_reason")
    if native := (choice.get("provider_specific_fields") or {}).get("native_finish_reason"):
        return unmapped(worst_of(mapped, native), native)  # LiteLLM says `stop` for any that it does not know
    return unmapped(mapped, choice.get("native_finish_reason"))


def reason_in_response(body: Mapping[str, Any]) -> Any:
    return worst_of((body.get("incomplete_details") or {}).get("reason"), body.get("status"))


def unfinished(reason: Any) -> dict[str, Any]:
    """The error signal of a reply that ended for this reason."""
    message = f"The reply ended with {_plain(reason)}, which is not complete, so it was not used."
    if _plain(reason) in ("queued", "in_progress"):
        message = f"The reply is still {_plain(reason)}. Stream it, or ask without background mode."
    elif is_to_be_continued(reason):
        message = f"The reply ended with {_plain(reason)}, so it must go back to the model to be continued."
    return {"finish_reason": str(reason), "message": message}


def reported(error: Any) -> dict[str, Any]:
    """The error signal of an error that came inside a response of status 200."""
    told = error if isinstance(error, Mapping) else {"message": error}
    code, message = told.get("code") or told.get("type"), told.get("message")
    named = {"code": code} if isinstance(code, str | int) else {}
    opening = f"The provider reported error {code}" if named else "The provider reported an error"
    return named | {
        "finish_reason": "error",
        "message": f"{opening}: {message}" if message else f"{opening}.",
    }


def unsupported(kind: str) -> dict[str, Any]:
    message = f"The reply asks the client to act on its {kind}, and only calls of declared tools can be run."
    return {"code": kind, "finish_reason": "unsupported_item", "message": message}


def failure_in_items(items: Any, call_ids: Collection[Any]) -> dict[str, Any] | None:
    """An output item of Responses that is unfinished, or that waits for an answer which nobody will give."""
    items = [item for item in items if isinstance(item, Mapping)] if isinstance(items, list) else []
    # The provider's own tools have no `call_id`, or their output follows in the same reply.
    answered = {item.get("call_id") for item in items if str(item.get("type")).endswith("_output")}
    for item in items:
        kind, status, call_id = str(item.get("type")), item.get("status"), item.get("call_id")
        if kind in (*CALL_ITEMS, "message"):
            if status == "incomplete" or (kind != "message" and status not in (None, "completed")):
                return {"finish_reason": "incomplete", "message": f"The reply's {kind} is {status}."}
        elif kind.endswith("_approval_request") or (
            kind.endswith("_call")
            and call_id
            and call_id not in answered
            and call_id not in call_ids
            and item.get("execution") != "server"
        ):
            return unsupported(kind)
    return None
