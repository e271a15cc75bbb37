"""Brings an index up to the end of the feed when it is queried, so that an append does no work for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from sqlalchemy import Connection, select

from firstcause.eventstore import feed
from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Unavailable
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes import checkpoints
from firstcause.projections.indexes.index import Entry, Index

EVENTS_AT_ONCE = 5000


def catch_up(
    database: Database,
    tenant: str,
    index: Index[Entry],
    on_progress: Callable[[int, int], None] | None = None,
) -> None:
    """Saves the entries of every event that committed before this call. Any number may call it at once.

    `on_progress` gets the events done and the events to do. A store that cannot be written to is left behind.
    """
    for start, reached, end in batches(database, tenant, index):
        if on_progress:
            on_progress(max(reached - start, 0), end - start)


def batches(
    database: Database, tenant: str, index: Index[Entry], until: int | None = None
) -> Iterator[tuple[int, int, int]]:
    """`catch_up`, for a caller that may stop early, or that needs only the events up to a position.

    After each batch it gives the checkpoint at the start, the checkpoint now, and the position to reach.
    """
    with suppress(Unavailable):
        end = feed.sequence(database, tenant)
        end = end if until is None else min(until, end)
        with database.reading() as connection:
            start = reached = checkpoints.position(connection, tenant, index.name)
        while reached < end:
            reached = _consume_batch(database, tenant, index, end)
            yield start, min(reached, end), end
        if start < end:
            # Clears the flags of the runs that have stayed quiet, or the next query would look at them all.
            feed.sequence(database, tenant)


@contextmanager
def caught_up(
    database: Database, tenant: str, index: Index[Entry]
) -> Iterator[tuple[Connection, Iterator[list[Entry]]]]:
    """One moment of the store, and in batches the entries that the index's tables lack at that moment.

    Those are few, unless the store cannot be written to. With them, a query sees every acknowledged event.
    """
    catch_up(database, tenant, index)
    with database.snapshot() as connection:
        yield connection, unsaved(connection, tenant, index)


def not_saved(database: Database, tenant: str, index: Index[Entry]) -> Iterator[Entry]:
    """Catches up, and gives the entries that the tables still lack, for an index whose rows never change.

    Its tables can then be read at any later moment. With nothing new in the store, this is two statements.
    """
    with database.reading() as connection:
        if feed.is_end(connection, tenant, checkpoints.position(connection, tenant, index.name)):
            return
    with caught_up(database, tenant, index) as (_, lacking):
        for entries in lacking:
            yield from entries


def _consume_batch(database: Database, tenant: str, index: Index[Entry], end: int) -> int:
    """Returns the checkpoint, wherever it now stands."""
    # Read outside the write transaction, which on SQLite every append would wait for.
    with database.snapshot() as connection:
        after = checkpoints.position(connection, tenant, index.name)
        if after >= end:
            return after
        stretches, reached = feed.stretches(connection, tenant, after, min(after + EVENTS_AT_ONCE, end))
        erased = _erased(connection, stretches)
        entries = index.read(connection, tenant, stretches)
    with database.writing() as connection:
        checkpoints.lock(connection, tenant)
        current = checkpoints.position(connection, tenant, index.name)
        # Another consumer was quicker, or the entries hold content that has been erased since it was read.
        if current != after or _erased(connection, stretches) != erased:
            return current
        index.save(connection, tenant, entries)
        checkpoints.move(connection, tenant, index.name, reached)
    return reached


def _erased(connection: Connection, stretches: Sequence[Stretch]) -> set[int]:
    named = select(runs.c.run_no).where(*feed.runs_of(stretches), runs.c.erased)
    return set(connection.scalars(named))


def unsaved(connection: Connection, tenant: str, index: Index[Entry]) -> Iterator[list[Entry]]:
    """In batches, the entries that the index's tables lack. Takes a snapshot."""
    behind = feed.all_after(connection, tenant, checkpoints.position(connection, tenant, index.name))
    for start in range(0, len(behind), feed.RUNS_AT_ONCE):
        yield index.read(connection, tenant, behind[start : start + feed.RUNS_AT_ONCE])
