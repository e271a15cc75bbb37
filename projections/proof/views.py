"""What verifying, sealing, exporting and erasing are asked, and what they answer."""

from base64 import b64decode
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from firstcause.eventstore.events import Moment, Name
from firstcause.eventstore.queries import Seq
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import View
from firstcause.projections.run.views import RunQuery

PROBLEMS_NAMED = 100
SKETCH_CELLS = 384
MARK_BYTES = 8

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
ProblemKind = Literal["log", "projection", "seal", "file"]


class Problem(View):
    kind: ProblemKind = Field(description="`rebuild` mends a `projection`, and nothing else.")
    run_id: str | None = None
    seq: int | None = None
    detail: str

    def __str__(self) -> str:
        run = "" if self.run_id is None else f"run {self.run_id}"
        place = run if self.seq is None else f"{run}, seq {self.seq}"
        return f"{place}: {self.detail}" if place else self.detail


class Verification(View):
    ok: bool = Field(description="The check is done and found nothing wrong.")
    done: bool = Field(description="False in a report of progress.")
    runs: int
    events: int
    total_events: int | None = Field(description="How many there were when the check began, if known.")
    erased_runs: int
    withheld: int = Field(description="Restricted parts that an export left out, but for their digest.")
    withheld_content: int = Field(
        description="Events whose content this export left out, but for its digest."
    )
    problem_count: int
    problems: list[Problem] = Field(description=f"The first of each bad run, for {PROBLEMS_NAMED} at most.")


class Rebuilt(View):
    runs: int
    mended: int = Field(description="How many runs had projections that disagreed with the log.")
    recounted: bool = Field(description="An index across runs had to be made again.")
    problem_count: int
    problems: list[Problem] = Field(description="Runs whose log is damaged. They were left as they were.")


class SealedRest(Frozen):
    """The runs that a seal does not list."""

    runs: Annotated[int, Field(ge=0)]
    digest: Digest
    sketch: Annotated[
        list[Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+$", max_length=2400)]],
        Field(min_length=SKETCH_CELLS, max_length=SKETCH_CELLS),
    ]


class MarkedRest(SealedRest):
    marks: str = Field(
        description=f"The first {MARK_BYTES} bytes of each run's last hash, sorted, in base64."
    )

    @model_validator(mode="after")
    def _marks_each_run(self) -> Self:
        if len(b64decode(self.marks, validate=True)) != self.runs * MARK_BYTES:
            raise ValueError("it does not mark as many runs as it counts")
        return self


class DatedRest(SealedRest):
    """As release 0.1.0 wrote it."""

    until: Moment = Field(description="Each of these runs had its last event by then.")


class Seal(Frozen):
    firstcause_seal: Literal[1, 2] = Field(description="2 if it has marks.")
    tenant: Name
    sealed_at: Moment
    runs: int
    events: int
    heads: list[tuple[Name, Seq, Digest]] = Field(
        description="A run's id, its last seq and that event's hash."
    )
    rest: MarkedRest | DatedRest | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.runs != len(self.heads) + (self.rest.runs if self.rest else 0):
            raise ValueError("it does not hold as many runs as it counts")
        return self


class SealQuery(Frozen):
    run_ids: list[Name] = Field(default=[], description="By default, every run.")


class ExportQuery(RunQuery):
    """Chooses whole runs: those named, or else all that match."""

    run_ids: list[Name] = []
    format: Literal["jsonl", "csv"] = "jsonl"
    type: Name | None = Field(default=None, description="In CSV: only the events of this type.")
    restricted: bool = Field(default=False, description="With errors' stack and body. The read is recorded.")
    withhold_credentials: bool = Field(
        default=False,
        description="Give only the digest of content with a credential. Its run cannot then be restored.",
    )

    @property
    def filters(self) -> RunQuery:
        return RunQuery(**{name: getattr(self, name) for name in RunQuery.model_fields})

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.run_ids and self.filters != RunQuery():
            raise ValueError("name runs or give filters, not both")
        if self.type and self.format != "csv":
            raise ValueError("only CSV can hold part of a run: JSON Lines needs every event to verify")
        return self


class Restored(View):
    run_id: str
    seq: int
    added: int = Field(description="How many of its events the store did not hold yet.")
    needs_adoption: bool


class Justified(Frozen):
    """Both stay in the log for good, even when the run is erased."""

    reason: Reason
    actor: Name | None = Field(default=None, description="By default, the caller.")


class EraseRequest(Justified):
    """Chooses one run, or those that match both `labels` and `before`. Child runs go with their parent."""

    run_id: Name | None = None
    labels: dict[Name, str | int | float | bool] = {}
    before: Moment | None = Field(
        default=None, description="Runs with no event since, but for holds and restricted reads."
    )
    only: list[Name] | None = Field(default=None, description="Erase no run but these, as a dry run listed.")
    dry_run: bool = False
    vacuum: bool = Field(
        default=True, description="Rewrite a SQLite file afterwards. Writers wait meanwhile."
    )

    @model_validator(mode="after")
    def _chooses_runs(self) -> Self:
        if (self.run_id is not None) == bool(self.labels or self.before):
            raise ValueError("name one run, or else give a label, an age or both")
        return self


class ErasedRun(View):
    run_id: str
    parent_id: str | None
    forked_from: str | None = None
    events: int
    updated_at: datetime


class SparedRun(View):
    run_id: str
    why: Literal["legal_hold", "open", "damaged"]
    detail: str


class Erasure(View):
    dry_run: bool
    erased: list[ErasedRun] = Field(description="In a dry run: those that would be.")
    spared: list[SparedRun]
    already_erased: int
    warning: str | None = Field(default=None, description="Set if erased text is still in the store's files.")
