"""A log in memory, for a replay. It is gone once it is closed, so no store that a user opens is one."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.sqlite import BUSY_TIMEOUT_S, SQLite

_OLDEST_VERSION = (3, 36)  # the first in which connections can share a database of the memdb VFS


class InMemory(SQLite):
    def __init__(self) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            detail = f"this Python has SQLite {sqlite3.sqlite_version}, and a replay needs 3.36 or newer"
            raise Refused("incompatible_store", detail)
        super().__init__(f"replay-{secrets.token_hex(8)}")
        self._keeping_it = self._connect()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"file:/{self.name}?vfs=memdb",
            uri=True,
            timeout=BUSY_TIMEOUT_S,
            isolation_level=None,
            check_same_thread=False,
        )

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        with self.writing() as connection:
            yield connection

    def close(self) -> None:
        super().close()
        self._keeping_it.close()
