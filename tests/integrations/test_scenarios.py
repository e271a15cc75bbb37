"""What must hold in every framework, on both databases. Each `work` is a process of its own."""

from datetime import UTC, datetime

import pytest

from tests.integrations import world as given
from tests.integrations.world import ANSWER, APPROVER, call, calls, says
from tests.support.service import Service

LOOKUP = calls(call("c0", "lookup_order", order_id="A-1"))
REFUND = call("c1", "refund", order_id="A-1", amount_cents=500)
OTHER_REFUND = call("c2", "refund", order_id="A-2", amount_cents=700)
SCRIPT = (LOOKUP, calls(REFUND), says(ANSWER))

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def of_type(store, kind, run_id="r1"):
    return list(store.events(run_id, type=kind))


def assert_completed(outcome, store, answer=ANSWER):
    assert (outcome.ending, outcome.text) == ("completed", answer), outcome
    state = store.state("r1")
    assert (state.status, bool(state.stop_reason), store.run("r1").held) == ("completed", True, False)


def assert_paused(outcome, *call_ids):
    assert (outcome.ending, sorted(outcome.calls)) == ("paused", list(call_ids)), outcome


def approved(shop, store):
    assert_paused(shop.work(), "c1")
    store.decide("r1", "c1", "approve", actor=APPROVER)
    return shop


@both_ways
def test_an_approval_from_another_process_gives_one_refund_in_one_run(open_shop, db, store, stream):
    shop, began = open_shop(db, *SCRIPT), datetime.now(UTC)
    assert_paused(shop.work(stream=stream), "c1")
    assert (store.state("r1").status, store.run("r1").held, shop.world.ledger) == ("waiting", False, [])

    store.decide("r1", "c1", "approve", actor=APPROVER)
    assert_completed(shop.work(stream=stream), store)

    assert (len(shop.world.ledger), shop.world.notes("lookups")) == (1, ["A-1"])
    assert [run.run_id for run in store.runs()] == ["r1"]
    (decision,) = of_type(store, "decision.recorded")
    assert decision.actor == APPROVER and began < decision.recorded_at < datetime.now(UTC)
    turns = of_type(store, "model.responded")
    assert [(turn.step, turn.request_id) for turn in turns] == [(n, f"req_{n}") for n in range(3)]
    assert {(turn.provider, turn.model) for turn in turns} == {(given.PROVIDER, given.MODEL)}
    assert all(turn.data["finish_reason"] for turn in turns)
    assert store.state("r1").usage.total_tokens == 3 * (given.INPUT_TOKENS + given.OUTPUT_TOKENS)
    assert len(shop.world.shown) == 3
    assert shop.world.ledger[0]["operation_id"] in shop.world.shown[-1]["results"]["c1"]
    assert store.causes("r1").errors == []


def test_the_frameworks_own_approval_is_recorded_with_who_gave_it(open_shop, db, store):
    shop = open_shop(db, *SCRIPT)
    assert_paused(shop.work(), "c1")
    assert_completed(shop.work(decisions={"c1": "approve"}), store)
    assert [event.actor for event in of_type(store, "decision.recorded")] == [APPROVER]
    assert len(shop.world.ledger) == 1


def test_on_a_remote_store_the_frameworks_own_approval_takes_an_approvers_token(open_shop, db):
    with Service(db) as service:
        shop = open_shop(service.url, *SCRIPT, token=service.token("writer"))
        assert_paused(shop.work(), "c1")

        refused = shop.work(decisions={"c1": "approve"})
        assert (refused.code, shop.world.ledger) == ("forbidden", []), refused
        assert "approver" in refused.text

        approver = service.token("approver", name="desk")
        assert_completed(shop.work(decisions={"c1": "approve"}, approver=approver), service.local)
        (decision,) = of_type(service.local, "decision.recorded")
        assert (decision.actor, decision.recorded_by, len(shop.world.ledger)) == (APPROVER, "desk", 1)


@both_ways
def test_a_kill_just_after_the_refund_is_settled_by_its_receipt(open_shop, db, store, stream):
    shop = approved(open_shop(db, *SCRIPT, refund_fault="kill"), store)
    assert shop.work(stream=stream).ending == "killed"
    assert [each.action for each in store.state("r1").next] == ["query_receipt"]

    assert_completed(shop.work(stream=stream, wait_s=20), store)
    assert of_type(store, "receipt.checked")[-1].data["outcome"] == "applied"
    (entry,) = shop.world.ledger
    assert entry["operation_id"] in shop.world.shown[-1]["results"]["c1"]


@both_ways
def test_a_retry_after_the_model_failed_does_not_refund_again(open_shop, db, store, stream):
    shop = approved(open_shop(db, LOOKUP, calls(REFUND), says(ANSWER, fails=1)), store)
    outcome = shop.work(stream=stream)
    if outcome.ending != "completed":  # unless the framework retried by itself
        assert (outcome.ending, store.state("r1").status) == ("raised", "failed"), outcome
        assert store.state("r1").stop_reason
        outcome = shop.work(stream=stream)
    assert_completed(outcome, store)
    (failure,) = of_type(store, "model.failed")
    assert (failure.data["error"]["http_status"], failure.step, len(shop.world.ledger)) == (503, 2, 1)


def test_of_two_workers_that_resume_at_once_one_refunds_and_one_is_refused(open_shop, db, store):
    shop = approved(open_shop(db, *SCRIPT, refund_fault="hold"), store)
    racers = [shop.start(), shop.start()]
    shop.world.wait_for("ledger")
    holder = store.run("r1").worker
    (winner, loser) = sorted(racers, key=lambda racer: f":{racer.pid}:" not in holder)

    refused = loser.outcome()
    shop.world.note("released")
    assert (refused.code, refused.text) == ("run_held", f"run r1 is held by {holder}"), refused
    assert_completed(winner.outcome(), store)
    assert len(shop.world.ledger) == 1


@pytest.mark.parametrize(
    "job", [{"decisions": {"c1": "approve"}}, {"say": "Just do it."}], ids=["one decision", "a message"]
)
def test_a_resume_that_leaves_a_call_undecided_is_refused_before_anything_runs(open_shop, db, store, job):
    shop = open_shop(db, calls(REFUND, OTHER_REFUND), says(ANSWER))
    assert_paused(shop.work(), "c1", "c2")

    refused = shop.work(**job)
    assert refused.code == "decision_required" and "c2" in refused.text, refused
    assert (shop.world.ledger, len(shop.world.shown)) == ([], 1)
    assert [each.tool_call_id for each in store.state("r1").next] == ["c1", "c2"]

    assert_completed(shop.work(decisions={"c1": "approve", "c2": "approve"}), store)
    assert sorted(entry["order_id"] for entry in shop.world.ledger) == ["A-1", "A-2"]
    assert shop.world.shown[-1]["results"].keys() == {"c1", "c2"}


def test_why_names_the_first_of_four_errors_by_its_real_exception(open_shop, db, store):
    orders = ["", "unknown", "locked", "unknown"]
    script = [calls(call(f"c{n}", "lookup_order", order_id=order)) for n, order in enumerate(orders)]
    shop = open_shop(db, *script, says("I could not find it."), errors_to_model=True)
    assert_completed(shop.work(), store, "I could not find it.")

    failures, causes = of_type(store, "tool.failed"), store.causes("r1")
    assert [failure.tool_call_id for failure in failures] == ["c0", "c1", "c2", "c3"]
    assert failures[0].data["error"]["exception"].endswith("BadArgument")
    assert [failure.data["error"].get("http_status") for failure in failures] == [None, 404, 403, 404]
    assert (causes.first_cause, causes.errors[0].category) == (failures[0].id, "input")
    told = shop.world.shown[-1]["results"]
    assert all(error.safe_message in told[error.tool_call_id] for error in causes.errors)
    assert given.SECRET not in str(told) + str(list(store.events("r1", exact=True)))


def test_a_stream_that_is_cancelled_keeps_its_partial_output_and_resumes(open_shop, db, store):
    shop = open_shop(db, calls(REFUND), says(ANSWER, stalls=True), needs_approval=False)
    outcome = shop.work(stream=True, cancel=True)
    assert (outcome.ending, store.state("r1").status) == ("completed", "cancelled"), outcome
    assert store.state("r1").stop_reason and not store.run("r1").held
    (failure,) = of_type(store, "model.failed")
    assert (failure.category, failure.data["partial"]["content"]) == ("cancelled", "The")

    if store.state("r1").cancellation:  # the framework has a `cancel()`, which is a person's word
        store.reopen("r1", actor=APPROVER)
    assert_completed(shop.work(stream=True), store)
    assert len(shop.world.ledger) == 1


def test_the_parents_why_leads_into_the_sub_agent_that_failed(open_shop, db, store):
    child_script = [calls(call("k0", "lookup_order", order_id="locked")), says("Found it.")]
    research = calls(call("c0", "research", question="Where is A-1?"))
    shop = open_shop(db, research, says(ANSWER), child_script=child_script)
    outcome = shop.work()
    assert (outcome.ending, store.state("r1").status) == ("raised", "failed"), outcome

    (child,) = store.runs(parent_id="r1")
    (failure,) = of_type(store, "tool.failed", child.run_id)
    origin = store.causes("r1").origin
    assert (child.status, origin.run_id, origin.event_id) == ("failed", child.run_id, failure.id)
    assert failure.category == "permission"
