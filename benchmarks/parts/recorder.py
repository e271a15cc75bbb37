"""Agent steps a second through the recorder, beside the runtimes that do the same job.

The model and the tools take no time, and the model is given the whole history at each step. One run has 50
steps, and each of the 500 async runs has 10. DBOS has one workflow for each run and two of its steps for each
of ours, and its SQLite file is set to WAL beforehand. LangGraph has a graph of two nodes on `SqliteSaver` or
a pooled `PostgresSaver`, with `durability="sync"`.
"""

import asyncio
import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from benchmarks.contenders.durable_workflow import Workflow
from benchmarks.contenders.lang_graph import Default, Delta
from benchmarks.contenders.recorder import ByHand, Loop
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds, settle_heap
from benchmarks.parts.writers import RUN_STEPS, rate
from benchmarks.places import POSTGRESQL, SQLITE
from benchmarks.work import new_run_id, some_steps

LOOP, BY_HAND, DBOS = "`run.loop`", "`run_tools` and `ask`", "DBOS"
_ALONE = {LOOP: Loop, BY_HAND: ByHand, DBOS: Workflow, "LangGraph": Default, "LangGraph, DeltaChannel": Delta}
_GOALS = {LOOP: {SQLITE: 2, POSTGRESQL: 1.25}, BY_HAND: {SQLITE: 1, POSTGRESQL: 0.8}}
_AT_ONCE, _THEIR_STEPS = 500, 10


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Steps a second"))
    for database in setting.databases:
        alone = functools.partial(rate, writers=1, runs=6, steps=setting.scaled(RUN_STEPS))
        rates = _compare(setting, database, _ALONE, alone, setting.scaled(5))
        for name, speed in rates.items():
            figures.table.put(name, f"{database}, one run", speed)
        for name, goals in _GOALS.items():
            measured = f"Speed of {name}, against DBOS"
            figures.aim(measured, database, rates[name] / rates[DBOS], "at least", goals[database])

        runs = setting.scaled(_AT_ONCE)
        together = functools.partial(_rate_together, runs=runs)
        rates = _compare(setting, database, {LOOP: Loop, DBOS: Workflow}, together, setting.scaled(3))
        for name, speed in rates.items():
            figures.table.put(name, f"{database}, {runs} async runs", speed)
        measured = f"Speed of {runs} async runs, against DBOS"
        figures.aim(measured, database, rates[LOOP] / rates[DBOS], "at least", 3)
    return figures


def _compare(
    setting: Setting, database: str, kinds: dict[str, Any], trial: Callable[..., float], rounds: int
) -> dict[str, float]:
    with ExitStack() as stores:
        targets = {name: stores.enter_context(setting.places.empty(database)) for name in kinds}
        trials = {
            name: functools.partial(trial, lambda name=name: closing(kinds[name](targets[name])))
            for name in kinds
        }
        return interleaved(trials, rounds)


def _rate_together(opened: Callable[[], Any], runs: int) -> float:
    scripts = {new_run_id(): some_steps(_THEIR_STEPS, number * _THEIR_STEPS) for number in range(runs)}
    with opened() as contender:
        contender.write(new_run_id(), some_steps(1))
        settle_heap()
        return runs * _THEIR_STEPS / seconds(lambda: asyncio.run(contender.write_together(scripts)))
