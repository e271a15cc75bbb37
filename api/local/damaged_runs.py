"""Lets holds and erasures reach a run that cannot be loaded. They add events, and hide no damage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from sqlalchemy import Connection, Row, func, select

from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change, Locked
from firstcause.api.local.head import Head
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, event_key
from firstcause.eventstore.tables import events
from firstcause.projections import run_index, snapshots
from firstcause.projections.proof.chain import MALFORMED, Damaged
from firstcause.projections.refold import Inspection, Refold
from firstcause.projections.run.state import RunState

_ENDING_A_HOLD = ("hold.lifted", "run.forked")  # a hold in a fork's copied history is its source's


class LockedWithoutState(Locked):
    """Its state says only where the run ends, and whether it is erased or under a legal hold."""


def is_damage(error: Exception) -> bool:
    """Whether reading a run failed over what is stored of it."""
    return error.code == "incompatible_store" if isinstance(error, Refused) else isinstance(error, MALFORMED)


def is_beyond_repair(store: LocalBase, run_id: str) -> bool:
    """It cannot be loaded, not even after a rebuild. So it can neither go on nor be cancelled."""
    with store.database.snapshot() as connection:
        row = store.run_row(connection, run_id)
        return _loaded(connection, row) is None and _refolded(connection, row) is None


def is_held_by_its_log(store: LocalBase, run_id: str) -> bool:
    """Whatever its row says, which may be what is damaged."""
    with store.database.snapshot() as connection:
        row = store.run_row(connection, run_id)
        state = _loaded(connection, row)
        return state.legal_hold if state else _end_and_hold(connection, row)[1]


def _loaded(connection: Connection, row: Row[Any]) -> RunState | None:
    try:
        state = snapshots.read_state(connection, RunKey(row.run_no, row.run_id))
    except Exception as error:
        if not is_damage(error):
            raise
        return None
    return state if state.seq == row.seq else None


def _end_and_hold(connection: Connection, row: Row[Any]) -> tuple[int, bool]:
    """The last seq, and whether a hold stands, by the events' keys and types alone."""
    keys = events.c.event_key.between(event_key(row.run_no, 0), event_key(row.run_no, MAX_SEQ))
    last_key = func.max(events.c.event_key)
    of_holds = (last_key.filter(events.c.type.in_(kinds)) for kinds in (["hold.placed"], _ENDING_A_HOLD))
    found = connection.execute(select(last_key, *of_holds).where(events.c.run_id == row.run_id, keys)).one()
    last, placed, ended = ((key or 0) & MAX_SEQ for key in found)
    return last, placed > ended


@contextmanager
def locked_even_if_damaged(store: LocalBase, connection: Connection, run_id: str) -> Iterator[Locked]:
    """`Writer.also`. A run whose log is sound is rebuilt if it cannot be loaded otherwise."""
    with ExitStack() as stack:
        try:
            locked = stack.enter_context(store.writer.also(connection, store.author, run_id))
        except Exception as error:
            if not is_damage(error):
                raise
            row = store.run_row(connection, run_id)  # the failed try has taken its lock
            if refold := _refolded(connection, row):
                refold.save(store.database, connection, row.hash)
                locked = stack.enter_context(store.writer.also(connection, store.author, run_id))
            else:
                locked = stack.enter_context(_without_state(store, connection, row))
        yield locked


def _refolded(connection: Connection, row: Row[Any]) -> Refold | None:
    inspection = Inspection(connection, row.tenant, RunKey(row.run_no, row.run_id))
    try:
        inspection.check()
    except Damaged:
        return None
    return inspection.refold


@contextmanager
def _without_state(store: LocalBase, connection: Connection, row: Row[Any]) -> Iterator[Locked]:
    """New events follow the hash in the run's row. Of the row, only what they change is written."""
    run = RunKey(row.run_no, row.run_id)
    last, is_held = _end_and_hold(connection, row)
    state = RunState(run.run_id, seq=max(row.seq, last), updated_at=row.updated_at)
    state.mode, state.erased = "observed", row.erased  # so that no rule of a guarded run applies
    # Either the row or the log may be what is damaged.
    state.legal_hold = row.legal_hold or is_held
    columns = run_index.run_columns(state) | {"legal_hold": row.legal_hold}
    head = Head(run, state, row.hash, b"", state.seq, columns, leased=False, needs_adoption=False)
    change = Change(head, store.author, lambda: nullcontext(connection), held=False)
    yield LockedWithoutState(change, connection, row)
    # A new last event may let a run load that lacks its earlier ones. No worker may then go on with it.
    change.columns.update(ready_at=None, needs_adoption=row.mode == "guarded" and not state.erased)
    if commit := change.to_commit():
        store.writer.apply(connection, change, commit)
