"""Checking a store against its own hashes and against a seal, and making seals."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, Executable, exists, func, literal_column, select

from firstcause.api.local.base import LocalBase
from firstcause.api.scratch import scratch_file
from firstcause.eventstore import clock, feed_faults, log
from firstcause.eventstore.audit import find_run
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.feed_faults import Fault
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import SEQ_BITS
from firstcause.eventstore.tables import events, runs
from firstcause.projections.indexes import upkeep
from firstcause.projections.proof.chain import MALFORMED, Damaged, Findings
from firstcause.projections.proof.heads import Head
from firstcause.projections.proof.seals import SealCheck, make_seal
from firstcause.projections.proof.views import PROBLEMS_NAMED, Problem, Seal, Verification
from firstcause.projections.refold import Inspection

RUNS_AT_ONCE = 50
HAS_ROW = exists().where(*(runs.c[name] == events.c[name] for name in ("run_id", "run_no", "tenant")))
"""Of an event: its run is in `runs`."""
_HEADS_AT_ONCE = 2000


def runs_after(connection: Connection, tenant: str, after: int | None, limit: int) -> list[RunKey]:
    listed = select(runs.c.run_no, runs.c.run_id).where(runs.c.tenant == tenant)
    if after is not None:
        listed = listed.where(runs.c.run_no > after)
    return [RunKey(*row) for row in connection.execute(listed.order_by(runs.c.run_no).limit(limit))]


def verify_steps(store: LocalBase, seal: Seal | None = None) -> Iterator[Verification]:
    if seal and seal.tenant != store.tenant:
        raise Refused("invalid_request", f"the seal is of tenant {seal.tenant}, not of {store.tenant}")
    return _verify_against(store, seal) if seal else _verify(store, None)


def _verify_against(store: LocalBase, seal: Seal) -> Iterator[Verification]:
    with scratch_file() as scratch:
        yield from _verify(store, SealCheck(seal, scratch))


def _verify(store: LocalBase, sealed: SealCheck | None) -> Iterator[Verification]:
    with store.database.reading() as connection:
        extent = select(func.sum(runs.c.seq), func.max(runs.c.run_no)).where(runs.c.tenant == store.tenant)
        total, newest = connection.execute(extent).one()
    findings = Findings(int(total or 0))
    after = None
    # Runs that begin meanwhile are left for the next check, or a busy store's would never end.
    while newest is not None and (after is None or after < newest):
        yield findings.report(done=False)
        # Short snapshots: each run is seen at one moment, and no checkpoint or vacuum waits for long.
        with store.database.snapshot() as connection:
            some = runs_after(connection, store.tenant, after, RUNS_AT_ONCE)
            sound = [run for run in some if _verify_run(store, connection, run, findings, sealed)]
            faults, problems = check_feed_and_indexes(connection, store.tenant, sound)
        for problem in (*map(_misplaced, faults), *(each for _, each in confirmed(store, sound, problems))):
            findings.add(problem)
        after = some[-1].run_no if some else newest
    with store.database.snapshot() as connection:
        for run_id, seq, placed in connection.execute(_strays(store.tenant)):
            findings.add(_stray(run_id, seq, placed=bool(placed)))
        for fault in feed_faults.across_runs(connection, store.tenant, PROBLEMS_NAMED):
            findings.add(_misplaced(fault))
        wrong_totals = list(upkeep.check_totals(connection, store.tenant))
    for problem in upkeep.confirmed(store.database, store.tenant, wrong_totals, upkeep.check_totals):
        findings.add(problem)
    for problem in sealed.problems(partial(_find_nearest, store)) if sealed else ():
        findings.add(problem)
    yield findings.report(done=True)


def check_feed_and_indexes(
    connection: Connection, tenant: str, sound: Sequence[RunKey]
) -> tuple[list[Fault], list[tuple[str, Problem]]]:
    """Only the feed says how much of a run an index should have, so a fault in it ends the run's check."""
    faults = list(feed_faults.in_runs(connection, sound))
    misplaced = {fault.run for fault in faults}
    return faults, list(upkeep.check_runs(connection, tenant, [run for run in sound if run not in misplaced]))


def confirmed(
    store: LocalBase, sound: Sequence[RunKey], problems: list[tuple[str, Problem]]
) -> list[tuple[str, Problem]]:
    """Takes the problems that `check_feed_and_indexes` gave, once its snapshot has ended."""

    def check_again(connection: Connection, tenant: str) -> list[tuple[str, Problem]]:
        return check_feed_and_indexes(connection, tenant, sound)[1]

    return upkeep.confirmed(store.database, store.tenant, problems, check_again)


def _misplaced(fault: Fault) -> Problem:
    detail = "the feed does not agree with the log: run firstcause rebuild"
    return Problem(kind="projection", run_id=str(fault.run.run_id), seq=fault.seq, detail=detail)


def _find_nearest(store: LocalBase, heads: Iterable[Head]) -> list[Head]:
    nearest: list[Head] = []
    for head in heads:
        with store.database.snapshot() as connection, suppress(*MALFORMED):
            if run := find_run(connection, store.tenant, head.run_id):
                found = log.read_run(connection, run, until=head.seq, content=False)
                nearest += map(Head.at, deque(found, maxlen=1))
    return nearest


def _verify_run(
    store: LocalBase, connection: Connection, run: RunKey, findings: Findings, sealed: SealCheck | None
) -> bool:
    """Whether its log and its row are sound, so that the indexes can be compared with them."""
    if not isinstance(run.run_id, str):
        findings.add(Problem(kind="log", run_id=str(run.run_id), detail="the run's id is not text"))
        return False
    inspection = Inspection(connection, store.tenant, run)
    try:
        inspection.check(sealed.see if sealed else None)
        problem = inspection.disagreement
    except Damaged as damage:
        problem = damage.problem
    if problem:
        findings.add(problem)
    findings.count(inspection.refold.chain)
    return problem is None


def seal(store: LocalBase, *run_ids: str) -> Seal:
    named = list(dict.fromkeys(run_ids))
    now = clock.now()
    with store.database.reading() as connection:
        rows = (store.run_row(connection, name) for name in named) if named else _heads(store, connection)
        heads = (Head(row.run_id, row.seq, row.hash) for row in rows)
        try:
            return make_seal(store.tenant, heads, now, list_all=bool(named))
        except MALFORMED:
            raise Refused("incompatible_store", "a run's row is damaged: run firstcause verify") from None


def _heads(store: LocalBase, connection: Connection) -> Iterator[Any]:
    listed = select(*runs.c["run_no", "run_id", "seq", "hash"])
    listed = listed.where(runs.c.tenant == store.tenant).order_by(runs.c.run_no).limit(_HEADS_AT_ONCE)
    rows = connection.execute(listed).all()
    while rows:
        yield from rows
        rows = connection.execute(listed.where(runs.c.run_no > rows[-1].run_no)).all()


def _strays(tenant: str) -> Executable:
    """The events that no run's row leads to, and so no refold has seen."""
    placed = events.c.event_key.op(">>")(literal_column(str(SEQ_BITS))) == events.c.run_no
    found = select(events.c.run_id, func.min(events.c.seq), placed.label("placed"))
    found = found.where(events.c.tenant == tenant, ~placed | ~HAS_ROW)
    return (
        found.group_by(events.c.run_id, "placed").order_by(func.min(events.c.event_key)).limit(PROBLEMS_NAMED)
    )


def _stray(run_id: object, seq: object, *, placed: bool) -> Problem:
    return Problem(
        kind="projection" if placed else "log",
        run_id=str(run_id),
        seq=seq if isinstance(seq, int) else None,
        detail="the event has no row in runs: run firstcause rebuild"
        if placed
        else "the event's key or run number was changed",
    )
