"""However a run is damaged, its content can be erased. Holds still count, and `verify` still names it."""

import pytest

import firstcause
from tests.support.refunds import finished, long_run, one_by_one
from tests.support.story import refusal, said, started
from tests.support.tampering import body_of, named, sql

SECRET = "Zebedee"
OF_BAD = "WHERE run_id = 'bad'"
LOST_TAIL = f"DELETE FROM events {OF_BAD} AND seq > 2"
JUNK_FACTS = f"UPDATE events SET facts = :junk {OF_BAD} AND seq = 3"
JUNK_SNAPSHOT = f"UPDATE snapshots SET state = :junk {OF_BAD}"
DAMAGE_TO_THE_LOG = {
    "a body that looks erased": f"UPDATE bodies SET content = :erased WHERE {body_of('bad', 2)}",
    "an envelope": JUNK_FACTS,
    "every envelope": f"UPDATE events SET facts = :junk {OF_BAD}",
    "a lost event": f"DELETE FROM events {OF_BAD} AND seq = 2",
    "a lost start": f"DELETE FROM events {OF_BAD} AND seq = 1",
    "a lost tail": LOST_TAIL,
    "no events": f"DELETE FROM events {OF_BAD}",
}


def damage(store, statement):
    sql(store, statement, junk=b"{", erased=b"\x02" + SECRET.encode() * 9)


def long_and_finished():
    start, *rest = finished(SECRET)
    return [start, *(said(SECRET) for _ in range(40)), *rest]


def has_content(store):
    """An erased body is its form and a digest."""
    of_the_run = f"event_key >> 24 = {sql(store, f'SELECT run_no FROM runs {OF_BAD}')[0][0]}"
    erasure = "SELECT event_key FROM events WHERE type = 'run.erased'"
    parts = sql(
        store, f"SELECT content, restricted FROM bodies WHERE {of_the_run} AND event_key NOT IN ({erasure})"
    )
    return any(part[0] != 2 or len(part) != 33 for body in parts for part in body if part)


def ask_every_index(store):
    """Each must get past the damage. Gives the runs in which the secret is found."""
    store.first_causes(), store.usage(), list(store.runs(tool="lookup"))
    return sorted({hit.run_id for hit in store.search(SECRET)})


@pytest.mark.parametrize("events", [finished(SECRET), long_and_finished()], ids=["short", "long"])
@pytest.mark.parametrize("kind", DAMAGE_TO_THE_LOG)
def test_a_run_with_a_damaged_log_is_erased_and_stays_named(store, kind, events):
    store.append("bad", events)
    store.append("good", finished(SECRET))
    store.append("other", finished("Bob"))
    assert ask_every_index(store) == ["bad", "good"]
    damage(store, DAMAGE_TO_THE_LOG[kind])
    before = named(store.verify())
    result = store.erase(labels={"customer": SECRET}, reason="asked")
    assert (sorted(run.run_id for run in result.erased), result.spared) == (["bad", "good"], [])
    assert store.run("bad").erased and not has_content(store)
    assert ask_every_index(store) == []
    assert sql(store, "SELECT DISTINCT run_id FROM labels") == [("other",)]
    assert named(store.verify()) == before and before[0][:2] == ("log", "bad")
    assert store.erase("bad", reason="asked").already_erased == 1


@pytest.mark.parametrize("events", [finished(SECRET), long_and_finished()], ids=["short", "long"])
@pytest.mark.parametrize("column", ["id", "type", "tool_call_id"])
def test_so_is_one_whose_envelope_is_not_utf_8(sqlite_store, column, events):
    store = sqlite_store
    store.append("bad", events)
    store.append("good", finished(SECRET))
    assert ask_every_index(store) == ["bad", "good"]
    damage(store, f"UPDATE events SET {column} = CAST(x'ff' AS TEXT) {OF_BAD} AND seq = 3")
    before = named(store.verify())
    result = store.erase(labels={"customer": SECRET}, reason="asked")
    assert (sorted(run.run_id for run in result.erased), result.spared) == (["bad", "good"], [])
    assert not has_content(store) and ask_every_index(store) == []
    assert named(store.verify()) == before and before[0][:2] == ("log", "bad")


def test_a_run_with_a_damaged_snapshot_is_rebuilt_and_erased(store):
    store.append("bad", long_and_finished())
    damage(store, JUNK_SNAPSHOT)
    store.erase("bad", reason="asked")
    assert not has_content(store) and store.verify().ok


def test_an_open_run_that_a_rebuild_would_mend_is_spared(store):
    one_by_one(store, "bad", long_run())
    damage(store, JUNK_SNAPSHOT)
    assert refusal(store.erase, "bad", reason="asked").data == {"why": "open"}


@pytest.mark.parametrize("statement", [LOST_TAIL, JUNK_FACTS])
def test_an_open_run_that_can_never_be_cancelled_is_erased_by_name_with_its_children(store, statement):
    store.append("bad", finished(SECRET)[:4])
    store.append("child", finished(parent={"run_id": "bad"}))
    damage(store, statement)
    assert store.erase(labels={"customer": SECRET}, reason="asked").erased == []
    assert [run.run_id for run in store.erase("bad", reason="asked").erased] == ["bad", "child"]
    assert not has_content(store) and list(store.runs(ready=True)) == []


def test_it_is_spared_while_a_worker_holds_it(store):
    store.append("bad", finished(SECRET)[:3])
    with store.resume("bad"):
        damage(store, JUNK_FACTS)
        assert refusal(store.erase, "bad", reason="asked").data == {"why": "open"}


@pytest.mark.parametrize("statement", [LOST_TAIL, JUNK_FACTS])
@pytest.mark.parametrize("held_first", [True, False])
def test_a_hold_on_a_damaged_run_counts_until_it_is_lifted(store, statement, held_first):
    store.append("bad", finished(SECRET))
    steps = [lambda: store.hold("bad", reason="case 12"), lambda: damage(store, statement)]
    for step in steps if held_first else reversed(steps):
        step()
    assert refusal(store.erase, "bad", reason="asked").data == {"why": "legal_hold"}
    assert has_content(store)
    store.hold("bad", reason="closed", lift=True)
    if statement == LOST_TAIL:  # it loads again, and has lost its end
        store.cancel("bad")
    store.erase("bad", reason="asked")
    assert not has_content(store)


def test_a_hold_that_only_the_log_shows_counts_too(store):
    store.append("bad", finished(SECRET))
    store.hold("bad", reason="case 12")
    damage(store, JUNK_FACTS)
    damage(store, f"UPDATE runs SET legal_hold = FALSE {OF_BAD}")
    assert [run.why for run in store.erase("bad", reason="asked").spared] == ["legal_hold"]
    assert has_content(store)


def test_a_hold_does_not_let_a_run_go_on_that_has_lost_its_last_events(store, db):
    store.append("bad", finished(SECRET)[:4])
    damage(store, f"DELETE FROM events {OF_BAD} AND seq = 4")
    store.hold("bad", reason="case 12")
    with firstcause.open(db) as other:
        assert refusal(other.append, "bad", [started()]).code == "not_resumable"


@pytest.mark.parametrize("statement", [JUNK_FACTS, None], ids=["damaged log", "sound log"])
def test_a_hold_that_only_the_log_shows_covers_the_runs_below(store, statement):
    store.append("bad", finished(SECRET))
    store.append("child", finished(parent={"run_id": "bad"}))
    store.append("grandchild", finished(parent={"run_id": "child"}))
    store.hold("bad", reason="case 12")
    for each in filter(None, (statement, f"UPDATE runs SET legal_hold = FALSE {OF_BAD}")):
        damage(store, each)
    result = store.erase("bad", reason="asked")
    assert (result.erased, [run.why for run in result.spared]) == ([], ["legal_hold"] * 3)
    assert refusal(store.erase, "grandchild", reason="asked").data == {"why": "legal_hold"}
    store.hold("bad", reason="closed", lift=True)
    assert len(store.erase("bad", reason="asked").erased) == 3


def test_a_lifted_hold_of_its_source_does_not_hold_a_damaged_fork(store):
    *events, end = long_run(3)
    store.append("source", events[:5])
    store.hold("source", reason="case 12")
    store.append("source", [*events[5:], end])
    store.fork("source", 3, "bad")
    assert list(store.events("bad", type="hold.placed"))
    store.hold("source", reason="closed", lift=True)
    store.cancel("bad")
    damage(store, JUNK_FACTS)
    assert [run.run_id for run in store.erase("source", reason="asked").erased] == ["source", "bad"]
