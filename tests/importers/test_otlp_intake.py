import itertools
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.rpc.status_pb2 import Status
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from opentelemetry import trace

import firstcause
from firstcause.api.importers.otlp import error_reply, receive
from tests.support.imports import first_cause, of_type, saved, story
from tests.support.traces import (
    JSON,
    PROTOBUF,
    Tracing,
    as_export,
    as_protobuf,
    in_a_request,
    lookups,
    says,
    send,
    spans_in,
)


def content(store, run_id):
    """Without `run.started`, which tells what the first request knew, and the store's own operation ids."""
    events = story(store, run_id)[1:]
    return [(e.id, e.type, e.step, e.tool_call_id, e.caused_by, e.data | {"operation_id": 0}) for e in events]


def send_json(store, export):
    reply = receive(store, json.dumps(export).encode(), "Application/JSON; charset=utf-8")
    assert reply.content_type == JSON
    return reply.status, json.loads(reply.body)


def test_protobuf_and_json_land_under_the_same_32_digit_id_with_the_same_content(new_db):
    tracing = lookups(then=TimeoutError("no answer"))
    with firstcause.open(new_db()) as one, firstcause.open(new_db()) as other:
        assert receive(one, as_protobuf(tracing.spans), PROTOBUF).body == b""
        assert send_json(other, as_export(tracing.spans)) == (200, {})
        assert [run.run_id for run in one.runs()] == [run.run_id for run in other.runs()] == [tracing.run_id]
        assert content(one, tracing.run_id) == content(other, tracing.run_id)
        assert one.state(tracing.run_id).mode == "observed"


def test_a_resend_adds_nothing_however_it_is_batched_or_encoded(store):
    tracing = lookups(then=TimeoutError("no answer"))
    send(store, tracing.spans)
    seq = store.state(tracing.run_id).seq
    for span in reversed(tracing.spans):
        assert send(store, [span, span]).rejected_spans == 0
    assert send_json(store, as_export(tracing.spans[1:])) == (200, {})
    assert store.state(tracing.run_id).seq == seq


@pytest.mark.parametrize("then", [None, TimeoutError("no answer")])
def test_spans_sent_as_they_end_give_the_same_run_as_one_shuffled_request(new_db, then):
    tracing = lookups(3, then=then)
    with firstcause.open(new_db()) as one, firstcause.open(new_db()) as other:
        for span in tracing.spans:
            send(one, [span])
        send(other, random.Random(1).sample(tracing.spans, len(tracing.spans)))
        assert content(one, tracing.run_id) == content(other, tracing.run_id)


@pytest.mark.parametrize("seed", range(12))
def test_in_any_order_of_requests_each_turn_counts_once_and_the_tool_is_the_first_cause(sqlite_store, seed):
    tracing = lookups(3, then=TimeoutError("no answer"))
    for span in random.Random(seed).sample(tracing.spans, len(tracing.spans)):
        assert send(sqlite_store, [span]).rejected_spans == 0
    run = tracing.run_id
    state = sqlite_store.state(run)
    assert (state.status, state.usage.total_tokens) == ("failed", 45)
    assert sorted(e.tool_call_id for e in of_type(sqlite_store, run, "tool.succeeded")) == ["c0", "c1"]
    assert first_cause(sqlite_store, run).tool_call_id == "c2"


def test_two_stores_that_get_one_trace_do_not_share_what_they_know_of_it(new_db):
    tracing = lookups()
    with firstcause.open(new_db()) as one, firstcause.open(new_db()) as other:
        send(other, tracing.spans[:1])
        send(one, tracing.spans[:3])
        for store in (other, one):
            send(store, tracing.spans)
        assert content(one, tracing.run_id) == content(other, tracing.run_id)


SENDER = """
import pathlib, sys, firstcause
from firstcause.api.importers.otlp import receive
with firstcause.open(sys.argv[1]) as store:
    print(flush=True), input()
    for path in sys.argv[2:]:
        assert receive(store, pathlib.Path(path).read_bytes(), "application/json").body == b"{}"
"""


def test_servers_that_get_the_same_spans_at_once_store_each_once(store, db, tmp_path):
    tracing = lookups(8)
    files = [saved(tmp_path, as_export([span])) for span in tracing.spans]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    servers = [subprocess.Popen([sys.executable, "-c", SENDER, db, *files], **pipes) for _ in range(3)]
    for server in servers:
        server.stdout.readline()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda server: server.communicate(b"\n"), servers))
    assert [server.returncode for server in servers] == [0, 0, 0]
    assert [e.step for e in of_type(store, tracing.run_id, "model.responded")] == list(range(9))
    assert len(of_type(store, tracing.run_id, "x.span")) == len(tracing.spans)
    assert store.state(tracing.run_id).status == "completed"


def test_spans_for_a_guarded_run_are_rejected_and_other_traces_are_stored(store):
    guarded, other = lookups(), lookups()
    store.append(guarded.run_id, [{"type": "run.started"}])
    partial = send(store, guarded.spans + other.spans)
    assert partial.rejected_spans == len(guarded.spans)
    assert "guarded" in partial.error_message
    assert store.state(guarded.run_id).seq == 1
    assert store.state(other.run_id).status == "completed"


def test_a_resend_does_not_bring_back_what_was_erased(sqlite_store):
    tracing = lookups()
    send(sqlite_store, tracing.spans)
    sqlite_store.erase(tracing.run_id, reason="asked")
    assert "erased" in send(sqlite_store, tracing.spans).error_message
    assert "Where is my order" not in str(list(sqlite_store.events(tracing.run_id)))


def test_a_run_from_telemetry_cannot_be_resumed(sqlite_store):
    tracing = lookups()
    send(sqlite_store, tracing.spans[:-2])
    with pytest.raises(firstcause.Refused, match="not_resumable"):
        sqlite_store.resume(tracing.run_id)


@pytest.mark.parametrize(
    ("field", "value"), [("traceId", "0" * 32), ("spanId", "not an id"), ("startTimeUnixNano", "soon")]
)
def test_a_broken_span_is_rejected_by_name_and_spares_the_others(sqlite_store, field, value):
    tracing = lookups()
    export = as_export(tracing.spans)
    spans_in(export)[1][field] = value
    status, body = send_json(sqlite_store, export)
    assert (status, body["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert field in body["partialSuccess"]["errorMessage"]
    assert len(of_type(sqlite_store, tracing.run_id, "model.responded")) == 3


def test_a_span_that_is_too_large_spares_the_others(sqlite_store):
    tracing = Tracing()
    with tracing.agent():
        tracing.turn([says("user", "Hello")], says("assistant", "Hello"))
        with tracing.tool("c1", result="x" * 17 * 2**20):
            pass
    assert send(sqlite_store, tracing.spans).rejected_spans == 1
    assert sqlite_store.state(tracing.run_id).status == "completed"


def test_a_trace_with_no_agent_in_it_makes_no_run_and_the_reply_warns(sqlite_store):
    tracing = Tracing()
    with tracing.span("GET /health"):
        pass
    partial = send(sqlite_store, tracing.spans)
    assert (partial.rejected_spans, list(sqlite_store.runs())) == (0, [])
    assert "no GenAI" in partial.error_message


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize(("error", "status"), [(None, "completed"), (RuntimeError("no reply"), "failed")])
def test_a_plain_root_ends_its_run_in_any_order(sqlite_store, order, error, status):
    tracing = in_a_request(error)
    for number in order:
        assert send(sqlite_store, [tracing.spans[number]]).rejected_spans == 0
    assert sqlite_store.state(tracing.run_id).status == status
    assert len(of_type(sqlite_store, tracing.run_id, "x.span")) == 3
    assert sqlite_store.waiting_roots().find([tracing.run_id]) == []


def test_an_early_root_that_another_process_called_waits_for_the_agents_span(store):
    caller = trace.SpanContext(7, 8, is_remote=True, trace_flags=trace.TraceFlags(1))
    tracing = in_a_request(context=trace.set_span_in_context(trace.NonRecordingSpan(caller)))
    turn, agent, root = tracing.spans
    send(store, [root])
    assert list(store.runs()) == []
    send(store, [turn])
    assert store.state(tracing.run_id).status == "running"
    send(store, [agent])
    assert store.state(tracing.run_id).status == "completed"


def test_an_early_root_reaches_no_other_tenant_or_store(sqlite_store, tmp_path):
    *work, root = (tracing := in_a_request()).spans
    send(sqlite_store, [root])
    (tmp_path / "other").mkdir()
    with firstcause.open(tmp_path / "other" / sqlite_store.database.path.name) as other:
        for store in (other, sqlite_store.acting_as("acme", "collector")):
            send(store, work)
            assert store.state(tracing.run_id).status == "running"
    send(sqlite_store, work)
    assert sqlite_store.state(tracing.run_id).status == "completed"


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"resourceSpans": 1}', b"[" * 100_000])
def test_a_body_that_is_no_export_gets_400_and_a_status_in_its_own_encoding(sqlite_store, body):
    reply = receive(sqlite_store, body, JSON)
    assert (reply.status, json.loads(reply.body)["code"]) == (400, 3)
    reply = receive(sqlite_store, b"\x0a\xff" + body, PROTOBUF)
    assert (reply.status, reply.content_type) == (400, PROTOBUF)
    assert "not a protobuf" in Status.FromString(reply.body).message


def test_an_empty_export_succeeds_and_another_content_type_gets_415(sqlite_store):
    assert receive(sqlite_store, b"", PROTOBUF).status == receive(sqlite_store, b"{}", JSON).status == 200
    assert receive(sqlite_store, b"{}", "text/plain").status == 415


def test_a_long_status_is_valid_protobuf():
    assert Status.FromString(error_reply(503, "é" * 9000, PROTOBUF).body) == Status(
        code=14, message="é" * 9000
    )


def test_without_the_extra_protobuf_names_it_and_json_works(sqlite_store, monkeypatch):
    tracing = lookups()
    body, export = as_protobuf(tracing.spans), as_export(tracing.spans)
    monkeypatch.setitem(sys.modules, "opentelemetry.proto.collector.trace.v1.trace_service_pb2", None)
    reply = receive(sqlite_store, body, PROTOBUF)
    assert reply.status == 415
    assert "firstcause[otlp]" in Status.FromString(reply.body).message
    assert send_json(sqlite_store, export) == (200, {})

    monkeypatch.setitem(sys.modules, "google.rpc.status_pb2", None)
    reply = receive(sqlite_store, body, PROTOBUF)
    assert (reply.status, reply.content_type) == (415, JSON)
    assert "firstcause[otlp]" in json.loads(reply.body)["message"]


KEYS = """
gen_ai.input.messages gen_ai.output.messages gen_ai.system_instructions gen_ai.prompt gen_ai.completion
gen_ai.prompt.0.role gen_ai.prompt.0.content gen_ai.completion.0.tool_calls.0.id gen_ai.request.model
gen_ai.response.id gen_ai.response.finish_reasons gen_ai.usage.input_tokens gen_ai.tool.name
gen_ai.tool.call.id gen_ai.tool.call.result gen_ai.tool.call.arguments gen_ai.tool.definitions
gen_ai.agent.name error.type events gen_ai.conversation.id llm.invocation_parameters
llm.input_messages.0.message.contents.0.message_content.text output.value final_result metadata
gcp.vertex.agent.llm_request gcp.vertex.agent.llm_response llm.prompts exception.message exception.type
http.status_code pydantic_ai.tool.deferral.name retrieval.documents.0.a other gen_ai.request.temperature
""".split()  # noqa: SIM905
WORDS = """
role parts type content text id name arguments tool_calls function tool_call tool_call_response tool
assistant system user approvals tool_call_id choices finish_reason contents event.name gen_ai.choice
""".split()  # noqa: SIM905
words = st.sampled_from([*WORDS, "", "\x00", "\ud800", "x" * 300, "²", "9" * 5000])
anything = st.recursive(
    words | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4),
    max_leaves=10,
)
values = (
    anything.map(lambda value: {"stringValue": json.dumps(value)})
    | st.lists(st.dictionaries(words, anything)).map(lambda value: {"stringValue": json.dumps(value)})
    | words.map(lambda word: {"stringValue": word})
    | st.floats().map(lambda number: {"doubleValue": number})
    | st.integers().map(lambda number: {"intValue": str(number)})
    | st.just({"arrayValue": {"values": [{"boolValue": True}, {}]}})
)
span_ids = st.sampled_from([f"{n:016x}" for n in range(1, 5)])
operations = st.sampled_from(["chat", "execute_tool", "invoke_agent", "embeddings", ""])
odd_spans = st.fixed_dictionaries(
    {
        "spanId": span_ids,
        "name": words,
        "attributes": st.builds(
            lambda operation, pairs: [
                {"key": key, "value": value}
                for key, value in {"gen_ai.operation.name": {"stringValue": operation}, **pairs}.items()
            ],
            operations,
            st.dictionaries(st.sampled_from(KEYS), values, max_size=6),
        ),
    },
    optional={
        "parentSpanId": span_ids,
        "status": st.fixed_dictionaries({"code": st.just(2), "message": words}),
        "endTimeUnixNano": st.integers(0, 2**64 - 1),
    },
)


@settings(max_examples=60, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(requests=st.lists(st.lists(odd_spans, max_size=3), min_size=1, max_size=2))
def test_no_attribute_however_odd_loses_a_span_or_breaks_a_view(sqlite_store, requests):
    run_id = f"{len(list(sqlite_store.runs())) + 1:032x}"
    for spans in requests:
        scope = {"spans": [span | {"traceId": run_id} for span in spans]}
        status, body = send_json(sqlite_store, {"resourceSpans": [{"scopeSpans": [scope]}]})
        assert (status, body.get("partialSuccess", {}).get("rejectedSpans", "0")) == (200, "0"), body
    if any(run.run_id == run_id for run in sqlite_store.runs()):
        sqlite_store.causes(run_id)
        sqlite_store.transcript(run_id, format="anthropic")
