import asyncio
import itertools
import threading

import pytest

from firstcause.api.feed import FeedQuery
from tests.support.story import called, event, failed, refusal, run_started, said, started

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"


def places(events):
    return [(each.run_id, each.seq) for each in events]


def history(store, **options):
    return list(store.tail(follow=False, **options))


def notes(count, size=1):
    return [event("x.note", text="n" * size) for _ in range(count)]


def test_a_tail_gives_the_history_and_then_what_commits(store):
    store.append("a", [run_started(), said()])
    tail = store.tail()
    assert places(itertools.islice(tail, 2)) == [("a", 1), ("a", 2)]
    store.append("b", run_started())
    assert places([next(tail)]) == [("b", 1)]
    store.append("a", said())
    assert places([next(tail)]) == [("a", 3)]


def test_a_tail_from_now_begins_at_the_call_and_not_at_the_first_read(store):
    store.append("a", [run_started(), said()])
    tail = store.tail(after="now")
    store.append("a", said("new"))
    assert next(tail).data["content"] == "new"


def test_a_tail_gives_the_same_events_as_a_query_and_masks_them(store):
    store.append("a", [run_started(), said(f"use {KEY}"), called("lookup"), started()])
    store.append("a", failed(error={"code": "denied", "stack": "line 7 of secret.py"}))
    fed = [each.model_dump(exclude={"cursor"}) for each in history(store)]
    assert fed == [each.model_dump() for each in store.events("a")]
    assert KEY not in str(fed) and "secret.py" not in str(fed)


def test_a_tail_without_content_gives_the_same_envelopes(store):
    store.append("a", [run_started(), said("Refund A-1."), event("run.cancelled")])
    store.append("b", [run_started(), said("Refund B-2.")])
    store.erase("a", reason="asked")
    bare, whole = history(store, content=False), history(store)
    assert [each.model_dump(exclude={"data"}) for each in bare] == [
        each.model_dump(exclude={"data"}) for each in whole
    ]
    assert "B-2" in str(whole) and "B-2" not in str(bare)


def test_a_tail_goes_on_from_the_cursor_of_any_event(store):
    for run in "ab":
        store.append(run, [run_started(), *notes(3)])
    history(store)
    store.append("a", notes(2))
    everything = history(store)
    assert len(everything) == 10
    for count, each in enumerate(everything, 1):
        assert history(store, after=each.cursor) == everything[count:]


def test_filters_choose_events_and_keep_their_cursors(store):
    for run in "ab":
        store.append(run, [run_started(), said(), called("lookup"), started(), failed()])
    history(store)
    store.append("a", notes(1))
    everything = history(store)
    for filters in ({"run_id": "a"}, {"type": "tool.failed"}, {"tool": "lookup", "run_id": "b"}, {"step": 0}):
        wanted = [each for each in everything if filters.items() <= vars(each).items()]
        assert wanted and history(store, **filters) == wanted
        assert history(store, after=wanted[0].cursor, **filters) == wanted[1:]
    assert history(store, run_id="not yet") == history(store, type="x.none") == []


def test_a_filter_finds_an_event_far_down_a_long_feed(store):
    store.append("long", [run_started(), *notes(5200), said()])
    assert places(history(store, type="message.added")) == [("long", 5202)]


def test_more_runs_than_one_pass_takes_are_all_delivered(store):
    for number in range(210):
        store.append(f"run-{number}", run_started())
    assert places(history(store)) == [(f"run-{number}", 1) for number in range(210)]


def test_a_page_of_large_events_is_cut_short_and_loses_none(store):
    store.append("a", [run_started(), *notes(4, 3 * 2**20)])
    assert len(store.feed_page(FeedQuery()).items) == 3
    assert [each.seq for each in history(store)] == [1, 2, 3, 4, 5]


def test_a_refused_batch_never_appears(store):
    store.append("a", run_started())
    refusal(store.append, "a", [said(), started("unnamed")])
    assert places(history(store)) == [("a", 1)]


@pytest.mark.parametrize("cursor", ["soon", "-1", "2", "9" * 30, "١"])
def test_a_cursor_that_this_feed_never_gave_is_refused(store, cursor):
    store.append("a", run_started())
    assert refusal(store.tail, after=cursor).code == "invalid_request"


def test_a_misspelt_filter_is_refused(store):
    assert "kind" in refusal(store.tail, kind="x.note").detail


def test_closing_a_tail_ends_a_loop_in_another_thread(store):
    with store.tail() as tail:
        reader = threading.Thread(target=list, args=[tail])
        reader.start()
    reader.join(30)
    assert not reader.is_alive()


def test_a_cancelled_await_loses_no_event(store):
    async def follow():
        tail = store.tail()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(tail), 0.101)
        store.append("a", [run_started(), said()])
        return [await anext(tail), await anext(tail)]

    assert places(asyncio.run(follow())) == [("a", 1), ("a", 2)]
