"""What a step of `run.loop` costs late in a run, against early.

With the whole history, each step checks that the model's client has changed no message, and that none holds
what this model refuses. That is the part that grows.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.contenders.recorder import Loop
from benchmarks.figures import Figures, Setting, Table, settle_heap
from benchmarks.work import Step, new_run_id, some_steps
from firstcause import Budget

_SPAN, _ROUNDS = 16, 5
# By what the model is sent: the options, the early and the late step, and the goal.
_WAYS = {"the whole history": ({}, 10, 1000, 2.5), "`last_steps=5`": ({"last_steps": 5}, 200, 2000, 1.3)}


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Microseconds a step"))
    for database in setting.databases:
        for sent, (options, *places, goal) in _WAYS.items():
            early, late = (setting.scaled(place) for place in places)
            with setting.places.empty(database) as target, closing(Loop(target)) as loop:
                rounds = [_times(loop, late + _SPAN + 1, options) for _ in range(setting.scaled(_ROUNDS))]
            costs = [
                statistics.median(times[place + _SPAN] - times[place] for times in rounds) / _SPAN * 1e6
                for place in (early, late)
            ]
            for place, cost in zip((early, late), costs, strict=True):
                figures.table.put(f"step {place:,}, with {sent}", database, cost)
            measured = f"Time of step {late:,} against step {early:,}, with {sent}"
            figures.aim(measured, database, costs[1] / costs[0], "at most", goal)
    return figures


def _times(loop: Loop, count: int, options: dict[str, int]) -> list[float]:
    """When the model was asked, at each step."""
    steps, times = some_steps(count), []

    def timed() -> Iterator[Step]:
        for step in steps:
            times.append(time.perf_counter())
            yield step

    settle_heap()
    loop.write(new_run_id(), timed(), budget=Budget(steps=count + 1), **options)
    return times
