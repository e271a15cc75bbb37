"""Stores many new runs at once: each is worked out in memory, and one transaction writes all."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from sqlalchemy import Table, bindparam, select

from firstcause.api.local.appends import Append
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change
from firstcause.api.local.head import Author, Head
from firstcause.eventstore import bodies, codec
from firstcause.eventstore.database import Database, Insert, Row
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.events import RunStarted
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import NO_HASH, Record, event_key
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.drafts import Batch, check_name, draft_all
from firstcause.projections.run.state import RunState

CheckTypes = Callable[[Iterable[str]], None]
"""Raises `Refused` if the writer may not append one of these types of event."""
RunName = tuple[str, str]
"""Its tenant and its id."""

_UNNUMBERED = 0
_STORED = select(runs.c.run_id).where(
    runs.c.tenant == bindparam("tenant"), runs.c.run_id.in_(bindparam("ids", expanding=True))
)


class NewRun(NamedTuple):
    """All that a run writes, except for the number that the database will give it. It can be pickled."""

    run_row: dict[str, Any]
    rows: dict[Insert, list[Row]]


def judge(
    author: Author, run_id: str, events: Batch, check_types: CheckTypes | None = None, now: int | None = None
) -> tuple[NewRun, list[Record]] | None:
    """As `observe` would, with no database. None for a run that it would refuse, or that needs one."""
    change = _first_change(author, run_id, now)
    with suppress(Refused):
        check_name("run_id", run_id)
        drafts = draft_all(events)
        if drafts and isinstance(start := drafts[0].event, RunStarted) and start.data.mode == "observed":
            if check_types:
                check_types(draft.event.type for draft in drafts)
            records = change.append_quietly(drafts)
            if not change.needs_the_lock:
                return _new_run(author, change), records
    return None


def start_together(store: LocalBase, starts: Sequence[Append]) -> list[list[Event] | None]:
    """Appends that each begin a run, in one transaction. None for each that needs a `commit` of its own."""
    made: dict[RunName, tuple[Append, Change, list[Event]]] = {}
    for start in starts:
        change = _first_change(start.author, start.run_id)
        with suppress(Exception):  # it comes again in the `commit`, and there to its own caller alone
            stored = start.make(change)
            if not (change.needs_the_lock or start.cancels_run):
                made.setdefault((start.author.tenant, start.run_id), (start, change, stored))
    numbers = _insert(store.database, [_new_run(start.author, change) for start, change, _ in made.values()])
    answers: dict[int, list[Event]] = {}
    for (tenant, run_id), run_no in numbers.items():
        start, change, stored = made[tenant, run_id]
        answers[id(start)] = stored
        change.head.run = RunKey(run_no, run_id)
        store.writer.remember(tenant, change.head)
    return [answers.get(id(start)) for start in starts]


def _first_change(author: Author, run_id: str, now: int | None = None) -> Change:
    run, salt = RunKey(_UNNUMBERED, run_id), os.urandom(bodies.SALT_BYTES)
    head = Head(run, RunState(run_id), NO_HASH, salt, 0, {}, leased=False, needs_adoption=False)
    change = Change(head, author, _no_database, held=False, now=now)
    change.whole_log = []
    return change


def _new_run(author: Author, change: Change) -> NewRun:
    head = change.head
    head.columns = run_index.run_columns(head.state)
    name = {"tenant": author.tenant, "run_id": head.run.run_id}
    end = {"seq": head.state.seq, "hash": head.hash, "salt": head.salt, "unfed": True}
    return NewRun(name | end | head.columns, change.rows())


def _no_database() -> NoReturn:
    raise Refused("invalid_request", "this run cannot be judged without the store")


class NewRuns:
    """Only a short cut. A run that it does not store needs an `observe`, which says what is wrong with it."""

    def __init__(self, store: LocalBase, run_ids: Collection[str], check_types: CheckTypes | None) -> None:
        self._store = store
        self._check_types = check_types
        self._runs: dict[str, NewRun] = {}
        self._records: dict[str, list[Record]] = {}
        named = {"tenant": store.tenant, "ids": list(filter(codec.is_plain_text, run_ids))}
        with store.database.reading() as connection:
            self._stored = set(connection.scalars(_STORED, named))

    def is_stored(self, run_id: str) -> bool:
        """Whether the store had this one of the given runs."""
        return run_id in self._stored

    def add(self, run_id: str, events: Batch, now: int | None = None) -> None:
        """It writes nothing and holds no lock."""
        if judged := judge(self._store.author, run_id, events, self._check_types, now):
            self._runs[run_id], self._records[run_id] = judged

    def add_judged(self, run_id: str, run: NewRun) -> None:
        """`commit` gives no events for this one."""
        self._runs[run_id], self._records[run_id] = run, []

    def commit(self) -> dict[str, list[Record]]:
        """The events of each run that is now durable. One that another writer has begun is left out."""
        added = _insert(self._store.database, list(self._runs.values()))
        return {run_id: self._records[run_id] for _, run_id in added}


def _insert(database: Database, new: Sequence[NewRun]) -> dict[RunName, int]:
    """The numbers of the runs that are now durable, in order. One that exists already is left out."""
    if not new:
        return {}
    by_name = {(run.run_row["tenant"], run.run_row["run_id"]): run for run in new}
    rows: dict[Insert, list[Row]] = {}
    try:
        with database.writing() as connection:
            added = sorted(
                map(tuple, connection.execute(_add_runs(database.insert), [run.run_row for run in new]))
            )
            for run_no, tenant, run_id in added:
                for insert, its_rows in by_name[tenant, run_id].rows.items():
                    rows.setdefault(insert, []).extend(_numbered(insert, its_rows, run_no))
            database.insert_new(connection, rows)
            if any(run.run_row["ready_at"] for run in new):
                database.tell_of_ready_runs(connection)
    except (Refused, Unavailable):  # such as a deadlock with an import of the same runs in another order
        return {}
    return {(tenant, run_id): run_no for run_no, tenant, run_id in added}


@functools.cache
def _add_runs(insert: Callable[[Table], Any]) -> Any:
    return insert(runs).on_conflict_do_nothing().returning(*runs.c["run_no", "tenant", "run_id"])


def _numbered(insert: Insert, rows: list[Row], run_no: int) -> list[Row]:
    first_key = event_key(run_no, 0)
    match insert.columns:
        case ("event_key", "run_no", *_):
            return [(first_key + row[0], run_no, *row[2:]) for row in rows]
        case ("event_key", *_):
            return [(first_key + row[0], *row[1:]) for row in rows]
        case ("run_no", *_):
            return [(run_no, *row[1:]) for row in rows]
    raise AssertionError(f"the rows of {insert.table} do not begin with their run")


def new_runs(store: LocalBase, run_ids: Collection[str], check_types: CheckTypes | None = None) -> NewRuns:
    return NewRuns(store, run_ids, check_types)
