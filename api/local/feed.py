"""The live feed."""

import re
from typing import Any

from firstcause.api.feed import NOW, FeedEvent, FeedPage, FeedQuery
from firstcause.api.local.base import LocalBase
from firstcause.api.pages import PAGE
from firstcause.eventstore import bodies, feed
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import check_limit
from firstcause.eventstore.records import Record, content_of, to_event
from firstcause.projections.secrets.redaction import mask

_PAGE_BYTES = 4 * 2**20


def feed_page(store: LocalBase, query: FeedQuery, after: str | None = None, limit: int = PAGE) -> FeedPage:
    check_limit(limit)
    if after == NOW:
        return FeedPage(items=[], next=str(feed.sequence(store.database, store.tenant)), caught_up=True)
    with store.database.reading() as connection:
        end = feed.end_of(connection, store.tenant)
    place = _position(after, end)
    # A reader who is far behind has no use for the newest events yet.
    if current := end - place <= limit:
        end = feed.sequence(store.database, store.tenant)
    if place == end:
        return FeedPage(items=[], next=str(end), caught_up=True)
    with store.database.reading() as connection:
        filters = query.model_dump(exclude={"content"}, exclude_none=True)
        found, reached = feed.read(connection, store.tenant, filters, place, end, limit)
    items, room = [], _PAGE_BYTES
    for position, record in found:
        data, size = content_of(record) if query.content else _without_content(record)
        event = to_event(record, mask(data), erased=size is None)
        items.append(FeedEvent(**vars(event), cursor=str(position)))
        if (room := room - (size or 0)) < 0:
            reached = position
            break
    return FeedPage(items=items, next=str(reached), caught_up=current and reached == end)


def _without_content(record: Record) -> tuple[Any, int | None]:
    return {}, None if bodies.salt_of(record.content) is None else 0


def _position(cursor: str | None, end: int) -> int:
    if cursor is None:
        return 0
    if not re.fullmatch("[0-9]{1,18}", str(cursor)) or int(cursor) > end:
        raise Refused("invalid_request", f"after: expected the cursor of an event of this feed, or {NOW}")
    return int(cursor)
