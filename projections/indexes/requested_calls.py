"""The index of calls that a model asked for, and that had no event of their own when the index read them.

Such a call is named only in the facts of a response, which the log's own indexes do not reach. Its row stays
if the call starts later, so that what is saved never has to change.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, or_, select

from firstcause.eventstore import catalog, codec, feed
from firstcause.eventstore.audit import Request, unindexed
from firstcause.eventstore.database import Database
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.records import MAX_SEQ, SEQ_BITS, event_key
from firstcause.eventstore.tables import IS_ORIGINAL, events
from firstcause.projections.indexes import consumer
from firstcause.projections.indexes.index import Index
from firstcause.projections.indexes.strays import strays
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.proof.views import Problem
from firstcause.projections.tables import requested_calls

_IN_WORDS = "the index of requested calls"
_RESPONSE = "model.responded"


class Entry(NamedTuple):
    run_no: int
    run_id: str
    event_key: int
    place: int
    """Among the calls of its response, which may give two of them one id."""
    step: int
    tool_call_id: str
    tool: str


def runs_not_saved(database: Database, tenant: str, tool: str | None) -> list[RunKey]:
    """Brings the index up to date. Gives the runs that asked for the tool and are still not in it."""
    behind = () if tool is None else consumer.not_saved(database, tenant, INDEX)
    return list({RunKey(entry.run_no, entry.run_id) for entry in behind if entry.tool == tool})


def never_started(database: Database, tenant: str, query: EventQuery) -> list[Request]:
    """The responses that asked for the query's call, where it has no event of its own to be found by."""
    if query.tool_call_id is None or query.type not in (None, _RESPONSE):
        return []
    given = {name: getattr(query, name) for name in ("run_id", "step", "tool_call_id", "tool")}
    wanted = {name: value for name, value in given.items() if value is not None}
    found = {
        Request(entry.event_key, entry.run_id)
        for entry in consumer.not_saved(database, tenant, INDEX)
        if wanted.items() <= entry._asdict().items()
    }
    call = requested_calls.c
    first = call.run_no * 2**SEQ_BITS
    has_event = exists().where(
        *(events.c[name] == call[name] for name in ("run_id", "tenant", "tool_call_id")),
        events.c.event_key.between(first, first + MAX_SEQ),
        unindexed(events.c.step) == call.step,
    )
    saved = select(call.event_key, call.run_id).where(call.tenant == tenant, ~has_event)
    saved = saved.where(*(call[name] == value for name, value in wanted.items()))
    with database.reading() as connection:
        return sorted(found.union(map(Request._make, connection.execute(saved))))


def _read(connection: Connection, tenant: str, stretches: Sequence[Stretch]) -> list[Entry]:
    return _requests(connection, stretches)[0]


def _requests(connection: Connection, stretches: Sequence[Stretch]) -> tuple[list[Entry], list[Entry]]:
    """The calls that have no event of their own among these, and those that have."""
    about_calls = or_(unindexed(events.c.type) == _RESPONSE, unindexed(events.c.tool_call_id).is_not(None))
    columns = events.c[
        "run_no", "run_id", "event_key", "type", "version", "step", "tool_call_id", "tool", "facts"
    ]
    requested: list[Entry] = []
    seen = set()
    found = select(*columns).where(feed.events_of(stretches), about_calls, IS_ORIGINAL)
    for run_no, run_id, key, kind, version, step, call_id, tool, facts in connection.execute(found):
        if kind != _RESPONSE:
            seen.add((run_no, step, call_id, tool))
        elif facts:
            named = enumerate(_calls_in(version, facts))
            requested += (Entry(run_no, run_id, key, place, step or 0, *call) for place, call in named)
    alone: list[Entry] = []
    with_events: list[Entry] = []
    for entry in requested:
        is_seen = (entry.run_no, entry.step, entry.tool_call_id, entry.tool) in seen
        (with_events if is_seen else alone).append(entry)
    return alone, with_events


def _calls_in(version: int, facts: bytes) -> list[tuple[str, str]]:
    """Each call's id and tool. A damaged event holds up no other, and `verify` names it."""
    try:
        calls = catalog.upcast_facts(_RESPONSE, version, codec.loads(facts)).get("calls", ())
        return [(call[0], call[1]) for call in calls]
    except MALFORMED:
        return []


def _save(connection: Connection, tenant: str, entries: Sequence[Entry]) -> None:
    if entries:
        rows = [{"tenant": tenant, **entry._asdict()} for entry in entries]
        connection.execute(requested_calls.insert(), rows)


def _forget(connection: Connection, tenant: str, runs: Sequence[RunKey]) -> None:
    """Ids and names are in the envelopes, which an erasure keeps."""


def _clear(connection: Connection, tenant: str) -> None:
    connection.execute(requested_calls.delete().where(requested_calls.c.tenant == tenant))


def _check_runs(connection: Connection, tenant: str, consumed: Sequence[Stretch]) -> Iterator[Problem]:
    call = requested_calls.c
    stored = select(*call[Entry._fields]).where(
        unindexed(call.tenant) == tenant, or_(*(_of_run(stretch.run) for stretch in consumed))
    )
    saved = set(map(Entry._make, connection.execute(stored)))
    due, allowed = _requests(connection, [stretch for stretch in consumed if stretch.last_seq])
    wrong = {entry.run_id for entry in saved.difference(allowed).symmetric_difference(due)}
    detail = f"{_IN_WORDS} does not agree with the log: run firstcause rebuild"
    for run, _, _ in consumed:
        if run.run_id in wrong:
            yield Problem(kind="projection", run_id=run.run_id, detail=detail)


def _of_run(run: RunKey) -> ColumnElement[bool]:
    keys = requested_calls.c.event_key.between(event_key(run.run_no, 0), event_key(run.run_no, MAX_SEQ))
    return (requested_calls.c.run_id == run.run_id) & keys


def _check_totals(connection: Connection, tenant: str) -> Iterator[Problem]:
    return strays(connection, tenant, requested_calls, _IN_WORDS)


INDEX = Index(
    name="requested_calls",
    read=_read,
    save=_save,
    forget=_forget,
    clear=_clear,
    check_runs=_check_runs,
    check_totals=_check_totals,
)
