import asyncio
from datetime import UTC, datetime

import firstcause
from tests.support import cli
from tests.support.story import event, refusal, run_started

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"


def labelled(store, **labels):
    return [run.run_id for run in store.runs(labels=labels)]


def test_a_later_label_finds_a_run_that_has_ended_and_replaces_none(store):
    store.append("a", [run_started(labels={"order": "A-1"}), event("run.completed")])
    store.append("b", run_started())
    for _ in range(2):
        store.label("a", {"order": "A-2", "tier": 1})
    store.append("a", [event("run.labelled", labels={"order": "A-1"}) for _ in range(2)])
    assert labelled(store, order="A-1") == labelled(store, order="A-2", tier="1") == ["a"]
    assert store.state("a").status == "completed"
    assert store.verify().ok and store.rebuild().mended == 0
    assert labelled(store, order="A-2") == ["a"]


def test_a_worker_labels_the_run_that_it_holds_and_goes_on(store, db):
    async def later():
        async with await firstcause.open_async(db) as other, other.start("b", message="Hi") as run:
            await run.label({"order": "A-1"})
            await other.label("b", {"team": "billing"})

    with store.start("a", message="Hi") as run:
        run.label({"order": "A-1"})
        store.label("a", {"team": "billing"})
        assert run.loop(lambda messages: "Hello") == "Hello"
    asyncio.run(later())
    assert labelled(store, order="A-1", team="billing") == ["a", "b"]


def test_erasure_goes_by_a_later_label_and_leaves_none(store):
    store.append("a", [run_started(), event("run.completed")])
    ended = datetime.now(UTC)
    store.label("a", {"customer": "c-42"})
    assert len(store.erase(labels={"customer": "c-42"}, before=ended, reason="asked").erased) == 1
    store.label("a", {"customer": "c-42"})
    assert labelled(store, customer="c-42") == []
    assert store.verify().ok


def test_a_restored_run_has_its_later_labels(sqlite_store, tmp_path):
    sqlite_store.append("a", run_started())
    sqlite_store.label("a", {"order": "A-1"})
    with firstcause.open(str(tmp_path / "copy.db")) as copy:
        copy.restore(sqlite_store.export("a"))
        assert labelled(copy, order="A-1") == ["a"]


def test_bad_labels_are_refused_by_name(store):
    store.append("a", run_started())
    assert refusal(store.label, "missing", {"order": "A-1"}).code == "not_found"
    for labels in ({}, {"": "x"}, {"order": ["A-1"]}, "order=A-1"):
        assert "labels" in refusal(store.label, "a", labels).detail


def test_the_command_labels_a_run_and_prints_no_credential(store, db):
    store.append("a", run_started())
    ran = cli.run("label", "a", "order=A=1", f"key={KEY}", "--db", db)
    assert "labelled: order=A=1, key=[redacted]" in ran.out
    assert labelled(store, order="A=1") == ["a"]
    assert "KEY=VALUE" in cli.run("label", "a", "order", "--db", db).err
