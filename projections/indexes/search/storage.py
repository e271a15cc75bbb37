"""The digests in SQLite's FTS5 and in PostgreSQL's text search. All that differs between the two is here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    LargeBinary,
    cast,
    column,
    exc,
    func,
    literal,
    select,
    table,
)

from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, event_key
from firstcause.projections.indexes.search.terms import RESERVED, WIDTH, Entry, as_words
from firstcause.projections.tables import search_terms

KEYS_AT_ONCE = 1000
_stored = search_terms.c


class Span(NamedTuple):
    """Where to look: the events with these keys. If they are one run's, it is named, for its shard."""

    keys: range
    run_id: str | None = None

    @classmethod
    def of_run(cls, run: RunKey) -> "Span":
        return cls(range(event_key(run.run_no, 0), event_key(run.run_no, MAX_SEQ) + 1), run.run_id)

    def holds(self, key: ColumnElement[int]) -> list[ColumnElement[bool]]:
        of_run = [] if self.run_id is None else [_stored.run_id == self.run_id]
        return [key.between(self.keys.start, self.keys.stop - 1), *of_run]


class Candidate(NamedTuple):
    """An event that the index names. It may not hold the text."""

    event_key: int
    run_id: str


class Matches(NamedTuple):
    candidates: list[Candidate]
    has_more: bool


def _matches(rows: Sequence[Any], *, has_more: bool) -> Matches:
    """An event may have several rows."""
    return Matches(list(dict.fromkeys(map(Candidate._make, rows))), has_more)


class Storage(ABC):
    def __init__(self, connection: Connection, tenant: str) -> None:
        self._connection = connection
        self._tenant = tenant

    @abstractmethod
    def add(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def of_run(self, run: RunKey) -> list[Entry]:
        """In order."""

    @abstractmethod
    def matching(self, digests: bytes, span: Span, *, backwards: bool) -> Matches:
        """The first few events that may have all of these digests."""

    def remove(self, run: RunKey) -> None:
        self._connection.execute(search_terms.delete().where(*Span.of_run(run).holds(_stored.event_key)))

    def clear(self) -> None:
        self._connection.execute(search_terms.delete().where(_stored.tenant == self._tenant))

    def is_whole(self) -> bool:
        """Whether what a search reads agrees with the rows. A database sees to that for its own indexes."""
        return True

    def _row(self, entry: Entry, terms: bytes | str, part: int = 0) -> dict[str, Any]:
        place = {"tenant": self._tenant, "run_id": entry.run_id, "event_key": entry.event_key}
        return {**place, "part": part, "terms": terms}


def storage(connection: Connection, tenant: str) -> Storage:
    return (_SQLite if connection.dialect.name == "sqlite" else _PostgreSQL)(connection, tenant)


def _in_order(key: ColumnElement[int], backwards: bool) -> ColumnElement[int]:
    return key.desc() if backwards else key


_words = table("search_words", column("rowid", BigInteger), column("search_words"))
_ADD_WORDS = "INSERT INTO search_words (rowid, terms) VALUES (?, ?)"
_REMOVE_WORDS = "INSERT INTO search_words (search_words, rowid, terms) VALUES ('delete', ?, ?)"
# A SQLite column may hold anything. Erasure, `verify` and `rebuild` must still run.
_AS_BYTES = select(_stored.event_key, _stored.run_id, cast(_stored.terms, LargeBinary)).order_by(
    _stored.event_key
)


class _SQLite(Storage):
    """FTS5 keeps no copy of a row, and must be told its terms to delete it. So `search_terms` keeps them."""

    def add(self, entries: Sequence[Entry]) -> None:
        # FTS5 begins a new segment at each key that is lower than the one before.
        in_order = sorted(entries)
        self._connection.execute(search_terms.insert(), [self._row(each, each.digests) for each in in_order])
        _tell_fts5(self._connection, _ADD_WORDS, in_order)

    def of_run(self, run: RunKey) -> list[Entry]:
        found = _AS_BYTES.where(*Span.of_run(run).holds(_stored.event_key), _stored.tenant == self._tenant)
        return list(map(Entry._make, self._connection.execute(found)))

    def matching(self, digests: bytes, span: Span, *, backwards: bool) -> Matches:
        key = _words.c.rowid
        found = (
            select(_stored.event_key, _stored.run_id)
            .join_from(_words, search_terms, _stored.event_key == unindexed(key))
            .where(_words.c.search_words.op("MATCH")(as_words(digests)))
            .where(*span.holds(key), _stored.tenant == self._tenant)
        )
        rows = self._connection.execute(found.order_by(_in_order(key, backwards)).limit(KEYS_AT_ONCE)).all()
        return _matches(rows, has_more=len(rows) == KEYS_AT_ONCE)

    def remove(self, run: RunKey) -> None:
        _tell_fts5(self._connection, _REMOVE_WORDS, self.of_run(run))
        super().remove(run)

    def clear(self) -> None:
        super().clear()
        refill(self._connection)

    def is_whole(self) -> bool:
        size = self._connection.scalar(select(func.sum(func.length(_stored.terms))))
        try:
            count = self._connection.exec_driver_sql("SELECT sum(doc) FROM search_vocabulary").scalar()
        except exc.DatabaseError as error:
            if getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
                return False
            raise
        return (count or 0) * WIDTH == (size or 0)


def refill(connection: Connection) -> None:
    """Makes FTS5's segments anew, for all tenants.

    To delete a row, FTS5 writes its terms a second time, as markers. `optimize` does not always drop those.
    """
    connection.exec_driver_sql("INSERT INTO search_words (search_words) VALUES ('delete-all')")
    for rows in connection.execute(_AS_BYTES).partitions(KEYS_AT_ONCE):
        _tell_fts5(connection, _ADD_WORDS, list(map(Entry._make, rows)))


def _tell_fts5(connection: Connection, statement: str, entries: Sequence[Entry]) -> None:
    if entries:
        connection.exec_driver_sql(statement, [(each.event_key, as_words(each.digests)) for each in entries])


# A tsvector holds less than a megabyte. It is given no positions, so their limits do not apply.
_BYTES_IN_A_PART = 50_000 * WIDTH
_COMMON = 10


class _PostgreSQL(Storage):
    """An event with too many terms for one row has several, each marked by the reserved digest."""

    def add(self, entries: Sequence[Entry]) -> None:
        self._connection.execute(search_terms.insert(), [row for each in entries for row in self._rows(each)])

    def _rows(self, entry: Entry) -> Iterator[dict[str, Any]]:
        starts = range(0, len(entry.digests), _BYTES_IN_A_PART)
        mark = RESERVED if len(starts) > 1 else b""
        for part, start in enumerate(starts):
            yield self._row(entry, as_words(mark + entry.digests[start : start + _BYTES_IN_A_PART]), part)

    def of_run(self, run: RunKey) -> list[Entry]:
        found = select(_stored.event_key, _stored.terms).order_by(_stored.event_key, _stored.part)
        found = found.where(*Span.of_run(run).holds(_stored.event_key), _stored.tenant == self._tenant)
        whole: dict[int, bytes] = {}
        for key, lexemes in self._connection.execute(found):
            try:
                digests = bytes.fromhex(lexemes.replace("'", "")).removeprefix(RESERVED)
            except ValueError:  # not written here, as `verify` will say
                digests = RESERVED
            whole[key] = whole.get(key, b"") + digests
        return [Entry(key, run.run_id, digests) for key, digests in whole.items()]

    def matching(self, digests: bytes, span: Span, *, backwards: bool) -> Matches:
        """GIN gives its rows in no order, so all are read and sorted. A common term is quicker without it."""
        from sqlalchemy.dialects.postgresql import TSQUERY

        words = as_words(digests).split()
        wanted = f"{' & '.join(words)} | {as_words(RESERVED)} & {words[0]}"
        is_match = _stored.terms.bool_op("@@")(cast(literal(wanted), TSQUERY)) & (
            _stored.tenant == self._tenant
        )
        key, places = _stored.event_key, select(_stored.event_key, _stored.run_id)
        if span.run_id is not None:
            found = places.where(is_match, *span.holds(key)).order_by(_in_order(key, backwards))
        else:
            nearest = places.add_columns(is_match.label("is_match")).where(*span.holds(key))
            tried = nearest.order_by(_in_order(key, backwards)).limit(KEYS_AT_ONCE).subquery()
            among = select(tried.c.event_key, tried.c.run_id).where(tried.c.is_match)
            rows = self._connection.execute(among.order_by(_in_order(tried.c.event_key, backwards))).all()
            if len(rows) >= _COMMON:
                return _matches(rows, has_more=True)
            # With no statistics of terms, the planner expects so many rows that it would compile the query.
            self._connection.exec_driver_sql("SET LOCAL jit = off; SET LOCAL enable_seqscan = off")
            found = places.where(is_match, *span.holds(unindexed(key)))
            found = found.order_by(_in_order(unindexed(key), backwards))
        rows = self._connection.execute(found.limit(KEYS_AT_ONCE)).all()
        return _matches(rows, has_more=len(rows) == KEYS_AT_ONCE)
