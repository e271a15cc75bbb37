"""Where stores are kept while they are measured, and how much room they take."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg

from tests.support.postgres import Postgres, scratch_database

SQLITE, POSTGRESQL = "SQLite", "PostgreSQL"
_USER_TABLES = """
    SELECT sum(pg_total_relation_size(c.oid)) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind = 'r' AND n.nspname NOT IN ('pg_catalog', 'information_schema')"""


class Places(ExitStack):
    """SQLite files in the temporary folder, and a PostgreSQL server that is started when first needed."""

    def __init__(self) -> None:
        super().__init__()
        self._server: Postgres | None = None

    @contextmanager
    def empty(self, database: str) -> Iterator[str]:
        if database == SQLITE:
            with tempfile.TemporaryDirectory(prefix="firstcause-bench-") as folder:
                yield f"{folder}/store.db"
        else:
            self._server = self._server or self.enter_context(Postgres(durable=True))
            with scratch_database(self._server.url) as url:
                yield url

    @contextmanager
    def copy(self, target: str) -> Iterator[str]:
        """Of a closed store that `empty` gave."""
        if database_of(target) == SQLITE:
            with self.empty(SQLITE) as file:
                shutil.copytree(Path(target).parent, Path(file).parent, dirs_exist_ok=True)
                yield file
        else:
            with scratch_database(self._server.url, template=Path(target).name) as url:
                with psycopg.connect(url, autocommit=True) as connection:
                    connection.execute("ANALYZE")  # as autovacuum would in time
                yield url


def database_of(target: str) -> str:
    return POSTGRESQL if target.startswith("postgresql://") else SQLITE


def bytes_in(target: str) -> int:
    """Every table and index of a closed store, as it lies: nothing is vacuumed first."""
    if database_of(target) == SQLITE:
        return sum(file.stat().st_size for file in Path(target).parent.iterdir())
    with psycopg.connect(target) as connection:
        return int(connection.execute(_USER_TABLES).fetchall()[0][0])
