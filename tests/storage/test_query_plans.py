"""Each page of an audit query is one walk along one index. Only the few blocks that it names are sorted."""

import re
from datetime import UTC, datetime

import pytest
from sqlalchemy import event as sqlalchemy_event

import firstcause
from firstcause.eventstore.database import Database
from firstcause.eventstore.queries import EventQuery
from firstcause.projections.causes.views import CauseRunQuery
from firstcause.projections.run.views import RunQuery
from tests.support.story import called, decided, event, failed, requested, run_started, started

pytestmark = pytest.mark.undistributed

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
FILTERS = {
    "step": 1,
    "tool_call_id": "c1",
    "request_id": "req",
    "type": "decision.recorded",
    "tool": "wire",
    "provider": "openai",
    "model": "gpt",
    "category": "uncertain_result",
    "actor": "ops",
}


def filler(number):
    """The same columns in use, with other values."""
    other = f"other-{number}"
    return [
        {**requested(provider=other, model=other, step=number), "request_id": other},
        called(other, other, step=number),
        started(other),
        decided("approve", other) | {"data": {"decision": "approve", "actor": other}},
        failed("denied", other),
    ]


@pytest.fixture
def store(db):
    with firstcause.open(db) as store:
        ask = {**requested(provider="openai", model="gpt", step=1), "request_id": "req"}
        for name in "ab":
            store.append(
                name,
                [run_started(agent="rare"), ask, called("wire"), decided("approve"), started(), failed()],
            )
        for run in range(300):
            history = [run_started(mode="observed"), *filler(run + 2)]
            store.append(f"filler-{run}", [*history, {"type": "run.completed"}])
        with store.database.reading() as connection:
            connection.exec_driver_sql("ANALYZE")
        yield store


def sent_by(store, read):
    sent = []

    def note(connection, cursor, statement, parameters, context, many):
        sent.append((statement, parameters))

    sqlalchemy_event.listen(store.database.engine, "before_cursor_execute", note)
    read()
    sqlalchemy_event.remove(store.database.engine, "before_cursor_execute", note)
    return sent


def plan_of_second_page(store, read_page, query):
    after = read_page(query, None, 1).next
    assert after is not None
    sent = sent_by(store, lambda: read_page(query, after, 1))
    in_blocks = "SELECT DISTINCT" in sent[-1][0]
    plans = [plan_of(store, *each) for each in sent[-1 - in_blocks :]]
    assert not re.search(r"SCAN |Seq Scan|Sort|TEMP B-TREE", plans[0]), plans[0]
    if in_blocks:
        assert re.search(r"rowid>\? AND rowid<\?|Index Cond: .*event_key >= .*(start|%)", plans[1]), plans[1]
        assert not re.search(r"SCAN (events|bodies)|Seq Scan", plans[1]), plans[1]
    return plans[0]


def plan_of(store, statement, parameters):
    with store.database.snapshot() as connection:
        explain = "EXPLAIN QUERY PLAN "
        if connection.dialect.name == "postgresql":
            # So few rows are cheapest to sort. This only raises its price: a sort that is needed stays.
            connection.exec_driver_sql("SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off")
            explain = "EXPLAIN "
        return "\n".join(row[-1] for row in connection.exec_driver_sql(explain + statement, parameters))


def test_each_filter_of_events_walks_its_own_index(store):
    for name, value in FILTERS.items():
        assert f"events_by_{name} " in plan_of_second_page(
            store, store.event_page, EventQuery(**{name: value})
        )
    by_time = plan_of_second_page(store, store.event_page, EventQuery(since=LONG_AGO))
    assert re.search(r"events_by_time .*(<expr>>|COALESCE\(at, recorded_at\) >)", by_time, re.DOTALL), by_time
    assert "events_by_recorded_at " in plan_of_second_page(
        store, store.event_page, EventQuery(since=LONG_AGO, recorded=True)
    )
    several = EventQuery(type="tool.started", tool_call_id="c1", since=LONG_AGO)
    assert "events_by_tool_call_id " in plan_of_second_page(store, store.event_page, several)
    for query in (EventQuery(run_id="a"), EventQuery(run_id="a", step=1, tool_call_id="c1"), EventQuery()):
        assert "event_key" in plan_of_second_page(store, store.event_page, query).replace(
            "rowid", "event_key"
        )


def test_each_filter_of_runs_walks_its_own_index(store):
    for query, index in [
        (RunQuery(status="running"), "runs_by_status"),
        (RunQuery(agent="rare", newest_first=True), "runs_by_agent"),
        (RunQuery(), "runs_by_time"),
        (RunQuery(since=LONG_AGO), "runs_by_time"),
        (RunQuery(agent="rare", since=LONG_AGO), "runs_by_agent"),
        (RunQuery(needs_person=True), "runs_needing_person"),
        (RunQuery(with_first_cause=True), "runs_with_errors"),
    ]:
        assert index in plan_of_second_page(store, store.run_page, query)


def test_unsettled_writes_are_found_without_passing_the_calls_that_wait(store):
    for run in range(50):
        store.append(
            f"waits-{run}",
            [run_started(agent="rare"), called("wire"), event("approval.requested", call="c1")],
        )
    with store.database.reading() as connection:
        connection.exec_driver_sql("ANALYZE")
    query = RunQuery(unsettled=True, agent="rare")
    assert [run.run_id for run in store.run_page(query).items] == ["a", "b"]
    assert "runs_unsettled" in plan_of_second_page(store, store.run_page, query)


def test_columns_without_statistics_are_still_found_by_their_index(store):
    """The planner is kept from sampling labels and fingerprints, since an erasure removes them."""
    for run in range(200):
        error = {"message": f"the {'abcd'[run % 4]} service is down"}
        history = [run_started(labels={"team": run % 4, "order": run}), called("lookup"), started()]
        store.append(f"labelled-{run}", [*history, failed(error=error), event("run.failed", error=error)])
    fingerprint = store.first_causes()[-2].fingerprint
    with store.database.reading() as connection:
        connection.exec_driver_sql("ANALYZE")
    for read, table, index in [
        (lambda: store.run_page(RunQuery(labels={"team": 1}), None, 1), "labels", "labels_by_digest"),
        (lambda: store.run_page(RunQuery(labels={"order": 1}), None, 1), "labels", "labels_by_digest"),
        (
            lambda: store.cause_run_page(CauseRunQuery(fingerprint=fingerprint), None, 1),
            "first_causes",
            "first_causes_by_fingerprint",
        ),
    ]:
        statement = next(each for each in sent_by(store, read) if re.search(rf"FROM \S*{table}\s", each[0]))
        plan = plan_of(store, *statement)
        assert index in plan and not re.search("Sort|TEMP B-TREE", plan), plan


def test_work_is_found_without_reading_runs_that_have_none(store, monkeypatch):
    monkeypatch.setattr(type(store.database), "ask", Database.ask)  # through SQLAlchemy, which tells of it
    for read in (
        lambda: store.ready_runs(["rare"]),
        lambda: store.run_page(RunQuery(ready=True), None, 1),
        store.backlog,
    ):
        statements = [each for each in sent_by(store, read) if re.search(r"FROM \S*runs\s", each[0])]
        assert statements
        for plan in (plan_of(store, *each) for each in statements):
            assert re.search("runs_ready|runs_needing_person", plan), plan
