"""Works out each event's entry in the index of words, and keeps the stored ones in step with the log."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from firstcause.eventstore import log
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import COPIED, MAX_SEQ, Record, as_written, event_key
from firstcause.projections.indexes.search.in_postgres import InPostgres
from firstcause.projections.indexes.search.in_sqlite import InSQLite
from firstcause.projections.indexes.search.storage import Storage
from firstcause.projections.indexes.search.terms import Digester, Entry
from firstcause.projections.indexes.search.text import text_of
from firstcause.projections.indexes.strays import strays
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.proof.views import Problem
from firstcause.projections.tables import search_terms

_IN_WORDS = "the search index"
_DISAGREES = f"{_IN_WORDS} does not agree with the log: run firstcause rebuild"


def storage(connection: Connection, tenant: str) -> Storage:
    return (InSQLite if connection.dialect.name == "sqlite" else InPostgres)(connection, tenant)


def ids_of(record: Record) -> list[str]:
    """Those that no index of the log finds across runs."""
    return [each for each in (record.id, record.facts.get("operation_id")) if each]


def read(connection: Connection, tenant: str, stretches: Sequence[Stretch]) -> list[Entry]:
    entries, digester = [], Digester(tenant)
    for run, first, last in stretches:
        # A damaged run holds up no other, and `verify` names it.
        with suppress(*MALFORMED):
            for record in log.read_run(connection, run, after=first - 1, until=last):
                if COPIED in record.facts:
                    continue
                # A masked copy may come at any time. It is what a hit is checked against.
                digests = digester.of_event(text_of(as_written(record)), ids_of(record))
                entries.append(Entry(event_key(run.run_no, record.seq), run.run_id, digests))
    return entries


def save(connection: Connection, tenant: str, entries: Sequence[Entry]) -> None:
    if entries:
        storage(connection, tenant).add(entries)


def forget(connection: Connection, tenant: str, runs: Sequence[RunKey]) -> None:
    """The content is gone by now, so reading the events again leaves their ids alone."""
    stored = storage(connection, tenant)
    if entries := stored.of_runs(runs):
        stored.remove(runs, entries)
        last_seqs = {entry.run_id: entry.event_key & MAX_SEQ for entry in entries}
        indexed = [Stretch(run, 1, last_seqs.get(run.run_id, 0)) for run in runs]
        save(connection, tenant, read(connection, tenant, indexed))


def clear(connection: Connection, tenant: str) -> None:
    storage(connection, tenant).clear()


def check_runs(connection: Connection, tenant: str, consumed: Sequence[Stretch]) -> Iterator[Problem]:
    runs = [stretch.run for stretch in consumed]
    due, stored = set(read(connection, tenant, consumed)), storage(connection, tenant).of_runs(runs)
    wrong = {entry.run_id for entry in due.symmetric_difference(stored)}
    for run in runs:
        if run.run_id in wrong:
            yield Problem(kind="projection", run_id=run.run_id, detail=_DISAGREES)


def check_totals(connection: Connection, tenant: str) -> Iterator[Problem]:
    yield from strays(connection, tenant, search_terms, _IN_WORDS)
    if not storage(connection, tenant).is_whole():
        yield Problem(kind="projection", detail=_DISAGREES)
