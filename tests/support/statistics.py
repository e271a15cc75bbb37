"""What PostgreSQL's planner has sampled of a store, and what an erasure takes out of one."""

from contextlib import contextmanager
from unittest.mock import patch

import psycopg
from alembic import command
from sqlalchemy import MetaData, inspect

import firstcause
from firstcause.eventstore import citus, tables
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes import search, upkeep
from firstcause.projections.run_index import SINCE_FORMAT_0002
from tests.support.story import called, event, failed, run_started, said, started

WORDS = ("ledger", "printer", "mailbox")


@contextmanager
def first_format(url):
    """A store that has had only the first migration."""
    upgrade = command.upgrade
    with patch.object(command, "upgrade", lambda config, _: upgrade(config, "0001")):
        store = firstcause.open(url)
    with store:
        # Today's code fills it, and needs these tables and these columns for as long as it does.
        first = inspect(store.database.engine).get_table_names(tables.SCHEMA)
        left_out = {*first, "search_terms", "search_aliases"}  # whose types only the migration knows
        later = [table for table in tables.metadata.tables.values() if table.name not in left_out]
        tables.metadata.create_all(store.database.engine, later)
        with store.database.writing() as connection:
            for name in SINCE_FORMAT_0002:
                connection.exec_driver_sql(f"ALTER TABLE firstcause.runs ADD {name} {runs.c[name].type}")
        with (
            patch.object(upkeep, "INDEXES", [index for index in upkeep.INDEXES if index is not search.INDEX]),
            patch.object(citus, "_BY_RUN", [name for name in citus._BY_RUN if name in first]),
        ):
            yield store
        with store.database.writing() as connection:
            for name in SINCE_FORMAT_0002:
                connection.exec_driver_sql(f"ALTER TABLE firstcause.runs DROP {name}")
        tables.metadata.drop_all(store.database.engine, later)


def fill(store, with_usage=False):
    for number in range(30):
        error = {"message": f"the {WORDS[number % 3]} is down", "stack": f"File pay.py, line {number}"}
        store.append(
            f"customer-run-{number}",
            [
                run_started(labels={"customer": f"c-{number}"}),
                said(f"I live at {number} Main Street"),
                called("lookup", usage={"input_tokens": 9}),
                started(),
                failed(error=error),
                event("run.failed", error=error),
            ],
        )
    store.first_causes()
    if with_usage:
        store.usage()


def erasable_values(store, keep=None):
    """Erases the runs. Gives each value that no table has any more, as SQL prints it, with its column."""
    before = _values(store)
    for each in list(store.runs()):
        if each.run_id != keep:
            store.erase(each.run_id, reason="asked")
    after = _values(store)
    # Shorter ones are the store's own words, such as an action, which the envelopes keep in their facts.
    return {value: column for value, column in before.items() if len(value) >= 16 and value not in after}


def _values(store):
    # As the database has them, since a store of the first format lacks some tables and columns.
    present = MetaData(schema=tables.SCHEMA)
    present.reflect(store.database.engine)
    with store.database.reading() as connection:
        return {
            cell.hex() if isinstance(cell, bytes) else cell: f"{table.name}.{name}"
            for table in present.tables.values()
            for row in connection.execute(table.select())
            for name, cell in row._asdict().items()
            if isinstance(cell, bytes | str)
        }


def sampled(url):
    """All that ANALYZE has kept, of tables and of their shards."""
    sql_text = "SELECT concat(stavalues1, stavalues2, stavalues3, stavalues4, stavalues5) FROM pg_statistic"
    of_the_store = "JOIN pg_class ON oid = starelid WHERE relnamespace = 'firstcause'::regnamespace"
    with psycopg.connect(url) as connection:
        connection.execute("SET citus.override_table_visibility = off")
        return " ".join(text for (text,) in connection.execute(f"{sql_text} {of_the_store}"))
