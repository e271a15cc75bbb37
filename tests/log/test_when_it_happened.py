"""A run that is stored long after it happened is listed, filtered and charted by when it happened."""

import random
from datetime import UTC, datetime, timedelta

import pytest

import firstcause
from firstcause.api.pages import each_item
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.run.views import RunQuery
from tests.support.cli import run
from tests.support.statistics import first_format
from tests.support.story import called, event, failed, run_started, started

BEGAN = datetime(2024, 3, 1, tzinfo=UTC)
DAY = timedelta(days=1)


def observe(store, run_id, at, tool="wire", **start):
    story = [run_started(mode="observed", **start), called(tool), started(), failed(), event("run.failed")]
    store.append(run_id, [{**each, "at": at} if at else each for each in story])


def ids(found):
    return [each.run_id for each in found]


def test_runs_events_and_the_chart_go_by_when_it_happened(store):
    before = datetime.now(UTC)
    observe(store, "live", None)
    observe(store, "later", BEGAN + DAY)
    observe(store, "first", BEGAN)

    assert ids(store.runs()) == ["first", "later", "live"]
    assert store.run("first").started_at == BEGAN
    assert ids(store.runs(since=before)) == ["live"]
    assert ids(store.runs(until=BEGAN + DAY)) == ["first"]
    assert set(ids(store.events(since=before))) == {"live"}
    assert ids(store.events(type="tool.failed", since=BEGAN)) == ["first", "later", "live"]
    assert ids(store.events(tool_call_id="c1", type="tool.failed", until=BEGAN + DAY)) == ["first"]
    assert list(store.events("first", since=before)) == []
    chart = store.cause_chart(since=BEGAN, until=BEGAN + 3 * DAY, buckets=3)
    assert [(bucket.runs, bucket.with_first_cause) for bucket in chart] == [(1, 1), (1, 1), (0, 0)]
    assert store.verify().ok


@pytest.mark.parametrize("recorded", [False, True])
def test_pages_of_events_follow_the_chosen_clock(store, recorded):
    for number, at in enumerate([BEGAN + DAY, None, BEGAN, None, BEGAN]):
        observe(store, f"run-{number}", at)
    query = EventQuery(since=BEGAN, recorded=recorded)
    expected = sorted(store.events(), key=lambda each: each.recorded_at if recorded else each.at)

    assert list(each_item(lambda after: store.event_page(query, after, 4))) == expected
    early = store.events(until=BEGAN + DAY, recorded=recorded)
    assert set(ids(early)) == (set() if recorded else {"run-2", "run-4"})


@pytest.mark.parametrize("at_once", [2, 200], ids=["of many runs", "of few"])
def test_every_filter_pages_in_order_of_time(store, monkeypatch, at_once):
    monkeypatch.setattr(run_index, "_RUNS_AT_ONCE", at_once)
    chance, stored = random.Random(1), []
    for number in range(40):
        at = BEGAN + chance.randrange(20) * DAY
        kind = "rare" if number % 13 == 0 else "common"
        observe(store, f"run-{number}", at, kind, agent=kind, labels={"kind": kind})
        stored.append((at, number, kind))

    for kind in ("rare", "common"):
        for since in (None, BEGAN + 7 * DAY):
            expected = [f"run-{n}" for at, n, its in sorted(stored) if its == kind and at >= (since or BEGAN)]
            for chosen in (
                {"tool": kind},
                {"labels": {"kind": kind}},
                {"agent": kind},
                {"agent": kind, "category": "uncertain_result"},
                {"agent": kind, "status": "failed"},
            ):
                for newest_first, limit in ((False, 1), (True, 3)):
                    query = RunQuery(since=since, newest_first=newest_first, **chosen)
                    found = each_item(lambda after: store.run_page(query, after, limit))  # noqa: B023
                    assert ids(found) == expected[:: -1 if newest_first else 1], query


def test_a_clock_that_is_ahead_does_not_date_a_run_in_the_future(store):
    observe(store, "ahead", datetime.now(UTC) + 365 * DAY)
    observe(store, "live", None)

    assert ids(store.runs(newest_first=True)) == ["live", "ahead"]


def test_erasure_by_age_counts_from_when_a_run_was_stored(store):
    observe(store, "imported", BEGAN)

    store.erase(before=BEGAN + DAY, reason="old")
    assert not store.run("imported").erased
    store.erase(before=datetime.now(UTC) + DAY, reason="old")
    assert store.run("imported").erased


@pytest.mark.undistributed
def test_the_migration_dates_the_runs_that_were_stored_before(postgres_db):
    with first_format(postgres_db) as old:
        observe(old, "live", None)
        observe(old, "imported", BEGAN)
        with old.database.writing() as connection:
            connection.execute(runs.update().values(started_at=runs.c.updated_at))  # as 0.1.0 wrote it
    assert run("migrate", "--db", postgres_db).status == 0

    with firstcause.open(postgres_db) as store:
        assert ids(store.runs()) == ["imported", "live"]
        assert ids(store.runs(until=BEGAN + DAY)) == ["imported"]
        assert store.verify().ok
