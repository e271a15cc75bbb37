"""Making the stored projections again from the log."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from sqlalchemy import Connection, func, select

from firstcause.api.local.base import LocalBase
from firstcause.api.local.verification import (
    HAS_ROW,
    RUNS_AT_ONCE,
    check_feed_and_indexes,
    confirmed,
    runs_after,
)
from firstcause.api.store import OnProgress
from firstcause.eventstore import feed_faults
from firstcause.eventstore.block_index import first_with
from firstcause.eventstore.feed_faults import Fault
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import NO_HASH
from firstcause.eventstore.tables import events, runs
from firstcause.projections.indexes import upkeep
from firstcause.projections.proof.chain import Damaged, Findings
from firstcause.projections.proof.views import Rebuilt
from firstcause.projections.refold import Inspection


def rebuild(store: LocalBase, on_progress: OnProgress | None = None) -> Rebuilt:
    findings = Findings()
    with store.database.reading() as connection:
        extent = select(func.count(), func.max(runs.c.run_no)).where(runs.c.tenant == store.tenant)
        total, newest = connection.execute(extent).one()
    mended: set[str | None] = set()
    wrong_indexes: set[str] = set()

    def mend_feed(faults: Sequence[Fault]) -> None:
        wrong_indexes.update(upkeep.mend_feed(store.database, store.tenant, faults))
        mended.update(fault.run.run_id for fault in faults)

    for some, has_rows in _runs_to_rebuild(store, newest):
        rebuilt: list[RunKey] = []
        up_to_date = _up_to_date(store, some) if has_rows else set()
        for run in some:
            try:
                if run not in up_to_date and _rebuild_run(store, run, has_row=has_rows):
                    mended.add(run.run_id)
                rebuilt.append(run)
                findings.runs += 1
            except Damaged as damage:
                findings.add(damage.problem)
            if on_progress:
                on_progress(findings.runs, max(total, findings.runs))
        # Outside the runs' locks, so that no writer waits for it.
        with store.database.snapshot() as connection:
            faults, problems = check_feed_and_indexes(connection, store.tenant, rebuilt)
        for index_name, problem in confirmed(store, rebuilt, problems):
            wrong_indexes.add(index_name)
            mended.add(problem.run_id)
        if faults:
            mend_feed(faults)
    while faults := _feed_faults_across_runs(store):
        mend_feed(faults)
    return Rebuilt(
        runs=findings.runs,
        mended=len(mended),
        recounted=upkeep.rebuild(store.database, store.tenant, wrong_indexes),
        problem_count=findings.problem_count,
        problems=findings.problems,
    )


def _runs_to_rebuild(store: LocalBase, newest: int | None) -> Iterator[tuple[list[RunKey], bool]]:
    """A few runs at a time, and whether they still have their rows."""
    after = None
    while newest is not None and (after is None or after < newest):
        with store.database.reading() as connection:
            some = runs_after(connection, store.tenant, after, RUNS_AT_ONCE)
        yield some, True
        after = some[-1].run_no if some else newest
    key = 0
    while True:
        with store.database.reading() as connection:
            lost = _without_a_row(connection, store.tenant, key)
        if not lost:
            return
        yield list(lost.values()), False
        key = max(lost)


def _feed_faults_across_runs(store: LocalBase) -> list[Fault]:
    with store.database.reading() as connection:
        return feed_faults.across_runs(connection, store.tenant, RUNS_AT_ONCE)


def _up_to_date(store: LocalBase, some: Sequence[RunKey]) -> set[RunKey]:
    """Those that need nothing written, as most do. They are spared their lock and a commit."""
    found = set()
    with store.database.snapshot() as connection:
        for run in some:
            inspection = Inspection(connection, store.tenant, run)
            with suppress(Damaged):  # `_rebuild_run` names it
                inspection.check()
                if not inspection.needs_saving():
                    found.add(run)
    return found


def _rebuild_run(store: LocalBase, run: RunKey, *, has_row: bool) -> bool:
    """Whether anything was wrong. Locks by itself: a writer would load what may be damaged."""
    this = (runs.c.run_id == run.run_id, runs.c.run_no == run.run_no, runs.c.tenant == store.tenant)
    with store.database.writing() as connection:
        connection.execute(select(runs.c.run_no).where(*this).with_for_update()).all()
        inspection = Inspection(connection, store.tenant, run)
        inspection.check()
        if not has_row:
            row = {**run._asdict(), "tenant": store.tenant, "seq": 0, "hash": NO_HASH}
            connection.execute(store.database.insert(runs).on_conflict_do_nothing(), row)
        if not connection.execute(runs.update().where(*this).values(hash=NO_HASH)).rowcount:
            raise Damaged(run.run_id, 1, "another run's row has taken this run's id or number")
        inspection.refold.save(store.database, connection, NO_HASH)
    if inspection.disagreement:
        # A change that adds nothing makes this process forget the state that it had loaded.
        with store.writer.locked(store.author, run.run_id):
            pass
    return inspection.disagreement is not None


def _without_a_row(connection: Connection, tenant: str, after_key: int) -> dict[int, RunKey]:
    starts = select(events.c.event_key, events.c.run_no, events.c.run_id).where(
        events.c.tenant == tenant, first_with("type", "run.started"), events.c.event_key > after_key, ~HAS_ROW
    )
    found = connection.execute(starts.order_by(events.c.event_key).limit(RUNS_AT_ONCE))
    return {key: RunKey(run_no, run_id) for key, run_no, run_id in found}
