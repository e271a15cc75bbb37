"""The events that only the store writes, declared like those in `events.py`."""

from typing import Any, Literal, TypedDict

from firstcause.eventstore.events import (
    Budget,
    CallRef,
    Count,
    Moment,
    Name,
    NewEvent,
    TakeoverFacts,
    ToolSpec,
)
from firstcause.eventstore.signals import Action, Classification, Frozen, Location


class RunResumedData(Frozen):
    epoch: Count
    worker: Name | None = None
    deadline: Moment | None = None
    tools: list[ToolSpec] = []
    budget: Budget | None = None
    assigned: bool = False
    after_crash: bool = False
    after_progress_below: bool = False


class RunParkedData(Frozen):
    """Both times are by the database's clock."""

    since: Moment
    until: Moment | None = None
    for_person: bool = False


class RunWokenData(Frozen):
    child_id: Name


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
    recounts: list[list[int]] = []
    """For each request whose facts lack tokens that its content had: its seq, and the right counts."""


class RestrictedReadData(AdminData):
    seqs: list[int] = []


class OwnEvent(NewEvent):
    permission = None


class PermanentEvent(OwnEvent):
    """Its data is no content of the run, so it is kept whole in the envelope, and outlives an erasure."""

    class Facts(TypedDict, total=False):
        data: dict[str, Any]


class ErrorClassified(OwnEvent):
    type: Literal["error.classified"] = "error.classified"
    data: Classification

    class Facts(TypedDict, total=False):
        action: Action
        location: Location | None
        outcome_unknown: bool
        wait_s: float | None
        max_attempts: int


class RunResumed(OwnEvent):
    type: Literal["run.resumed"] = "run.resumed"
    data: RunResumedData

    class Facts(TakeoverFacts, total=False):
        assigned: bool
        """A `Worker` took it."""
        after_crash: bool
        """A `Worker` found that the lease had run out."""
        after_progress_below: bool
        """A child run had made progress since the run was last taken, so its earlier crashes do not count."""


class RunParked(OwnEvent):
    """Its worker has let go until a time or until a person acts, whichever comes first."""

    type: Literal["run.parked"] = "run.parked"
    data: RunParkedData

    class Facts(TypedDict, total=False):
        since: int
        until: int | None
        for_person: bool


class RunWoken(PermanentEvent):
    """A person has acted on a run below it."""

    type: Literal["run.woken"] = "run.woken"
    data: RunWokenData


class ResumeRefused(PermanentEvent):
    type: Literal["resume.refused"] = "resume.refused"
    data: ResumeRefusedData

    is_error = True


class WriteRepeated(PermanentEvent):
    """Follows the second success of one write, which `caused_by` names."""

    type: Literal["write.repeated"] = "write.repeated"
    data: WriteRepeatedData

    is_error = True


class RunErased(PermanentEvent):
    type: Literal["run.erased"] = "run.erased"
    data: RunErasedData


class RunAdopted(PermanentEvent):
    type: Literal["run.adopted"] = "run.adopted"
    data: AdminData


class HoldPlaced(PermanentEvent):
    type: Literal["hold.placed"] = "hold.placed"
    data: AdminData


class HoldLifted(PermanentEvent):
    type: Literal["hold.lifted"] = "hold.lifted"
    data: AdminData


class RestrictedRead(PermanentEvent):
    type: Literal["restricted.read"] = "restricted.read"
    data: RestrictedReadData
