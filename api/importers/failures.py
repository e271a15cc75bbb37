"""Tells whether a tool's result is an error, and finds the error's own words inside its wrappers."""

import ast
import json
import re
import warnings
from typing import Any

from firstcause.eventstore.codec import json_safe, parse
from firstcause.eventstore.errors import Refused
from firstcause.projections.providers.sent import ERROR_FLAGS, is_flagged

# The second is what the OpenAI Agents SDK tells the model when a tool raises.
_OPENINGS = ("Error", "An error occurred while running the tool")
_MAX_MESSAGE_LENGTH = 4000
_MAX_NESTING = 16
# Python's parser takes about a kilobyte for each.
_MOST_LITERAL_ITEMS = 200_000

# Most MCP results name a flag and say that it is false, and need not be parsed.
_UNLESS_FALSE = [re.compile(rf"""{flag}(?![\\"']*+[:=] ?[Ff]alse)""") for flag in ERROR_FLAGS]
# An MCP result that went through Python's str() or repr().
_PRINTED = re.compile(r"(?:CallToolResult\(|meta=|content=\[)")
_PRINTED_FLAG = re.compile(r"\b(?:isError|is_error)=True\b")
_LITERAL = re.compile(r"""(\btext=)?('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)


def failure_in(content: Any, flagged: bool, *, is_success: bool = False) -> str | None:
    """The error's message, or None if the result is no error.

    With `is_success`, the result's own status says so, and its opening words do not count.
    """
    message = _flagged_within(content, 0)
    if message is None:
        message = _words(content)
        if not (flagged or (not is_success and message.lstrip().startswith(_OPENINGS))):
            return None
    return message.strip()[:_MAX_MESSAGE_LENGTH] or "The tool reported an error, with no message."


def reports_failure(saved: Any) -> bool:
    """Whether a message or block says that it failed, in a field of its own and not in its content."""
    return isinstance(saved, dict) and (
        is_flagged(saved) or has_error(saved) or saved.get("status") in ("error", "failed")
    )


def has_error(saved: dict[str, Any]) -> bool:
    """A number under this name is a measurement."""
    return bool(saved.get("error")) and isinstance(saved["error"], bool | str | dict | list)


def reported_error(saved: dict[str, Any]) -> dict[str, Any]:
    """The signal of a failure that `saved` reports: its `error` if that says more than a flag does."""
    match saved.get("error"):
        case {"message": str(message)}:
            code = saved["error"].get("code") or saved["error"].get("type")
            named = {"code": code} if isinstance(code, str | int) else {}
            return {"message": message[:_MAX_MESSAGE_LENGTH], **named}
        case str() | dict() | list() as error if error:
            return {"message": failure_in(error, True)}
    return {"message": _words(saved.get("content"))[:_MAX_MESSAGE_LENGTH] or "An error was reported."}


def _words(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(isinstance(p, dict) and "type" in p for p in content):
        return "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
    return "" if content in (None, []) else json.dumps(content)


def _flagged_within(value: Any, depth: int) -> str | None:
    """The words under the innermost flag. Prose that only mentions a flag is not flagged."""
    if depth > _MAX_NESTING:
        return None
    if isinstance(value, str):
        may_be_flagged = any(flag.search(value) for flag in _UNLESS_FALSE) and (
            "true" in value or "True" in value
        )
        return _flagged_within(_unwrapped(value), depth + 1) if may_be_flagged else None
    if not isinstance(value, dict | list):
        return None
    for inner in value.values() if isinstance(value, dict) else value:
        if (message := _flagged_within(inner, depth + 1)) is not None:
            return message
    if isinstance(value, dict) and is_flagged(value):
        return _words(value.get("content", value))
    return None


def _unwrapped(text: str) -> Any:
    """The value that a text spells, as JSON or as Python prints it. None for any other text."""
    text = text.strip()
    if _PRINTED.match(text):
        texts = [_literal(literal) for is_text, literal in _LITERAL.findall(text) if is_text]
        flagged = _PRINTED_FLAG.search(_LITERAL.sub("", text)) is not None
        return {"content": [{"type": "text", "text": each} for each in texts], "isError": flagged}
    if not text.startswith(("{", "[", '"')):
        return None
    try:
        return parse(text)
    except Refused:
        return None
    except ValueError:
        return _literal(text) if sum(map(text.count, ",:[{(+-")) <= _MOST_LITERAL_ITEMS else None


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return json_safe(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, Refused):
        return None
