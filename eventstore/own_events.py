"""The events that only the store writes."""

from typing import Literal

from firstcause.eventstore.events import CallRef, Count, Moment, Name, NewEvent, ToolSpec
from firstcause.eventstore.signals import Classification, Frozen


class RunResumedData(Frozen):
    epoch: Count
    worker: Name | None = None
    deadline: Moment | None = None
    tools: list[ToolSpec] = []


class ResumeRefusedData(Frozen):
    calls: list[CallRef]


class WriteRepeatedData(Frozen):
    first_seq: Count


class AdminData(Frozen):
    """Who acted and why. Kept in the permanent envelope, so it outlives an erasure."""

    actor: Name | None = None
    reason: str | None = None


class CauseLink(Frozen):
    """What analysis read from content about one error, kept for when the content is gone."""

    seq: int
    caused_by: int | None = None
    evidence: str | None = None
    recovered: bool = False
    planning: bool = False


class RunErasedData(AdminData):
    links: list[CauseLink] = []


class RestrictedReadData(AdminData):
    seqs: list[int] = []


class ErrorClassified(NewEvent):
    type: Literal["error.classified"] = "error.classified"
    data: Classification


class RunResumed(NewEvent):
    type: Literal["run.resumed"] = "run.resumed"
    data: RunResumedData


class ResumeRefused(NewEvent):
    type: Literal["resume.refused"] = "resume.refused"
    data: ResumeRefusedData


class WriteRepeated(NewEvent):
    """Follows the second success of one write, which `caused_by` names."""

    type: Literal["write.repeated"] = "write.repeated"
    data: WriteRepeatedData


class RunErased(NewEvent):
    type: Literal["run.erased"] = "run.erased"
    data: RunErasedData


class RunAdopted(NewEvent):
    type: Literal["run.adopted"] = "run.adopted"
    data: AdminData


class HoldPlaced(NewEvent):
    type: Literal["hold.placed"] = "hold.placed"
    data: AdminData


class HoldLifted(NewEvent):
    type: Literal["hold.lifted"] = "hold.lifted"
    data: AdminData


class RestrictedRead(NewEvent):
    type: Literal["restricted.read"] = "restricted.read"
    data: RestrictedReadData


OWN_EVENTS: dict[str, type[NewEvent]] = {
    model.model_fields["type"].default: model
    for model in (
        ErrorClassified,
        RunResumed,
        ResumeRefused,
        WriteRepeated,
        RunErased,
        RunAdopted,
        HoldPlaced,
        HoldLifted,
        RestrictedRead,
    )
}
