"""Which error came first, in one run and across runs."""

from __future__ import annotations

from collections import defaultdict

from sqlalchemy import Connection, select

from firstcause.api.local.base import LocalBase
from firstcause.api.pages import LISTED, PAGE
from firstcause.eventstore import log, scattered
from firstcause.eventstore.clock import to_time
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import Page, check_limit
from firstcause.eventstore.records import Record, read_event
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections import snapshots
from firstcause.projections.causes import CauseBucket, CauseGroup, CauseRun, Causes, explain
from firstcause.projections.causes.analysis import Tree, as_stopped_child
from firstcause.projections.causes.children import StoppedChild
from firstcause.projections.causes.failures import arguments_in
from firstcause.projections.causes.fingerprint import masked
from firstcause.projections.causes.views import CauseQuery, CauseRunQuery, ChartQuery
from firstcause.projections.indexes.first_causes import queries as cause_queries
from firstcause.projections.indexes.first_causes.entries import Change, Entry
from firstcause.projections.indexes.first_causes.queries import Total

EXAMPLES = 3


def causes(store: LocalBase, run_id: str) -> Causes:
    with store.database.snapshot() as connection:
        row = store.run_row(connection, run_id)
        run = RunKey(row.run_no, run_id)
        if not (row.errors or snapshots.read_state(connection, run).newer_event):
            return Causes(run_id=run_id, first_cause=None, errors=[])
        events = _events(connection, run)
        return explain(events, _stopped_children(store, connection, events))


def cause_groups(store: LocalBase, query: CauseQuery, limit: int = LISTED) -> list[CauseGroup]:
    check_limit(limit)
    with cause_queries.caught_up(store.database, store.tenant) as (connection, pending):
        totals = cause_queries.totals(connection, store.tenant, query, pending)
        return _groups(connection, store.tenant, query, pending, totals[:limit])


def cause_run_page(
    store: LocalBase, query: CauseRunQuery, after: str | None = None, limit: int = PAGE
) -> Page[CauseRun]:
    check_limit(limit)
    with cause_queries.caught_up(store.database, store.tenant) as (connection, pending):
        before = None if after is None else cause_queries.place_of(connection, store.tenant, after)
        [found] = cause_queries.entries(
            connection, store.tenant, [query], pending, limit + 1, before=before
        ).values()
    items = [
        CauseRun(run_id=e.run_id, agent=e.agent or None, seen_at=to_time(e.seen_at), recovered=e.recovered)
        for e in found[:limit]
    ]
    return Page(items=items, next=cause_queries.cursor_of(found[limit - 1]) if found[limit:] else None)


def cause_buckets(store: LocalBase, query: ChartQuery) -> list[CauseBucket]:
    with cause_queries.caught_up(store.database, store.tenant) as (connection, pending):
        return cause_queries.chart(connection, store.tenant, query, pending)


def _stopped_children(store: LocalBase, connection: Connection, events: list[Event]) -> list[StoppedChild]:
    top = events[0].run_id
    failed_calls = {event.tool_call_id for event in events if event.type == "tool.failed"}
    stopped = select(runs.c.run_no, runs.c.run_id, runs.c.parent_id, runs.c.parent_call_id, runs.c.status)
    # A run has one parent, so a cycle can only lead back to the top.
    stopped = stopped.where(runs.c.tenant == store.tenant, runs.c.errors > 0, runs.c.run_id != top)
    parents = [top] if failed_calls else []
    below = []
    for parent_id in parents:
        for row in connection.execute(stopped.where(runs.c.parent_id == parent_id)):
            if row.status in ("failed", "cancelled") and (
                parent_id != top or row.parent_call_id in failed_calls
            ):
                below.append(row)
                parents.append(row.run_id)
    children: defaultdict[str, list[StoppedChild]] = defaultdict(list)
    for row in reversed(below):
        child_events = _events(connection, RunKey(row.run_no, row.run_id))
        if child := as_stopped_child(child_events, children.pop(row.run_id, [])):
            children[row.parent_id].append(child)
    return children[top]


def _groups(
    connection: Connection, tenant: str, query: CauseQuery, pending: list[Change], totals: list[Total]
) -> list[CauseGroup]:
    scope = query.model_dump(include={"agent", "since", "until"})
    queries = [CauseRunQuery(fingerprint=total.fingerprint, **scope) for total in totals]
    examples = cause_queries.entries(connection, tenant, queries, pending, EXAMPLES)
    larger = [each for each, total in zip(queries, totals, strict=True) if total.runs > EXAMPLES]
    oldest = examples | cause_queries.entries(connection, tenant, larger, pending, 1, newest_first=False)
    newest = {name: entries[0] for name, entries in examples.items()}
    # A run is in one group. Its message takes the error, its classification and its call, and no more.
    seqs = {
        RunKey(e.run_no, e.run_id): {e.error_seq, e.error_seq + 1, e.named_seq or e.error_seq}
        for e in newest.values()
    }
    records = scattered.at_seqs(connection, seqs)
    return [
        CauseGroup.model_validate(
            {
                **(entry := newest[total.fingerprint])._asdict(),
                **total._asdict(),
                "message": _masked_message(entry, records[entry.run_id]),
                "first_seen": to_time(oldest[total.fingerprint][-1].seen_at),
                "last_seen": to_time(entry.seen_at),
                "examples": [example.run_id for example in examples[total.fingerprint]],
            }
        )
        for total in totals
    ]


def _events(connection: Connection, run: RunKey) -> list[Event]:
    return [read_event(record) for record in log.read_run(connection, run)]


def _masked_message(entry: Entry, records: list[Record]) -> str:
    events = {record.seq: read_event(record) for record in records}
    failure = Tree([event for seq, event in events.items() if seq >= entry.error_seq]).failures[0]
    arguments = arguments_in(events[entry.named_seq], failure.event.tool_call_id) if entry.named_seq else None
    return masked(failure.message, arguments)
