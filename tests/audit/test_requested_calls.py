"""A call that a model asked for, and that never started."""

import shutil
from contextlib import nullcontext

import pytest

import firstcause
from firstcause.api.cli import indexing
from firstcause.eventstore.queries import EventQuery
from firstcause.projections.indexes import consumer
from firstcause.projections.run.views import RunQuery
from tests.causes.test_across_runs import refuse_writes
from tests.log.test_queries import paged
from tests.support import cli
from tests.support.releases import RELEASES, unpack
from tests.support.story import called, calls, event, failed, run_started, said, started, succeeded
from tests.support.tampering import named, sql

local = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


def places(events):
    return [(each.run_id, each.seq) for each in events]


def with_tool(store, tool, **more):
    return [run.run_id for run in paged(store.run_page, RunQuery(tool=tool, **more))]


@pytest.fixture
def history(store):
    both = calls(("lookup", "c1", None), ("refund", "c2", None))
    store.append("stopped", [run_started(agent="a"), said(), both, started("c1"), event("run.cancelled")])
    store.append("paid", [run_started(), said(), called("refund", "c2"), started("c2"), succeeded("c2")])
    store.append("due", [run_started(), said(), called("refund", "c2")])


def assert_found(store):
    expected = [("stopped", 3), ("paid", 4), ("paid", 5), ("due", 3)]
    assert places(paged(store.event_page, EventQuery(tool_call_id="c2"))) == expected
    assert places(store.events(tool_call_id="c2", tool="refund", step=0)) == expected
    assert places(store.events("due", tool_call_id="c2", last=1)) == [("due", 3)]
    for other in ({"tool": "lookup"}, {"step": 1}, {"type": "tool.failed"}, {"actor": "ops"}):
        assert places(store.events(tool_call_id="c2", **other)) == []
    assert with_tool(store, "refund") == ["stopped", "paid", "due"]
    assert with_tool(store, "refund", newest_first=True) == ["due", "paid", "stopped"]
    assert with_tool(store, "refund", category="cancelled") == ["stopped"]
    assert with_tool(store, "lookup") == ["stopped"]


def test_it_is_found_by_its_id_and_its_tool(store, history, db):
    assert_found(store)
    assert "calls refund(" in cli.run("events", "--tool-call", "c2", "--run", "due", "--db", db).out


@local
def test_it_is_found_in_a_store_that_cannot_be_written_to(store, history):
    refuse_writes(store)
    assert_found(store)


def test_once_it_starts_its_own_events_stand_for_it(store, history):
    assert_found(store)
    store.append("due", started("c2"))
    assert places(store.events("due", tool_call_id="c2")) == [("due", 4)]
    assert store.verify().ok


def test_many_runs_come_once_each_whichever_index_names_them(sqlite_store):
    for number in range(40):
        asked = [called("refund" if number % 4 else "lookup")]
        sqlite_store.append(f"r{number}", [run_started(), *asked])
        if number % 3 == 0:
            with_tool(sqlite_store, "none")
        if number % 2:
            sqlite_store.append(f"r{number}", started())
    assert with_tool(sqlite_store, "refund") == [f"r{number}" for number in range(40) if number % 4]


@local
def test_it_outlives_an_erasure_and_is_its_tenants_alone(store, history):
    store.erase("stopped", reason="asked")
    assert_found(store)
    stranger = store.acting_as("other", "someone")
    assert (places(stranger.events(tool_call_id="c2")), with_tool(stranger, "refund")) == ([], [])


@local
@pytest.mark.parametrize("change", ["DELETE FROM requested_calls", "UPDATE requested_calls SET tool = 'x'"])
def test_verify_finds_a_changed_index_and_rebuild_mends_it(store, history, change):
    assert_found(store)
    sql(store, f"{change} WHERE run_id = 'due'")
    assert named(store.verify()) == [("projection", "due", None)]
    store.rebuild()
    assert_found(store)
    assert store.verify().ok


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_call_that_a_released_store_names_is_found(release, tmp_path):
    shutil.copy(release / "store.db", tmp_path)
    for path in (tmp_path / "store.db", unpack(release / "paused.tar.xz", tmp_path) / "sqlite/store.db"):
        with firstcause.open(path) as store:
            responses = [each for each in store.events(type="model.responded") if "calls" in each.facts]
            assert responses
            for response in responses:
                for call_id, tool, *_ in response.facts["calls"]:
                    assert list(store.events(response.run_id, tool_call_id=call_id))
                    assert response.run_id in with_tool(store, tool)


@pytest.mark.parametrize(
    "command", [["runs", "--tool", "refund"], ["runs", "--with-first-cause"], ["events", "--tool-call", "c1"]]
)
def test_a_command_shows_the_progress_of_the_index_that_it_needs(sqlite_store, monkeypatch, command):
    shown = []
    monkeypatch.setattr(consumer, "EVENTS_AT_ONCE", 2)
    monkeypatch.setattr(indexing, "progress", lambda *_: nullcontext(lambda *done: shown.append(done)))
    sqlite_store.append("due", [run_started(), said(), called("refund")])
    assert cli.run(*command, "--db", sqlite_store.database.path).status == 0
    assert shown == [(2, 3), (3, 3)]


def test_runs_with_a_first_cause_are_listed_and_searched_wherever_the_store_is(store):
    failing = [run_started(), said("pay"), called("lookup"), started(), failed()]
    store.append("mended", [*failing, started(), succeeded(), event("run.completed")])
    store.append("broken", [*failing, event("run.failed")])
    store.append("fine", [run_started(), said("pay")])
    assert [run.run_id for run in store.runs(with_first_cause=True)] == ["broken"]
    assert places(store.search("pay", with_first_cause=True)) == [("broken", 2)]
