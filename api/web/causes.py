"""First causes across runs, and the runs of each."""

from starlette.responses import Response

from firstcause.api.web import filters
from firstcause.api.web.indexing import progress_page
from firstcause.api.web.reading import summaries_of
from firstcause.api.web.runs import RUNS_A_PAGE, listed
from firstcause.api.web.visit import Visit, redirect
from firstcause.projections.indexes import first_causes

GROUPS = 50


def list_causes(visit: Visit) -> Response:
    if address := filters.with_one_time(visit):
        return redirect(address)
    chosen = filters.chosen(visit, "agent", "tool", "category")
    if progress := progress_page(visit, first_causes.INDEX):
        return progress
    groups = visit.store.first_causes(limit=GROUPS + 1, **chosen)
    scope = {name: visit.query.get(name) for name in ("agent", "within", "since", "until")}
    return visit.render(
        "causes",
        groups=groups[:GROUPS],
        more=len(groups) > GROUPS,
        chosen=chosen,
        choices=filters.CHOICES,
        scope=scope,
    )


def show_cause(visit: Visit) -> Response:
    store, fingerprint, chosen = visit.store, visit.text("id"), filters.chosen(visit, "agent")
    groups = store.first_causes(fingerprint=fingerprint, limit=1, **chosen)
    recovered = bool(visit.query.get("recovered"))
    after = visit.query.get("after") or None
    page = store.cause_runs(fingerprint, after=after, limit=RUNS_A_PAGE, recovered=recovered, **chosen)
    with store.database.reading() as connection:
        summaries = summaries_of(connection, store, [each.run_id for each in page.items])
    return visit.render(
        "cause",
        200 if groups or page.items else 404,
        group=groups[0] if groups else None,
        rows=listed(store, list(summaries.values())),
        after=page.next,
        recovered=recovered,
        chosen=chosen,
    )
