"""A commit as PostgreSQL statements. Their values are written into them, so that one round trip takes all."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg import errors, generators, pq, sql

from firstcause.eventstore.database import Commit, Insert, move_head_sql, move_head_values, rows_of
from firstcause.eventstore.tables import SCHEMA

# One locked run must not hold up the others in its group. A plan that is kept must suit a table that grows.
_BEGIN_GROUP = (
    "BEGIN; SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '200ms'; "
    "SET LOCAL enable_seqscan = off"
)
READY_CHANNEL = "firstcause_ready"
_ROWS_PER_INSERT = 500
_STATEMENTS_PER_TRIP = 5
_MOST_VALUES_PREPARED = 128
_SUCCEEDED = (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK)

Statement = tuple[str, list[str]]
"""SQL with a `%s` for each value, and the values as SQL."""


class Session(psycopg.Connection[Any]):
    """A commit whose wait for a synchronous standby is cancelled succeeds, with only a warning."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The function's name is the same in every language, and the warning has no code of its own.
        warned: set[str | None] = set()
        self.add_notice_handler(lambda notice: warned.add(notice.source_function))
        self._warned_by = warned

    def is_direct(self) -> bool:
        """A pooler greets its clients with a process id that it has made up."""
        return self.execute("SELECT pg_backend_pid()").fetchone() == (self.info.backend_pid,)

    def check_replicated(self) -> None:
        if "SyncRepWaitForLSN" in self._warned_by:
            self._warned_by.clear()
            raise psycopg.OperationalError("the wait for the synchronous standby was cancelled")


def apply(connection: psycopg.Connection[Any], commit: Commit) -> None:
    """Writes within the connection's transaction."""
    statements = itertools.starmap(_written_out, _statements([commit]))
    while some := list(itertools.islice(statements, _STATEMENTS_PER_TRIP)):
        _send(connection, some)


class GroupConnection:
    """Commits groups. If no pooler stands between, the server keeps the plans of the small statements."""

    def __init__(self, connection: Session) -> None:
        self.connection = connection
        self._names: dict[str, str] = {}

    @functools.cached_property
    def _has_own_session(self) -> bool:
        return self.connection.is_direct()

    def commit(self, commits: Sequence[Commit]) -> None:
        _send(
            self.connection, [_BEGIN_GROUP, *itertools.starmap(self._spell, _statements(commits)), "COMMIT"]
        )
        self.connection.check_replicated()

    def _spell(self, text: str, values: list[str]) -> str:
        if not 0 < len(values) <= _MOST_VALUES_PREPARED or not self._has_own_session:
            return _written_out(text, values)
        if text not in self._names:
            # Named for its text, so that even on a shared session a name could never mean another statement.
            name = f"firstcause_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
            marked = _written_out(text, [f"${place + 1}" for place in range(len(values))])
            _send(self.connection, [_BEGIN_GROUP, f"PREPARE {name} AS {marked}", "COMMIT"])
            self._names[text] = name
        return f"EXECUTE {self._names[text]}({','.join(values)})"


def _send(connection: psycopg.Connection[Any], statements: Iterable[str]) -> None:
    # Without a cursor, which would cost a tenth of the append.
    connection.pgconn.send_query("; ".join(statements).encode())
    for result in connection.wait(generators.execute(connection.pgconn)):
        if result.status not in _SUCCEEDED:
            raise errors.error_from_result(result)


def _written_out(text: str, values: list[str]) -> str:
    return text % tuple(values)


def _statements(commits: Sequence[Commit]) -> Iterator[Statement]:
    # The newest first, as other transactions lock a child before its parent. Two orders could deadlock.
    for commit in sorted(commits, key=lambda commit: commit.run_no, reverse=True):
        yield _move_head(tuple(commit.run_columns), commit.flags), literals(move_head_values(commit))
    for insert, rows in rows_of(commits).items():
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[start : start + _ROWS_PER_INSERT]
            yield _insert(insert, len(some)), literals(itertools.chain.from_iterable(some))
    # Commits that notify take turns at one lock of the server's, so no others do.
    if any(commit.makes_ready for commit in commits):
        yield f"SELECT pg_notify('{READY_CHANNEL}', '')", []


def literals(values: Iterable[Any]) -> list[str]:
    """Each value as SQL. The driver quotes any that could need escaping; it is slow, and they are rare."""
    written = []
    for value in values:
        kind = type(value)
        if value is None:
            written.append("NULL")
        elif kind is str and "'" not in value and "\\" not in value and "\0" not in value:
            written.append(f"'{value}'")
        elif kind is int or kind is bool:
            written.append(str(value))
        elif kind is bytes:
            written.append(f"E'\\\\x{value.hex()}'")
        else:
            written.append(sql.quote(value))
    return written


@functools.cache
def _move_head(columns: tuple[str, ...], flags: tuple[str, ...]) -> str:
    # Many indexes end with run_no. A plan made for a small table might read all of one, and be kept.
    update = move_head_sql(f"{SCHEMA}.runs", columns, "%s", flags, run_no="run_no + 0")
    # A failover can lose a run that a writer remembers. Dividing by zero then fails the transaction.
    return f"WITH moved AS ({update} RETURNING 1) SELECT 1 / count(*) FROM moved"


@functools.lru_cache
def _insert(insert: Insert, count: int) -> str:
    rows = ",".join([f"({','.join(['%s'] * len(insert.columns))})"] * count)
    text = f"INSERT INTO {SCHEMA}.{insert.table} ({', '.join(insert.columns)}) VALUES {rows}"
    if not insert.key:
        return text
    key = ("run_id", *insert.key)
    changes = ", ".join(f"{column} = excluded.{column}" for column in insert.columns if column not in key)
    action = f"UPDATE SET {changes}" if changes else "NOTHING"
    return f"{text} ON CONFLICT ({', '.join(key)}) DO {action}"
