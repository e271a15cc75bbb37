"""Audit queries and console pages in a large store, against a store of a hundredth of its size.

The small store is 1,000 appended runs of 50 events. The large one adds 99 copies of their rows, made in SQL
with other ids and times. A query reads its first page of 50, and a console page comes over HTTP. Each has
been asked once before, so what it reads is in memory. The copies overlap in time, so a list of runs by
category has more runs to check in the large store.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks import work
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds, settle_heap
from benchmarks.large_stores import RUN_EVENTS, RUNS, build, large_store
from firstcause.api.web.sessions import TokenSessions
from firstcause.eventstore.queries import EventQuery
from firstcause.projections.run.views import RunQuery
from tests.support.service import Service, http_client

COPIES = 100
_PAGE = 50


def measure(setting: Setting) -> Figures:
    sizes = (1, setting.scaled(COPIES, 2))
    build(setting.databases, sizes)
    few, many = (f"{copies * RUNS * RUN_EVENTS:,}" for copies in sizes)
    figures = Figures(table=Table(subject="Milliseconds, by the events in the store"))
    for database in setting.databases:
        growth = {}
        with _questions(database, sizes[0]) as small, _questions(database, sizes[1]) as large:
            settle_heap()
            for name in small:
                asked = {few: small[name], many: large[name]}
                trials = {size: functools.partial(seconds, ask) for size, ask in asked.items()}
                times = interleaved(trials, setting.scaled(11, 3))
                for size, time in times.items():
                    figures.table.put(name, f"{database}, {size}", time * 1000)
                growth[name] = times[many] / times[few]
        measure = f"Time at {many} events against {few}, the worst query or page"
        figures.aim(measure, database, max(growth.values()), "at most", 2)
    return figures


@contextmanager
def _questions(database: str, copies: int) -> Iterator[dict[str, Callable[[], object]]]:
    """Each gives the same number of items in both stores, and has been asked once."""
    with (
        large_store(database, copies) as target,
        Service(target) as service,
        http_client(service.url) as http,
    ):
        store, sessions = service.local, TokenSessions(service.local.database)
        http.cookies[sessions.cookie] = sessions.begin(service.token())
        since = store.run("run-500").started_at
        call_id = work.some_steps(1, 500 * 11)[0].call_id
        events = {
            "run_id": "run-500",
            "step": 7,
            "tool_call_id": call_id,
            "request_id": "req-500-3",
            "type": "tool.failed",
            "tool": "update_booking",
            "provider": "openai",
            "model": "gpt-4o",
            "category": "permission",
            "actor": "ops",
            "since": since,
        }
        runs = {
            "status": "cancelled",
            "agent": "airline",
            "tool": "search",
            "category": "permission",
            "labels": {"customer": "customer-3"},
            "needs_person": True,
            "since": since,
        }
        cause = store.first_causes()[0].fingerprint
        pages = {
            "runs": "",
            "runs, by status": "?status=cancelled",
            "search": "search?q=req-500-0",
            "a run": "run?id=run-500",
            "an event": "event?run=run-500&seq=20",
            "the tree of a run": "tree?id=run-500",
            "inbox": "inbox",
            "a call": "call?run=run-501&call=last-501&step=11",
            "causes": "causes",
            "a cause": f"cause?id={cause}",
        }

        def listed(read_page: Callable, query: object) -> None:
            if not read_page(query, None, _PAGE).items:
                raise RuntimeError(f"nothing was found for {query}")

        def shown(path: str) -> None:
            http.get(f"/ui/{path}", follow_redirects=True).raise_for_status()

        questions: dict[str, Callable[[], object]] = {}
        for kind, read_page, model, filters in (
            ("Events", store.event_page, EventQuery, events),
            ("Runs", store.run_page, RunQuery, runs),
        ):
            for name, value in filters.items():
                questions[f"{kind} by `{name}`"] = functools.partial(
                    listed, read_page, model(**{name: value})
                )
        questions |= {f"Page: {name}": functools.partial(shown, path) for name, path in pages.items()}
        for ask in questions.values():
            ask()
        yield questions
