"""Stores that a release wrote. Never write them again: every later release must open them as they are."""

import json
import shutil
from pathlib import Path

import pytest

import firstcause
from tests.support.cli import run

RELEASES = sorted((Path(__file__).parent / "released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def old_store(release, tmp_path):
    with firstcause.open(shutil.copy(release / "store.db", tmp_path)) as store:
        yield store


def assert_whole(store, release):
    assert store.verify(release / "seal.json").ok
    expected = json.loads((release / "expected.json").read_text(encoding="utf-8"))
    assert [each.run_id for each in store.runs()] == list(expected)
    for run_id, then in expected.items():
        events = [[event.type, event.data, event.hash] for event in store.events(run_id, exact=True)]
        assert events == then["events"]
        state = store.state(run_id)
        assert [state.status, [todo.action for todo in state.next]] == then["state"]
        assert store.causes(run_id).first_cause == then["first_cause"]
    asked, *_, in_doubt = store.transcript("in-doubt")["messages"]
    assert asked["content"].startswith("Please refund order A1.")
    assert in_doubt["tool_call_id"] == "pay" and "may have taken effect" in in_doubt["content"]


def test_it_opens_whole(old_store, release):
    assert_whole(old_store, release)
    assert [event.run_id for event in old_store.events(tool_call_id="pay", type="tool.started")] == [
        "in-doubt"
    ]
    assert "stack" in next(old_store.events("failed", type="tool.failed", restricted=True)).data["error"]


def test_its_open_runs_go_on_under_the_same_guards(old_store):
    with pytest.raises(firstcause.Refused, match="call_settled"):
        old_store.append("in-doubt", {"type": "tool.started", "tool_call_id": "look-0"})
    with pytest.raises(firstcause.Refused, match="outcome_unknown"):
        again = {"name": "refund", "arguments": {"order": "A1"}}
        old_store.append("in-doubt", {"type": "tool.started", "tool_call_id": "again", "data": again})
    old_store.resume("waiting", decisions=[{"tool_call_id": "c1", "decision": "approve"}]).close()
    assert old_store.verify().ok


def test_its_export_restores(db, release):
    assert run("import", str(release / "export.jsonl"), "--db", db).status == 0
    with firstcause.open(db) as store:
        assert_whole(store, release)
