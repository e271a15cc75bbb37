"""Which runs need a person, the longest wait first. Only runs in the index `needs_person` are read."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, case, exists, func, literal, or_, select, tuple_

from firstcause.api.local.store import LocalStore
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.queries import bad_cursor, from_cursor, to_cursor
from firstcause.eventstore.records import MAX_SEQ, SEQ_BITS
from firstcause.eventstore.tables import events, runs
from firstcause.projections import run_index
from firstcause.projections.run.views import RunSummary

_RUNS_CHECKED = 100
# What can raise a question. A user's later message does not, so it costs the run no place in the line.
_ASKING = (
    "model.responded",
    "approval.requested",
    "tool.started",
    "tool.failed",
    "write.repeated",
    "run.halted",
    "run.reopened",
    "decision.withdrawn",
)
_FIRST_KEY = runs.c.run_no * 2**SEQ_BITS
_IN_RUN = (events.c.run_id == runs.c.run_id, events.c.event_key.between(_FIRST_KEY, _FIRST_KEY + MAX_SEQ))
_STATUS, _TYPE = unindexed(runs.c.status), unindexed(events.c.type)
_GOES_ON = or_(_STATUS != "cancelled", runs.c.interrupted.is_(True))


class Waiting(NamedTuple):
    run: RunSummary
    cursor: str


class Counts(NamedTuple):
    decisions: int
    halted_runs: int
    runs_with_writes: int
    """That wait for nothing else, and that no worker holds."""
    are_more: bool


def longest_waiting(store: LocalStore, agent: str | None, after: str | None, limit: int) -> list[Waiting]:
    asked = select(events.c.recorded_at).where(*_IN_RUN, _TYPE.in_(_ASKING))
    newest = asked.order_by(events.c.event_key.desc()).limit(1).scalar_subquery()
    since = func.coalesce(newest, runs.c.updated_at).label("since")
    found = run_index.summaries(store.database.now).add_columns(since)
    line = found.where(*_in_inbox(store, agent)).subquery()
    page = select(line).order_by(line.c.since, line.c.run_id).limit(limit)
    if after:
        page = page.where(tuple_(line.c.since, line.c.run_id) > tuple_(*_place(after)))
    with store.database.reading() as connection:
        rows = connection.execute(page).all()
    return [Waiting(run_index.to_summary(row), f"{row.since}.{to_cursor(row.run_id)}") for row in rows]


def _place(cursor: str) -> tuple[ColumnElement[int], ColumnElement[str]]:
    since, _, run = cursor.partition(".")
    if not (since.isascii() and since.isdigit() and len(since) < 19):
        raise bad_cursor()
    return literal(int(since), BigInteger), literal(from_cursor(run)[0])


def count(store: LocalStore, agent: str | None = None) -> Counts:
    is_halted = (_STATUS == "waiting") & (runs.c.undecided == 0)
    sums = select(func.sum(runs.c.undecided), func.sum(case((is_halted, 1), else_=0)))
    with store.database.reading() as connection:
        decisions, halted = connection.execute(sums.where(*_own(store, agent), _GOES_ON)).one()
    others = _some(store, agent, or_(~_GOES_ON, (_STATUS != "waiting") & (runs.c.undecided == 0)))
    writes = sum(_has_write_to_settle(store, run) for run in others)
    return Counts(decisions or 0, halted or 0, writes, len(others) == _RUNS_CHECKED)


def anything_waits(store: LocalStore) -> bool:
    with store.database.reading() as connection:
        asks = or_(_STATUS == "waiting", runs.c.undecided > 0)
        if connection.scalar(select(runs.c.run_id).where(*_own(store, None), _GOES_ON, asks).limit(1)):
            return True
    return any(_has_write_to_settle(store, run) for run in _some(store, None))


def _has_write_to_settle(store: LocalStore, run: RunSummary) -> bool:
    if run.held:
        return False
    if run.status not in ("cancelled", "failed"):
        return True
    state = store.state(run.run_id)
    return bool(state.repeated_writes) or any(each.action == "query_receipt" for each in state.next)


def _some(store: LocalStore, agent: str | None, *conditions: ColumnElement[bool]) -> list[RunSummary]:
    found = run_index.summaries(store.database.now).where(*_in_inbox(store, agent), *conditions)
    with store.database.reading() as connection:
        return [run_index.to_summary(row) for row in connection.execute(found.limit(_RUNS_CHECKED))]


def _own(store: LocalStore, agent: str | None) -> list[Any]:
    of_agent = [unindexed(runs.c.agent) == agent] if agent else []
    return [runs.c.tenant == store.tenant, runs.c.needs_person, *of_agent]


def _in_inbox(store: LocalStore, agent: str | None) -> list[Any]:
    """Of a cancelled run, only a write is still anybody's business. One in doubt is of its last step."""
    was_tried = _TYPE.in_(("tool.started", "tool.failed")) & (unindexed(events.c.step) == runs.c.step)
    may_have_written = exists().where(*_IN_RUN, or_(was_tried, _TYPE == "write.repeated"))
    return [*_own(store, agent), or_(_GOES_ON, may_have_written)]
