"""The search index of a store whose runs are copies, made in minutes.

The original runs are indexed as usual. Each copy of an event gets its original's terms and one of its own, as
its id would be, so that the vocabulary grows with the store.
"""

from sqlalchemy import Connection, text

from firstcause.api.local.store import LocalStore
from firstcause.eventstore import feed
from firstcause.eventstore.records import SEQ_BITS
from firstcause.projections.indexes import checkpoints, consumer, search
from firstcause.projections.indexes.search.storage import refill
from firstcause.projections.indexes.search.terms import WIDTH

# Numbers the copied events, and spreads those numbers over the digests.
_NEW_TERM = "(event_key % 16777216 + 64 * (event_key / 16777216 + {runs})) * 40503 % 4294967296"


def fill(store: LocalStore, runs: int, copies: int) -> None:
    """The feed has the original runs first."""
    database, tenant = store.database, store.tenant
    end = feed.sequence(database, tenant)
    list(consumer.batches(database, tenant, search.INDEX, until=end // copies))
    if copies == 1:
        return
    with database.migrating() as connection:
        (_copy_in_sqlite if connection.dialect.name == "sqlite" else _copy_in_postgres)(
            connection, runs, copies
        )
        checkpoints.move(connection, tenant, search.INDEX.name, end)
    with database.reading() as connection:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("VACUUM ANALYZE firstcause.search_terms")


def _copy(connection: Connection, table: str, runs: int, copies: int, terms: str) -> None:
    for copy in range(1, copies):
        connection.execute(
            text(
                f"INSERT INTO {table} (event_key, part, tenant, run_id, terms) "
                f"SELECT event_key + {copy * runs << SEQ_BITS}, part, tenant, run_id || '-{copy}', "
                f"{terms.format(_NEW_TERM.format(runs=copy * runs))} "
                f"FROM {table} WHERE event_key < {runs + 1 << SEQ_BITS}"
            )
        )


def _copy_in_sqlite(connection: Connection, runs: int, copies: int) -> None:
    driver = connection.connection.driver_connection
    driver.create_function("with_term", 2, lambda digests, term: digests + term.to_bytes(WIDTH))
    _copy(connection, "search_terms", runs, copies, "with_term(terms, {})")
    refill(connection)


def _copy_in_postgres(connection: Connection, runs: int, copies: int) -> None:
    run = connection.exec_driver_sql
    definition = run("SELECT pg_get_indexdef('firstcause.search_words'::regclass)").scalar_one()
    run("DROP INDEX firstcause.search_words; SET LOCAL maintenance_work_mem = '512MB'")
    _copy(
        connection,
        "firstcause.search_terms",
        runs,
        copies,
        "terms || CAST(lpad(to_hex({}), 8, '0') AS tsvector)",
    )
    run(definition)
