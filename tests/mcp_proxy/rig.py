"""The SDK's client, a proxy and the shop in one event loop, joined by streams in memory."""

import asyncio
import functools
from contextlib import asynccontextmanager

import anyio
from mcp import Client
from mcp.client._memory import InMemoryTransport
from mcp.shared.memory import create_client_server_memory_streams

from firstcause import Policy
from firstcause.integrations.mcp.guard import Guard
from firstcause.integrations.mcp.rules import Rules
from firstcause.integrations.mcp.sessions import Session

RECEIPT = {"tool": "was_paid", "settle_s": 0}


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **keywords):
        asyncio.run(asyncio.wait_for(test(*args, **keywords), 120))

    return run


def guard_for(store, secrets=(), **settings):
    return Guard(store, Rules(Policy(mcp={"shop": {"hold_s": 0} | settings}), "shop"), secrets)


@asynccontextmanager
async def proxied(store, shop, client=None, connect=None, guard=None, **settings):
    """A client of a new proxy, which knows nothing but the store."""
    guard = guard or guard_for(store, **settings)

    @asynccontextmanager
    async def transport():
        session = Session(guard, connect or (lambda: InMemoryTransport(shop.server())))
        async with (
            guard.running(),
            session.relay.connected(),
            create_client_server_memory_streams() as (ours, its),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(session.serve, *its, asyncio.Event())
            try:
                yield ours
            finally:
                tasks.cancel_scope.cancel()

    async with Client(transport(), **(client or {})) as connected:
        yield connected


async def refund(client, order="A-1", **more):
    return await client.call_tool("refund", {"order": order, **more})


def why(result):
    """Why it was not forwarded, or None."""
    return (result.meta or {}).get("firstcause/not_forwarded")


def text(result):
    return " ".join(part.text for part in result.content)


def waiting(store):
    [run] = store.runs("waiting")
    return run.run_id


async def until(condition):
    while not (found := condition()):
        await asyncio.sleep(0.01)
    return found
