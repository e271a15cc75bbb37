"""Stores of many runs, built once and kept in the temporary folder.

A thousand runs are appended. Every further thousand is a copy of their rows in SQL, with other ids and
earlier times, so a copy's hashes do not verify. The store indexes the causes of all of them by itself.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, inspect

import firstcause
from benchmarks import copied_search_index, work
from benchmarks.places import SQLITE
from firstcause.eventstore.records import SEQ_BITS
from firstcause.eventstore.tables import SCHEMA
from tests.support.postgres import Postgres, unprivileged

CACHE = Path(tempfile.gettempdir()) / "firstcause-bench-cache"
RUNS, RUN_EVENTS = 1000, 50
_HOUR = 3600 * 10**6


def _run(number: int) -> list[work.Sent]:
    """Fifty events. One run in ten fails, and one in ten waits for a person."""
    steps = work.some_steps(11, number * 11)
    events = work.opening(labels={"customer": f"customer-{number % 10}"})
    events += [event for step in steps for commit in step.commits() for event in commit]
    for place, event in enumerate(events):
        event["request_id"] = f"req-{number}-{place // 4}"
    call = {"tool_call_id": f"last-{number}"}
    named = {"type": "model.responded", "data": {"tool_calls": [{"id": f"last-{number}", "name": "search"}]}}
    if number % 10 == 0:
        error = {"type": "tool.failed", **call, "data": {"error": {"code": "denied"}}}
        return [events[0], *events[2:], named, error, {"type": "run.cancelled", "data": {"actor": "ops"}}]
    if number % 10 == 1:
        return [*events, named, {"type": "x.note"}, {"type": "approval.requested", **call}]
    answer = {"type": "model.responded", "data": {"content": steps[0].reply}}
    return [*events, answer, {"type": "x.note"}, {"type": "run.completed"}]


def _fill(target: str, copies: int) -> None:
    with firstcause.open(target) as store:
        for number in range(RUNS):
            store.append(f"run-{number}", _run(number))
        for copy in range(1, copies):
            with store.database.writing() as connection:
                _copy(connection, copy)
        copied_search_index.fill(store, RUNS, copies)
        store.append("needle", [*work.opening(), {"type": "x.note", "data": "The zyzzyva of order A-1-2."}])
        next(store.search("zyzzyva"))
        store.first_causes()
        next(store.runs(tool="search"))
        with store.database.reading() as connection:
            # As autovacuum would in time. Nothing analyses a SQLite store, so neither does this.
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("VACUUM ANALYZE")


def _copy(connection: Connection, copy: int) -> None:
    schema = None if connection.dialect.name == "sqlite" else SCHEMA
    changed = {
        "run_no": f"run_no + {copy * RUNS}",
        "event_key": f"event_key + {copy * RUNS << SEQ_BITS}",
        **{name: f"{name} || '-{copy}'" for name in ("run_id", "request_id")},
        **{
            name: f"{name} - {copy * _HOUR}"
            for name in ("recorded_at", "started_at", "updated_at", "asked_at")
        },
    }
    for table in ("runs", "events", "bodies", "snapshots", "calls", "labels"):
        columns = [column["name"] for column in inspect(connection).get_columns(table, schema)]
        values = {name: changed.get(name, name) for name in columns}
        if table == "events":
            # The last call keeps its id, which the facts of its response hold too.
            values["tool_call_id"] = (
                f"CASE WHEN step < 11 THEN tool_call_id || '-{copy}' ELSE tool_call_id END"
            )
        original = f"event_key < {RUNS + 1 << SEQ_BITS}" if "event_key" in columns else f"run_no <= {RUNS}"
        name = f"{schema}.{table}" if schema else table
        connection.exec_driver_sql(
            f"INSERT INTO {name} ({', '.join(values)}) "
            f"SELECT {', '.join(values.values())} FROM {name} WHERE {original}"
        )
    if schema:  # or the next run that is appended would get the number of a copy
        connection.exec_driver_sql(f"SELECT setval('{schema}.runs_run_no_seq', {(copy + 1) * RUNS})")


class _KeptPostgres(Postgres):
    def __init__(self, folder: Path) -> None:
        super().__init__(settings={"max_wal_size": "4GB"})
        self.folder, self.data, self.log = folder, folder / "data", folder / "server.log"

    def __enter__(self) -> Self:
        if not self.data.exists():
            if account := unprivileged():
                os.chown(self.folder, account["user"], account["group"])
            self._spawn("initdb", "--username=postgres", "--auth=trust", "-EUTF8", "--locale=C", "-N").wait()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


@contextmanager
def _kept_in(folder: Path, database: str) -> Iterator[str]:
    if database == SQLITE:
        yield str(folder / "store.db")
    else:
        with _KeptPostgres(folder) as server:
            yield server.url


def _schema() -> str:
    with (
        tempfile.TemporaryDirectory() as folder,
        firstcause.open(f"{folder}/empty.db") as store,
        store.database.reading() as connection,
    ):
        return str(connection.exec_driver_sql("SELECT sql FROM sqlite_master ORDER BY name").all())


@contextmanager
def large_store(database: str, copies: int) -> Iterator[str]:
    """The target of a store of `copies` thousand runs. It is built anew once the schema has changed."""
    stamp = _schema()
    folder = CACHE / f"{database}-{copies}"
    built = folder / "built"
    if not built.exists() or built.read_text() != stamp:
        print(f"Building {copies * RUNS * RUN_EVENTS:,} events in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with _kept_in(folder, database) as target:
            _fill(target, copies)
        built.write_text(stamp)
    with _kept_in(folder, database) as target:
        yield target
