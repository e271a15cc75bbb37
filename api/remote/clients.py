"""The connections to one server."""

import functools
import ssl
import threading
import time
from collections import deque
from http.cookiejar import CookieJar

import httpx

_IDLE_S = 30


class Clients:
    """Lends each request an httpx client of its own, the most recently used first.

    One client would do, but for each request it polls every idle connection twice, under a lock.
    """

    def __init__(self, url: str, headers: httpx.Headers) -> None:
        self._new_client = functools.partial(
            httpx.Client,
            headers=headers,
            cookies=CookieJar(),  # shared, as a load balancer may set one
            follow_redirects=False,
            verify=httpx.create_ssl_context() if url.startswith("https") else _trusting_nobody(),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_S),
        )
        # Is never lent, so nothing closes it under a reply that is still being read.
        self._streaming = self._new_client()
        self.build_request = self._streaming.build_request
        self._lock = threading.Lock()
        self._idle: deque[tuple[float, httpx.Client]] = deque()
        """Each with the time when it was last used, the oldest first."""

    def send(self, request: httpx.Request, *, stream: bool) -> httpx.Response:
        if stream:
            return self._streaming.send(request, stream=True)
        with self._lock:
            lent = self._idle.pop()[1] if self._idle else None
        client = lent or self._new_client()
        try:
            return client.send(request)
        finally:
            with self._lock:
                self._idle.append((time.monotonic(), client))
            self._close_unused()

    def close(self) -> None:
        self._streaming.close()
        self._close_unused()

    def _close_unused(self) -> None:
        with self._lock:
            while self._idle and (self._streaming.is_closed or time.monotonic() - self._idle[0][0] > _IDLE_S):
                self._idle.popleft()[1].close()


@functools.cache
def _trusting_nobody() -> ssl.SSLContext:
    """Spares a plain HTTP client the time that it takes to load every authority's certificate."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
