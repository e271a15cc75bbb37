"""Steps stored a second, by one writer and by many."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

from benchmarks.contenders import OURS, YARDSTICK, Contender, contenders
from benchmarks.figures import Figures, Setting, Table, interleaved, settle_heap
from benchmarks.places import POSTGRESQL, SQLITE
from benchmarks.work import Step, new_run_id, some_steps

RUN_STEPS = 50
# By the number of writers: rounds, seconds a round, and the goal on each database.
_LOADS = {1: (5, 0.8, {SQLITE: 1, POSTGRESQL: 2.5}), 64: (3, 2.5, {SQLITE: 3, POSTGRESQL: 10})}


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Steps a second"))
    for (writers, (rounds, duration, goals)), database in itertools.product(
        _LOADS.items(), setting.databases
    ):
        with ExitStack() as stores:
            trials = {
                name: functools.partial(
                    _rate,
                    functools.partial(open_at, stores.enter_context(setting.places.empty(database))),
                    writers,
                    duration * setting.scale,
                )
                for name, open_at in contenders(database, setting.only).items()
            }
            rates = interleaved(trials, setting.scaled(rounds))
        load = load_of(writers)
        for name, rate in rates.items():
            figures.table.put(name, f"{database}, {load}", rate)
        ratio = rates[OURS] / rates[YARDSTICK]
        figures.aim(f"Speed of {load}, against `{YARDSTICK}`", database, ratio, "at least", goals[database])
    return figures


def load_of(writers: int) -> str:
    return "1 writer" if writers == 1 else f"{writers} writers"


def _rate(opened: Callable[[], AbstractContextManager[Contender]], writers: int, duration: float) -> float:
    """Each writer stores one run after another until the time is up. Starting a run is part of the time."""
    scripts = [some_steps(RUN_STEPS, number * RUN_STEPS) for number in range(20)]
    runs, done = itertools.count(), itertools.count()

    def until_deadline(steps: list[Step]) -> Iterator[Step]:
        for step in steps:
            next(done)
            yield step
            if time.perf_counter() > deadline:
                return

    def write(_: int) -> None:
        while True:
            contender.write(new_run_id(), until_deadline(scripts[next(runs) % len(scripts)]))
            if time.perf_counter() > deadline:
                return

    with opened() as contender, ThreadPoolExecutor(writers) as threads:
        list(threads.map(lambda _: contender.write(new_run_id(), scripts[0][:1]), range(writers)))
        settle_heap()
        start = time.perf_counter()
        deadline = start + duration
        list(threads.map(write, range(writers)))
        return next(done) / (time.perf_counter() - start)
