"""An event that is too large is refused before it is parsed or copied. benchmarks/oversize.py measures it."""

import io
import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import firstcause
from firstcause.api.importers import value_text
from firstcause.api.importers.files import Broken, import_files
from firstcause.api.importers.otlp import receive
from firstcause.api.importers.records import CountedBytes, TooLarge, Value, values_in
from firstcause.eventstore import codec
from tests.support.cli import run
from tests.support.refunds import exported, restored
from tests.support.service import Service
from tests.support.story import event, refusal, run_started

DENSE = "[" + "{}," * 2_000_000 + "{}]"
COUNTED = "1,000,000 arrays and objects"


def test_the_library_counts_arrays_objects_and_the_digits_of_long_integers(sqlite_store):
    sqlite_store.append("run", run_started())
    assert COUNTED in refusal(sqlite_store.append, "run", event("x.a", rows=[[]] * 999_999)).detail
    assert len(codec.json_safe({"rows": [[]] * 999_998})["rows"]) == 999_998
    assert "16 MiB" in refusal(codec.json_safe, [10**4000] * 10_000).detail


def test_a_dense_text_is_refused_unparsed_by_every_way_in(tmp_path):
    path, db = tmp_path / "file.json", str(tmp_path / "store.db")
    # Cut short, so that parsing it would give another answer.
    path.write_text('{"type": "x.a", "data": {"a": ' + DENSE)
    for command in (["append", "run"], ["import"]):
        result = run(*command, str(path), "--db", db)
        assert result.status and COUNTED in result.err
    with Service(db) as service:
        client = service.http()
        for route in ("runs/run/events", "runs/run/import", "runs/run/resume", "restore", "traces"):
            reply = client.post(
                f"/v1/{route}", content=path.read_bytes(), headers={"Content-Type": "application/json"}
            )
            assert reply.is_client_error and COUNTED in reply.text


def test_brackets_in_strings_and_long_lists_of_messages_are_not_dense():
    assert not codec.is_too_dense(json.dumps(['a"\\', DENSE]))
    assert not codec.is_too_dense("[" + '{"role":"user","content":"a"},' * 2_100_000 + "0]")
    assert codec.is_too_dense('["a\\"\\\\",' + DENSE + "]")
    assert refusal(codec.parse, DENSE.encode("utf-16")).code == "too_large"


def test_dense_protobuf_is_refused(sqlite_store, monkeypatch):
    monkeypatch.setattr(codec, "_CONTAINERS_IN_ANY_TEXT", 100)
    request = ExportTraceServiceRequest()
    values = request.resource_spans.add().resource.attributes.add().value.array_value.values
    for count, status in ((95, 200), (1, 400)):
        for _ in range(count):
            values.add()
        assert receive(sqlite_store, request.SerializeToString(), "application/x-protobuf").status == status


def test_an_event_from_before_arrays_were_counted_still_verifies_and_restores(
    sqlite_store, tmp_path, monkeypatch
):
    sqlite_store.append("run", [run_started(), event("x.a", rows=[[]] * 1000)])
    monkeypatch.setattr(codec, "MAX_CONTAINERS", 50)
    monkeypatch.setattr(codec, "_CONTAINERS_IN_ANY_TEXT", 100)
    export = exported(sqlite_store, tmp_path / "export")
    assert firstcause.verify_export(export).ok
    with firstcause.open(tmp_path / "copy.db") as copy:
        assert restored(copy, export)[1] == [] and copy.verify(sqlite_store.seal()).ok


@pytest.fixture(params=[61, 64, 100])
def small_limit(request, monkeypatch):
    """Far too large is over 2,000 characters, and the chunks end at all kinds of places."""
    monkeypatch.setattr(value_text, "_FAR_TOO_LARGE", 2000)
    monkeypatch.setattr(value_text, "CHUNK", request.param)


def read(text, **options):
    found = values_in(CountedBytes(io.BytesIO(text.encode())), **options)
    return [each.value if isinstance(each, Value) else (type(each), each.position) for each in found]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("content", ['}"\\' * 2000, [{"n": 1}] * 1000], ids=["text", "rows"])
def test_a_message_that_is_far_too_large_is_passed_over_and_the_next_record_read(
    small_limit, content, indent
):
    record = json.dumps({"messages": [{"role": "user", "content": content}]}, indent=indent)
    assert read(f'{{"n": 1}}\n{record}\n{{"n": 2}}\n') == [{"n": 1}, (TooLarge, "line 2"), {"n": 2}]


@pytest.mark.parametrize("indent", [None, 8])
def test_a_record_or_a_batch_of_any_size_is_read_if_its_events_are_small(small_limit, indent):
    messages = [{"role": "user", "content": ['{"role": \\' * 20, "ж" * 400, [[[0] * 50]]]}] * 30
    record = {"messages": messages, "screenshot": "x" * 9000}
    assert read(json.dumps(record, indent=indent)) == [record]
    assert read(json.dumps(messages, indent=indent), all_events=True) == [messages]
    assert read(json.dumps(record, indent=indent), all_events=True) == [(TooLarge, "line 1")]


def test_import_names_the_limit_for_such_a_message(small_limit, sqlite_store, tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([{"content": "x" * 9000, "role": "user"}]) + " " * 200)
    [broken] = import_files(sqlite_store, [path])
    assert isinstance(broken, Broken) and "16 MiB" in broken.cause
