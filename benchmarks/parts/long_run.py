"""The disk that one long run takes, and the time to load it.

Content is the events' `data` as compact JSON. Disk is what the run adds to the store's tables and indexes,
without a vacuum. To load is to open the store and read all that a worker needs to go on: for firstcause,
`state` and `transcript`.
"""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from benchmarks.contenders import OURS, YARDSTICK, Contender, contenders
from benchmarks.figures import Figures, Setting, Table, interleaved, settle_heap
from benchmarks.places import bytes_in
from benchmarks.work import new_run_id, some_steps

STEPS = 1000


def measure(setting: Setting) -> Figures:
    steps, run_id = some_steps(setting.scaled(STEPS)), new_run_id()
    content = sum(step.content_bytes for step in steps)
    figures = Figures(table=Table(subject=f"{len(steps):,} steps, {content / 1e6:.2f} MB of content"))
    for database in setting.databases:
        disk, trials = {}, {}
        with ExitStack() as stores:
            for name, open_at in contenders(database, setting.only).items():
                target = stores.enter_context(setting.places.empty(database))
                with open_at(target) as contender:
                    contender.write(new_run_id(), steps[:1])
                before = bytes_in(target)
                with open_at(target) as contender:
                    contender.write(run_id, steps)
                disk[name] = (bytes_in(target) - before) / content
                opened = functools.partial(open_at, target)
                trials[name] = functools.partial(_load, opened, run_id, 1 + 2 * len(steps))
            times = interleaved(trials, setting.scaled(7, 3))
        for name in disk:
            figures.table.put(name, f"{database}, disk ÷ content", disk[name])
            figures.table.put(name, f"{database}, ms to load", times[name] * 1000)
        figures.aim("Disk for a long run, against its content", database, disk[OURS], "at most", 1.25)
        speed = times[YARDSTICK] / times[OURS]
        figures.aim(f"Speed of loading that run, against `{YARDSTICK}`", database, speed, "at least", 1.5)
    return figures


def _load(opened: Callable[[], AbstractContextManager[Contender]], run_id: str, messages: int) -> float:
    settle_heap()
    start = time.perf_counter()
    with opened() as contender:
        loaded = contender.read(run_id)
        elapsed = time.perf_counter() - start
    if loaded != messages:
        raise RuntimeError(f"{type(contender).__module__} gave back {loaded} of {messages} messages")
    return elapsed
