"""Searching the text of events."""

import re

from firstcause.api.local.base import LocalBase
from firstcause.api.local.runs import catch_up_for
from firstcause.api.pages import PAGE
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import check_limit
from firstcause.projections.indexes import consumer, search
from firstcause.projections.indexes.registry import read_by_filters
from firstcause.projections.indexes.search.queries import Search
from firstcause.projections.search import SearchPage, SearchQuery
from firstcause.projections.secrets.redaction import mask

# It names the end of the feed when the search began, so that writers cannot keep the search from starting.
_CATCHING_UP = re.compile(r"indexing\.([0-9]{1,18})")


def search_page(
    store: LocalBase, query: SearchQuery, after: str | None = None, limit: int = PAGE
) -> SearchPage:
    check_limit(limit)
    if mask(query.labels) != query.labels:
        raise Refused("invalid_request", "a label looks like a credential, and no search confirms one")
    database, tenant = store.database, store.tenant
    catching_up = _CATCHING_UP.fullmatch(after or "")
    if after is None or catching_up:
        until, after = int(catching_up[1]) if catching_up else None, None
        indexes = [*read_by_filters(query), search.INDEX]
        if indexing := consumer.catch_up_for_a_while(database, tenant, indexes, until):
            return SearchPage(items=[], next=f"indexing.{indexing.total}", indexing=indexing)
    else:
        consumer.catch_up(database, tenant, search.INDEX)
    not_saved = catch_up_for(store, query)
    with database.snapshot() as connection:
        unsaved = consumer.unsaved(connection, tenant, search.INDEX)
        return Search(database.now, tenant, query, not_saved).page(connection, unsaved, after, limit)
