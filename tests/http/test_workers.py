"""`firstcause serve --workers N`: what works in one process works across several."""

import os
import re
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import firstcause
from firstcause.api.access.tokens import Tokens
from tests.support.cli import run
from tests.support.console import Person, waiting
from tests.support.service import COMMAND, http_client, serving
from tests.support.story import run_started, said
from tests.support.traces import as_export, lookups

pytestmark = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds processes in /proc")


def workers_of(server):
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"spawn_main" in read(f"/proc/{pid}/cmdline")]


def read(path):
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def is_running(pid):
    return bool(read(f"/proc/{pid}/cmdline"))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def two_workers(db, folder, *options):
    (folder / "tmp").mkdir()
    how = {"env": {**os.environ, "TMPDIR": str(folder / "tmp")}, "start_new_session": True}
    with serving(db, folder / "log", "--workers", "2", *options, **how) as server:
        (server.token,) = re.findall(r"fct_\w+", server.printed)
        yield server


def connect_to(server, worker, client):
    """The client keeps its connection, which only this worker was awake to accept."""
    (other,) = set(workers_of(server)) - {worker}
    os.kill(other, signal.SIGSTOP)
    try:
        until(lambda: read(f"/proc/{other}/stat").rpartition(b") ")[2].startswith(b"T"))
        assert client.get("/healthz").status_code == 200
    finally:
        os.kill(other, signal.SIGCONT)
    return client


@contextmanager
def client_of_each(server, token):
    with ExitStack() as stack:
        clients = [stack.enter_context(lasting_client(server.url, token)) for _ in range(2)]
        yield [connect_to(server, *pair) for pair in zip(workers_of(server), clients, strict=True)]


def lasting_client(url, token):
    return http_client(url, token, limits=httpx.Limits(keepalive_expiry=70))


def append(client, run_id, *events):
    return client.post(f"/v1/runs/{run_id}/events", json={"events": events})


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name.removeprefix("firstcause_"), *each.labels.values()): each.value for each in samples}


def test_whichever_process_answers_the_store_is_the_same(db, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("max_attempts = 7")
    with (
        two_workers(db, tmp_path, "--policy", policy) as server,
        client_of_each(server, server.token) as clients,
        firstcause.open(db) as store,
    ):
        append(clients[0], "run", run_started())
        seqs = [append(client, "run", said()).json()[0]["seq"] for client in clients * 3]
        assert seqs == list(range(2, 8))
        failure = {"error": {"http_status": 503}}
        assert [each.post("/v1/classify", json=failure).json()["max_attempts"] for each in clients] == [7, 7]
        check_the_metrics_add_up(server, clients, Tokens(store.database))
        check_a_trace_in_pieces(clients, store)
        check_the_console(server, store)
        check_the_feed_and_a_revocation(server, clients, Tokens(store.database))
        assert store.verify().problems == []
    assert (tmp_path / "log").read_text() == ""


def check_the_metrics_add_up(server, clients, tokens):
    for counted in map(metrics, clients):
        assert counted["requests_total", "append", "200"] == counted["request_seconds_count", "append"] == 7
    with http_client(server.url, tokens.create("auditor", "other")[0]) as stranger:
        assert {key[0] for key in metrics(stranger)} == {
            *("open_tails", "ready_runs", "oldest_ready_seconds", "waiting_decisions")
        }


def check_a_trace_in_pieces(clients, store):
    whole, split = lookups(then=TimeoutError("slow")), lookups(then=TimeoutError("slow"))
    clients[0].post("/v1/traces", json=as_export(whole.spans))

    def export(client, spans):
        return [client.post("/v1/traces", json=as_export([span])).json() for span in spans]

    # Each span goes to both at once, as when an exporter gives up on a slow reply and sends again.
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(export, clients, [split.spans] * 2)) == [[{}] * len(split.spans)] * 2
    told = [[e.type for e in store.events(each.run_id) if e.type[:2] != "x."] for each in (whole, split)]
    assert told[0] == told[1] and "tool.failed" in told[0]


def check_the_console(server, store):
    store.append("waits", waiting())
    person = Person(server.url)
    with client_of_each(server, None) as (one, other):
        person.http.close()
        one.cookies = other.cookies.jar

        def at(client):
            person.http = client
            return person

        form = at(one).get("/ui/signin").form("signin")
        at(other).send(form, token=server.token)
        form = at(one).get("/ui/inbox").form("call")
        assert at(other).send(form, answer="approve", csrf="0" * 64).status == 403
        assert at(other).send(form, answer="approve").status == 200
        assert [each.actor for each in store.events("waits", type="decision.recorded")] == ["admin"]
        cookies = dict(one.cookies)
        at(one).send(at(one).get("/ui/").form("signout"))
        other.cookies = cookies
        assert at(other).get("/ui/inbox").url.path == "/ui/signin"


def check_the_feed_and_a_revocation(server, clients, tokens):
    secret = tokens.create("writer", "default")[0]
    with client_of_each(server, secret) as writers, writers[0].stream("GET", "/v1/tail?after=now") as tail:
        lines = tail.iter_lines()
        next(lines)
        assert metrics(clients[1])["open_tails",] == 1
        assert append(writers[1], "run", said(id="elsewhere")).status_code == 200
        assert any('"id":"elsewhere"' in line for line in lines)
        tokens.revoke(secret)
        assert append(writers[1], "run", said()).json()["detail"] == "the token is revoked"
        assert ": unauthorized" in list(lines)


def test_a_process_that_dies_is_replaced_and_a_killed_parent_leaves_nothing(tmp_path):
    with two_workers(str(tmp_path / "store.db"), tmp_path) as server:
        doomed, spared = workers_of(server)
        with client_of_each(server, server.token) as (first, second):
            append(first, "run", run_started())
            with first.stream("GET", "/v1/tail") as tail:
                next(lines := tail.iter_lines())
                assert metrics(second)["open_tails",] == 1
                os.kill(doomed, signal.SIGKILL)
                until(lambda: set(workers_of(server)) - {doomed, spared})
                lines.close()
            (new,) = set(workers_of(server)) - {spared}
            assert append(connect_to(server, new, first), "run", said()).json()[0]["seq"] == 2
            counted = metrics(second)
            assert (counted["requests_total", "append", "200"], counted["open_tails",]) == (2, 0)
        server.kill()
        until(lambda: not (is_running(new) or is_running(spared)))
    assert f"process {doomed} ended, and is replaced: killed by signal 9" in (tmp_path / "log").read_text()
    assert list((tmp_path / "tmp").iterdir()) == []


BODY = b'{"events": [{"type": "run.started"}]}'


def address_of(server):
    return "127.0.0.1", httpx.URL(server.url).port


@contextmanager
def unfinished_append(server):
    """A connection on which the server waits for `BODY`."""
    with socket.create_connection(address_of(server), 60) as slow:
        slow.sendall(
            f"POST /v1/runs/run/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.token}\r\n"
            f"Expect: 100-continue\r\nContent-Length: {len(BODY)}\r\n\r\n".encode()
        )
        assert slow.recv(100).startswith(b"HTTP/1.1 100")
        yield slow


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_lets_requests_finish_and_a_second_does_not(tmp_path, send, number):
    with (
        two_workers(str(tmp_path / "store.db"), tmp_path) as server,
        http_client(server.url, server.token) as client,
        client.stream("GET", "/v1/tail") as tail,
        unfinished_append(server) as slow,
        unfinished_append(server) as stuck,
    ):
        workers = workers_of(server)
        send(server.pid, number)
        assert tail.read() == b": open\n\n"
        until(lambda: not is_listening(address_of(server)))
        slow.sendall(BODY)
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
        if number == signal.SIGINT:
            send(server.pid, number)
            assert stuck.recv(100) == b""
        stuck.close()
        assert server.wait(60) == 0 and not any(map(is_running, workers))
    assert (tmp_path / "log").read_text() == "" and list((tmp_path / "tmp").iterdir()) == []


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def test_a_replacement_that_cannot_start_is_tried_again_while_the_other_serves(tmp_path):
    db = tmp_path / "store.db"
    with two_workers(str(db), tmp_path) as server, lasting_client(server.url, server.token) as client:
        doomed, spared = workers_of(server)
        connect_to(server, spared, client)
        db.rename(tmp_path / "away")
        os.kill(doomed, signal.SIGKILL)
        until(lambda: "there is no store" in (tmp_path / "log").read_text())
        assert client.get("/v1/token").status_code == 200
        (tmp_path / "away").rename(db)
        until(lambda: len(workers_of(server)) == 2)
        (new,) = set(workers_of(server)) - {spared}
        with lasting_client(server.url, server.token) as other:
            assert connect_to(server, new, other).get("/v1/token").status_code == 200


def test_a_burst_of_connections_is_spread_over_the_processes(tmp_path):
    def sockets_of(worker):
        return sum(os.path.realpath(each).count("socket:") for each in Path(f"/proc/{worker}/fd").iterdir())

    with (
        two_workers(str(tmp_path / "store.db"), tmp_path) as server,
        client_of_each(server, server.token),
        ExitStack() as stack,
    ):
        before = {worker: sockets_of(worker) for worker in workers_of(server)}
        for _ in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)))
        until(lambda: sum(map(sockets_of, before)) >= sum(before.values()) + 200)
        assert min(sockets_of(worker) - count for worker, count in before.items()) >= 40


def test_every_process_serves_tls(tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=here -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    trusted = ssl.create_default_context(cafile=certificate)
    options = ("--tls-cert", certificate, "--tls-key", key)
    with two_workers(str(tmp_path / "store.db"), tmp_path, *options) as server:
        assert server.url.startswith("https://")
        for worker in workers_of(server):
            with httpx.Client(base_url=server.url, verify=trusted, trust_env=False, timeout=60) as client:
                assert connect_to(server, worker, client).get("/v1/token").status_code == 401


def test_what_keeps_it_from_starting_is_one_line_and_spends_no_token(service, tmp_path):
    db = tmp_path / "other.db"
    for count in (0, -1, 65, "two"):
        wrong = run("serve", "--db", db, "--workers", count)
        assert wrong.status == 2 and "--workers" in wrong.err
    in_memory = run("serve", "--db", ":memory:", "--workers", 2)
    assert in_memory.status == 1 and "a file's path" in in_memory.err
    taken = run("serve", "--db", db, "--workers", 2, "--port", service.url.rpartition(":")[2])
    assert taken.status == 1 and "already in use" in taken.err
    arguments = ["serve", "--db", db, "--workers", "2", "--port", "0", "--tls-cert", tmp_path / "none.pem"]
    missing = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=60)
    (line,) = missing.stderr.splitlines()
    assert missing.returncode == 1 and "certificate" in line
    assert run("token", "list", "--json", "--db", db).values == []
