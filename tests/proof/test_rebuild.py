import pytest

import firstcause
from firstcause.projections import snapshots
from tests.support.refunds import exported, restored
from tests.support.story import called, event, refusal, run_started, said, started
from tests.support.tampering import body_of, named, sql

LONG = "WHERE run_id = 'long'"
INDEX_OF_CAUSES = ("first_causes", "cause_counts", "run_counts")


def answers(store):
    runs = list(store.runs())
    return (
        runs,
        [(store.state(run.run_id), store.causes(run.run_id)) for run in runs],
        [store.call("long", f"c{step}") for step in range(15)],
        [run.run_id for run in store.runs(labels={"customer": "Long"})],
        store.first_causes(),
    )


def test_each_wrong_projection_is_found_and_mended(filled):
    before = answers(filled)
    for statement in (
        f"UPDATE runs SET status = 'failed' {LONG}",
        f"UPDATE runs SET seq = 3 {LONG}",
        f"UPDATE runs SET seq = 300 {LONG}",
        f"UPDATE runs SET salt = NULL {LONG}",
        f"UPDATE runs SET legal_hold = TRUE, parent_id = 'first' {LONG}",
        f"DELETE FROM runs {LONG}",
        f"UPDATE snapshots SET state = :junk {LONG}",
        f"UPDATE snapshots SET seq = 300 {LONG}",
        f"DELETE FROM snapshots {LONG}",
        f"DELETE FROM calls {LONG} AND step = 2",
        f"UPDATE calls SET fingerprint = 'other' {LONG} AND step = 2",
        f"UPDATE calls SET state = :junk {LONG} AND step = 2",
        f"DELETE FROM labels {LONG}",
        f"UPDATE labels SET digest = :junk {LONG}",
    ):
        sql(filled, statement, junk=b"[1]")
        assert [place[:2] for place in named(filled.verify())] == [("projection", "long")], statement
        result = filled.rebuild()
        assert (result.runs, result.mended, result.problems) == (3, 1, []), statement
        assert filled.verify().ok and answers(filled) == before, statement


def test_a_wrong_index_of_causes_is_found_and_mended(filled):
    for run_id, at in (("lost", "2026-05-01T10:00:30Z"), ("lost long ago", "1969-05-01T10:00:30Z")):
        filled.append(run_id, [run_started(), {**event("run.failed", error={"code": "denied"}), "at": at}])
    other = filled.acting_as("other", "test")
    other.append("lost", [run_started(), event("run.failed")])

    def index():
        answered = [(store.first_causes(), store.cause_chart()) for store in (filled, other)]
        return answered, [set(sql(filled, f"SELECT * FROM {table}")) for table in INDEX_OF_CAUSES]

    before, mine = index(), "WHERE tenant = 'default'"
    assert filled.verify().ok and not filled.rebuild().recounted and index() == before
    for statement, run_id in (
        (f"DELETE FROM cause_counts {mine}", None),
        (f"DELETE FROM run_counts {mine} AND span = 60000000", None),
        (f"UPDATE cause_counts SET runs = runs + 1 {mine}", None),
        ("INSERT INTO run_counts VALUES ('default', 60000000, 0, '', 1, 1)", None),
        (f"DELETE FROM first_causes {mine} AND run_id = 'lost'", "lost"),
        (f"UPDATE first_causes SET action = 'stop' {mine} AND run_id = 'lost'", "lost"),
        (f"UPDATE first_causes SET recovered = TRUE {mine} AND run_id = 'lost'", "lost"),
        (f"UPDATE first_causes SET run_no = 999 {LONG}", "long"),
    ):
        sql(filled, statement)
        assert named(filled.verify())[0] == ("projection", run_id, None), statement
        assert other.verify().ok and filled.rebuild().recounted, statement
        assert filled.verify().ok and index() == before and filled.verify().ok, statement


def test_text_that_cannot_be_read_in_the_index_of_causes_is_found_and_mended(filled_sqlite):
    store = filled_sqlite
    for change in ("first_causes SET agent", "cause_counts SET category"):
        store.first_causes()
        sql(store, f"UPDATE {change} = CAST(x'ff00' AS TEXT)")
        assert not store.verify().ok and store.rebuild().recounted and store.verify().ok


def test_every_projection_comes_back_after_its_rows_were_deleted(filled, db):
    filled.erase("first", reason="asked")
    before, fed = answers(filled), list(filled.tail(follow=False))
    tables = ("runs", "snapshots", "calls", "labels", *INDEX_OF_CAUSES)
    sql(filled, *(f"DELETE FROM {table}" for table in tables))
    assert filled.rebuild().mended == 3
    assert answers(filled) == before and list(filled.tail(follow=False)) == fed
    with firstcause.open(db) as other:
        # The run's key is back too, or the repeat of a write would not be recognised.
        other.append("long", [called("refund", "again", {"order": 3})])
        assert refusal(other.append, "long", [started("again")]).code == "decision_required"
    assert filled.verify().ok


def test_a_snapshot_that_is_missing_or_of_another_version_is_made_again(filled):
    for statements in (["UPDATE snapshots SET version = 1"], ["DELETE FROM snapshots", "DELETE FROM calls"]):
        sql(filled, *statements)
        assert filled.rebuild().mended == 0
        assert sql(filled, f"SELECT version FROM snapshots {LONG}") == [(snapshots.VERSION,)]


def test_a_worker_keeps_its_run_through_a_rebuild(filled):
    with filled.resume("long") as run:
        assert filled.rebuild().mended == 0
        assert filled.run("long").held
        filled.append("long", [called("refund", "again", {"order": 3})], epoch=run.epoch)
        assert refusal(filled.append, "long", [started("again")], epoch=run.epoch).code == "decision_required"
    assert filled.verify().ok


@pytest.mark.parametrize(
    "statement",
    [f"DELETE FROM events {LONG} AND seq > 40", f"DELETE FROM bodies WHERE {body_of('long', 41)}"],
)
def test_a_rebuild_does_not_cover_up_a_damaged_log(filled, statement):
    sql(filled, statement)
    result = filled.rebuild()
    assert (result.runs, named(result)) == (2, [("log", "long", 41)])
    assert named(filled.verify()) == [("log", "long", 41)]


def test_a_restored_run_awaits_adoption_whatever_happens_to_its_row(sqlite_store, target, tmp_path):
    sqlite_store.append("open", [run_started(), said()])
    restored(target, exported(sqlite_store, tmp_path / "export"))
    for statement in ("UPDATE runs SET needs_adoption = FALSE", "DELETE FROM runs"):
        sql(target, statement)
        assert not target.verify().ok
        target.rebuild()
        assert refusal(target.resume, "open").code == "not_resumable"
    target.adopt("open", reason="the old host is off")
    sql(target, "DELETE FROM runs")
    target.rebuild()
    assert target.resume("open").epoch == 1
