"""Shows the progress of an index that a page needs, while it has much to catch up with."""

from typing import Any

from starlette.responses import Response

from firstcause.api.web.visit import Visit
from firstcause.projections.indexes import consumer
from firstcause.projections.indexes.index import Index

_MOST_DIGITS = 18


def progress_page(visit: Visit, *indexes: Index[Any]) -> Response | None:
    """None once they have caught up. The page loads itself again until then."""
    wait = visit.query.get("wait", "")
    until = int(wait) if wait.isascii() and wait.isdigit() and len(wait) <= _MOST_DIGITS else None
    indexing = consumer.catch_up_for_a_while(visit.store.database, visit.store.tenant, indexes, until)
    if indexing is None:
        return None
    response = visit.render("indexing", indexing=indexing)
    response.headers["Refresh"] = f"0; url={visit.here(wait=indexing.total)}"
    return response
