"""What the log asks of a database. sqlite.py and postgres.py hold all that differs between the two."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from sqlalchemy import ColumnElement, Connection, Engine, Executable, Table, exc

from firstcause.eventstore.confinement import check_reachable
from firstcause.eventstore.errors import Refused, Unavailable

Row = tuple[Any, ...]

_INSUFFICIENT_PRIVILEGE = "42501"


@dataclass(frozen=True)
class Insert:
    """A many-row insert into a per-run table. With a `key`, a row replaces the one that has its key."""

    table: str
    columns: tuple[str, ...] = field(hash=False)
    key: tuple[str, ...] = ()
    ends_with_shard: bool = False
    """The last column is there only to shard by, and SQLite's table lacks it."""


@dataclass(slots=True)
class Commit:
    """All that one append writes. It applies only if the run's head still has the hash `follows`."""

    run_no: int
    run_id: str
    follows: bytes
    seq: int
    run_columns: dict[str, Any]
    rows: dict[Insert, list[Row]] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    """Columns of the run's row to set to true. Most often they are so already."""

    @property
    def makes_ready(self) -> bool:
        """It gives the run work, and no worker with it. A step of a turn leaves `ready_at` as it is."""
        return bool(self.run_columns.get("ready_at")) and not self.run_columns.get("lease_until")


class Question(NamedTuple):
    """A statement that each message or claim waits for. It is built once, and no value is a list."""

    statement: Executable
    values: Mapping[str, Any]


class Database(ABC):
    now: ClassVar[ColumnElement[int]]
    """The database's clock, in microseconds. Leases use it, so that workers' clocks need not agree."""
    migrates_on_open: ClassVar[bool]
    insert: Callable[[Table], Any]
    """The dialect's INSERT, which has ON CONFLICT."""

    def __init__(self, engine: Engine, driver_error: type[Exception]) -> None:
        self.engine = engine
        self.driver_error = driver_error
        self.closed = False
        with _fork_lock:
            _open.add(self)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection on which each statement stands alone."""
        check_reachable(self)
        if self.closed:
            raise Refused("invalid_request", "the store is closed")
        try:
            with self.engine.connect() as connection:
                yield connection
        except (exc.DBAPIError, exc.TimeoutError, self.driver_error) as error:
            # A connection that began read-only stays so, so the next try starts afresh.
            if not isinstance(error, exc.TimeoutError):
                self.engine.dispose()
            # Not chained: SQLAlchemy's error repeats the statement, and a driver's may hold the password.
            original = getattr(error, "orig", error)
            reason = str(original).strip().partition("\n")[0]
            if getattr(original, "sqlstate", None) == _INSUFFICIENT_PRIVILEGE:
                reason += ". Connect as the tables' owner, or have the owner grant this role its privileges"
            raise Unavailable(f"the store at {self} is unavailable: {reason}") from None

    @contextmanager
    def transaction(self, begin: str) -> Iterator[Connection]:
        # The pool rolls back whatever is not committed.
        with self.reading() as connection:
            connection.exec_driver_sql(begin)
            yield connection
            self._commit(connection)

    def _commit(self, connection: Connection) -> None:
        connection.exec_driver_sql("COMMIT")

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Connection]:
        """A connection whose reads all see one moment."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that is durable once the block has ended."""

    @contextmanager
    def writing_after(self, *questions: Question) -> Iterator[tuple[Connection, list[Sequence[Any]]]]:
        """`writing` that begins with these statements, and gives the rows of each. One round trip."""
        with self.writing() as connection:
            yield connection, _answers(connection, questions)

    def ask(self, *questions: Question) -> list[Sequence[Any]]:
        """The rows of each, in one round trip."""
        with self.reading() as connection:
            return _answers(connection, questions)

    def is_sharded(self, connection: Connection) -> bool:
        """Whether a statement that locks rows may name only one run."""
        return False

    @abstractmethod
    def migrating(self) -> AbstractContextManager[Connection]:
        """A transaction that no other process's migration runs beside."""

    @abstractmethod
    def revision(self) -> str | None:
        """The stored format, or None where there is no store yet. Creates nothing."""

    @abstractmethod
    def apply(self, connection: Connection, commit: Commit) -> None:
        """Writes within a transaction that holds the run's lock."""

    def apply_last(self, connection: Connection, commit: Commit) -> None:
        """`apply` as the transaction's last act, which may then be committed in the same round trip."""
        self.apply(connection, commit)

    @abstractmethod
    def insert_new(self, connection: Connection, rows: dict[Insert, list[Row]]) -> None:
        """Writes the many rows of runs that this transaction has made. No two may have the same key."""

    def tell_of_ready_runs(self, connection: Connection) -> None:  # noqa: B027
        """Has `watch` tell of the runs that `insert_new` writes, as of a commit that makes one ready."""

    @abstractmethod
    def try_commit(self, commits: Sequence[Commit]) -> bool:
        """Writes all of them durably in one transaction, with no read before. One caller at a time.

        False if any run has moved, an id is known, or the database failed: then read before writing again.
        """

    @abstractmethod
    def watch(self, tell: Callable[[], None], stopped: threading.Event) -> None:
        """Calls `tell` when a run may have become ready, until `stopped`. It returns at once if it cannot.

        Only a hint: it may tell of nothing, and it misses timers, leases and what happens in an outage.
        """

    @abstractmethod
    def before_fork(self) -> None: ...

    @abstractmethod
    def after_fork(self, *, child: bool) -> None: ...

    def close(self) -> None:
        self.closed = True
        self.engine.dispose()


def _answers(connection: Connection, questions: Sequence[Question]) -> list[Sequence[Any]]:
    results = (connection.execute(*question) for question in questions)
    return [result.all() if result.returns_rows else [] for result in results]


def move_head_sql(
    table: str, columns: Sequence[str], mark: str, flags: Sequence[str] = (), run_no: str = "run_no"
) -> str:
    # A head that has moved makes seq NULL, which fails the transaction without a round trip.
    others = "".join(f", {column} = {mark}" for column in columns)
    others += "".join(f", {flag} = TRUE" for flag in flags)
    return (
        f"UPDATE {table} SET seq = CASE WHEN hash = {mark} THEN CAST({mark} AS INTEGER) END{others} "
        f"WHERE run_id = {mark} AND {run_no} = {mark}"
    )


def move_head_values(commit: Commit) -> Row:
    return (commit.follows, commit.seq, *commit.run_columns.values(), commit.run_id, commit.run_no)


def rows_of(commits: Sequence[Commit]) -> dict[Insert, list[Row]]:
    if len(commits) == 1:
        return commits[0].rows
    merged: dict[Insert, list[Row]] = {}
    for commit in commits:
        for insert, rows in commit.rows.items():
            merged.setdefault(insert, []).extend(rows)
    return merged


_open: weakref.WeakSet[Database] = weakref.WeakSet()
_forking: list[Database] = []
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for database in list(_open):
        database.before_fork()
        _forking.append(database)


def _after_fork(*, child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(child=child)
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
