from datetime import UTC, datetime

import pytest

from firstcause.eventstore.queries import EventQuery
from firstcause.projections.run.views import RunQuery
from tests.support.story import (
    Story,
    called,
    decided,
    event,
    failed,
    refusal,
    requested,
    run_started,
    said,
    started,
)

EVENT_FILTERS = {
    "run_id": "b",
    "step": 1,
    "tool_call_id": "c2",
    "request_id": "req-b",
    "type": "tool.started",
    "tool": "wire",
    "provider": "openai",
    "model": "gpt",
    "category": "network",
    "actor": "ops",
}


@pytest.fixture
def history(store):
    """Three runs whose events are interleaved in time."""
    runs = [
        Story(store, name).then(run_started(agent=f"agent-{name}", labels={"n": n}))
        for n, name in enumerate("abc")
    ]
    for run in runs:
        run.then(
            {**requested(provider="openai", model="gpt"), "request_id": f"req-{run.run_id}"}, called("lookup")
        )
    for run in runs[1:]:
        run.then(started(), failed(), called("wire", "c2"))
    runs[1].then(decided("approve", "c2"), started("c2"), event("run.cancelled"))
    return [each for run in runs for each in run.events()]


def paged(read_page, query):
    items, after = [], None
    while True:
        page = read_page(query, after, 2)
        items += page.items
        if (after := page.next) is None:
            return items


def test_every_filter_gives_its_events_in_order_whatever_the_page_size(store, history):
    singles = [{name: value} for name, value in EVENT_FILTERS.items()]
    for wanted in [
        {},
        *singles,
        *({"run_id": "b", **each} for each in singles),
        {"step": 1, "type": "tool.started"},
    ]:
        expected = [
            each for each in history if all(getattr(each, name) == value for name, value in wanted.items())
        ]
        if wanted == {"tool_call_id": "c2"}:  # in run c it never started, so its request stands for it
            expected.append(history[-1])
        assert expected
        assert list(store.events(**wanted)) == paged(store.event_page, EventQuery(**wanted)) == expected


def test_a_span_of_time_gives_its_events_as_they_were_recorded(store, history):
    by_time = sorted(history, key=lambda each: each.recorded_at)
    span = {"since": by_time[3].recorded_at, "until": by_time[-1].recorded_at}
    assert paged(store.event_page, EventQuery(**span)) == by_time[3:-1]
    assert list(store.events("a", **span)) == [each for each in by_time[3:-1] if each.run_id == "a"]


def test_the_last_two_events_come_in_order(store):
    store.append("run", [run_started(id="e1"), said(id="e2"), said(id="e3")])
    assert [each.id for each in store.events("run", last=2)] == ["e2", "e3"]
    assert [each.id for each in store.events("run", last=9, after_seq=2)] == ["e3"]


def test_runs_are_listed_by_each_filter_in_both_directions(store, history):
    second_start = next(each.recorded_at for each in history if each.run_id == "b")
    for wanted, expected in [
        ({}, "abc"),
        ({"status": "waiting"}, "c"),
        ({"agent": "agent-b"}, "b"),
        ({"tool": "lookup"}, "abc"),
        ({"tool": "wire", "category": "network"}, "bc"),
        ({"category": "network", "status": "waiting"}, "c"),
        ({"labels": {"n": "1"}}, "b"),
        ({"needs_person": True}, "bc"),
        ({"since": second_start}, "bc"),
        ({"until": datetime.now(UTC)}, "abc"),
    ]:
        assert "".join(each.run_id for each in paged(store.run_page, RunQuery(**wanted))) == expected
        backwards = paged(store.run_page, RunQuery(**wanted, newest_first=True))
        assert "".join(each.run_id for each in backwards) == expected[::-1]


def test_a_bad_query_is_refused_by_name(store):
    assert "step" in refusal(store.events, step=-1).detail
    assert "status" in refusal(store.runs, status="done").detail
    assert "after" in refusal(store.event_page, EventQuery(), "nonsense").detail
    assert "limit" in refusal(store.event_page, EventQuery(), None, 10**6).detail
