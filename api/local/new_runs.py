"""Stores many whole observed runs at once: each is worked out in memory, and one transaction writes all."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from sqlalchemy import bindparam, select

from firstcause.api.local.appends import Append
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change
from firstcause.api.local.head import Head
from firstcause.eventstore.bodies import SALT_BYTES
from firstcause.eventstore.database import Insert, Row
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import NO_HASH, Record
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.drafts import Batch, check_name, draft_all
from firstcause.projections.run.state import RunState

_UNNUMBERED = 0
_STORED = select(runs.c.run_id).where(
    runs.c.tenant == bindparam("tenant"), runs.c.run_id.in_(bindparam("ids", expanding=True))
)


class NewRuns:
    """Only a short cut. A run that it does not store needs an `observe`, which says what is wrong with it."""

    def __init__(self, store: LocalBase, run_ids: Collection[str]) -> None:
        self._store = store
        self._changes: dict[str, Change] = {}
        self._records: dict[str, list[Record]] = {}
        self._lacking = set(filter(_is_name, run_ids))
        with store.database.reading() as connection:
            named = {"tenant": store.tenant, "ids": list(self._lacking)}
            self._lacking -= set(connection.scalars(_STORED, named))

    def lacks(self, run_id: str) -> bool:
        """Whether it is one of the given runs, and neither stored nor added."""
        return run_id in self._lacking

    def add(self, run_id: str, events: Batch) -> None:
        """Judges the events as `observe` does. It writes nothing and holds no lock."""
        store = self._store
        self._lacking.remove(run_id)
        run, salt = RunKey(_UNNUMBERED, run_id), os.urandom(SALT_BYTES)
        head = Head(run, RunState(run_id), NO_HASH, salt, 0, {}, leased=False, needs_adoption=False)
        change = Change(head, store.author, store.database.reading, held=False)
        change.whole_log = []
        with suppress(Refused):
            pending = Append(store.writer, store.author, run_id, draft_all(events), None, None, observed=True)
            if pending.drafts and pending.starts_run:
                pending.check_mode(change.state)
                records = change.append_quietly(pending.drafts)
                if not change.needs_the_lock:
                    self._changes[run_id], self._records[run_id] = change, records

    def commit(self) -> dict[str, list[Record]]:
        """The events of each run that is now durable. One that another writer has begun is left out."""
        if not self._changes:
            return {}
        database = self._store.database
        add_runs = database.insert(runs).on_conflict_do_nothing().returning(runs.c.run_no, runs.c.run_id)
        run_rows = [self._run_row(change.head) for change in self._changes.values()]
        rows: dict[Insert, list[Row]] = {}
        try:
            with database.writing() as connection:
                added = sorted(RunKey(*row) for row in connection.execute(add_runs, run_rows))
                for run in added:
                    change = self._changes[run.run_id]
                    change.head.run = run
                    for insert, its_rows in change.rows().items():
                        rows.setdefault(insert, []).extend(its_rows)
                database.insert_new(connection, rows)
        except (Refused, Unavailable):  # such as a deadlock with an import of the same runs in another order
            return {}
        return {run.run_id: self._records[run.run_id] for run in added}

    def _run_row(self, head: Head) -> dict[str, Any]:
        name = {"tenant": self._store.tenant, "run_id": head.run.run_id}
        end = {"seq": head.state.seq, "hash": head.hash, "salt": head.salt, "unfed": True}
        return name | end | run_index.run_columns(head.state)


def new_runs(store: LocalBase, run_ids: Collection[str]) -> NewRuns:
    return NewRuns(store, run_ids)


def _is_name(run_id: str) -> bool:
    try:
        check_name("run_id", run_id)
    except Refused:
        return False
    return True
