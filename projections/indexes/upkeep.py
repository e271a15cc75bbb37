"""What erasure, `verify` and `rebuild` do to every index."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from firstcause.eventstore import feed, feed_faults
from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Unavailable
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.feed_faults import Fault
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.scrub import scrub
from firstcause.projections.indexes import checkpoints
from firstcause.projections.indexes.consumer import EVENTS_AT_ONCE, catch_up
from firstcause.projections.indexes.index import Index
from firstcause.projections.indexes.registry import INDEXES
from firstcause.projections.proof.views import Problem

Finding = TypeVar("Finding")


def forget(connection: Connection, tenant: str, runs: Sequence[RunKey]) -> None:
    """In the transaction that erases them, once it has their locks. A waiting consumer finds them erased."""
    checkpoints.lock(connection, tenant)
    for index in INDEXES:
        index.forget(connection, tenant, runs)


def scrub_files(database: Database, *, vacuum: bool = True) -> str | None:
    """After an erasure. Gives why erased text may still be in a SQLite store's files, if it may."""
    return scrub(database, [index.scrub for index in INDEXES if index.scrub], vacuum=vacuum)


def check_runs(connection: Connection, tenant: str, runs: Sequence[RunKey]) -> Iterator[tuple[str, Problem]]:
    """Of a few runs whose logs and rows have been checked. Gives each problem with its index's name."""
    for index in INDEXES if runs else ():
        consumed = feed.up_to(connection, runs, checkpoints.position(connection, tenant, index.name))
        for some in _in_batches(consumed):
            yield from ((index.name, problem) for problem in index.check_runs(connection, tenant, some))


def _in_batches(stretches: Sequence[Stretch]) -> Iterator[list[Stretch]]:
    """No more events at once than the consumer holds, unless one run has more."""
    batch: list[Stretch] = []
    for stretch in stretches:
        if batch and sum(each.last_seq for each in (*batch, stretch)) > EVENTS_AT_ONCE:
            yield batch
            batch = []
        batch.append(stretch)
    yield batch


def check_totals(connection: Connection, tenant: str) -> Iterator[Problem]:
    """Takes a snapshot."""
    for index in INDEXES:
        yield from _check_totals(connection, tenant, index)


def confirmed(
    database: Database,
    tenant: str,
    found: list[Finding],
    check: Callable[[Connection, str], Iterable[Finding]],
) -> list[Finding]:
    """What a check of the indexes has found, without its false alarms. Call it outside any transaction.

    On Citus each node's snapshot begins at its own moment, so an index that moved in between looks wrong.
    The check is then made again while no index can move.
    """
    if not found:
        return found
    with database.reading() as connection:
        if not database.is_sharded(connection):
            return found
    with suppress(Unavailable), database.writing() as locking:
        checkpoints.lock(locking, tenant)
        with database.snapshot() as connection:
            found = list(check(connection, tenant))
    return found


def rebuild(database: Database, tenant: str, known_wrong: Collection[str]) -> bool:
    """Makes again each index that is named or has wrong totals. Returns whether there was any."""
    with database.snapshot() as connection:
        wrong = [
            index
            for index in INDEXES
            if index.name in known_wrong or any(_check_totals(connection, tenant, index))
        ]
    for index in wrong:
        with database.writing() as connection:
            checkpoints.lock(connection, tenant)
            _empty(connection, tenant, index)
        if index.scrub and database.engine.dialect.name == "sqlite":
            index.scrub(database)
        catch_up(database, tenant, index)
    return bool(wrong)


def mend_feed(database: Database, tenant: str, faults: Sequence[Fault]) -> list[str]:
    """Empties every index with it, or they would count events twice. Returns their names, for `rebuild`."""
    with database.writing() as connection:
        checkpoints.lock(connection, tenant)
        for index in INDEXES:
            _empty(connection, tenant, index)
        # Last, since every reader of the feed may have to wait for its new rows.
        feed_faults.mend(database, connection, tenant, faults)
    return [index.name for index in INDEXES]


def _empty(connection: Connection, tenant: str, index: Index[Any]) -> None:
    index.clear(connection, tenant)
    checkpoints.move(connection, tenant, index.name, 0)


def _check_totals(connection: Connection, tenant: str, index: Index[Any]) -> Iterator[Problem]:
    if checkpoints.position(connection, tenant, index.name) > feed.end_of(connection, tenant):
        detail = f"the checkpoint of {index.name} is past the end of the feed: run firstcause rebuild"
        yield Problem(kind="projection", detail=detail)
    yield from index.check_totals(connection, tenant)
