"""What a search asks, and what it finds."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from firstcause.eventstore.events import Name
from firstcause.eventstore.queries import Page
from firstcause.eventstore.stored import View
from firstcause.projections.run.views import RunQuery

MAX_TEXT = 1000


class SearchQuery(RunQuery):
    """The filters choose the runs to look in. Hits come run by run, as the runs were stored."""

    text: Annotated[str, Field(max_length=MAX_TEXT, description="Words. Never query syntax.")]
    phrase: bool = Field(default=False, description="The words must follow each other, in this order.")
    run_id: Name | None = Field(default=None, description="Only in this run.")
    is_id: bool = Field(default=False, description="The text is the whole id of an event or an operation.")

    @property
    def filters(self) -> RunQuery:
        return RunQuery(**{name: getattr(self, name) for name in RunQuery.model_fields})


class Hit(View):
    """An event that holds the text."""

    run_id: str
    seq: int
    type: str
    step: int | None
    tool_call_id: str | None
    tool: str | None
    at: datetime
    snippet: str = Field(description="Plain, masked text around the event's first match.")
    match: tuple[int, int] = Field(description="Where that match starts and ends in it, in code points.")


class Indexing(View):
    """How far the index has come, in events."""

    done: int
    total: int


class SearchPage(Page[Hit]):
    """A page may be short or empty and still have a `next`, since each takes only a few seconds."""

    indexing: Indexing | None = Field(default=None, description="Set while the index is catching up.")
