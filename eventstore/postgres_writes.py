"""A commit as PostgreSQL statements."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from firstcause.eventstore.database import Commit, Insert, move_head_sql, move_head_values, rows_of
from firstcause.eventstore.postgres_session import PLAN_FOR_GROWTH, Session, Statement, literals, statements
from firstcause.eventstore.tables import SCHEMA

# One locked run must not hold up the others in its group.
_BEGIN_GROUP = statements("BEGIN", "SET LOCAL synchronous_commit = on", "SET LOCAL lock_timeout = '200ms'")
_COMMIT = Statement("COMMIT")
READY_CHANNEL = "firstcause_ready"
_ROWS_PER_INSERT = 500
_STATEMENTS_PER_TRIP = 6


def apply(session: Session, commit: Commit, *, ends_transaction: bool) -> None:
    """Writes within the session's transaction."""
    unsent: list[Statement] = []
    for statement in _statements([commit]):
        if len(unsent) == _STATEMENTS_PER_TRIP:
            session.send(unsent, keep_plans=False)
            unsent.clear()
        unsent.append(statement)
    if ends_transaction:
        session.send([*PLAN_FOR_GROWTH, *unsent, _COMMIT], keep_plans=True)
    else:
        session.send(unsent, keep_plans=False)


def commit_group(session: Session, commits: Sequence[Commit]) -> None:
    session.send([*_BEGIN_GROUP, *PLAN_FOR_GROWTH, *_statements(commits), _COMMIT], keep_plans=True)
    session.check_replicated()


def _statements(commits: Sequence[Commit]) -> Iterator[Statement]:
    # The newest first, as other transactions lock a child before its parent. Two orders could deadlock.
    for commit in sorted(commits, key=lambda commit: commit.run_no, reverse=True):
        yield Statement(
            _move_head(tuple(commit.run_columns), commit.flags), literals(move_head_values(commit))
        )
    for insert, rows in rows_of(commits).items():
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[start : start + _ROWS_PER_INSERT]
            yield Statement(_insert(insert, len(some)), literals(itertools.chain.from_iterable(some)))
    # Commits that notify take turns at one lock of the server's, so no others do.
    if any(commit.makes_ready for commit in commits):
        yield Statement(f"NOTIFY {READY_CHANNEL}")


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
