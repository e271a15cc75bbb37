import itertools
import json
import socket
from urllib.parse import urlsplit

from firstcause.api.pages import PAGE
from tests.support.service import http_client
from tests.support.story import event, run_started, said


def messages(reply):
    """Server-sent events as (id, event), the way a browser parses them."""
    last_id = None
    for line in reply.iter_lines():
        field, _, value = line.partition(": ")
        if field == "id":
            last_id = value
        elif field == "data":
            yield last_id, json.loads(value)


def test_the_stream_gives_the_history_and_then_what_commits(service_on_each):
    service = service_on_each
    service.local.append("run", run_started())
    with service.http("auditor").stream("GET", "/v1/tail") as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        stream = messages(reply)
        assert next(stream)[1]["type"] == "run.started"
        text = "one\ntwo\u2028three\x85\r\n\ndata: {}"
        service.local.append("run", said(text))
        cursor, received = next(stream)
    assert (received["data"]["content"], received["cursor"]) == (text, cursor)


def test_a_client_that_reconnects_gets_each_event_once(service):
    service.local.append("run", [run_started(), *(said(str(n)) for n in range(6))])
    client, received, headers = service.http("auditor"), [], {}
    for _ in range(3):
        with client.stream("GET", "/v1/tail?type=message.added&after=0", headers=headers) as reply:
            for cursor, each in itertools.islice(messages(reply), 2):
                headers["Last-Event-ID"] = cursor
                received.append(each["data"]["content"])
    assert received == list("012345")


def test_a_stream_from_now_names_its_place_before_its_first_event(service):
    service.local.append("run", [run_started(), said()])
    with service.http().stream("GET", "/v1/tail?after=now") as reply:
        assert next(reply.iter_lines()) == "id: 2"


def test_a_stream_that_is_to_catch_up_does_so_during_a_shutdown(service):
    service.local.append("run", [run_started(), *(event("x.note") for _ in range(PAGE))])
    service.app.state.stopping.set()
    with service.http().stream("GET", "/v1/tail?follow=false") as reply:
        assert len(list(messages(reply))) == PAGE + 1


def test_a_wrong_last_event_id_is_refused_before_the_stream_begins(service):
    assert service.http().get("/v1/tail", headers={"Last-Event-ID": "17"}).status_code == 422


def test_revoking_a_token_ends_its_open_stream(service):
    service.local.append("run", run_started())
    secret = service.token("auditor")
    with http_client(service.url, secret) as client, client.stream("GET", "/v1/tail") as reply:
        stream = messages(reply)
        next(stream)
        service.tokens.revoke(secret)
        service.local.append("run", said())
        assert list(stream) == []


def test_a_reader_that_stalls_holds_up_nobody_and_is_not_read_ahead_for(service, monkeypatch):
    pages, feed_page = [], type(service.local).feed_page

    def counted(store, query, *arguments):
        page = feed_page(store, query, *arguments)
        pages.extend([page.next] if query.run_id else [])
        return page

    monkeypatch.setattr(type(service.local), "feed_page", counted)
    writer = service.open("writer")
    writer.append("run", run_started())
    with socket.create_connection(("127.0.0.1", urlsplit(service.url).port)) as stalled:
        headers = f"Host: test\r\nAuthorization: Bearer {service.token()}\r\n"
        stalled.sendall(f"GET /v1/tail?run_id=run HTTP/1.1\r\n{headers}\r\n".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        for _ in range(40):
            writer.append("run", event("x.note", text="." * 2**20))
        assert len(list(writer.tail(follow=False))) == 41
        assert int(pages[-1]) < 30
