"""A client, or the proxy that it starts, with boundaries at which a process is killed."""

import asyncio
import os
import sys

from tests.mcp_proxy import shop


def client(folder, db):
    from mcp import Client, StdioServerParameters

    async def call():
        server = [sys.executable, shop.__file__, folder]
        proxy = ["-m", "tests.mcp_proxy.doomed", "proxy", "mcp", "--name", "shop", "--db", db, "--", *server]
        started = StdioServerParameters(command=sys.executable, args=proxy, env=dict(os.environ))
        async with Client(started) as connected:
            await connected.list_tools()
            await connected.call_tool("refund", {"order": "A-1"})

    asyncio.run(call())


def proxy(*arguments):
    from firstcause.__main__ import main
    from firstcause.api.local.store import LocalStore

    def between(method, before, after, applies=lambda events: True):
        def with_boundaries(store, run_id, events, *args, **keywords):
            shop.boundary(applies(events) and before)
            stored = method(store, run_id, events, *args, **keywords)
            shop.boundary(applies(events) and after)
            return stored

        return with_boundaries

    LocalStore.begin = between(LocalStore.begin, "before its start", "started")
    LocalStore.append = between(
        LocalStore.append, "answered", "recorded", lambda events: events[0]["type"] == "tool.succeeded"
    )
    main([*arguments[:1], "--policy", os.environ["SHOP_POLICY"], *arguments[1:]])


if __name__ == "__main__":
    role, *given = sys.argv[1:]
    shop.note_pid(role)
    {"client": client, "proxy": proxy}[role](*given)
