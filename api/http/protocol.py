"""uvicorn's protocol for httptools, which is the fast one, with its gaps closed."""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MOST_HEADER_BYTES = 2**16


class Protocol(HttpToolsProtocol):
    """Limits a request's headers, and declines an offer of HTTP/2 without losing the request's body.

    Java's client makes that offer by default.
    """

    _unfinished_bytes = 0
    """Received since the parser last finished a request's headers, or passed on a piece of a body."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unfinished_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            if self.cycle and not (self.cycle.more_body or self.cycle.response_complete):
                self.shutdown()  # a refusal would pass for the answer to the whole request before it
            else:
                self.send_400_response("The request is not valid HTTP.")
        else:
            if self._unfinished_bytes > MOST_HEADER_BYTES:
                self.send_400_response(f"A request's headers may hold at most {MOST_HEADER_BYTES:,} bytes.")

    def _parse(self, data: bytes) -> bytes:
        """The parser stops at an offer. Then this returns the request without it, and all that follows."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            method, version = self.parser.get_method(), self.parser.get_http_version()
            if method == b"CONNECT":  # an offer in itself
                raise httptools.HttpParserError from None
            self.parser = httptools.HttpRequestParser(self)
            lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            return b"\r\n".join([*lines, b"", data[offer.args[0] :]])
        return b""

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self.headers = []  # or the fields that follow a chunked body would join the request's headers
        if self.scope["http_version"] == "1.0":
            _reply_without_chunks(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


def _reply_without_chunks(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has none. The end of the connection ends a stream."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_as_it_is  # type: ignore[method-assign]
