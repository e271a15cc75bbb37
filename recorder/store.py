"""All that the recorder needs of a store, and what it sends to take a run."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, NamedTuple, Protocol, cast

from pydantic import Field

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import (
    OWN_INSTRUCTIONS,
    Budget,
    Count,
    DecisionRecordedData,
    Moment,
    Name,
    ToolSpec,
    new_event_id,
)
from firstcause.eventstore.queries import EventQuery, Page
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch
from firstcause.projections.policy import Policy
from firstcause.projections.run.views import CallState, Heartbeats, Lease, ReadyRun, RunSummary, State, Status

LEASE_S = 15.0
LONGEST_LEASE_S = 86_400
MOST_CRASHES = 3
"""A run whose worker has died so often, with no progress in between, waits for a person."""
LeaseSeconds = Annotated[float, Field(gt=0, le=LONGEST_LEASE_S)]


class Decision(DecisionRecordedData):
    tool_call_id: Name
    step: Count | None = None

    @property
    def event(self) -> dict[str, Any]:
        data = {name: value for name, value in self if name in self.model_fields_set}
        call = {name: data.pop(name, None) for name in ("tool_call_id", "step")}
        return {"type": "decision.recorded", **call, "data": data}


class LeaseTerms(Frozen):
    worker: Name | None = None
    lease_s: LeaseSeconds = LEASE_S


class CallStart(Frozen):
    tool_call_id: Name
    operation_id: Name | None = None

    @property
    def event(self) -> dict[str, Any]:
        data = {"operation_id": self.operation_id} if self.operation_id else {}
        return {"type": "tool.started", "tool_call_id": self.tool_call_id, "data": data}


class Claim(LeaseTerms):
    """A request to take a run over. All of it is stored, or none."""

    id: Name = Field(default_factory=new_event_id, description="Send the same id again after a lost reply.")
    decisions: list[Decision] = []
    message: Any = Field(default=None, description="The user's next message. It decides nothing.")
    message_id: Name | None = Field(
        default=None, description="The message's event id. A known id is a retry, and a new id a new message."
    )
    with_message: list[Any] = Field(
        default=[], description="Events of your own, stored just before the message if it is new."
    )
    reopen: bool = Field(
        default=True,
        description="Go on although the run was cancelled or is past its deadline. "
        "Send false from a job that may be delivered again.",
    )
    take_over: bool = Field(default=False, description="Take the run from a worker whose lease still runs.")
    tools: list[ToolSpec] = []
    deadline: Moment | None = None
    budget: Budget | None = Field(default=None, description="For a run that has none.")
    system: Any = Field(default=None, description="For a run that `send` began, before its first message.")
    if_ready: bool = Field(default=False, description="Refuse unless the run has work for a worker now.")
    shares_worker: bool = Field(
        default=False, description="With `if_ready`: refuse a run that must have a worker to itself."
    )
    own_instructions: bool = Field(default=False, description=OWN_INSTRUCTIONS)
    takes_queued: bool = Field(default=True, description="Add the queued message whose turn has come.")
    expected_seq: Count | None = Field(default=None, description="Refuse unless the run ends at this seq.")
    start: CallStart | None = Field(default=None, description="A call to start at the new epoch.")


def moment_of(deadline: datetime | timedelta | str | None) -> datetime | str | None:
    if isinstance(deadline, int | float):
        raise Refused(
            "invalid_request", "deadline: expected a time with its zone or a timedelta, not a number"
        )
    return datetime.now(UTC) + deadline if isinstance(deadline, timedelta) else deadline


class RunStore(Protocol):
    """The part of `Store` that the recorder calls. Each method is described there."""

    policy: Policy

    def append(
        self, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]: ...

    def event_page(self, query: EventQuery, after: str | None = None, limit: int = ...) -> Page[Event]: ...

    def events(
        self,
        run_id: str | None = None,
        step: int | None = None,
        tool_call_id: str | None = None,
        request_id: str | None = None,
        type: str | None = None,
        **more: Any,
    ) -> Iterator[Event]: ...

    def runs(self, status: Status | None = None, **more: Any) -> Iterator[RunSummary]: ...

    def run(self, run_id: str) -> RunSummary: ...

    def state(self, run_id: str, at_seq: int | None = None) -> State: ...

    def call(self, run_id: str, tool_call_id: str, step: int | None = None) -> CallState: ...

    def transcript(
        self, run_id: str, format: str = "openai", *, last_steps: int | None = None
    ) -> dict[str, Any]: ...

    def begin(self, run_id: str, events: Batch, terms: LeaseTerms) -> Lease: ...

    def claim(self, run_id: str, claim: Claim) -> Lease: ...

    def heartbeat(self, run_id: str, epoch: int, lease_s: float = LEASE_S) -> Lease: ...

    def heartbeats(self, epochs: Mapping[str, int], lease_s: float | None = None) -> Heartbeats: ...

    def release(self, run_id: str, epoch: int) -> None: ...

    def park(self, run_id: str, epoch: int, wait_s: float | None = None) -> None: ...

    def ready_runs(self, agents: Sequence[str], limit: int = ...) -> list[ReadyRun]: ...


class AppendRequest(NamedTuple):
    run_id: str
    events: Batch
    expected_seq: int | None
    epoch: int | None


class SharingStore(Protocol):
    """A store that can make many runs' appends in one commit."""

    def try_appends(self, requests: Sequence[AppendRequest]) -> list[list[Event] | None]:
        """For each, what `append` returns, or None if it must be sent again with `append`."""


class _AsyncStore(Protocol):
    @property
    def sync(self) -> RunStore: ...


AnyStore = RunStore | _AsyncStore


def blocking_store(store: AnyStore) -> RunStore:
    blocking = getattr(store, "sync", store)
    if not hasattr(blocking, "claim"):
        given = type(store).__name__
        raise TypeError(f"expected an open store, such as firstcause.open(path), not {given}")
    return cast(RunStore, blocking)
