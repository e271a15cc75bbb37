"""What the index needs of a database's text search."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, false, or_

from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, event_key
from firstcause.projections.indexes.search.terms import Entry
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


def rows_of(runs: Sequence[RunKey]) -> ColumnElement[bool]:
    return or_(false(), *(and_(*Span.of_run(run).holds(_stored.event_key)) for run in runs))


class Candidate(NamedTuple):
    """An event that the index names. It may not hold the text."""

    event_key: int
    run_id: str


class Matches(NamedTuple):
    candidates: list[Candidate]
    has_more: bool


def to_matches(rows: Sequence[Any], *, has_more: bool) -> Matches:
    """An event may have several rows."""
    return Matches(list(dict.fromkeys(map(Candidate._make, rows))), has_more)


class Storage(ABC):
    def __init__(self, connection: Connection, tenant: str) -> None:
        self._connection = connection
        self._tenant = tenant

    @abstractmethod
    def add(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def of_runs(self, runs: Sequence[RunKey]) -> list[Entry]:
        """In order. Takes up to a few hundred runs."""

    @abstractmethod
    def matching(self, digests: bytes, span: Span, *, backwards: bool) -> Matches:
        """The first few events that may have all of these digests."""

    @abstractmethod
    def is_whole(self) -> bool:
        """Whether what else a search reads agrees with the rows of `search_terms`."""

    def remove(self, runs: Sequence[RunKey], entries: Sequence[Entry]) -> None:
        """`entries` are what `of_runs` gave."""
        self._connection.execute(search_terms.delete().where(rows_of(runs)))

    def clear(self) -> None:
        self._connection.execute(search_terms.delete().where(_stored.tenant == self._tenant))


def in_order(key: ColumnElement[int], backwards: bool) -> ColumnElement[int]:
    return key.desc() if backwards else key
