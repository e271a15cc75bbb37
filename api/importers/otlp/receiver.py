"""One OTLP/HTTP export request and its reply, without the HTTP."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from firstcause.api.importers.format import Unreadable, effects_under
from firstcause.api.importers.otlp import roots
from firstcause.api.importers.otlp.intake import Trace, add_waiting_roots, traces_of
from firstcause.api.importers.otlp.spans import Span, read_export
from firstcause.api.importers.otlp.values import as_text
from firstcause.api.importers.saving import worked_out
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused

JSON = "application/json"
PROTOBUF = "application/x-protobuf"

_RPC_CODES = {401: 16, 403: 7, 404: 5, 413: 8, 429: 8, 500: 13, 503: 14}
_INVALID_ARGUMENT = 3
_MAX_REASONS = 5
_TRACES_AT_ONCE = 100
_RUNS_A_LOOK = 5000
_FAULTS_OF_A_SPAN = ("too_large", "invalid_event")


@dataclass(frozen=True)
class Reply:
    status: int
    content_type: str
    body: bytes


def receive(store: Any, body: bytes, content_type: str) -> Reply:
    """Stores the spans of a decompressed request. Raises only `Unavailable`, after which a resend is safe."""
    encoding = _media_type(content_type)
    if encoding not in (JSON, PROTOBUF):
        return error_reply(415, f"the Content-Type must be {PROTOBUF} or {JSON}", JSON)
    try:
        read = list(read_export(_from_json(body) if encoding == JSON else _from_protobuf(body)))
    except ImportError:
        advice = f"protobuf needs the otlp extra: pip install 'firstcause[otlp]', or send {JSON}"
        return error_reply(415, advice, encoding)
    except Unreadable as error:
        return error_reply(400, str(error), encoding)
    rejections = [str(item) for item in read if isinstance(item, Unreadable)]
    spans = (item for item in read if isinstance(item, Span))
    traces = traces_of(spans, effects_under(store.policy), are_whole=False)
    with_runs: list[Trace] = []
    without_runs: list[Trace] = []
    for start in range(0, len(traces), _TRACES_AT_ONCE):
        some = traces[start : start + _TRACES_AT_ONCE]
        new_runs = worked_out(store, some)
        stored = new_runs.commit()
        for trace in some:
            try:
                if trace.run_id in stored:
                    trace.after_new(store, stored[trace.run_id])
                elif not (
                    (new_runs.is_stored(trace.run_id) or trace.is_about_an_agent) and trace.add_to(store)
                ):
                    without_runs.append(trace)
                    continue
            except Refused as refusal:
                rejections += _save_the_rest(store, trace, refusal)
                if refusal.code not in _FAULTS_OF_A_SPAN:
                    continue
            with_runs.append(trace)
    _join_roots_and_runs(store, with_runs, without_runs)
    reasons = list(dict.fromkeys(rejections))[:_MAX_REASONS]
    if passed_over := sum(len(trace.spans) for trace in without_runs):
        reasons.append(
            f"{passed_over} spans were not stored: their traces have no GenAI or OpenInference span so far"
        )
    return _success(len(rejections), "; ".join(reasons), encoding)


def error_reply(status: int, message: str, content_type: str) -> Reply:
    """A `google.rpc.Status`, in the encoding of the request. Without the otlp extra it is always JSON."""
    fields = {"code": _RPC_CODES.get(status, _INVALID_ARGUMENT), "message": as_text(message)}
    if _media_type(content_type) == PROTOBUF:
        with suppress(ImportError):
            from google.rpc.status_pb2 import Status

            return Reply(status, PROTOBUF, _as_protobuf(fields, Status()))
    return Reply(status, JSON, codec.dumps(fields))


def _join_roots_and_runs(store: Any, with_runs: list[Trace], without_runs: list[Trace]) -> None:
    """A root and its run may reach two servers at once. Each writes before it looks, so one sees both."""
    unused = filter(None, (trace.unused_root for trace in (*with_runs, *without_runs)))
    store.waiting_roots().keep(
        [(root.trace_id, roots.priority_of(root), roots.to_stored(root)) for root in unused]
    )
    waiting = [trace for trace in without_runs if trace.unused_root]
    add_waiting_roots(store, [*with_runs, *_begun_meanwhile(store, waiting)])


def _begun_meanwhile(store: Any, traces: list[Trace]) -> Iterator[Trace]:
    for start in range(0, len(traces), _RUNS_A_LOOK):
        some = traces[start : start + _RUNS_A_LOOK]
        runs = store.new_runs([trace.run_id for trace in some])
        yield from (trace for trace in some if runs.is_stored(trace.run_id))


def _save_the_rest(store: Any, trace: Trace, refusal: Refused) -> list[str]:
    """A reason for each span that cannot be stored. One span that is too large spares the others."""
    if refusal.code not in _FAULTS_OF_A_SPAN or len(trace.spans) == 1:
        return [refusal.detail] * len(trace.spans)
    spans = sorted(trace.spans, key=lambda span: span.end)
    middle = len(spans) // 2
    rejections = []
    for half in (replace(trace, spans=spans[:middle]), replace(trace, spans=spans[middle:])):
        try:
            half.add_to(store)
        except Refused as again:
            rejections += _save_the_rest(store, half, again)
    return rejections


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _from_json(body: bytes) -> Any:
    try:
        return codec.parse(body)
    except Refused as refusal:
        raise Unreadable(refusal.detail) from None
    except ValueError as error:
        raise Unreadable(f"the body is not JSON: {error}") from None


def _from_protobuf(body: bytes) -> Any:
    from google.protobuf import json_format, message
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    try:
        request = ExportTraceServiceRequest.FromString(body)
        room = codec.most_containers(len(body))
        # A message takes two bytes or more, so a small body needs no count.
        if len(body) <= 2 * room or _room_after(request, room) >= 0:
            return json_format.MessageToDict(request)
    except (message.DecodeError, json_format.Error, ValueError, RecursionError):
        raise Unreadable("the body is not a protobuf ExportTraceServiceRequest") from None
    raise Unreadable(codec.too_many_containers().detail)


def _room_after(message: Any, room: int) -> int:
    """Takes one for each message within this one, and stops below zero."""
    for field, value in message.ListFields():
        if field.message_type:
            inner = [value] if hasattr(value, "ListFields") else value
            room -= len(inner)
            for each in inner:
                if room < 0:
                    return room
                room = _room_after(each, room)
    return room


def _success(rejected: int, message: str, encoding: str) -> Reply:
    partial = {"rejectedSpans": str(rejected), "errorMessage": as_text(message)}
    response = {"partialSuccess": partial} if message else {}
    if encoding == JSON:
        return Reply(200, JSON, codec.dumps(response))
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    return Reply(200, PROTOBUF, _as_protobuf(response, ExportTraceServiceResponse()))


def _as_protobuf(fields: dict[str, Any], message: Any) -> bytes:
    from google.protobuf.json_format import ParseDict

    return bytes(ParseDict(fields, message).SerializeToString())
