import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from sqlalchemy import event, select

from firstcause import Refused
from firstcause.api.importers.files import import_files
from firstcause.projections.tables import cause_counts, first_causes
from tests.causes.story import DENIED, TIMEOUT, Story

NOON = datetime(2026, 5, 13, 12, tzinfo=UTC)


@pytest.fixture
def given(store):
    return partial(Story, store)


def underpaid(given, price=100, **options):
    error = {"code": "bad_argument", "message": f"payment does not add up, total price is {price}"}
    return given(**options).fails("a", "refund", {"price": price}, error).send()


def summary(groups):
    return [(group.tool or group.provider, group.runs, group.recovered_runs) for group in groups]


def refuse_writes(store):
    """As a replica or a read-only file does."""
    sqlite = store.database.engine.dialect.name == "sqlite"
    setting = "PRAGMA query_only = ON" if sqlite else "SET default_transaction_read_only = on"
    event.listen(store.database.engine, "checkout", lambda driver, *_: driver.execute(setting))


def test_first_causes_that_differ_only_in_their_values_are_one_group(store, given):
    runs = [underpaid(given, price, at=NOON + timedelta(days=price)).run_id for price in (3, 1, 5, 2, 4)]
    given().model_fails("a", {"http_status": 500}).model_fails("b", {"http_status": 500}).send()
    given().succeeds("lookup", {}).send()
    payment, _ = groups = store.first_causes()
    assert summary(groups) == [("refund", 5, 0), ("openai", 1, 0)]
    assert (payment.category, payment.action) == ("input", "fix_argument")
    assert payment.message.endswith("payment does not add up, total price is …")
    assert (payment.first_seen, payment.last_seen) == (NOON + timedelta(days=1), NOON + timedelta(days=5))
    assert payment.examples == [runs[2], runs[4], runs[0]]
    assert store.first_causes(limit=1) == [payment]


def test_groups_are_filtered_by_agent_tool_provider_and_category(store, given):
    underpaid(given, agent="sales")
    underpaid(given, agent="support")
    given(agent="sales").model_fails("a", DENIED).send()
    assert summary(store.first_causes(agent="support")) == [("refund", 1, 0)]
    assert summary(store.first_causes(tool="refund")) == [("refund", 2, 0)]
    assert summary(store.first_causes(provider="openai")) == [("openai", 1, 0)]
    assert summary(store.first_causes(category="permission", agent="sales")) == [("openai", 1, 0)]
    assert store.first_causes(agent="nobody") == []


@pytest.mark.parametrize("read_only", [False, True])
def test_a_run_that_recovers_leaves_its_group_and_is_counted_apart(store, given, read_only):
    stuck, mended = underpaid(given), underpaid(given)
    slow = given().fails("a", "lookup", {}, TIMEOUT).send()
    assert summary(store.first_causes()) == [("refund", 2, 0), ("lookup", 1, 0)]
    mended.succeeds("refund", {"price": 5}).send()
    slow.attempt_succeeds("a").send()
    newer = underpaid(given)
    if read_only:
        refuse_writes(store)
    [group] = store.first_causes()
    assert (summary([group]), group.examples) == ([("refund", 2, 1)], [newer.run_id, stuck.run_id])
    assert [run.run_id for run in store.cause_runs(group.fingerprint, recovered=True).items] == [
        mended.run_id
    ]
    chart = store.cause_chart()
    assert (sum(b.runs for b in chart), sum(b.with_first_cause for b in chart)) == (4, 2)
    with store.database.reading() as connection:
        assert len(connection.execute(select(first_causes)).all()) == (3 if read_only else 4)


def test_a_reclassification_moves_the_run_to_another_group(store, given):
    run = underpaid(given)
    store.first_causes()
    run.add("error.reclassified", caused_by="a", category="declined").send()
    assert [(group.category, group.runs) for group in store.first_causes()] == [("declined", 1)]
    with store.database.reading() as connection:
        assert set(connection.scalars(select(cause_counts.c.category))) == {"declined"}


def test_any_window_of_time_counts_exactly_the_errors_in_it(store, given):
    pick = random.Random(1)
    times = [NOON + timedelta(seconds=pick.uniform(-1, 1) * 10 ** pick.randrange(1, 8)) for _ in range(40)]
    for at in times:
        underpaid(given, at=at)
    edges = [
        *times,
        NOON,
        NOON.replace(hour=0),
        datetime(1, 1, 1, tzinfo=UTC),
        datetime(9999, 12, 31, tzinfo=UTC),
    ]
    for _ in range(40):
        since, until = sorted(pick.sample(edges, 2))
        inside = sorted(at for at in times if since <= at < until)
        found = [(g.runs, g.first_seen, g.last_seen) for g in store.first_causes(since=since, until=until)]
        assert found == ([(len(inside), inside[0], inside[-1])] if inside else [])


@pytest.mark.parametrize("read_only", [False, True])
def test_the_runs_of_a_group_come_page_by_page_newest_first(store, given, read_only):
    runs = [underpaid(given, at=NOON + timedelta(hours=n // 2)).run_id for n in range(3)]
    [group] = store.first_causes()
    runs += [underpaid(given, at=NOON + timedelta(hours=n // 2)).run_id for n in range(3, 7)]
    if read_only:
        refuse_writes(store)
    pages = [store.cause_runs(group.fingerprint, limit=2)]
    while pages[-1].next:
        pages.append(store.cause_runs(group.fingerprint, limit=2, after=pages[-1].next))
    assert [run.run_id for page in pages for run in page.items] == runs[::-1]


def test_the_chart_has_round_buckets_with_the_empty_ones_included(store, given):
    assert store.cause_chart() == []
    started = store.run(underpaid(given, agent="sales").run_id).started_at
    given(agent="support").send()
    chart = store.cause_chart(since=started - timedelta(hours=20), until=started + timedelta(hours=2))
    assert len(chart) == 23 or started.timestamp() % 3600 == 0
    assert {(b.start.minute, b.end - b.start) for b in chart} == {(0, timedelta(hours=1))}
    assert [b.with_first_cause for b in chart] == [b.start <= started < b.end for b in chart]
    assert sum(bucket.runs for bucket in chart) == 2
    assert [(b.runs, b.with_first_cause) for b in store.cause_chart(agent="support")] == [(1, 0)]
    always = store.cause_chart(
        since=datetime(1, 1, 1, tzinfo=UTC), until=datetime(9999, 12, 31, tzinfo=UTC), buckets=2
    )
    assert sum(bucket.runs for bucket in always) == 2


def test_readers_beside_writers_count_each_run_once(store, given):
    def work(worker):
        for number in range(6):
            run = underpaid(given, run_id=f"w{worker}-{number}")
            store.first_causes()
            if number % 3 == 0:
                run.succeeds("refund", {"price": 5}).send()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert summary(store.first_causes()) == [("refund", 16, 8)]
    assert sum(bucket.runs for bucket in store.cause_chart()) == 24


def test_a_tenant_sees_only_its_own_causes(store, given):
    underpaid(given)
    [group] = store.first_causes()
    other = store.acting_as("other", "ann")
    assert (other.first_causes(), other.cause_runs(group.fingerprint).items, other.cause_chart()) == (
        [],
        [],
        [],
    )


def test_the_tables_hold_no_message(store, given):
    underpaid(given)
    store.first_causes()
    with store.database.reading() as connection:
        held = str([connection.execute(select(table)).all() for table in (first_causes, cause_counts)])
    assert "refund" in held
    assert "payment" not in held


@pytest.mark.parametrize(
    ("ask", "named"),
    [
        (lambda store: store.first_causes(since=datetime(2026, 1, 1)), "since"),
        (lambda store: store.first_causes(limit=0), "limit"),
        (lambda store: store.first_causes(tool="a\0"), "tool"),
        (lambda store: store.cause_runs("f", after="nonsense"), "after"),
        (lambda store: store.cause_chart(buckets=0), "buckets"),
    ],
)
def test_a_wrong_filter_is_refused_by_name(sqlite_store, ask, named):
    with pytest.raises(Refused, match=f"invalid_request: {named}"):
        ask(sqlite_store)


def test_no_query_reads_the_rows_of_runs_without_a_bound_on_their_time(sqlite_store):
    store = sqlite_store
    underpaid(partial(Story, store), agent="sales", at=NOON)
    [group] = store.first_causes()
    asked = {}

    @event.listens_for(store.database.engine, "before_cursor_execute")
    def remember(connection, cursor, statement, values, *_):
        if statement.startswith("SELECT") and "first_causes" in statement:
            asked[statement] = values

    for agent in (None, "sales"):
        store.first_causes(agent=agent, since=NOON - timedelta(seconds=90), tool="refund")
        store.cause_runs(group.fingerprint, agent=agent)
    assert len(asked) == 4
    with store.database.reading() as connection:
        for statement, values in asked.items():
            plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values).all()
            reads = [step.detail for step in plan if "first_causes" in step.detail]
            assert reads and all("seen_at>?" in read for read in reads)
            assert not any("ORDER BY" in step.detail for step in plan)


def test_an_erased_run_keeps_its_tree_and_leaves_no_message_or_digest_of_one(store, given):
    run = underpaid(given).fails("b", "refund", {"price": 100}, DENIED).run_fails()
    links, [before] = run.links(), store.first_causes()
    store.erase(run.run_id, reason="asked for")
    [after] = store.first_causes()
    assert (run.links(), run.causes().first_cause) == (links, "a")
    assert (after.tool, after.category, after.runs, after.message) == ("refund", "input", 1, "")
    with store.database.reading() as connection:
        assert before.fingerprint not in set(connection.scalars(select(cause_counts.c.fingerprint)))


def test_a_success_that_arrives_after_the_erasure_still_recovers_its_call(store, given):
    run = given().fails("a", "refund", {}, TIMEOUT).add("run.completed").send()
    store.erase(run.run_id, reason="asked for")
    assert run.add("tool.succeeded", call="a", result="done").recovered() == {"a"}


def test_the_payment_error_of_the_airline_runs_is_one_group(sqlite_store, shared):
    files = [shared / "data/tau-airline/gpt-4o-airline.json"]
    imported = list(import_files(sqlite_store, files, lambda *_: None))
    groups = [g for g in sqlite_store.first_causes() if "payment amount does not add up" in g.message]
    assert [group.tool for group in groups] == ["book_reservation"]
    firsts = [
        error.safe_message
        for causes in (sqlite_store.causes(run.run_id) for run in imported)
        for error in causes.errors
        if error.event_id == causes.first_cause
    ]
    assert groups[0].runs == sum("payment amount does not add up" in message for message in firsts) > 1


@pytest.mark.parametrize("read_only", [False, True])
def test_the_runs_that_have_a_first_cause_are_listed(store, given, read_only):
    mended = given().fails("a", "lookup", {}, TIMEOUT).send()
    stays = underpaid(given, agent="sales")
    given().succeeds("lookup", {}).send()
    assert [run.run_id for run in store.runs(with_first_cause=True)] == [mended.run_id, stays.run_id]
    mended.succeeds("lookup", {}).send()
    new = underpaid(given)
    if read_only:
        refuse_writes(store)
    assert [run.run_id for run in store.runs(with_first_cause=True)] == [stays.run_id, new.run_id]
    assert [run.run_id for run in store.runs(with_first_cause=True, agent="sales")] == [stays.run_id]


@pytest.mark.parametrize("read_only", [False, True])
def test_a_routed_tool_is_filtered_by_its_own_name_and_by_its_routers(store, given, read_only):
    for name in ("fetch_page", "fetch_page", "fetch"):
        given(at=NOON).fails("a", "router", {"tool_name": name}, DENIED).send()
    if read_only:
        refuse_writes(store)
    for times in ({}, {"since": NOON - timedelta(seconds=1), "until": NOON + timedelta(seconds=1)}):
        [group] = store.first_causes(tool="fetch_page", **times)
        assert (group.runs, group.message) == (2, "fetch_page: not allowed")
        assert summary(store.first_causes(tool="router", **times)) == [("router", 2, 0), ("router", 1, 0)]
    assert store.first_causes(tool="%") == []


def test_an_erased_run_is_no_longer_found_by_its_routed_tool(store, given):
    run = given().fails("a", "router", {"tool_name": "fetch_page"}, DENIED).send()
    assert store.first_causes(tool="fetch_page")
    store.erase(run.run_id, reason="asked")
    assert store.first_causes(tool="fetch_page") == [] != store.first_causes(tool="router")
