"""In every framework, with no crash: no write is repeated, lost or made against a person's word."""

import pytest

import firstcause
from tests.integrations.test_scenarios import (
    OTHER_REFUND,
    REFUND,
    approved,
    assert_completed,
    assert_paused,
    both_ways,
    of_type,
)
from tests.integrations.world import ANSWER, APPROVER, DECLINE, REQUEST, call, calls, says

AGAIN = REFUND | {"id": "c2"}


@pytest.fixture
def backend():
    return "sqlite"


def assert_cancelled(outcome):
    assert outcome.ending == "raised" and "was cancelled" in outcome.text, outcome


@both_ways
@pytest.mark.parametrize("fault", ["mail_refused", "mail_down"])
def test_a_tool_that_pays_and_then_fails_is_settled_by_its_receipt(open_shop, db, store, fault, stream):
    options = {"needs_approval": False, "errors_to_model": True, "refund_fault": fault}
    shop = open_shop(db, calls(REFUND), says(ANSWER), **options)
    assert_completed(shop.work(stream=stream), store)
    (entry,) = shop.world.ledger
    assert entry["operation_id"] in shop.world.shown[-1]["results"]["c1"]


def test_without_a_receipt_the_same_write_after_a_refusal_waits_for_a_decision(open_shop, db, store):
    options = {"needs_approval": False, "errors_to_model": True, "has_receipt": False}
    shop = open_shop(db, calls(REFUND), calls(AGAIN), says(ANSWER), refund_fault="mail_refused", **options)
    assert_paused(shop.work(), "c2")
    assert_completed(shop.work(decisions={"c2": "reject"}), store)
    assert len(shop.world.ledger) == 1


def test_an_approval_that_is_delivered_again_does_not_resend_a_refused_write(open_shop, db, store):
    shop = open_shop(db, calls(REFUND), says(ANSWER), refund_fault="mail_refused", has_receipt=False)
    assert_paused(shop.work(), "c1")
    shown = shop.world.saved_by_the_driver()
    for _ in range(2):
        assert shop.work(decisions={"c1": "approve"}).ending in ("raised", "refused")
    assert_paused(shop.work(), "c1")
    shop.world.restore(shown)
    assert shop.work(decisions={"c1": "approve"}).ending in ("paused", "refused")
    assert len(shop.world.ledger) == 1

    store.decide("r1", "c1", "approve", actor=APPROVER, reason="the bank has no such refund")
    assert_completed(shop.work(), store)


def test_a_write_that_says_it_was_not_applied_is_sent_again(open_shop, db, store):
    shop = open_shop(db, calls(REFUND), says(ANSWER), refund_fault="not_applied", has_receipt=False)
    assert_completed(approved(shop, store).work(), store)
    assert (len(of_type(store, "tool.failed")), len(shop.world.ledger)) == (1, 1)


@both_ways
def test_an_mcp_error_is_a_failure_that_the_model_is_told(open_shop, db, store, stream):
    shop = open_shop(db, calls(REFUND), says(ANSWER), needs_approval=False, refund_fault="mcp_error")
    assert_completed(shop.work(stream=stream), store)
    assert (len(of_type(store, "tool.failed")), of_type(store, "tool.succeeded")) == (1, [])
    assert DECLINE in shop.world.shown[-1]["results"]["c1"]


def test_a_write_that_outlives_its_time_out_keeps_the_run_until_it_has_paid(open_shop, db, store):
    options = {"needs_approval": False, "errors_to_model": True, "refund_fault": "slow", "pays_late": True}
    shop = open_shop(db, calls(REFUND), says(ANSWER), **options)
    worker = shop.start()
    try:
        shop.world.wait_for("timed_out")
        with pytest.raises(firstcause.Refused) as refused:
            store.receipt("r1", "c1", "not_applied", actor=APPROVER)
    finally:
        shop.world.note("released")
    assert_completed(worker.outcome(), store)
    assert (refused.value.code, len(shop.world.ledger)) == ("run_held", 1)
    assert (len(of_type(store, "tool.succeeded")), of_type(store, "receipt.checked")) == (1, [])


@pytest.mark.parametrize(
    ("changed", "options"),
    [
        ({}, {"declares_refund": False}),
        ({"amount_cents": "500"}, {}),
        ({"amount_cents": 499}, {"refund_key": ["order_id"]}),
    ],
    ids=["an undeclared tool", "another spelling", "the same key"],
)
def test_the_same_write_waits_and_runs_only_if_it_is_approved(open_shop, db, store, changed, options):
    again = call("c2", "refund", **REFUND["arguments"] | changed)
    shop = open_shop(db, calls(REFUND), calls(again), says(ANSWER), needs_approval=False, **options)
    assert_paused(shop.work(), "c2")
    assert len(shop.world.ledger) == 1
    assert_completed(shop.work(decisions={"c2": "approve"}), store)
    assert len(shop.world.ledger) == 2


@pytest.mark.parametrize("own_way", [True, False])
def test_an_approval_that_was_given_with_no_warning_does_not_repeat_a_write(open_shop, db, store, own_way):
    again = call("c2", "refund", **REFUND["arguments"] | {"amount_cents": "500"})
    shop = open_shop(db, calls(REFUND), calls(again), says(ANSWER))

    def approve(call_id):
        if own_way:
            return shop.work(decisions={call_id: "approve"})
        store.decide("r1", call_id, "approve", actor=APPROVER)
        return shop.work()

    assert_paused(shop.work(), "c1")
    assert_paused(approve("c1"), "c2")
    if store.call("r1", "c2").repeats is None:
        assert_paused(approve("c2"), "c2")
        shop.work(decisions={"c2": "approve"} if own_way else None)  # a job that is delivered again
    assert len(shop.world.ledger) == 1 and "already succeeded" in store.call("r1", "c2").repeats
    store.decide("r1", "c2", "approve", actor=APPROVER, seen_seq=store.run("r1").seq)
    assert_completed(shop.work(), store)
    assert len(shop.world.ledger) == 2


@both_ways
def test_what_runs_is_what_the_log_showed_when_it_was_approved(open_shop, db, store, stream):
    shop = open_shop(db, calls(REFUND), says(ANSWER), rate=45)
    assert_paused(shop.work(stream=stream), "c1")
    store.decide("r1", "c1", "approve", actor=APPROVER)
    shop.world.rate = 46
    assert_paused(shop.work(stream=stream), "c1")
    assert shop.world.ledger == []

    shown = of_type(store, "approval.requested")[-1].data["arguments"]
    store.decide("r1", "c1", "approve", actor=APPROVER)
    assert_completed(shop.work(stream=stream), store)
    assert [entry["amount_cents"] for entry in shop.world.ledger] == [shown["amount_cents"]] == [23000]


@both_ways
def test_a_later_message_outlives_a_worker_that_dies_as_soon_as_it_is_stored(open_shop, db, store, stream):
    shop = open_shop(db, calls(REFUND), says(ANSWER), says("You are welcome."))
    assert_completed(approved(shop, store).work(), store)
    assert shop.work(say="Thanks.", dies_after="message.added", stream=stream).ending == "killed"
    assert_completed(shop.work(wait_s=20, stream=stream), store, "You are welcome.")
    assert shop.world.shown[-1]["user_messages"] == [REQUEST, "Thanks."]


@both_ways
def test_a_job_that_is_delivered_twice_pays_once(open_shop, db, store, stream):
    shop = open_shop(db, calls(REFUND), says(ANSWER), calls(AGAIN), says("Again."), needs_approval=False)
    for _ in range(2):
        assert_completed(shop.work(say=REQUEST, stream=stream), store)
    assert (len(shop.world.ledger), len(shop.world.shown)) == (1, 2)


def test_a_second_yes_opens_a_turn_in_which_the_last_turns_write_waits(open_shop, db, store):
    script = says("A-1?"), calls(REFUND), says("A-2?"), calls(OTHER_REFUND), calls(REFUND | {"id": "c3"})
    shop = open_shop(db, *script, says(ANSWER), needs_approval=False)
    assert_completed(shop.work(), store, "A-1?")
    assert_completed(shop.work(say="yes"), store, "A-2?")
    assert_paused(shop.work(say="yes"), "c3")
    assert_paused(shop.work(say="yes"), "c3")
    assert [entry["order_id"] for entry in shop.world.ledger] == ["A-1", "A-2"]


@both_ways
def test_a_new_message_id_is_a_new_request_and_a_known_one_is_a_retry(open_shop, db, store, stream):
    shop = open_shop(db, calls(REFUND), says(ANSWER), calls(AGAIN), says("Again."), needs_approval=False)
    for message_id, paid in (("m1", 1), ("m1", 1), ("m2", 2), ("m1", 2), ("m2", 2)):
        outcome = shop.work(say=REQUEST, message_id=message_id, stream=stream)
        assert (outcome.ending, len(shop.world.ledger)) == ("completed", paid), outcome
    assert len(shop.world.shown) == 4


@both_ways
def test_a_cancellation_stands_until_the_run_is_reopened_and_approved_again(open_shop, db, store, stream):
    shop = approved(open_shop(db, calls(REFUND), says(ANSWER)), store)
    store.cancel("r1", actor=APPROVER)
    for job in ({}, {"say": REQUEST}, {"decisions": {"c1": "approve"}}):
        assert_cancelled(shop.work(stream=stream, **job))
    assert store.state("r1").status == "cancelled"

    store.reopen("r1", actor=APPROVER)
    assert_paused(shop.work(stream=stream), "c1")
    assert shop.world.ledger == []
    assert_completed(shop.work(decisions={"c1": "approve"}, stream=stream), store)
    assert len(shop.world.ledger) == 1


@both_ways
@pytest.mark.parametrize("was_approved", [False, True], ids=["waiting", "approved"])
def test_a_new_message_after_a_cancellation_revives_no_call(open_shop, db, store, was_approved, stream):
    shop = open_shop(db, calls(REFUND), says(ANSWER), says("Nothing was paid."))
    assert_paused(shop.work(stream=stream), "c1")
    if was_approved:
        store.decide("r1", "c1", "approve", actor=APPROVER)
    store.cancel("r1", actor=APPROVER)
    assert_completed(shop.work(say="Was it paid?", stream=stream), store, "Nothing was paid.")
    told = shop.world.shown[-1]["results"]["c1"]
    assert shop.world.ledger == [] and ("not run" in told or "did not take effect" in told)


def test_a_parent_does_not_undo_the_cancellation_of_its_sub_agent(open_shop, db, store):
    research = calls(call("c0", "research", question="Refund A-1."))
    shop = open_shop(db, research, says(ANSWER), child_script=[calls(REFUND), says("Refunded it.")])
    assert_paused(shop.work(), "c1")
    (child,) = store.runs(parent_id="r1")
    store.decide(child.run_id, "c1", "approve", actor=APPROVER)
    store.cancel(child.run_id, actor=APPROVER)
    for _ in range(2):
        assert_cancelled(shop.work())
    assert shop.world.ledger == []


def test_a_decision_that_is_delivered_again_does_not_reach_a_later_call_of_that_id(open_shop, db, store):
    later = calls(OTHER_REFUND | {"id": "c1"}, until_told_of="A-2")
    shop = open_shop(db, calls(REFUND), later, says(ANSWER))
    assert_paused(shop.work(), "c1")
    shown = shop.world.saved_by_the_driver()
    assert_paused(shop.work(decisions={"c1": "approve"}), "c1")

    shop.world.restore(shown)
    assert shop.work(decisions={"c1": "approve"}).ending in ("refused", "paused")
    with pytest.raises(firstcause.Refused, match="step"):
        store.decide("r1", "c1", "approve", actor=APPROVER)
    assert [entry["order_id"] for entry in shop.world.ledger] == ["A-1"]
