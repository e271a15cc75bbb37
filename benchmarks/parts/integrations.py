"""What each integration adds to a step of its framework, late in a run against early."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack

import firstcause
from benchmarks.figures import Figures, Setting, Table, settle_heap
from benchmarks.frameworks.long_runs import (
    Script,
    with_langgraph,
    with_openai_agents,
    with_phaseo,
    with_pydantic_ai,
)

_REACH, _ROUNDS, _GOAL = 10, 2, 1.5
# The work, what it counts, and the early and the late place.
_WAYS = {
    "Phaseo": (with_phaseo.run, "step", 30, 300),
    "OpenAI Agents": (with_openai_agents.run, "step", 30, 300),
    "pydantic-ai": (with_pydantic_ai.run, "step", 30, 300),
    "LangGraph": (with_langgraph.run, "step", 30, 300),
    "a LangGraph chat": (with_langgraph.chat, "turn", 15, 150),
}


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Milliseconds"))
    for name, (work, unit, *full) in _WAYS.items():
        if setting.only and not any(word.lower() in name.lower() for word in setting.only):
            continue
        places = [setting.scaled(place, least=_REACH + 1) for place in full]
        rounds = [
            {database: _costs(setting, database, work, places) for database in (None, *setting.databases)}
            for _ in range(setting.scaled(_ROUNDS))
        ]
        # The framework may take several times what is added, so a slow spell would drown the difference.
        best = {side: [min(each[side][place] for each in rounds) for place in places] for side in rounds[0]}
        for place, alone in zip(places, best[None], strict=True):
            figures.table.put(f"{name}, {unit} {place}", "The framework alone", alone)
        for database in setting.databases:
            added = [cost - alone for cost, alone in zip(best[database], best[None], strict=True)]
            for place, cost in zip(places, added, strict=True):
                figures.table.put(f"{name}, {unit} {place}", f"Added on {database}", cost)
            measured = f"Time added to {unit} {places[1]} against {unit} {places[0]}, in {name}"
            figures.aim(measured, database, added[1] / added[0], "at most", _GOAL)
    return figures


def _costs(
    setting: Setting, database: str | None, work: Callable[[Script], None], places: list[int]
) -> dict[int, float]:
    """The median milliseconds of the steps around each place. With no database, of the framework alone."""
    with ExitStack() as stack:
        target = database and stack.enter_context(setting.places.empty(database))
        script = Script(
            places[-1] + _REACH + 1, stack.enter_context(firstcause.open(target)) if target else None
        )
        settle_heap()
        work(script)
    times = script.times
    return {
        place: 1e3
        * statistics.median(times[at + 1] - times[at] for at in range(place - _REACH, place + _REACH))
        for place in places
    }
