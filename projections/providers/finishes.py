"""Judges how a reply ended. Only the reasons listed here let it run tools or end a run.

The good reasons are listed and not the bad ones, since providers keep adding ways to fail. They are one
list for all providers, since gateways and frameworks pass one provider's words on in another's format.
"""

from collections.abc import Mapping
from typing import Any

from firstcause.projections.classification.protocols import FINISH_REASONS

# Of OpenAI, Anthropic, Bedrock, Gemini, Cohere, Together and Hugging Face. Other servers use these words too.
_ANSWERED = ("stop", "completed", "end_turn", "stop_sequence", "complete", "eos", "eos_token")
_CALLED = ("tool_calls", "tool_call", "tool_use", "function_call", "requires_action")
PAUSED = "pause_turn"
_TO_BE_CONTINUED = (PAUSED, "compaction")

ENDED_EARLY = {"code": "connection_error", "message": "The stream ended before the response was complete."}
NO_RESPONSE = {"code": "bad_gateway", "message": "The server sent something other than a model's response."}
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


def lost_call(reason: Any, calls: list[Any]) -> dict[str, Any] | None:
    """The text that announces a call is no answer, if the server could not parse the call itself."""
    return LOST_CALL if not calls and promises_calls(reason) else None


def worst_of(*reasons: Any) -> Any:
    """Of several reasons for one reply, the first that is not complete, or else the first."""
    given = [reason for reason in reasons if reason]
    return next((reason for reason in given if not is_complete(reason)), given[0] if given else None)


def unmapped(mapped: Any, native: Any) -> Any:
    """Gateways and frameworks map some failures to `stop`, and keep the provider's own word beside it."""
    return native if not mapped or is_known_as_unfinished(native) else mapped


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
