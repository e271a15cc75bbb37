"""Runs the proxy until its client leaves or a signal stops it."""

import asyncio
import signal
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from firstcause import Store
from firstcause.integrations.mcp.guard import Guard
from firstcause.integrations.mcp.listener import Listener
from firstcause.integrations.mcp.rules import Rules
from firstcause.integrations.mcp.sessions import serve_stdio
from firstcause.integrations.mcp.upstream import Connect

_STORE_THREADS = 32


async def run_proxy(
    store: Store,
    rules: Rules,
    connect: Connect,
    secrets: Collection[str],
    http: tuple[socket.socket, str] | None = None,
) -> bool:
    """False if it ended because the server did. `http` is a listening socket and its token."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_STORE_THREADS, thread_name_prefix="firstcause-mcp"))
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        with suppress(NotImplementedError, AttributeError):  # as on Windows
            loop.add_signal_handler(getattr(signal, name), stopping.set)
    guard = Guard(store, rules, secrets)
    async with guard.running():
        if http is None:
            return await serve_stdio(guard, connect, stopping)
        listening, token = http
        await Listener(guard, connect, token, stopping).serve(listening)
        return True
