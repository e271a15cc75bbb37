"""Stores many whole observed runs at once: each is worked out in memory, and one transaction writes all."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy import bindparam, select

from firstcause.api.local.appends import Append
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change
from firstcause.api.local.head import Head
from firstcause.eventstore import bodies, codec
from firstcause.eventstore.database import Insert, Row
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import NO_HASH, Record
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.drafts import Batch, draft_all
from firstcause.projections.run.state import RunState

CheckTypes = Callable[[Iterable[str]], None]
"""Raises `Refused` if the writer may not append one of these types of event."""

_UNNUMBERED = 0
_STORED = select(runs.c.run_id).where(
    runs.c.tenant == bindparam("tenant"), runs.c.run_id.in_(bindparam("ids", expanding=True))
)


class NewRuns:
    """Only a short cut. A run that it does not store needs an `observe`, which says what is wrong with it."""

    def __init__(self, store: LocalBase, run_ids: Collection[str], check_types: CheckTypes | None) -> None:
        self._store = store
        self._check_types = check_types
        self._changes: dict[str, Change] = {}
        self._records: dict[str, list[Record]] = {}
        named = {"tenant": store.tenant, "ids": list(filter(codec.is_plain_text, run_ids))}
        with store.database.reading() as connection:
            self._stored = set(connection.scalars(_STORED, named))

    def is_stored(self, run_id: str) -> bool:
        """Whether the store had this one of the given runs."""
        return run_id in self._stored

    def add(self, run_id: str, events: Batch) -> None:
        """Judges the events as `observe` does. It writes nothing and holds no lock."""
        store = self._store
        run, salt = RunKey(_UNNUMBERED, run_id), os.urandom(bodies.SALT_BYTES)
        head = Head(run, RunState(run_id), NO_HASH, salt, 0, {}, leased=False, needs_adoption=False)
        change = Change(head, store.author, store.database.reading, held=False)
        change.whole_log, change.compresses = [], False
        with suppress(Refused):
            pending = Append(store.writer, store.author, run_id, draft_all(events), None, None, observed=True)
            if pending.drafts and pending.starts_run:
                pending.check_mode(change.state)
                if self._check_types:
                    self._check_types(draft.event.type for draft in pending.drafts)
                records = change.append_quietly(pending.drafts)
                if not change.needs_the_lock:
                    self._changes[run_id], self._records[run_id] = change, records

    def commit(self) -> dict[str, list[Record]]:
        """The events of each run that is now durable. One that another writer has begun is left out."""
        if not self._changes:
            return {}
        self._compress()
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

    def _compress(self) -> None:
        """Left until now, so that an import can read on in another thread meanwhile."""
        records = [record for of_run in self._records.values() for record in of_run]
        for record, content in zip(
            records, bodies.compress_all([each.content for each in records]), strict=True
        ):
            record.content = content

    def _run_row(self, head: Head) -> dict[str, Any]:
        name = {"tenant": self._store.tenant, "run_id": head.run.run_id}
        end = {"seq": head.state.seq, "hash": head.hash, "salt": head.salt, "unfed": True}
        return name | end | run_index.run_columns(head.state)


def new_runs(store: LocalBase, run_ids: Collection[str], check_types: CheckTypes | None = None) -> NewRuns:
    return NewRuns(store, run_ids, check_types)
