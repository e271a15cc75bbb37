"""What `firstcause mcp` adds to a tool call, against a direct connection to the same server.

The SDK's client calls a server over stdio. The tools take no time, and no two writes are equal. Each time is
the median of 300 calls, which take turns with those of the other connection.
"""

import asyncio
import itertools
import os
import statistics
import sys
import tempfile
import time

from mcp import Client, StdioServerParameters

from benchmarks.figures import Figures, Setting, Table
from tests.mcp_proxy import shop

_CALLS = 300
_HISTORY = 5000
_AT_ONCE = 16
_TOOLS = {"a read": "look", "a write": "refund"}
_orders = itertools.count()


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Milliseconds a call"))
    for database in setting.databases:
        with setting.places.empty(database) as target, tempfile.TemporaryDirectory() as folder:
            server = [shop.__file__, folder]
            proxy = [
                "-m",
                "firstcause",
                "mcp",
                "--name",
                "shop",
                "--db",
                target,
                "--",
                sys.executable,
                *server,
            ]
            history = setting.scaled(_HISTORY)
            rows = asyncio.run(_compare(server, proxy, setting.scaled(_CALLS, 5), history))
        for row, value in rows.items():
            figures.table.put(row, database, value)
        early, late = (
            rows[f"{name}, through the proxy"] / rows[f"{name}, direct"]
            for name in ("a write", f"a write after {history:,} more")
        )
        measured = f"A proxied write over a direct one, after {history:,} more against at first"
        figures.aim(measured, database, late / early, "at most", 1.5)
    return figures


async def _compare(server: list[str], proxy: list[str], calls: int, history: int) -> dict[str, float]:
    rows = {}
    async with _client(server) as direct, _client(proxy) as proxied:
        clients = {"direct": direct, "through the proxy": proxied}

        async def in_turns(name: str, tool: str) -> None:
            times = [[await _milliseconds(client, tool) for client in clients.values()] for _ in range(calls)]
            for way, of_way in zip(clients, zip(*times, strict=True), strict=True):
                rows[f"{name}, {way}"] = statistics.median(of_way)

        for name, tool in _TOOLS.items():
            await in_turns(name, tool)
        for way, client in clients.items():
            start = time.perf_counter()
            await asyncio.gather(*(_write(client, len(range(n, history, _AT_ONCE))) for n in range(_AT_ONCE)))
            rows[f"{_AT_ONCE} writes at a time, {way}"] = (time.perf_counter() - start) * 1000 / history
        await in_turns(f"a write after {history:,} more", "refund")
    return rows


def _client(arguments: list[str]) -> Client:
    return Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ)))


async def _write(client: Client, count: int) -> None:
    for _ in range(count):
        await _milliseconds(client, "refund")


async def _milliseconds(client: Client, tool: str) -> float:
    start = time.perf_counter()
    result = await client.call_tool(tool, {"order": f"order-{next(_orders)}"})
    assert not result.is_error and "firstcause/not_forwarded" not in (result.meta or {}), result
    return (time.perf_counter() - start) * 1000
