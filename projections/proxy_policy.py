"""The policy's `[mcp.NAME]` tables: how the MCP proxy of that name guards its server's tools."""

from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from firstcause.eventstore.events import Writes
from firstcause.eventstore.signals import Effect, Frozen

_Text = Annotated[str, Field(min_length=1)]
_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Values = Annotated[list[StrictBool | _Number | str], Field(min_length=1)]
_YEAR_S = 365 * 86400


class Condition(Frozen):
    """Holds for a call whose argument passes any of the tests that are given."""

    argument: _Text = Field(description="A name, or a path such as `payment.cents`.")
    above: _Number | None = None
    below: _Number | None = None
    one_of: _Values | None = None
    not_one_of: _Values | None = None

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if self.model_fields_set == {"argument"}:
            raise ValueError("a condition needs one of above, below, one_of, not_one_of")
        return self


class ProxyReceipt(Frozen):
    """A read tool that says whether a write took effect."""

    tool: _Text
    settle_s: Annotated[_Number, Field(ge=0, le=_YEAR_S)]
    arguments: dict[str, Any] = Field(
        default={"operation_id": "$operation_id"},
        description="`$operation_id` stands for the write's, and `$NAME` for its argument of that name.",
    )
    field: _Text | None = Field(default=None, description="The path of the answer within the result.")
    applied: _Values = [True]
    not_applied: _Values = [False]

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if set(self.applied) & set(self.not_applied):
            raise ValueError("no answer can mean both applied and not_applied")
        return self


class ProxyTool(Frozen):
    effect: Effect | None = None
    needs_approval: StrictBool | None = None
    needs_approval_if: list[Condition] = []
    key: Annotated[list[_Text], Field(min_length=1)] | None = None
    repeatable: StrictBool = False
    writes: Writes | None = None
    undone_by: list[_Text] | None = None
    receipt: ProxyReceipt | None = None
    may_be_unlisted: StrictBool = False

    @field_validator("needs_approval_if", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.effect == "read" and self.describes_a_write:
            raise ValueError(
                "key, repeatable, writes, undone_by and receipt are for writes, and its effect is read"
            )
        if self.needs_approval is not None and self.needs_approval_if:
            raise ValueError("give needs_approval or needs_approval_if, and not both")
        if self.key and self.repeatable:
            raise ValueError("a repeatable write is compared with no other, so it has no key")
        return self

    @property
    def describes_a_write(self) -> bool:
        return bool(self.key or self.repeatable or self.writes or self.undone_by or self.receipt)


class ProxyPolicy(Frozen):
    repeat_window_s: Annotated[_Number, Field(gt=0, le=100 * _YEAR_S)] = 3600.0
    hold_s: Annotated[_Number, Field(ge=0, le=86400)] = 30.0
    lease_s: Annotated[_Number, Field(gt=0, le=3600)] = 10.0
    writes_need_approval: StrictBool = False
    tools: dict[str, ProxyTool] = {}
