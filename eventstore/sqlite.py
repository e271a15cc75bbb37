"""The log in a SQLite file."""

import functools
import math
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, Connection, QueuePool, create_engine, event, literal_column
from sqlalchemy.dialects import sqlite
from sqlalchemy.engine import ExceptionContext

from firstcause.eventstore.database import (
    Commit,
    Database,
    Insert,
    Row,
    move_head_sql,
    move_head_values,
    rows_of,
)
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.tables import SCHEMA, VERSION_TABLE

BUSY_TIMEOUT_S = 20
_OLDEST_VERSION = (3, 35)  # the first with RETURNING
_ROWS_PER_STATEMENT = 32
# After each statement a thread waits its turn to run Python again, so an import takes fewer and longer ones.
_NEW_ROWS_PER_STATEMENT = 256
_SLOWEST_BYTES_A_SECOND = 2**20
_DRAIN_TIMEOUT_S = 5
_WATCH_EVERY_S = 0.05
# secure_delete overwrites what is deleted, which erasure relies on. fullfsync matters on macOS alone.
_PRAGMAS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"
# The files of which this process has inherited an open connection. Writing to them could lose events.
_inherited: set[Path] = set()


class _DamagedText(Unavailable, ValueError):
    """A `ValueError`, as is any other stored value that cannot be read, so that it counts as damage."""


def _tell_damaged_text(failure: ExceptionContext) -> None:
    if str(failure.original_exception).startswith("Could not decode"):
        raise _DamagedText("the store holds text that is not UTF-8: run firstcause verify") from None


class SQLite(Database):
    now = literal_column("CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)", BigInteger)
    migrates_on_open = True
    insert = staticmethod(sqlite.insert)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise Refused(
                "incompatible_store",
                f"this Python has SQLite {sqlite3.sqlite_version}, and a store in a file needs "
                f"{'.'.join(map(str, _OLDEST_VERSION))} or newer: use a newer Python build, or PostgreSQL",
            )
        self.name = os.fspath(path)
        self.path = Path(path).expanduser().absolute()
        # Threads queue here, since SQLite makes those that it turns away sleep and poll.
        self._turn = threading.Lock()
        self._held: sqlite3.Connection | None = None
        self._door = threading.Lock()
        self._in_use: set[object] = set()
        self._watching: sqlite3.Connection | None = None
        self._watch_turn = threading.Lock()
        engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            max_overflow=-1,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            execution_options={"schema_translate_map": {SCHEMA: None}},
        )
        event.listen(engine, "handle_error", _tell_damaged_text)
        super().__init__(engine, sqlite3.Error)

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        use = object()
        try:
            with self._door:
                self._in_use.add(use)
            with super().reading() as connection:
                yield connection
        finally:
            self._in_use.discard(use)

    def _connect(self) -> sqlite3.Connection:
        if self.path in _inherited:
            raise Unavailable(f"this process was forked in the middle of a read of {self}: use a new process")
        # Reading a read-only file leaves read-only side files, which would outlast the fault.
        for side in (f"{self.path}-wal", f"{self.path}-shm"):
            if os.access(self.path, os.W_OK) and not os.access(side, os.W_OK):
                with suppress(OSError):
                    shutil.copymode(self.path, side)
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=BUSY_TIMEOUT_S,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.executescript(_PRAGMAS)
        except sqlite3.DatabaseError as error:
            connection.close()
            if error.sqlite_errorname == "SQLITE_NOTADB":
                raise Refused("incompatible_store", f"{self} is not a database") from None
            raise
        return connection

    def revision(self) -> str | None:
        if not self.path.exists():
            return None
        if self.path.is_dir():
            raise Refused("incompatible_store", f"{self} is a folder, and a store is a file")
        with self.snapshot() as connection:
            tables = connection.exec_driver_sql("SELECT name FROM sqlite_master").scalars().all()
            if VERSION_TABLE in tables:
                return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if tables:
            raise Refused("incompatible_store", f"{self} is another program's database")
        return None

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        try:
            # Runs hold what users said, so a new file is its owner's alone.
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            pass
        except OSError as error:
            raise Unavailable(f"cannot create a store at {self}: {error.strerror}") from None
        self._use_wal()
        with self.writing() as connection:
            yield connection

    def _use_wal(self) -> None:
        # While another process switches the file, SQLite reports "locked" without waiting.
        deadline = time.monotonic() + BUSY_TIMEOUT_S
        with self.reading() as connection:
            while True:
                try:
                    _driver(connection).executescript("PRAGMA page_size = 4096; PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:
                    if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def snapshot(self) -> AbstractContextManager[Connection]:
        return self.transaction("BEGIN")

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with ExitStack() as stack:
            while not self._turn.acquire(timeout=BUSY_TIMEOUT_S):
                if not self._is_being_rewritten():
                    raise Unavailable(f"the store at {self} is unavailable: database is locked")
            stack.callback(self._turn.release)
            while True:
                try:
                    connection = stack.enter_context(self.transaction("BEGIN IMMEDIATE"))
                    break
                except Unavailable as error:
                    if not (str(error).endswith("database is locked") and self._is_being_rewritten()):
                        raise
            yield connection

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Meanwhile the writers of every process wait for the lock without giving up.

        The file's `user_version` is the minute up to which they do, in case this process dies.
        """
        self._expect_rewrite_for(BUSY_TIMEOUT_S + self.path.stat().st_size / _SLOWEST_BYTES_A_SECOND)
        try:
            yield
        finally:
            self._expect_rewrite_for(None)

    def _expect_rewrite_for(self, seconds: float | None) -> None:
        minute = 0 if seconds is None else math.ceil((time.time() + seconds) / 60)
        with self.writing() as connection:
            connection.exec_driver_sql(f"PRAGMA user_version = {minute}")

    def _is_being_rewritten(self) -> bool:
        with self.reading() as connection:
            return bool(connection.exec_driver_sql("PRAGMA user_version").scalar_one() * 60 > time.time())

    def apply(self, connection: Connection, commit: Commit) -> None:
        _write(_driver(connection), [commit])

    def insert_new(self, connection: Connection, rows: dict[Insert, list[Row]]) -> None:
        _insert_all(_driver(connection), rows, _NEW_ROWS_PER_STATEMENT)

    def try_commit(self, commits: Sequence[Commit]) -> bool:
        with self._turn:
            if self.closed:
                return False
            try:
                self._held = self._held or self._connect()
                with self._held as connection:
                    connection.execute("BEGIN IMMEDIATE")
                    _write(connection, commits)
            except sqlite3.IntegrityError:
                return False
            except sqlite3.Error:
                self._drop_held()
                return False
        return True

    def _drop_held(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None

    def watch(self, tell: Callable[[], None], stopped: threading.Event) -> None:
        seen = None
        while not (stopped.wait(_WATCH_EVERY_S) or self.closed):
            if (version := self._version()) != seen:
                seen = version
                tell()

    def _version(self) -> Any:
        """It changes with each commit of another connection, and this one never writes."""
        with self._watch_turn:
            if self.closed:
                return None
            try:
                self._watching = self._watching or self._connect()
                return self._watching.execute("PRAGMA data_version").fetchall()
            except (sqlite3.Error, Refused, Unavailable):
                self._drop_watching()
                return None

    def _drop_watching(self) -> None:
        if self._watching is not None:
            self._watching.close()
            self._watching = None

    def before_fork(self) -> None:
        # A child that inherits an open connection believes that it holds the parent's file locks.
        self._turn.acquire()
        self._door.acquire()
        self._watch_turn.acquire()
        self._drop_watching()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_S
        while self._in_use and time.monotonic() < deadline:
            time.sleep(0.001)
        self._quiet = not self._in_use
        self._drop_held()
        self.engine.dispose()

    def after_fork(self, *, child: bool) -> None:
        if child and not self._quiet:
            _inherited.add(self.path)
        # New locks in the child, where the threads that were waiting for the old ones do not exist.
        if child:
            self._turn, self._door, self._watch_turn = threading.Lock(), threading.Lock(), threading.Lock()
        else:
            self._watch_turn.release()
            self._door.release()
            self._turn.release()

    def close(self) -> None:
        with self._turn, self._watch_turn:
            self._drop_watching()
            self._drop_held()
            super().close()


def _driver(connection: Connection) -> Any:
    return connection.connection.driver_connection


def _write(connection: sqlite3.Connection, commits: Sequence[Commit]) -> None:
    flagged: dict[str, list[int]] = {}
    for commit in commits:
        connection.execute(_move_head(tuple(commit.run_columns)), move_head_values(commit))
        for flag in commit.flags:
            flagged.setdefault(flag, []).append(commit.run_no)
    # Apart from the head, since SQLite writes an index's page even to set the value that a column has.
    for flag, run_nos in flagged.items():
        for some in _in_few_sizes(run_nos):
            connection.execute(_raise_flag(flag, len(some)), some)
    _insert_all(connection, rows_of(commits), _ROWS_PER_STATEMENT)


def _insert_all(connection: sqlite3.Connection, by_table: dict[Insert, list[Row]], at_once: int) -> None:
    for insert, rows in by_table.items():
        width = len(insert.columns) - insert.ends_with_shard
        for some in _in_few_sizes(rows, at_once):
            values: list[Any] = []
            for row in some:
                values += row[:width]
            connection.execute(_insert(insert, width, len(some)), _quick_to_bind(values))


def _quick_to_bind(values: list[Any]) -> list[Any]:
    """The driver looks for an adapter for each None or bytes, at six times the cost.

    SQLite stores NaN as NULL.
    """
    null = math.nan
    return [null if each is None else bytearray(each) if type(each) is bytes else each for each in values]


def _in_few_sizes(items: list[Any], most: int = _ROWS_PER_STATEMENT) -> list[list[Any]]:
    """In pieces whose lengths are powers of two, so that their statements stay prepared."""
    if 0 < len(items) <= 2:
        return [items]
    start, pieces = 0, []
    while left := len(items) - start:
        size = min(1 << left.bit_length() - 1, most)
        pieces.append(items[start : start + size])
        start += size
    return pieces


@functools.cache
def _move_head(columns: tuple[str, ...]) -> str:
    return move_head_sql("runs", columns, "?")


@functools.cache
def _raise_flag(flag: str, count: int) -> str:
    return f"UPDATE runs SET {flag} = 1 WHERE run_no IN ({', '.join('?' * count)}) AND {flag} IS NOT 1"


@functools.cache
def _insert(insert: Insert, width: int, count: int) -> str:
    # A failure ends the whole transaction, so SQLite need keep no journal to undo the one statement.
    verb = "REPLACE" if insert.key else "INSERT OR ROLLBACK"
    rows = ", ".join([f"({', '.join('?' * width)})"] * count)
    return f"{verb} INTO {insert.table} ({', '.join(insert.columns[:width])}) VALUES {rows}"
