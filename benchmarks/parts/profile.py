"""Where the time of a commit goes, with one writer and with many.

The first four rows are processor time in the writing process. On PostgreSQL a commit is one round trip, with
plans that the server keeps, so the Python before it and the server's work come one after the other. Many
writers share each wait, and one interpreter is then the limit.
"""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest.mock import patch

import firstcause
from benchmarks import work
from benchmarks.figures import Figures, Setting, Table, settle_heap
from benchmarks.parts.writers import load_of
from firstcause.api.local import appends

_STEPS = 2560


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Microseconds a commit"))
    for writers, database in itertools.product((1, 64), setting.databases):
        with setting.places.empty(database) as target, firstcause.open(target) as store:
            steps = setting.scaled(_STEPS // writers)
            for stage, seconds in _stages(store, writers, steps).items():
                column = f"{database}, {load_of(writers)}"
                figures.table.put(stage, column, seconds * 1e6 / (2 * steps * writers))
    return figures


def _stages(store: firstcause.Store, writers: int, steps: int) -> dict[str, float]:
    """Processor time, but for the last two. A thread that waits for the interpreter spends none."""
    spent: dict[str, list[float]] = defaultdict(list)

    def timed(owner: object, name: str) -> Any:
        action: Callable[..., Any] = getattr(owner, name)

        def run(*arguments: Any) -> Any:
            start = time.thread_time()
            result = action(*arguments)
            spent[name].append(time.thread_time() - start)
            return result

        return patch.object(owner, name, run)

    def write(commits: list[list[work.Sent]], number: int) -> None:
        for events in commits:
            store.append(f"run-{number}", events)

    commits = [events for step in work.some_steps(steps) for events in step.commits()]
    with ThreadPoolExecutor(writers) as threads:
        list(threads.map(functools.partial(write, [work.opening()]), range(writers)))
        with (
            timed(appends, "draft_all"),
            timed(store.writer, "_guess"),
            timed(store.database, "try_commit"),
        ):
            settle_heap()
            start, worked = time.perf_counter(), time.process_time()
            list(threads.map(functools.partial(write, commits), range(writers)))
            elapsed, worked = time.perf_counter() - start, time.process_time() - worked
    stages = {
        "Validating and encoding": sum(spent["draft_all"]),
        "Rules, state, compression, hashes, results": sum(spent["_guess"]),
        "Working in the driver, or in SQLite": sum(spent["try_commit"]),
    }
    return {
        **stages,
        "Locks, and passing the interpreter between threads": worked - sum(stages.values()),
        # Threads overlap where they are outside the interpreter, so they can work for longer than it took.
        "Idle, waiting for the disk or the server": max(elapsed - worked, 0),
        "Elapsed": elapsed,
    }
