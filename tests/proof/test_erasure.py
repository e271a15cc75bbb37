import random
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from firstcause import verify_export
from firstcause.api.local import erasures
from firstcause.eventstore import scrub
from tests.support.refunds import STACK, exported, finished, restored
from tests.support.story import called, event, failed, refusal, run_started, said, started, succeeded
from tests.support.tampering import PER_RUN_TABLES, named, records, set_content, sql

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"
SECRET = "Zebedee"


def child_of(run_id):
    return {"parent": {"run_id": run_id}}


def ids(runs):
    return [run.run_id for run in runs]


def erased(store):
    return ids(run for run in store.runs() if run.erased)


def files_of(store):
    """Read by another process: closing a file here would drop SQLite's locks on it."""
    read = (
        "import sys; [sys.stdout.buffer.write(open(sys.argv[1] + end, 'rb').read()) for end in ('', '-wal')]"
    )
    return subprocess.check_output([sys.executable, "-S", "-c", read, store.database.path])


def test_nothing_that_was_said_is_left_in_any_table(store):
    text = f"{SECRET} said so"
    store.append("run", finished(SECRET)[:-1])
    for each in (
        called("wire", "c2", {"to": text}),
        event("approval.requested", call="c2", reason=text),
        event("decision.recorded", call="c2", decision="supply", result=text, reason=text),
        event("model.requested", params={"user": text}, context=text),
        event("model.failed", error={"code": text, "body": text}, partial=text),
        event("x.note", text=text),
        event("run.cancelled", reason=text),
        event("run.failed", stop_reason=text, error={"message": text}),
    ):
        store.append("run", [each])
    [cause] = store.first_causes()
    salts = [each.content[1:17] for each in records(store, "run")]
    store.erase("run", reason="asked")
    store.append("run", [said(text), failed(error={"message": text, "stack": text})])
    cells = [
        cell
        for table in (*PER_RUN_TABLES, "cause_counts")
        for row in sql(store, f"SELECT * FROM {table}")
        for cell in row
    ]
    left = b"".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells)
    assert [
        each for each in (SECRET.encode(), STACK.encode(), cause.fingerprint.encode(), *salts) if each in left
    ] == []
    assert sql(store, "SELECT * FROM labels") == []
    assert [each.type for each in store.events("run", restricted=True) if each.data][0] == "run.erased"
    assert store.verify().ok
    assert [group.runs for group in store.first_causes()] == [1] and store.verify().ok


def test_an_erasure_is_recorded_and_everything_goes_on_working(filled, target, tmp_path):
    filled.append(
        "run",
        [
            *(run_started(), said(), called("lookup", "c1", {"order": "ORD-4411"}), started("c1")),
            failed(call="c1", error={"code": "missing_evidence", "message": "no order ORD-4411"}),
            *(called("refund", "c2", {"order": "ORD-4411"}), started("c2")),
            failed(call="c2", error={"code": "bad_argument", "message": "no order ORD-4411"}),
            event("run.failed"),
        ],
    )

    def tree(store):
        causes = store.causes("run")
        return causes.first_cause, [
            (e.event_id, e.role, e.caused_by, e.recovered, e.category) for e in causes.errors
        ]

    causes, state, hashes = tree(filled), filled.state("run"), [each.hash for each in filled.events("run")]
    assert [role for _, role, *_ in causes[1]] == ["root", "cascade", "cascade"]
    result = filled.erase("run", reason=f"ticket 7, key {KEY}", actor="dana")
    assert (ids(result.erased), result.warning, erased(filled)) == (["run"], None, ["run"])
    *envelopes, record = filled.events("run", exact=True)
    assert [each.hash for each in envelopes] == hashes and all(each.erased for each in envelopes)
    assert (record.type, record.actor, record.data["reason"]) == (
        "run.erased",
        "dana",
        "ticket 7, key [redacted]",
    )
    export = exported(filled, tmp_path / "export")
    assert verify_export(export).ok and restored(target, export)[1] == []
    for store in (filled, target):
        assert store.rebuild().mended == 0 and store.verify().ok
        assert tree(store) == causes
        assert store.state("run") == state.model_copy(update={"erased": True, "seq": state.seq + 1})
        assert refusal(store.resume, "run").code == "not_resumable"
    again = filled.erase("run", reason="again")
    assert (again.erased, again.already_erased, filled.run("run").seq) == ([], 1, record.seq)


def test_descendants_go_too_but_for_those_held_or_open(store):
    for run_id, parent in {"top": "child", "child": "top", "grandchild": "child", "held": "top"}.items():
        store.append(run_id, finished(**child_of(parent)))
    store.append("below held", finished(**child_of("held")))
    store.append("open", finished(**child_of("child"))[:2])
    store.append("below open", finished(**child_of("open")))
    store.acting_as("other", "test").append("stranger", finished(**child_of("top")))
    store.hold("held", reason="case 12")
    result = store.erase("top", reason="asked")
    assert ids(result.erased) == erased(store) == ["top", "child", "grandchild"]
    assert {run.run_id: run.why for run in result.spared} == {
        **dict.fromkeys(("held", "below held"), "legal_hold"),
        **dict.fromkeys(("open", "below open"), "open"),
    }
    for run_id in ("held", "below held", "open"):
        assert refusal(store.erase, run_id, reason="asked").code == "not_erasable"
    assert ids(store.erase("below open", reason="asked").erased) == ["below open"]
    store.hold("held", reason="closed", lift=True)
    store.cancel("open")
    assert sorted(ids(store.erase("top", reason="asked").erased)) == ["below held", "held", "open"]
    assert erased(store.acting_as("other", "test")) == []


def test_a_hold_is_recorded_once_with_who_and_why(filled):
    for lift in (True, False, False, True, True):
        assert filled.hold("first", reason="case 12", actor="dana", lift=lift).legal_hold is not lift
    assert [(each.type, each.data) for each in filled.events(actor="dana")] == [
        (kind, {"actor": "dana", "reason": "case 12"}) for kind in ("hold.placed", "hold.lifted")
    ]


def test_by_label_and_by_age_with_a_dry_run_first(filled):
    filled.append("child", finished("Other", **child_of("first")))
    filled.observe("imported", finished("Ada", mode="observed")[:2])
    filled.append("open", finished("Ada")[:2])
    plan = filled.erase(labels={"customer": "Ada"}, reason="asked", dry_run=True)
    assert (ids(plan.erased), ids(plan.spared), erased(filled)) == (
        ["first", "child", "imported"],
        ["open"],
        [],
    )
    assert filled.erase(labels={"customer": "Ada"}, reason="asked") == plan.model_copy(
        update={"dry_run": False}
    )

    filled.append("recent", finished())
    cutoff = datetime.now(UTC)
    filled.append("recent", [event("x.note")])
    assert filled.erase(before=cutoff, labels={"customer": "Nobody"}, reason="retention").erased == []
    result = filled.erase(before=cutoff, reason="retention")
    assert (ids(result.erased), ids(result.spared)) == (["second"], ["long", "open"])


def test_a_backup_or_a_lifted_hold_does_not_make_a_run_younger(filled):
    cutoff = datetime.now(UTC)
    assert STACK in "".join(filled.export(restricted=True))
    for lift in (False, True):
        filled.hold("first", reason="case 12", actor=KEY, lift=lift)
    filled.append("second", [event("x.note")])
    assert ids(filled.erase(before=cutoff, reason="retention").erased) == ["first"]
    assert KEY not in "".join(filled.export())


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"labels": {}},
        {"run_id": "first", "reason": " "},
        {"run_id": "first", "labels": {"a": 1}},
        {"label": {"a": 1}},
    ],
)
def test_an_unclear_request_erases_nothing(filled_sqlite, request_):
    assert refusal(filled_sqlite.erase, **{"reason": "asked", **request_}).code == "invalid_request"
    assert erased(filled_sqlite) == []


def test_a_hold_that_is_placed_after_the_plan_still_spares_its_runs(filled, monkeypatch):
    filled.append("child", finished("Ada", **child_of("first")))
    plan = erasures.Plan

    def plan_then_hold(*given):
        made = plan(*given)
        filled.hold("first", reason="case 12")
        return made

    monkeypatch.setattr(erasures, "Plan", plan_then_hold)
    assert sorted(ids(filled.erase(labels={"customer": "Ada"}, reason="asked").spared)) == ["child", "first"]
    assert erased(filled) == []


def test_a_hold_that_is_placed_during_an_erasure_spares_the_children_that_are_left(filled, monkeypatch):
    for name in ("older", "younger"):
        filled.append(name, finished("Ada", **child_of("first")))
    erase_together = erasures._Eraser._erase_together

    def erase_then_hold(*given):
        outcomes = erase_together(*given)
        filled.hold("first", reason="case 12")
        return outcomes

    monkeypatch.setattr(erasures, "_RUNS_A_TRANSACTION", 1)
    monkeypatch.setattr(erasures._Eraser, "_erase_together", erase_then_hold)
    assert sorted(ids(filled.erase("first", reason="asked").spared)) == ["first", "older"]
    assert erased(filled) == ["younger"]


def test_runs_share_transactions_of_a_bounded_size_and_every_index_stays_right(store, monkeypatch):
    monkeypatch.setattr(erasures, "_RUNS_A_TRANSACTION", 3)
    for number in range(7):
        store.append(f"run-{number}", finished(SECRET))
    store.append("kept", finished("Bob"))
    assert len({hit.run_id for hit in store.search(SECRET)}) == 7
    store.first_causes(), store.usage(by="agent")
    sizes, forget = [], erasures.upkeep.forget
    monkeypatch.setattr(
        erasures.upkeep, "forget", lambda *given: (sizes.append(len(given[2])), forget(*given))
    )
    assert len(store.erase(labels={"customer": SECRET}, reason="asked").erased) == 7
    with store.database.reading() as connection:
        assert sizes == ([1] * 7 if store.database.is_sharded(connection) else [3, 3, 1])
    assert list(store.search(SECRET)) == [] and {hit.run_id for hit in store.search("Bob")} == {"kept"}
    assert len(sql(store, "SELECT * FROM labels")) == 1 and store.verify().ok


def test_no_export_brings_erased_content_back_and_a_later_one_erases_a_copy(filled_sqlite, target, tmp_path):
    older = exported(filled_sqlite, tmp_path / "older", restricted=True)
    restored(target, older)
    filled_sqlite.erase("first", reason="asked")
    assert restored(target, exported(filled_sqlite, tmp_path / "later"))[1] == []
    for store in (filled_sqlite, target):
        assert restored(store, older)[1] == []
        assert "Ada" not in "".join(store.export(restricted=True)) and STACK not in "".join(
            store.export("first", restricted=True)
        )
        assert list(store.runs(labels={"customer": "Ada"})) == [] and store.verify().ok


def test_a_damaged_run_can_be_erased_and_stays_named(filled_sqlite):
    set_content(filled_sqlite, "first", 2, b"\x09" + SECRET.encode())
    filled_sqlite.erase("first", reason="asked")
    assert SECRET.encode() not in files_of(filled_sqlite)
    assert named(filled_sqlite.verify()) == [("log", "first", 2)]


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM events WHERE run_id = 'bad' AND seq > 2",
        "UPDATE events SET facts = :junk WHERE run_id = 'bad'",
    ],
)
def test_an_unfinished_run_that_cannot_be_loaded_is_erased_only_by_name(store, damage):
    for run_id in ("older", "bad", "newer"):
        store.append(run_id, finished(SECRET))
    sql(store, damage, junk=b"{")
    sql(store, "UPDATE runs SET needs_person = TRUE WHERE run_id = 'bad'")
    result = store.erase(labels={"customer": SECRET}, reason="asked")
    assert sorted(ids(result.erased)) == sorted(erased(store)) == ["newer", "older"]
    assert [(run.run_id, run.why) for run in result.spared] == [("bad", "damaged")]
    assert sql(store, "SELECT DISTINCT run_id FROM labels") == [("bad",)]
    assert ids(store.erase("bad", reason="asked").erased) == ["bad"]


def test_a_young_damaged_run_does_not_stop_an_erasure_by_age(store):
    store.append("old", finished("Ada"))
    store.append("young", finished("Bob")[:1])
    between = datetime.now(UTC)
    store.append("young", finished("Bob")[1:])
    set_content(store, "young", 2, b"\x09")
    assert ids(store.erase(before=between, reason="retention").erased) == erased(store) == ["old"]


def test_the_text_is_gone_from_a_sqlite_file_while_another_connection_is_open(sqlite_store):
    store, chance = sqlite_store, random.Random(1)
    for number in range(60):
        store.observe(f"run-{number}", [run_started(mode="observed", labels={"group": number % 2})])
    # Rows of mixed sizes, written in no order, make SQLite move them between pages.
    for _ in range(500):
        texts = [chance.randbytes(chance.choice([5, 15, 25, 300, 1500])).hex() for _ in range(5)]
        store.observe(f"run-{chance.randrange(60)}", [succeeded(result=text) for text in texts])
    other = sqlite3.connect(store.database.path)
    other.execute("SELECT count(*) FROM bodies").fetchall()
    for group in (0, 1):
        runs = store.runs(labels={"group": group})
        stored = [each.content[1:60] for run in runs for each in records(store, run.run_id)]
        assert stored[0] in files_of(store)
        assert store.erase(labels={"group": group}, reason="asked").warning is None
        files = files_of(store)
        assert [each for each in stored if each in files] == []
    other.close()


@pytest.mark.parametrize("by", ["label", "age"])
def test_a_reader_that_keeps_the_text_in_the_file_is_reported(filled_sqlite, monkeypatch, by):
    chosen = {"labels": {"customer": "Ada"}} if by == "label" else {"before": datetime.now(UTC)}
    monkeypatch.setattr(scrub, "_WAIT_MS", 10)
    reader = sqlite3.connect(filled_sqlite.database.path, isolation_level=None)
    reader.execute("BEGIN")
    reader.execute("SELECT count(*) FROM bodies").fetchall()
    warning = filled_sqlite.erase(**chosen, reason="asked").warning
    assert "in the middle of a read" in warning and b"I am Ada" in files_of(filled_sqlite)
    reader.close()
    assert filled_sqlite.erase(**chosen, reason="asked").warning is None
    assert b"I am Ada" not in files_of(filled_sqlite)
