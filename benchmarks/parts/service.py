"""Appends over HTTP, against a FastAPI route that reads the same body and does nothing.

32 connections post the commits of their own runs. The empty route runs on the same kind of server, and
answers `[]`. Ours also checks each token against the database, and answers with the stored events.
"""

import asyncio
import functools
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import orjson

import firstcause
from benchmarks import work
from benchmarks.figures import Figures, Setting, Table, interleaved
from firstcause.api.access.tokens import Tokens
from tests.support.service import serving

CONNECTIONS = 32
_OURS, _TWO, _EMPTY = "`firstcause serve`", "`firstcause serve --workers 2`", "an empty FastAPI route"
_EMPTY_SERVER = """
from typing import Any
from fastapi import FastAPI
from pydantic import BaseModel
from firstcause.api.http.listener import Listener
from firstcause.api.http.server import Server
import threading

class Batch(BaseModel):
    events: list[dict[str, Any]]

app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})
app.state.stopping = threading.Event()

@app.post("/v1/runs/{run_id}/events")
async def append(run_id: str, batch: Batch) -> list[Any]:
    return []

listener = Listener("127.0.0.1", 0)
print(listener.url, flush=True)
Server(app, listener).serve_until_stopped()
"""


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Requests a second"))
    for database in setting.databases:
        with setting.places.empty(database) as target, tempfile.TemporaryDirectory() as folder:
            with firstcause.open(target) as store:
                token = Tokens(store.database).create("writer", "default")[0]
            with (
                serving(target, f"{folder}/log") as ours,
                serving(target, f"{folder}/log", "--workers", "2") as two,
                _empty_server() as empty,
            ):
                trials = {
                    name: functools.partial(_rate, url, token, 2 * setting.scale)
                    for name, url in ((_OURS, ours.url), (_TWO, two.url), (_EMPTY, empty))
                }
                rates = interleaved(trials, setting.scaled(4, 3))
        for name, rate in rates.items():
            figures.table.put(name, database, rate)
        for name in (_OURS, _TWO):
            measure = f"Speed of appends to {name}, against an empty route in one process"
            figures.aim(measure, database, rates[name] / rates[_EMPTY], "at least", 0.5)
    return figures


@contextmanager
def _empty_server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-c", _EMPTY_SERVER], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def _rate(url: str, token: str, duration: float) -> float:
    """The client writes prepared bytes to sockets, so that it leaves the processors to the server."""
    commits = [work.opening(), *(events for step in work.some_steps(50) for events in step.commits())]
    bodies = [orjson.dumps({"events": events}) for events in commits]
    address, answered = urlsplit(url), itertools.count()

    async def connection() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        runs = (work.new_run_id() for _ in itertools.count())
        for run_id, body in ((run_id, body) for run_id in runs for body in bodies):
            writer.write(
                f"POST /v1/runs/{run_id}/events HTTP/1.1\r\nHost: {address.netloc}\r\n"
                f"Authorization: Bearer {token}\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n".encode()
                + body
            )
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"an append failed: {reply.decode()}")
            next(answered)
            if time.perf_counter() > start + duration:
                break
        writer.close()

    async def load() -> None:
        await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))

    start = time.perf_counter()
    asyncio.run(load())
    return next(answered) / (time.perf_counter() - start)
