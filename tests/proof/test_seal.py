import hashlib
import io
import random

import pytest

import firstcause
from firstcause import verify_export
from firstcause.eventstore import clock
from firstcause.eventstore.records import Record
from firstcause.projections.proof import seals
from firstcause.projections.proof.heads import Head
from firstcause.projections.proof.seals import SealCheck, make_seal
from tests.support.refunds import exported, finished, restored
from tests.support.story import refusal, run_started, said
from tests.support.tampering import cut_tail, delete_run, named, rewrite

AN_HOUR = 3600 * 10**6


@pytest.fixture(params=["listed", "summed up"])
def seal(request, filled):
    """A seal that lists its runs, and one that holds them as a large store's does."""
    if request.param == "summed up":
        request.getfixturevalue("summed_up")
    sealed = filled.seal()
    assert (sealed.runs, sealed.events, len(sealed.heads)) == (3, 66, 3 * (request.param == "listed"))
    return sealed


def test_a_cut_tail_a_deleted_run_and_a_rewrite_pass_alone_and_fail_with_the_seal(filled, seal, tmp_path):
    delete_run(filled, "first")
    cut_tail(filled, "long", keep=40)
    filled.append("second", [said("later")])
    rewrite(filled, "second", 2, {"role": "user", "content": "I never asked"})
    export = exported(filled, tmp_path / "export")
    assert filled.verify().ok and verify_export(export).ok
    for result in (filled.verify(seal), verify_export(export, seal)):
        assert sorted(named(result)) == [("seal", "first", 1), ("seal", "long", 41), ("seal", "second", 9)]


def test_later_appends_new_runs_and_recorded_erasures_pass(filled, seal, target, tmp_path):
    filled.append("long", [said("later")])
    filled.append("new", finished())
    filled.erase("first", reason="asked")
    export = exported(filled, tmp_path / "export")
    restored(target, export)
    for result in (filled.verify(seal), verify_export(export, seal), target.verify(seal)):
        assert (result.problems, result.runs, result.erased_runs) == ([], 4, 1)


@pytest.fixture
def summed_up(monkeypatch):
    monkeypatch.setattr(seals, "LISTED_RUNS", 0)


def both_checks(store, seal, folder):
    """What the store and its export each say against the seal."""
    return named(store.verify(seal)), named(verify_export(exported(store, folder / "export"), seal))


def test_a_summed_up_run_passes_after_a_writer_with_a_slow_clock(filled, summed_up, monkeypatch, tmp_path):
    seal = filled.seal()
    monkeypatch.setattr(clock, "now", lambda: clock.to_micros(seal.sealed_at) - AN_HOUR)
    filled.append("long", [said("later")])
    assert both_checks(filled, seal, tmp_path) == ([], [])
    rewrite(filled, "long", 2, {"role": "user", "content": "I never asked"})
    assert both_checks(filled, seal, tmp_path) == ([("seal", "long", 48)],) * 2


def test_summed_up_runs_pass_in_a_store_that_had_older_ones(filled_sqlite, summed_up, monkeypatch, tmp_path):
    seal = filled_sqlite.seal()
    monkeypatch.setattr(clock, "now", lambda: clock.to_micros(seal.sealed_at) - AN_HOUR)
    with firstcause.open(tmp_path / "merged.db") as merged:
        merged.append("older", finished())
        restored(merged, exported(filled_sqlite, tmp_path / "moved"))
        assert both_checks(merged, seal, tmp_path) == ([], [])
        delete_run(merged, "long")
        assert both_checks(merged, seal, tmp_path) == ([("seal", "long", 1)],) * 2


def test_a_copy_that_was_sealed_passes_once_it_has_caught_up(sqlite_store, summed_up, tmp_path):
    run_ids = [f"run-{n}" for n in range(250)]
    for run_id in run_ids:
        sqlite_store.append(run_id, [run_started()])
    with firstcause.open(tmp_path / "copy.db") as copy:
        restored(copy, exported(sqlite_store, tmp_path / "monday"))
        for run_id in run_ids:
            sqlite_store.append(run_id, [said()])
        seal = copy.seal()
        restored(copy, exported(sqlite_store, tmp_path / "tuesday"))
        assert copy.seal().events == 2 * seal.events
        assert both_checks(copy, seal, tmp_path) == ([], [])


def test_a_seal_of_some_runs_checks_an_export_of_them(filled_sqlite, tmp_path):
    export = exported(filled_sqlite, tmp_path / "export", "second")
    assert verify_export(export, filled_sqlite.seal("second")).ok
    assert [each.run_id for each in verify_export(export, filled_sqlite.seal()).problems] == ["first", "long"]
    assert refusal(filled_sqlite.seal, "second", "unknown").code == "not_found"


def test_a_good_copy_in_a_file_does_not_cover_for_a_rewritten_one(filled_sqlite, tmp_path):
    seal, good = filled_sqlite.seal("first"), "".join(filled_sqlite.export("first"))
    rewrite(filled_sqlite, "first", 2, {"role": "user", "content": "I never asked"})
    bad = "".join(filled_sqlite.export("first"))
    for text in (good + bad, bad + good):
        (tmp_path / "export").write_text(text)
        assert named(verify_export(tmp_path / "export", seal)) == [("seal", "first", 1)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_seal_reads_the_same_however_it_was_saved(filled_sqlite, tmp_path, encoding):
    path = tmp_path / "seal.json"
    path.write_text(f"\n{filled_sqlite.seal().model_dump_json(indent=2)}\n", encoding, newline="\r\n")
    assert filled_sqlite.verify(path).ok
    delete_run(filled_sqlite, "first")
    assert named(filled_sqlite.verify(path)) == [("seal", "first", 1)]


def test_what_is_not_this_tenants_whole_seal_is_refused(filled_sqlite, tmp_path):
    path, seal = tmp_path / "seal.json", filled_sqlite.seal()
    assert "cannot be read" in refusal(filled_sqlite.verify, path).detail
    shortened = seal.model_copy(update={"heads": seal.heads[1:]}).model_dump_json()
    for text in ("", "{}", "[]", seal.model_dump_json()[:-20], shortened):
        path.write_text(text)
        assert "not a seal" in refusal(filled_sqlite.verify, path).detail
    assert "tenant default" in refusal(filled_sqlite.acting_as("other", "test").verify, seal).detail


def heads(count, prefix="run"):
    return [Head(f"{prefix}-{n}", 1, hashlib.sha256(f"{prefix}{n}".encode()).digest()) for n in range(count)]


def seal_of(some):
    return make_seal("default", some, AN_HOUR)


def problems(seal, some):
    check = SealCheck(seal, io.BytesIO())
    for head in some:
        check.see(
            Record("default", head.run_id, 1, "e", "run.started", 1, *[None] * 5, 0, None, hash=head.hash)
        )
    by_id = {head.run_id: head for head in some}
    return list(check.problems(lambda heads: [by_id[each.run_id] for each in heads if each.run_id in by_id]))


def test_a_large_stores_seal_grows_by_eleven_bytes_a_run_and_still_names_the_bad_runs():
    many = heads(6000)
    seal = seal_of(many)
    assert len(seal.model_dump_json()) < 95_000 + 11 * len(many)
    assert problems(seal, many) == []
    bad = {head.run_id for head in many[::100]}
    rewritten = [head._replace(hash=bytes(32)) if head.run_id in bad else head for head in many]
    assert {problem.run_id for problem in problems(seal, rewritten)} == bad
    assert "more runs differ" in problems(seal, many[:3000])[-1].detail


def test_old_runs_that_are_restored_after_a_seal_pass():
    many = heads(1000)
    assert problems(seal_of(many), many[::-1] + heads(1000, "restored")) == []


def test_runs_pass_behind_any_number_of_older_ones_and_a_bad_one_is_still_named():
    many, older = heads(1000), heads(1000, "older")
    assert problems(seal_of(many), older + many + heads(1000, "restored")) == []
    assert [each.run_id for each in problems(seal_of(many), older + many[:-1])] == ["run-999"]


def test_the_digest_decides_and_not_the_cells_that_name_runs():
    many = heads(600)
    seal, forged = seal_of(many), [*many[:-1], many[-1]._replace(hash=bytes(32))]
    rest = seal_of(forged).rest.model_copy(update={"digest": seal.rest.digest})
    [problem] = problems(seal.model_copy(update={"rest": rest}), forged)
    assert "digest" in problem.detail


def test_runs_pass_in_any_order_among_any_number_of_others():
    many = heads(2000)
    mixed = random.Random(0).sample(many + heads(2000, "other"), 4000)
    assert problems(seal_of(many), mixed) == []
    mixed.remove(many[-1])
    assert [each.run_id for each in problems(seal_of(many), mixed)] == ["run-1999"]


def test_an_event_that_shares_a_mark_neither_fails_the_check_nor_stands_in_for_a_run():
    many = heads(600)
    twin = many[-1]._replace(hash=many[-1].hash[:8] + bytes(24))
    assert problems(seal_of(many), [*many, twin._replace(run_id="other")]) == []
    assert [each.run_id for each in problems(seal_of(many), [*many[:-1], twin])] == ["run-599"]


def test_a_seal_whose_marks_were_damaged_is_refused(filled_sqlite, summed_up, tmp_path):
    path, seal = tmp_path / "seal.json", filled_sqlite.seal()
    for marks in (seal.rest.marks[:-4], "é" + seal.rest.marks[1:]):
        path.write_text(seal.model_dump_json().replace(seal.rest.marks, marks), "utf-8")
        assert "not a seal" in refusal(filled_sqlite.verify, path).detail


def test_any_number_of_runs_pass_after_a_host_with_a_slow_clock(
    sqlite_store, summed_up, monkeypatch, tmp_path
):
    for number in range(400):
        sqlite_store.append(f"run-{number}", run_started(mode="observed", labels={"half": number % 2}))
    seal = sqlite_store.seal()
    monkeypatch.setattr(clock, "now", lambda: clock.to_micros(seal.sealed_at) - AN_HOUR)
    for number in range(400):
        sqlite_store.append(f"run-{number}", said())
    sqlite_store.erase(labels={"half": 0}, reason="retention")
    assert both_checks(sqlite_store, seal, tmp_path) == ([], [])
