"""The row that sums a run up, and the lists of runs that it serves."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Row,
    Select,
    and_,
    bindparam,
    case,
    exists,
    false,
    func,
    literal,
    literal_column,
    or_,
    select,
    tuple_,
)

from firstcause.eventstore import clock, codec
from firstcause.eventstore.audit import indexed, unindexed
from firstcause.eventstore.clock import to_micros, to_time
from firstcause.eventstore.database import Insert
from firstcause.eventstore.events import Parent
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import bad_cursor, from_cursor
from firstcause.eventstore.records import MAX_SEQ, SEQ_BITS, event_key
from firstcause.eventstore.tables import IS_ORIGINAL, events, runs
from firstcause.projections.run.readiness import may_need_person, ready_at
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import RunQuery, RunSummary
from firstcause.projections.tables import first_causes, labels, requested_calls

SINCE_FORMAT_0002 = {
    "ready_at",
    "interrupted",
    "asked_at",
    "forked_from",
    "forked_to",
    "fork_id",
    "family_id",
    "generation",
} | {f"{kind}_{measure}" for kind in ("spent", "budget") for measure in ("steps", "tokens", "usd")}
"""A row that was last written before lacks these, and has a null `spent_steps` to show it."""
_UNTIMED = ("labels", "category", "tool")
_RUNS_AT_ONCE = 200
_QUICKLY_PASSED, _PASSED_FOR_ONE_READ = 2000, 2
_LAST_RUN_NO = 2 ** (63 - SEQ_BITS) - 1
_Entries = tuple[Select[Any], ColumnElement[int]]
INSERT_LABELS = Insert("labels", ("run_no", "run_id", "digest"), key=("run_no", "digest"))
LABELLING = ("run.started", "run.labelled")
"""The types of event whose data has `labels`."""


class NotSaved(NamedTuple):
    """What the indexes across runs know and their tables lack, as on a read-only store."""

    asked: Sequence[RunKey]
    """The runs that asked for the query's tool."""
    has_first_cause: Mapping[int, bool]
    """By run number."""


def run_columns(state: RunState) -> dict[str, Any]:
    parent = state.parent or {}
    needs_person = may_need_person(state)
    return {
        "status": state.status,
        "agent": state.agent,
        "mode": state.mode,
        "step": state.step,
        "epoch": state.epoch,
        "worker": state.worker,
        "errors": state.errors,
        "undecided": len(state.calls.waiting),
        "needs_person": needs_person,
        "asked_at": state.asked_at if needs_person else None,
        "started_at": state.started_at,
        "updated_at": state.updated_at,
        "parent_id": parent.get("run_id"),
        "parent_step": parent.get("step"),
        "parent_call_id": parent.get("tool_call_id"),
        "forked_from": state.forked_from,
        "forked_to": state.forked_to,
        "fork_id": state.fork_id,
        "family_id": state.family_id,
        "generation": state.generation,
        "erased": state.erased,
        "legal_hold": state.legal_hold,
        "ready_at": None if state.is_run_by_a_call else ready_at(state),
        "interrupted": state.phase == "cancelled" and state.guarded and not state.cancellation,
        "spent_steps": state.steps,
        "spent_tokens": state.input_tokens + state.output_tokens,
        "spent_usd": state.cost,
        "budget_steps": state.budget.get("steps"),
        "budget_tokens": state.budget.get("tokens"),
        "budget_usd": state.budget.get("usd"),
    }


def is_ready(now: ColumnElement[int]) -> ColumnElement[bool]:
    """Timers are by the database's clock, and the other times by a writer's. Either may be ahead."""
    local_now = bindparam("local_now", callable_=clock.now, type_=BigInteger)
    later = select(case((now > local_now, now), else_=local_now)).scalar_subquery()
    is_free = or_(runs.c.lease_until.is_(None), unindexed(runs.c.lease_until) <= now)
    return and_(runs.c.ready_at.is_not(None), runs.c.ready_at <= later, is_free, ~runs.c.needs_adoption)


def label_digest(tenant: str, name: str, value: Any) -> bytes:
    """Labels are content, so their index holds digests. 7 and "7" are one label, as on a command line."""
    text = value if isinstance(value, str) else codec.dumps(value).decode()
    return hashlib.sha256(codec.dumps(codec.json_safe([tenant, name, text]))).digest()[:16]


def label_rows(tenant: str, run: RunKey, given: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    return [(*run, label_digest(tenant, name, value)) for name, value in given.items()]


def summaries(now: ColumnElement[int]) -> Select[Any]:
    return select(runs, (runs.c.lease_until > now).label("held"))


def to_summary(row: Row[Any]) -> RunSummary:
    parent = row.parent_id and Parent(
        run_id=row.parent_id, step=row.parent_step, tool_call_id=row.parent_call_id
    )
    leased = row.lease_until is not None
    return RunSummary.model_validate(
        {
            **row._asdict(),
            "started_at": to_time(row.started_at),
            "updated_at": to_time(row.updated_at),
            "ready_at": row.ready_at and to_time(row.ready_at),
            "parent": parent,
            "worker": row.worker if leased else None,
            "held": bool(row.held),
            "abandoned": leased and not row.held,
        }
    )


def read_page(
    connection: Connection,
    now: ColumnElement[int],
    tenant: str,
    query: RunQuery,
    after: str | None,
    limit: int,
    not_saved: NotSaved,
) -> list[Row[Any]]:
    if query.unsettled and after is None and query == RunQuery(unsettled=True, agent=query.agent):
        return list(connection.execute(_first_unsettled(now, tenant, query.agent, limit)))
    place: Row[Any] | None = None
    if after is not None:
        named = (runs.c.tenant == tenant, runs.c.run_id == from_cursor(after)[0])
        its_place: Select[Any] = select(*runs.c["started_at", "run_no"]).where(*named)
        place = connection.execute(its_place).first()
        if place is None:
            raise bad_cursor()
    index = _best_index(query)
    matching = summaries(now).where(*conditions(now, tenant, query, not_saved, index))
    if index in _UNTIMED:
        sources = _entries_for(tenant, query, index)
        return _through_entries(connection, tenant, matching, query, sources, not_saved.asked, place, limit)
    page = _in_order(matching, query, place, by_index=index != "ready").limit(limit)
    return list(connection.execute(page))


@lru_cache(maxsize=256)
def _first_unsettled(now: ColumnElement[int], tenant: str, agent: str | None, limit: int) -> Select[Any]:
    """A proxy asks this before each write, and building the statement costs more than running it."""
    query = RunQuery(unsettled=True, agent=agent)
    matching = summaries(now).where(*conditions(now, tenant, query, NotSaved((), {}), "unsettled"))
    return _in_order(matching, query, None).limit(limit)


def _in_order(
    found: Select[Any], query: RunQuery, place: Row[Any] | None, *, by_index: bool = True
) -> Select[Any]:
    """The runs after that place, by when they began."""
    order = [column if by_index else unindexed(column) for column in (runs.c.started_at, runs.c.run_no)]
    if place is not None:
        here, there = tuple_(*order), tuple_(literal(place.started_at), literal(place.run_no))
        found = found.where(here < there if query.newest_first else here > there)
    return found.order_by(*(column.desc() if query.newest_first else column for column in order))


def _through_entries(
    connection: Connection,
    tenant: str,
    matching: Select[Any],
    query: RunQuery,
    sources: Sequence[_Entries],
    also: Sequence[RunKey],
    place: Row[Any] | None,
    limit: int,
) -> list[Row[Any]]:
    """A label's or an event's index has runs in the order of storing, which is mostly that of time.

    So the page is filled from there, and then corrected: a run with a number outside the stretch that was
    read belongs on the page if it began before the page's last.
    """
    page = _in_order(matching, query, place, by_index=False).limit(limit)

    def best(rows: Iterable[Row[Any]]) -> list[Row[Any]]:
        by_place = {(row.started_at, row.run_no): row for row in rows}
        return [by_place[each] for each in sorted(by_place, reverse=query.newest_first)[:limit]]

    def among(keys: Sequence[RunKey]) -> Iterator[Row[Any]]:
        for start in range(0, len(keys), _RUNS_AT_ONCE):
            numbers, ids = zip(*keys[start : start + _RUNS_AT_ONCE], strict=True)
            yield from connection.execute(
                page.where(runs.c.run_id.in_(ids), unindexed(runs.c.run_no).in_(numbers))
            )

    open_end, far_end = (_LAST_RUN_NO, 0) if query.newest_first else (0, _LAST_RUN_NO)
    keys, reached = _runs_with(connection, sources, open_end, far_end, _RUNS_AT_ONCE)
    if reached == far_end:  # so few that all are read
        return best(among([*keys, *also]))
    found, count = best(among(also)), limit
    began = reached = place.run_no if place else open_end
    while reached != far_end and (len(found) < limit or reached == began):
        count = min(2 * count, _RUNS_AT_ONCE)
        keys, reached = _runs_with(connection, sources, reached, far_end, count)
        found = best([*found, *among(keys)])

    def in_time(started_at: ColumnElement[int]) -> Iterator[ColumnElement[bool]]:
        yield from _within(started_at, query)
        if len(found) == limit:
            last = found[-1].started_at
            yield started_at >= last if query.newest_first else started_at <= last

    low, high = sorted((began, reached))
    if _are_few_outside(connection, tenant, low, high):
        timely = page.where(*in_time(unindexed(runs.c.started_at)))
        others = [timely.where(runs.c.run_no < low), timely.where(runs.c.run_no > high)]
    else:
        unread = matching.where(~unindexed(runs.c.run_no).between(low, high), *in_time(runs.c.started_at))
        others = [_in_order(unread, query, place).limit(limit)]
    return best([*found, *(row for each in others for row in connection.execute(each))])


def _are_few_outside(connection: Connection, tenant: str, low: int, high: int) -> bool:
    """Whether it is quicker to look at the runs with other numbers than to pass over those with these."""
    if high - low < _QUICKLY_PASSED:
        return False
    first, last = (
        connection.scalar(select(end(runs.c.run_no)).where(runs.c.tenant == tenant))
        for end in (func.min, func.max)
    )
    within = min(high, last) - max(low, first)
    return bool(within > _QUICKLY_PASSED and within > _PASSED_FOR_ONE_READ * (last - first - within))


def _within(started_at: ColumnElement[int], query: RunQuery) -> Iterator[ColumnElement[bool]]:
    if query.since:
        yield started_at >= to_micros(query.since)
    if query.until:
        yield started_at < to_micros(query.until)


def _best_index(query: RunQuery) -> str | None:
    for name in (
        "parent_id",
        "labels",
        "abandoned",
        "ready",
        "interrupted",
        "unsettled",
        "needs_person",
        "category",
        "tool",
        "with_first_cause",
    ):
        if getattr(query, name):
            return name
    return "status" if query.status else "agent" if query.agent else None


def conditions(
    now: ColumnElement[int], tenant: str, query: RunQuery, not_saved: NotSaved, index: str | None
) -> Iterator[Any]:
    """What a row of `runs` must meet. Only the filter `index` is offered to the planner as a way in."""

    def column(name: str) -> ColumnElement[Any]:
        return runs.c[name] if name == index else unindexed(runs.c[name])

    yield runs.c.tenant == tenant
    for name in ("status", "agent", "parent_id"):
        if (value := getattr(query, name)) is not None:
            yield column(name) == value
    is_by_time = index not in ("ready", *_UNTIMED)
    yield from _within(runs.c.started_at if is_by_time else unindexed(runs.c.started_at), query)
    if query.abandoned:
        yield runs.c.lease_until.is_not(None)
        yield runs.c.lease_until <= now
    if query.ready:
        yield is_ready(now)
    if query.interrupted:
        yield runs.c.interrupted
    if query.needs_person or query.unsettled:
        yield runs.c.needs_person
    if query.unsettled:
        yield runs.c.undecided == literal_column("0")  # spelt as in the index `runs_unsettled`
    for name, value in query.labels.items():
        same_run = (labels.c.run_id == runs.c.run_id, labels.c.run_no == runs.c.run_no)
        yield _for_each_run(exists().where(*same_run, labels.c.digest == label_digest(tenant, name, value)))
    if query.category is not None:
        yield _for_each_run(_has_event(tenant, "category", query.category))
    if query.tool is not None:
        call = requested_calls.c
        was_requested = exists().where(
            *(call[name] == runs.c[name] for name in ("run_id", "run_no", "tenant")), call.tool == query.tool
        )
        asked = _is_among([run.run_no for run in not_saved.asked])
        yield or_(_has_event(tenant, "tool", query.tool), was_requested, asked)
    if query.with_first_cause:
        errors = runs.c.errors if index == "with_first_cause" else unindexed(runs.c.errors)
        yield errors > literal_column("0")  # spelt as in the index `runs_with_errors`
        entry, newer = first_causes.c, not_saved.has_first_cause
        is_saved = exists().where(
            entry.run_id == runs.c.run_id,
            entry.run_no == runs.c.run_no,
            entry.fingerprint.is_not(None),
            ~entry.recovered,
        )
        yield or_(is_saved & ~_is_among(list(newer)), _is_among([no for no, has in newer.items() if has]))


def _for_each_run(has_row: ColumnElement[bool]) -> ColumnElement[bool]:
    """PostgreSQL makes a bare EXISTS a join, and may then read every match to find the first page."""
    return has_row.is_(True)


def _is_among(run_nos: list[int]) -> ColumnElement[bool]:
    # Written out, since on a read-only store there may be more of them than a statement has parameters.
    numbers: Any = bindparam(None, run_nos, expanding=True, literal_execute=True)
    return unindexed(runs.c.run_no).in_(numbers) if run_nos else false()


def _has_event(tenant: str, column: str, value: str) -> ColumnElement[bool]:
    first = runs.c.run_no * 2**SEQ_BITS
    in_run = (events.c.run_id == runs.c.run_id, events.c.event_key.between(first, first + MAX_SEQ))
    return exists().where(*in_run, events.c.tenant == tenant, indexed(column, value), IS_ORIGINAL)


def _runs_with(
    connection: Connection, sources: Sequence[_Entries], after: int, far_end: int, count: int
) -> tuple[list[RunKey], int]:
    """The runs of the next entries in each index, and the run's number up to which none is missing."""
    backwards = far_end < after
    keys: set[RunKey] = set()
    reached = [far_end]
    for entries, key in sources:
        edge = event_key(after, 0 if backwards else MAX_SEQ) if key is events.c.event_key else after
        ahead = (
            entries.where(key < edge).order_by(key.desc())
            if backwards
            else entries.where(key > edge).order_by(key)
        )
        rows = connection.execute(ahead.limit(count)).all()
        keys.update(map(RunKey._make, rows))
        if len(rows) == count:
            reached.append(rows[-1].run_no)
    return list(keys), max(reached) if backwards else min(reached)


def _entries_for(tenant: str, query: RunQuery, index: str) -> list[_Entries]:
    """Each index that serves the filter, with the column by which it is ordered."""
    if index == "labels":
        digest = label_digest(tenant, *next(iter(query.labels.items())))
        return [(select(labels.c.run_no, labels.c.run_id).where(labels.c.digest == digest), labels.c.run_no)]
    wanted = (events.c.tenant == tenant, indexed(index, getattr(query, index)))
    of_events = (select(events.c.run_no, events.c.run_id).where(*wanted), events.c.event_key)
    if index == "category":
        return [of_events]
    call = requested_calls.c
    requested = select(call.run_no, call.run_id).where(call.tenant == tenant, call.tool == query.tool)
    return [of_events, (requested, call.run_no)]
