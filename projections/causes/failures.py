"""What the analysis knows of one call and of one error."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Action, Location
from firstcause.eventstore.stored import Event
from firstcause.projections.causes import identifiers
from firstcause.projections.classification import classify

# These names are written into `run.erased`, so they never change.
Reason = Literal[
    "declared",
    "run_cancelled",
    "torn_down",
    "same_call",
    "same_arguments",
    "same_error",
    "same_refusal",
    "bad_value",
    "same_signal",
    "fail_run",
    "newest",
]


def data_of(event: Event) -> dict[str, Any]:
    return event.data if isinstance(event.data, dict) else {}


def arguments_in(event: Event, tool_call_id: str | None) -> Any:
    """The arguments of a call, from the event that named it."""
    data = data_of(event)
    calls = (call for call in data.get("tool_calls") or () if call.get("id") == tool_call_id)
    return parsed(next(calls, data).get("arguments"))


def parsed(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        return codec.json_safe(codec.parse(arguments))
    except (ValueError, Refused):
        return arguments


@dataclass(eq=False)
class CallContent:
    """What a call asked for. How it turned out is in the run's state."""

    tool: str | None
    fingerprint: str | None
    named_seq: int
    written: Any = field(repr=False)

    @cached_property
    def arguments(self) -> Any:
        return parsed(self.written)

    @cached_property
    def identifiers(self) -> dict[str, str]:
        return identifiers.identifiers(self.arguments)

    @cached_property
    def blank_ids(self) -> dict[str, str]:
        return identifiers.blank_ids(self.arguments)

    @cached_property
    def values(self) -> set[str]:
        return identifiers.values_used(self.arguments) | self.blank_ids.keys()

    @cached_property
    def operation(self) -> tuple[str | None, str | None]:
        """The tool and, if it only dispatches by name as an MCP router does, the tool behind it."""
        return self.tool, identifiers.inner_tool(self.arguments)


@dataclass(eq=False)
class Failure:
    """One error. Reading the history fills the first group of fields, and linking the second."""

    event: Event
    step: int | None
    category: str
    action: Action
    location: Location | None = None
    message: str = ""
    wrong_fields: list[str] = field(default_factory=list)
    outcome_unknown: bool = False
    located_by_person: bool = False
    call: CallContent | None = None
    stops_run: bool = False
    turn: int = 0
    """How many model events came before it."""
    epoch: int = 0
    """How many resumes came before it."""
    successes: int = 0
    """How often its tool or provider had succeeded before it."""
    suspects: list[str] = field(default_factory=list)
    """The identifiers that it may have failed on."""
    recovered_at: int | None = None

    cause: "Failure | None" = field(default=None, repr=False)
    reason: Reason | None = None
    carried: str | None = None
    """For the reason `bad_value`: the identifier, unless it is erased."""
    planning: bool = False
    unsourced: list[str] = field(default_factory=list)

    @property
    def seq(self) -> int:
        return self.event.seq

    @property
    def recovered(self) -> bool:
        return self.recovered_at is not None

    @property
    def signal(self) -> dict[str, Any]:
        return data_of(self.event).get("error") or {}

    @property
    def on_its_values(self) -> bool:
        return self.category in ("input", "data")

    def recovered_before(self, other: "Failure") -> bool:
        return self.recovered_at is not None and self.recovered_at <= other.seq

    @cached_property
    def nature(self) -> str:
        """What went wrong, apart from the doubt about a write: a cancelled write is still cancelled."""
        if self.category != "uncertain_result" or not self.signal:
            return self.category
        return classify(self.signal, "read").category
