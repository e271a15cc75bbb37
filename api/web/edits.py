"""Arguments that a person has changed."""

import json
from contextlib import suppress
from hashlib import sha256
from typing import Any

from referencing.exceptions import Unresolvable

from firstcause.api.local.store import LocalStore
from firstcause.api.web.text import with_json_escapes
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery
from firstcause.projections.secrets.credentials import REDACTED
from firstcause.recorder.schemas import Mismatch, Schema, arguments_in

_DECLARATIONS_READ = 20


def editable(arguments: Any) -> str:
    """The text that a person starts from."""
    with suppress(Mismatch):
        arguments = arguments_in(arguments)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, indent=2)
    return with_json_escapes(text).strip()


def mark_of(text: str) -> str:
    """A form carries that of the text it began with, which tells whether the person has changed it."""
    return sha256(text.encode(errors="replace")).hexdigest()[:16]


def checked_arguments(store: LocalStore, run_id: str, tool: str | None, typed: str) -> dict[str, Any]:
    try:
        arguments = arguments_in(typed or "?")
        if REDACTED in json.dumps(arguments):
            raise Mismatch(f"{REDACTED} stands for a masked value, and the tool would get that word itself")
        if schema := _schema_of(store, run_id, tool):
            # A schema that cannot be used here is left to the worker, which checks every call again.
            with suppress(Refused, Unresolvable):
                Schema(schema).check(arguments)
    except Mismatch as mismatch:
        detail = f"{tool or 'the tool'} cannot take these arguments: {mismatch}"
        raise Refused("invalid_request", detail) from None
    return arguments


def _schema_of(store: LocalStore, run_id: str, tool: str | None) -> dict[str, Any] | None:
    """As the tool was last declared."""
    for kind in ("run.resumed", "run.started"):
        query = EventQuery(run_id=run_id, type=kind, last=_DECLARATIONS_READ, exact=True)
        for event in reversed(store.event_page(query).items):
            for declared in event.data.get("tools") or ():
                if declared["name"] == tool and declared.get("schema"):
                    return dict(declared["schema"])
    return None
