"""Brings an index up to the end of the feed when it is queried, so that an append does no work for it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, select

from firstcause.eventstore import feed
from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Unavailable
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes import checkpoints
from firstcause.projections.indexes.index import Entry, Index
from firstcause.projections.search import Indexing

EVENTS_AT_ONCE = 5000
A_WHILE_S = 1.0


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


def catch_up_for_a_while(
    database: Database, tenant: str, indexes: Sequence[Index[Any]], until: int | None
) -> Indexing | None:
    """How far the first index that is still behind has come, if any is.

    Give its `total` as `until` the next time, so that writers cannot prolong the wait.
    """
    pauses_at = time.monotonic() + A_WHILE_S
    for index in indexes:
        if not _is_at_end(database, tenant, index):
            for _, reached, end in batches(database, tenant, index, until):
                if reached < end and time.monotonic() >= pauses_at:
                    return Indexing(done=reached, total=end)
    return None


def _is_at_end(database: Database, tenant: str, index: Index[Entry]) -> bool:
    with database.reading() as connection:
        return feed.is_end(connection, tenant, checkpoints.position(connection, tenant, index.name))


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
    if _is_at_end(database, tenant, index):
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
        stretches, reached = feed.stretches(connection, tenant, after, end, EVENTS_AT_ONCE)
        erased = _erased(connection, stretches)
        entries = index.read(connection, tenant, stretches)
    with database.writing() as connection:
        checkpoints.lock(connection, tenant)
        current = checkpoints.position(connection, tenant, index.name)
        # Another consumer was quicker, or the entries hold content that has been erased since it was read.
        if current != after or _erased(connection, stretches) != erased:
            return current
        # A repair of the feed sets every checkpoint to 0, which shows no change if it stood there.
        if not after and feed.stretches(connection, tenant, after, reached)[0] != stretches:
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
