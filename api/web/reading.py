"""Reads what a page shows of several runs, in as many queries as it takes for one."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select

from firstcause.api import narration
from firstcause.api.local.store import LocalStore
from firstcause.eventstore import scattered
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record, content_of, to_event
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index, snapshots
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import RunSummary
from firstcause.projections.secrets.redaction import mask

_TASK_CHARS = 240


class ReadRun(NamedTuple):
    key: RunKey
    summary: RunSummary
    state: RunState
    """It looks up closed calls on the connection that it was read with."""


def read_run(connection: Connection, store: LocalStore, run_id: str) -> ReadRun:
    row = store.run_row(connection, run_id)
    key = RunKey(row.run_no, run_id)
    return ReadRun(key, run_index.to_summary(row), *snapshots.read_states(connection, [key]))


def read_runs(connection: Connection, store: LocalStore, run_ids: Sequence[str]) -> list[ReadRun]:
    """The connection must see one moment."""
    found = summaries_of(connection, store, run_ids)
    states = snapshots.read_states(connection, list(found))
    return [ReadRun(key, summary, state) for (key, summary), state in zip(found.items(), states, strict=True)]


def summaries_of(
    connection: Connection, store: LocalStore, run_ids: Sequence[str]
) -> dict[RunKey, RunSummary]:
    """In the order of the ids."""
    named = run_index.summaries(store.database.now).where(
        runs.c.tenant == store.tenant, runs.c.run_id.in_(run_ids)
    )
    rows = {row.run_id: row for row in connection.execute(named)}
    return {RunKey(rows[each].run_no, each): run_index.to_summary(rows[each]) for each in run_ids}


def keys_of(connection: Connection, store: LocalStore, run_ids: Sequence[str]) -> list[RunKey]:
    named = select(runs.c.run_no, runs.c.run_id).where(
        runs.c.tenant == store.tenant, runs.c.run_id.in_(run_ids)
    )
    return [RunKey(*row) for row in connection.execute(named)]


def tasks_of(connection: Connection, tenant: str, keys: Sequence[RunKey]) -> dict[str, str]:
    """The start of each user's first message, by which people know a run better than by its id."""
    tasks = {}
    for run_id, records in scattered.of_types(connection, tenant, keys, ["message.added"], slice(2)).items():
        if first := next((each for each in records if each.facts.get("role") == "user"), None):
            tasks[run_id] = narration.brief(masked(first).data.get("content"), _TASK_CHARS)
    return tasks


def masked(record: Record) -> Event:
    data, size = content_of(record)
    return to_event(record, mask(data), erased=size is None)
