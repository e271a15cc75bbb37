"""What auditors can ask for, and the pages in which the answers come."""

import base64
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused, describe
from firstcause.eventstore.events import Count, Moment, Name
from firstcause.eventstore.records import MAX_SEQ
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import View

MAX_PAGE = 1000

Item = TypeVar("Item")
Model = TypeVar("Model", bound=BaseModel)
Seq = Annotated[int, Field(ge=0, le=MAX_SEQ)]


class Page(View, Generic[Item]):
    items: list[Item]
    next: str | None = Field(
        default=None, description="Send it as `after` for the next page; null on the last."
    )


class EventFilter(Frozen):
    run_id: Name | None = None
    step: Annotated[Count, Field(strict=False)] | None = None
    tool_call_id: Name | None = None
    request_id: Name | None = None
    type: Name | None = None
    tool: Name | None = None
    provider: Name | None = None
    model: Name | None = None
    category: Name | None = None
    actor: Name | None = None


class EventQuery(EventFilter):
    """Events come run by run, each in order. A query by time across runs gives them in order of time."""

    since: Moment | None = Field(default=None, description="Happened at or after this time.")
    until: Moment | None = Field(default=None, description="Happened before this time.")
    recorded: bool = Field(
        default=False, description="`since` and `until` are about `recorded_at`, which no writer can choose."
    )
    after_seq: Seq | None = Field(default=None, description="With `run_id`: only later events.")
    last: Annotated[int, Field(ge=1, le=MAX_SEQ)] | None = Field(
        default=None, description="With `run_id`: only the newest so many that match, still in order."
    )
    exact: bool = Field(default=False, description="Content as stored, with credential shapes not masked.")
    restricted: bool = Field(default=False, description="With errors' stack and body. The read is recorded.")


def checked(model: type[Model], /, **fields: Any) -> Model:
    """A request's arguments as a model, or a refusal that names the wrong one."""
    try:
        return model(**fields)
    except ValidationError as error:
        raise Refused("invalid_request", describe(error)) from None


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise Refused("invalid_request", f"limit: a page holds 1 to {MAX_PAGE} items")


def to_cursor(run_id: str, seq: int = 0) -> str:
    """Names the last item that the reader has. Row numbers would tell of other tenants' traffic."""
    return base64.urlsafe_b64encode(codec.dumps([run_id, seq])).decode().rstrip("=")


def from_cursor(cursor: str) -> tuple[str, int]:
    try:
        place: tuple[str, int] = TypeAdapter(tuple[Name, Seq]).validate_json(
            base64.urlsafe_b64decode(cursor + "==")
        )
    except ValueError:
        raise bad_cursor() from None
    return place


def bad_cursor() -> Refused:
    return Refused("invalid_request", "after: not the `next` of an earlier page")
