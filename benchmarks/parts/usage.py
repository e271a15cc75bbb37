"""Totals of usage in a store, against one with a hundredth of its requests on the same days.

Runs of eight requests are spread over 40 days, with two agents, three models and two labels. One label has a
value for each run. The first query fills the index, and the others have each been asked once before.
"""

import functools
import random
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import firstcause
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds, settle_heap

DAYS, RUNS_A_DAY, GROWTH, REQUESTS_A_RUN = 40, 6, 100, 8
_END = datetime(2026, 7, 1, tzinfo=UTC)
_MODELS = (("openai", "gpt-4o"), ("anthropic", "claude-sonnet-4-5"), ("google", "gemini-2.5-pro"))
_QUESTIONS: dict[str, dict[str, Any]] = {
    "All time, by agent and model": {"by": ["agent", "model"]},
    "All time, by a label with three values": {"by": ["label:team"]},
    "All time, of one order": {"labels": {"order": 0}},
    "30 days, by day": {"by": ["day"], "since": _END - timedelta(days=30)},
    "Since an odd time, by model": {"by": ["model"], "since": _END - timedelta(days=1.654321)},
}


def measure(setting: Setting) -> Figures:
    days = setting.scaled(DAYS, 2)
    sizes = (days * RUNS_A_DAY, days * RUNS_A_DAY * GROWTH)
    few, many = (f"{runs * REQUESTS_A_RUN:,}" for runs in sizes)
    figures = Figures(table=Table(subject="Milliseconds, by the requests in the store"))
    for database in setting.databases:
        with (
            setting.places.empty(database) as small_target,
            setting.places.empty(database) as large_target,
            firstcause.open(small_target) as small,
            firstcause.open(large_target) as large,
        ):
            stores = {few: small, many: large}
            for (size, store), runs in zip(stores.items(), sizes, strict=True):
                indexing = _fill(store, runs, days) / (runs * REQUESTS_A_RUN)
                figures.table.put("The first query, for each request", f"{database}, {size}", indexing * 1000)
            settle_heap()
            growth = []
            for name, query in _QUESTIONS.items():
                trials = {size: _trial(store, query) for size, store in stores.items()}
                times = interleaved(trials, setting.scaled(11, 3))
                for size, time in times.items():
                    figures.table.put(name, f"{database}, {size}", time * 1000)
                growth.append(times[many] / times[few])
        figures.aim(
            f"Time at {many} requests against {few}, the worst total", database, max(growth), "at most", 2
        )
    return figures


def _trial(store: firstcause.Store, query: dict[str, Any]) -> Callable[[], float]:
    if not store.usage(**query):
        raise RuntimeError(f"nothing was found for {query}")
    return functools.partial(seconds, functools.partial(store.usage, **query))


def _fill(store: Any, runs: int, days: int) -> float:
    """Returns how long the first query took. Each day has runs of every agent and model."""
    chance = random.Random(1)
    for number in range(runs):
        began = _END - timedelta(days=number // RUNS_A_DAY % days + 0.01 + 0.98 * chance.random())
        labels = {"team": number % 3, "order": number}
        events = [{"type": "run.started", "data": {"agent": f"agent-{number % 2}", "labels": labels}}]
        provider, model = _MODELS[number % len(_MODELS)]
        for step in range(REQUESTS_A_RUN):
            usage = {"input_tokens": 2000 * (step + 1), "output_tokens": chance.randrange(500)}
            data = {"provider": provider, "model": model, "content": "ok", "usage": usage}
            events.append(
                {"type": "model.responded", "at": began + timedelta(seconds=5 * step), "data": data}
            )
        store.append(f"run-{number}", events)
    took = seconds(store.usage)
    with store.database.reading() as connection:
        # As autovacuum would in time.
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("VACUUM ANALYZE")
    return took
