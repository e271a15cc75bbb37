"""What thousands of async runs take while they wait for a slow model.

The model does not answer for the length of two leases.
"""

import asyncio
import os
import threading
import time
from typing import Any

import firstcause
from benchmarks.figures import Figures, Setting, Table
from firstcause.recorder.store import LEASE_S

_RUNS = 5000
_GOALS = {"Most threads": 64, "Most open files and sockets": 128}


def measure(setting: Setting) -> Figures:
    runs = setting.scaled(_RUNS)
    figures = Figures(table=Table(subject=f"{runs:,} runs that wait for {2 * LEASE_S:g} s"))
    for database in setting.databases:
        with setting.places.empty(database) as target:
            seen = asyncio.run(_wait(target, runs))
        for name, value in seen.items():
            figures.table.put(name, database, value)
        for name, goal in _GOALS.items():
            measured = f"{name} of {runs:,} waiting runs, against {goal}"
            figures.aim(measured, database, seen[name] / goal, "at most", 1)
    return figures


async def _wait(target: str, runs: int) -> dict[str, float]:
    answer, asked, lapsed = asyncio.Event(), [], set()
    most = dict.fromkeys(_GOALS, 0)

    async def model(**_: Any) -> str:
        asked.append(None)
        await answer.wait()
        return "Done."

    async def work(number: int) -> None:
        async with store.start(str(number), message="Hello.") as run:
            await run.loop(model)

    async def watch() -> None:
        while True:
            for name, now in zip(most, (threading.active_count(), len(os.listdir("/dev/fd"))), strict=True):
                most[name] = max(most[name], now)
            lapsed.update([run.run_id async for run in store.runs(abandoned=True)])
            await asyncio.sleep(0.25)

    async with firstcause.open_async(target) as store:
        watcher, workers = asyncio.create_task(watch()), [asyncio.create_task(work(n)) for n in range(runs)]
        while len(asked) < runs and not any(worker.done() for worker in workers):
            await asyncio.sleep(0.25)
        before = time.process_time()
        await asyncio.sleep(2 * LEASE_S)
        share = (time.process_time() - before) / (2 * LEASE_S)

        cancelled_at = time.perf_counter()
        await store.cancel("0")
        await asyncio.gather(workers[0], return_exceptions=True)
        noticed_s = time.perf_counter() - cancelled_at
        answer.set()
        await asyncio.gather(*workers[1:])
        watcher.cancel()
    return most | {
        "Leases that lapsed": len(lapsed),
        "Percent of a core": share * 100,
        "Milliseconds until a cancellation stops its run": noticed_s * 1000,
    }
