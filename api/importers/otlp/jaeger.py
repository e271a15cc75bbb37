"""The JSON that Jaeger's query API and its download button give."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from firstcause.api.importers.otlp.spans import Span, SpanEvent, Wire, hex_id, required_id
from firstcause.api.importers.otlp.values import as_count

Microseconds = Annotated[int, Field(ge=0, lt=2**53)]


class _Tag(Wire):
    key: str
    value: Any = None


class _Log(Wire):
    timestamp: Microseconds = 0
    fields: list[_Tag] = []


class _Reference(Wire):
    span_id: str = Field(alias="spanID")
    trace_id: str = Field("", alias="traceID")


class _Span(Wire):
    trace_id: str = Field(alias="traceID")
    span_id: str = Field(alias="spanID")
    process_id: str = Field("", alias="processID")
    operation_name: str = ""
    references: list[_Reference] = []
    start_time: Microseconds = 0
    duration: Microseconds = 0
    tags: list[_Tag] = []
    logs: list[_Log] = []


class _Process(Wire):
    service_name: str | None = None


class _Trace(Wire):
    spans: list[_Span]
    processes: dict[str, _Process] = {}


def read_trace(record: Any) -> Iterator[Span]:
    trace = _Trace.read(record, "Jaeger trace")
    for span in trace.spans:
        tags = _by_key(span.tags)
        parents = [r.span_id for r in span.references if r.trace_id in ("", span.trace_id)]
        process = trace.processes.get(span.process_id)
        yield Span(
            trace_id=required_id(span.trace_id, 16, "traceID"),
            id=required_id(span.span_id, 8, "spanID"),
            parent_id=hex_id(parents[0], 8, "reference") if parents else None,
            name=span.operation_name,
            start=span.start_time * 1000,
            end=(span.start_time + span.duration) * 1000,
            attributes=tags,
            events=[_event(log) for log in span.logs],
            error_status=tags.get("otel.status_code") == "ERROR" or tags.get("error") in (True, "true"),
            status_message=str(tags.get("otel.status_description") or ""),
            service=process.service_name if process else None,
            dropped_attributes=as_count(tags.get("otel.dropped_attributes_count")) or 0,
            dropped_events=as_count(tags.get("otel.dropped_events_count")) or 0,
        )


def _by_key(tags: list[_Tag]) -> dict[str, Any]:
    return {tag.key: tag.value for tag in tags}


def _event(log: _Log) -> SpanEvent:
    fields = _by_key(log.fields)
    return SpanEvent(str(fields.pop("event", "")), log.timestamp * 1000, fields)
