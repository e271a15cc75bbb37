"""Counts that are kept by spans of time, so that a total over any time reads few rows."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, bindparam, literal_column

from firstcause.eventstore.clock import DAY, to_micros

WIDEST_SPAN = 30 * DAY
EARLIEST = to_micros(datetime.min.replace(tzinfo=UTC))
LATEST = to_micros(datetime.max.replace(tzinfo=UTC))


def window(since: datetime | None, until: datetime | None) -> range:
    # Open ends lie on the widest span, so that they need no finer counts.
    start = to_micros(since) if since else EARLIEST // WIDEST_SPAN * WIDEST_SPAN
    return range(start, to_micros(until) if until else (LATEST // WIDEST_SPAN + 1) * WIDEST_SPAN)


def cover(window: range, spans: Sequence[int]) -> Iterator[tuple[int | None, range]]:
    """Splits a time into the fewest whole spans, and the seconds that are left over at each end."""
    if not window:
        return
    if not spans:
        yield None, window
        return
    whole = range(-(-window.start // spans[0]) * spans[0], window.stop // spans[0] * spans[0])
    if not whole:
        yield from cover(window, spans[1:])
        return
    yield spans[0], whole
    yield from cover(range(window.start, whole.start), spans[1:])
    yield from cover(range(whole.stop, window.stop), spans[1:])


def start_of(time: ColumnElement[int], span: int) -> ColumnElement[Any]:
    """Of the span that holds the time."""
    # Written out, since PostgreSQL takes an expression with parameters for another in GROUP BY.
    width = literal_column(str(span), time.type)
    # SQL's remainder has the sign of the time, and a writer's clock may be before 1970.
    return time - (time % width + width) % width


def insert_into(dialect: str, table: Table) -> Any:
    """An insert that takes `ON CONFLICT`."""
    # By name, so that a SQLite store never loads the other dialect.
    return importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def add(
    connection: Connection,
    table: Table,
    tenant: str,
    key: Sequence[str],
    counts: Sequence[str],
    rows: Sequence[tuple[dict[str, Any], Mapping[str, int]]],
) -> None:
    """Takes each row's other columns and what to add to its counts. Removes a row that comes to nothing."""
    values = [
        {"tenant": tenant, **columns, **{name: added[name] for name in counts}}
        for columns, added in rows
        if any(added.values())
    ]
    if not values:
        return
    upsert, drop_if_empty = _statements(connection.dialect.name, table, tuple(key), tuple(counts))
    connection.execute(upsert, values)
    if lowered := [row for row in values if any(row[name] < 0 for name in counts)]:
        connection.execute(drop_if_empty, lowered)


@cache
def _statements(dialect: str, table: Table, key: tuple[str, ...], counts: tuple[str, ...]) -> tuple[Any, Any]:
    insert = insert_into(dialect, table)
    sums = {name: table.c[name] + insert.excluded[name] for name in counts}
    same_key = (table.c[name] == bindparam(name) for name in ("tenant", *key))
    return (
        insert.on_conflict_do_update(index_elements=["tenant", *key], set_=sums),
        table.delete().where(*same_key, *(table.c[name] == 0 for name in counts)),
    )
