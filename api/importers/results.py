"""A tool's result, as the event that reports it."""

from typing import Any

from firstcause.api.importers.failures import failure_in

REJECTED = {"code": "declined", "message": "This call was rejected, and did not run."}


def error_text(said: str) -> str:
    """The message for a result that is known to be an error."""
    return failure_in(said, True) or said


def outcome_of(result: Any, *, is_flagged: bool = False) -> tuple[str, dict[str, Any]]:
    """The type and data of the event that reports a result."""
    if (message := failure_in(result, is_flagged)) is None:
        return "tool.succeeded", {"result": result}
    return "tool.failed", {"error": {"message": message}, "seen": result}
