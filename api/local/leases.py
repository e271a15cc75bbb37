"""One worker at a time: a lease on the database's clock, and an epoch that fences whoever lost it."""

from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import bindparam, select, update

from firstcause.api.local.base import LocalBase
from firstcause.api.local.children import taken_at
from firstcause.api.store import runs_below
from firstcause.eventstore import clock
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.own_events import RunParked, RunParkedData
from firstcause.eventstore.queries import checked
from firstcause.eventstore.tables import runs
from firstcause.projections.drafts import draft_all
from firstcause.projections.run import rules
from firstcause.projections.run.readiness import has_nothing_open
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import Clock, Heartbeats, Lease
from firstcause.recorder.store import LEASE_S, LeaseTerms

_RUNS_A_STATEMENT = 1000
_SHORTEST_PARK = 100_000
_DROPPED = {"error": {"message": "its agent let go of it before it had an answer"}, "stop_reason": "error"}
_NAMED = runs.c.run_id.in_(bindparam("ids", expanding=True))
_LOOK = select(runs.c.run_id, runs.c.epoch, runs.c.status).where(_NAMED, runs.c.tenant == bindparam("tenant"))
_AT_EPOCH = (_NAMED, runs.c.tenant == bindparam("of_tenant"), runs.c.epoch == bindparam("at_epoch"))
_LOCK = select(runs.c.run_id).where(*_AT_EPOCH).with_for_update(skip_locked=True)
_RENEW = (
    update(runs)
    .where(*_AT_EPOCH, unindexed(runs.c.lease_until).is_not(None))
    .values(lease_until=bindparam("until"))
)


def read_clock(store: LocalBase) -> Clock:
    with store.database.reading() as connection:
        return Clock(now=clock.to_time(connection.execute(select(store.database.now)).scalar_one()))


def heartbeat(store: LocalBase, run_id: str, epoch: int, lease_s: float = LEASE_S) -> Lease:
    lease_s = checked(LeaseTerms, lease_s=lease_s).lease_s
    row = _set_lease(store, run_id, epoch, lease_s)
    if row.epoch != epoch:
        raise rules.stale_epoch(run_id, epoch, row.epoch)
    return Lease(run_id=run_id, epoch=epoch, lease_s=lease_s, status=row.status, seq=row.seq)


def heartbeats(store: LocalBase, epochs: Mapping[str, int], lease_s: float | None = None) -> Heartbeats:
    lease_s = None if lease_s is None else checked(LeaseTerms, lease_s=lease_s).lease_s
    held: dict[int, list[str]] = {}
    changed = set(epochs)
    with store.database.reading() as connection:
        now = connection.scalar(select(store.database.now)) if lease_s else None
        for some in _in_batches(list(epochs)):
            for run_id, epoch, status in connection.execute(_LOOK, {"tenant": store.tenant, "ids": some}):
                if epoch == epochs[run_id]:
                    held.setdefault(epoch, []).append(run_id)
                    if status != "cancelled":
                        changed.discard(run_id)
    not_renewed = _renew(store, held, now + int(lease_s * 1e6)) if now and lease_s and held else []
    return Heartbeats(changed=sorted(changed), not_renewed=not_renewed)


def _renew(store: LocalBase, by_epoch: dict[int, list[str]], until: int) -> list[str]:
    """Returns the runs that were locked. A writer that froze with one must not cost the others theirs."""
    skipped: list[str] = []
    with store.database.writing() as connection:
        size = 1 if store.database.is_sharded(connection) else _RUNS_A_STATEMENT
        for epoch, run_ids in by_epoch.items():
            named = {"of_tenant": store.tenant, "at_epoch": epoch}
            for some in _in_batches(run_ids, size):
                free = connection.scalars(_LOCK, named | {"ids": some}).all()
                if free:
                    connection.execute(_RENEW, named | {"ids": free, "until": until})
                skipped += set(some).difference(free)
    return sorted(skipped)


def park(store: LocalBase, run_id: str, epoch: int, wait_s: float | None = None) -> None:
    wait_s = None if wait_s is None else checked(LeaseTerms, lease_s=wait_s).lease_s
    waiting = (store.state(child.run_id) for child in runs_below(store, run_id) if child.undecided)
    expiries = (each.expires_at for state in waiting for each in state.next if each.expires_at)
    # An expiry from before the run was taken is of a child that its worker passed by, as the next would.
    times = [clock.to_micros(moment) for moment in list(expiries) if moment > taken_at(store, run_id)]
    with store.writer.locked(store.author, run_id) as locked:
        change, state, now = locked.change, locked.change.state, locked.row.now
        if state.epoch == epoch and change.head.leased and state.status == "running":
            if wait_s is None and _is_dropped(state):
                change.append(draft_all([{"type": "run.failed", "data": _DROPPED}]), epoch=epoch)
                return
            times += [now + int(wait_s * 1e6)] if wait_s else []
            until = clock.to_time(max(min(times), now + _SHORTEST_PARK)) if times else None
            data = RunParkedData(since=clock.to_time(now), until=until, for_person=wait_s is None)
            change.append_own(RunParked(data=data))
            change.set_lease(None)
            return
    release(store, run_id, epoch)


def _is_dropped(state: RunState) -> bool:
    """It has work, and nothing that a person could be asked about."""
    is_asking = any(call.attempts for call in state.calls.open())
    return not (is_asking or state.nudged or state.is_run_by_a_call or has_nothing_open(state))


def release(store: LocalBase, run_id: str, epoch: int) -> None:
    _set_lease(store, run_id, epoch, None)


def _set_lease(store: LocalBase, run_id: str, epoch: int, lease_s: float | None) -> Any:
    with store.database.writing() as connection:
        row = store.run_row(connection, run_id)
        if row.epoch == epoch:
            until = None if lease_s is None else row.now + int(lease_s * 1e6)
            mine = (runs.c.run_id == run_id, runs.c.run_no == row.run_no, runs.c.epoch == epoch)
            connection.execute(
                update(runs).where(*mine, runs.c.lease_until.is_not(None)).values(lease_until=until)
            )
        return row


def _in_batches(run_ids: list[str], size: int = _RUNS_A_STATEMENT) -> Iterator[list[str]]:
    return (run_ids[start : start + size] for start in range(0, len(run_ids), size))
