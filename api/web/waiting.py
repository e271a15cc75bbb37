"""Which runs need a person, the longest wait first. Only runs in the index `needs_person` are read."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, func, literal, or_, select, tuple_

from firstcause.api.local.store import LocalStore
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import bad_cursor, from_cursor, to_cursor
from firstcause.eventstore.tables import runs
from firstcause.projections import snapshots
from firstcause.projections.run.next import next_actions
from firstcause.projections.run.state import RunState

_RUNS_CHECKED = 100
_STATUS = unindexed(runs.c.status)
_GOES_ON = or_(_STATUS != "cancelled", func.coalesce(runs.c.interrupted, False))
_ASKS = _GOES_ON & or_(_STATUS == "waiting", runs.c.undecided > 0)


class Waiting(NamedTuple):
    run_id: str
    cursor: str


class Counts(NamedTuple):
    decisions: int
    halted_runs: int
    runs_with_writes: int
    """That wait for nothing else, and that no worker holds."""
    are_more: bool


def longest_waiting(store: LocalStore, agent: str | None, after: str | None, limit: int) -> list[Waiting]:
    # A run that 0.1.0 wrote last has no `asked_at`.
    order = (func.coalesce(runs.c.asked_at, runs.c.updated_at), unindexed(runs.c.run_id))
    page = select(*order).where(*_own(store, agent)).order_by(*order).limit(limit)
    if after:
        page = page.where(tuple_(*order) > tuple_(*_place(after)))
    with store.database.reading() as connection:
        return [Waiting(run_id, f"{since}.{to_cursor(run_id)}") for since, run_id in connection.execute(page)]


def _place(cursor: str) -> tuple[ColumnElement[int], ColumnElement[str]]:
    since, _, run = cursor.partition(".")
    if not (since.isascii() and since.isdigit() and len(since) < 19):
        raise bad_cursor()
    return literal(int(since), BigInteger), literal(from_cursor(run)[0])


def count(store: LocalStore, agent: str | None = None) -> Counts:
    is_halted = (_STATUS == "waiting") & (runs.c.undecided == 0)
    sums = select(
        func.sum(runs.c.undecided).filter(_GOES_ON),
        func.count().filter(is_halted),
        func.count().filter(~_ASKS),
    )
    with store.database.reading() as connection:
        decisions, halted, others = connection.execute(sums.where(*_own(store, agent))).one()
    writes = _count_runs_with_writes(store, agent) if others else 0
    return Counts(decisions or 0, halted, writes, others > _RUNS_CHECKED)


def anything_waits(store: LocalStore) -> bool:
    with store.database.reading() as connection:
        if connection.scalar(select(runs.c.run_id).where(*_own(store, None), _ASKS).limit(1)):
            return True
    return _count_runs_with_writes(store, None) > 0


def _count_runs_with_writes(store: LocalStore, agent: str | None) -> int:
    """Among the first hundred that ask for nothing else. A worker that holds a run settles its writes."""
    is_free = or_(runs.c.lease_until.is_(None), unindexed(runs.c.lease_until) <= store.database.now)
    others = select(runs.c.run_no, runs.c.run_id, runs.c.status).where(*_own(store, agent), ~_ASKS, is_free)
    with store.database.reading() as connection:
        rows = connection.execute(others.limit(_RUNS_CHECKED)).all()
    # A run that has stopped may be listed for its halt, or by a migration's guess.
    stopped = [RunKey(row.run_no, row.run_id) for row in rows if row.status in ("cancelled", "failed")]
    if not stopped:
        return len(rows)
    with store.database.snapshot() as connection:
        states = snapshots.read_states(connection, stopped)
    return len(rows) - len(stopped) + sum(map(_has_write_to_settle, states))


def _has_write_to_settle(state: RunState) -> bool:
    return bool(state.repeated_writes) or any(each.action == "query_receipt" for each in next_actions(state))


def _own(store: LocalStore, agent: str | None) -> list[Any]:
    of_agent = [unindexed(runs.c.agent) == agent] if agent else []
    return [runs.c.tenant == store.tenant, runs.c.needs_person, *of_agent]
