"""What one receiver has been told of one store, and what it is still owed.

It is a small SQLite file beside the notifier, since the store may be a server that it can only read.
It holds ids and numbers, and none of a run's content, so an erasure has nothing to remove from it.

A store is known by its first event, so give a copy of a store a folder of its own. A changed URL is a new
receiver. So is one whose checkpoint lies beyond the end of a store that was put back to a backup.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

_TABLES = """
CREATE TABLE IF NOT EXISTS place (one INTEGER PRIMARY KEY, cursor TEXT, began TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS pending (run_id TEXT, failed_seq INTEGER, UNIQUE (run_id, failed_seq));
CREATE TABLE IF NOT EXISTS delivered (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS put_off (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class Pending(NamedTuple):
    """A run whose needs must be looked at, or with `failed_seq`, a failure to tell of."""

    run_id: str
    failed_seq: int = 0


class Place(NamedTuple):
    cursor: str | None
    began: datetime
    """When the receiver was first served."""


class InUse(Exception):
    """Another notifier has the checkpoint."""


def default_folder() -> Path:
    """Not the current folder: a notifier that is started from another would lose its place."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "firstcause", "notices")


def receiver_key(url: str) -> str:
    """Slow on purpose, since a URL's only secret may be a short password."""
    return hashlib.scrypt(url.encode(errors="replace"), salt=b"firstcause notices", n=2**14, r=8, p=1).hex()[
        :20
    ]


class Checkpoint:
    """Locked from opening to closing, or to the death of the process."""

    def __init__(self, path: Path) -> None:
        self._file = sqlite3.connect(path, timeout=0.2, check_same_thread=False)
        try:
            self._file.executescript(f"PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; {_TABLES} COMMIT;")
        except sqlite3.Error as error:
            self._file.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InUse from None
            raise

    def place(self) -> Place | None:
        row = self._file.execute("SELECT cursor, began FROM place").fetchone()
        return Place(row[0], datetime.fromisoformat(row[1])) if row else None

    def advance(self, place: Place, found: Iterable[Pending]) -> None:
        """In one transaction, so the cursor never passes an event whose work is not noted."""
        with self._file:
            self._file.executemany("INSERT OR IGNORE INTO pending VALUES (?, ?)", found)
            self._file.execute("REPLACE INTO place VALUES (1, ?, ?)", (place.cursor, place.began.isoformat()))

    def pending(self) -> list[Pending]:
        return [Pending(*row) for row in self._file.execute("SELECT * FROM pending ORDER BY rowid")]

    def finish(self, done: Iterable[Pending]) -> None:
        with self._file:
            self._file.executemany("DELETE FROM pending WHERE run_id = ? AND failed_seq = ?", done)

    def is_delivered(self, notice_id: str) -> bool:
        return bool(self._file.execute("SELECT 1 FROM delivered WHERE id = ?", (notice_id,)).fetchone())

    def note_delivered(self, notice_id: str) -> None:
        with self._file:
            self._file.execute("INSERT OR IGNORE INTO delivered VALUES (?)", (notice_id,))

    def is_put_off(self, notice_id: str) -> bool:
        return bool(self._file.execute("SELECT 1 FROM put_off WHERE id = ?", (notice_id,)).fetchone())

    def put_off(self, notice_id: str) -> None:
        """Until the others have had their turn."""
        with self._file:
            self._file.execute("INSERT OR IGNORE INTO put_off VALUES (?)", (notice_id,))

    def take_up_again(self) -> None:
        with self._file:
            self._file.execute("DELETE FROM put_off")

    def close(self) -> None:
        self._file.close()
