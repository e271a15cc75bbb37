"""Through a server, a run of any size is stored whole or not at all."""

import gzip
import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest

import firstcause
from firstcause import Unavailable
from firstcause.api.http import requests
from firstcause.api.http.routes import imports, proof
from firstcause.api.importers.files import Broken, import_files
from firstcause.api.remote import connection
from firstcause.projections.proof import seals
from tests.faults.load import wait_for
from tests.support.proxy import losing_replies
from tests.support.service import Service, http_client, serving
from tests.support.story import answered, called, failed, refusal, run_started, said, started, succeeded

PATH = "/v1/runs/run/import"
LIMIT = 2**16


@pytest.fixture(autouse=True)
def small_batches_and_short_pauses(monkeypatch):
    monkeypatch.setattr(imports, "_BATCH", 7)
    monkeypatch.setattr(requests, "MAX_BATCH", 7)
    monkeypatch.setattr(connection, "_PAUSES_S", (0.001,) * 3)


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def small(new_db):
    with Service(new_db(), max_body_bytes=LIMIT) as service:
        yield service


def long_run(steps=40):
    """Several times what one request to `small` may hold."""
    events = [run_started(mode="observed", labels={"order": 7})]
    for step in range(steps):
        call = f"c{step}"
        outcome = succeeded(call) if step % 5 else failed(call)
        events += [said(f"{step} " * 2000), called("lookup", call), started(call), outcome]
    return [{**each, "id": f"e{number}"} for number, each in enumerate([*events, answered()])]


def as_lines(events):
    return "".join(json.dumps(each) + "\n" for each in events).encode()


def content(events):
    """Without the operation ids, which differ from run to run."""
    return [(each.type, each.step, each.tool_call_id, {**each.data, "operation_id": None}) for each in events]


def test_it_is_stored_as_a_local_import_stores_it_even_if_the_reply_is_lost(small):
    events, losses = long_run(), iter([True, False, True, False])
    with (
        losing_replies(small.url, lambda _: next(losses)) as url,
        firstcause.open(url, token=small.token("writer")) as store,
    ):
        store.observe("run", events[:20], expected_seq=0)
        stored = store.observe("run", [*events, events[3]], expected_seq=21)
    assert stored == list(small.local.events("run", exact=True))
    assert content(stored) == content(small.local.observe("local", events))
    assert small.local.verify().ok


@pytest.mark.parametrize(
    ("last", "code"),
    [
        (said("x" * LIMIT), "too_large"),
        ({**said("other"), "id": "e1"}, "id_conflict"),
        ({"type": "decision.recorded", "tool_call_id": "c1", "data": {"decision": "approve"}}, "forbidden"),
    ],
    ids=["too large", "conflict", "forbidden"],
)
def test_a_refusal_of_the_last_event_leaves_nothing(small, last, code):
    store, events = small.open("writer"), long_run()
    assert refusal(store.observe, "run", [*events, last]).code == code
    assert list(store.runs()) == []
    before = store.observe("run", events[:3])
    assert refusal(store.observe, "run", [*events, last]).code == code
    assert refusal(store.observe, "run", events, expected_seq=2).code == "seq_conflict"
    assert list(store.events("run", exact=True)) == before and store.state("run").seq == 3


def test_a_database_that_fails_midway_leaves_nothing(small, monkeypatch):
    apply = small.local.database.apply

    def fail_midway(connection, commit):
        if commit.seq > 100:
            raise Unavailable("the disk is full")
        apply(connection, commit)

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="503"):
        patch.setattr(small.local.database, "apply", fail_midway)
        small.open("writer").observe("run", long_run())
    assert list(small.local.runs()) == list(small.local.events()) == []


@pytest.mark.parametrize("path", [PATH, "/v1/restore"])
def test_a_client_that_dies_between_two_lines_leaves_nothing(tmp_path, sqlite_store, path):
    sqlite_store.observe("run", long_run(2))
    body = as_lines(long_run(2)) if path == PATH else "".join(sqlite_store.export("run")).encode()
    with Service(str(tmp_path / "served.db")) as service:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token()}\r\n"
        head += f"Expect: 100-continue\r\nContent-Length: {len(body) + 1}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", urlsplit(service.url).port)) as client:
            client.sendall(head.encode())
            assert b" 100 " in client.recv(100)
            client.sendall(body)
    with firstcause.open(service.db) as store:
        assert list(store.runs()) == []


def test_a_server_that_is_killed_in_the_transaction_leaves_nothing(tmp_path):
    db, wal = str(tmp_path / "served.db"), tmp_path / "served.db-wal"
    events = [run_started(mode="observed"), *(said(os.urandom(1000).hex()) for _ in range(20_000))]
    with (
        serving(db, tmp_path / "log") as server,
        http_client(server.url, re.search(r"fct_\w+", server.printed)[0]) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        sent = thread.submit(client.post, PATH, content=as_lines(events))
        wait_for(lambda: sent.done() or wal.stat().st_size > 2**21)
        server.kill()
        assert isinstance(sent.exception(), httpx.TransportError)
    with firstcause.open(db) as store:
        assert list(store.runs()) == list(store.events()) == []


def test_a_bad_line_is_named_and_blank_ones_are_passed_over(small):
    client, good = small.http("writer"), as_lines(long_run(2))
    for bad in (b"{", b'{"type": "nonsense"}', b"[]"):
        reply = client.post(PATH, content=good + b"\n" + bad)
        assert reply.status_code == 422 and reply.json()["detail"].startswith("line 12 ")
    assert client.post(PATH, content=b"\n").json() == list(small.local.runs()) == []
    zipped = {"Content-Encoding": "gzip"}
    assert client.post(PATH, content=gzip.compress(b"\n" * 2 * LIMIT), headers=zipped).status_code == 413
    spaced = b"\xef\xbb\xbf" + good.replace(b"\n", b"\r\n\r\n")
    assert len(client.post(PATH, content=gzip.compress(spaced), headers=zipped).json()) == 11


def test_a_trace_in_a_file_is_stored_whole_or_not_at_all(small, tmp_path):
    def imported(last_result):
        spans = [
            {
                "traceId": "ab" * 16,
                "spanId": f"{number:016x}",
                "startTimeUnixNano": 10**18 + 2000 * number,
                "endTimeUnixNano": 10**18 + 2000 * number + 1000,
                "attributes": [
                    {"key": "gen_ai.operation.name", "value": {"stringValue": "execute_tool"}},
                    {"key": "gen_ai.tool.name", "value": {"stringValue": "lookup"}},
                    {"key": "gen_ai.tool.call.result", "value": {"stringValue": result}},
                ],
            }
            for number, result in enumerate([*["x" * 4000] * 40, last_result], 1)
        ]
        path = tmp_path / "trace.json"
        path.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
        [result] = import_files(small.open("writer"), [path])
        return result

    assert isinstance(imported("x" * LIMIT), Broken) and list(small.local.runs()) == []
    assert imported("found").calls == 41


def test_a_restore_has_no_limit_on_a_runs_size(small, sqlite_store, monkeypatch):
    monkeypatch.setattr(proof, "MAX_PROOF_BYTES", LIMIT)
    stored, store = sqlite_store.observe("run", long_run()), small.open()
    lines = list(sqlite_store.export("run"))
    assert refusal(store.restore, lines[:-2]).code == "invalid_event" and list(store.runs()) == []
    assert store.restore(lines).added == len(stored)


def test_a_seal_may_be_larger_than_other_bodies(tmp_path, monkeypatch):
    monkeypatch.setattr(seals, "LISTED_RUNS", 0)
    with Service(str(tmp_path / "served.db"), max_body_bytes=1000) as service:
        service.local.append("run", run_started())
        store = service.open("auditor")
        assert store.verify(store.seal()).ok
        assert refusal(service.open("writer").verify, store.seal()).code == "too_large"
