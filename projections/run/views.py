"""What the state projections answer."""

import secrets
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from firstcause.eventstore.events import (
    Budget,
    CallRef,
    Count,
    HaltReason,
    Mode,
    Moment,
    Name,
    OnError,
    Parent,
)
from firstcause.eventstore.signals import Action, Effect, Frozen
from firstcause.eventstore.stored import Event, View

Status = Literal["running", "waiting", "cancelled", "failed", "completed"]
NextAction = Literal["call_model", "run_tool", "await_decision"] | Action
Cancellation = Literal["own", "with_parent"]
Settlement = Literal["succeeded", "rejected", "supplied"]
HALTS: dict[HaltReason, str] = {
    "steps": "its budget of steps is spent",
    "tokens": "its budget of tokens is spent",
    "usd": "its budget of dollars is spent",
    "unknown_price": "it has a budget in dollars, and the cost of a response is not known",
    "turn_steps": "one turn has taken too many steps",
    "repeated_failure": "the same call keeps failing in the same way",
    "crashes": "its worker has died three times, and it made no progress",
}


class QueuedMessage(View):
    seq: int
    message_id: str


class CutOffWrite(View):
    """An attempt of a write whose worker died, froze or lost the run before it had recorded a result."""

    step: int
    tool_call_id: str
    attempt: int
    worker: str | None


class WriteRef(View):
    run_id: str
    step: int
    tool_call_id: str


class EarlierWrite(WriteRef):
    """A write of an earlier run of the family, over which a fork asks a person."""

    why: Literal["other", "same", "overtaken", "unproven"]
    fork_id: str
    seq: int = Field(description="The `write.known` of that fork which holds its arguments and result.")
    until: int = Field(description="The newest `write.known` that the question covers.")
    overtaken_seq: int | None = Field(
        default=None, description="The `write.known` of a newer write that may have undone it."
    )

    @property
    def known_seqs(self) -> list[int]:
        """What a person must be shown, the oldest first."""
        return [self.seq, self.overtaken_seq] if self.overtaken_seq else [self.seq]


class ForkRequest(Frozen):
    before_step: Count | None = Field(default=None, description="By default, the run's newest step.")
    new_id: Name = Field(
        default_factory=lambda: f"run_{secrets.token_hex(8)}",
        description="Give one, and the request can be sent again after a lost reply.",
    )
    system: Any = Field(default=None, description="A system prompt in place of the run's own.")
    actor: Name | None = None
    reason: str | None = Field(default=None, max_length=2000)


class Fork(View):
    run_id: str
    forked_from: str
    before_step: int


class Next(View):
    """One thing that a worker which takes over now must do."""

    action: NextAction
    step: int
    tool_call_id: str | None = None
    tool: str | None = None
    operation_id: str | None = None
    attempt: int | None = Field(
        default=None, description="The attempt to check for `query_receipt`; otherwise the attempt to make."
    )
    not_before: datetime | None = None
    expires_at: datetime | None = Field(default=None, description="When an undecided call is rejected.")


class Usage(View):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0


class State(View):
    run_id: str
    status: Status
    seq: int
    step: int
    epoch: int
    stop_reason: str | None = None
    usage: Usage
    next: list[Next]
    agent: str | None = None
    mode: Mode = "guarded"
    deadline: datetime | None = None
    cancellation: Cancellation | None = Field(
        default=None, description="A cancellation that stands until it is undone on purpose."
    )
    halted: HaltReason | None = Field(default=None, description="Why it waits for a person to reopen it.")
    budget: Budget | None = None
    needs_person: bool = Field(default=False, description="It cannot go on until a person acts.")
    ready_at: datetime | None = Field(
        default=None, description="Since or from when it has work for a worker. Null while it has none."
    )
    for_workers: bool = Field(default=True, description="A `Worker` may take it.")
    queued: list[QueuedMessage] = Field(default=[], description="The messages that wait for their turn.")
    next_message: QueuedMessage | None = Field(default=None, description="The one whose turn has come.")
    output: Any = Field(default=None, description="From `wait` alone: the newest turn's answer.")
    repeated_writes: list[CallRef] = Field(
        default=[], description="Writes that took effect twice, until a person has seen to them."
    )
    cut_off_writes: list[CutOffWrite] = Field(default=[], description="The newest five, settled or not.")
    forked_from: str | None = None
    forked_to: str | None = Field(default=None, description="The fork that took its place, and closed it.")
    erased: bool = False
    legal_hold: bool = False
    newer_event: str | None = Field(
        default=None, description="The type of an event that only a newer release reads. The state lacks it."
    )


class CallState(View):
    """Where one tool call stands."""

    step: int
    tool_call_id: str
    tool: str | None
    effect: Effect
    on_error: OnError
    action: NextAction | None = Field(description="What the call needs now; null once it is settled.")
    operation_id: str | None
    attempts: int
    failures: int
    in_flight: bool
    outcome_unknown: bool
    unsettled_attempt: int | None = Field(description="The attempt that a receipt should settle.")
    refused_attempt: int | None = Field(
        default=None, description="A write's attempt that was refused, with no proof that it did nothing."
    )
    repeated: bool = Field(default=False, description="It took effect twice, and nobody has seen to that.")
    dropped: bool = Field(default=False, description="A new message followed its run's cancellation.")
    left_behind: bool = Field(
        default=False, description="The run has failed over it or gone past it, so `next` does not list it."
    )
    edited: bool = Field(default=False, description="A person changed its arguments.")
    repeats: str | None = Field(default=None, description="Why approving it may repeat a write.")
    earlier: EarlierWrite | None = Field(default=None, description="In a fork: the write that it may repeat.")
    inherited: WriteRef | None = Field(default=None, description="In a fork: the write whose result it got.")
    can_withdraw: Literal["approval", "receipt"] | None = None
    expires_at: datetime | None = Field(default=None, description="When it is rejected, if still undecided.")
    ambiguous: bool
    decision: str | None
    settled: Settlement | None
    started_at: datetime | None = Field(description="When the newest attempt was recorded.")
    started_epoch: int | None = Field(description="The epoch in which the newest attempt began.")
    not_before: datetime | None
    named_seq: int = Field(description="The event that holds the call's arguments.")
    answer_seq: int | None = Field(
        description="The event that holds its result or rejection, or else its newest error."
    )


class RunSummary(View):
    run_id: str
    status: Status
    agent: str | None
    mode: Mode
    seq: int
    step: int
    epoch: int
    errors: int = Field(description="How many errors the run holds, recovered ones included.")
    undecided: int = Field(description="How many calls wait for a decision.")
    needs_person: bool = Field(
        description="A call waits, a write took effect twice, or its outcome is unknown or may become so."
    )
    started_at: datetime = Field(description="When it began, which may be long before it was imported.")
    updated_at: datetime = Field(description="When its newest event was recorded.")
    parent: Parent | None
    worker: str | None = Field(description="Who holds the run, or held it until their lease ran out.")
    held: bool
    abandoned: bool = Field(description="Its worker's lease ran out: the worker died or froze.")
    ready_at: datetime | None = Field(
        default=None, description="Since or from when it has work for a worker. Null while it has none."
    )
    forked_from: str | None = None
    forked_to: str | None = Field(default=None, description="The fork that took its place, and closed it.")
    erased: bool
    legal_hold: bool
    needs_adoption: bool = Field(description="Restored while still open; an admin must adopt it.")


class RunQuery(Frozen):
    status: Status | None = None
    agent: Name | None = None
    tool: Name | None = Field(default=None, description="Runs with a call of this tool, started or not.")
    category: Name | None = Field(default=None, description="Runs with an error of this category.")
    labels: dict[Name, str | int | float | bool] = {}
    parent_id: Name | None = Field(default=None, description="The children of this run.")
    since: Moment | None = Field(default=None, description="Started at or after this time.")
    until: Moment | None = Field(default=None, description="Started before this time.")
    abandoned: bool = Field(default=False, description="Only runs whose worker's lease ran out.")
    needs_person: bool = Field(
        default=False, description="Only guarded runs with a waiting call or an unsettled write."
    )
    unsettled: bool = Field(default=False, description="Only those of `needs_person` in which no call waits.")
    ready: bool = Field(default=False, description="Only runs that a worker could take now.")
    interrupted: bool = Field(default=False, description="Only runs stopped by Ctrl-C or a cancelled task.")
    with_first_cause: bool = Field(default=False, description="Only runs that have a first cause.")
    newest_first: bool = False


class ReadyRun(View):
    run_id: str
    agent: str


class Backlog(View):
    """What waits for workers and for people."""

    ready_runs: int
    oldest_ready_s: float = Field(description="How long the first of them has waited for a worker.")
    waiting_decisions: int


class Clock(View):
    """The database's own, which is the same for every process that uses the store."""

    now: datetime


class DigestKey(View):
    """One for a tenant. No event or view holds it, and no export that withholds credentials."""

    hex: str = Field(repr=False)
    restored: list[str] = Field(
        default=[], repr=False, description="The keys of other stores, whose runs were restored here."
    )


class Heartbeats(View):
    """What a worker should know of the runs that it holds."""

    changed: list[str] = Field(description="The runs that are cancelled, gone, or at another epoch.")
    not_renewed: list[str] = Field(description="The runs that another writer had locked. Send them again.")


class Settling(View):
    """An attempt of unknown outcome that began at least `seconds` ago."""

    step: int
    tool_call_id: str
    attempt: int
    seconds: float


class Lease(View):
    """A worker's exclusive right to a run, and what it should know of the run at each heartbeat."""

    run_id: str
    epoch: int
    lease_s: float
    status: Status
    seq: int
    is_retry: bool = Field(default=False, description="The claim's message was already in the log.")
    crashes: int = Field(default=0, description="How often its worker has died since it last made progress.")
    settling: list[Settling] = []
    in_fork: bool = Field(default=False, description="It is a fork, or a run below one.")
    deadline: datetime | None = None
    parent_deadline: datetime | None = Field(default=None, description="The next one of a run above it.")
    events: list[Event] = Field(
        default=[],
        description="All the run's events, if this request began it or gave a short run to a worker.",
    )
