import time
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import firstcause
from firstcause.recorder.store import Claim, LeaseTerms
from tests.support.story import (
    Story,
    answered,
    called,
    calls,
    decided,
    event,
    failed,
    receipt,
    refusal,
    requested,
    run_started,
    said,
    started,
    succeeded,
)


def claim(run, **fields):
    return run.store.claim(run.run_id, Claim(**fields)).epoch


def approval(call, decision="approve"):
    return {"tool_call_id": call, "decision": decision, "actor": "ops"}


def test_a_held_run_takes_intents_only_with_its_epoch(given):
    run = given(called("wire"), decided("approve"))
    epoch = claim(run)
    run.refuses(started(), "run_held").refuses(requested(), "run_held").refuses(
        started(), "stale_epoch", epoch + 1
    )
    assert refusal(claim, run).code == "run_held"
    run.then(started(), epoch=epoch).then(succeeded(), event("run.cancelled"))
    assert run.state.status == "cancelled"


def test_a_released_run_is_anyones(given):
    run = given()
    run.store.release("run", claim(run))
    run.store.heartbeat("run", 1)
    assert not run.store.run("run").held
    run.then(requested())
    assert claim(run) == 2


def test_a_lease_runs_out_unless_it_is_kept_up(given):
    run = given()
    claim(run, lease_s=0.01, worker="first")
    time.sleep(0.05)
    assert [(each.run_id, each.worker) for each in run.store.runs(abandoned=True)] == [("run", "first")]
    run.store.heartbeat("run", 1, 60)
    assert list(run.store.runs(abandoned=True)) == []
    assert refusal(claim, run).code == "run_held"


def test_the_loser_can_neither_keep_nor_release_the_winners_lease(given):
    run = given()
    first, _ = claim(run), claim(run, take_over=True)
    assert refusal(run.store.heartbeat, "run", first).code == "stale_epoch"
    run.store.release("run", first)
    assert run.store.run("run").held


def test_a_run_that_ends_lets_go_at_once(given):
    run = given()
    run.then(event("run.failed"), epoch=claim(run))
    assert claim(run) == 2


def test_of_the_losers_facts_only_side_effects_count(given):
    run = given(calls(("refund", "c1", None), ("refund", "c2", {"order": "B2"})))
    old = claim(run)
    run.then(started(), started("c2"), epoch=old)
    claim(run, take_over=True)
    run.refuses(requested(), "stale_epoch", old)
    run.then(answered(), receipt("not_applied"), event("run.completed"), succeeded("c2"), epoch=old)
    assert [each.late for each in run.events()[-5:]] == [False, True, True, True, True]
    assert (run.state.status, run.next, run.store.run("run").held) == (
        "running",
        [("query_receipt", "c1")],
        True,
    )
    assert run.then(receipt("applied"), epoch=old).next == [("call_model", 1)]


def test_the_losers_failure_does_not_settle_the_winners_attempt(given):
    run = given(called("refund"))
    old = claim(run)
    run.then(started(), epoch=old)
    run.then(receipt("not_applied"), started(), epoch=claim(run, take_over=True))
    assert run.then(failed("bad_argument"), epoch=old).next == [("query_receipt", "c1")]


def test_a_resent_start_never_grants_a_second_leave_to_write(given):
    run, start = given(called("refund")), started(id="start")
    old = claim(run)
    assert run.store.append("run", [start], epoch=old) == run.store.append("run", [start], epoch=old)
    new = claim(run, take_over=True)
    run.refuses(start, "stale_epoch", old).refuses(start, "outcome_unknown", new).refuses(start, "run_held")
    run.then(receipt("not_applied"), start, epoch=new).refuses(start, "outcome_unknown", new)
    assert [each.data["attempt"] for each in run.events("tool.started")] == [1, 2]
    run.then(succeeded()).refuses(start, "call_settled", new)


def test_without_an_epoch_two_senders_of_one_start_cannot_be_told_apart(given):
    given(called("refund"), started(id="start")).refuses(started(id="start"), "outcome_unknown")


def test_an_incomplete_set_of_decisions_stores_only_the_refusal(given):
    run = given(calls(("wire", "c1", None), ("wire", "c2", {"to": 2})))
    refused = refusal(claim, run, decisions=[approval("c1")], message="just do it")
    assert (refused.code, "c2" in refused.detail, "c1" in refused.detail) == (
        "decision_required",
        True,
        False,
    )
    [left] = run.events()[3:]
    assert (left.type, left.data["calls"]) == (
        "resume.refused",
        [{"step": 0, "tool_call_id": "c2", "name": "wire"}],
    )
    claim(run, decisions=[approval("c1"), approval("c2", "reject")])
    assert run.next == [("run_tool", "c1")]


@pytest.mark.parametrize("second", [approval("c1", "reject"), approval("c9")])
def test_a_set_that_contradicts_itself_or_names_no_call_stores_nothing(given, second):
    run = given(called("wire"))
    assert refusal(claim, run, decisions=[approval("c1"), second]).code == "not_pending"
    assert run.state.seq == 3


def test_a_completed_run_resumes_only_for_the_next_turn(given):
    run = given(answered(), event("run.completed"))
    assert refusal(claim, run).code == "run_stopped"
    epoch = claim(run, message="and then?")
    assert (run.state.status, run.next) == ("running", [("call_model", 1)])
    run.then(requested(), answered(), said("one more"), event("run.completed"), epoch=epoch)
    assert claim(run) == epoch + 1


def test_an_observed_run_is_not_resumable(given):
    assert refusal(claim, given(mode="observed")).code == "not_resumable"


def test_a_claim_or_a_start_whose_reply_was_lost_can_be_sent_again(store):
    first, hold, again = [run_started(id="first")], LeaseTerms(worker="a"), Claim(worker="b", take_over=True)
    assert store.begin("run", first, hold) == store.begin("run", first, hold)
    assert refusal(store.begin, "run", [run_started()], hold).code == "id_conflict"
    assert store.claim("run", again) == store.claim("run", again)
    assert refusal(store.begin, "run", first, hold).code == "stale_epoch"


def test_a_resume_can_tighten_a_tools_guards_and_never_loosen_them(given):
    run = given(calls(("refund", "c1", None), ("undeclared", "c2", None), ("lookup", "c3", None)))
    run.then(started(), started("c2"))
    tools = [
        {"name": "refund", "effect": "read"},
        {"name": "undeclared", "effect": "read"},
        {"name": "lookup", "effect": "read", "needs_approval": True},
    ]
    claim(run, tools=tools)
    assert run.next == [("query_receipt", "c1"), ("query_receipt", "c2"), ("await_decision", "c3")]


def test_a_deadline_outlasts_a_crash(given):
    later = datetime.now(UTC) + timedelta(hours=1)
    run = given(deadline=later)
    claim(run)
    assert run.state.deadline == later


def test_a_deadline_that_passed_unseen_cancels_the_run_and_only_a_resume_on_purpose_drops_it(store):
    run = Story(store).then(run_started(deadline=datetime.now(UTC) - timedelta(hours=1)))
    for _ in range(2):
        assert refusal(claim, run, reopen=False).data == {"status": "cancelled"}
    assert [each.data["reason"] for each in run.events("run.cancelled")] == ["deadline"]
    claim(run)
    assert (run.state.status, run.state.deadline) == ("running", None)


def test_a_person_cannot_call_a_write_undone_while_its_worker_is_at_it(given):
    run = given(called("refund"))
    run.then(started(), epoch=claim(run))
    assert refusal(run.store.receipt, "run", "c1", "not_applied").code == "run_held"
    run.store.release("run", 1)
    run.store.receipt("run", "c1", "not_applied", actor="ops")
    assert refusal(run.store.receipt, "run", "c1", "not_applied").code == "not_pending"
    assert run.next == [("retry_write", "c1")]


def test_a_cancellation_reaches_the_open_runs_below(given):
    store = given().store
    Story(store, "child").then(run_started(parent={"run_id": "run"}))
    Story(store, "grandchild").then(run_started(parent={"run_id": "child"}))
    Story(store, "finished").then(run_started(parent={"run_id": "run"}), event("run.completed"))
    store.cancel("run")
    assert [each.status for each in store.runs()] == ["cancelled", "cancelled", "cancelled", "completed"]


def test_the_losers_check_of_arguments_does_not_void_the_winners_call(given):
    run = given()
    old = claim(run)
    run.then(called("refund"), epoch=claim(run, take_over=True))
    before = run.store.transcript("run")
    run.then(called("refund", step=0), failed(error={"phase": "arguments"}), epoch=old)
    assert (run.next, run.store.transcript("run")) == ([("run_tool", "c1")], before)


def test_one_request_renews_many_leases_and_names_the_runs_that_changed(store):
    for run_id in ("kept", "cancelled", "taken", "released"):
        store.begin(run_id, [run_started()], LeaseTerms(lease_s=0.05))
    store.cancel("cancelled")
    store.claim("taken", Claim(take_over=True, lease_s=0.05))
    store.release("released", 1)
    epochs = dict.fromkeys(("kept", "cancelled", "taken", "released", "unknown"), 1)
    time.sleep(0.1)

    assert store.heartbeats(epochs).changed == ["cancelled", "taken", "unknown"]
    assert not store.run("kept").held
    assert store.heartbeats(epochs, 60).not_renewed == []
    assert [run.run_id for run in store.runs() if run.held] == ["kept", "cancelled"]


def test_a_locked_run_costs_no_other_its_renewal(postgres_db):
    with firstcause.open(postgres_db) as store, psycopg.connect(postgres_db) as frozen:
        for run_id in "abc":
            store.begin(run_id, [run_started()], LeaseTerms(lease_s=0.001))
        frozen.execute("SELECT 1 FROM firstcause.runs WHERE run_id = 'b' FOR UPDATE")
        assert store.heartbeats(dict.fromkeys("abc", 1), 60).not_renewed == ["b"]
        assert [run.run_id for run in store.runs() if run.held] == ["a", "c"]
