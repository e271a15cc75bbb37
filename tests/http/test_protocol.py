"""What clients put on the wire, which the server's parser must take or refuse."""

import http.client
import socket
from urllib.parse import urlsplit

import orjson
import pytest

from firstcause.api.http.protocol import MOST_HEADER_BYTES
from tests.support.story import run_started, said

JAVAS_OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n"


@pytest.fixture
def wire(service):
    with socket.create_connection(("127.0.0.1", urlsplit(service.url).port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
@pytest.mark.parametrize("piece", [1, 50, 10**6])
def test_a_request_that_offers_http_2_keeps_its_body_and_its_connection(service, wire, chunked, piece):
    for seq, event in enumerate([run_started(), said("hello")], 1):
        request = append(service.token(), event, JAVAS_OFFER, chunked)
        for start in range(0, len(request), piece):
            wire.sendall(request[start : start + piece])
        status, body = reply(wire)
        assert (status, [each["seq"] for each in orjson.loads(body)]) == (200, [seq])


def test_an_offer_behind_a_request_that_is_not_yet_answered_is_declined_too(service, wire):
    token = service.token()
    last = append(token, said("last"), b"Connection: close\r\n")
    wire.sendall(append(token, run_started()) + append(token, said("first"), JAVAS_OFFER) + last)
    assert wire.makefile("rb").read().count(b"HTTP/1.1 200") == 3
    assert [each.data["content"] for each in service.local.events(type="message.added")] == ["first", "last"]


def test_stray_bytes_after_a_request_do_not_make_its_stored_append_seem_refused(service, wire):
    wire.sendall(append(service.token(), run_started()) + b"\0")
    assert reply(wire)[0] == 200 and wire.recv(1) == b""


def test_a_field_after_a_chunked_body_is_no_header(service, wire):
    request = append(service.token(), run_started(), chunked=True)
    wire.sendall(request.removesuffix(b"\r\n") + b"Content-Encoding: gzip\r\n\r\n")
    assert reply(wire)[0] == 200


def test_a_stream_for_a_client_of_http_1_0_has_no_chunks(service, wire):
    wire.sendall(b"GET /v1/tail HTTP/1.0\r\nAuthorization: Bearer %s\r\n\r\n" % service.token().encode())
    with wire.makefile("rb") as lines:
        assert b"chunked" not in b"".join(iter(lines.readline, b"\r\n"))
        assert lines.readline() == b": open\n"


def test_a_whole_reply_for_a_client_of_http_1_0_keeps_its_length(wire):
    wire.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
    head, _, body = wire.makefile("rb").read().partition(b"\r\n\r\n")
    assert orjson.loads(body) and b"content-length: %d\r\n" % len(body) in head


@pytest.mark.parametrize(
    "opening",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nCookie: ",
        b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 1000 + b"c: ",
    ],
    ids=["path", "value", "count"],
)
def test_headers_that_never_end_are_refused(wire, opening):
    wire.sendall(opening.ljust(MOST_HEADER_BYTES + 1, b"a"))
    assert reply(wire) == (400, b"A request's headers may hold at most 65,536 bytes.")


def test_the_limit_on_headers_is_for_each_request_and_spares_its_body(service, wire):
    token, cookie = service.token(), b"Cookie: %s\r\n" % (b"a" * (MOST_HEADER_BYTES - 1000))
    for event in (run_started(), said("a" * 10 * MOST_HEADER_BYTES), said("b")):
        wire.sendall(append(token, event, cookie))
        assert reply(wire)[0] == 200


@pytest.mark.parametrize("sent", [b"hello\r\n\r\n", b"CONNECT here:1 HTTP/1.1\r\nHost: here\r\n\r\n"])
def test_what_is_no_request_for_this_server_is_refused(wire, sent):
    wire.sendall(sent)
    assert reply(wire) == (400, b"The request is not valid HTTP.")
