"""The store, and the one declaration of each of its operations.

An abstract operation is implemented in `api/local`, and a remote store sends it to its route. A method with a
body is made of the others, so it works on either store as it stands.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from types import TracebackType
from typing import Annotated, Any, Literal, Self, Unpack

from pydantic import Field, GetPydanticSchema, StrictInt

from firstcause.api import waiting
from firstcause.api.feed import FeedPage, FeedQuery, Tail
from firstcause.api.operations import operation
from firstcause.api.pages import LISTED, PAGE, After, Limit, each_item
from firstcause.api.receipts import Outcome, record_receipt
from firstcause.api.seals import SealOrPath, load_seal
from firstcause.eventstore.codec import json_safe
from firstcause.eventstore.events import (
    Attempt,
    Budget,
    Count,
    Name,
    RunLabelledData,
    RunReopenedData,
    Verdict,
)
from firstcause.eventstore.queries import EventQuery, Page, checked
from firstcause.eventstore.signals import Action, Category, Location
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.views import (
    CauseBucket,
    CauseGroup,
    CauseQuery,
    CauseRun,
    CauseRunQuery,
    Causes,
    ChartQuery,
)
from firstcause.projections.diff.views import Diff
from firstcause.projections.drafts import Batch, present
from firstcause.projections.policy import Policy
from firstcause.projections.proof.views import (
    EraseRequest,
    Erasure,
    ExportQuery,
    Justified,
    Rebuilt,
    Restored,
    Seal,
    SealQuery,
    Verification,
)
from firstcause.projections.providers import FORMATS
from firstcause.projections.run.views import (
    Backlog,
    CallState,
    Clock,
    DigestKey,
    Fork,
    ForkRequest,
    Heartbeats,
    Lease,
    ReadyRun,
    RunQuery,
    RunSummary,
    State,
    Status,
)
from firstcause.projections.search import Hit, SearchPage, SearchQuery
from firstcause.projections.usage.views import RunUsage, UsageQuery, UsageRow
from firstcause.recorder.context import is_inside_a_call_on
from firstcause.recorder.held_run import close_all
from firstcause.recorder.opening import Decisions, Opener, Options, StartOptions
from firstcause.recorder.run import Run
from firstcause.recorder.store import LEASE_S, Claim, Decision, LeaseSeconds, LeaseTerms, moment_of

# To a type checker these are plain types. The rest is what a server checks and describes.
ExpectedSeq = Annotated[StrictInt | None, Field(description="Refuse unless the run ends at this seq.")]
HeldEpoch = Annotated[StrictInt | None, Field(description="That of the lease, while the run is held.")]
Format = Annotated[str, GetPydanticSchema(lambda _, schema_of: schema_of(Literal[FORMATS]))]

OnProgress = Callable[[int, int | None], None]
"""Gets how much is done and, if known, how much there is."""


def _within_the_lease(arguments: Mapping[str, Any]) -> float:
    """A heartbeat that got no answer is sent again while the lease still runs."""
    lease_s = arguments["lease_s"]
    return 2 if lease_s is None else max(checked(LeaseTerms, lease_s=lease_s).lease_s / 3, 2)


class Store(ABC):
    """Thread-safe, and a context manager. Closing it releases the runs that it holds."""

    policy: Policy

    # Recording a run

    def start(self, run_id: str | None = None, **options: Unpack[StartOptions]) -> Run:
        """Begins a run and holds it. Refuses an id that is taken."""
        return Run(Opener(self, run_id, options).start())

    def resume(
        self, run_id: str, decisions: Decisions = (), take_over: bool = False, **options: Unpack[Options]
    ) -> Run:
        """Holds a run that exists, even a cancelled one.

        The `decisions` are recorded first. If the run cannot go on with them, none of them is stored.
        `take_over` does not wait for the lease of a worker that is known to be dead.
        """
        return Run(Opener(self, run_id, options, known=Options).resume(decisions, take_over))

    def start_or_resume(
        self, run_id: str, decisions: Decisions = (), take_over: bool = False, **options: Unpack[StartOptions]
    ) -> Run:
        """Starts the run if it is new, and otherwise resumes it.

        It is safe to call any number of times. `system`, and a `message` without its id, count only when the
        run begins. Raises `Paused` while the run waits for a decision, and `Cancelled` until a cancellation
        is undone. A completed run comes back with `was_complete` set and nothing to do.
        """
        return Run(Opener(self, run_id, options).start_or_resume(decisions, take_over))

    # Working with a `Worker`

    @operation("POST /v1/runs/{run_id}/messages", "write", "appending", request="Message")
    @abstractmethod
    def send(
        self,
        run_id: str,
        message: Any,
        *,
        agent: Name | None = None,
        message_id: Name | None = None,
        labels: Mapping[Name, str | int | float | bool] | None = None,
        budget: Budget | None = None,
    ) -> Event:
        """Stores a user's message for a worker to answer. With `agent`, starts the run if need be.

        A known `message_id` stores nothing. `labels` and `budget` count only at the start.
        """

    def wait(self, run_id: str, timeout: float | None = None) -> State:
        """Waits until every message is answered, or the run needs a person or has stopped.

        Returns the state, with the last answer in `output`. Raises `TimeoutError` after `timeout` seconds.
        """
        looks = waiting.looks(self, run_id, timeout)
        while not isinstance(seen := next(looks), State):
            time.sleep(seen)
        return seen

    @operation("POST /v1/ready", "read", "leases", request="Agents", resend_is_safe=True)
    @abstractmethod
    def ready_runs(self, agents: Sequence[Name], limit: Limit = LISTED) -> list[ReadyRun]:
        """The runs of these agents that a worker could take now, the longest wait first."""

    @operation("GET /v1/backlog", "read", "reading", route_name="get_backlog")
    @abstractmethod
    def backlog(self) -> Backlog:
        """Counts the runs that wait for a worker, and the calls that wait for a person."""

    # Appending

    # Whoever may append at all may intervene. Each event then needs the permission of its type.
    @operation(
        "POST /v1/runs/{run_id}/events", "intervene", "appending", request="Batch", resend_is_safe=True
    )
    @abstractmethod
    def append(
        self, run_id: str, events: Batch, expected_seq: ExpectedSeq = None, epoch: HeldEpoch = None
    ) -> list[Event]:
        """Stores all of the events durably, or none. Returns them, each error with its classification.

        Give each event an `id`, and the same events can be sent again after a lost reply.
        """

    @operation(
        "POST /v1/runs/{run_id}/observe", "write", "appending", request="Observation", resend_is_safe=True
    )
    @abstractmethod
    def observe(self, run_id: str, events: Batch, expected_seq: ExpectedSeq = None) -> list[Event]:
        """`append` for imports and telemetry: refuses to touch a guarded run."""

    @operation("POST /v1/runs/{run_id}/labels", "write", "appending", request=RunLabelledData)
    def label(self, run_id: str, labels: Mapping[str, str | int | float | bool]) -> Event:
        """Adds labels to a run, even one that has ended. It replaces none: a key may have several values."""
        return self._append_one(run_id, "run.labelled", {"labels": labels})

    # Leases

    @operation(
        "POST /v1/heartbeats",
        "write",
        "leases",
        request="ManyHeartbeats",
        resend_is_safe=True,
        timeout_s=_within_the_lease,
    )
    @abstractmethod
    def heartbeats(self, epochs: Mapping[Name, StrictInt], lease_s: LeaseSeconds | None = None) -> Heartbeats:
        """Says which of these runs are cancelled or lost. With `lease_s`, extends their leases."""

    @operation(
        "POST /v1/runs/{run_id}/heartbeat",
        "write",
        "leases",
        request="Heartbeat",
        resend_is_safe=True,
        timeout_s=_within_the_lease,
    )
    @abstractmethod
    def heartbeat(self, run_id: str, epoch: StrictInt, lease_s: LeaseSeconds = LEASE_S) -> Lease:
        """Extends a lease that was not released. Refuses with `stale_epoch` once the run is another's."""

    @operation(
        "POST /v1/runs/{run_id}/start",
        "write",
        "leases",
        route_name="start",
        request="Start",
        resend_is_safe=True,
    )
    @abstractmethod
    def begin(self, run_id: str, events: Batch, terms: LeaseTerms) -> Lease:
        """Starts a guarded run with these events and holds it, at epoch 1. `start` is built on this."""

    @operation("POST /v1/runs/{run_id}/resume", "write", "leases", route_name="resume", resend_is_safe=True)
    @abstractmethod
    def claim(self, run_id: str, claim: Claim) -> Lease:
        """Records the decisions and holds the run, at a new epoch. `resume` is built on this."""

    @operation("POST /v1/runs/{run_id}/release", "write", "leases", request="Release", resend_is_safe=True)
    @abstractmethod
    def release(self, run_id: str, epoch: StrictInt) -> None:
        """Lets go of the run. Does nothing if it has become another's."""

    @operation("POST /v1/runs/{run_id}/park", "write", "leases", request="Parking", resend_is_safe=True)
    @abstractmethod
    def park(self, run_id: str, epoch: StrictInt, wait_s: LeaseSeconds | None = None) -> None:
        """`release`, after which no worker takes the run until a person acts on it or `wait_s` is over."""

    @operation("GET /v1/clock", "read", "leases", route_name="get_clock")
    @abstractmethod
    def clock(self) -> Clock:
        """The time by which leases run out."""

    @operation("POST /v1/digest-key", "write", "appending", resend_is_safe=True)
    @abstractmethod
    def digest_key(self) -> DigestKey:
        """A secret that the tenant's writers share, so that a digest in an id confirms no reader's guess."""

    # Reading

    @operation("GET /v1/events", "read", "reading", route_name="list_events")
    @abstractmethod
    def event_page(self, query: EventQuery, after: After = None, limit: Limit = PAGE) -> Page[Event]:
        """The events that match, run by run and each run in order."""

    def events(
        self,
        run_id: str | None = None,
        step: int | None = None,
        tool_call_id: str | None = None,
        request_id: str | None = None,
        type: str | None = None,
        **more: Any,
    ) -> Iterator[Event]:
        """Iterates over the events that match.

        `more` takes the other fields of `EventQuery`. Each page walks the index of the most selective filter,
        so two common filters that rarely meet can be slow.
        """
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

    @operation("GET /v1/runs", "read", "reading", route_name="list_runs")
    @abstractmethod
    def run_page(self, query: RunQuery, after: After = None, limit: Limit = PAGE) -> Page[RunSummary]:
        """The runs that match, oldest first."""

    def runs(self, status: Status | None = None, **more: Any) -> Iterator[RunSummary]:
        """Iterates over the runs that match, oldest first. `more` takes the other fields of `RunQuery`."""
        query = checked(RunQuery, status=status, **more)
        return each_item(lambda after: self.run_page(query, after))

    @operation("GET /v1/search", "read", "reading", route_name="search")
    @abstractmethod
    def search_page(self, query: SearchQuery, after: After = None, limit: Limit = PAGE) -> SearchPage:
        """The events whose masked messages, arguments, results or errors hold the text."""

    def search(self, text: str, *, on_progress: OnProgress | None = None, **filters: Any) -> Iterator[Hit]:
        """Iterates over the events that contain the text.

        The filters are those of `runs`, and of `SearchQuery`. `on_progress` is told how far the index has
        come, while it has much to catch up with.
        """
        query = checked(SearchQuery, text=text, **filters)

        def read_page(after: str | None) -> SearchPage:
            page = self.search_page(query, after)
            if page.indexing and on_progress:
                on_progress(page.indexing.done, page.indexing.total)
            return page

        return each_item(read_page)

    @operation("GET /v1/runs/{run_id}", "read", "reading", route_name="get_run")
    @abstractmethod
    def run(self, run_id: str) -> RunSummary:
        """Returns one run's summary, as `runs` lists it."""

    @operation("GET /v1/runs/{run_id}/state", "read", "reading", route_name="get_state")
    @abstractmethod
    def state(self, run_id: str, at_seq: int | None = None) -> State:
        """Returns the run's state, and what a worker must do next. With `at_seq`, just after that event."""

    @operation("GET /v1/runs/{run_id}/calls/{tool_call_id}", "read", "reading", route_name="get_call")
    @abstractmethod
    def call(self, run_id: str, tool_call_id: str, step: int | None = None) -> CallState:
        """Returns the state of one tool call. Without `step`, the newest call with that id is meant."""

    @operation("GET /v1/runs/{run_id}/transcript", "read", "reading", route_name="get_transcript")
    @abstractmethod
    def transcript(
        self, run_id: str, format: Format = "openai", *, last_steps: int | None = None
    ) -> dict[str, Any]:
        """Returns the run's history as the fields of a model request.

        Each call is followed by exactly one result. That is the first of these that the log holds: a success,
        even a late one; an `applied` receipt; a supplied result or a rejection; the newest attempt's failure.
        Without any, it says that the call was interrupted or has not run. While any attempt of a write may
        have taken effect, it says that too. A result with no call, and partial output, are left out.

        `last_steps` keeps that many whole steps, every system message, any summary, and what the user last
        said before those steps. An erased run is refused as `not_found`.
        """

    # What a person can tell a run. A remote store appends these as events, whose ids make a resend safe.

    @operation("POST /v1/runs/{run_id}/decide", "decide", "people", request=Decision)
    def decide(
        self,
        run_id: str,
        tool_call_id: str,
        decision: Verdict,
        *,
        step: int | None = None,
        result: Any = None,
        arguments: dict[str, Any] | None = None,
        actor: str | None = None,
        reason: str | None = None,
        seen_seq: int | None = None,
    ) -> Event:
        """Approves or rejects a call, or supplies its result.

        An approval with `arguments` runs the call with those in place of the model's. With `seen_seq`, the
        decision is refused if the call has changed since that event.
        """
        data = present(decision=decision, actor=actor, reason=reason, seen_seq=seen_seq, result=result)
        data |= present(arguments=arguments)
        if decision == "supply":
            data["result"] = result
        return self._append_one(run_id, "decision.recorded", data, tool_call_id=tool_call_id, step=step)

    @operation("POST /v1/runs/{run_id}/withdraw", "intervene", "people", request="Withdrawal")
    def withdraw(
        self,
        run_id: str,
        tool_call_id: Name,
        *,
        step: Count | None = None,
        actor: Name | None = None,
        reason: str | None = None,
    ) -> Event:
        """Takes back an unused approval or `not_applied` receipt. The call then waits again."""
        data = present(actor=actor, reason=reason)
        return self._append_one(run_id, "decision.withdrawn", data, tool_call_id=tool_call_id, step=step)

    @operation(
        "POST /v1/runs/{run_id}/receipt",
        "intervene",
        "people",
        route_name="record_receipt",
        request="Receipt",
    )
    def receipt(
        self,
        run_id: str,
        tool_call_id: Name,
        outcome: Outcome,
        *,
        step: Count | None = None,
        attempt: Attempt | None = None,
        result: Any = None,
        actor: Name | None = None,
        reason: str | None = None,
    ) -> Event:
        """Records whether a write of unknown outcome took effect, as a person found at the service.

        `applied` for a write that took effect twice says that a person has seen to it.
        """
        details = present(result=result, actor=actor, reason=reason)
        return record_receipt(self, run_id, tool_call_id, outcome, step, attempt, details)

    @operation("POST /v1/runs/{run_id}/cancel", "intervene", "people", request="Cancellation")
    def cancel(self, run_id: str, reason: str = "user", *, actor: Name | None = None) -> Event:
        """Stops the run and its children. It voids the approvals that no attempt has used."""
        return self._append_one(run_id, "run.cancelled", present(reason=reason, actor=actor))

    @operation("POST /v1/runs/{run_id}/reopen", "intervene", "people", request=RunReopenedData)
    def reopen(
        self,
        run_id: str,
        *,
        actor: Name | None = None,
        reason: str | None = None,
        deadline: datetime | timedelta | str | None = None,
        budget: Budget | None = None,
    ) -> Event:
        """Lets a cancelled, failed or halted run go on.

        The children that were cancelled with it are reopened too. It runs nothing.
        """
        said = present(actor=actor, reason=reason)
        reopened = self._append_one(
            run_id, "run.reopened", said | present(deadline=moment_of(deadline), budget=budget)
        )
        for child in runs_below(self, run_id):
            if not child.erased and self.state(child.run_id).cancellation == "with_parent":
                self._append_one(child.run_id, "run.reopened", said)
        return reopened

    @operation("POST /v1/runs/{run_id}/reclassify", "intervene", "people", request="Correction")
    def reclassify(
        self,
        run_id: str,
        event_id: Name,
        category: Category,
        *,
        action: Action | None = None,
        location: Location | None = None,
        actor: Name | None = None,
        reason: str | None = None,
    ) -> Event:
        """Corrects an error's classification. It never settles an unknown outcome."""
        data = present(category=category, action=action, location=location, actor=actor, reason=reason)
        return self._append_one(run_id, "error.reclassified", data, caused_by=event_id)

    def _append_one(self, run_id: str, kind: str, data: dict[str, Any], **envelope: Any) -> Event:
        return self.append(run_id, [{"type": kind, "data": data, **envelope}])[0]

    # Going back

    @operation(
        "POST /v1/runs/{run_id}/fork",
        "intervene",
        "people",
        route_name="fork",
        resend_is_safe=True,
        timeout_s=None,
    )
    @abstractmethod
    def fork_run(self, run_id: str, request: ForkRequest) -> Fork:
        """Starts a new run with the history before a step, and closes the run that it comes from."""

    def fork(
        self,
        run_id: str,
        before_step: int | None = None,
        new_id: str | None = None,
        system: Any = None,
        *,
        actor: str | None = None,
        reason: str | None = None,
    ) -> Fork:
        """Starts a new run from before a step, and closes this one for good.

        The fork is ready to resume. It knows the writes that were made, and repeats none unasked. `system`
        replaces the prompt.
        """
        given = present(before_step=before_step, new_id=new_id, actor=actor, reason=reason)
        return self.fork_run(run_id, checked(ForkRequest, system=json_safe(system), **given))

    # First causes

    @operation("GET /v1/runs/{run_id}/causes", "read", "causes", route_name="get_causes")
    @abstractmethod
    def causes(self, run_id: str) -> Causes:
        """Returns the run's errors, their links and the first cause."""

    @operation("GET /v1/causes", "read", "causes", route_name="list_first_causes")
    @abstractmethod
    def cause_groups(self, query: CauseQuery, limit: Limit = LISTED) -> list[CauseGroup]:
        """First causes across runs, most runs first."""

    @operation("GET /v1/causes/runs", "read", "causes", route_name="list_cause_runs")
    @abstractmethod
    def cause_run_page(
        self, query: CauseRunQuery, after: After = None, limit: Limit = PAGE
    ) -> Page[CauseRun]:
        """The runs of one first cause, newest first."""

    @operation("GET /v1/causes/chart", "read", "causes", route_name="get_cause_chart")
    @abstractmethod
    def cause_buckets(self, query: ChartQuery) -> list[CauseBucket]:
        """Runs, and runs with a first cause, over time."""

    def first_causes(self, /, *, limit: int = LISTED, **filters: Any) -> list[CauseGroup]:
        """Groups first causes across runs, most runs first. The filters are those of `CauseQuery`."""
        return self.cause_groups(checked(CauseQuery, **filters), limit)

    def cause_runs(
        self, /, fingerprint: str, *, after: str | None = None, limit: int = LISTED, **filters: Any
    ) -> Page[CauseRun]:
        """Lists the runs of one such group, newest first. The filters are those of `CauseRunQuery`."""
        return self.cause_run_page(checked(CauseRunQuery, fingerprint=fingerprint, **filters), after, limit)

    def cause_chart(self, /, **filters: Any) -> list[CauseBucket]:
        """Counts runs, and those with a first cause, over time. The filters are those of `ChartQuery`."""
        return self.cause_buckets(checked(ChartQuery, **filters))

    @operation("GET /v1/runs/{run_id}/diff", "read", "causes", route_name="get_diff")
    @abstractmethod
    def diff(self, run_id: str, other_id: Name) -> Diff:
        """Lines up two runs' calls, and names the first call and write that differ. Content is masked."""

    # Usage and cost

    @operation("GET /v1/usage", "read", "usage", route_name="get_usage", timeout_s=None)
    @abstractmethod
    def usage_rows(self, query: UsageQuery) -> list[UsageRow]:
        """Model requests, their tokens and their cost, in order of time and then the dearest first."""

    def usage(self, /, by: Sequence[str] = (), **filters: Any) -> list[UsageRow]:
        """Totals requests, tokens and cost across runs.

        Rows are grouped as in `by=["day", "label:team"]`. The filters are those of `UsageQuery`.
        """
        return self.usage_rows(checked(UsageQuery, by=[by] if isinstance(by, str) else by, **filters))

    @operation("GET /v1/runs/{run_id}/usage", "read", "usage", route_name="get_run_usage")
    @abstractmethod
    def run_usage(self, run_id: str) -> RunUsage:
        """Totals one run's tokens and cost. It gives them by step, in all, and with the run's children."""

    # The feed

    @operation("GET /v1/feed", "read", "feed", route_name="get_feed_page")
    @abstractmethod
    def feed_page(self, query: FeedQuery, after: str | None = None, limit: Limit = PAGE) -> FeedPage:
        """The next events of the feed, masked. Never waits for more."""

    @operation("GET /v1/tail", "read", "feed")
    def tail(
        self, run_id: str | None = None, *, after: str | None = None, follow: bool = True, **filters: Any
    ) -> Tail:
        """Follows every event as it is committed. Each comes once, in its run's order.

        Starts at the tenant's first event, after an event's `cursor`, or with `after="now"` at this call. The
        filters are those of `FeedQuery`.
        """
        query = checked(FeedQuery, run_id=run_id, **filters)
        return Tail(lambda place: self.feed_page(query, place), after, follow)

    # Proof and erasure

    @operation("POST /v1/verify", "verify", "proof", route_name="verify", resend_is_safe=True)
    @abstractmethod
    def verify_steps(self, seal: Seal | None = None) -> Iterator[Verification]:
        """Reports of progress, and last the result."""

    def verify(self, seal: SealOrPath | None = None, on_progress: OnProgress | None = None) -> Verification:
        """Checks that nothing stored has been changed.

        It checks every chain, body and projection, and with a seal, that no sealed history has changed. It
        names the first bad `seq` of up to 100 runs, and counts the rest. Others may append and erase
        meanwhile. Memory follows the longest run and the seal, and not the number of runs.
        """
        for step in self.verify_steps(None if seal is None else load_seal(seal)):
            if on_progress:
                on_progress(step.events, step.total_events)
        return step

    @operation("POST /v1/seal", "verify", "proof", request=SealQuery, resend_is_safe=True, timeout_s=None)
    @abstractmethod
    def seal(self, *run_ids: str) -> Seal:
        """Returns the last hashes of these runs, or of all.

        Keep the seal where the database's admins cannot change it.
        """

    @operation("POST /v1/rebuild", "administer", "proof", resend_is_safe=True, timeout_s=None)
    @abstractmethod
    def rebuild(self, on_progress: OnProgress | None = None) -> Rebuilt:
        """Makes everything that is derived from the log again.

        It locks one run at a time, so writers may go on meanwhile. A run whose log is damaged is named and
        left as it is, since the last hash in its row is the evidence that events are gone. To accept such a
        loss, delete that row from `runs` and rebuild.
        """

    @operation("POST /v1/export", "export", "proof", route_name="export", resend_is_safe=True)
    @abstractmethod
    def export_lines(self, query: ExportQuery) -> Iterator[str]:
        """`export`, for a query that is already made."""

    def export(self, *run_ids: str, **more: Any) -> Iterator[str]:
        """Iterates over the lines of an export, each with its ending.

        `more` takes the fields of `ExportQuery`. Each run is read at one moment, and different runs at
        different moments. A run that cannot be read fails the export. Through a server that looks like a lost
        connection, and `verify` names the run.
        """
        return self.export_lines(checked(ExportQuery, run_ids=list(run_ids), **more))

    @operation("POST /v1/restore", "administer", "proof", resend_is_safe=True, timeout_s=None)
    @abstractmethod
    def restore(self, run_lines: Iterable[str | bytes]) -> Restored:
        """Stores one exported run, with its hashes. `import` does this for a file.

        The run is stored whole or not at all. If the store has all of it already, nothing changes, and erased
        content does not come back. If it has the run's beginning, the rest is added unless a worker holds the
        run, and an erasure among the rest is carried out. Other events under that id are refused as
        `id_conflict`, and a run of another tenant as `forbidden`.
        """

    @operation("POST /v1/runs/{run_id}/adopt", "administer", "proof", request=Justified, resend_is_safe=True)
    @abstractmethod
    def adopt(self, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
        """Lets a restored run be resumed here. Do it only once the original is known to have stopped."""

    @operation(
        "POST /v1/erase", "administer", "proof", route_name="erase", resend_is_safe=True, timeout_s=None
    )
    @abstractmethod
    def erasure(self, request: EraseRequest) -> Erasure:
        """Removes the content of the chosen runs and their descendants, for good. Try `dry_run` first."""

    def erase(self, run_id: str | None = None, *, reason: str, **more: Any) -> Erasure:
        """Removes the content of a run and its children, for good.

        `more` takes the fields of `EraseRequest`. Each run is erased in one transaction, children first, and
        erasing again does no harm. Events that arrive later keep none of their content. An erased run has no
        labels, so a child that was spared or began later must be reached by its own or its parent's id.
        """
        return self.erasure(checked(EraseRequest, run_id=run_id, reason=reason, **more))

    @operation("POST /v1/runs/{run_id}/hold", "administer", "proof", request=Justified, resend_is_safe=True)
    @abstractmethod
    def place_hold(self, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
        """Spares the run and its descendants from every erasure."""

    @operation(
        "POST /v1/runs/{run_id}/lift-hold", "administer", "proof", request=Justified, resend_is_safe=True
    )
    @abstractmethod
    def lift_hold(self, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
        """Ends the run's legal hold, if it has one."""

    def hold(self, run_id: str, *, reason: str, actor: str | None = None, lift: bool = False) -> RunSummary:
        """Places or lifts a legal hold. It spares the run and its descendants from every erasure."""
        return (self.lift_hold if lift else self.place_hold)(run_id, reason=reason, actor=actor)

    # Closing

    def close(self) -> None:
        """Releases this store's runs, once their writes have ended. Then it closes its connections."""
        try:
            close_all(self, can_wait=not is_inside_a_call_on(self))
        finally:
            self._disconnect()

    @abstractmethod
    def _disconnect(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def runs_below(store: Store, run_id: str) -> Iterator[RunSummary]:
    parents, seen = [run_id], {run_id}
    while parents:
        for child in store.runs(parent_id=parents.pop()):
            if child.run_id not in seen and child.mode == "guarded":
                seen.add(child.run_id)
                parents.append(child.run_id)
                yield child
