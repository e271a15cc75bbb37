"""The real OpenTelemetry SDK and exporter against a real server."""

import json

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult

from firstcause import Unavailable
from firstcause.api.local.store import LocalStore
from tests.support.service import http_client
from tests.support.story import refusal, run_started
from tests.support.traces import JSON, PROTOBUF, Tracing, as_export, as_protobuf, calls, lookups, says


def exporter(service, role="writer", **options):
    headers = {"Authorization": f"Bearer {service.token(role, name='collector')}"}
    return OTLPSpanExporter(f"{service.url}/v1/traces", headers=headers, timeout=60, **options)


@pytest.mark.parametrize("compression", list(Compression))
def test_spans_exported_as_they_end_become_an_observed_run(service, compression):
    tracing = Tracing()
    tracing.provider.add_span_processor(SimpleSpanProcessor(exporter(service, compression=compression)))
    with tracing.agent():
        tracing.turn([says("user", "Where is my order?")], calls("c1", order="A1"))
        with tracing.tool("c1", arguments={"order": "A1"}, result="shipped"):
            pass
    store = service.open("writer")
    run = store.run(tracing.run_id)
    assert (run.mode, run.status) == ("observed", "completed")
    (result,) = store.events(run.run_id, type="tool.succeeded")
    assert (result.data["result"], result.recorded_by) == ("shipped", "collector")
    assert refusal(store.resume, run.run_id).code == "not_resumable"


def test_a_resend_in_either_encoding_adds_nothing(service_on_each):
    service, tracing = service_on_each, lookups(then=TimeoutError("slow"))
    assert exporter(service).export(tracing.spans) == SpanExportResult.SUCCESS
    stored = list(service.local.events())
    assert exporter(service).export(tracing.spans) == SpanExportResult.SUCCESS
    assert service.http("writer").post("/v1/traces", json=as_export(tracing.spans)).json() == {}
    assert list(service.local.events()) == stored
    assert service.local.causes(tracing.run_id).first_cause


def test_the_exporter_sends_again_when_the_database_was_busy(service, monkeypatch):
    # A new trace is tried together with the request's others, and then alone.
    outages = [Unavailable("database is locked")] * 2

    def busy_at_first(write):
        def try_to_write(*arguments):
            if outages:
                raise outages.pop()
            return write(*arguments)

        return try_to_write

    database = service.local.database
    monkeypatch.setattr(database, "insert_new", busy_at_first(database.insert_new))
    monkeypatch.setattr(LocalStore, "observe", busy_at_first(LocalStore.observe))
    tracing = lookups()
    assert exporter(service).export(tracing.spans) == SpanExportResult.SUCCESS
    assert not outages and service.local.state(tracing.run_id).status == "completed"


def test_telemetry_never_writes_into_a_guarded_run(service):
    tracing = lookups()
    service.local.append(tracing.run_id, run_started())
    reply = service.http("writer").post("/v1/traces", json=as_export(tracing.spans))
    assert reply.json()["partialSuccess"]["rejectedSpans"] == str(len(tracing.spans))
    assert service.local.state(tracing.run_id).seq == 1


@pytest.mark.parametrize("kind", [PROTOBUF, JSON])
def test_a_refusal_is_a_status_in_the_encoding_of_the_request(service, kind):
    body = as_protobuf(lookups().spans) if kind == PROTOBUF else json.dumps(as_export(lookups().spans))
    with http_client(service.url) as stranger:
        for client, headers, status, words in (
            (stranger, {}, 401, "token"),
            (service.http("auditor"), {}, 403, "auditor"),
            (service.http("writer"), {"Content-Encoding": "gzip"}, 400, "gzip"),
        ):
            reply = client.post("/v1/traces", content=body, headers={"Content-Type": kind, **headers})
            message = (
                Status.FromString(reply.content).message if kind == PROTOBUF else reply.json()["message"]
            )
            assert reply.status_code == status and words in message
    assert list(service.local.runs()) == []
