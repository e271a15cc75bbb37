"""The list of runs, and the search by id."""

from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Row, select
from starlette.responses import Response

from firstcause.api.local.store import LocalStore
from firstcause.api.web import filters
from firstcause.api.web.chart import chart_of
from firstcause.api.web.links import run_url, url
from firstcause.api.web.reading import keys_of, tasks_of
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery, checked
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections.run.views import RunQuery, RunSummary
from firstcause.projections.tables import first_causes

RUNS_A_PAGE = 25
_EVENTS_FOUND = 100


class Listed(NamedTuple):
    run: RunSummary
    task: str
    cause: Row[Any] | None


def list_runs(visit: Visit) -> Response:
    if address := filters.with_one_time(visit):
        return redirect(address)
    chosen = filters.chosen(visit, "status", "agent", "tool", "category", "parent_id", "with_first_cause")
    if (status := chosen.get("status")) in filters.STANDINGS:
        chosen[status] = True
        del chosen["status"]
    query = checked(RunQuery, newest_first=True, **chosen)
    page = visit.store.run_page(query, visit.query.get("after") or None, RUNS_A_PAGE)
    # The chart brings the index of causes up to date, so it is read before the rows.
    chart = chart_of(visit.store, chosen)
    rows = listed(visit.store, page.items)
    return visit.render(
        "runs", rows=rows, after=page.next, chart=chart, chosen=chosen, choices=filters.CHOICES
    )


def listed(store: LocalStore, summaries: list[RunSummary]) -> list[Listed]:
    same_run = (first_causes.c.run_id == runs.c.run_id) & (first_causes.c.run_no == runs.c.run_no)
    ids = [run.run_id for run in summaries if run.errors]
    indexed = select(first_causes).join(runs, same_run)
    indexed = indexed.where(runs.c.tenant == store.tenant, runs.c.run_id.in_(ids))
    with store.database.reading() as connection:
        causes = {row.run_id: row for row in connection.execute(indexed) if row.fingerprint}
        tasks = tasks_of(
            connection, store.tenant, keys_of(connection, store, [run.run_id for run in summaries])
        )
    return [Listed(run, tasks.get(run.run_id, ""), causes.get(run.run_id)) for run in summaries]


def search(visit: Visit) -> Response:
    typed = visit.query.get("q", "")
    if not typed:
        return redirect(url())
    found: dict[tuple[str, int | None], Event] = {}
    more = False
    for wanted in dict.fromkeys((typed, typed.strip())):
        # What cannot be an id finds nothing.
        with suppress(Refused):
            return redirect(run_url(visit.store.run(wanted).run_id))
        for name in ("request_id", "tool_call_id"):
            with suppress(Refused):
                page = visit.store.event_page(checked(EventQuery, **{name: wanted}), limit=_EVENTS_FOUND)
                more = more or page.next is not None
                for event in page.items:
                    found.setdefault((event.run_id, event.step), event)
    events = list(found.values())
    if len(events) == 1 and not more:
        return redirect(run_url(events[0].run_id, events[0].seq))
    return visit.render("search", 200 if events else 404, typed=typed, events=events, more=more)
