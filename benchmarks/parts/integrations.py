"""What each integration adds to a step of its framework, late in a run against early.

An agent runs in each framework, alone and recorded, and the figure is the difference. The model and the one
tool take no time. Alone, a framework saves nothing, except that the LangGraph chat has `InMemorySaver`. A
turn of that chat is one invocation. Each figure is the median of the 24 steps around its place.
"""

import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product

import firstcause
from benchmarks.figures import Figures, Setting, Table, seconds, settle_heap
from benchmarks.frameworks.long_runs import (
    Script,
    with_langchain,
    with_langgraph,
    with_openai_agents,
    with_phaseo,
    with_pydantic_ai,
)

_REACH, _GOAL = 12, 1.5
# The work, what it counts, and the early and the late place.
_WAYS = {
    "Phaseo": (with_phaseo.run, "step", 30, 300),
    "OpenAI Agents": (with_openai_agents.run, "step", 30, 300),
    "pydantic-ai": (with_pydantic_ai.run, "step", 30, 300),
    "LangGraph": (with_langgraph.run, "step", 30, 300),
    "a LangGraph chat": (with_langgraph.chat, "turn", 15, 150),
    "LangChain": (with_langchain.run, "step", 30, 300),
}


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Milliseconds"))
    for name, (work, unit, *full) in _WAYS.items():
        if setting.only and not any(word.lower() in name.lower() for word in setting.only):
            continue
        places = [setting.scaled(place, least=_REACH + 1) for place in full]
        costs = _costs(setting, work, places)
        for place in places:
            figures.table.put(f"{name}, {unit} {place}", "The framework alone", costs[None, place])
        for database in setting.databases:
            added = [costs[database, place] for place in places]
            for place, cost in zip(places, added, strict=True):
                figures.table.put(f"{name}, {unit} {place}", f"Added on {database}", cost)
            measured = f"Time added to {unit} {places[1]} against {unit} {places[0]}, in {name}"
            figures.aim(measured, database, added[1] / added[0], "at most", _GOAL)
    return figures


def _costs(
    setting: Setting, work: Callable[[Script], None], places: list[int]
) -> dict[tuple[str | None, int], float]:
    """The median milliseconds added to the steps around each place. With no database, the framework's own.

    The framework may take several times what is added, so a slow spell would drown the difference. So each
    figure has a run of its own, the runs take their steps in turn, and each step is set against the same step
    of the framework alone, taken a moment earlier or later.
    """
    with ExitStack() as stack:
        steps = {}
        for place, database in product(places, (None, *setting.databases)):
            target = database and stack.enter_context(setting.places.empty(database))
            store = stack.enter_context(firstcause.open(target)) if target else None
            step = stack.enter_context(_stepwise(work, place + _REACH + 1, store))
            for _ in range(place - _REACH):
                step()
            steps[database, place] = step
        settle_heap()
        costs: dict[tuple[str | None, int], list[float]] = {key: [] for key in steps}
        for turn in range(2 * _REACH):
            taken = {key: seconds(steps[key]) for key in (reversed(steps) if turn % 2 else steps)}
            for (database, place), cost in taken.items():
                costs[database, place].append(cost - taken[None, place] if database else cost)
        return {key: 1e3 * statistics.median(each) for key, each in costs.items()}


@contextmanager
def _stepwise(
    work: Callable[[Script], None], steps: int, store: firstcause.Store | None
) -> Iterator[Callable[[], None]]:
    """Gives a function that lets the run go on until its model is next asked."""
    asked, may_go_on = threading.Semaphore(0), threading.Semaphore(0)

    def wait() -> None:
        asked.release()
        may_go_on.acquire()

    def step() -> None:
        may_go_on.release()
        asked.acquire()
        if running.done():
            running.result()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work, Script(steps, store, wait))
        running.add_done_callback(lambda _: asked.release(steps))
        asked.acquire()
        try:
            yield step
        finally:
            may_go_on.release(steps)
    running.result()
