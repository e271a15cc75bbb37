"""Reading runs, events and what follows from them."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection

from firstcause.api.local.base import LocalBase
from firstcause.api.pages import PAGE
from firstcause.eventstore import audit, log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import RestrictedRead, RestrictedReadData
from firstcause.eventstore.queries import EventQuery, Page, check_limit, checked, to_cursor
from firstcause.eventstore.records import Record, content_of, to_event
from firstcause.eventstore.scattered import SeqRange
from firstcause.eventstore.stored import Event
from firstcause.projections import run_index, snapshots
from firstcause.projections.conversation.fold import Conversation, check_readable
from firstcause.projections.conversation.last_steps import events_to_fold
from firstcause.projections.drafts import check_name
from firstcause.projections.indexes import consumer, first_causes, requested_calls
from firstcause.projections.indexes.usage import reading
from firstcause.projections.providers import provider_of_format
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.next import call_view, state_view
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import CallState, RunQuery, RunSummary, State
from firstcause.projections.secrets.redaction import mask
from firstcause.projections.transcripts import check_transcript, transcript_of

_PAGE_BYTES = 32 * 2**20


def event_page(
    store: LocalBase, query: EventQuery, after: str | None = None, limit: int = PAGE
) -> Page[Event]:
    check_limit(limit)
    requests = requested_calls.never_started(store.database, store.tenant, query)
    with store.database.reading() as connection:
        records = audit.read_page(connection, store.tenant, query, after, limit + 1, requests)
    items: list[Event] = []
    room = _PAGE_BYTES
    for record in records[:limit]:
        data, size = content_of(record, restricted=query.restricted)
        items.append(to_event(record, data if query.exact else mask(data), erased=size is None))
        if (room := room - (size or 0)) < 0:
            break
    if query.restricted:
        _record_restricted_read(store, records[: len(items)])
    more = len(records) > len(items)
    return Page(items=items, next=to_cursor(items[-1].run_id, items[-1].seq) if more else None)


def _record_restricted_read(store: LocalBase, records: list[Record]) -> None:
    read: dict[str, list[int]] = {}
    for record in records:
        if record.restricted:
            read.setdefault(record.run_id, []).append(record.seq)
    for run_id, seqs in read.items():
        with store.writer.locked(store.author, run_id) as locked:
            locked.change.append_own(
                RestrictedRead(data=RestrictedReadData(actor=store.author.name, seqs=seqs))
            )


def run_page(
    store: LocalBase, query: RunQuery, after: str | None = None, limit: int = PAGE
) -> Page[RunSummary]:
    check_limit(limit)
    not_saved = catch_up_for(store, query)
    with store.database.reading() as connection:
        found = run_index.read_page(
            connection, store.database.now, store.tenant, query, after, limit + 1, not_saved
        )
    items = list(map(run_index.to_summary, found[:limit]))
    return Page(items=items, next=to_cursor(items[-1].run_id) if len(found) > limit else None)


def catch_up_for(store: LocalBase, query: RunQuery) -> run_index.NotSaved:
    """Brings up to date the indexes that the query's filters read."""
    database, tenant = store.database, store.tenant
    causes = consumer.not_saved(database, tenant, first_causes.INDEX) if query.with_first_cause else ()
    return run_index.NotSaved(
        asked=requested_calls.runs_not_saved(database, tenant, query.tool),
        has_first_cause={entry.run_no: bool(entry.fingerprint) and not entry.recovered for entry in causes},
    )


def run(store: LocalBase, run_id: str) -> RunSummary:
    with store.database.reading() as connection:
        return run_index.to_summary(store.run_row(connection, run_id))


def state(store: LocalBase, run_id: str, at_seq: int | None = None) -> State:
    with store.database.snapshot() as connection:
        row = store.run_row(connection, run_id)
        run = RunKey(row.run_no, run_id)
        if at_seq is None or at_seq == row.seq:
            state = snapshots.read_state(connection, run)
        elif 1 <= at_seq < row.seq:
            state = RunState(run_id)
            for record in log.read_run(connection, run, until=at_seq, content=False):
                evolve(state, record)
        else:
            raise Refused("not_found", f"run {run_id} has the events 1 to {row.seq}")
        if state.undercounted:
            _recount(connection, store.tenant, run, state)
        return state_view(state, _stop_reason_in_words(connection, run, state))


def call(store: LocalBase, run_id: str, tool_call_id: str, step: int | None = None) -> CallState:
    check_name("tool_call_id", tool_call_id)
    step = checked(EventQuery, step=step).step
    with (
        store.database.snapshot() as connection,
        store.writer.state_of(connection, store.run_row(connection, run_id)) as state,
    ):
        if call := state.find(tool_call_id, step):
            return call_view(state, call)
    where = "" if step is None else f" in step {step}"
    raise Refused("not_found", f"run {run_id} has no call {tool_call_id}{where}")


def transcript(
    store: LocalBase, run_id: str, format: str = "openai", *, last_steps: int | None = None
) -> dict[str, Any]:
    check_transcript(format, last_steps)
    with store.database.snapshot() as connection:
        run = store.run_key(connection, run_id)
        state = snapshots.read_state(connection, run)
        check_readable(state)
        events = events_to_fold(log.BareLog(connection, store.tenant, run), state, last_steps)
        conversation = Conversation(state, events)
        snapshots.load_calls(connection, run, state, conversation.calls_to_look_up())
        return provider_of_format(format).with_bytes(transcript_of(conversation, format, last_steps))


def _recount(connection: Connection, tenant: str, run: RunKey, state: RunState) -> None:
    requests = reading.requests_in(connection, tenant, [SeqRange(run, last=state.seq)])
    charges = [request.charge(state.agent) for request in requests]
    state.input_tokens = sum(charge.input for charge in charges)
    state.output_tokens = sum(charge.output for charge in charges)


def _stop_reason_in_words(connection: Connection, run: RunKey, state: RunState) -> str | None:
    if state.phase == "running" or state.stop_reason:
        return None
    for record in log.read_run(connection, run, after=state.stop_seq - 1, until=state.stop_seq):
        reason: str | None = mask(
            content_of(record)[0].get("reason" if state.phase == "cancelled" else "stop_reason")
        )
        return reason
    return None
