"""What a later release may have written into a store of the same format."""

import pytest

import firstcause
from firstcause.eventstore import codec
from firstcause.eventstore.events import NewEvent
from firstcause.projections.drafts import Draft
from firstcause.recorder.store import Claim
from tests.support.story import answered, refusal, requested, run_started, said


def append_unchecked(store, event, data):
    with store.writer.locked(store.author, "run") as locked:
        locked.change.append([Draft(event, data, codec.dumps(data))])


@pytest.mark.parametrize(("kind", "version"), [("future.kind", 1), ("message.added", 2)])
def test_audit_passes_a_newer_event_through_and_resume_refuses_to_guess(db, monkeypatch, kind, version):
    event = firstcause.events.MessageAdded(data=said()["data"]) if version == 2 else NewEvent(type=kind)
    with firstcause.open(db) as store, monkeypatch.context() as newer:
        store.append("run", [run_started()])
        newer.setattr(type(event), "version", version)
        append_unchecked(store, event, {"novel": True})
    with firstcause.open(db) as store:
        store.append("run", [said()])
        assert [(each.type, each.data) for each in store.events("run")][1] == (kind, {"novel": True})
        assert [each.seq for each in store.runs()] == [store.state("run").seq] == [3]
        assert store.causes("run").errors == []
        assert kind in refusal(store.claim, "run", Claim()).detail
        assert refusal(store.append, "run", [requested()]).code == "not_resumable"


def test_content_with_a_field_since_removed_still_loads(db):
    data = {"content": "done", "usage": {"input_tokens": 3, "details": None}}
    with firstcause.open(db) as store:
        store.append("run", [run_started(), said()])
        append_unchecked(store, firstcause.events.ModelResponded(data=data), {**data, "removed": 1})
        store.append("run", [said(), answered(usage={"output_tokens": None})])
        assert list(store.events("run"))[2].data == {**data, "removed": 1}
        assert store.state("run").usage.total_tokens == 3
        assert store.transcript("run")["messages"][1]["content"] == "done"
