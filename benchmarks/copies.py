"""Makes a large store from a small one, by copying its rows and those of its indexes in SQL.

A copy has other ids and earlier times, so its hashes do not verify. Each copy of an event has its original's
terms and one of its own, as its id would be, so that the vocabulary grows with the store.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, inspect, text

from firstcause.api.local.store import LocalStore
from firstcause.eventstore import feed
from firstcause.eventstore.clock import HOUR
from firstcause.eventstore.records import MAX_SEQ, SEQ_BITS
from firstcause.eventstore.tables import SCHEMA
from firstcause.projections.indexes import checkpoints, consumer, first_causes, requested_calls, search
from firstcause.projections.indexes.first_causes.entries import ENTRIES, Entry
from firstcause.projections.indexes.search.in_sqlite import refill
from firstcause.projections.indexes.search.terms import WIDTH

INDEXES = (first_causes.INDEX, requested_calls.INDEX, search.INDEX)
_TABLES = ("runs", "events", "bodies", "snapshots", "calls", "labels", "feed", "requested_calls")
_LONGEST_RUN = 64
_FIRST_NEW_ALIAS = 2**20
_SECONDARY_INDEXES = {
    # A trigger looks each new event up in the unique index.
    "sqlite": "SELECT name, sql FROM sqlite_master WHERE tbl_name = :table AND sql LIKE 'CREATE INDEX%'",
    "postgresql": f"""
        SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = '{SCHEMA}' AND tablename = :table
        AND indexname NOT IN (SELECT conname FROM pg_constraint)""",
}


def catch_up(store: LocalStore) -> None:
    for index in INDEXES:
        consumer.catch_up(store.database, store.tenant, index)


def multiply(store: LocalStore, runs: int, copies: int) -> None:
    """The store has this many runs, and its indexes have caught up."""
    with store.database.migrating() as connection:
        end = feed.end_of(connection, store.tenant)
        copier = _Copier(connection, runs, end, copies)
        for table in _TABLES:
            copier.copy(table)
        copier.copy_terms()
        copier.copy_causes(store.tenant)
        for index in INDEXES:
            checkpoints.move(connection, store.tenant, index.name, end * copies)
    if store.database.engine.dialect.name == "sqlite":
        refill(store.database)


class _Copier:
    def __init__(self, connection: Connection, runs: int, events: int, copies: int) -> None:
        self._connection, self._runs, self._events, self._copies = connection, runs, events, copies
        self._schema = None if connection.dialect.name == "sqlite" else SCHEMA
        if self._schema:
            self._run(f"SET LOCAL search_path = {SCHEMA}; SET LOCAL maintenance_work_mem = '1GB'")
            # Or the next run that is appended would get the number of a copy.
            self._run(f"SELECT setval('runs_run_no_seq', {(copies + 1) * runs})")

    def copy(self, table: str, **own_values: str) -> None:
        """In `own_values`, {number} is a number that no other event has."""
        columns = [column["name"] for column in inspect(self._connection).get_columns(table, self._schema)]
        self._run(f"CREATE TEMPORARY TABLE originals AS SELECT * FROM {table}")
        with self._indexed_afterwards(table):
            for copy in range(1, self._copies):
                changed = self._changes(table, copy)
                changed |= {
                    name: value.format(number=self._number(copy)) for name, value in own_values.items()
                }
                values = ", ".join(changed.get(name, name) for name in columns)
                self._run(f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values} FROM originals")
        self._run("DROP TABLE originals")

    def copy_terms(self) -> None:
        if not self._schema:
            driver = self._connection.connection.driver_connection
            driver.create_function("with_term", 2, lambda digests, term: digests + term.to_bytes(WIDTH))
            self.copy("search_terms", terms=f"with_term(terms, {{number}} * 40503 % {2**32})")
            return
        self._run(f"UPDATE search_aliases SET uses = uses * {self._copies}")
        self.copy("search_terms", terms=f"terms || CAST(to_hex({_FIRST_NEW_ALIAS} + {{number}}) AS tsvector)")
        first, last = (_LONGEST_RUN * self._runs * copy for copy in (1, self._copies))
        self._run(
            "INSERT INTO search_aliases (tenant, digest, alias, uses) OVERRIDING SYSTEM VALUE "
            f"SELECT 'default', number * {2**32 // last}, {_FIRST_NEW_ALIAS} + number, 1 "
            f"FROM generate_series(CAST({first} AS bigint), {last}) AS number "
            f"WHERE number % {_LONGEST_RUN} BETWEEN 1 AND {self._events // self._runs} ON CONFLICT DO NOTHING"
        )
        self._run(f"ALTER TABLE search_aliases ALTER alias RESTART {_FIRST_NEW_ALIAS + last + 1}")

    def copy_causes(self, tenant: str) -> None:
        originals = list(map(Entry._make, self._connection.execute(ENTRIES)))
        for copy in range(1, self._copies):
            entries = [
                each._replace(
                    run_no=each.run_no + copy * self._runs,
                    run_id=f"{each.run_id}-{copy}",
                    started_at=each.started_at - copy * HOUR,
                    seen_at=each.seen_at and each.seen_at - copy * HOUR,
                )
                for each in originals
            ]
            first_causes.INDEX.save(self._connection, tenant, entries)

    def _changes(self, table: str, copy: int) -> dict[str, str]:
        times = ("recorded_at", "started_at", "updated_at", "asked_at")
        changed = {
            "run_no": f"run_no + {copy * self._runs}",
            "event_key": f"event_key + {copy * self._runs << SEQ_BITS}",
            "position": f"position + {copy * self._events}",
            **{name: f"{name} || '-{copy}'" for name in ("run_id", "request_id")},
            **{name: f"{name} - {copy * HOUR}" for name in times},
        }
        if table == "events":
            # The last call keeps its id, which the facts of its response hold too.
            changed["tool_call_id"] = (
                f"CASE WHEN step < 11 THEN tool_call_id || '-{copy}' ELSE tool_call_id END"
            )
        return changed

    def _number(self, copy: int) -> str:
        run = f"(event_key >> {SEQ_BITS}) - 1 + {copy * self._runs}"
        return f"({_LONGEST_RUN} * ({run}) + (event_key & {MAX_SEQ}))"

    @contextmanager
    def _indexed_afterwards(self, table: str) -> Iterator[None]:
        listed = text(_SECONDARY_INDEXES[self._connection.dialect.name])
        indexes = self._connection.execute(listed, {"table": table}).all()
        for name, _ in indexes:
            self._run(f"DROP INDEX {name}")
        yield
        for _, definition in indexes:
            self._run(definition)

    def _run(self, statement: str) -> None:
        self._connection.execute(text(statement))
