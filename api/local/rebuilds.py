"""Making the stored projections again from the log."""

from collections.abc import Iterator

from sqlalchemy import Connection, exists, func, select

from firstcause.api.local.base import LocalBase
from firstcause.api.local.verification import runs_after
from firstcause.api.store import OnProgress
from firstcause.eventstore.block_index import first_with
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import NO_HASH
from firstcause.eventstore.tables import events, runs
from firstcause.projections.indexes import upkeep
from firstcause.projections.proof.chain import Damaged, Findings
from firstcause.projections.proof.views import Rebuilt
from firstcause.projections.refold import Inspection

_AT_ONCE = 1000


def rebuild(store: LocalBase, on_progress: OnProgress | None = None) -> Rebuilt:
    findings = Findings()
    with store.database.reading() as connection:
        extent = select(func.count(), func.max(runs.c.run_no)).where(runs.c.tenant == store.tenant)
        total, newest = connection.execute(extent).one()
    mended = 0
    wrong_indexes: set[str] = set()
    for run, has_row in _runs_to_rebuild(store, newest):
        try:
            mended += _rebuild_run(store, run, wrong_indexes, has_row=has_row)
            findings.runs += 1
        except Damaged as damage:
            findings.add(damage.problem)
        if on_progress:
            on_progress(findings.runs, max(total, findings.runs))
    return Rebuilt(
        runs=findings.runs,
        mended=mended,
        recounted=upkeep.rebuild(store.database, store.tenant, wrong_indexes),
        problem_count=findings.problem_count,
        problems=findings.problems,
    )


def _runs_to_rebuild(store: LocalBase, newest: int | None) -> Iterator[tuple[RunKey, bool]]:
    """Each run, and whether it still has its row."""
    after = None
    while newest is not None and (after is None or after < newest):
        with store.database.reading() as connection:
            some = runs_after(connection, store.tenant, after, _AT_ONCE)
        yield from ((run, True) for run in some)
        after = some[-1].run_no if some else newest
    key = 0
    while True:
        with store.database.reading() as connection:
            lost = _without_a_row(connection, store.tenant, key)
        if not lost:
            return
        yield from ((run, False) for run in lost.values())
        key = max(lost)


def _rebuild_run(store: LocalBase, run: RunKey, wrong_indexes: set[str], *, has_row: bool) -> bool:
    """Whether anything was wrong. Adds to `wrong_indexes` those that are wrong about the run.

    Locks by itself: a writer would load what may be damaged.
    """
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
        problems = upkeep.check_run(connection, store.tenant, run)
    wrong_indexes.update(problems)
    if inspection.disagreement:
        # A change that adds nothing makes this process forget the state that it had loaded.
        with store.writer.locked(store.author, run.run_id):
            pass
    return bool(inspection.disagreement or problems)


def _without_a_row(connection: Connection, tenant: str, after_key: int) -> dict[int, RunKey]:
    has_row = exists().where(*(runs.c[name] == events.c[name] for name in ("run_id", "run_no", "tenant")))
    starts = select(events.c.event_key, events.c.run_no, events.c.run_id).where(
        events.c.tenant == tenant, first_with("type", "run.started"), events.c.event_key > after_key, ~has_row
    )
    found = connection.execute(starts.order_by(events.c.event_key).limit(_AT_ONCE))
    return {key: RunKey(run_no, run_id) for key, run_no, run_id in found}
