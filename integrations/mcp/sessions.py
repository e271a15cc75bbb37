"""Serves one client that has a connection of its own: over stdio, or in an HTTP session."""

import asyncio
import os
from functools import partial
from typing import Any

import anyio
from mcp.server.stdio import stdio_server
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from mcp.types import JSONRPCMessage, JSONRPCRequest, RequestId

from firstcause.integrations.mcp.relay import CallsTools, Relay, Request, first_of
from firstcause.integrations.mcp.upstream import Connect

_FLUSH_S = 5


class Session:
    def __init__(self, guard: CallsTools, connect: Connect) -> None:
        self._outbox: asyncio.Queue[SessionMessage] = asyncio.Queue()
        self._endings: set[asyncio.Future[Any]] = set()
        self.relay = Relay(guard, connect, partial(self._deliver, None))

    def _deliver(self, request_id: RequestId | None, message: JSONRPCMessage) -> None:
        self._outbox.put_nowait(SessionMessage(message, ServerMessageMetadata(related_request_id=request_id)))

    async def serve(self, incoming: Any, outgoing: Any, stopping: asyncio.Event) -> None:
        """Until the client leaves, the server goes away or the proxy stops."""
        reading, writing = (
            asyncio.create_task(self._read(incoming)),
            asyncio.create_task(self._write(outgoing)),
        )
        ends = [asyncio.create_task(event.wait()) for event in (self.relay.upstream.ended, stopping)]
        try:
            await first_of(reading, writing, *ends)
            if self.relay.upstream.ended.is_set():
                reading.cancel()
                await self.relay.drained()
                with anyio.move_on_after(_FLUSH_S):
                    await self._outbox.join()
        finally:
            for task in (reading, writing, *ends):
                task.cancel()
            await asyncio.gather(reading, writing, *ends, return_exceptions=True)

    async def _read(self, incoming: Any) -> None:
        async for item in incoming:
            if not isinstance(item, SessionMessage):
                continue  # the transport has answered it
            if not isinstance(item.message, JSONRPCRequest):
                self.relay.pass_on(item.message)
                continue
            request = Request(item.message, partial(self._deliver, item.message.id))
            if end_stream := getattr(item.metadata, "on_request_unanswered", None):
                request.abandoned.add_done_callback(partial(self._end_stream, end_stream))
            self.relay.take(request)

    def _end_stream(self, end_stream: Any, _: object) -> None:
        """The HTTP response of a cancelled request would stay open for ever."""
        ending = asyncio.gather(end_stream(), return_exceptions=True)
        self._endings.add(ending)
        ending.add_done_callback(self._endings.discard)

    async def _write(self, outgoing: Any) -> None:
        while True:
            await outgoing.send(await self._outbox.get())
            self._outbox.task_done()


class _Input(anyio.AsyncFile[str]):
    """Standard input, whose reading can be given up. The proxy must end when its server does."""

    is_ended = False
    reading: anyio.CancelScope | None = None

    async def readline(self) -> str:
        with anyio.CancelScope() as self.reading:
            if not self.is_ended:
                return await anyio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)
        return ""

    def end(self) -> None:
        self.is_ended = True
        if self.reading:
            self.reading.cancel()


async def serve_stdio(guard: CallsTools, connect: Connect, stopping: asyncio.Event) -> bool:
    """Whether the server outlasted the client."""
    session = Session(guard, connect)
    stdin = _Input(open(os.dup(0), encoding="utf-8", errors="replace"))  # noqa: SIM115
    async with session.relay.connected():
        try:
            async with stdio_server(stdin) as (incoming, outgoing), incoming, outgoing:
                await session.serve(incoming, outgoing, stopping)
                stdin.end()
        except* (OSError, anyio.BrokenResourceError):
            pass  # the client is gone
        return not session.relay.upstream.ended.is_set()
