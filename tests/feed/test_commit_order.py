import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy import select

import firstcause
from firstcause.eventstore import feed
from firstcause.eventstore.tables import runs
from firstcause.projections.drafts import draft_all
from tests.support.story import event, run_started, said


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


def places(tail):
    return [(each.run_id, each.seq) for each in tail]


def test_a_writer_that_commits_after_a_later_one_is_not_skipped(postgres_db):
    with firstcause.open(postgres_db) as slow, firstcause.open(postgres_db) as quick:
        with slow.writer.locked(slow.author, "first", create=True) as locked:
            locked.change.append(draft_all(run_started()))
            quick.append("second", run_started())
            tail = quick.tail()
            assert places([next(tail)]) == [("second", 1)]
        assert places([next(tail)]) == [("first", 1)]


def test_a_transaction_that_is_stuck_on_one_run_holds_up_no_follower(postgres_db):
    with firstcause.open(postgres_db) as stuck, firstcause.open(postgres_db) as store:
        store.append("stuck", run_started())
        with stuck.writer.locked(stuck.author, "stuck") as locked:
            locked.change.append(draft_all(said()))
            assert places(store.tail(follow=False)) == [("stuck", 1)]
            store.append("other", run_started())
            assert places(store.tail(follow=False)) == [("stuck", 1), ("other", 1)]
        assert places(store.tail(follow=False, after="2")) == [("stuck", 2)]


def test_followers_on_their_own_connections_agree_under_many_writers(db):
    writers, each_writes, followers = 6, 40, 3
    total = writers * each_writes

    def write(store, run):
        store.append(run, run_started())
        for _ in range(each_writes - 1):
            store.append(run, event("x.note"))

    def follow(store):
        return [(each.cursor, each.run_id, each.seq) for each in itertools.islice(store.tail(), total)]

    def sequence(store):
        while feed.sequence(store.database, "default") < total:
            pass

    with ExitStack() as stack, ThreadPoolExecutor(writers + followers + 2) as pool:
        stores = [stack.enter_context(firstcause.open(db)) for _ in range(followers)]
        reading = [pool.submit(follow, store) for store in stores]
        others = [pool.submit(sequence, store) for store in stores[:2]]
        others += [pool.submit(write, stores[n % followers], f"run-{n}") for n in range(writers)]
        for other in others:
            other.result()
        seen = [reader.result() for reader in reading]
    assert seen[0] == seen[1] == seen[2]
    assert [int(cursor) for cursor, _, _ in seen[0]] == list(range(1, total + 1))
    for n in range(writers):
        assert [seq for _, run, seq in seen[0] if run == f"run-{n}"] == list(range(1, each_writes + 1))


def test_a_follower_that_another_overtakes_still_reaches_the_end(store, monkeypatch):
    store.append("a", run_started())
    end_of = feed.end_of

    def overtaken(connection, tenant):
        monkeypatch.undo()
        end = end_of(connection, tenant)
        feed.sequence(store.database, tenant)
        return end

    monkeypatch.setattr(feed, "end_of", overtaken)
    assert feed.sequence(store.database, "default") == 1


def test_a_quiet_run_is_not_looked_at_again_until_it_is_written_to(store):
    store.append("a", run_started())
    for _ in range(2):
        list(store.tail(follow=False))
    with store.database.reading() as connection:
        assert connection.scalars(select(runs.c.unfed)).all() == [False]
    store.append("a", said())
    assert places(store.tail(follow=False)) == [("a", 1), ("a", 2)]


def test_cursors_count_only_the_tenants_own_events(db):
    with firstcause.open(db, tenant="busy") as busy, firstcause.open(db, tenant="quiet") as quiet:
        for store, events in ((busy, [run_started(), said(), said()]), (quiet, [run_started()])):
            store.append("same-id", events)
            assert [int(each.cursor) for each in store.tail(follow=False)] == [1, 2, 3][: len(events)]


def test_a_tail_outlasts_a_restart_of_the_database(own_postgres):
    with firstcause.open(own_postgres.url) as store, ThreadPoolExecutor(1) as pool, store.tail() as tail:
        first = pool.submit(next, tail)
        own_postgres.restart()
        store.append("a", run_started())
        assert first.result(60).run_id == "a"
