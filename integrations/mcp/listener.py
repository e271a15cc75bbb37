"""Serves clients over Streamable HTTP, on loopback."""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import pydantic_core
import uvicorn
from mcp.server.streamable_http import (
    MCP_SESSION_ID_HEADER,
    StreamableHTTPServerTransport,
    check_accept_headers,
)
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecurityMiddleware,
    TransportSecuritySettings,
)
from mcp.shared import inbound
from mcp.types import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
    RequestId,
)
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from firstcause.adapter import codec
from firstcause.integrations.mcp.json_values import object_in
from firstcause.integrations.mcp.relay import CallsTools, Relay, Request, first_of
from firstcause.integrations.mcp.runs import new_id
from firstcause.integrations.mcp.sessions import Session
from firstcause.integrations.mcp.upstream import CANCELLED, Connect

PATH = "/mcp"
_MOST_SESSIONS = 100
_IDLE_S = 1800
_PING_S = 15
_LOOPBACK = ("127.0.0.1", "localhost")
_SECURITY = TransportSecuritySettings(
    allowed_hosts=[f"{host}:*" for host in _LOOPBACK],
    allowed_origins=[f"http://{host}:*" for host in _LOOPBACK],
)
# A tool's own errors have these codes too, and then the status is 200.
_GENERIC = (PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the proxy has handlers of its own


class Listener:
    """Each session has its own connection to the server. Requests that have no session share one."""

    def __init__(self, guard: CallsTools, connect: Connect, token: str, stopping: asyncio.Event) -> None:
        self._guard, self._connect, self._stopping = guard, connect, stopping
        self._authorization = f"bearer {token}".encode()
        self._sessions: dict[str, StreamableHTTPServerTransport] = {}
        self._shared: Relay | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._limited = RequestBodyLimitMiddleware(self._route, codec.MAX_EVENT_BYTES)

    async def serve(self, listening: socket.socket) -> None:
        config = uvicorn.Config(
            self,
            # uvicorn would choose httptools, and lose the body of a request that offers HTTP/2.
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=1,
        )
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listening]))
        await first_of(serving, asyncio.create_task(self._stopping.wait()))
        self._stopping.set()
        await asyncio.gather(*self._tasks)
        server.should_exit = True
        await serving

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope)
        refusal = await TransportSecurityMiddleware(_SECURITY).validate_request(http, http.method == "POST")
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        if not (refusal or hmac.compare_digest(f"{scheme.lower()} {token}".encode(), self._authorization)):
            refusal = Response("This needs the proxy's token", 401, {"WWW-Authenticate": "Bearer"})
        if not refusal and scope["path"].rstrip("/") != PATH:
            refusal = Response(f"The endpoint is {PATH}", 404)
        await (refusal or self._limited)(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        version, body = http.headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER), await http.body()
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        answer: Any
        if self._stopping.is_set():
            answer = _error(None, INTERNAL_ERROR, "The proxy is stopping", status=503)
        elif version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            answer = await self._answer_alone(http, body)
        elif session_id := http.headers.get(MCP_SESSION_ID_HEADER):
            transport = self._sessions.get(session_id)
            missing = _error(None, INVALID_REQUEST, "Session not found", status=404)
            answer = transport.handle_request if transport else missing
        elif not (isinstance(opening := _parsed(body), dict) and opening.get("method") == "initialize"):
            answer = await self._answer_alone(http, body)
        elif len(self._sessions) >= _MOST_SESSIONS:
            answer = _error(None, INTERNAL_ERROR, f"{_MOST_SESSIONS} sessions are open", status=503)
        else:
            answer = (await self._open_session()).handle_request
        await answer(scope, receive_again, send)

    async def _open_session(self) -> StreamableHTTPServerTransport:
        session_id, connected = new_id() + new_id(), asyncio.Event()
        transport = self._sessions[session_id] = StreamableHTTPServerTransport(
            session_id, idle_timeout=_IDLE_S
        )

        async def run() -> None:
            session = Session(self._guard, self._connect)
            async with session.relay.connected(), transport.connect() as (incoming, outgoing):
                connected.set()
                assert transport.idle_scope is not None
                with transport.idle_scope:
                    await session.serve(incoming, outgoing, self._stopping)
                del self._sessions[session_id]
                await transport.terminate()

        self._spawn(run())
        await connected.wait()
        return transport

    def _shared_relay(self) -> Relay:
        async def run(relay: Relay) -> None:
            async with relay.connected():
                ends = [asyncio.create_task(event.wait()) for event in (relay.upstream.ended, self._stopping)]
                await first_of(*ends)
                for end in ends:
                    end.cancel()
                if relay.upstream.ended.is_set():
                    await relay.drained()

        if self._shared is None or self._shared.upstream.ended.is_set():
            self._shared = Relay(self._guard, self._connect, None)
            self._spawn(run(self._shared))
        return self._shared

    async def _answer_alone(self, http: HttpRequest, body: bytes) -> Response:
        """Since 2026-07-28 a request has no session, and closing its response cancels it."""
        if http.method != "POST":
            return Response(status_code=405, headers={"Allow": "POST"})
        if not all(check_accept_headers(http)):
            return Response(status_code=406)
        message = _checked(http, body)
        if isinstance(message, Response):
            return message
        if isinstance(message, JSONRPCNotification):
            if message.method != CANCELLED:  # it could name another client's request
                self._shared_relay().pass_on(message)
            return Response(status_code=202)
        outbox: asyncio.Queue[JSONRPCMessage] = asyncio.Queue()
        mirrored = {name: value for name, value in http.headers.items() if _is_mirrored(name)}
        request = Request(message, outbox.put_nowait, mirrored)
        self._shared_relay().take(request)
        leaving = asyncio.ensure_future(http.receive())
        leaving.add_done_callback(lambda _: request.abandon())
        first = await _next(outbox, request)
        if isinstance(first, JSONRPCResponse | JSONRPCError):
            leaving.cancel()
            return _json(first, _status_of(first, request))
        return StreamingResponse(
            _events(first, outbox, request),
            media_type="text/event-stream",
            headers={"Cache-Control": "no-cache"},
        )


def _is_mirrored(header: str) -> bool:
    return header == inbound.MCP_NAME_HEADER or header.startswith(inbound.MCP_PARAM_HEADER_PREFIX.lower())


def _parsed(body: bytes) -> Any:
    try:
        return pydantic_core.from_json(body)
    except ValueError:
        return None


def _checked(http: HttpRequest, body: bytes) -> JSONRPCRequest | JSONRPCNotification | Response:
    """What the SDK's own server checks before a request reaches its handler."""
    if (decoded := _parsed(body)) is None:
        return _error(None, PARSE_ERROR, "Parse error")
    try:
        if isinstance(decoded, dict) and "id" not in decoded:
            return JSONRPCNotification.model_validate(decoded)
        request = JSONRPCRequest.model_validate(decoded)
    except ValueError:
        return _error(None, INVALID_REQUEST, "The body must be one JSON-RPC request or notification")
    if header := inbound.find_duplicated_routing_header(http.headers.items()):
        return _error(request.id, HEADER_MISMATCH, f"The header {header} appears more than once")
    if not object_in(request.params, "_meta") and inbound.MCP_PROTOCOL_VERSION_HEADER not in http.headers:
        return _error(request.id, INVALID_REQUEST, "The request has neither a session nor a protocol version")
    verdict = inbound.classify_inbound_request(decoded, headers=http.headers)
    if isinstance(verdict, inbound.InboundLadderRejection):
        return _error(request.id, verdict.code, verdict.message, verdict.data)
    if request.method == "initialize":  # it would begin a session on the connection that all share
        return _error(request.id, METHOD_NOT_FOUND, "Method not found", status=404)
    return request


async def _next(outbox: asyncio.Queue[JSONRPCMessage], request: Request) -> JSONRPCMessage | None:
    """None when it is time for a ping, or the client has left."""
    getting = asyncio.create_task(outbox.get())
    try:
        await first_of(getting, request.abandoned, timeout=_PING_S)
        return getting.result() if getting.done() else None
    finally:
        getting.cancel()


async def _events(
    message: JSONRPCMessage | None, outbox: asyncio.Queue[JSONRPCMessage], request: Request
) -> AsyncIterator[str]:
    try:
        while not request.abandoned.done():
            yield f"event: message\ndata: {_text(message)}\n\n" if message else ": ping\n\n"
            if isinstance(message, JSONRPCResponse | JSONRPCError):
                return
            message = await _next(outbox, request)
    finally:
        request.abandon()


def _status_of(reply: JSONRPCResponse | JSONRPCError, request: Request) -> int:
    if isinstance(reply, JSONRPCResponse):
        return 200
    if reply.error.code in _GENERIC:
        return 400 if request.http_status == 400 else 200
    return inbound.ERROR_CODE_HTTP_STATUS.get(reply.error.code, 200)


def _text(message: JSONRPCMessage) -> str:
    return message.model_dump_json(by_alias=True, exclude_unset=True)


def _json(message: JSONRPCMessage, status: int) -> Response:
    return Response(_text(message), status, media_type="application/json")


def _error(
    request_id: RequestId | None, code: int, text: str, data: Any = None, status: int = 400
) -> Response:
    error = ErrorData(code=code, message=text, **({} if data is None else {"data": data}))
    return _json(JSONRPCError(jsonrpc="2.0", id=request_id, error=error), status)
