import itertools
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import firstcause
from firstcause import Unavailable
from firstcause.api.remote import clients, connection
from firstcause.recorder.store import Claim, LeaseTerms
from tests.support.proxy import answering, losing_replies
from tests.support.story import (
    answered,
    called,
    failed,
    refusal,
    requested,
    run_started,
    said,
    started,
    succeeded,
)

TOKEN = "fct_" + "5a" * 24


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "_PAUSES_S", (0.001,) * 3)


@pytest.fixture
def lossy(service):
    """A client that gets the reply to every second request."""
    turns = itertools.cycle([True, False])
    with (
        losing_replies(service.url, lambda _: next(turns)) as url,
        firstcause.open(url, token=service.token()) as store,
    ):
        yield store


def test_a_whole_run_is_stored_once_though_every_first_reply_is_lost(lossy, service):
    assert lossy.begin("run", [run_started(), said()], LeaseTerms(worker="one")).epoch == 1
    lossy.append("run", requested(), expected_seq=2, epoch=1)
    lossy.append("run", called("wire"), epoch=1)
    lossy.release("run", 1)
    assert refusal(lossy.claim, "run", Claim()).code == "decision_required"
    lossy.decide("run", "c1", "approve")
    assert lossy.claim("run", Claim(worker="two", message="go on")).epoch == 2
    assert lossy.append("run", started(), epoch=2)[0].data["attempt"] == 1
    assert lossy.heartbeat("run", 2).epoch == 2
    assert [each.seq for each in lossy.append("run", failed(), epoch=2)] == [10, 11]
    lossy.receipt("run", "c1", "applied")
    lossy.append("run", [requested(), answered()], epoch=2)
    lossy.cancel("run")
    assert [each.type for each in service.local.events("run")] == [
        *("run.started", "message.added", "model.requested", "model.responded", "resume.refused"),
        *("decision.recorded", "message.added", "run.resumed", "tool.started", "tool.failed"),
        *("error.classified", "receipt.checked", "model.requested", "model.responded", "run.cancelled"),
    ]


def test_without_an_epoch_a_lost_reply_never_grants_a_write_twice(lossy, service):
    lossy.append("run", [run_started(), said(), called("refund")])
    assert refusal(lossy.append, "run", started()).code == "outcome_unknown"
    assert len(list(service.local.events("run", type="tool.started"))) == 1
    lossy.append("run", succeeded())
    assert lossy.call("run", "c1").settled == "succeeded"


def test_when_no_reply_ever_comes_the_store_is_unavailable_and_nothing_is_doubled(service):
    with (
        losing_replies(service.url, lambda _: True) as url,
        firstcause.open(url, token=service.token()) as store,
        pytest.raises(Unavailable),
    ):
        store.append("run", [run_started(), said()])
    assert service.local.state("run").seq == 2


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((503, {}, b""), "503"),
        ((502, {}, b"<html>"), "502"),
        ((404, {}, b"<html>"), "404"),
        ((200, {}, b"<html>"), "not JSON"),
        (None, "disconnected"),
    ],
)
def test_what_is_no_answer_of_the_store_is_unavailable_and_never_shows_the_token(reply, reason):
    with answering(lambda _: reply) as url, firstcause.open(url, token=TOKEN) as store:
        with pytest.raises(Unavailable, match=reason) as caught:
            store.state("run")
        shown = [*traceback.format_exception(caught.value), repr(vars(store)), repr(vars(store.server))]
    assert TOKEN not in "".join(shown)


def test_a_redirect_is_not_followed():
    seen = []
    with (
        answering(seen.append) as elsewhere,
        answering(lambda _: (307, {"Location": elsewhere}, b"")) as url,
        firstcause.open(url, token=TOKEN) as store,
        pytest.raises(Unavailable, match="redirects"),
    ):
        store.append("run", run_started())
    assert seen == []


def test_the_token_may_come_from_the_environment_as_a_file_would_give_it(service, monkeypatch):
    assert refusal(firstcause.open, service.url).code == "unauthorized"
    monkeypatch.setenv("FIRSTCAUSE_TOKEN", f" {service.token()}\r\n")
    with firstcause.open(service.url + "/") as store:
        assert list(store.runs()) == []
    assert "closed" in refusal(store.state, "run").detail


def test_a_secret_in_the_wrong_place_is_refused_and_not_repeated(service):
    address = service.url.removeprefix("http://")
    for url in (f"http://me:hunter2@{address}", f"{service.url}?token=hunter2", "http://127.0.0.1:hunter2"):
        assert "hunter2" not in refusal(firstcause.open, url, token=TOKEN).detail
    assert "hunter2" not in refusal(firstcause.open, service.url, token="hunter2\nX-Role: admin").detail
    store = service.open()
    assert refusal(store.state, TOKEN).detail == "there is no run [redacted]"
    assert TOKEN not in refusal(store.server.post, "/v1/runs/a/events", {"events": [{"type": TOKEN}]}).detail


def test_a_forked_child_has_connections_of_its_own():
    ports = []

    def respond(request):
        request.protocol_version, request.close_connection = "HTTP/1.1", False
        ports.append(request.client_address[1])
        return 200, {}, b"{}"

    with answering(respond) as url, firstcause.open(url, token=TOKEN) as store:
        store.release("run", 1)
        if (child := os.fork()) == 0:
            try:
                store.release("run", 1)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        store.release("run", 1)
    assert ports[0] == ports[2] != ports[1]


def test_after_a_burst_one_connection_is_used_and_the_others_are_closed_in_time(monkeypatch):
    handlers, together = [], threading.Barrier(4, timeout=60)

    def respond(request):
        request.protocol_version, request.close_connection = "HTTP/1.1", False
        handlers.append((threading.current_thread(), request.headers["Cookie"]))
        if len(handlers) <= 4:
            together.wait()
        return 200, {"Set-Cookie": "node=7; Path=/"}, b"{}"

    with answering(respond) as url, firstcause.open(url, token=TOKEN) as store:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(store.release, "abcd", [1] * 4))
        for _ in range(3):
            store.release("run", 1)
        burst = {thread for thread, _ in handlers[:4]}
        ((reused, cookie),) = set(handlers[4:])
        assert len(burst) == 4 and reused in burst and cookie == "node=7"
        monkeypatch.setattr(clients, "_IDLE_S", 0)
        store.release("run", 1)
        for thread in burst:  # each ends with its connection
            thread.join(60)
            assert not thread.is_alive()


def test_causes_across_runs_are_the_same_as_the_local_ones(service):
    store = service.open()
    for run in "abc":
        store.append(run, [run_started(agent="shop"), said(), called("lookup"), started(), failed("denied")])
    (group,) = store.first_causes(agent="shop")
    assert [group] == service.local.first_causes() and group.runs == 3
    page = store.cause_runs(group.fingerprint, limit=2)
    assert page.model_dump() == service.local.cause_runs(group.fingerprint, limit=2).model_dump()
    assert len(store.cause_runs(group.fingerprint, after=page.next).items) == 1
    assert store.causes("a") == service.local.causes("a")
    assert sum(bucket.with_first_cause for bucket in store.cause_chart(buckets=4)) == 3


def test_the_server_classifies_as_the_library_does(service):
    reply = service.http("writer").post(
        "/v1/classify", json={"error": {"http_status": 504}, "effect": "write"}
    )
    assert reply.json() == firstcause.classify({"http_status": 504}, "write").model_dump(mode="json")
