"""The events that a writer sends. Each type is declared once, as a frozen model.

A model's `data` is the content, which an erasure removes. Its `Facts` are what the store notes of that
content in the envelope, for the projections. Facts are hashed, so a key is never renamed within a version.
An absent fact means null or false.
"""

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypedDict

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints

from firstcause.eventstore.signals import Action, Category, Effect, Frozen, Location, Signal

MAX_NAME_LENGTH = 256


def _in_utc(moment: datetime) -> datetime:
    if moment.tzinfo is None:
        raise ValueError("a time needs its zone, as in 2026-12-31T10:00:00Z")
    try:
        return moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


# Names are indexed columns, and PostgreSQL's text cannot hold NUL.
Name = Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=0, lt=2**31 - 1, strict=True)]
Attempt = Annotated[int, Field(ge=1, lt=2**31 - 1, strict=True)]
Moment = Annotated[datetime, AfterValidator(_in_utc)]
Mode = Literal["guarded", "observed"]
Verdict = Literal["approve", "reject", "supply"]
OnError = Literal["fail-run", "return-to-model"]
Writes = Literal["add", "overwrite"]
HaltReason = Literal["steps", "tokens", "usd", "unknown_price", "turn_steps", "repeated_failure", "crashes"]
AppendPermission = Literal["write", "decide", "intervene"]
OWN_INSTRUCTIONS = "Its framework sends instructions of its own, so no fork can be given `system`."


def new_event_id() -> str:
    return os.urandom(8).hex()


class ToolSpec(Frozen):
    model_config = ConfigDict(serialize_by_alias=True)

    name: Name
    effect: Effect = "write"
    needs_approval: bool = False
    on_error: OnError = "fail-run"
    repeatable: bool = False
    key: list[Name] | None = Field(
        default=None,
        min_length=1,
        description="The arguments that make two writes the same write. By default, all of them.",
    )
    writes: Writes | None = Field(
        default=None,
        description="Whether its writes add up, as refunds do, or each takes the place of the one before. "
        "Unless they add up, a fork asks before it inherits any but the newest.",
    )
    undone_by: list[Name] | None = Field(
        default=None,
        description="The other tools whose writes may undo one of its own. By default, a fork judges that "
        "by their names and arguments.",
    )
    approval_timeout_s: float | None = Field(
        default=None, gt=0, le=1e9, description="A call that waits this long for a decision is rejected."
    )
    max_result_chars: Annotated[int, Field(ge=1, lt=2**31, strict=True)] | None = Field(
        default=None, description="The model is sent this much of a result. The log keeps all of it."
    )
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class Budget(Frozen):
    """What a run and the runs below it may spend in all. Once it is spent, the model is not asked again."""

    steps: Annotated[int, Field(ge=1, lt=2**31, strict=True)] | None = None
    tokens: Annotated[int, Field(ge=1, lt=2**53, strict=True)] | None = None
    usd: Annotated[float, Field(gt=0, le=1e9)] | None = None


class Parent(Frozen):
    run_id: Name
    step: Count | None = None
    tool_call_id: Name | None = None


class ToolCall(Frozen):
    id: Name
    name: Name
    arguments: Any = Field(default=None, description="An object, or the JSON text that the model wrote.")
    thought_signature: Any = Field(default=None, description="Gemini's signature of this call.")


class CallRef(Frozen):
    step: Count
    tool_call_id: Name
    name: Name | None = None


class RunStartedData(Frozen):
    agent: Name | None = None
    mode: Mode = "guarded"
    tools: list[ToolSpec] = []
    deadline: Moment | None = None
    parent: Parent | None = None
    labels: dict[Name, str | int | float | bool] = {}
    budget: Budget | None = None
    for_workers: bool = Field(
        default=True, description="If false, it is never ready, so no `Worker` takes it."
    )
    own_instructions: bool = Field(default=False, description=OWN_INSTRUCTIONS)


class RunLabelledData(Frozen):
    labels: dict[Name, str | int | float | bool] = Field(min_length=1)


class MessageQueuedData(Frozen):
    message_id: Name = Field(description="The id that its `message.added` will have.")
    content: Any


class MessageAddedData(Frozen):
    role: Literal["system", "user"]
    content: Any
    repeats: bool = Field(
        default=False,
        description="It may be the previous message again, so that turn's writes still count as duplicates.",
    )
    raw: Any = Field(default=None, description="The provider's own form of the message, untouched.")


class HistoryCompactedData(Frozen):
    summary: Annotated[str, StringConstraints(pattern=r"\S")]
    keep_steps: Count = Field(default=0, description="The newest steps, which the model still sees whole.")
    usage: dict[str, Any] | None = Field(default=None, description="Of the request that wrote the summary.")
    provider: Name | None = None
    model: Name | None = None


class ModelRequestedData(Frozen):
    provider: Name | None = None
    model: Name | None = None
    params: dict[str, Any] | None = None
    context: Any = None


class ModelRespondedData(Frozen):
    content: Any = None
    tool_calls: list[ToolCall] | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    raw: Any = Field(default=None, description="The provider's own blocks, untouched.")
    provider: Name | None = Field(default=None, description="By default, that of the step's request.")
    model: Name | None = Field(default=None, description="By default, that of the step's request.")


class ModelFailedData(Frozen):
    error: Signal = Field(default_factory=Signal)
    partial: Any = None


class ApprovalRequestedData(Frozen):
    reason: str | None = None
    name: Name | None = Field(
        default=None, description="With `arguments`, if no model response named the call."
    )
    arguments: Any = None
    compared_as: dict[str, Any] | None = Field(
        default=None, description="That of a `tool.started` which was refused as a repeated write."
    )


class DecisionRecordedData(Frozen):
    decision: Verdict
    actor: Name | None = None
    reason: str | None = None
    result: Any = None
    arguments: dict[str, Any] | None = Field(
        default=None, description="With `approve`: the call runs with these in place of the model's."
    )
    seen_seq: Count | None = Field(
        default=None,
        description="The run's `seq` when the call was looked at. Refused if the call has changed since.",
    )


class DecisionWithdrawnData(Frozen):
    actor: Name | None = None
    reason: str | None = None


class ToolStartedData(Frozen):
    operation_id: Name | None = None
    attempt: Attempt | None = Field(default=None, description="Counted by the store.")
    name: Name | None = None
    arguments: Any = None
    compared_as: dict[str, Any] | None = Field(
        default=None,
        description="The arguments by which this write is compared with others, if not the call's own.",
    )
    named_seq: Count | None = Field(
        default=None, description="The event whose arguments will run. Refused if a person has changed them."
    )
    hosted: bool = Field(
        default=False, description="The provider ran it within a reply, so a transcript gives it no turn."
    )


class ToolSucceededData(Frozen):
    result: Any = None
    attempt: Attempt | None = None
    truncated: bool = False
    raw: Any = Field(default=None, description="The provider's own form of an imported result, untouched.")


class ToolFailedData(Frozen):
    error: Signal = Field(default_factory=Signal)
    attempt: Attempt | None = None
    seen: Any = Field(default=None, description="In an observed run: the answer that the model saw.")
    raw: Any = Field(default=None, description="The provider's own form of that answer.")


class ReceiptCheckedData(Frozen):
    outcome: Literal["applied", "not_applied"]
    result: Any = None
    attempt: Attempt | None = None
    truncated: bool = False
    actor: Name | None = None
    reason: str | None = None


class ErrorReclassifiedData(Frozen):
    category: Category
    action: Action | None = None
    location: Location | None = None
    actor: Name | None = None
    reason: str | None = None


class RunCancelledData(Frozen):
    reason: str = "user"
    actor: Name | None = None
    with_parent: bool = Field(
        default=False, description="Its parent was cancelled, and it goes on again when its parent does."
    )


class RunReopenedData(Frozen):
    actor: Name | None = None
    reason: str | None = None
    deadline: Moment | None = Field(
        default=None, description="Without one, a deadline that passed is dropped."
    )
    budget: Budget | None = Field(
        default=None, description="The new total. Without one, a budget that is spent is granted once more."
    )


class RunExtendedData(Frozen):
    pass


class RunHaltedData(Frozen):
    reason: HaltReason


class RunCompletedData(Frozen):
    output: Any = None
    stop_reason: str | None = None


class RunFailedData(Frozen):
    error: Signal | None = None
    stop_reason: str | None = None


class Undoing(TypedDict, total=False):
    """What is declared of the writes that may undo one of a tool's."""

    writes: Writes
    undone_by: list[str]


class ToolGuards(Undoing, total=False):
    """What the rules need of a `ToolSpec`."""

    effect: Effect
    needs_approval: bool
    repeatable: bool
    key: list[str]
    on_error: OnError
    approval_timeout_s: float
    max_result_chars: int


class BudgetFacts(TypedDict, total=False):
    budget: dict[str, int]
    """By the fields of `Budget`, with `usd` in billionths of a dollar."""


class TakeoverFacts(BudgetFacts, total=False):
    """Of an event with which a worker may take the run."""

    tools: dict[str, ToolGuards]
    """The declarations that change."""
    wording: str
    """A digest of the tools' names, descriptions and schemas, if the event lists all of the tools."""
    deadline: int | None
    format: int
    epoch: int
    worker: str | None
    own_instructions: bool


class ToolNamingFacts(TypedDict, total=False):
    effects: dict[str, Effect]
    """What the policy said of the undeclared tools that the event names."""
    undoing: dict[str, Undoing]
    """The same, for those of `effects` of which it said more."""


class CallFacts(ToolNamingFacts, total=False):
    fp: str
    """The fingerprint of the call's tool and arguments."""
    compared_as: str | None
    """The fingerprint by which it is compared with other writes, where that is another."""


class ResultFacts(CallFacts, total=False):
    max_chars: int
    """Its tool's `max_result_chars` when it came, so that a later limit changes no past."""


class InheritanceFacts(TypedDict, total=False):
    """What a call of a fork, or of a run below it, did about the writes of earlier runs."""

    uses: list[Any]
    """The run, step and call id of the earlier write that it stands for."""
    overrides: str
    """Its tool, if it is a new write, which may undo an earlier one."""
    subjects: list[str]
    """Digests of what a new write of the fork itself acts on, if that is known."""


class FailureFacts(TypedDict, total=False):
    sig: str
    """The fingerprint of the error."""
    action: Action
    wait_s: float | None
    as_sent: str
    """A digest of the content as it was sent, if an echoed secret was then taken out."""
    early: bool
    """It may quote arguments that the log did not have yet."""


class UsageFacts(TypedDict, total=False):
    usage: list[int]
    """Input and output tokens."""
    cached: int
    """Those of the input tokens that were read from the provider's cache. It is noted even if 0, since
    version 0.1.0 never noted it, and its `usage` lacks some tokens."""
    cache_written: list[int]
    """Those that were written to it, and how many of these are kept for an hour."""
    reasoning: int
    """Those of the output tokens that were reasoning."""
    cost: int
    """In billionths of a dollar, under a budget in dollars."""
    unpriced: bool
    """Such a budget covers it, and its cost is not known."""


class Upcast(NamedTuple):
    """Turns an event of one version into the next, as it is read. What is stored never changes.

    `facts` gets no content, since the state is folded from envelopes and outlives an erasure.
    """

    data: Callable[[dict[str, Any]], dict[str, Any]] = dict
    facts: Callable[[dict[str, Any]], dict[str, Any]] = dict


class NewEvent(Frozen):
    """What every event has. The id is minted here, so sending one object twice stores it once."""

    id: Name = Field(default_factory=new_event_id)
    type: str
    step: Count | None = None
    tool_call_id: Name | None = None
    request_id: Name | None = None
    caused_by: Name | None = None
    at: Moment | None = None
    data: Any = None

    version: ClassVar[int] = 1
    upcasts: ClassVar[Mapping[int, Upcast]] = {}
    """For each earlier version, the step to the one after it."""
    permission: ClassVar[AppendPermission | None] = "write"
    """What a writer needs in order to append it. None if only the store writes it."""
    is_intent: ClassVar[bool] = False
    """It asks whether work may begin, so it is refused to a worker that has lost the run."""
    is_error: ClassVar[bool] = False
    """It counts among the run's errors, and has a place in the tree of causes."""


class CallEvent(NewEvent):
    tool_call_id: Name


class RunStarted(NewEvent):
    """The first event of every run."""

    type: Literal["run.started"] = "run.started"
    data: RunStartedData = Field(default_factory=RunStartedData)

    class Facts(TakeoverFacts, total=False):
        agent: str | None
        mode: Mode
        parent: dict[str, Any] | None
        not_for_workers: bool
        fork: str | None
        """The fork whose known writes bind it: this run itself, or the one at the top."""
        forked_from: str
        family: str
        generation: int
        """Of a fork: the first run of its family, and how many forks that has had with this one."""
        system: bool
        """Its data has the fork's own `system` prompt."""


class RunLabelled(NewEvent):
    """Labels are added. It replaces none, so a key may have several values."""

    type: Literal["run.labelled"] = "run.labelled"
    data: RunLabelledData


class MessageQueued(NewEvent):
    """A user's message waits for its turn. The model sees it once its `message.added` follows."""

    type: Literal["message.queued"] = "message.queued"
    data: MessageQueuedData

    class Facts(TypedDict, total=False):
        message_id: str


class MessageAdded(NewEvent):
    """A system or user message joins the conversation."""

    type: Literal["message.added"] = "message.added"
    data: MessageAddedData

    class Facts(TypedDict, total=False):
        role: Literal["system", "user"]
        repeats: bool
        reopens: bool
        """It is the user's word after a cancellation, which ends that."""
        by_worker: bool
        """A `Worker`'s agent added it. Left unanswered it opens no turn, or the agent would never end."""


class HistoryCompacted(NewEvent):
    """A summary replaces earlier steps for the model."""

    type: Literal["history.compacted"] = "history.compacted"
    data: HistoryCompactedData

    class Facts(UsageFacts, total=False):
        from_step: int
        """The first step that is not replaced."""


class ModelRequested(NewEvent):
    """The model is about to be asked."""

    type: Literal["model.requested"] = "model.requested"
    data: ModelRequestedData = Field(default_factory=ModelRequestedData)

    is_intent = True

    class Facts(TypedDict, total=False):
        priced: bool
        """A budget in dollars covers it, so its response gets a cost."""


class ModelResponded(NewEvent):
    """The model replied. A step's first accepted response stands."""

    type: Literal["model.responded"] = "model.responded"
    data: ModelRespondedData = Field(default_factory=ModelRespondedData)

    class Facts(ToolNamingFacts, UsageFacts, total=False):
        ignored: bool
        """Its step already had a response, or its worker had lost the run."""
        calls: list[list[str]]
        """Each call's id, tool and `fp`, and its `compared_as` if the tool has a key."""
        saw_until: int
        """The seq of its request, if a message has come since."""


class ModelFailed(NewEvent):
    """A model request failed."""

    type: Literal["model.failed"] = "model.failed"
    data: ModelFailedData = Field(default_factory=ModelFailedData)

    is_error = True

    class Facts(FailureFacts, UsageFacts, total=False):
        pass


class ApprovalRequested(CallEvent):
    """A call must wait for a person."""

    type: Literal["approval.requested"] = "approval.requested"
    data: ApprovalRequestedData = Field(default_factory=ApprovalRequestedData)

    class Facts(CallFacts, total=False):
        anew: bool
        """A refusal or a repeat has come to light since its last decision, so it needs another."""
        earlier: dict[str, Any]
        """The write of an earlier run over which a fork asks, as `EarlierWrite` has it."""


class DecisionRecorded(CallEvent):
    """A person approves, rejects or answers a call. An expiry is recorded as a rejection."""

    type: Literal["decision.recorded"] = "decision.recorded"
    data: DecisionRecordedData

    permission = "decide"
    is_intent = True

    class Facts(ResultFacts, total=False):
        decision: Verdict
        supplied: str | None
        """A digest of the result."""
        approval: str | None
        """A digest of who approved, and why."""
        edits: list[str]
        """The `fp` of the person's own arguments, and their `compared_as` if the tool has a key."""
        expired: bool


class DecisionWithdrawn(CallEvent):
    """A person takes back an unused approval or `not_applied`."""

    type: Literal["decision.withdrawn"] = "decision.withdrawn"
    data: DecisionWithdrawnData = Field(default_factory=DecisionWithdrawnData)

    permission = "intervene"
    is_intent = True

    class Facts(CallFacts, total=False):
        of: Literal["approval", "receipt"]


class ToolStarted(CallEvent):
    """An attempt of a call is about to run."""

    type: Literal["tool.started"] = "tool.started"
    data: ToolStartedData = Field(default_factory=ToolStartedData)

    is_intent = True

    class Facts(CallFacts, InheritanceFacts, total=False):
        attempt: int
        operation_id: str
        epoch: int
        target: str
        """For a write that seems to set a value: a digest of its tool and its other arguments."""


class ToolSucceeded(CallEvent):
    """An attempt returned. Without `attempt`, the newest is meant."""

    type: Literal["tool.succeeded"] = "tool.succeeded"
    data: ToolSucceededData = Field(default_factory=ToolSucceededData)

    class Facts(ResultFacts, total=False):
        attempt: int
        no_call: bool
        """The run has no call with this id."""


class ToolFailed(CallEvent):
    """An attempt failed.

    That does not stand in for a decision which the call waits for. The exception is a failure of `phase`
    `arguments` before any start: it sends the call back to the model, and the call still cannot start
    unapproved.
    """

    type: Literal["tool.failed"] = "tool.failed"
    data: ToolFailedData = Field(default_factory=ToolFailedData)

    is_error = True

    class Facts(CallFacts, FailureFacts, total=False):
        attempt: int
        no_call: bool
        """The run has no call with this id."""
        unknown: bool
        """The attempt may have taken effect."""
        not_applied: bool
        max_attempts: int
        withdraws: bool
        """The arguments went back to the model before any attempt."""
        ignored: bool


class ReceiptChecked(CallEvent):
    """The service showed whether a write took effect."""

    type: Literal["receipt.checked"] = "receipt.checked"
    data: ReceiptCheckedData

    permission = "intervene"

    class Facts(ResultFacts, total=False):
        attempt: int
        outcome: Literal["applied", "not_applied"]
        by_worker: bool
        sees_to_repeat: bool
        """A person has dealt with a write that took effect twice."""


class ErrorReclassified(NewEvent):
    """A person corrects the error that `caused_by` names. It never settles an unknown outcome."""

    type: Literal["error.reclassified"] = "error.reclassified"
    caused_by: Name
    data: ErrorReclassifiedData

    permission = "intervene"

    class Facts(TypedDict, total=False):
        error_seq: int
        action: Action | None
        location: Location | None


class RunCancelled(NewEvent):
    """The run is stopped. After `run.completed` it changes nothing."""

    type: Literal["run.cancelled"] = "run.cancelled"
    data: RunCancelledData = Field(default_factory=RunCancelledData)

    permission = "intervene"
    is_error = True

    class Facts(TypedDict, total=False):
        reason: str | None
        with_parent: bool
        voids: bool
        """It takes away the approvals that no attempt has used."""


class RunReopened(NewEvent):
    """A stopped run may go on."""

    type: Literal["run.reopened"] = "run.reopened"
    data: RunReopenedData = Field(default_factory=RunReopenedData)

    permission = "intervene"

    class Facts(BudgetFacts, total=False):
        deadline: int | None


class RunHalted(NewEvent):
    """The run must wait until a person reopens it."""

    type: Literal["run.halted"] = "run.halted"
    data: RunHaltedData

    is_error = True

    class Facts(TypedDict, total=False):
        reason: HaltReason


class RunCompleted(NewEvent):
    """The turn has its answer."""

    type: Literal["run.completed"] = "run.completed"
    data: RunCompletedData = Field(default_factory=RunCompletedData)

    class Facts(TypedDict, total=False):
        stop_reason: str | None


class RunFailed(NewEvent):
    """The run gave up. If it was cancelled before, it stays `cancelled`."""

    type: Literal["run.failed"] = "run.failed"
    data: RunFailedData = Field(default_factory=RunFailedData)

    is_error = True

    class Facts(FailureFacts, total=False):
        stop_reason: str | None


class RunExtended(NewEvent):
    """An observed run goes on after its end. Nothing else says so, as telemetry comes in any order."""

    type: Literal["run.extended"] = "run.extended"
    data: RunExtendedData = Field(default_factory=RunExtendedData)


class CustomEvent(NewEvent):
    """An event of your own, with any data."""

    type: Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH, pattern=r"^x\.[^\x00]+$")]
