"""Reads first causes across runs from the counts, so the cost does not grow with the number of runs.

Each query takes `pending`: the changes that are not saved, as on a read-only store.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, func, literal, select, tuple_, union_all

from firstcause.eventstore.audit import find_run, unindexed
from firstcause.eventstore.clock import DAY, HOUR, MINUTE, to_time
from firstcause.eventstore.database import Database
from firstcause.eventstore.log import read_run
from firstcause.eventstore.queries import bad_cursor, from_cursor, to_cursor
from firstcause.projections.causes.fingerprint import routed_suffix
from firstcause.projections.causes.views import CauseBucket, CauseQuery, CauseRunQuery, ChartQuery, RunsQuery
from firstcause.projections.indexes import consumer, counts
from firstcause.projections.indexes.first_causes import INDEX
from firstcause.projections.indexes.first_causes.entries import (
    ENTRIES,
    SPANS,
    Change,
    Entry,
    changes_for,
    signed,
)
from firstcause.projections.tables import cause_counts, first_causes, run_counts

_GROUPS_A_STATEMENT = 100
_WIDTHS = (
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * DAY for days in (1, 2, 7, 14)),
    *(30 * DAY * 2**power for power in range(18)),
)


@contextmanager
def caught_up(database: Database, tenant: str) -> Iterator[tuple[Connection, list[Change]]]:
    """The connection and `pending` for the queries below."""
    with consumer.caught_up(database, tenant, INDEX) as (connection, unsaved):
        yield connection, [change for batch in unsaved for change in changes_for(connection, batch)]


def _window(query: RunsQuery) -> range:
    return counts.window(query.since, query.until)


def _columns(query: RunsQuery) -> dict[str, Any]:
    return query.model_dump(exclude={"since", "until", "buckets"}, exclude_none=True)


def _where(table: Table, tenant: str, query: RunsQuery, *, by_index: bool = True) -> list[Any]:
    def matches(name: str, value: Any) -> ColumnElement[bool]:
        is_equal: ColumnElement[bool] = (table.c[name] if by_index else unindexed(table.c[name])) == value
        return is_equal | table.c.fingerprint.endswith(routed_suffix(value)) if name == "tool" else is_equal

    return [table.c.tenant == tenant, *(matches(*each) for each in _columns(query).items())]


def _unsaved(query: RunsQuery, pending: Sequence[Change]) -> list[tuple[int, Entry]]:
    """The entries that match the query's columns, each with +1 if it is new and -1 if it is out of date."""

    def matches(entry: Entry, name: str, value: Any) -> bool:
        is_routed = name == "tool" and (entry.fingerprint or "").endswith(routed_suffix(value))
        return is_routed or getattr(entry, name) == value

    wanted = _columns(query).items()
    return [(sign, entry) for sign, entry in signed(pending) if all(matches(entry, *each) for each in wanted)]


class Total(NamedTuple):
    fingerprint: str
    runs: int
    recovered_runs: int


def totals(connection: Connection, tenant: str, query: CauseQuery, pending: Sequence[Change]) -> list[Total]:
    """Most runs first."""
    caused: Counter[str] = Counter()
    recovered: Counter[str] = Counter()
    window = _window(query)
    for span, part in counts.cover(window, SPANS):
        for fingerprint, runs, recovered_runs in connection.execute(_counts(tenant, query, span, part)):
            caused[fingerprint] += runs
            recovered[fingerprint] += recovered_runs
    for sign, entry in _unsaved(query, pending):
        if entry.fingerprint and entry.seen_at in window:
            (recovered if entry.recovered else caused)[entry.fingerprint] += sign
    found = (Total(fingerprint, runs, recovered[fingerprint]) for fingerprint, runs in caused.items() if runs)
    return sorted(found, key=lambda total: (-total.runs, -total.recovered_runs, total.fingerprint))


def _counts(tenant: str, query: CauseQuery, span: int | None, part: range) -> Any:
    if span is None:
        row = first_causes.c
        # Under a minute's worth of rows: any index but that of time would read a cause's whole history.
        group = unindexed(row.fingerprint)
        counted = select(group, func.count().filter(~row.recovered), func.count().filter(row.recovered))
        wanted = _where(first_causes, tenant, query, by_index=False)
        within = (row.fingerprint.is_not(None), row.seen_at.between(part.start, part.stop - 1))
        return counted.where(*wanted, *within).group_by(group)
    row = cause_counts.c
    summed = select(row.fingerprint, func.sum(row.runs), func.sum(row.recovered_runs))
    summed = summed.where(row.span == span, row.start.between(part.start, part.stop - 1))
    return summed.where(*_where(cause_counts, tenant, query)).group_by(row.fingerprint)


def entries(
    connection: Connection,
    tenant: str,
    queries: Sequence[CauseRunQuery],
    pending: Sequence[Change],
    limit: int,
    *,
    newest_first: bool = True,
    before: tuple[int, int] | None = None,
) -> dict[str, list[Entry]]:
    """For each query's fingerprint, its first few runs by the time of their error."""
    row = first_causes.c
    order = (row.seen_at, row.run_no)
    outdated = {old.run_no for old, _ in pending if old}
    found: defaultdict[str, list[Entry]] = defaultdict(list)
    walks = []
    for query in queries:
        window, unsaved = _window(query), _unsaved(query, pending)
        end = min(before or (window.stop, 0), (window.stop, 0))
        walk = ENTRIES.where(*_where(first_causes, tenant, query), row.seen_at >= window.start)
        walk = walk.where(tuple_(*order) < tuple_(*(literal(part, BigInteger) for part in end)))
        walk = walk.order_by(*(column.desc() if newest_first else column for column in order))
        walks.append(walk.limit(limit + sum(sign < 0 for sign, _ in unsaved)))
        found[query.fingerprint] = [
            e for sign, e in unsaved if sign > 0 and e.seen_at >= window.start and _place(e) < end
        ]
    for start in range(0, len(walks), _GROUPS_A_STATEMENT):
        some = [select(walk.subquery()) for walk in walks[start : start + _GROUPS_A_STATEMENT]]
        for stored in connection.execute(union_all(*some)):
            if stored.run_no not in outdated:
                found[stored.fingerprint].append(Entry._make(stored))
    return {name: sorted(of_it, key=_place, reverse=newest_first)[:limit] for name, of_it in found.items()}


def _place(entry: Entry) -> tuple[int, int]:
    return entry.seen_at, entry.run_no


def cursor_of(entry: Entry) -> str:
    return to_cursor(entry.run_id, entry.error_seq)


def place_of(connection: Connection, tenant: str, cursor: str) -> tuple[int, int]:
    """Read from the log, since the run may have left its group since the last page."""
    run_id, seq = from_cursor(cursor)
    if run := find_run(connection, tenant, run_id):
        for error in read_run(connection, run, after=max(seq - 1, 0), until=seq, content=False):
            return error.happened_at, run.run_no
    raise bad_cursor()


def chart(
    connection: Connection, tenant: str, query: ChartQuery, pending: Sequence[Change]
) -> list[CauseBucket]:
    """At most `query.buckets` round spans of time. An open end is the first or the last run's."""
    row, window = run_counts.c, _window(query)
    mine = _where(run_counts, tenant, query)
    unsaved = _unsaved(query, pending)
    minutes = (row.span == MINUTE, row.start.between(window.start // MINUTE * MINUTE, window.stop - 1))
    ends = [connection.scalar(select(end(row.start)).where(*mine, *minutes)) for end in (func.min, func.max)]
    times = [time for time in ends if time is not None]
    times += [entry.started_at for _, entry in unsaved if entry.started_at in window]
    if not (window and (times or (query.since and query.until))):
        return []
    first = window.start if query.since else min(times)
    last = window.stop - 1 if query.until else max(first, *times)
    width = next(width for width in _WIDTHS if last // width - first // width < query.buckets)
    starts = range(first // width * width, last + 1, width)

    span = next(span for span in SPANS if width % span == 0)
    counted = select(row.start, func.sum(row.runs), func.sum(row.with_first_cause))
    counted = counted.where(*mine, row.span == span).group_by(row.start)
    rows: list[Any] = [
        *connection.execute(counted.where(row.start.between(starts[0], starts[-1] + width - 1)))
    ]
    rows += [(e.started_at, sign, sign if e.fingerprint and not e.recovered else 0) for sign, e in unsaved]
    runs: Counter[int] = Counter()
    caused: Counter[int] = Counter()
    for start, started, with_first_cause in rows:
        runs[start // width] += started
        caused[start // width] += with_first_cause
    return [
        CauseBucket(
            start=to_time(max(start, counts.EARLIEST)),
            end=to_time(min(start + width, counts.LATEST)),
            runs=runs[start // width],
            with_first_cause=caused[start // width],
        )
        for start in starts
    ]
