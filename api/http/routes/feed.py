"""The live feed, as pages and as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

from anyio import to_thread
from fastapi import Query, Request
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic import Field

from firstcause.api.access.caller import Caller
from firstcause.api.feed import NOW, POLL_S, FeedEvent, FeedPage, FeedQuery
from firstcause.api.http.routing import Permitted, new_router, serves
from firstcause.api.pages import PAGE, Limit
from firstcause.api.store import Store
from firstcause.eventstore.errors import Refused, Unavailable

router = new_router()

_KEEP_ALIVE_S = 15
_RETRY_S = 1
_STILL_OPEN = format_sse_event(comment="open")
# JSON allows these unescaped, and many clients' line readers break at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_LAST_EVENT_ID = {
    "name": "Last-Event-ID",
    "in": "header",
    "description": "The `id` of the last event received. It goes before `after`.",
    "schema": {"type": "string", "pattern": "^[0-9]*$"},
}


class FeedStart(FeedQuery):
    after: str | None = Field(
        default=None,
        description="An event's `cursor`, or `now`. Without it, the feed begins at its first event.",
    )


class TailQuery(FeedStart):
    follow: bool = Field(default=True, description="If false, the stream ends once it has caught up.")


class FeedPageQuery(FeedStart):
    limit: Limit = PAGE


@serves(router, Store.feed_page)
async def get_feed_page(
    request: Request, caller: Permitted, query: Annotated[FeedPageQuery, Query()]
) -> FeedPage:
    """The next events of the feed, for a client that would rather poll than stream."""
    return await _read(request, caller, query, query.after, query.limit)


@serves(router, Store.tail, response_class=StreamingResponse, openapi_extra={"parameters": [_LAST_EVENT_ID]})
async def tail(
    request: Request, caller: Permitted, query: Annotated[TailQuery, Query()]
) -> EventSourceResponse:
    """Every committed event once, in each run's order. `data` is a FeedEvent, and `id` its cursor."""
    after = request.headers.get("last-event-id") or query.after
    page = await _read(request, caller, query, after)
    # With this id, a client that reconnects before its first event misses none.
    opening = format_sse_event(id=page.next) if after == NOW else _STILL_OPEN
    return EventSourceResponse(
        _stream(request, caller, query, page, opening), headers={"X-Accel-Buffering": "no"}
    )


async def _read(
    request: Request, caller: Caller, query: FeedQuery, after: str | None, limit: int = PAGE
) -> FeedPage:
    filters = FeedQuery(**query.model_dump(include=set(FeedQuery.model_fields)))
    threads = request.app.state.feed_threads
    return await to_thread.run_sync(caller.store.feed_page, filters, after, limit, limiter=threads)


async def _stream(
    request: Request, caller: Caller, query: TailQuery, page: FeedPage, opening: bytes
) -> AsyncIterator[bytes]:
    """Reads a page only when the one before has been sent, so a slow reader costs one page of memory."""
    state = request.app.state
    with state.metrics.open_tail(caller.token.tenant):
        yield opening + b"".join(map(_message, page.items))
        sent = time.monotonic()
        # One that is to end when it has caught up goes on through a shutdown, or it would look whole.
        while not (state.stopping.is_set() if query.follow else page.caught_up):
            await asyncio.sleep(POLL_S if page.caught_up else 0)
            try:
                newer = await _read(request, caller, query, page.next)
                # Checked after the read, so that nothing committed after a revocation is sent.
                await state.authenticator.check(request.scope)
            except Refused as refusal:
                yield format_sse_event(comment=refusal.code)
                return
            except Unavailable:
                yield format_sse_event(comment="unavailable")
                await asyncio.sleep(_RETRY_S)
                continue
            page = newer
            if page.items or time.monotonic() - sent > _KEEP_ALIVE_S:
                yield b"".join(map(_message, page.items)) or _STILL_OPEN
                sent = time.monotonic()


def _message(event: FeedEvent) -> bytes:
    text = event.model_dump_json()
    data = format_sse_event(data_str=text if text.isascii() else text.translate(_LINE_BREAKS))
    # FastAPI would put the id last, where a client that acts on the `data` line has not yet seen it.
    return format_sse_event(id=event.cursor).removesuffix(b"\n") + data
