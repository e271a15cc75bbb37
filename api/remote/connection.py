"""Requests to one server: the token, resending, and its answers as values or errors."""

import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import httpx
import tenacity

from firstcause.api.operations import TIMEOUT_S
from firstcause.api.remote.clients import Clients
from firstcause.api.scratch import scratch_file
from firstcause.eventstore import codec
from firstcause.eventstore.confinement import check_reachable
from firstcause.eventstore.errors import Refused, Unavailable

_CONNECT_TIMEOUT_S = 5.0
# About three seconds in all, which a server's restart fits into.
_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_NEVER_LEFT = (httpx.ConnectError, httpx.ConnectTimeout)
_TRY_AGAIN = (408, 429, 502, 503, 504)
_CHUNK_BYTES = 2**18


class _Upload:
    """A file's bytes, from the start each time that the request is sent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.headers = {"Content-Type": "application/jsonl", "Content-Length": str(file.tell())}

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_CHUNK_BYTES), b"")


class _NoAnswer(Exception):
    """One sending failed in a way that the next may not. Its cause, if it has one, is httpx's error."""


def _resending(is_safe: bool) -> tenacity.Retrying:
    """For one request. One that may do harm twice is sent again only if it never left."""
    timeouts = 0

    def is_worth_another_try(error: BaseException) -> bool:
        nonlocal timeouts
        timeouts += isinstance(error.__cause__, httpx.TimeoutException)
        may_resend = is_safe or isinstance(error.__cause__, _NEVER_LEFT)
        return isinstance(error, _NoAnswer) and may_resend and timeouts < 2

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_worth_another_try),
        wait=_pause_s,
        stop=tenacity.stop_after_attempt(len(_PAUSES_S) + 1),
        reraise=True,
    )


def _pause_s(tries: tenacity.RetryCallState) -> float:
    return _PAUSES_S[min(tries.attempt_number, len(_PAUSES_S)) - 1] * random.uniform(0.75, 1.25)


class Connection:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = _checked_url(url)
        token = (token or "").strip()
        if not token:
            raise Refused("unauthorized", "a server needs a token: give token= or set FIRSTCAUSE_TOKEN")
        if not re.fullmatch(r"[!-~]+", token):
            raise Refused("unauthorized", "the token holds a space or a character that no token has")
        self._headers = httpx.Headers(
            {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        )
        self._closed = False
        self._connect()

    def _connect(self) -> None:
        self._process = os.getpid()
        self._clients = Clients(self.url, self._headers)

    def close(self) -> None:
        self._closed = True
        self._clients.close()

    def get(self, path: str, params: Mapping[str, Any], *, timeout_s: float | None = TIMEOUT_S) -> Any:
        return self._json(self._send("GET", path, params, None, timeout_s=timeout_s))

    def post(self, path: str, body: Any, *, timeout_s: float | None = TIMEOUT_S, resend: bool = False) -> Any:
        """`body` is JSON-safe. With `resend`, it must do no harm if it arrives twice."""
        return self._json(
            self._send("POST", path, None, codec.dumps(body), timeout_s=timeout_s, resend=resend)
        )

    def post_lines(self, path: str, lines: Iterable[bytes], params: Mapping[str, Any] | None = None) -> Any:
        """`post` for JSON Lines of any size. They are set aside first, so that they can be sent again."""
        with scratch_file() as spool:
            for line in lines:
                spool.write(line.rstrip() + b"\n")
            return self._json(self._send("POST", path, params, _Upload(spool), timeout_s=None))

    @contextmanager
    def stream(self, path: str, body: Any) -> Iterator[httpx.Response]:
        """The reply to a POST that changes nothing, with its body not yet read."""
        reply = self._send("POST", path, None, codec.dumps(body), timeout_s=TIMEOUT_S, stream=True)
        try:
            yield reply
        except httpx.RequestError as error:
            raise self._unavailable(_reason(error)) from None
        finally:
            reply.close()

    def _send(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None,
        content: bytes | _Upload | None,
        *,
        timeout_s: float | None,
        stream: bool = False,
        resend: bool = True,
    ) -> httpx.Response:
        check_reachable(self)
        if self._process != os.getpid():  # a child must not read its parent's replies
            self._connect()
        timeout = httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        headers = content.headers if isinstance(content, _Upload) else None
        try:
            request = self._clients.build_request(
                method, self.url + path, params=params, content=content, headers=headers, timeout=timeout
            )
        except (httpx.InvalidURL, UnicodeError):
            raise Refused("invalid_request", "an argument is too long, or is not valid text") from None
        try:
            return self._send_once(request, stream)
        except _NoAnswer as failure:
            first = failure
        return self._resend(request, stream, first, is_safe=resend)

    def _resend(
        self, request: httpx.Request, stream: bool, first: _NoAnswer, *, is_safe: bool
    ) -> httpx.Response:
        """Takes over after the first failure, so that a request that is answered pays nothing for it."""
        try:
            for attempt in _resending(is_safe):
                with attempt:
                    if attempt.retry_state.attempt_number == 1:
                        raise first
                    reply = self._send_once(request, stream)
        except _NoAnswer as failure:
            raise self._unavailable(str(failure)) from None
        return reply

    def _send_once(self, request: httpx.Request, stream: bool) -> httpx.Response:
        if self._closed:
            raise Refused("invalid_request", "the store is closed")
        try:
            reply = self._clients.send(request, stream=stream)
            if reply.is_success:
                return reply
            reply.read()
        except httpx.RequestError as error:
            raise _NoAnswer(_reason(error)) from error
        if reply.status_code in _TRY_AGAIN:
            raise _NoAnswer(f"it answered {reply.status_code} {reply.reason_phrase}")
        raise self._error_in(reply)

    def _json(self, reply: httpx.Response) -> Any:
        try:
            return codec.loads(reply.content)
        except ValueError:
            raise self._unavailable("its answer is not JSON, so it is no firstcause server") from None

    def _error_in(self, reply: httpx.Response) -> Exception:
        status = reply.status_code
        if status < 500 and reply.headers.get("content-type") == "application/problem+json":
            problem = self._json(reply)
            if isinstance(problem, dict) and problem.keys() >= {"code", "detail"}:
                return Refused(problem["code"], problem["detail"], problem.get("data"))
        if status == 413:
            return Refused("too_large", f"a proxy before {self.url} takes no request of this size")
        if reply.is_redirect:
            return self._unavailable("it redirects, and the token is sent to no other address")
        return self._unavailable(f"it answered {status} {reply.reason_phrase}")

    def _unavailable(self, reason: str) -> Unavailable:
        return Unavailable(f"the store at {self.url} is unavailable: {reason}")


def _reason(error: httpx.RequestError) -> str:
    return str(error) or type(error).__name__


def _checked_url(url: str) -> str:
    try:
        parsed = httpx.URL(url.strip())
    except (httpx.InvalidURL, UnicodeError):
        parsed = None
    # The URL is shown in errors, so it may hold no secret.
    if parsed is None or not parsed.host or parsed.userinfo or parsed.query or parsed.fragment:
        raise Refused(
            "invalid_request", "a server's URL is http(s)://host:port, and the token is given apart from it"
        )
    return str(parsed).rstrip("/")
