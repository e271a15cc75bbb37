"""Stores that a release wrote. Never write them again: every later release must open them as they are."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import firstcause
from firstcause.eventstore.tables import REVISION
from tests.causes.test_across_runs import refuse_writes
from tests.storage.released import drive
from tests.support.cli import run
from tests.support.releases import RELEASES, unmigrated, unpack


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


@pytest.fixture
def paused(release, backend, tmp_path):
    """The folder of a store with paused runs: its seal, export, ledgers and expected answers."""
    return unpack(release / "paused.tar.xz", tmp_path) / backend


@pytest.fixture
def paused_db(paused, backend, request):
    db = unmigrated(paused, request)
    if backend == "postgres":
        assert run("migrate", "--db", db).status == 0
    return db


@pytest.mark.undistributed
def test_migrate_says_from_which_format_it_migrated(paused, request):
    db = unmigrated(paused, request)
    first, second = (" ".join(run("migrate", "--db", db).out.split()) for _ in range(2))
    assert first.endswith(f"was migrated from format 0001 to {REVISION}.")
    assert second.endswith(f"is up to date (format {REVISION}).")


def test_migrate_says_when_it_made_the_store(tmp_path):
    assert "was created" in " ".join(run("migrate", "--db", tmp_path / "new.db").out.split())
    told = json.loads(run("migrate", "--json", "--db", tmp_path / "other.db").out)
    assert (told["previous_format"], told["format"]) == (None, REVISION)


def assert_answers_as_the_release_did(store, paused):
    expected = json.loads((paused / "expected.json").read_text())
    hashes = {each.run_id: [event.hash for event in store.events(each.run_id)] for each in store.runs()}
    assert {each.run_id: [each.status, hashes[each.run_id]] for each in store.runs()} == expected["runs"]
    groups = [[g.tool, g.category, g.runs, g.recovered_runs, g.examples] for g in store.first_causes()]
    assert sorted(groups, key=str) == sorted(expected["first_causes"], key=str)
    assert sum(bucket.runs for bucket in store.cause_chart()) == len(expected["runs"])
    assert store.verify(paused / "seal.json").problems == []


@pytest.mark.undistributed
def test_its_file_or_dump_opens_whole_and_the_index_of_causes_catches_up(paused, paused_db):
    with firstcause.open(paused_db) as store:
        refuse_writes(store)
        assert_answers_as_the_release_did(store, paused)
    with firstcause.open(paused_db) as store:
        assert_answers_as_the_release_did(store, paused)
    assert run("verify", paused / "export.jsonl", "--seal", paused / "seal.json").status == 0


@pytest.mark.undistributed
def test_its_runs_fork_with_a_new_prompt_only_where_that_would_be_sent(paused_db):
    takes_one = set()
    with firstcause.open(paused_db) as store:
        for way in drive.WAYS:
            try:
                store.fork(f"refund_{way}-{next(iter(drive.PAUSES))}", 0, system="Be brief.")
                takes_one.add(way)
            except firstcause.Refused as refusal:
                assert "own instructions" in refusal.detail
    assert takes_one == {"plain", "phaseo"}


@pytest.mark.undistributed
@pytest.mark.parametrize("way", drive.WAYS)
def test_its_own_examples_finish_their_paused_runs_and_pay_once(release, paused, paused_db, way, tmp_path):
    def payments(how):
        ledger = paused / f"refund_{way}-{how}.jsonl"
        return len(ledger.read_text().splitlines()) if ledger.exists() else 0

    assert [payments(how) for how in drive.PAUSES] == [0, 0, 1]
    with firstcause.open(paused_db) as store:
        due = [todo.action for how in drive.PAUSES for todo in store.state(f"refund_{way}-{how}").next]
    assert due == ["await_decision", "query_receipt", "query_receipt"]
    example = unpack(release / "manual.tar.xz", tmp_path) / f"examples/refund_{way}.py"
    ran = subprocess.run(
        [sys.executable, drive.__file__, "finish", example],
        cwd=paused,
        env=os.environ | {"FIRSTCAUSE_DB": paused_db},
        capture_output=True,
        text=True,
    )
    assert ran.stdout.splitlines() == [
        f"run refund_{way}-{how} {verb} completed: Order A-1042 is refunded: 49.99 is on its way back."
        for how in drive.PAUSES
        for verb in ("is", "was already")
    ], ran.stderr
    assert [payments(how) for how in drive.PAUSES] == [1, 1, 1]
    with firstcause.open(paused_db) as store:
        assert store.verify(paused / "seal.json").problems == []
