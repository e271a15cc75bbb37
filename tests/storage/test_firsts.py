"""Indexes that hold only a value's first event in each block still find every event."""

import itertools
import random

import pytest

import firstcause
from firstcause.eventstore.block_index import BLOCK, COLUMNS
from firstcause.eventstore.queries import EventQuery
from firstcause.projections.run.views import RunQuery
from tests.support.story import called, requested, run_started, started
from tests.support.tampering import named, sql

VALUES = {
    "type": ["model.requested", "tool.started", "x.rare", "x.common", "x.absent"],
    "step": [0, 7, 40],
    "tool": ["usual", "rare"],
    "provider": ["usual", "rare"],
    "model": ["usual", "rare"],
}


def story(chance, steps):
    def name():
        return "rare" if chance.random() < 0.06 else "usual"

    for step in range(steps):
        yield requested(provider=name(), model=name(), step=step)
        yield called(name(), f"c{step}", step=step)
        yield started(f"c{step}")
        yield from [{"type": "x.common"}] * chance.choice([0, 0, 0, 1, 1, BLOCK // 2])
        if name() == "rare":
            yield {"type": "x.rare"}


@pytest.fixture
def filled(db):
    """Written by two processes in turn, each of which knows only part of a block, beside another tenant."""
    chance = random.Random(1)
    with firstcause.open(db) as one, firstcause.open(db) as two, firstcause.open(db, tenant="t") as other:
        for number, steps in enumerate([60, 1, *[3] * 12, 30]):
            run_id, events = f"run-{number}", story(chance, steps)
            other.append(run_id, [run_started(mode="observed"), *story(chance, 1)])
            one.append(run_id, run_started(mode="observed"))
            while batch := list(itertools.islice(events, chance.randint(1, 25))):
                chance.choice([one, one, two]).append(run_id, batch)
        yield one


def paged(store, limit, **filters):
    found, after = [], None
    while True:
        page = store.event_page(EventQuery(**filters), after, limit)
        found += page.items
        if (after := page.next) is None:
            return found


def test_every_filter_finds_what_a_look_at_each_event_finds(filled):
    assert tuple(VALUES) == COLUMNS
    everything = list(filled.events())
    assert filled.run("run-0").seq > 6 * BLOCK, "a shorter run is scanned"
    single = [{name: value} for name, values in VALUES.items() for value in values]
    for filters in [*single, {"model": "usual", "provider": "rare", "type": "model.responded"}]:
        expected = [
            e for e in everything if all(getattr(e, name) == value for name, value in filters.items())
        ]
        assert expected or filters == {"type": "x.absent"}
        for limit in (len(expected) // 7 + 1, 1000):
            assert paged(filled, limit, **filters) == expected, filters
        of_run = [event for event in expected if event.run_id == "run-0"]
        for last in (1, 9, 1000):
            assert paged(filled, 50, run_id="run-0", last=last, **filters) == of_run[-last:], (filters, last)
        for seq in (BLOCK - 1, 2 * BLOCK + 30):
            later = [event for event in of_run if event.seq > seq]
            assert paged(filled, 50, run_id="run-0", after_seq=seq, **filters) == later, (filters, seq)
    assert filled.verify().problems == []


def test_runs_are_found_by_a_tool_that_they_used(filled):
    users = list(dict.fromkeys(event.run_id for event in filled.events() if event.tool == "rare"))
    assert [run.run_id for run in filled.run_page(RunQuery(tool="rare")).items] == users
    assert [run.run_id for run in filled.run_page(RunQuery(tool="rare", newest_first=True)).items] == users[
        ::-1
    ]


def test_a_value_is_indexed_once_in_a_block(store):
    store.append("run", run_started())
    for _ in range(2 * BLOCK // 4):
        store.append("run", [{"type": "x.note"}] * 4)
    assert sql(store, "SELECT seq FROM events WHERE firsts > 0 ORDER BY seq") == [(1,), (2,), (64,), (128,)]


def test_an_event_that_was_taken_out_of_an_index_fails_the_check(store):
    store.append("run", [run_started(), {"type": "x.note"}, {"type": "x.secret"}])
    sql(store, "UPDATE events SET firsts = 0 WHERE seq = 3")
    assert named(store.verify()) == [("log", "run", 3)]
