"""What a diff answers. Arguments are masked, for every role."""

from typing import Any, Literal

from pydantic import Field

from firstcause.eventstore.signals import Effect
from firstcause.eventstore.stored import View

Relation = Literal["same", "equivalent", "arguments", "outcome", "moved", "only_run", "only_other"]
CallOutcome = Literal["succeeded", "failed", "rejected", "supplied", "unknown", "not_run"]
ALIKE: tuple[Relation, ...] = ("same", "equivalent")


class ComparedCall(View):
    step: int
    seq: int = Field(description="The event that holds its arguments.")
    tool_call_id: str
    tool: str
    effect: Effect
    arguments: Any = Field(description="A person's, if one changed the model's.")
    outcome: CallOutcome


class CallPair(View):
    """A call of each run, or a call that only one of them made."""

    relation: Relation = Field(description="`equivalent` calls differ only in wording or ids.")
    step: int = Field(description="Of the first run: that of its call, or else where it would have come.")
    call: ComparedCall | None
    other: ComparedCall | None
    fields: list[str] = Field(default=[], description="With `arguments`: the names of those that differ.")


class Diff(View):
    run_id: str
    other_id: str
    divergence: CallPair | None = Field(description="The first pair that differs.")
    first_write: CallPair | None = Field(
        description="The first write that took effect, or may have, in one run and not in the other."
    )
    pairs: list[CallPair]
