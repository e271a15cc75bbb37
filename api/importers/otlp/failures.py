"""The error of a failed span, as a signal."""

import re
from typing import Any

from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import as_count, as_name, as_text
from firstcause.projections.drafts import present
from firstcause.projections.secrets.redaction import REDACTED, redact_text

_TRACEBACK = "Traceback (most recent call last):"
# How the clients of OpenAI and Anthropic, and pydantic-ai, begin the message of an HTTP error.
_STATUS = re.compile(r"(?:[\w.]{1,100}: )?(?:Error code|status_code): ([45]\d\d)\b")
_CLASS_NAME = re.compile(r"[\w.$]{0,200}(?:Error|Exception|Interrupt|Timeout)")
_CANCELLATIONS = ("CancelledError", "KeyboardInterrupt", "AbortError", "RunCancelled")
CODE_ATTRIBUTES = (
    "error.type",
    "http.response.status_code",
    "http.status_code",
    "rpc.system.name",
    "rpc.system",
    "rpc.response.status_code",
    "rpc.jsonrpc.error_code",
    "rpc.grpc.status_code",
)
"""Those from which `error_of` takes a kind or a status."""


def error_of(span: Span) -> dict[str, Any] | None:
    """None unless the span ended in failure: an `exception` event alone may have been caught and handled."""
    kind = as_name(span.first("error.type"))
    if not span.error_status and kind is None:
        return None
    raised = next((e.attributes for e in reversed(span.events) if e.name == "exception"), span.attributes)
    message = as_text(raised.get("exception.message") or span.status_message or span.first("error.message"))
    stack = as_text(raised.get("exception.stacktrace"))
    if message and _TRACEBACK in message:
        # Some instrumentations put the stack in the status, and a stack is restricted.
        message, stack = message.partition(_TRACEBACK)[0].strip() or None, stack or message
    stated = _STATUS.match(message or "")
    statuses = (span.first("http.response.status_code", "http.status_code"), kind, stated and stated[1])
    is_class = kind is not None and _CLASS_NAME.fullmatch(kind) is not None
    return present(
        exception=as_name(raised.get("exception.type")) or (kind if is_class else None),
        code=None if is_class or kind == "_OTHER" or as_count(kind) else kind,
        http_status=next(
            (status for status in map(as_count, statuses) if status and 400 <= status < 600), None
        ),
        **_rpc_status_of(span),
        message=message,
        stack=stack,
    )


def _rpc_status_of(span: Span) -> dict[str, Any]:
    """The newer conventions have one attribute for the codes of all protocols. MCP's are JSON-RPC's."""
    system = span.first("rpc.system.name", "rpc.system")
    code = as_name(span.first("rpc.response.status_code", "rpc.jsonrpc.error_code"))
    if code and code.startswith("-") and (number := as_count(code[1:])):
        return {"jsonrpc_code": -number}
    if code and system in ("grpc", "connectrpc"):
        return {"grpc_status": None if code.upper() in ("0", "OK") else as_count(code) or code.upper()}
    return {"grpc_status": as_count(span.first("rpc.grpc.status_code")) or None}


def summary_of(error: dict[str, Any]) -> dict[str, str]:
    """Enough to know the error again, with nothing that is restricted."""
    return {name: _beginning(error[name]) for name in ("exception", "message") if error.get(name)}


def _beginning(text: str) -> str:
    """Whole words, since the store could not recognise half of a call's secret."""
    text = redact_text(text)
    return text if len(text) <= 300 else text[:300].rpartition(" ")[0] or text[:300]


def class_of(error: dict[str, Any]) -> str:
    return str(error.get("exception", "")).rpartition(".")[2]


def is_cancellation(error: dict[str, Any]) -> bool:
    return class_of(error) in _CANCELLATIONS


def repeats(outer: dict[str, Any], inner: dict[str, Any]) -> bool:
    """Whether an enclosing span's error is the inner one on its way up, bare or wrapped."""
    said = str(inner.get("message", ""))
    if not (outer.get("message") or outer.get("exception")):
        return True
    if said:
        message, stack = (redact_text(outer.get(name, "")) for name in ("message", "stack"))
        is_hidden = REDACTED in message and _quotes(said, message) and class_of(outer) == class_of(inner)
        return is_hidden or _quotes(message, said) or _quotes(stack, f"{class_of(inner)}: {said}")
    return class_of(outer) == class_of(inner) != ""


def _quotes(text: str, said: str) -> bool:
    """A stored note has lost the secrets of its call, which a span that has just come still has."""
    return all(part in text for part in said.split(REDACTED))
