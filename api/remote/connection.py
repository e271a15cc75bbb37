"""Requests to one server: the token, resending, and its answers as values or errors."""

import functools
import os
import random
import re
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from firstcause.api.scratch import scratch_file
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.projections.drafts import check_name

TIMEOUT_S = 60.0
_CONNECT_TIMEOUT_S = 5.0
# About three seconds in all, which a server's restart fits into.
_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_TRY_AGAIN = (408, 429, 502, 503, 504)
_CHUNK_BYTES = 2**18


def segment(field: str, name: str) -> str:
    """Any name as one part of a path. Dots are encoded too, or `..` would be taken as a step up."""
    check_name(field, name)
    encoded = quote(name, safe="")
    return encoded.replace(".", "%2E") if name in (".", "..") else encoded


def run_path(run_id: str, rest: str = "") -> str:
    return f"/v1/runs/{segment('run_id', run_id)}{rest}"


def params_of(query: BaseModel | None = None, **more: Any) -> dict[str, Any]:
    given = query.model_dump(mode="json", exclude_defaults=True) if query else {}
    return {name: value for name, value in (given | more).items() if value is not None}


class _Upload:
    """A file's bytes, from the start each time that the request is sent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.headers = {"Content-Type": "application/jsonl", "Content-Length": str(file.tell())}

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_CHUNK_BYTES), b"")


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
        self._client = httpx.Client(
            headers=self._headers,
            follow_redirects=False,
            verify=self.url.startswith("https") or _trusting_nobody(),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=30),
        )

    def close(self) -> None:
        self._closed = True
        self._client.close()

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        return self._json(self._send("GET", path, params, None, timeout_s=TIMEOUT_S))

    def post(self, path: str, body: Any, *, timeout_s: float | None = TIMEOUT_S) -> Any:
        """`body` is JSON-safe. It may be sent again, so it must do no harm if it arrives twice."""
        return self._json(self._send("POST", path, None, codec.dumps(body), timeout_s=timeout_s))

    def post_lines(self, path: str, lines: Iterable[bytes], params: Mapping[str, Any] | None = None) -> Any:
        """`post` for JSON Lines of any size. They are set aside first, so that they can be sent again."""
        with scratch_file() as spool:
            for line in lines:
                spool.write(line.rstrip() + b"\n")
            return self._json(self._send("POST", path, params, _Upload(spool), timeout_s=None))

    @contextmanager
    def stream(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, body: Any = None
    ) -> Iterator[httpx.Response]:
        """The reply to a request that changes nothing, with its body not yet read."""
        content = None if body is None else codec.dumps(body)
        reply = self._send(method, path, params, content, timeout_s=TIMEOUT_S, stream=True)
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
    ) -> httpx.Response:
        if self._process != os.getpid():  # a child must not read its parent's replies
            self._connect()
        timeout = httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        headers = content.headers if isinstance(content, _Upload) else None
        try:
            request = self._client.build_request(
                method, self.url + path, params=params, content=content, headers=headers, timeout=timeout
            )
        except (httpx.InvalidURL, UnicodeError):
            raise Refused("invalid_request", "an argument is too long, or is not valid text") from None
        pauses, timeouts = iter(_PAUSES_S), 0
        while True:
            if self._closed:
                raise Refused("invalid_request", "the store is closed")
            try:
                reply = self._client.send(request, stream=stream)
                if reply.is_success:
                    return reply
                reply.read()
                if reply.status_code not in _TRY_AGAIN:
                    raise self._error_in(reply)
                reason = f"it answered {reply.status_code} {reply.reason_phrase}"
            except httpx.RequestError as error:
                reason = _reason(error)
                timeouts += isinstance(error, httpx.TimeoutException)
            if timeouts > 1 or (pause := next(pauses, None)) is None:
                raise self._unavailable(reason)
            time.sleep(pause * random.uniform(0.75, 1.25))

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


@functools.cache
def _trusting_nobody() -> ssl.SSLContext:
    """Spares a plain HTTP client the time that it takes to load every authority's certificate."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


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
