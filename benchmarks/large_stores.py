"""Stores of many runs, built once and kept in the temporary folder.

A thousand runs are appended and indexed. Every further thousand is a copy of their rows.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

import firstcause
from benchmarks import work
from benchmarks.copies import catch_up, multiply
from benchmarks.places import SQLITE
from firstcause.projections import snapshots
from tests.support.postgres import Postgres, unprivileged

CACHE = Path(tempfile.gettempdir()) / "firstcause-bench-cache"
RUNS, RUN_EVENTS = 1000, 50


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
        catch_up(store)
        multiply(store, RUNS, copies)
        store.append("needle", [*work.opening(), {"type": "x.note", "data": "The zyzzyva of order A-1-2."}])
        catch_up(store)
        with store.database.reading() as connection:
            # As autovacuum would in time. Nothing analyses a SQLite store, so neither does this.
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("VACUUM ANALYZE")


class _KeptPostgres(Postgres):
    def __init__(self, folder: Path) -> None:
        super().__init__(settings={"max_wal_size": "16GB", "wal_level": "minimal", "max_wal_senders": "0"})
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


def _build(database: str, copies: int) -> None:
    stamp, folder = f"{snapshots.VERSION} {_schema()}", CACHE / f"{database}-{copies}"
    built = folder / "built"
    if not built.exists() or built.read_text() != stamp:
        print(f"Building {copies * RUNS * RUN_EVENTS:,} events in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with _kept_in(folder, database) as target:
            _fill(target, copies)
        built.write_text(stamp)


def build(databases: Sequence[str], sizes: Sequence[int]) -> None:
    """Side by side, the largest first. A store is built anew once the schema or the snapshots change."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_build, each, copies) for copies in sorted(sizes)[::-1] for each in databases]
        for job in jobs:
            job.result()


def large_store(database: str, copies: int) -> AbstractContextManager[str]:
    """The target of a store of `copies` thousand runs, which `build` has made."""
    return _kept_in(CACHE / f"{database}-{copies}", database)
