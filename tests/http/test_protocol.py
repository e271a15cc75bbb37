"""What clients put on the wire. uvicorn would choose httptools, which is installed here and fails these."""

import http.client
import socket
from urllib.parse import urlsplit

import orjson
import pytest

from tests.support.story import run_started, said

JAVAS_OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n"


@pytest.fixture
def wire(service):
    with socket.create_connection(("127.0.0.1", urlsplit(service.url).port), 60) as connection:
        yield connection


def append(token, event, headers=b"", chunked=False):
    body = orjson.dumps({"events": [event]})
    head = b"POST /v1/runs/run/events HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer %s\r\n" % token.encode()
    if chunked:
        return head + headers + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    return head + headers + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def reply(wire):
    with http.client.HTTPResponse(wire) as response:
        response.begin()
        return response.status, response.read()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_that_offers_http_2_keeps_its_body_and_its_connection(service, wire, chunked):
    for seq, event in enumerate([run_started(), said("hello")], 1):
        wire.sendall(append(service.token(), event, JAVAS_OFFER, chunked))
        status, body = reply(wire)
        assert (status, [each["seq"] for each in orjson.loads(body)]) == (200, [seq])


def test_stray_bytes_after_a_request_do_not_make_its_stored_append_seem_refused(service, wire):
    wire.sendall(append(service.token(), run_started()) + b"\0")
    assert reply(wire)[0] == 200


def test_headers_that_never_end_are_refused(wire):
    wire.sendall(b"GET / HTTP/1.1\r\nCookie: ".ljust(2**14 + 1, b"a"))
    assert reply(wire)[0] == 400
