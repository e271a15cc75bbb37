"""Turns what a writer sends into checked events and the bytes that will be stored. Needs no database."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from firstcause.eventstore import codec
from firstcause.eventstore.catalog import OWN_EVENTS, WRITER_EVENTS
from firstcause.eventstore.errors import Refused, describe
from firstcause.eventstore.events import MAX_NAME_LENGTH, CustomEvent, NewEvent, new_event_id
from firstcause.projections.classification import signal_of, split_error
from firstcause.projections.secrets.redaction import redact, redact_text

Sent = NewEvent | Mapping[str, Any]
Batch = Sent | Iterable[Sent]

_FAILURES = ("tool.failed", "model.failed", "run.failed")


@dataclass(slots=True)
class Draft:
    event: NewEvent
    """As sent. Classification reads this, so that it sees the error before any of it is removed."""
    data: Any
    text: bytes
    restricted: bytes | None = None
    original: "Draft | None" = None
    """What it was before the secrets of earlier events were taken out. A resend is compared with that."""


def check_name(field: str, value: object) -> None:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and codec.is_plain_text(value)):
        raise Refused(
            "invalid_request", f"{field}: expected text of 1 to {MAX_NAME_LENGTH} characters, with no NUL"
        )


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def message_event(
    content: Any, role: str = "user", message_id: str | None = None, *, repeats: bool = False
) -> dict[str, Any]:
    data = {"role": role, "content": content} | ({"repeats": True} if repeats else {})
    return {"id": message_id, "type": "message.added", "data": data}


def each_of(events: Batch) -> list[Sent]:
    if type(events) is list:
        return events
    if isinstance(events, Mapping | NewEvent):
        return [events]
    if isinstance(events, str | bytes) or not isinstance(events, Iterable):
        raise Refused("invalid_event", "events: expected an event or a list of events")
    return list(events)


class _Plain(dict[str, Any]):
    """What `plain` returns, and need not copy again. Nobody changes one."""


def plain(event: Sent) -> dict[str, Any]:
    """A JSON-safe copy of an event that has its id, and so can be sent any number of times."""
    if type(event) is _Plain:
        return event
    if type(event) is dict or isinstance(event, Mapping):
        fields = _Plain(event)
    elif isinstance(event, NewEvent):
        fields = _Plain({name: getattr(event, name) for name in ("id", "type", *event.model_fields_set)})
    else:
        raise Refused("invalid_event", f"an event is an object with a type, not {type(event).__name__}")
    if fields.get("id") is None:
        fields["id"] = new_event_id()
    data = fields.pop("data", None)
    if (
        fields.get("type") in _FAILURES
        and isinstance(data, Mapping)
        and isinstance(data.get("error"), BaseException)
    ):
        data = {**data, "error": signal_of(data["error"])}
    if data is not None:
        fields["data"] = codec.json_safe(data)
    if (at := fields.get("at")) is not None:
        fields["at"] = at.isoformat() if type(at) is datetime else codec.json_safe(at)
    return fields


def draft_all(events: Batch) -> list[Draft]:
    drafts = []
    batch = each_of(events)
    for number, event in enumerate(batch, 1):
        try:
            drafts.append(_draft(plain(event)))
        except Refused as refusal:
            where = f"event {number} of {len(batch)}: " if len(batch) > 1 else ""
            raise Refused(refusal.code, where + redact_text(refusal.detail), {"index": number - 1}) from None
    return drafts


def draft_own(event: NewEvent) -> Draft:
    data = codec.json_safe(event.data.model_dump(mode="json", exclude_unset=event.type != "error.classified"))
    return Draft(event, data, codec.dumps(data))


def redraft(draft: Draft, data: dict[str, Any]) -> Draft:
    return _draft(plain(draft.event) | {"data": data})


def _draft(fields: dict[str, Any]) -> Draft:
    kind = fields.get("type")
    try:
        # What `model_validate` calls. Passing on its options would add a third to the cost.
        event = _model_of(kind).__pydantic_validator__.validate_python(fields)
    except ValidationError as error:
        raise Refused("invalid_event", f"{str(kind)[:80]}: {describe(error)}") from None
    data = fields.get("data", {})
    text = codec.dumps(data)
    if len(text) > codec.MAX_EVENT_BYTES:
        raise codec.too_large()
    if kind == "model.requested" and data.get("params"):
        data = data | {"params": redact(data["params"])}
        return Draft(event, data, codec.dumps(data))
    if kind not in _FAILURES:
        return Draft(event, data, text)
    data, restricted = dict(data), None
    if data.get("error"):
        data["error"], restricted = split_error(data["error"])
    # In one call, which searches a text only once: `raw` mostly holds `seen` again.
    data |= redact({name: data[name] for name in ("seen", "raw", "stop_reason") if name in data})
    return Draft(event, data, codec.dumps(data), codec.dumps(restricted) if restricted else None)


def _model_of(kind: object) -> type[NewEvent]:
    if not isinstance(kind, str):
        raise Refused("invalid_event", "type: every event needs one")
    if kind in WRITER_EVENTS:
        return WRITER_EVENTS[kind]
    if kind.startswith("x."):
        return CustomEvent
    if kind in OWN_EVENTS:
        raise Refused("invalid_event", f"type: only the store writes {kind}")
    raise Refused("invalid_event", f"type: {kind[:80]!r} is not known, and types of your own begin with x.")
