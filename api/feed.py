"""The live feed."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from pydantic import Field

from firstcause.eventstore.errors import Unavailable
from firstcause.eventstore.queries import EventFilter
from firstcause.eventstore.stored import Event, View

NOW = "now"
"""In place of a cursor: the end of the feed."""
POLL_S = 0.1
_OUTAGE_S = 60


class FeedQuery(EventFilter):
    """Which events to follow."""

    content: bool = Field(default=True, description="If false, events come without it, which is quicker.")


class FeedEvent(Event):
    cursor: str = Field(description="Give it as `after` to go on with the event that follows.")


class FeedPage(View):
    items: list[FeedEvent]
    next: str = Field(description="Send it as `after`. It moves on also when nothing matched.")
    caught_up: bool = Field(description="Nothing more had committed. If false, ask again at once.")


class Tail:
    """For `for` and `async for`. Holds one page and no connection, and outlasts an outage of a minute."""

    def __init__(self, read_page: Callable[[str | None], FeedPage], after: str | None, follow: bool) -> None:
        self._read_page, self._follow = read_page, follow
        self._closed = threading.Event()
        self._take(read_page(after))

    def close(self) -> None:
        """Ends the loop, from any thread."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FeedEvent:
        while not self._ended():
            if self._waiting:
                return self._waiting.popleft()
            if not self._closed.wait(self._pause()):
                self._take(self._read())
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FeedEvent:
        import asyncio

        while not self._ended():
            if self._waiting:
                return self._waiting.popleft()
            await asyncio.sleep(self._pause())
            # The place moves only after the await, so a cancelled one loses nothing.
            self._take(await asyncio.to_thread(self._read))
        raise StopAsyncIteration

    def _ended(self) -> bool:
        return self._closed.is_set() or (self._caught_up and not self._follow and not self._waiting)

    def _pause(self) -> float:
        return POLL_S if self._caught_up or self._failing_since else 0

    def _read(self) -> FeedPage | Unavailable:
        try:
            return self._read_page(self._after)
        except Unavailable as outage:
            return outage

    def _take(self, page: FeedPage | Unavailable) -> None:
        if isinstance(page, FeedPage):
            self._waiting = deque(page.items)
            self._after, self._caught_up = page.next, page.caught_up
            self._failing_since: float | None = None
            return
        self._failing_since = self._failing_since or time.monotonic()
        if not self._follow or time.monotonic() - self._failing_since > _OUTAGE_S:
            raise page
