"""Reads chosen events of many runs together, so that a page's queries do not grow with its rows.

Each statement spells out its ranges of keys. From a join, PostgreSQL cannot tell how few rows are wanted.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Table, and_, or_, select

from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.block_index import BLOCK, first_with
from firstcause.eventstore.log import ENVELOPES, RunKey, to_record
from firstcause.eventstore.records import MAX_SEQ, Record, event_key
from firstcause.eventstore.tables import BODY_OF_EVENT, bodies, events

ByRun = defaultdict[str, list[Record]]
"""By run id, and each run's in order."""

# SQLite refuses an expression that is nested a thousand deep.
_TERMS_A_STATEMENT = 400
# A subquery and no join, so that each body is looked up by its key.
_WITH_CONTENT = ENVELOPES.add_columns(select(bodies.c.content).where(BODY_OF_EVENT).scalar_subquery())


class SeqRange(NamedTuple):
    """Both ends are included."""

    run: RunKey
    first: int = 1
    last: int = MAX_SEQ

    def holds_event(self) -> ColumnElement[bool]:
        run_no = self.run.run_no
        return events.c.event_key.between(event_key(run_no, self.first), event_key(run_no, self.last))


def of_runs(table: Table, runs: Collection[RunKey]) -> list[ColumnElement[bool]]:
    """The conditions that pick their rows of a table."""
    return [
        table.c.run_id.in_([run.run_id for run in runs]),
        table.c.run_no.in_([run.run_no for run in runs]),
    ]


def envelopes_in(connection: Connection, ranges: Sequence[SeqRange], types: Collection[str] = ()) -> ByRun:
    """Of these types, or else of all."""
    source = ENVELOPES.where(unindexed(events.c.type).in_(types)) if types else ENVELOPES
    return _by_run(_rows(connection, source, [(each.run, each.holds_event()) for each in ranges]))


def of_types_in(connection: Connection, ranges: Sequence[SeqRange], types: Collection[str]) -> ByRun:
    source = _WITH_CONTENT.where(unindexed(events.c.type).in_(types))
    return _by_run(_rows(connection, source, [(each.run, each.holds_event()) for each in ranges]))


def at_seqs(connection: Connection, seqs: Mapping[RunKey, Collection[int]]) -> ByRun:
    keys = [event_key(run.run_no, seq) for run, of_run in seqs.items() for seq in of_run]
    if not keys:
        return defaultdict(list)
    named = (events.c.run_id.in_([run.run_id for run in seqs]), events.c.event_key.in_(keys))
    return _by_run(connection.execute(_WITH_CONTENT.where(*named)))


def of_calls(
    connection: Connection,
    tenant: str,
    calls: Mapping[SeqRange, Collection[tuple[int, str]]],
) -> ByRun:
    """The events of these calls, each named by its step and id."""
    terms = [
        (
            within.run,
            and_(
                events.c.tenant == tenant,
                events.c.tool_call_id.in_({call_id for _, call_id in keys}),
                within.holds_event(),
                unindexed(events.c.step).in_({step for step, _ in keys}),
            ),
        )
        for within, keys in calls.items()
        if keys
    ]
    wanted = {(within.run.run_id, *key) for within, keys in calls.items() for key in keys}
    rows = _rows(connection, _WITH_CONTENT, terms)
    return _by_run(row for row in rows if (row.run_id, row.step, row.tool_call_id) in wanted)


def of_types(
    connection: Connection, tenant: str, runs: Sequence[RunKey], types: Collection[str], blocks: slice
) -> ByRun:
    """The events of these types. Of each run's blocks that have any, `blocks` picks those to read."""
    has_type = [and_(events.c.tenant == tenant, first_with("type", each)) for each in types]
    terms = [(run, and_(each, SeqRange(run).holds_event())) for run in runs for each in has_type]
    starts: defaultdict[str, set[int]] = defaultdict(set)
    for run_id, seq in _rows(connection, select(events.c.run_id, events.c.seq), terms):
        starts[run_id].add(seq - seq % BLOCK)
    ranges = [
        SeqRange(run, start, start + BLOCK - 1)
        for run in runs
        for start in sorted(starts[run.run_id])[blocks]
    ]
    return of_types_in(connection, ranges, types)


def _rows(
    connection: Connection, source: Select[Any], terms: Sequence[tuple[RunKey, ColumnElement[bool]]]
) -> list[Any]:
    rows: list[Any] = []
    for start in range(0, len(terms), _TERMS_A_STATEMENT):
        some = terms[start : start + _TERMS_A_STATEMENT]
        shards = events.c.run_id.in_({run.run_id for run, _ in some})
        rows += connection.execute(source.where(shards, or_(*(term for _, term in some))))
    return rows


def _by_run(rows: Iterable[Sequence[Any]]) -> ByRun:
    found: ByRun = defaultdict(list)
    for record in sorted(map(to_record, rows), key=lambda record: record.seq):
        found[record.run_id].append(record)
    return found
