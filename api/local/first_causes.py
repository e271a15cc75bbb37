"""Which error came first, in one run and across runs."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, select

from firstcause.api.local.base import LocalBase
from firstcause.api.pages import LISTED, PAGE
from firstcause.eventstore import log
from firstcause.eventstore.clock import to_time
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import Page, check_limit
from firstcause.eventstore.records import read_event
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
        return [_group(store, connection, query, pending, total) for total in totals[:limit]]


def cause_run_page(
    store: LocalBase, query: CauseRunQuery, after: str | None = None, limit: int = PAGE
) -> Page[CauseRun]:
    check_limit(limit)
    with cause_queries.caught_up(store.database, store.tenant) as (connection, pending):
        before = None if after is None else cause_queries.place_of(connection, store.tenant, after)
        found = cause_queries.entries(connection, store.tenant, query, pending, limit + 1, before=before)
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


def _group(
    store: LocalBase, connection: Connection, query: CauseQuery, pending: list[Change], total: Total
) -> CauseGroup:
    its_runs = CauseRunQuery(
        fingerprint=total.fingerprint, agent=query.agent, since=query.since, until=query.until
    )
    examples = cause_queries.entries(connection, store.tenant, its_runs, pending, EXAMPLES)
    oldest = examples[-1]
    if total.runs > EXAMPLES:
        [oldest] = cause_queries.entries(connection, store.tenant, its_runs, pending, 1, newest_first=False)
    newest = examples[0]
    return CauseGroup.model_validate(
        {
            **newest._asdict(),
            **total._asdict(),
            "message": _masked_message(connection, newest),
            "first_seen": to_time(oldest.seen_at),
            "last_seen": to_time(newest.seen_at),
            "examples": [example.run_id for example in examples],
        }
    )


def _events(connection: Connection, run: RunKey, **bounds: Any) -> list[Event]:
    return [read_event(record) for record in log.read_run(connection, run, **bounds)]


def _masked_message(connection: Connection, entry: Entry) -> str:
    """From the error, its classification and its call, however long the run is."""
    run, seq = RunKey(entry.run_no, entry.run_id), entry.error_seq
    failure = Tree(_events(connection, run, after=seq - 1, until=seq + 1)).failures[0]
    arguments = None
    if entry.named_seq:
        [named] = _events(connection, run, after=entry.named_seq - 1, until=entry.named_seq)
        arguments = arguments_in(named, failure.event.tool_call_id)
    return masked(failure.message, arguments)
