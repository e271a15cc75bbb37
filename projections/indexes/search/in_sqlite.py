"""The digests in SQLite's FTS5.

FTS5 keeps no copy of a row, and must be told its terms to delete it. So `search_terms` keeps them. While FTS5
is being filled anew, the one row of `search_refill` has the first key that it lacks.

An erasure fills it anew, in time proportional to all that is indexed. Searches are complete but slower
meanwhile, and after a crash they stay so until the next erasure.
"""

import time
from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, LargeBinary, cast, column, exc, func, select, table

from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.database import Database
from firstcause.eventstore.log import RunKey
from firstcause.projections.indexes.search import storage
from firstcause.projections.indexes.search.storage import (
    Matches,
    Span,
    Storage,
    in_order,
    rows_of,
    to_matches,
)
from firstcause.projections.indexes.search.terms import WIDTH, Entry, each_digest
from firstcause.projections.tables import search_terms

# Another process that waits to write looks again every tenth of a second.
_TURN_S, _PAUSE_S = 1.0, 0.15
_PAST_EVERY_KEY = 2**63 - 1
_stored = search_terms.c
_words = table("search_words", column("rowid", BigInteger), column("search_words"))
_refill = table("search_refill", column("next_key", BigInteger))
_ADD_WORDS = "INSERT INTO search_words (rowid, terms) VALUES (?, ?)"
_REMOVE_WORDS = "INSERT INTO search_words (search_words, rowid, terms) VALUES ('delete', ?, ?)"
_ADD_ROW = "INSERT INTO search_terms (event_key, run_id, terms, tenant, part) VALUES (?, ?, ?, ?, 0)"
# A SQLite column may hold anything. Erasure, `verify` and `rebuild` must still run.
_AS_BYTES = select(_stored.event_key, _stored.run_id, cast(_stored.terms, LargeBinary)).order_by(
    _stored.event_key
)


class InSQLite(Storage):
    def add(self, entries: Sequence[Entry]) -> None:
        # FTS5 begins a new segment at each key that is lower than the one before.
        by_key = sorted(entries)
        self._connection.exec_driver_sql(_ADD_ROW, [(*each, self._tenant) for each in by_key])
        _tell_fts5(self._connection, _ADD_WORDS, self._within_fts5(by_key))

    def of_runs(self, runs: Sequence[RunKey]) -> list[Entry]:
        found = _AS_BYTES.where(rows_of(runs), unindexed(_stored.tenant) == self._tenant)
        return list(map(Entry._make, self._connection.execute(found)))

    def matching(self, digests: bytes, span: Span, *, backwards: bool) -> Matches:
        places = select(_stored.event_key, _stored.run_id).where(_stored.tenant == self._tenant)
        places, key = places.limit(storage.KEYS_AT_ONCE), _words.c.rowid
        indexed = places.join_from(_words, search_terms, _stored.event_key == unindexed(key))
        indexed = indexed.where(_words.c.search_words.op("MATCH")(_as_words(digests)), *span.holds(key))
        rows = list(self._connection.execute(indexed.order_by(in_order(key, backwards))))
        if (lacking := _first_lacking(self._connection)) < span.keys.stop:
            rest = span._replace(keys=range(max(span.keys.start, lacking), span.keys.stop))
            has_all = (func.instr(_stored.terms, each) > 0 for each in each_digest(digests))
            scanned = places.where(*rest.holds(_stored.event_key), *has_all)
            rows += self._connection.execute(scanned.order_by(in_order(_stored.event_key, backwards)))
        first = sorted(rows, reverse=backwards)[: storage.KEYS_AT_ONCE]
        return to_matches(first, has_more=len(first) == storage.KEYS_AT_ONCE)

    def remove(self, runs: Sequence[RunKey], entries: Sequence[Entry]) -> None:
        _tell_fts5(self._connection, _REMOVE_WORDS, self._within_fts5(entries))
        super().remove(runs, entries)

    def clear(self) -> None:
        super().clear()
        _empty_fts5(self._connection)

    def is_whole(self) -> bool:
        is_told = _stored.event_key < _first_lacking(self._connection)
        size = self._connection.scalar(select(func.sum(func.length(_stored.terms))).where(is_told))
        try:
            count = self._connection.exec_driver_sql("SELECT sum(doc) FROM search_vocabulary").scalar()
        except exc.DatabaseError as error:
            if getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
                return False
            raise
        return (count or 0) * WIDTH == (size or 0)

    def _within_fts5(self, entries: Sequence[Entry]) -> list[Entry]:
        lacking = _first_lacking(self._connection)
        return [each for each in entries if each.event_key < lacking]


def refill(database: Database) -> None:
    """Makes FTS5's segments anew, for all tenants, in short turns between which others may write.

    To delete a row, FTS5 writes its terms a second time, as markers. `optimize` does not always drop those.
    """
    with database.writing() as connection:
        _empty_fts5(connection)
        is_done = _refill_for_a_turn(connection)
    while not is_done:
        time.sleep(_PAUSE_S)
        with database.writing() as connection:
            is_done = _refill_for_a_turn(connection)


def _empty_fts5(connection: Connection) -> None:
    connection.exec_driver_sql("INSERT INTO search_words (search_words) VALUES ('delete-all')")
    connection.execute(_refill.delete())
    connection.execute(_refill.insert(), {"next_key": 0})


def _refill_for_a_turn(connection: Connection) -> bool:
    """Returns whether FTS5 has every row now."""
    ends_at, lacking = time.monotonic() + _TURN_S, _first_lacking(connection)
    some = _AS_BYTES.limit(storage.KEYS_AT_ONCE)
    while rows := connection.execute(some.where(_stored.event_key >= lacking)).all():
        _tell_fts5(connection, _ADD_WORDS, list(map(Entry._make, rows)))
        lacking = rows[-1].event_key + 1
        if time.monotonic() >= ends_at:
            connection.execute(_refill.update().values(next_key=lacking))
            return False
    connection.execute(_refill.delete())
    return True


def _first_lacking(connection: Connection) -> int:
    key = connection.scalar(select(_refill.c.next_key))
    return key if isinstance(key, int) else _PAST_EVERY_KEY


def _tell_fts5(connection: Connection, statement: str, entries: Sequence[Entry]) -> None:
    if entries:
        connection.exec_driver_sql(statement, [(each.event_key, _as_words(each.digests)) for each in entries])


def _as_words(digests: bytes) -> str:
    return digests.hex(" ", WIDTH)
