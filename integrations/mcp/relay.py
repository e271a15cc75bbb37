"""Passes messages between clients and one connection to the server. Tool calls go through the guard."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp.types import (
    CLIENT_INFO_META_KEY,
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    METHOD_NOT_FOUND,
    REQUEST_TIMEOUT,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
    RequestId,
)

from firstcause.integrations.mcp.json_values import Json, object_in
from firstcause.integrations.mcp.replies import Reply, error_reply
from firstcause.integrations.mcp.runs import new_id
from firstcause.integrations.mcp.upstream import CANCELLED, Connect, Exchange, Unasked, Upstream

logger = logging.getLogger("firstcause.mcp")

_LISTING_KEPT_S = 60
_OWN_REQUEST_TIMEOUT_S = 20
_MOST_PAGES = 1000

Deliver = Callable[[JSONRPCMessage], None]


@dataclass(eq=False)
class Request:
    """A client's request, for as long as the proxy works on it."""

    message: JSONRPCRequest
    deliver: Deliver
    """Gets the messages that belong to it, and last its reply."""
    headers: dict[str, str] = field(default_factory=dict)
    abandoned: asyncio.Future[Json | None] = field(default_factory=asyncio.Future)
    """Done once its client has left or has cancelled it, then with the cancellation's parameters."""
    http_status: int | None = None
    """That of the server's reply."""

    @property
    def params(self) -> Json:
        return self.message.params or {}

    @property
    def envelope(self) -> Json:
        """What a request of the proxy's own must carry to be taken as this client's."""
        meta = object_in(self.params, "_meta")
        return {name: value for name, value in meta.items() if name.startswith("io.modelcontextprotocol/")}

    def abandon(self, params: Json | None = None) -> None:
        if not self.abandoned.done():
            self.abandoned.set_result(params)


class CallsTools(Protocol):
    async def call(self, relay: "Relay", request: Request) -> Reply: ...


class Relay:
    def __init__(self, guard: CallsTools, connect: Connect, deliver: Deliver | None) -> None:
        """`deliver` gets the messages that belong to no request. Without it, clients share this relay."""
        self._guard, self._deliver = guard, deliver
        self.upstream = Upstream(connect, self._from_server, shared=deliver is None)
        self._requests: dict[Request, asyncio.Task[None]] = {}
        self._asked: set[RequestId] = set()
        """The server's requests that the client has yet to answer."""
        self._is_closing = False
        self._session: Json = {"session": new_id()} if deliver else {}
        self._listing: dict[str, Json] | None = None
        self._listed_at = -float("inf")
        self._listing_lock = asyncio.Lock()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """At the end of the block, the writes in flight are finished before the server is let go."""
        running = asyncio.create_task(self.upstream.run())
        try:
            yield
        finally:
            self._is_closing = True
            for request in self._requests:
                request.abandon()
            for request_id in list(self._asked):
                self._refuse(request_id)
            await self.drained()
            self.upstream.close()
            await running

    async def drained(self) -> None:
        if self._requests:
            await asyncio.wait(list(self._requests.values()))

    def take(self, request: Request) -> None:
        if request.message.method == "initialize":
            self._session |= _client_label(object_in(request.params, "clientInfo"))
        self._requests[request] = asyncio.create_task(self._serve(request))

    def pass_on(self, message: JSONRPCNotification | JSONRPCResponse | JSONRPCError) -> None:
        if not isinstance(message, JSONRPCNotification):
            if message.id is not None:
                self._asked.discard(message.id)
            self.upstream.send(message)
        elif message.method == CANCELLED:
            for request in self._requests:
                if request.message.id == (message.params or {}).get("requestId"):
                    request.abandon(message.params)
        elif message.method != "tools/call":  # a lenient server would run it, unguarded
            self.upstream.send(message)

    def labels_of(self, request: Request) -> Json:
        return self._session | _client_label(object_in(request.envelope, CLIENT_INFO_META_KEY))

    async def _serve(self, request: Request) -> None:
        message = request.message
        try:
            if message.method == "tools/call":
                reply = await self._guard.call(self, request)
            else:
                if message.method == "tools/list":
                    self._listed_at = -float("inf")
                exchange = self.upstream.request(message.method, message.params, request, request.headers)
                reply = await self.reply_unless_abandoned(exchange, request)
        except Exception as error:
            logger.error("%s failed: unexpected %s", message.method, type(error).__name__)
            reply = error_reply(INTERNAL_ERROR, f"firstcause: unexpected {type(error).__name__}")
        finally:
            del self._requests[request]
        if request.abandoned.done():
            return
        request.http_status = reply.http_status
        if reply.error is not None:
            request.deliver(JSONRPCError(jsonrpc="2.0", id=message.id, error=ErrorData(**reply.error)))
        else:
            _restore_subscription(reply.result, message.id)
            request.deliver(JSONRPCResponse(jsonrpc="2.0", id=message.id, result=reply.result or {}))

    async def reply_unless_abandoned(self, exchange: Exchange, request: Request) -> Reply:
        await first_of(exchange.reply, request.abandoned)
        if not exchange.reply.done():
            self.upstream.cancel(exchange, request.abandoned.result())
        return exchange.reply.result()

    async def ask(self, method: str, params: Json, request: Request, headers: Json | None = None) -> Reply:
        """A request of the proxy's own, made on account of this one."""
        envelope = {"_meta": request.envelope} if request.envelope else {}
        exchange = self.upstream.request(method, params | envelope, headers=headers)
        await first_of(exchange.reply, timeout=_OWN_REQUEST_TIMEOUT_S)
        if exchange.reply.done():
            return exchange.reply.result()
        self.upstream.cancel(exchange)
        return error_reply(REQUEST_TIMEOUT, f"firstcause: the server did not answer {method} in time")

    async def tools(self, request: Request) -> dict[str, Json] | Reply:
        """The server's tools by name, or the error that it gave instead."""
        async with self._listing_lock:
            is_recent = time.monotonic() - self._listed_at < _LISTING_KEPT_S
            if self._listing is None or not is_recent or request.params["name"] not in self._listing:
                self._listed_at = time.monotonic()
                listing = await self._list_tools(request)
                if not isinstance(listing, Reply):
                    self._listing = listing
                elif self._listing is None:
                    return listing
            return self._listing

    async def _list_tools(self, request: Request) -> dict[str, Json] | Reply:
        listing: dict[str, Json] = {}
        page: Json = {}
        for _ in range(_MOST_PAGES):
            reply = await self.ask("tools/list", page, request)
            if reply.result is None:
                return {} if (reply.error or {}).get("code") == METHOD_NOT_FOUND else reply
            tools = (each for each in reply.result.get("tools") or () if isinstance(each, dict))
            listing |= {str(tool.get("name")): tool for tool in tools}
            if not reply.result.get("nextCursor"):
                return listing
            page = {"cursor": reply.result["nextCursor"]}
        return error_reply(INTERNAL_ERROR, f"firstcause: the server's tools fill over {_MOST_PAGES} pages")

    def _from_server(self, message: Unasked, request: Request | None) -> None:
        if message.method == "notifications/tools/list_changed":
            self._listed_at = -float("inf")
        if request and message.params:
            _restore_subscription(message.params, request.message.id)
            if message.method == CANCELLED and str(message.params.get("requestId")).startswith("firstcause-"):
                message.params["requestId"] = request.message.id
        deliver = request.deliver if request and not request.abandoned.done() else self._deliver
        if isinstance(message, JSONRPCRequest):
            if self._is_closing or self._deliver is None:
                self._refuse(message.id)
                return
            self._asked.add(message.id)
        if deliver and not self._is_closing:
            deliver(message)

    def _refuse(self, request_id: RequestId) -> None:
        """A write that waits for the answer of a client that has left would never end."""
        error = ErrorData(code=CONNECTION_CLOSED, message="The client has left")
        self.pass_on(JSONRPCError(jsonrpc="2.0", id=request_id, error=error))


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def _restore_subscription(holder: Json | None, request_id: RequestId) -> None:
    """A subscription is named by the id of its request, which the server knows as another."""
    meta = object_in(holder, "_meta")
    if SUBSCRIPTION_ID_META_KEY in meta:
        meta[SUBSCRIPTION_ID_META_KEY] = request_id


def _client_label(info: Json) -> Json:
    return {"client": info["name"][:200]} if isinstance(info.get("name"), str) else {}
