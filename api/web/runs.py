"""The list of runs."""

from typing import Any, NamedTuple

from sqlalchemy import Row, select
from starlette.responses import Response

from firstcause.api.local.store import LocalStore
from firstcause.api.web import filters
from firstcause.api.web.chart import chart_of
from firstcause.api.web.indexing import progress_page
from firstcause.api.web.reading import keys_of, tasks_of
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.queries import checked
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes.first_causes import INDEX as CAUSES
from firstcause.projections.indexes.registry import read_by_filters
from firstcause.projections.run.views import RunQuery, RunSummary
from firstcause.projections.tables import first_causes

RUNS_A_PAGE = 25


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
    if progress := progress_page(visit, *read_by_filters(query), CAUSES):
        return progress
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
