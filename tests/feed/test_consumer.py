"""The consumer, shown with an index that records what it is given."""

import dataclasses
import multiprocessing
import random

import pytest
from sqlalchemy import select

import firstcause
from firstcause.eventstore import feed
from firstcause.projections.indexes import checkpoints, consumer, first_causes, registry
from firstcause.projections.indexes.index import Index
from firstcause.projections.tables import cause_counts
from tests.causes.story import Story
from tests.causes.test_across_runs import refuse_writes, summary, underpaid
from tests.support.story import event, run_started
from tests.support.tampering import named, set_content, sql


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def saved():
    return []


@pytest.fixture
def index(saved, monkeypatch):
    """Its entries are the run and seq of every event."""

    def read(connection, tenant, stretches):
        return [(run.run_id, seq) for run, first, last in stretches for seq in range(first, last + 1)]

    def forget(connection, tenant, runs):
        saved[:] = [entry for entry in saved if entry[0] not in {run.run_id for run in runs}]

    index = Index(
        name="places",
        read=read,
        save=lambda connection, tenant, entries: saved.extend(entries),
        forget=forget,
        clear=lambda *_: saved.clear(),
        check_runs=lambda *_: iter(()),
        check_totals=lambda *_: iter(()),
    )
    monkeypatch.setattr("firstcause.projections.indexes.upkeep.INDEXES", [*registry.INDEXES, index])
    return index


def places(store):
    return sorted((each.run_id, each.seq) for each in store.events())


def catch_up(store, index, on_progress=None):
    consumer.catch_up(store.database, store.tenant, index, on_progress)


def failing(store, **options):
    return underpaid(lambda: Story(store, **options))


def test_each_event_is_given_once_and_in_order_however_the_batches_fall(store, index, saved, monkeypatch):
    monkeypatch.setattr(consumer, "EVENTS_AT_ONCE", 7)
    pick = random.Random(1)
    for run_id in "abc":
        store.append(run_id, run_started())
    for _ in range(25):
        store.append(pick.choice("abc"), [event("x.note") for _ in range(pick.randrange(1, 12))])
        pick.choice([lambda: None, lambda: feed.sequence(store.database, "default")])()
        if pick.random() < 0.2:
            catch_up(store, index)
    catch_up(store, index)
    assert sorted(saved, key=lambda entry: entry[0]) == places(store)


def test_a_long_catch_up_reports_its_progress_and_leaves_nothing_to_do(sqlite_store, index, saved):
    for number in range(feed.RUNS_AT_ONCE + 10):
        sqlite_store.append(f"run-{number}", [run_started(), event("x.note")])
    reports = []
    for _ in range(2):
        catch_up(sqlite_store, index, lambda *report: reports.append(report))
    assert reports == [(400, 420), (420, 420)]
    assert sorted(saved) == places(sqlite_store)


def test_a_read_only_store_gives_what_is_not_saved_whether_or_not_the_feed_has_it(store, index, saved):
    store.append("a", run_started())
    catch_up(store, index)
    store.append("a", event("x.note"))
    feed.sequence(store.database, "default")
    store.append("a", event("x.note"))
    store.append("b", run_started())
    refuse_writes(store)
    with consumer.caught_up(store.database, "default", index) as (_, unsaved):
        assert (saved, list(unsaved)) == ([("a", 1)], [[("a", 2), ("a", 3), ("b", 1)]])


def test_a_consumer_that_another_overtakes_saves_nothing_twice(store, index, saved):
    def overtaken(*arguments):
        catch_up(store, index)
        return index.read(*arguments)

    store.append("a", run_started())
    catch_up(store, dataclasses.replace(index, read=overtaken))
    assert saved == [("a", 1)]


def test_a_failed_save_leaves_the_checkpoint_where_it_was(store, index, saved):
    store.append("a", run_started())
    with pytest.raises(ZeroDivisionError):
        catch_up(store, dataclasses.replace(index, save=lambda *_: 1 / 0))
    catch_up(store, index)
    assert saved == [("a", 1)]


def test_what_was_read_before_an_erasure_is_not_saved_after_it(store):
    run_id, read = failing(store).run_fails().run_id, []

    def read_then_erase(*arguments):
        read.append(first_causes.INDEX.read(*arguments))
        store.erase(run_id, reason="asked", vacuum=False)
        return read[-1]

    catch_up(store, dataclasses.replace(first_causes.INDEX, read=read_then_erase))
    with store.database.reading() as connection:
        assert read[0][0].fingerprint not in set(connection.scalars(select(cause_counts.c.fingerprint)))
    assert [(group.runs, group.message) for group in store.first_causes()] == [(1, "")]


def test_erasure_and_rebuild_reach_every_registered_index(store, index, saved):
    store.append("a", [run_started(), event("run.completed")])
    store.append("b", run_started())
    catch_up(store, index)
    store.erase("a", reason="asked")
    assert saved == [("b", 1)]
    sql(store, "UPDATE checkpoints SET position = 99 WHERE name = 'places'")
    assert named(store.verify()) == [("projection", None, None)]
    assert store.rebuild().recounted and store.verify().ok
    assert sorted(saved) == places(store)


def test_one_damaged_body_holds_up_no_other_run(store):
    damaged = failing(store).run_id
    set_content(store, damaged, 1, b"\x01 not what was stored")
    failing(store)
    assert sum(group.runs for group in store.first_causes()) == 2
    assert named(store.verify()) == [("log", damaged, 1)]


def _fail_and_ask(db, worker):
    with firstcause.open(db) as store:
        for number in range(8):
            run_id = failing(store, run_id=f"w{worker}-{number}").run_id
            [group] = store.first_causes()
            assert run_id in [each.run_id for each in store.cause_runs(group.fingerprint, limit=100).items]


def test_processes_that_catch_up_at_once_see_their_own_runs_and_count_each_once(store, db):
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=_fail_and_ask, args=(db, number)) for number in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert summary(store.first_causes()) == [("refund", 24, 0)]
    with store.database.reading() as connection:
        assert checkpoints.position(connection, "default", "first_causes") == len(places(store))
    assert store.verify().ok
