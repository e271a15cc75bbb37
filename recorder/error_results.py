"""A result that says it is an error, as MCP's `isError` does. It is a failure, and meant for the model."""

from collections.abc import Mapping
from typing import Any

from firstcause.recorder.replies import as_dict

_FIELDS = {"content", "structuredContent", "isError", "_meta"}


class ErrorResult(Exception):
    """Raised for such a result by code that has only its text."""

    @property
    def signal(self) -> dict[str, Any]:
        return {"is_result": True, "message": str(self) or "The tool reported an error, with no message."}


def error_in(result: Any) -> ErrorResult | None:
    """From an MCP SDK's `CallToolResult`, or its JSON."""

    def read(name: str) -> Any:
        return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)

    content = read("content")
    is_bare = type(result) is dict and result.keys() <= _FIELDS
    # Newer SDKs warn about the old name, so that is read only where the new one is missing.
    if (
        not (isinstance(content, list) or is_bare)
        or (read("isError") if read("is_error") is None else read("is_error")) is not True
    ):
        return None
    parts = map(as_dict, content if isinstance(content, list) else ())
    texts = (part.get("text") for part in parts if isinstance(part, Mapping))
    return ErrorResult("\n".join(text for text in texts if isinstance(text, str)))


def unless_an_error(result: Any) -> Any:
    """For code that keeps a tool's own result to pass on, which a receipt may yet overrule."""
    if error := error_in(result):
        raise error
    return result
