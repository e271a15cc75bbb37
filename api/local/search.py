"""Searching the text of events."""

import re
import time

from firstcause.api.local.base import LocalBase
from firstcause.api.local.runs import catch_up_for
from firstcause.api.pages import PAGE
from firstcause.eventstore.queries import check_limit
from firstcause.projections.indexes import consumer, search
from firstcause.projections.indexes.search.queries import Search
from firstcause.projections.search import Indexing, SearchPage, SearchQuery

INDEXING_S = 1.0
# It names the end of the feed when the search began, so that writers cannot keep the search from starting.
_CATCHING_UP = re.compile(r"indexing\.([0-9]{1,18})")


def search_page(
    store: LocalBase, query: SearchQuery, after: str | None = None, limit: int = PAGE
) -> SearchPage:
    check_limit(limit)
    until = None
    if catching_up := _CATCHING_UP.fullmatch(after or ""):
        until, after = int(catching_up[1]), None
    database, tenant = store.database, store.tenant
    pauses_at = time.monotonic() + INDEXING_S
    for _, reached, end in consumer.batches(database, tenant, search.INDEX, until):
        if after is None and reached < end and time.monotonic() >= pauses_at:
            return SearchPage(items=[], next=f"indexing.{end}", indexing=Indexing(done=reached, total=end))
    not_saved = catch_up_for(store, query)
    with database.snapshot() as connection:
        unsaved = consumer.unsaved(connection, tenant, search.INDEX)
        return Search(database.now, tenant, query, not_saved).page(connection, unsaved, after, limit)
