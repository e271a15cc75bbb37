"""Checks one run's events, from a database or a file, against their hashes."""

from firstcause.eventstore import bodies
from firstcause.eventstore.records import NO_HASH, Record, chain_hash
from firstcause.projections.proof.views import PROBLEMS_NAMED, Problem, ProblemKind, Verification

# What code that trusts its input raises on a value of the wrong type, form or size.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError, RecursionError)


class Damaged(Exception):
    def __init__(self, run_id: str | None, seq: int | None, detail: str, kind: ProblemKind = "log") -> None:
        self.problem = Problem(kind=kind, run_id=run_id, seq=seq, detail=detail)
        super().__init__(str(self.problem))


class Chain:
    """Give it each event in order, then call `finish`. Both raise `Damaged`."""

    def __init__(self, tenant: str, run_id: str, *, exported_until: int) -> None:
        """Events up to `exported_until` have been through an export, which may leave restricted parts out."""
        self.tenant = tenant
        self.run_id = run_id
        self.seq = 0
        self.hash = NO_HASH
        self.erased = False
        self.withheld = self.withheld_content = 0
        self._exported_until = exported_until
        self._first_blank = self._first_kept = 0

    def add(self, record: Record, *, excused: bool = False) -> None:
        """`excused`: an export says that it left this event's content out."""
        seq = self.seq + 1
        if record.seq != seq:
            raise self.damaged(seq, "the event is missing or out of order")
        if not record.content:
            raise self.damaged(seq, "the event's body is missing")
        try:
            content = _digest(record.content)
            restricted = None if record.restricted is None else _digest(record.restricted)
        except MALFORMED:
            raise self.damaged(seq, "the event's body cannot be read") from None
        if record.restricted and bodies.has_masked_copy(record.restricted):
            raise self.damaged(seq, "the event's restricted part was changed: no store masks one")
        if record.hash != chain_hash(self.hash, record, content, restricted):
            raise self.damaged(seq, "the event or its content was changed: it does not match its hash")
        if (record.tenant, record.run_id) != (self.tenant, self.run_id):
            raise self.damaged(seq, "the event belongs to another run")
        if (record.type == "run.started") != (seq == 1):
            raise self.damaged(seq, "a run has one run.started, as its first event")
        self.seq, self.hash = seq, record.hash
        self._note_what_is_withheld(record, excused)

    def _note_what_is_withheld(self, record: Record, excused: bool) -> None:
        if record.type == "run.erased":
            self.erased = True
            return
        has_content = bodies.salt_of(record.content) is not None
        has_restricted = record.restricted is not None and bodies.salt_of(record.restricted) is not None
        left_out = record.restricted is not None and not has_restricted
        self.withheld += left_out and has_content
        self.withheld_content += excused
        if has_content or has_restricted:
            self._first_kept = self._first_kept or record.seq
        if not (has_content or excused) or (left_out and record.seq > self._exported_until):
            self._first_blank = self._first_blank or record.seq

    def finish(self) -> None:
        if self.erased and self._first_kept:
            raise self.damaged(self._first_kept, "the run is erased, yet this event still has content")
        if not self.erased and self._first_blank:
            raise self.damaged(self._first_blank, "the event's content is gone, and no erasure is recorded")

    def damaged(self, seq: int, detail: str) -> Damaged:
        return Damaged(self.run_id, seq, detail)


def _digest(body: bytes) -> bytes:
    digest = bodies.digest_of(body)
    # Either could let other parts give the same hashed bytes.
    if len(digest) != len(NO_HASH) or digest == NO_HASH:
        raise ValueError("not a digest")
    return digest


class Findings:
    """The running totals of a check. Past the first problems it only counts, so its size is bounded."""

    def __init__(self, total_events: int | None = None) -> None:
        self.total_events = total_events
        self.runs = self.events = self.erased_runs = self.withheld = self.withheld_content = (
            self.problem_count
        ) = 0
        self.problems: list[Problem] = []

    def count(self, chain: Chain) -> None:
        self.runs += 1
        self.events += chain.seq
        self.erased_runs += chain.erased
        self.withheld += chain.withheld
        self.withheld_content += chain.withheld_content

    def add(self, problem: Problem) -> None:
        """One problem for each run, and the graver one: a projection's can be mended."""
        for place, known in enumerate(self.problems):
            if problem.run_id is not None and known.run_id == problem.run_id:
                if known.kind == "projection" and problem.kind != "projection":
                    self.problems[place] = problem
                return
        self.problem_count += 1
        if len(self.problems) < PROBLEMS_NAMED:
            self.problems.append(problem)

    def report(self, *, done: bool) -> Verification:
        return Verification(ok=done and not self.problem_count, done=done, **vars(self))
