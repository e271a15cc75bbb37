"""Takes the secrets of a call's arguments out of an error that quotes them, under no name at all."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

from firstcause.eventstore.signals import RESTRICTED_FIELDS
from firstcause.projections.secrets.credentials import REDACTED, Span, looks_generated
from firstcause.projections.secrets.quotations import Quotations
from firstcause.projections.secrets.redaction import Finder, credentials_in, redact

# The note of a trace's span repeats the span's error.
MAY_ECHO = {
    "tool.failed": ("error", "seen", "raw"),
    "model.failed": ("error",),
    "run.failed": ("error", "stop_reason"),
    "x.span": ("error",),
}
# Classification goes by these, and the writer's own code gave them.
_NEVER_QUOTE = ("phase", "exception", "exception_bases", "provider", "event_id")
CODES = ("code", "grpc_status", "sqlstate", "finish_reason", "headers")
_MOST_KEPT = 20_000
_NESTED_ERRORS = ("causes", "members", "context")
_SHORTEST = 3
_POSSIBLE_SECRET = re.compile(r"""[^\s\0'"`,;:=/\\()\[\]{}<>]{6,}(?<![.?!])""")
_LETTER, _DIGIT_OR_SIGN = re.compile(r"[^\W\d_]"), re.compile(r"[\d!@#$%^&*+~]")
_NUMBERED_THING = re.compile(r"#?[A-Z]{0,5}[-_]?\d[\d-]*")  # such as A-4711 or #W2378156


def arguments_named_in(kind: str, call_id: str | None, data: Any) -> Iterator[tuple[str | None, Any]]:
    """The id and arguments of each call whose arguments an event gives."""
    if kind.startswith("x.") or not isinstance(data, dict):
        return
    for call in data.get("tool_calls") or [data]:
        if call.get("arguments") is not None:
            yield call.get("id", call_id), call["arguments"]


def secrets_of(arguments: Any) -> list[str]:
    """What a view would mask in a call's arguments, and the parts of it that are sent on their own."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    found: list[str] = []
    for whole in dict.fromkeys(credentials_in(text)):
        # The token of "Bearer …", one cookie of several, a line of a private key.
        parts = filter(looks_generated, re.split(r"[\s;,=]+", whole))
        found += (whole.strip(), unquote(whole).strip(), *parts)
    return [each for each in dict.fromkeys(found) if len(each) >= _SHORTEST and REDACTED not in each]


def error_without_echoes(kind: str, data: dict[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    """A copy of the data of an event whose type is in `MAY_ECHO`.

    It may come with a part of a secret masked, as does the error of a root span that had to wait.
    """
    return error_without(kind, data, Quotations(secrets, remnants=True))


def error_without_possible_secrets(kind: str, data: dict[str, Any]) -> dict[str, Any]:
    """For an error that may quote arguments which are yet to come, and is read before they do.

    Most of what goes is no secret, so the restricted `stack` keeps it. Its readers may read arguments too.
    """
    changed: dict[str, None] = {}

    def find(text: str) -> Iterator[Span]:
        for span in possible_secrets(text):
            changed[text] = None
            yield span

    clean = error_without(kind, data, find, (*CODES, *RESTRICTED_FIELDS))
    error = clean.get("error")
    if not changed or kind == "x.span" or not isinstance(error, dict):  # a note has no restricted part
        return clean
    said, stack = redact("\n".join(changed))[:_MOST_KEPT], error.get("stack")
    if stack and not isinstance(stack, str):
        return clean | {"error": error | {"stack": {"message": said, "stack": stack}}}
    return clean | {"error": error | {"stack": f"{said}\n\n{stack}" if stack else said}}


def without_echoes(value: Any, secrets: Collection[str]) -> Any:
    """The value itself if it quotes none of them, and else a copy without them and other credentials."""
    return without_found(value, Quotations(secrets))


def error_without(
    kind: str, data: dict[str, Any], find: Finder, spared: Collection[str] = ()
) -> dict[str, Any]:
    """The same as `error_without_echoes`, for whatever `find` finds outside the fields that are `spared`."""

    def signal(fields: Any) -> Any:
        """Value by value, so that the names of its fields stay whatever the secrets are."""
        if not isinstance(fields, dict):
            return without_found(fields, find)
        clean = dict(fields)
        for name, value in fields.items():
            if name in _NESTED_ERRORS and isinstance(value, list):
                clean[name] = list(map(signal, value))
            elif name == "signal":  # of a span's note
                clean[name] = signal(value)
            elif name not in _NEVER_QUOTE and name not in spared:
                clean[name] = without_found(value, find)
        return clean

    quoting = data.keys() & set(MAY_ECHO[kind])
    return data | {
        name: signal(data[name]) if name == "error" else without_found(data[name], find) for name in quoting
    }


def without_found(value: Any, find: Finder) -> Any:
    clean = redact(value, also=find)
    return value if clean == value or clean == redact(value) else clean


def possible_secrets(text: str) -> Iterator[Span]:
    """The words that mix letters with digits or signs."""
    for word in _POSSIBLE_SECRET.finditer(text):
        if (
            _LETTER.search(word[0])
            and _DIGIT_OR_SIGN.search(word[0])
            and not _NUMBERED_THING.fullmatch(word[0])
        ):
            yield word.span()
