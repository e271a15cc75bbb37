"""Steps stored a second, by one writer and by many.

A run has 50 steps, and one call in four is a declared write. One writer stores ten runs in turn, and 64
threads store one each. The classes in `benchmarks/contenders` say how each peer is used.
"""

import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

from benchmarks.contenders import OURS, YARDSTICK, Contender, contenders
from benchmarks.figures import Figures, Setting, Table, interleaved, settle_heap
from benchmarks.places import POSTGRESQL, SQLITE
from benchmarks.work import Step, new_run_id, some_steps

RUN_STEPS = 50
# By the number of writers: rounds, runs a round, and the goal on each database.
_LOADS = {1: (5, 10, {SQLITE: 1, POSTGRESQL: 2}), 64: (3, 64, {SQLITE: 1.5, POSTGRESQL: 4})}
# They run an agent as well as store it, so the part `recorder` compares them.
_RUNTIMES = ("LangGraph", "DBOS")


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Steps a second"))
    for (writers, (rounds, runs, goals)), database in itertools.product(_LOADS.items(), setting.databases):
        with ExitStack() as stores:
            trials = {
                name: functools.partial(
                    rate,
                    functools.partial(open_at, stores.enter_context(setting.places.empty(database))),
                    writers,
                    runs,
                    setting.scaled(RUN_STEPS),
                )
                for name, open_at in contenders(database, setting.only).items()
                if not name.startswith(_RUNTIMES)
            }
            rates = interleaved(trials, setting.scaled(rounds))
        load = load_of(writers)
        for name, speed in rates.items():
            figures.table.put(name, f"{database}, {load}", speed)
        ratio = rates[OURS] / rates[YARDSTICK]
        figures.aim(f"Speed of {load}, against `{YARDSTICK}`", database, ratio, "at least", goals[database])
    return figures


def load_of(writers: int) -> str:
    return "1 writer" if writers == 1 else f"{writers} writers"


def rate(
    opened: Callable[[], AbstractContextManager[Contender]], writers: int, runs: int, steps: int
) -> float:
    """Every contender stores the same runs. Starting a run is part of the time."""
    scripts = [some_steps(steps, number * steps) for number in range(runs)]

    def write(script: list[Step]) -> None:
        contender.write(new_run_id(), script)

    with opened() as contender, ThreadPoolExecutor(writers) as threads:
        list(threads.map(write, [scripts[0][:1]] * writers))
        settle_heap()
        start = time.perf_counter()
        list(threads.map(write, scripts))
        return runs * steps / (time.perf_counter() - start)
