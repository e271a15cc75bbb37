"""What the analysis of causes answers."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from firstcause.eventstore.events import Moment, Name
from firstcause.eventstore.signals import Action, Frozen, Location
from firstcause.eventstore.stored import View

Link = Literal["declared", "child_run", "cancellation", "repeat", "bad_value", "run_end"]


class ErrorRef(View):
    run_id: str
    event_id: str


class ExplainedError(View):
    """One error of a run, and its place in the tree of causes."""

    event_id: str
    seq: int
    type: str
    at: datetime
    step: int | None
    tool_call_id: str | None
    tool: str | None
    inner_tool: str | None = Field(default=None, description="If `tool` is a router: the tool behind it.")
    provider: str | None
    role: Literal["root", "cascade"]
    caused_by: str | None = Field(description="The error of this run that it follows from; null for a root.")
    root: str = Field(description="The root of its chain: its own id, for a root.")
    link: Link | None = Field(description="The kind of evidence. A root has only `child_run`, or none.")
    evidence: str | None = Field(description="Why it follows from `caused_by` or `origin`, in words.")
    recovered: bool
    category: str
    action: Action
    location: Location | None
    safe_message: str = Field(description="Empty once the run is erased.")
    note: str | None = Field(description="For the location `planning`: what the call used without a source.")
    origin: ErrorRef | None = Field(description="Where the chain begins, if it goes on in a child run.")


class Causes(View):
    run_id: str
    first_cause: str | None = Field(description="The `event_id` of one of `errors`.")
    errors: list[ExplainedError] = Field(description="In log order. A cause may be logged after its effect.")
    origin: ErrorRef | None = Field(default=None, description="The `origin` of the first cause.")
    newer_seqs: list[int] = Field(
        default=[], description="The events that only a newer release reads. The analysis lacks them."
    )


class CauseGroup(View):
    """One first cause, as it recurs across runs."""

    fingerprint: str
    tool: str | None
    provider: str | None
    category: str
    action: Action = Field(description="What the newest of these errors called for.")
    message: str = Field(description="With its values masked. Empty for erased runs.")
    runs: int = Field(description="How many runs have it as their first cause.")
    recovered_runs: int = Field(description="How many more began with this error, and have no first cause.")
    first_seen: datetime
    last_seen: datetime
    examples: list[str] = Field(description="The ids of the newest few runs.")


class CauseRun(View):
    """A run that one first cause occurred in."""

    run_id: str
    agent: str | None
    seen_at: datetime
    recovered: bool = Field(description="The run recovered from this error, and has no first cause.")


class CauseBucket(View):
    """The runs that started in one span of time."""

    start: datetime
    end: datetime
    runs: int
    with_first_cause: int


class RunsQuery(Frozen):
    agent: Name | None = None
    since: Moment | None = Field(default=None, description="At or after this time.")
    until: Moment | None = Field(default=None, description="Before this time.")


class CauseQuery(RunsQuery):
    """Which first causes to group. The times are the errors'."""

    tool: Name | None = Field(default=None, description="The tool that was called, or one behind a router.")
    provider: Name | None = None
    category: Name | None = None
    fingerprint: Name | None = None


class CauseRunQuery(RunsQuery):
    fingerprint: Name
    recovered: bool = Field(default=False, description="The runs that recovered from this error instead.")


class ChartQuery(RunsQuery):
    """The times are those at which runs started, and are widened to whole buckets."""

    buckets: Annotated[int, Field(ge=2, le=1000, description="At most this many.")] = 30
