"""An event type can gain a version, and what is stored of each type is what its declaration says."""

import json
from typing import get_type_hints

import pytest

import firstcause
from firstcause.api import narration
from firstcause.api.web.timeline import describe
from firstcause.eventstore import bodies, codec
from firstcause.eventstore.catalog import EVENT_TYPES
from firstcause.eventstore.events import Upcast
from firstcause.eventstore.records import NO_HASH, chain_hash
from firstcause.projections.proof.lines import from_line, to_line
from firstcause.recorder.replica import Replica
from tests.support.story import (
    called,
    decided,
    event,
    failed,
    receipt,
    requested,
    run_started,
    said,
    started,
    succeeded,
)

BEFORE = [
    *(run_started(labels={"order": "A1"}), said("Refund A1"), requested(provider="openai")),
    *(event("model.failed", error={"http_status": 429}), called("wire", usage={"input_tokens": 5})),
    *(event("approval.requested", call="c1"), decided("approve"), started(), succeeded(result="wired")),
    *(called("refund", "c2"), started("c2"), failed("timeout", "c2", id="timeout")),
]
AFTER = [
    *(receipt("not_applied", "c2"), started("c2"), succeeded("c2", "paid")),
    *(called("lookup", "c3"), started("c3"), failed("denied", "c3", id="denied")),
    event("run.failed", id="end", stop_reason="Gave up"),
]


def in_another_shape(lines, tenant):
    """The run as a release would have stored it whose data and facts were each wrapped in `was`."""
    previous = NO_HASH
    for line in lines:
        record, length = from_line(json.loads(line))
        record.tenant = tenant
        text = codec.dumps({"was": codec.loads(bodies.text_of(record.content))})
        body = bodies.new_body(text, bodies.salt_of(record.content))
        record.content, record.facts_json = body.stored, codec.dumps({"was": record.facts})
        record.hash = previous = chain_hash(previous, record, body.digest, None)
        yield to_line(record, length, restricted=True, withhold_credentials=False)


def declare_version_2(monkeypatch):
    unwrap = Upcast(data=lambda data: data["was"], facts=lambda facts: facts["was"])
    for model in EVENT_TYPES.values():
        monkeypatch.setattr(model, "version", 2)
        monkeypatch.setattr(model, "upcasts", {1: unwrap})


def tenant_of(store):
    with pytest.MonkeyPatch.context() as newer:
        declare_version_2(newer)
        store.append("other", [run_started()])
    return json.loads(next(store.export("other")))["tenant"]


def lines_of(store):
    return list(store.export("run"))[:-1]


def go_on(store, lines):
    store.restore(lines)
    store.adopt("run", reason="moved", actor="ops")
    store.append("run", AFTER)


def readings(store):
    events = list(store.events("run", exact=True))
    replica = Replica("run")
    for each in events:
        replica.add(each)
    return {
        "state": [
            store.state("run", at_seq=each.seq).model_dump(exclude={"next": {0: {"not_before"}}})
            for each in events
        ],
        "events": [(each.facts, each.data) for each in events],
        "transcript": [store.transcript("run"), store.transcript("run", last_steps=0)],
        "causes": store.causes("run").model_dump(exclude={"errors": {"__all__": {"at"}}}),
        "first causes": [(each.tool, each.message) for each in store.first_causes()],
        "labels": [run.run_id for run in store.runs(labels={"order": "A1"})],
        "narration": [narration.summary(each) for each in events],
        "console": [(entry.title, entry.parts) for entry in map(describe, events)],
        "replica": (replica.state.status, replica.transcript.fields("openai")),
        "verified": store.verify().ok,
    }


def test_every_reader_understands_a_log_that_holds_two_versions(db, tmp_path, monkeypatch):
    with firstcause.open(str(tmp_path / "first.db")) as first:
        first.append("run", BEFORE)
        lines = lines_of(first)
    with firstcause.open(str(tmp_path / "one-version.db")) as control:
        go_on(control, lines)
        expected = readings(control)
    assert expected["verified"] and expected["causes"]["first_cause"] == "denied"

    with firstcause.open(db) as store:
        old_lines = list(in_another_shape(lines, tenant_of(store)))
        declare_version_2(monkeypatch)
        go_on(store, old_lines)
        assert readings(store) == expected
        assert {each.version for each in store.events("run")} == {2}
        exported = lines_of(store)
    stored = [json.loads(line) for line in exported]
    assert {(each["version"], "was" in each["data"]) for each in stored} == {(1, True), (2, False)}

    with firstcause.open(str(tmp_path / "restored.db"), tenant=stored[0]["tenant"]) as restored:
        restored.restore(exported)
        restored.rebuild()
        assert readings(restored) == expected
        restored.erase("run", reason="asked")
        assert restored.causes("run").first_cause == "denied" and restored.verify().ok


def test_a_release_that_lacks_the_new_version_says_so_in_every_reader(tmp_path, monkeypatch):
    path = str(tmp_path / "store.db")
    with firstcause.open(path) as store, monkeypatch.context() as newer:
        store.append("run", [run_started()])
        newer.setattr(firstcause.events.MessageAdded, "version", 2)
        store.append("run", [said()])
    with firstcause.open(path) as store:
        events, replica = list(store.events("run")), Replica("run")
        for each in events:
            replica.add(each)
        assert store.state("run").newer_event == "message.added"
        assert store.causes("run").newer_seqs == [2]
        assert "newer release" in narration.summary(events[1])
        assert "newer release" in str(describe(events[1]))
        for transcript in (lambda: store.transcript("run"), lambda: replica.transcript.fields("openai")):
            with pytest.raises(firstcause.Refused, match="newer release"):
                transcript()
        assert store.verify().ok and len(lines_of(store)) == 2


def test_every_earlier_version_of_a_type_has_its_upcast():
    for model in EVENT_TYPES.values():
        assert set(model.upcasts) == set(range(1, model.version)), model


def test_the_stored_facts_are_the_declared_ones(sqlite_store):
    sqlite_store.append("run", [*BEFORE, *AFTER])
    sqlite_store.reclassify("run", "denied", "network", action="retry_read")
    sqlite_store.resume("run").close()
    sqlite_store.cancel("run")
    sqlite_store.place_hold("run", reason="audit")
    for each in sqlite_store.events("run"):
        if each.facts:
            assert each.facts.keys() <= get_type_hints(EVENT_TYPES[each.type].Facts).keys(), each.type
