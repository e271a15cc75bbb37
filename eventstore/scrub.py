"""Takes what was deleted out of a SQLite store's files."""

from collections.abc import Callable, Iterable

from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Unavailable
from firstcause.eventstore.sqlite import SQLite

_WAIT_MS = 3000


def scrub(database: Database, cleaners: Iterable[Callable[[Database], None]], *, vacuum: bool) -> str | None:
    """Why deleted text may still be in the file or its WAL, or None once it is gone.

    Before the file is rewritten, each cleaner deletes the rows in which traces of that text live on.
    """
    if not isinstance(database, SQLite):
        return None
    try:
        if vacuum:
            _rewrite(database, cleaners)
        with database.reading() as connection:
            usual = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
            # Writers wait for as long as the checkpoint waits for readers.
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_WAIT_MS}")
            try:
                busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {usual}")
    except Unavailable as error:
        return str(error)
    if busy:
        return "another connection is in the middle of a read"
    return None if vacuum else "the file was not rewritten"


def _rewrite(database: SQLite, cleaners: Iterable[Callable[[Database], None]]) -> None:
    with database.rewriting():
        for clean in cleaners:
            clean(database)
        # secure_delete zeroes a row, but not the copies that earlier page splits and merges left behind.
        with database.reading() as connection:
            connection.exec_driver_sql("VACUUM")
