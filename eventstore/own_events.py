"""The events that only the store writes, declared like those in `events.py`."""

from typing import Any, Literal, TypedDict

from firstcause.eventstore.events import (
    Budget,
    CallEvent,
    CallRef,
    Count,
    InheritanceFacts,
    Moment,
    Name,
    NewEvent,
    ResultFacts,
    TakeoverFacts,
    ToolSpec,
)
from firstcause.eventstore.signals import Action, Classification, Frozen, Location


class RunResumedData(Frozen):
    epoch: Count
    worker: Name | None = None
    deadline: Moment | None = None
    tools: list[ToolSpec] = []
    all_tools: bool = False
    """`tools` is whole, since one was added, removed or reworded. Otherwise it has the stricter ones."""
    budget: Budget | None = None
    assigned: bool = False
    after_crash: bool = False
    after_progress_below: bool = False
    own_instructions: bool = False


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
    first_run_id: Name | None = None
    """Set if the other write is that of a later fork."""


class AdminData(Frozen):
    """Who acted and why. Kept in the permanent envelope, so it outlives an erasure."""

    actor: Name | None = None
    reason: str | None = None


class RunForkedData(AdminData):
    before_step: Count
    tools: list[ToolSpec] = []
    """The declarations that the source has had since the fork point."""
    deadline: Moment | None = None
    budget: Budget | None = None


class RunSupersededData(AdminData):
    fork_id: Name


class WriteKnownData(Frozen):
    arguments: Any = None
    compared_as: list[Any] = []
    """The other forms of its arguments by which it is the same write as another."""
    result: Any = None
    truncated: bool = False
    result_lost: bool = False


class WriteInheritedData(Frozen):
    result: Any = None
    truncated: bool = False
    result_lost: bool = False
    name: Name | None = None
    """With `arguments`, if no earlier event named the call so."""
    arguments: Any = None


class InheritanceUsedData(Frozen):
    child_id: Name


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
    """The category and action of the preceding failure."""

    type: Literal["error.classified"] = "error.classified"
    data: Classification

    class Facts(TypedDict, total=False):
        action: Action
        location: Location | None
        outcome_unknown: bool
        wait_s: float | None
        max_attempts: int


class RunResumed(OwnEvent):
    """A worker took the run."""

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
    """The worker let go in order to wait. That lasts until a time, or until a person acts."""

    type: Literal["run.parked"] = "run.parked"
    data: RunParkedData

    class Facts(TypedDict, total=False):
        since: int
        until: int | None
        for_person: bool


class RunWoken(PermanentEvent):
    """A person acted on a child run."""

    type: Literal["run.woken"] = "run.woken"
    data: RunWokenData


class ResumeRefused(PermanentEvent):
    """A resume lacked decisions."""

    type: Literal["resume.refused"] = "resume.refused"
    data: ResumeRefusedData

    is_error = True


class WriteRepeated(PermanentEvent):
    """One write succeeded twice. `caused_by` names the second success."""

    type: Literal["write.repeated"] = "write.repeated"
    data: WriteRepeatedData

    is_error = True


class RunForked(OwnEvent):
    """A fork's copied history ends. The run's own events follow."""

    type: Literal["run.forked"] = "run.forked"
    data: RunForkedData

    class Facts(TakeoverFacts, total=False):
        before_step: int
        request: str
        """A digest of what was asked for, by which the same request again is known."""


class RunSuperseded(PermanentEvent):
    """A fork closed this run. That is for good."""

    type: Literal["run.superseded"] = "run.superseded"
    data: RunSupersededData


class WriteKnown(OwnEvent):
    """A fork learns of an earlier run's write. Its `at` is the time of that write."""

    type: Literal["write.known"] = "write.known"
    data: WriteKnownData

    class Facts(TypedDict, total=False):
        copied: str
        fork: str
        """The fork that it was written for. A later fork's history has it too, without its content."""
        of: list[Any]
        """The write's run, step and call id."""
        anchor: list[Any] | None
        """The run and seq of the event that ended it, or ended the top run's call above it."""
        tool: str | None
        operation_id: str | None
        ending: Literal["done", "answered", "unsettled", "refused"]
        """`answered`: a person answered a tool that has no function."""
        repeatable: bool
        delegates: bool
        """It has child runs, whose writes are known by themselves."""
        fps: list[str]
        """Its fingerprints, under the key of this fork."""
        bearing: Literal["later", "retry", "earlier", "none"]
        """What it means for the fork's calls: see `projections/run/inheritance.py`."""


class WriteInherited(OwnEvent, CallEvent):
    """A fork's call got an earlier write's result. Nothing ran."""

    type: Literal["write.inherited"] = "write.inherited"
    data: WriteInheritedData

    class Facts(ResultFacts, InheritanceFacts, total=False):
        pass


class InheritanceUsed(PermanentEvent):
    """A fork's child met an earlier write. It has the `InheritanceFacts` of that call."""

    type: Literal["inheritance.used"] = "inheritance.used"
    data: InheritanceUsedData


class RunErased(PermanentEvent):
    """The content was erased."""

    type: Literal["run.erased"] = "run.erased"
    data: RunErasedData


class RunAdopted(PermanentEvent):
    """A restored run may go on."""

    type: Literal["run.adopted"] = "run.adopted"
    data: AdminData


class HoldPlaced(PermanentEvent):
    """A legal hold begins."""

    type: Literal["hold.placed"] = "hold.placed"
    data: AdminData


class HoldLifted(PermanentEvent):
    """A legal hold ends."""

    type: Literal["hold.lifted"] = "hold.lifted"
    data: AdminData


class RestrictedRead(PermanentEvent):
    """Someone read an error's stack or body."""

    type: Literal["restricted.read"] = "restricted.read"
    data: RestrictedReadData
