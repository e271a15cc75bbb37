"""An event as readers get it."""

from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class View(BaseModel):
    """Tolerant on read: a field that a newer release added is passed over."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Event(View):
    run_id: str
    seq: int
    id: str
    type: str
    version: int = Field(default=1, description="An event of an older version is read as one of the newest.")
    step: int | None = None
    tool_call_id: str | None = None
    request_id: str | None = None
    caused_by: str | None = None
    at: datetime = Field(description="The writer's clock, or `recorded_at` if it gave none.")
    recorded_at: datetime
    recorded_by: str | None = None
    tool: str | None = None
    provider: str | None = None
    model: str | None = None
    category: str | None = None
    actor: str | None = None
    late: bool = Field(default=False, description="Sent by a worker that had lost the run.")
    erased: bool = Field(default=False, description="The content is gone, and `data` is empty.")
    facts: dict[str, Any] = Field(
        default={}, description="What projections need of the event. It outlives erasure."
    )
    data: Any = None
    hash: str


class BareEvent(NamedTuple):
    """The part of an `Event` that a fold over a whole run needs, at a fraction of the cost."""

    run_id: str
    seq: int
    id: str
    type: str
    version: int
    step: int | None
    tool_call_id: str | None
    caused_by: str | None
    late: bool
    facts: dict[str, Any]
    data: Any
    erased: bool
