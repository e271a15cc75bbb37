"""Reading a long answer page by page."""

from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

from pydantic import Field

from firstcause.eventstore.queries import MAX_PAGE, Page

Item = TypeVar("Item")
After = Annotated[str | None, Field(description="The `next` of the page before.")]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE)]

PAGE = 200
LISTED = 50
"""How many first causes, or runs of one, are listed by default."""


def each_item(read_page: Callable[[str | None], Page[Item]]) -> Iterator[Item]:
    after = None
    while True:
        page = read_page(after)
        yield from page.items
        if (after := page.next) is None:
            return
