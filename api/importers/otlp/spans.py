"""A span, whatever encoding it came in, and how OTLP's JSON form spells one."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field
from pydantic.alias_generators import to_camel

from firstcause.api.importers.foreign import Foreign
from firstcause.api.importers.format import Unreadable
from firstcause.eventstore.clock import to_time

_HEX = re.compile(r"[0-9a-fA-F]+")
_PARENT_IS_REMOTE = 0x200
_ERROR_STATUSES = (2, "2", "STATUS_CODE_ERROR")
_MAX_VALUE_DEPTH = 100

Nanoseconds = Annotated[int, Field(ge=0, lt=2**64)]
_Count = Annotated[int, Field(ge=0, lt=2**32)]


@dataclass(frozen=True)
class SpanEvent:
    name: str
    time: int
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Span:
    trace_id: str
    id: str
    parent_id: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    events: list[SpanEvent] = field(default_factory=list)
    error_status: bool = False
    status_message: str = ""
    service: Any = None
    parent_is_remote: bool = False
    dropped_attributes: int = 0
    dropped_events: int = 0

    def first(self, *keys: str) -> Any:
        """The value of the first of these attributes that has one."""
        attributes = self.attributes
        for key in keys:
            if key in attributes and attributes[key] not in (None, ""):
                return attributes[key]
        return None


def moment(nanoseconds: int) -> datetime | None:
    return to_time(nanoseconds // 1000) if nanoseconds else None


def hex_id(text: str, size: int, name: str) -> str | None:
    """OTLP/JSON writes ids in hex, and a plain protobuf-to-JSON dump in base64. Empty or zero means none."""
    if _HEX.fullmatch(text) and len(text) <= 2 * size:
        # Tempo and Jaeger leave out leading zeros.
        return text.lower().zfill(2 * size) if text.strip("0") else None
    try:
        raw = base64.b64decode(text, validate=True)
    except ValueError:
        raw = None
    if raw is None or len(raw) not in (0, size):
        raise Unreadable(f"a span's {name} must be {2 * size} hex digits")
    return raw.hex() if any(raw) else None


def required_id(text: str, size: int, name: str) -> str:
    if (found := hex_id(text, size, name)) is None:
        raise Unreadable(f"a span's {name} is missing or all zeros")
    return found


class Wire(Foreign):
    model_config = ConfigDict(alias_generator=to_camel)


class _Attributed(Wire):
    attributes: list[dict[str, Any]] = []
    dropped_attributes_count: _Count = 0


class _Event(_Attributed):
    name: str = ""
    time_unix_nano: Nanoseconds = 0


class _Status(Wire):
    code: int | str = 0
    message: str = ""


class _Span(_Attributed):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    name: str = ""
    flags: int = 0
    start_time_unix_nano: Nanoseconds = 0
    end_time_unix_nano: Nanoseconds = 0
    events: list[_Event] = []
    dropped_events_count: _Count = 0
    status: _Status | None = None


class _ScopeSpans(Wire):
    spans: list[Any] = []


class _ResourceSpans(Wire):
    resource: _Attributed | None = None
    scope_spans: list[_ScopeSpans] = Field(
        [], validation_alias=AliasChoices("scopeSpans", "instrumentationLibrarySpans")
    )


class _Export(Wire):
    resource_spans: list[_ResourceSpans] = Field(
        [], validation_alias=AliasChoices("resourceSpans", "batches")
    )


def read_export(export: Any) -> Iterator[Span | Unreadable]:
    """Each span of a request, or why it cannot be read. Raises if the request around them is broken."""
    for group in _Export.read(export, "OTLP trace export").resource_spans:
        service = _attributes(group.resource.attributes).get("service.name") if group.resource else None
        for scope in group.scope_spans:
            for span in scope.spans:
                try:
                    yield _span(_Span.read(span, "span"), service)
                except Unreadable as error:
                    yield error


def _span(wire: _Span, service: Any) -> Span:
    return Span(
        trace_id=required_id(wire.trace_id, 16, "traceId"),
        id=required_id(wire.span_id, 8, "spanId"),
        parent_id=hex_id(wire.parent_span_id, 8, "parentSpanId"),
        name=wire.name,
        start=wire.start_time_unix_nano,
        end=wire.end_time_unix_nano,
        attributes=_attributes(wire.attributes),
        events=[SpanEvent(e.name, e.time_unix_nano, _attributes(e.attributes)) for e in wire.events],
        error_status=wire.status is not None and wire.status.code in _ERROR_STATUSES,
        status_message=wire.status.message if wire.status else "",
        service=service,
        parent_is_remote=bool(wire.flags & _PARENT_IS_REMOTE),
        dropped_attributes=sum(each.dropped_attributes_count for each in (wire, *wire.events)),
        dropped_events=wire.dropped_events_count,
    )


def _attributes(pairs: list[Any], depth: int = 0) -> dict[str, Any]:
    if not all(isinstance(pair, dict) and isinstance(pair.get("key", ""), str) for pair in pairs):
        raise Unreadable("an attribute must be an object whose key is text")
    return {pair.get("key", ""): _value(pair.get("value"), depth) for pair in pairs}


def _value(value: Any, depth: int) -> Any:
    if depth > _MAX_VALUE_DEPTH:
        raise Unreadable(f"an attribute may be nested to a depth of at most {_MAX_VALUE_DEPTH}")
    try:
        match value:
            case {"stringValue": str(plain)} | {"boolValue": bool(plain)}:
                return plain
            case {"intValue": str(number) | int(number) | float(number)}:
                return int(number)
            case {"doubleValue": str(number) | int(number) | float(number)}:
                return float(number)
            case {"bytesValue": str(encoded)}:
                return {"$bytes": encoded}
    except (ValueError, OverflowError):
        raise Unreadable("an attribute's intValue or doubleValue is not a number") from None
    match value:
        case {"arrayValue": {"values": list(items)}}:
            return [_value(item, depth + 1) for item in items]
        case {"kvlistValue": {"values": list(pairs)}}:
            return _attributes(pairs, depth + 1)
        case {"arrayValue": dict()}:
            return []
        case {"kvlistValue": dict()}:
            return {}
        case dict() | None:
            return None
    raise Unreadable('an attribute\'s value must be an object, such as {"stringValue": "text"}')
