"""Arguments that a person has changed."""

import json
from contextlib import suppress
from hashlib import sha256
from typing import Any

from firstcause.api.web.text import with_json_escapes
from firstcause.eventstore.errors import Refused
from firstcause.recorder.schemas import Mismatch, arguments_in

_FIELD = "data.arguments: "


def editable(arguments: Any) -> str:
    """The text that a person starts from."""
    with suppress(Mismatch):
        arguments = arguments_in(arguments)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, indent=2)
    return with_json_escapes(text).strip()


def mark_of(text: str) -> str:
    """A form carries that of the text it began with, which tells whether the person has changed it."""
    return sha256(text.encode(errors="replace")).hexdigest()[:16]


def typed_arguments(typed: str) -> dict[str, Any]:
    """The store checks them against the tool's schema."""
    try:
        arguments = arguments_in(typed or "?")
    except Mismatch as mismatch:
        raise Refused("invalid_request", f"{_FIELD}{mismatch}") from None
    return arguments


def in_words(refusal: Refused, tool: str | None) -> str:
    """A refusal names the event's field, which means nothing to a person at a form."""
    return refusal.detail.replace(_FIELD, f"{tool or 'the tool'} cannot take these arguments: ", 1)
