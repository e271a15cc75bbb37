"""What can be asked about usage, and the answers."""

from datetime import date, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Moment, Name
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import View

KEYS = ("agent", "provider", "model", "day", "hour")
LABEL = "label:"


def _known_key(key: str) -> str:
    if key not in KEYS and not (key.startswith(LABEL) and key != LABEL):
        raise ValueError(f"{key!r} is not one of {', '.join(KEYS)} or {LABEL}KEY, as in {LABEL}team")
    return key


class UsageQuery(Frozen):
    by: list[Annotated[str, Field(max_length=512), AfterValidator(_known_key)]] = Field(
        default=[], max_length=16, description=f"Of {', '.join(KEYS)} and one {LABEL}KEY. Times are in UTC."
    )
    since: Moment | None = Field(default=None, description="Requests that ended at or after this time.")
    until: Moment | None = Field(default=None, description="Requests that ended before this time.")
    agent: Name | None = None
    provider: Name | None = None
    model: Name | None = None
    labels: dict[Name, str | int | float | bool] = {}

    def label_key(self) -> str | None:
        keys = {*self.labels, *(key.removeprefix(LABEL) for key in self.by if key not in KEYS)}
        if len(keys) > 1:
            detail = "usage is counted for each label alone, so `by` and `labels` may name one key"
            raise Refused("invalid_request", detail)
        return next(iter(keys), None)

    @property
    def fields(self) -> list[str]:
        """The fields of a row that `by` names."""
        return list(dict.fromkeys(key if key in KEYS else "label" for key in self.by))


class Spent(View):
    requests: int = Field(default=0, description="Those that were answered or failed.")
    failed_requests: int = 0
    input_tokens: int = Field(default=0, description="With those read from and written to a cache.")
    cached_tokens: int = Field(default=0, description="The input tokens that were read from a cache.")
    cache_write_tokens: int = Field(default=0, description="The input tokens that were written to one.")
    output_tokens: int = Field(default=0, description="With reasoning.")
    reasoning_tokens: int = Field(default=0, description="The output tokens that were reported as reasoning.")
    usd: float | None = Field(default=0.0, description="Null unless the cost of every request is known.")
    known_usd: float = Field(default=0.0, description="The cost of the requests whose cost is known.")
    unpriced_requests: int = Field(default=0, description="Those with no price, or that reported no usage.")


class UsageRow(Spent):
    """Its JSON has only those of its keys that `by` names."""

    agent: str | None = None
    provider: str | None = None
    model: str | None = None
    label: str | None = Field(default=None, description="The label's value. Null for the runs without it.")
    day: date | None = None
    hour: datetime | None = None

    @model_serializer(mode="wrap")
    def _with_its_keys_first(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # With a return type, the OpenAPI document would describe that in place of the fields.
        fields: dict[str, Any] = serialize(self)
        spent = {name: fields.pop(name) for name in Spent.model_fields if name in fields}
        return {name: value for name, value in fields.items() if name in self.model_fields_set} | spent


class StepUsage(Spent):
    step: int


class RunUsage(View):
    run_id: str
    total: Spent = Field(description="Of the run and all the runs below it.")
    own: Spent = Field(description="Of its steps, and of the summaries of its history.")
    steps: list[StepUsage] = Field(description="Those that asked the model, in order.")
