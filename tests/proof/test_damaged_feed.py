import dataclasses
from contextlib import contextmanager

import pytest

import firstcause
from firstcause.api.local import verification
from firstcause.eventstore import feed, feed_faults
from firstcause.eventstore.errors import Refused
from firstcause.projections.indexes import consumer, search, upkeep
from tests.support.refunds import finished
from tests.support.story import run_started, said
from tests.support.tampering import named, sql


def test_a_feed_whose_end_is_damaged_is_refused_and_not_tried_for_ever(store):
    store.append("run", run_started())
    assert len(list(store.tail(follow=False))) == 1
    sql(store, "UPDATE feed SET last_seq = 0")
    store.append("run", said())
    with pytest.raises(Refused, match="the table feed is damaged"):
        list(store.tail(follow=False))
    assert store.rebuild().mended == 1 and places(store.tail(follow=False)) == [("run", 1), ("run", 2)]


def places(events):
    return [(each.run_id, each.seq) for each in events]


def interleaved(store):
    """Runs a and b take turns, with two events to a row: a is at 1, 5 and 9, and b at 3, 7 and 11."""
    for turn in range(3):
        for run_id in "ab":
            store.append(run_id, [said("parcel") if turn else run_started(), said("parcel")])
            feed.sequence(store.database, store.tenant)
    assert len(list(store.search("parcel"))) == 10 and store.verify().ok


def assert_is_mended(store):
    assert store.verify().ok and store.rebuild().mended == 0
    fed = places(store.tail(follow=False))
    assert sorted(fed, key=lambda place: place[0]) == places(store.events())
    assert len(list(store.search("parcel"))) == 10


@pytest.mark.parametrize(
    ("statement", "run_id", "seq"),
    [
        ("DELETE FROM feed WHERE position = 1", "a", 1),
        ("DELETE FROM feed WHERE position = 5", "a", 3),
        ("DELETE FROM feed WHERE position = 11", "b", 5),
        ("UPDATE feed SET last_seq = 3 WHERE position = 5", "a", 4),
        ("UPDATE feed SET first_seq = 4 WHERE position = 5", "a", 3),
        ("UPDATE feed SET last_seq = 2000000000 WHERE position = 11", "b", 5),
        ("UPDATE feed SET run_id = 'b' WHERE position = 5", "a", 3),
        ("UPDATE feed SET run_no = 999 WHERE position = 5", "a", 3),
        ("UPDATE feed SET tenant = 'other' WHERE position = 5", "a", 3),
        ("UPDATE feed SET position = 4 WHERE position = 5", "a", 3),
        ("UPDATE feed SET position = 0 WHERE position = 1", "a", 1),
        ("UPDATE feed SET position = 1000000000000 WHERE position = 5", "a", 3),
        ("INSERT INTO feed SELECT tenant, 13, run_no, run_id, 5, 6 FROM feed WHERE position = 9", "a", 7),
        ("INSERT INTO feed VALUES ('default', 13, 3, 'gone', 1, 2)", "gone", 1),
    ],
)
def test_a_wrong_row_is_found_and_mended(store, statement, run_id, seq):
    interleaved(store)
    sql(store, statement)
    assert named(store.verify())[0] == ("projection", run_id, seq)
    assert store.rebuild().mended == 1
    assert_is_mended(store)


@pytest.mark.parametrize("column", ["position", "run_no", "run_id", "first_seq", "last_seq"])
def test_text_in_a_sqlite_row_is_found_and_mended(sqlite_store, column):
    interleaved(sqlite_store)
    sql(sqlite_store, f"UPDATE feed SET {column} = CAST(x'ff00' AS TEXT) WHERE position = 5")
    assert named(sqlite_store.verify())[0] == ("projection", "a", 3)
    assert sqlite_store.rebuild().mended == 1
    assert_is_mended(sqlite_store)


def test_a_run_that_lost_its_flag_is_found_and_mended(store):
    interleaved(store)
    store.append("a", said("more"))
    assert store.verify().ok
    sql(store, "UPDATE runs SET unfed = FALSE")
    assert named(store.verify()) == [("projection", "a", 7)] and store.rebuild().mended == 1
    assert_is_mended(store)


def test_a_reader_that_has_passed_the_hidden_events_gets_them_after_the_repair(store):
    interleaved(store)
    sql(store, "DELETE FROM feed WHERE position = 5")
    before = list(store.tail(follow=False))
    assert ("a", 3) not in places(before)
    store.rebuild()
    assert places(store.tail(after=before[-1].cursor, follow=False)) == [("a", seq) for seq in (3, 4, 5, 6)]
    assert list(store.tail(follow=False))[:8] == [
        each for each in before if each.run_id == "b" or each.seq < 3
    ]


def test_what_an_index_read_before_a_repair_is_not_saved_after_it(store):
    for run_id in "ab":
        store.append(run_id, [run_started(), said("parcel")])
    feed.sequence(store.database, store.tenant)
    sql(store, "UPDATE feed SET first_seq = 2 WHERE position = 1")
    reads = []

    def read_then_mend(connection, tenant, stretches):
        if not reads:
            with store.database.reading() as other:
                faults = list(feed_faults.in_runs(other, [stretch.run for stretch in stretches]))
            upkeep.mend_feed(store.database, tenant, faults)
        reads.append(stretches)
        return search.INDEX.read(connection, tenant, stretches)

    consumer.catch_up(store.database, store.tenant, dataclasses.replace(search.INDEX, read=read_then_mend))
    assert sorted(hit.run_id for hit in store.search("parcel")) == ["a", "b"] and store.verify().ok


@pytest.mark.parametrize("first_read", [(verification, "runs_after"), (verification, "_strays")])
def test_an_index_that_moves_on_as_a_check_begins_raises_no_alarm(postgres_db, monkeypatch, first_read):
    """On Citus, the workers' snapshots begin later than the coordinator's."""
    with firstcause.open(postgres_db) as store:
        store.append("early", finished("Ada"))
        snapshot, read = store.database.snapshot, getattr(*first_read)

        @contextmanager
        def begun_at_once():
            with snapshot() as connection:
                connection.exec_driver_sql("SELECT 1")
                yield connection

        def after_a_write(*given):
            monkeypatch.setattr(*first_read, read)
            store.append("late", finished("Bob"))
            list(store.search("Ada")), store.usage(by="agent"), store.first_causes()
            return read(*given)

        monkeypatch.setattr(store.database, "snapshot", begun_at_once)
        monkeypatch.setattr(*first_read, after_a_write)
        assert store.verify().problems == [] and store.run("late").seq
