"""Answers audit queries, each from one index and in that index's order, so a page costs the same anywhere."""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, func, literal, select, tuple_

from firstcause.eventstore import block_index as firsts
from firstcause.eventstore import log
from firstcause.eventstore.block_index import BLOCK
from firstcause.eventstore.clock import to_micros
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import EventQuery, bad_cursor, from_cursor
from firstcause.eventstore.records import MAX_SEQ, Record, event_key
from firstcause.eventstore.tables import HAPPENED_AT, IS_ORIGINAL, events, runs

# The most selective first.
_IDS = ("request_id", "tool_call_id")
_FILTERS = (*_IDS, "actor", "category", "step", "tool", "model", "provider", "type")
_LAST_KEY = 2**63 - 1
_MOST_BLOCKS = 256
_REQUESTS_AT_ONCE = 200
_QUICKER_TO_SCAN = 4 * BLOCK
_SHAPES_KEPT = 256
_OF_TENANT = events.c.tenant == bindparam("tenant")
_OF_RUN = events.c.run_id == bindparam("run_id")
_KEYS = select(events.c.event_key)
_KEYED = log.RECORDS.add_columns(events.c.event_key)
_RUN = select(runs.c.run_no, runs.c.seq).where(
    runs.c.run_id == bindparam("run_id"), runs.c.tenant == bindparam("tenant")
)


class Request(NamedTuple):
    """Where a response is that asked for a tool call."""

    event_key: int
    run_id: str


def unindexed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """The column's value, in a form for which no planner picks an index."""
    return func.coalesce(column, column)


def indexed(column: str, value: object) -> ColumnElement[bool]:
    """The events with this value that its index holds: at least one of each run that has any."""
    return firsts.first_with(column, value) if column in firsts.COLUMNS else events.c[column] == value


def find_run(connection: Connection, tenant: str, run_id: str) -> RunKey | None:
    run_no = connection.scalar(_RUN, {"run_id": run_id, "tenant": tenant})
    return None if run_no is None else RunKey(run_no, run_id)


def read_page(
    connection: Connection,
    tenant: str,
    query: EventQuery,
    after: str | None,
    limit: int,
    requests: Sequence[Request] = (),
) -> list[Record]:
    """`requests`, in order, count as events of the query's call and tool, though they name neither."""
    if query.run_id is None and (query.last or query.after_seq is not None):
        raise Refused("invalid_request", "`last` and `after_seq` need a run_id")
    place = None if after is None else _place_of(connection, tenant, query, after)
    if query.run_id is not None:
        return _in_run(connection, tenant, query, place and place[0], limit, requests)
    index, start = _best_index(query), place[0] if place else 0
    if (query.since or query.until) and index not in _IDS:
        return _by_time(connection, tenant, query, place, limit)
    if index is None:
        return _run_by_run(connection, tenant, start, limit)
    return _fetch(connection, tenant, query, index, range(start + 1, _LAST_KEY), limit, requests)


def _place_of(connection: Connection, tenant: str, query: EventQuery, cursor: str) -> tuple[int, int]:
    """The key and time of the event that a cursor names."""
    run_id, seq = from_cursor(cursor)
    run = find_run(connection, tenant, run_id)
    if run is not None:
        for record in log.read_run(connection, run, after=max(seq - 1, 0), until=seq, content=False):
            return event_key(run.run_no, seq), record.recorded_at if query.recorded else record.happened_at
    raise bad_cursor()


class _Shape(NamedTuple):
    """Which conditions a query has. Building a statement takes longer than running it, so each is kept."""

    filters: tuple[str, ...]
    in_run: bool
    since: bool
    until: bool
    recorded: bool

    @classmethod
    def of(cls, query: EventQuery) -> "_Shape":
        filters = tuple(name for name in _FILTERS if getattr(query, name) is not None)
        return cls(filters, query.run_id is not None, bool(query.since), bool(query.until), query.recorded)


def _parameters(tenant: str, query: EventQuery) -> dict[str, Any]:
    """For the statements of the query's shape."""
    times = {name: to_micros(time) for name in ("since", "until") if (time := getattr(query, name))}
    return {"tenant": tenant, **{name: getattr(query, name) for name in ("run_id", *_FILTERS)}, **times}


def _matching(source: Select[Any], shape: _Shape, index: str | None) -> Select[Any]:
    def column(name: str) -> ColumnElement[Any]:
        return events.c[name] if name == index else unindexed(events.c[name])

    conditions = [column(name) == bindparam(name) for name in shape.filters]
    conditions += _within(unindexed(events.c.recorded_at if shape.recorded else HAPPENED_AT), shape)
    conditions.append(_OF_RUN if shape.in_run else IS_ORIGINAL)
    if index:
        conditions.append(_OF_TENANT)
    return source.where(*conditions)


def _within(time: ColumnElement[int], shape: _Shape) -> Iterator[ColumnElement[bool]]:
    if shape.since:
        yield time >= bindparam("since")
    if shape.until:
        yield time < bindparam("until")


def _best_index(query: EventQuery) -> str | None:
    return next((name for name in _FILTERS if getattr(query, name) is not None), None)


def _in_run(
    connection: Connection,
    tenant: str,
    query: EventQuery,
    after: int | None,
    limit: int,
    requests: Sequence[Request],
) -> list[Record]:
    run = connection.execute(_RUN, {"run_id": query.run_id, "tenant": tenant}).first()
    if run is None:
        return []
    start = max(after or 0, event_key(run.run_no, query.after_seq or 0))
    index = _best_index(query)
    if index in firsts.COLUMNS and event_key(run.run_no, run.seq) - start <= _QUICKER_TO_SCAN:
        index = None
    keys = range(start + 1, event_key(run.run_no + 1, 0))
    if query.last and after is None:
        newest = _by_key(connection, _KEYS, tenant, query, index, keys, query.last + 1, backwards=True)
        also = _requested(connection, _KEYS, tenant, query, keys, requests)
        found = sorted((row.event_key for row in itertools.chain(newest, also)), reverse=True)
        if len(found) > query.last:
            keys = range(found[query.last] + 1, keys.stop)
    return _fetch(connection, tenant, query, index, keys, limit, requests)


def _by_time(
    connection: Connection, tenant: str, query: EventQuery, place: tuple[int, int] | None, limit: int
) -> list[Record]:
    shape = _Shape.of(query)
    matching = _matching(log.RECORDS, shape._replace(since=False, until=False), None).where(_OF_TENANT)

    def walk(time: ColumnElement[int], *conditions: ColumnElement[bool]) -> list[Row[Any]]:
        order = (time.label("time"), events.c.event_key)
        found = matching.add_columns(*order).where(*conditions)
        found = found.where(*_within(time, shape._replace(since=False) if place else shape))
        if place:
            # SQLite seeks in the index of an expression only by a plain comparison.
            key, since = map(literal, place)
            found = found.where(time >= since, tuple_(time, events.c.event_key) > tuple_(since, key))
        return list(connection.execute(found.order_by(*order).limit(limit), _parameters(tenant, query)))

    if query.recorded:
        # Only an event with a time of its own is in both indexes, so that the others pay for one.
        stamped = walk(HAPPENED_AT, events.c.at.is_(None))
        dated = walk(events.c.recorded_at, events.c.at.is_not(None))
        rows = list(heapq.merge(stamped, dated, key=lambda row: row[-2:]))[:limit]
    else:
        rows = walk(HAPPENED_AT)
    return [log.to_record(row[:-2]) for row in rows]


def _by_key(
    connection: Connection,
    source: Select[Any],
    tenant: str,
    query: EventQuery,
    index: str | None,
    keys: range,
    limit: int,
    *,
    backwards: bool = False,
) -> Iterator[Row[Any]]:
    """The first `limit` matches among these keys, in order."""

    def rows_of(statement: Select[Any], **more: int) -> Sequence[Row[Any]]:
        among = {"first": keys.start, "last": keys.stop - 1, "limit": limit}
        return connection.execute(statement, _parameters(tenant, query) | among | more).all()

    if index is None or index not in firsts.COLUMNS:
        yield from rows_of(_among_keys(source, _Shape.of(query), index, backwards))
        return
    nearest_entries, in_blocks = _through_blocks(source, _Shape.of(query), index, backwards)
    # Enough blocks if the value is that of every fourth event. More each time that they were not.
    count = min(4 * limit // BLOCK + 2, _MOST_BLOCKS)
    while keys and limit:
        entries = rows_of(nearest_entries, first=keys.start - keys.start % BLOCK, limit=count)
        nearest = [entry.event_key for entry in entries]
        if not nearest:
            return
        first, last = min(nearest), max(nearest)
        rows = rows_of(in_blocks, first_entry=first, last_entry=last)
        yield from rows
        if len(nearest) < count:
            return
        keys = (
            range(keys.start, first - first % BLOCK)
            if backwards
            else range(last - last % BLOCK + BLOCK, keys.stop)
        )
        limit, count = limit - len(rows), min(4 * count, _MOST_BLOCKS)


def _first_by(found: Select[Any], key: ColumnElement[int], backwards: bool) -> Select[Any]:
    found = found.where(key.between(bindparam("first"), bindparam("last")))
    return found.order_by(key.desc() if backwards else key).limit(bindparam("limit"))


@functools.lru_cache(_SHAPES_KEPT)
def _among_keys(source: Select[Any], shape: _Shape, index: str | None, backwards: bool) -> Select[Any]:
    return _first_by(_matching(source, shape, index), events.c.event_key, backwards)


@functools.lru_cache(_SHAPES_KEPT)
def _through_blocks(
    source: Select[Any], shape: _Shape, index: str, backwards: bool
) -> tuple[Select[Any], Select[Any]]:
    """The index's nearest entries, and the matches in the blocks from `first_entry` to `last_entry`."""
    key = events.c.event_key
    entries = [*([_OF_RUN] if shape.in_run else []), _OF_TENANT, firsts.first_with(index, bindparam(index))]
    starts = select(events.c.run_id, (key - key % BLOCK).label("start")).distinct()
    blocks = starts.where(*entries, key.between(bindparam("first_entry"), bindparam("last_entry"))).subquery()
    inside = (events.c.run_id == blocks.c.run_id, key.between(blocks.c.start, blocks.c.start + BLOCK - 1))
    return (
        _first_by(_KEYS.where(*entries), key, backwards),
        _first_by(_matching(source, shape, None).where(*inside), unindexed(key), backwards),
    )


def _run_by_run(connection: Connection, tenant: str, after: int, limit: int) -> list[Record]:
    first_run, seq = divmod(after, MAX_SEQ + 1)
    listed = select(runs.c.run_no, runs.c.run_id).where(runs.c.tenant == tenant, runs.c.run_no >= first_run)
    found: list[Record] = []
    for run in map(RunKey._make, connection.execute(listed.order_by(runs.c.run_no).limit(limit + 1)).all()):
        start = seq if run.run_no == first_run else 0
        keys = events.c.event_key.between(event_key(run.run_no, start) + 1, event_key(run.run_no, MAX_SEQ))
        own = log.RECORDS.where(events.c.run_id == run.run_id, keys, IS_ORIGINAL).order_by(events.c.event_key)
        found += map(log.to_record, connection.execute(own.limit(limit - len(found))).all())
        if len(found) >= limit:
            break
    return found


def _requested(
    connection: Connection,
    source: Select[Any],
    tenant: str,
    query: EventQuery,
    keys: range,
    requests: Sequence[Request],
) -> Iterator[Row[Any]]:
    """Those among these keys that match the rest of the query, in order."""
    within = [request for request in requests if request.event_key in keys]
    for start in range(0, len(within), _REQUESTS_AT_ONCE):
        some_keys, run_ids = zip(*within[start : start + _REQUESTS_AT_ONCE], strict=True)
        rest = query.model_copy(update={"tool_call_id": None, "tool": None})
        found = _matching(source, _Shape.of(rest), None)
        found = found.where(events.c.run_id.in_(run_ids), events.c.event_key.in_(some_keys))
        yield from connection.execute(found.order_by(events.c.event_key), _parameters(tenant, rest)).all()


def _fetch(
    connection: Connection,
    tenant: str,
    query: EventQuery,
    index: str | None,
    keys: range,
    limit: int,
    requests: Sequence[Request],
) -> list[Record]:
    rows = heapq.merge(
        _by_key(connection, _KEYED, tenant, query, index, keys, limit),
        _requested(connection, _KEYED, tenant, query, keys, requests),
        key=lambda row: row[-1],
    )
    return [log.to_record(row[:-1]) for row in itertools.islice(rows, limit)]
