"""The events that a writer sends, one frozen model for each type."""

import os
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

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
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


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


class MessageAddedData(Frozen):
    role: Literal["system", "user"]
    content: Any
    repeats: bool = Field(
        default=False,
        description="It may be the previous message again, so that turn's writes still count as duplicates.",
    )
    raw: Any = Field(default=None, description="The provider's own form of the message, untouched.")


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


class DecisionRecordedData(Frozen):
    decision: Verdict
    actor: Name | None = None
    reason: str | None = None
    result: Any = None
    seen_seq: Count | None = Field(
        default=None,
        description="The run's `seq` when the call was looked at. Refused if the call has changed since.",
    )


class ToolStartedData(Frozen):
    operation_id: Name | None = None
    attempt: Attempt | None = Field(default=None, description="Counted by the store.")
    name: Name | None = None
    arguments: Any = None
    compared_as: dict[str, Any] | None = Field(
        default=None,
        description="The arguments by which this write is compared with others, if not the call's own.",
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


class RunCompletedData(Frozen):
    output: Any = None
    stop_reason: str | None = None


class RunFailedData(Frozen):
    error: Signal | None = None
    stop_reason: str | None = None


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


class CallEvent(NewEvent):
    tool_call_id: Name


class RunStarted(NewEvent):
    type: Literal["run.started"] = "run.started"
    data: RunStartedData = Field(default_factory=RunStartedData)


class MessageAdded(NewEvent):
    type: Literal["message.added"] = "message.added"
    data: MessageAddedData


class ModelRequested(NewEvent):
    type: Literal["model.requested"] = "model.requested"
    data: ModelRequestedData = Field(default_factory=ModelRequestedData)


class ModelResponded(NewEvent):
    type: Literal["model.responded"] = "model.responded"
    data: ModelRespondedData = Field(default_factory=ModelRespondedData)


class ModelFailed(NewEvent):
    type: Literal["model.failed"] = "model.failed"
    data: ModelFailedData = Field(default_factory=ModelFailedData)


class ApprovalRequested(CallEvent):
    type: Literal["approval.requested"] = "approval.requested"
    data: ApprovalRequestedData = Field(default_factory=ApprovalRequestedData)


class DecisionRecorded(CallEvent):
    type: Literal["decision.recorded"] = "decision.recorded"
    data: DecisionRecordedData


class ToolStarted(CallEvent):
    type: Literal["tool.started"] = "tool.started"
    data: ToolStartedData = Field(default_factory=ToolStartedData)


class ToolSucceeded(CallEvent):
    type: Literal["tool.succeeded"] = "tool.succeeded"
    data: ToolSucceededData = Field(default_factory=ToolSucceededData)


class ToolFailed(CallEvent):
    type: Literal["tool.failed"] = "tool.failed"
    data: ToolFailedData = Field(default_factory=ToolFailedData)


class ReceiptChecked(CallEvent):
    type: Literal["receipt.checked"] = "receipt.checked"
    data: ReceiptCheckedData


class ErrorReclassified(NewEvent):
    """A person's correction of the error that `caused_by` names. It never settles an unknown outcome."""

    type: Literal["error.reclassified"] = "error.reclassified"
    caused_by: Name
    data: ErrorReclassifiedData


class RunCancelled(NewEvent):
    type: Literal["run.cancelled"] = "run.cancelled"
    data: RunCancelledData = Field(default_factory=RunCancelledData)


class RunReopened(NewEvent):
    type: Literal["run.reopened"] = "run.reopened"
    data: RunReopenedData = Field(default_factory=RunReopenedData)


class RunCompleted(NewEvent):
    type: Literal["run.completed"] = "run.completed"
    data: RunCompletedData = Field(default_factory=RunCompletedData)


class RunFailed(NewEvent):
    type: Literal["run.failed"] = "run.failed"
    data: RunFailedData = Field(default_factory=RunFailedData)


class CustomEvent(NewEvent):
    type: Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH, pattern=r"^x\.[^\x00]+$")]


WRITER_EVENTS: dict[str, type[NewEvent]] = {
    model.model_fields["type"].default: model
    for model in (
        RunStarted,
        MessageAdded,
        ModelRequested,
        ModelResponded,
        ModelFailed,
        ApprovalRequested,
        DecisionRecorded,
        ToolStarted,
        ToolSucceeded,
        ToolFailed,
        ReceiptChecked,
        ErrorReclassified,
        RunCancelled,
        RunReopened,
        RunCompleted,
        RunFailed,
    )
}
