"""Tokens and cost across runs, as a chart over time and a table."""

from starlette.responses import Response

from firstcause.api.web import filters
from firstcause.api.web.chart import usage_chart
from firstcause.api.web.indexing import progress_page
from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.projections.indexes import usage
from firstcause.projections.usage.views import LABEL

ROWS = 200
_GROUPINGS = {
    "model": "Model",
    "agent": "Agent",
    "agent,model": "Agent and model",
    "provider": "Provider",
    "day": "Day",
}


def show_usage(visit: Visit) -> Response:
    store, chosen = visit.store, filters.chosen(visit, "agent", "provider", "model")
    key, equals, value = visit.query.get("label", "").strip().partition("=")
    if equals:
        chosen["labels"] = {key: value}
    by = _grouping(visit, key, is_filter=bool(equals))
    if progress := progress_page(visit, usage.INDEX):
        return progress
    totals = store.usage(**chosen)
    rows = store.usage([LABEL + key if name == "label" else name for name in by], **chosen) if totals else []
    if "day" in by:
        rows.reverse()
    return visit.render(
        "usage",
        total=totals[0] if totals else None,
        chart=usage_chart(store, chosen) if totals else None,
        rows=rows[:ROWS],
        more=max(len(rows) - ROWS, 0),
        overlaps=bool(totals) and sum(row.requests for row in rows) > totals[0].requests,
        by=by,
        label_key=key,
        chosen=chosen,
        groupings=_GROUPINGS,
        periods=filters.CHOICES["within"],
    )


def _grouping(visit: Visit, label_key: str, *, is_filter: bool) -> list[str]:
    """A label's key with no value asks for a row for each of its values."""
    grouping = visit.query.get("by")
    if grouping and grouping not in _GROUPINGS:
        raise Refused("invalid_request", f"`by` must be one of {'; '.join(_GROUPINGS)}")
    by = ["label"] if label_key and not is_filter else []
    return by + grouping.split(",") if grouping else by or ["model"]
