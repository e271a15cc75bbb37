"""Appending, reading and holding runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

from firstcause.eventstore.queries import EventQuery, Page, checked
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch
from firstcause.projections.policy import Policy
from firstcause.projections.run.views import CallState, Heartbeats, Lease, RunQuery, RunSummary, State, Status
from firstcause.recorder.store import LEASE_S, Claim, Hold

Item = TypeVar("Item")

PAGE = 200


class Log(ABC):
    policy: Policy

    @abstractmethod
    def append(
        self, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        """Stores all of the events durably, or none. Returns them, each error with its classification."""

    @abstractmethod
    def observe(self, run_id: str, events: Batch, expected_seq: int | None = None) -> list[Event]:
        """`append` for imports and telemetry: refuses to touch a guarded run."""

    @abstractmethod
    def event_page(self, query: EventQuery, after: str | None = None, limit: int = PAGE) -> Page[Event]: ...

    def events(
        self,
        run_id: str | None = None,
        step: int | None = None,
        tool_call_id: str | None = None,
        request_id: str | None = None,
        type: str | None = None,
        **more: Any,
    ) -> Iterator[Event]:
        """The events that match, lazily and in order. `more` takes the other fields of `EventQuery`."""
        query = checked(
            EventQuery,
            run_id=run_id,
            step=step,
            tool_call_id=tool_call_id,
            request_id=request_id,
            type=type,
            **more,
        )
        return each_item(lambda after: self.event_page(query, after))

    @abstractmethod
    def run_page(self, query: RunQuery, after: str | None = None, limit: int = PAGE) -> Page[RunSummary]: ...

    def runs(self, status: Status | None = None, **more: Any) -> Iterator[RunSummary]:
        """The runs that match, lazily and oldest first. `more` takes the other fields of `RunQuery`."""
        query = checked(RunQuery, status=status, **more)
        return each_item(lambda after: self.run_page(query, after))

    @abstractmethod
    def run(self, run_id: str) -> RunSummary: ...

    @abstractmethod
    def state(self, run_id: str, at_seq: int | None = None) -> State:
        """The run's state now, or just after the event `at_seq`."""

    @abstractmethod
    def call(self, run_id: str, tool_call_id: str, step: int | None = None) -> CallState: ...

    @abstractmethod
    def transcript(
        self, run_id: str, format: str = "openai", *, last_steps: int | None = None
    ) -> dict[str, Any]:
        """The request fields that hold the run's history, ready to send."""

    @abstractmethod
    def begin(self, run_id: str, events: Batch, hold: Hold) -> Lease:
        """Starts a guarded run with these events and holds it, at epoch 1. `start` is built on this."""

    @abstractmethod
    def claim(self, run_id: str, claim: Claim) -> Lease:
        """Records the decisions and holds the run, at a new epoch. `resume` is built on this."""

    @abstractmethod
    def heartbeat(self, run_id: str, epoch: int, lease_s: float = LEASE_S) -> Lease:
        """Extends a lease that was not released. Refuses with `stale_epoch` once the run is another's."""

    @abstractmethod
    def heartbeats(self, epochs: Mapping[str, int], lease_s: float | None = None) -> Heartbeats:
        """Looks at many runs, given by id with the epoch of each. With `lease_s`, extends their leases."""

    @abstractmethod
    def release(self, run_id: str, epoch: int) -> None:
        """Lets go of the run. Does nothing if it has become another's."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def each_item(read_page: Callable[[str | None], Page[Item]]) -> Iterator[Item]:
    after = None
    while True:
        page = read_page(after)
        yield from page.items
        if (after := page.next) is None:
            return
