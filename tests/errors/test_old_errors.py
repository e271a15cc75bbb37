"""An error that release 0.1.0 stored loses the secrets of its run's arguments. It wrote these stores."""

import sqlite3
from contextlib import closing

import pytest

import firstcause
from firstcause.eventstore import bodies, codec
from firstcause.projections.secrets import old_errors
from tests.errors.test_early_errors import MASKED, SECRET, views
from tests.support import tampering
from tests.support.cli import run
from tests.support.console import Person
from tests.support.releases import RELEASES, unmigrated, unpack
from tests.support.service import Service
from tests.support.story import called, failed, refusal, run_started

pytestmark = pytest.mark.undistributed


@pytest.fixture
def stores(tmp_path):
    return unpack(RELEASES[0] / "quoting.tar.xz", tmp_path)


@pytest.fixture
def upgraded(stores):
    with firstcause.open(stores / "sqlite/store.db") as store:
        yield store


def error_in(store, run_id):
    return next(store.events(run_id, type="tool.failed", exact=True)).data["error"]


def assert_masked_and_whole(store, folder):
    quoting = [each.run_id for each in store.runs() if each.run_id != "unnamed"]
    assert len(quoting) == 7
    for run_id in quoting:
        assert MASKED["message"] in str(list(store.events(run_id))), run_id
        assert SECRET not in views(store, run_id), run_id
    assert "guarded" in [hit.run_id for hit in store.search("cannot bind")]
    assert store.verify(folder / "seal.json").problems == []


def test_after_the_migration_it_is_in_no_view_and_no_hash_has_changed(stores, backend, request):
    db = unmigrated(stores / backend, request)
    assert run("migrate", "--db", db).status == 0
    with firstcause.open(db) as store:
        assert_masked_and_whole(store, stores / backend)
        assert store.rebuild().mended == 0


def test_after_a_restore_it_is_in_no_view(stores, db):
    assert run("import", str(stores / "sqlite/export.jsonl"), "--db", db).status == 0
    with firstcause.open(db) as store:
        assert_masked_and_whole(store, stores / "sqlite")


def test_an_auditor_sees_it_on_no_page_and_in_no_export(stores):
    with Service(str(stores / "sqlite/store.db")) as service:
        auditor, person = service.open("auditor", "default"), Person(service.url)
        assert SECRET not in views(auditor, "seen") + str([*auditor.export(), auditor.transcript("seen")])
        person.sign_in(service.token("auditor", "default"))
        page = person.get("/ui/run?id=seen").source
        assert ("cannot bind with" in page, SECRET in page) == (True, False)


@pytest.mark.parametrize("act", ["removed", "reworded"])
def test_verify_finds_a_masked_copy_that_was_changed_and_rebuild_mends_it(upgraded, act):
    record = next(each for each in tampering.records(upgraded, "guarded") if each.type == "tool.failed")
    forged = bodies.with_masked_copy(record.content, codec.dumps({"error": {"message": "all is well"}}))
    content = bodies.as_written(record.content) if act == "removed" else forged
    tampering.set_content(upgraded, "guarded", record.seq, content)
    [problem] = upgraded.verify().problems
    assert "masked copy" in problem.detail
    assert refusal(upgraded.fork, "guarded", None, "f").code == "incompatible_store"
    assert (upgraded.rebuild().mended, error_in(upgraded, "guarded")) == (1, MASKED)


def test_a_fork_has_it_as_it_is_shown_and_an_erasure_takes_the_copy(upgraded, stores):
    upgraded.fork("guarded", None, "f")
    assert error_in(upgraded, "f") == MASKED
    upgraded.erase("seen", reason="asked")
    assert [each for each in tampering.records(upgraded, "seen") if b"cannot" in each.content] == []
    assert upgraded.verify(stores / "sqlite/seal.json").problems == []


def test_arguments_that_come_after_the_migration_fail_no_verify_and_count_in_a_rebuild(upgraded):
    upgraded.append("unnamed", called("lookup", arguments={"password": "marlinspike"}))
    assert upgraded.verify().ok
    upgraded.rebuild()
    assert error_in(upgraded, "unnamed") == {"message": "cannot bind with [redacted]"}
    assert upgraded.verify().ok


def test_a_part_that_two_secrets_share_leaves_nothing_of_the_second(upgraded):
    for call, password in (("c8", "marlin77"), ("c9", "marlinspike")):
        upgraded.append("unnamed", called("lookup", call, {"password": password}))
        assert upgraded.verify().ok
        upgraded.rebuild()
    assert error_in(upgraded, "unnamed") == {"message": "cannot bind with [redacted]"}
    assert upgraded.verify().ok


def test_a_damaged_body_does_not_hold_up_the_migration(stores):
    with closing(sqlite3.connect(stores / "sqlite/store.db")) as file, file:
        message = "SELECT event_key FROM events WHERE run_id = 'guarded' AND type = 'message.added'"
        file.execute(f"UPDATE bodies SET content = x'01' WHERE event_key = ({message})")
    with firstcause.open(stores / "sqlite/store.db") as store:
        assert error_in(store, "guarded") == MASKED
        assert [each.run_id for each in store.verify().problems if each.kind == "log"] == ["guarded"]


@pytest.fixture
def families(tmp_path):
    return unpack(RELEASES[0] / "children.tar.xz", tmp_path)


def assert_children_masked(store):
    assert store.verify().problems == []
    assert store.rebuild().mended == 0
    assert [error_in(store, each)["message"] for each in ("child", "grandchild")] == [MASKED["message"]] * 2


def test_a_childs_error_loses_the_secrets_of_the_calls_above_it(families, backend, request, monkeypatch):
    monkeypatch.setattr(old_errors, "_ERRORS_AT_ONCE", 1)
    db = unmigrated(families / backend, request)
    assert run("migrate", "--db", db).status == 0
    with firstcause.open(db) as store:
        assert SECRET not in views(store, "child") + views(store, "grandchild")
        assert_children_masked(store)


def test_a_restored_childs_error_loses_them_too(families, db):
    assert run("import", str(families / "sqlite/export.jsonl"), "--db", db).status == 0
    with firstcause.open(db) as store:
        assert SECRET not in views(store, "child") + views(store, "grandchild")
        assert_children_masked(store)


def test_a_child_restored_without_its_parent_loses_what_may_be_a_secret(families, store):
    with firstcause.open(families / "sqlite/store.db") as source:
        seq = next(source.events("child", type="tool.failed")).seq
        error = {"message": f"neither Tr0ub4dor3 nor {SECRET} works", "code": "E_AUTH42"}
        tampering.rewrite(source, "child", seq, {"error": error})
        child, parent = (list(source.export(run_id)) for run_id in ("child", "parent"))
    store.restore(child)
    assert error_in(store, "child") == error | {"message": f"neither [redacted] nor {SECRET} works"}
    assert store.verify().ok
    store.restore(parent)
    assert store.verify().ok
    store.rebuild()
    assert error_in(store, "child")["message"] == "neither [redacted] nor [redacted] works"
    assert store.verify().ok


def test_a_part_that_was_hidden_before_the_parent_came_leaves_nothing_of_its_secret(families, sqlite_store):
    with firstcause.open(families / "sqlite/store.db") as source:
        seq = next(source.events("child", type="tool.failed")).seq
        tampering.rewrite(source, "child", seq, {"error": {"message": f"cannot bind with {SECRET} today"}})
        source.append("child", called("lookup", "c9", {"password": f"{SECRET[:6]}77"}))
        child, parent = (list(source.export(run_id)) for run_id in ("child", "parent"))
    sqlite_store.restore(child)
    assert error_in(sqlite_store, "child")["message"] == "cannot bind with [redacted]ish today"
    sqlite_store.restore(parent)
    assert sqlite_store.verify().ok
    sqlite_store.rebuild()
    assert (error_in(sqlite_store, "child")["message"], sqlite_store.verify().ok) == (MASKED["message"], True)


def test_they_stay_masked_when_the_parent_is_erased_and_a_reworded_copy_is_still_found(families):
    with firstcause.open(families / "sqlite/store.db") as store:
        for record in tampering.records(store, "parent"):  # as where an erasure spares the children
            withheld = bodies.withheld(bodies.digest_of(record.content))
            tampering.set_content(store, "parent", record.seq, withheld.stored)
        assert [each for each in store.verify().problems if each.run_id != "parent"] == []
        store.rebuild()
        assert error_in(store, "grandchild")["message"] == MASKED["message"]
        record = next(each for each in tampering.records(store, "child") if each.type == "tool.failed")
        forged = bodies.with_masked_copy(record.content, codec.dumps({"error": {"message": "all is well"}}))
        tampering.set_content(store, "child", record.seq, forged)
        assert "child" in [each.run_id for each in store.verify().problems]


def test_an_error_of_this_release_is_not_taken_for_an_old_one(sqlite_store):
    sqlite_store.append("run", [run_started(mode="observed"), called("lookup"), failed()])
    errors = old_errors.OldErrors()
    for record in tampering.records(sqlite_store, "run"):
        errors.add(record)
    assert errors.records == {}
