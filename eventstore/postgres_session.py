"""A connection to PostgreSQL that sends many statements in one round trip, with their values written in."""

import functools
import hashlib
from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg import abc, adapt, errors, generators, pq, sql
from sqlalchemy import Executable, Select
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.sql.compiler import SQLCompiler

from firstcause.eventstore.database import Question

_MOST_VALUES_PREPARED = 128
_SUCCEEDED = (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK)
_DIALECT = PGDialect_psycopg(paramstyle="format")  # type: ignore[no-untyped-call]


class Statement(NamedTuple):
    text: str
    """With a `%s` for each value."""
    values: Sequence[str] = ()
    """As SQL."""


def statements(*texts: str) -> tuple[Statement, ...]:
    return tuple(map(Statement, texts))


# The server keeps a plan that it made for a small table, so each must be one that suits a large table.
PLAN_FOR_GROWTH = statements("SET LOCAL enable_seqscan = off", "SET LOCAL enable_sort = off")
PLAN_AS_USUAL = statements("SET LOCAL enable_seqscan TO DEFAULT", "SET LOCAL enable_sort TO DEFAULT")


class Session(psycopg.Connection[Any]):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The function's name is the same in every language, and the warning has no code of its own.
        warned: set[str | None] = set()
        self.add_notice_handler(lambda notice: warned.add(notice.source_function))
        self._warned_by = warned
        self._plan_names: dict[str, str] = {}

    @functools.cached_property
    def is_direct(self) -> bool:
        """A pooler greets its clients with a process id that it has made up."""
        return self.execute("SELECT pg_backend_pid()").fetchone() == (self.info.backend_pid,)

    def check_replicated(self) -> None:
        """A commit whose wait for a synchronous standby is cancelled succeeds, with only a warning."""
        if "SyncRepWaitForLSN" in self._warned_by:
            self._warned_by.clear()
            raise psycopg.OperationalError("the wait for the synchronous standby was cancelled")

    def send(self, statements: Iterable[Statement], *, keep_plans: bool) -> list[pq.abc.PGresult]:
        """With `keep_plans`, the small statements are prepared, if no pooler stands between."""
        keep_plans = keep_plans and self.is_direct
        texts: list[str] = []
        names: dict[str, str] = {}
        prepared_at: dict[int, str] = {}
        for text, values in statements:
            if not (keep_plans and 0 < len(values) <= _MOST_VALUES_PREPARED):
                texts.append(text % tuple(values))
                continue
            if not (name := self._plan_names.get(text) or names.get(text)):
                # Named for its text, so that even on a shared session it could never mean another statement.
                name = names[text] = f"firstcause_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
                prepared_at[len(texts)] = text
                texts.append(f"PREPARE {name} AS {text % tuple(f'${n + 1}' for n in range(len(values)))}")
            texts.append(f"EXECUTE {name}({','.join(values)})")
        # Without a cursor, which would cost a tenth of an append.
        self.pgconn.send_query("; ".join(texts).encode())
        results = []
        for place, result in enumerate(self.wait(generators.execute(self.pgconn))):
            if result.status not in _SUCCEEDED:
                raise errors.error_from_result(result)
            if place in prepared_at:  # which outlasts a rollback
                self._plan_names[prepared_at[place]] = names[prepared_at[place]]
            else:
                results.append(result)
        return results

    def ask(
        self, before: Sequence[Statement], questions: Sequence[Question], after: Sequence[Statement] = ()
    ) -> list[Sequence[Any]]:
        """The rows of each question. No transaction may be open, so that all can be sent a second time."""
        all_of_them = [*before, *PLAN_FOR_GROWTH, *map(_statement_of, questions), *after]
        try:
            results = self.send(all_of_them, keep_plans=True)
        except errors.InvalidSqlStatementName:  # something between has reset the session
            self.rollback()
            self.is_direct = False
            results = self.send(all_of_them, keep_plans=False)
        answers = zip(questions, results[len(before) + len(PLAN_FOR_GROWTH) :], strict=False)
        return [self._rows(question.statement, result) for question, result in answers]

    def _rows(self, statement: Executable, result: pq.abc.PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        reader = self._reader
        reader.set_pgresult(result)
        rows = reader.load_rows(0, result.ntuples, _row_maker(statement))
        reader.set_pgresult(None)
        return rows

    @functools.cached_property
    def _reader(self) -> abc.Transformer:
        return adapt.Transformer(self.adapters)


def _statement_of(question: Question) -> Statement:
    compiled = _compiled(question.statement)
    values = compiled.construct_params(question.values)
    return Statement(compiled.string, literals([values[name] for name in compiled.positiontup or ()]))


@functools.cache
def _compiled(statement: Any) -> SQLCompiler:
    compiled: SQLCompiler = statement.compile(dialect=_DIALECT)
    return compiled


@functools.cache
def _row_maker(statement: Select[Any]) -> Callable[[Sequence[Any]], Any]:
    return namedtuple("Row", statement.selected_columns.keys())._make  # type: ignore[attr-defined,no-any-return]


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
