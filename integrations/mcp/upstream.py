"""One connection to the real server, over the SDK's transports. It matches replies with requests."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import inbound
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp.types import (
    CONNECTION_CLOSED,
    PROTOCOL_VERSION_META_KEY,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
)

from firstcause.integrations.mcp.json_values import Json, object_in
from firstcause.integrations.mcp.replies import Reply, error_reply

logger = logging.getLogger("firstcause.mcp")

Connect = Callable[[], AbstractAsyncContextManager[Any]]
"""Opens one of the SDK's transports."""
Unasked = JSONRPCRequest | JSONRPCNotification
"""What a server sends that is no reply."""
CANCELLED = "notifications/cancelled"
_CONNECT_TIMEOUT_S = 30
_LISTEN = "subscriptions/listen"


@dataclass(eq=False)
class Exchange:
    """A request that has gone to the server."""

    id: str
    method: str
    origin: Any
    """Whoever sent it, for the messages that belong to it."""
    reply: asyncio.Future[Reply] = field(default_factory=asyncio.Future)
    progress_token: Any = None
    http_status: int | None = None
    was_sent: bool = True


# The SDK's HTTP transport does a request's work in the context of its sender.
_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class _Http(httpx2.AsyncClient):
    """Notes what the SDK does not pass on: a reply's status, and that no connection was ever made."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        exchange = _exchange.get() if request.method == "POST" else None
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            if exchange and exchange.http_status is None:
                exchange.was_sent = False
            raise
        if exchange:
            exchange.http_status = response.status_code
        return response


def to_command(command: list[str], environment: Mapping[str, str]) -> Connect:
    server = StdioServerParameters(command=command[0], args=command[1:], env=dict(environment))
    return lambda: stdio_client(server)


def to_url(url: str, headers: Mapping[str, str]) -> Connect:
    trusted = httpx2.create_ssl_context()

    @asynccontextmanager
    async def connect() -> AsyncIterator[Any]:
        # How long a call may take is for its client to say.
        timeout = httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_S)
        limits = httpx2.Limits(max_connections=None)
        async with (
            _Http(headers=dict(headers), timeout=timeout, limits=limits, verify=trusted) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    return connect


def version_in(params: Json | None) -> str | None:
    """Since 2026-07-28, each request names its protocol version."""
    version = object_in(params, "_meta").get(PROTOCOL_VERSION_META_KEY)
    return version if isinstance(version, str) else None


class Upstream:
    def __init__(self, connect: Connect, on_message: Callable[[Unasked, Any], None], *, shared: bool) -> None:
        """`on_message` also gets the origin of the request that the message belongs to, if that is known.

        The requests of a `shared` connection come from clients that must not see each other's messages.
        """
        self._connect, self._on_message, self._shared = connect, on_message, shared
        self._ids = itertools.count(1)
        self._open: dict[str, Exchange] = {}
        self._outbox: asyncio.Queue[tuple[SessionMessage, Exchange | None]] = asyncio.Queue()
        self._session_version: str | None = None
        self._scope = anyio.CancelScope()
        self.ended = asyncio.Event()

    async def run(self) -> None:
        """Until the server goes away, or `close`."""
        try:
            async with self._connect() as (incoming, outgoing), anyio.create_task_group() as tasks:
                tasks.start_soon(self._write, outgoing)
                with self._scope:
                    async for item in incoming:
                        if isinstance(item, SessionMessage):
                            context = getattr(incoming, "last_context", None)
                            self._receive(item.message, context and context.get(_exchange))
                self._end()
                tasks.cancel_scope.cancel()
        except* (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError) as errors:
            logger.error("the connection to the server failed: %r", errors.exceptions[0])
        finally:
            self._end()

    def close(self) -> None:
        self._scope.cancel()

    def _end(self) -> None:
        self.ended.set()
        for exchange in list(self._open.values()):
            self._settle(exchange, error_reply(CONNECTION_CLOSED, "The server closed the connection"))

    async def _write(self, outgoing: Any) -> None:
        while True:
            message, exchange = await self._outbox.get()
            _exchange.set(exchange)
            await outgoing.send(message)

    def request(
        self, method: str, params: Json | None, origin: Any = None, headers: Mapping[str, str] | None = None
    ) -> Exchange:
        """Under an id of the proxy's own, so that no two requests can be mistaken for each other."""
        exchange = Exchange(f"firstcause-{next(self._ids)}", method, origin)
        meta = object_in(params, "_meta")
        exchange.progress_token = meta.get("progressToken")
        if params and self._shared and exchange.progress_token is not None:
            params = params | {"_meta": meta | {"progressToken": exchange.id}}
        if self.ended.is_set():
            exchange.reply.set_result(error_reply(CONNECTION_CLOSED, "The server is gone", was_sent=False))
            return exchange
        self._open[exchange.id] = exchange
        request = JSONRPCRequest(jsonrpc="2.0", id=exchange.id, method=method)
        if params is not None:
            request.params = params
        self._post(request, self._headers_for(method, params) | dict(headers or {}), exchange)
        return exchange

    def send(self, message: JSONRPCMessage) -> None:
        """A notification, or the reply to a request of the server's."""
        self._post(message, self._headers_for(None, None), None)

    def cancel(self, exchange: Exchange, params: Json | None = None) -> None:
        if exchange.id in self._open:
            self._settle(exchange, error_reply(-32800, "The request was cancelled"))
            named = (params or {}) | {"requestId": exchange.id}
            self.send(JSONRPCNotification(jsonrpc="2.0", method=CANCELLED, params=named))

    def _post(self, message: JSONRPCMessage, headers: dict[str, str], exchange: Exchange | None) -> None:
        self._outbox.put_nowait((SessionMessage(message, ClientMessageMetadata(headers=headers)), exchange))

    def _headers_for(self, method: str | None, params: Json | None) -> dict[str, str]:
        version = version_in(params)
        if version is None or method in (None, "initialize"):
            in_session = self._session_version and method != "initialize"
            return {inbound.MCP_PROTOCOL_VERSION_HEADER: self._session_version or ""} if in_session else {}
        name = (params or {}).get(inbound.NAME_BEARING_METHODS.get(method or "", "taskId"))
        values = {
            inbound.MCP_PROTOCOL_VERSION_HEADER: version,
            inbound.MCP_METHOD_HEADER: method,
            inbound.MCP_NAME_HEADER: name,
        }
        return {
            key: inbound.encode_header_value(each) for key, each in values.items() if isinstance(each, str)
        }

    def _receive(self, message: JSONRPCMessage, carrier: Exchange | None) -> None:
        """`carrier` is the request on whose HTTP response the message came."""
        if not isinstance(message, JSONRPCResponse | JSONRPCError):
            owner = self._owner_of(message, carrier)
            self._on_message(message, owner and owner.origin)
        elif exchange := self._open.get(str(message.id)):
            if isinstance(message, JSONRPCError):
                self._settle(exchange, Reply(error=message.error.model_dump(exclude_unset=True)))
                if exchange.http_status == 404 and self._session_version:
                    self.close()  # the server has forgotten the session, so the client must begin another
                return
            if exchange.method == "initialize":
                self._session_version = str(message.result.get("protocolVersion"))
            self._settle(exchange, Reply(message.result))

    def _settle(self, exchange: Exchange, reply: Reply) -> None:
        del self._open[exchange.id]
        if not exchange.reply.done():
            exchange.reply.set_result(
                replace(reply, http_status=exchange.http_status, was_sent=exchange.was_sent)
            )

    def _owner_of(self, message: Unasked, carrier: Exchange | None) -> Exchange | None:
        params = message.params or {}
        if (subscription := object_in(params, "_meta").get(SUBSCRIPTION_ID_META_KEY)) is not None:
            return self._open.get(str(subscription))
        if message.method == CANCELLED and (ended := self._open.get(str(params.get("requestId")))):
            return ended
        if message.method == "notifications/progress":
            token = params.get("progressToken")
            if not self._shared:
                return next((each for each in self._open.values() if each.progress_token == token), None)
            if exchange := self._open.get(str(token)):
                params["progressToken"] = exchange.progress_token
            return exchange
        if carrier or not (isinstance(message, JSONRPCRequest) or message.method == "notifications/message"):
            return carrier
        # Over stdio, nothing says which request a log line or a question is about.
        candidates = [each for each in self._open.values() if each.origin and each.method != _LISTEN]
        return candidates[-1] if candidates and (len(candidates) == 1 or not self._shared) else None
