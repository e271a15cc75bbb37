"""Lists of runs that are read through a label's index."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event as engine_events

import firstcause
from firstcause.projections import run_index
from firstcause.projections.run.views import RunQuery
from tests.log.test_queries import paged
from tests.support import cli
from tests.support.statistics import first_format
from tests.support.story import called, event, run_started
from tests.support.tampering import sql


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_they_are_in_order_of_time_whichever_way_they_are_corrected(store, monkeypatch):
    monkeypatch.setattr(run_index, "_RUNS_AT_ONCE", 3)
    monkeypatch.setattr(run_index, "_QUICKLY_PASSED", 0)
    days = random.Random(1).sample(range(12), 12)
    for day in days:
        began = {"at": datetime(2020, 1, 1, tzinfo=UTC) + timedelta(days=day)}
        store.append(f"day-{day}", run_started(labels={"kept": day % 4 > 0}) | began)
    for weight in (0, 10**6):
        monkeypatch.setattr(run_index, "_PASSED_FOR_ONE_READ", weight)
        for backwards in (False, True):
            listed = paged(store.run_page, RunQuery(labels={"kept": True}, newest_first=backwards))
            expected = [f"day-{day}" for day in sorted(days, reverse=backwards) if day % 4]
            assert [run.run_id for run in listed] == expected


def test_a_label_of_only_the_oldest_runs_does_not_pass_over_all_the_newer(sqlite_store, monkeypatch):
    monkeypatch.setattr(run_index, "_RUNS_AT_ONCE", 5)
    for number in range(20):
        sqlite_store.append(f"old-{number}", run_started(labels={"era": "old"}))
    sql(
        sqlite_store,
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000) "
        "INSERT INTO runs (tenant, run_id, seq, hash, started_at) "
        "SELECT 'default', 'new-' || i, 1, x'00', (SELECT max(started_at) FROM runs) + i FROM n",
    )
    hundreds_of_steps = []

    @engine_events.listens_for(sqlite_store.database.engine, "checkout")
    def count_steps(connection, *_):
        connection.set_progress_handler(lambda: hundreds_of_steps.append(1), 100)

    page = sqlite_store.run_page(RunQuery(labels={"era": "old"}, newest_first=True), limit=2)
    assert [run.run_id for run in page.items] == ["old-19", "old-18"] and 0 < len(hundreds_of_steps) < 100


@pytest.mark.undistributed
def test_after_the_upgrade_a_run_that_ctrl_c_stopped_still_needs_its_person(postgres_db):
    waiting = [run_started(), called("wire"), event("approval.requested") | {"tool_call_id": "c1"}]
    with first_format(postgres_db) as store:
        store.append("interrupted", [*waiting, event("run.cancelled", reason="interrupt")])
        store.append("cancelled", [*waiting, event("run.cancelled")])
        sql(store, "UPDATE runs SET needs_person = TRUE")  # as 0.1.0 has it
    assert cli.run("migrate", "--db", postgres_db).status == 0
    with firstcause.open(postgres_db) as store:
        for standing in ("needs_person", "interrupted"):
            assert [run.run_id for run in store.runs(**{standing: True})] == ["interrupted"]
