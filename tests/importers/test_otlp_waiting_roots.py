"""A root span without GenAI attributes that comes first waits in the database, and still ends its run."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from opentelemetry import trace
from sqlalchemy import event

import firstcause
from firstcause.api.local.waiting_roots import WaitingRoots
from firstcause.eventstore import clock
from tests.support.imports import first_cause, imported, of_type, saved
from tests.support.service import http_client, serving
from tests.support.tampering import sql
from tests.support.traces import Tracing, as_export, calls, in_a_request, says, send


def waiting(store):
    return sorted(trace_id for (trace_id,) in sql(store, "SELECT trace_id FROM waiting_roots"))


def called_from_outside():
    caller = trace.SpanContext(7, 8, is_remote=True, trace_flags=trace.TraceFlags(1))
    return in_a_request(context=trace.set_span_in_context(trace.NonRecordingSpan(caller)))


def test_it_outlives_its_server_and_meets_a_run_that_another_server_begins_at_the_same_time(db, tmp_path):
    def export(client, spans):
        assert client.post("/v1/traces", json=as_export(spans)).status_code == 200

    early, raced = in_a_request(), [in_a_request() for _ in range(20)]
    with serving(db, tmp_path / "first.log") as first:
        (token,) = re.findall(r"fct_\w+", first.printed)
        with (
            serving(db, tmp_path / "second.log") as second,
            http_client(first.url, token) as one,
            http_client(second.url, token) as other,
            ThreadPoolExecutor(2) as pool,
        ):
            for *work, root in (each.spans for each in raced):
                list(pool.map(export, (one, other), (work, [root])))
            export(other, early.spans[-1:])
            second.kill()
            second.wait()
            export(one, early.spans[:-1])
    with firstcause.open(db) as store:
        assert [len(of_type(store, each.run_id, "run.completed")) for each in (early, *raced)] == [1] * 21
        assert waiting(store) == []


def test_a_run_that_begins_just_before_its_root_is_written_ends(store, monkeypatch):
    *work, root = (tracing := in_a_request()).spans

    def overtaken(*arguments):
        monkeypatch.undo()
        send(store, work)
        WaitingRoots.keep(*arguments)

    monkeypatch.setattr(WaitingRoots, "keep", overtaken)
    send(store, [root])
    assert (store.state(tracing.run_id).status, waiting(store)) == ("completed", [])


def test_it_is_kept_without_secrets_attributes_or_stack(sqlite_store):
    tracing = Tracing()
    attributes = {"url.full": "https://shop.test/?user=ada", "page": "x" * 2**20, "http.status_code": 503}
    with suppress(RuntimeError), tracing.span("GET /chat?api_key=sesame-street-1", attributes):
        tracing.turn([says("user", "Hello")], says("assistant", "Hi."))
        raise RuntimeError("cannot bind with Tr0ub4dor3 as password=marlinspike " + "and so on " * 999)
    send(sqlite_store, tracing.spans[1:])
    [(kept,)] = sql(sqlite_store, "SELECT span FROM waiting_roots")
    assert len(kept) < 700
    assert re.findall(rb"sesame|Tr0ub|marlin|user=|Traceback", kept) == []
    send(sqlite_store, tracing.spans[:1])
    error = of_type(sqlite_store, tracing.run_id, "run.failed")[0].data["error"]
    assert (error["exception"], error["http_status"]) == ("RuntimeError", 503)
    assert error["message"].startswith("cannot bind with [redacted] as password=[redacted]")


@pytest.mark.parametrize("secret", ["my horse99 ran", "Kq7#vLm2(wx", "ab:horse99:cd"])
def test_nothing_is_left_of_a_secret_of_which_it_lost_a_word_while_it_waited(sqlite_store, secret):
    tracing = Tracing()
    with suppress(RuntimeError), tracing.span("POST /chat"):
        with tracing.agent():
            tracing.turn([says("user", "Hello")], calls("c1", password=secret))
        raise RuntimeError(f"cannot bind with {secret} today")
    send(sqlite_store, tracing.spans[-1:])
    send(sqlite_store, tracing.spans[:-1])
    [end] = of_type(sqlite_store, tracing.run_id, "run.failed")
    assert end.data["error"]["message"] == "cannot bind with [redacted] today"
    assert sqlite_store.verify().ok


def test_an_error_that_it_only_passes_on_keeps_its_cause(sqlite_store):
    tracing = Tracing()
    with suppress(TimeoutError), tracing.span("POST /chat"), tracing.agent():
        tracing.turn([says("user", "Hello")], calls("c1"))
        with tracing.tool("c1"):
            raise TimeoutError("no answer from db-eu1a")
    send(sqlite_store, tracing.spans[-1:])
    send(sqlite_store, tracing.spans[:-1])
    [failure], [end] = (of_type(sqlite_store, tracing.run_id, kind) for kind in ("tool.failed", "run.failed"))
    assert end.caused_by == failure.id
    assert first_cause(sqlite_store, tracing.run_id).tool_call_id == "c1"


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_top_of_the_trace_is_kept_rather_than_a_span_that_another_process_called(store, order):
    tracing = Tracing()
    with suppress(RuntimeError), tracing.span("gateway") as top:
        ids = top.get_span_context()
        caller = trace.NonRecordingSpan(trace.SpanContext(ids.trace_id, ids.span_id, True, ids.trace_flags))
        with tracing.span("POST /chat", context=trace.set_span_in_context(caller)), tracing.agent():
            pass
        raise RuntimeError("the client has gone")
    agent, *tops = tracing.spans
    for span in (*(tops[place] for place in order), agent):
        send(store, [span])
    assert (store.state(tracing.run_id).status, waiting(store)) == ("failed", [])


def test_one_that_another_process_called_waits_even_if_it_comes_with_a_turn(sqlite_store):
    turn, agent, root = (tracing := called_from_outside()).spans
    send(sqlite_store, [turn, root])
    send(sqlite_store, [agent])
    assert (sqlite_store.state(tracing.run_id).status, waiting(sqlite_store)) == ("completed", [])


def test_an_erasure_takes_it_and_a_resend_does_not_bring_it_back(store):
    turn, _, root = (tracing := called_from_outside()).spans
    send(store, [turn, root])
    send(store.acting_as("acme", "collector"), [root])
    store.erase(tracing.run_id, reason="asked")
    assert send(store, [root]).rejected_spans == 1
    assert sql(store, "SELECT tenant FROM waiting_roots") == [("acme",)]


def test_newer_roots_delete_those_of_more_than_a_day_ago(store):
    old, young, new = (in_a_request() for _ in range(3))
    for tracing, hours in ((young, 23), (old, 25), (new, 0)):
        send(store, tracing.spans[-1:])
        aged = "UPDATE waiting_roots SET arrived_at = arrived_at - :age WHERE trace_id = :id"
        sql(store, aged, age=hours * clock.HOUR, id=tracing.run_id)
    assert waiting(store) == sorted([young.run_id, new.run_id])


def test_an_import_uses_a_waiting_root_and_leaves_none(sqlite_store, tmp_path):
    tracing, other = in_a_request(RuntimeError("no reply")), in_a_request()
    send(sqlite_store, tracing.spans[-1:])
    imported(sqlite_store, saved(tmp_path, as_export(tracing.spans[:-1] + other.spans[-1:])))
    assert (sqlite_store.state(tracing.run_id).status, waiting(sqlite_store)) == ("failed", [])


def test_a_request_takes_the_same_few_statements_however_many_roots_it_has(store):
    def statements_for(spans):
        sent.clear()
        send(store, spans)
        return [statement.split()[0] for statement in sent if "waiting_roots" in statement]

    sent = []
    event.listen(store.database.engine, "before_cursor_execute", lambda *about: sent.append(about[2]))
    traces = [in_a_request().spans for _ in range(130)]
    assert statements_for([spans[-1] for spans in traces[:120]]) == ["INSERT", "DELETE"]
    assert statements_for([span for spans in traces[120:] for span in spans[:-1]]) == ["SELECT"]
    assert statements_for([spans[-1] for spans in traces[120:]]) == ["SELECT"]
    assert len(waiting(store)) == 120
