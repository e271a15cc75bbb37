"""Works out each event's entry in the index of words, and keeps the stored ones in step with the log."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from firstcause.eventstore import log
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import COPIED, MAX_SEQ, Record, event_key
from firstcause.projections.indexes.search.storage import storage
from firstcause.projections.indexes.search.terms import Entry, digests_of, term_of_id
from firstcause.projections.indexes.search.text import text_of
from firstcause.projections.indexes.search.words import terms_in
from firstcause.projections.indexes.strays import strays
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.proof.views import Problem
from firstcause.projections.tables import search_terms

_IN_WORDS = "the search index"
_DISAGREES = f"{_IN_WORDS} does not agree with the log: run firstcause rebuild"


def ids_of(record: Record) -> list[str]:
    """Those that no index of the log finds across runs."""
    return [each for each in (record.id, record.facts.get("operation_id")) if each]


def read(connection: Connection, tenant: str, stretches: Sequence[Stretch]) -> list[Entry]:
    entries = []
    for run, first, last in stretches:
        # A damaged run holds up no other, and `verify` names it.
        with suppress(*MALFORMED):
            for record in log.read_run(connection, run, after=first - 1, until=last):
                if COPIED in record.facts:
                    continue
                terms = terms_in(text_of(record)).union(map(term_of_id, ids_of(record)))
                entries.append(
                    Entry(event_key(run.run_no, record.seq), run.run_id, digests_of(tenant, terms))
                )
    return entries


def save(connection: Connection, tenant: str, entries: Sequence[Entry]) -> None:
    if entries:
        storage(connection, tenant).add(entries)


def forget(connection: Connection, tenant: str, run: RunKey) -> None:
    """The content is gone by now, so reading the events again leaves their ids alone."""
    stored = storage(connection, tenant)
    if entries := stored.of_run(run):
        stored.remove(run)
        save(connection, tenant, read(connection, tenant, [Stretch(run, 1, entries[-1].event_key & MAX_SEQ)]))


def clear(connection: Connection, tenant: str) -> None:
    storage(connection, tenant).clear()


def check_run(connection: Connection, tenant: str, run: RunKey, consumed_seq: int) -> Problem | None:
    if storage(connection, tenant).of_run(run) == read(connection, tenant, [Stretch(run, 1, consumed_seq)]):
        return None
    return Problem(kind="projection", run_id=run.run_id, detail=_DISAGREES)


def check_totals(connection: Connection, tenant: str) -> Iterator[Problem]:
    yield from strays(connection, tenant, search_terms, _IN_WORDS)
    if not storage(connection, tenant).is_whole():
        yield Problem(kind="projection", detail=_DISAGREES)
