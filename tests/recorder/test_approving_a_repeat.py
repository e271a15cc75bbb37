"""A write is made a second time only for an approver who was warned of the first."""

from decimal import Decimal

import pytest

from firstcause import Refused, replay
from tests.support.agents import call
from tests.support.desk import Desk
from tests.support.remote import backend, db  # noqa: F401
from tests.support.story import decided, event, receipt, run_started, started, succeeded


def refusal(act, *args, **keywords):
    with pytest.raises(Refused) as refused:
        act(*args, **keywords)
    return refused.value.detail


def test_an_approver_is_told_of_a_repeat_and_cannot_approve_a_masked_value(quick):
    desk = Desk(quick, [call()], [call("c2")])
    assert quick.call("r", "c1").repeats is None
    masked = {"cents": 5, "currency": "[redacted]"}
    assert "masked value" in refusal(quick.decide, "r", "c1", "approve", arguments=masked)
    quick.decide("r", "c1", "approve")
    desk.work()
    assert "already succeeded" in quick.call("r", "c2").repeats


def test_an_approver_is_told_that_one_response_asks_for_the_same_write_twice(quick):
    desk = Desk(quick, [call(), call("c2"), call("c3", cents=9)])
    assert [quick.call("r", each).repeats for each in ("c1", "c2", "c3")] == [
        None,
        "the same write also waits, as call c1 (pay, step 0)",
        None,
    ]
    quick.decide("r", "c2", "approve")
    assert quick.call("r", "c1").repeats == "the same write is already approved, as call c2 (pay, step 0)"
    quick.withdraw("r", "c2")
    quick.decide("r", "c1", "reject")
    assert quick.call("r", "c2").repeats is None
    quick.decide("r", "c2", "approve")
    quick.decide("r", "c3", "reject")
    assert (desk.work(), desk.paid) == ("done", [5])


def test_equal_calls_of_a_repeatable_tool_carry_no_warning(quick):
    Desk(quick, [call(), call("c2")], repeatable=True)
    assert quick.call("r", "c2").repeats is None


class DecimalDesk(Desk):
    def pay(self, cents: Decimal, currency: str = "usd"):
        return super().pay(cents)


SPELLINGS = {
    "a default, twice": ({"cents": "5", "currency": "usd"}, {"cents": "5", "currency": "usd"}),
    "a default, first": ({"cents": "5", "currency": "usd"}, {"cents": "5"}),
    "a default, second": ({"cents": "5"}, {"cents": "5", "currency": "usd"}),
    "a number that the function gets as another type": ({"cents": 5.5}, {"cents": 5.5}),
    "two spellings": ({"cents": 5}, {"cents": "5"}),
}


@pytest.mark.parametrize("in_one_response", [True, False])
@pytest.mark.parametrize("spellings", SPELLINGS.values(), ids=SPELLINGS)
def test_a_write_is_made_again_only_for_an_approver_who_was_warned(store, spellings, in_one_response):
    first, second = call(**spellings[0]), call("c2", **spellings[1])
    desk = DecimalDesk(store, *([[first, second]] if in_one_response else [[first], [second]]))
    store.decide("r", "c1", "approve")
    desk.work()
    if store.call("r", "c2").repeats is None:
        store.decide("r", "c2", "approve")
        assert desk.work() is None
        assert "`seen_seq`" in refusal(store.decide, "r", "c2", "approve")  # as a late resend
    assert len(desk.paid) <= 1 and "call c1 (pay, step 0)" in store.call("r", "c2").repeats

    store.decide("r", "c2", "approve", seen_seq=store.run("r").seq)
    assert (desk.work(), len(desk.paid)) == ("done", 2)
    assert replay(store, "r", lambda run: run.loop(desk.model), tools=desk.tools)
    assert store.verify().ok


def test_an_approved_idempotent_write_waits_again_once_another_write_makes_it_a_repeat(quick):
    desk = Desk(quick, [call()], [call("c2", cents=9), call("c3")], effect="idempotent_write")
    quick.decide("r", "c1", "approve")
    desk.work()
    for each in ("c2", "c3"):
        assert quick.call("r", each).repeats is None
        quick.decide("r", each, "approve")
    assert (desk.work(), desk.paid) == (None, [5, 9])
    assert "If approved, it is made again" in quick.call("r", "c3").repeats


def test_a_call_that_waits_only_because_it_repeats_in_another_spelling_warns_and_is_asked_about_once(quick):
    desk = Desk(quick, [call()], [call("c2", cents=5, currency="usd")], needs_approval=False)
    assert "already succeeded" in quick.call("r", "c2").repeats
    quick.decide("r", "c2", "approve")
    assert (desk.work(), desk.paid) == ("done", [5, 5])


def test_three_equal_calls_are_each_asked_about_once(quick):
    desk = Desk(quick, [call(), call("c2"), call("c3")])
    for each in ("c1", "c2", "c3"):
        quick.decide("r", each, "approve")
    assert (desk.work(), desk.paid) == ("done", [5, 5, 5])


def test_a_warning_of_a_rejected_twin_does_not_cover_an_earlier_write(quick):
    spelled_out = {"cents": 5, "currency": "usd"}
    desk = Desk(quick, [call()], [call("c2", **spelled_out), call("c3", **spelled_out)])
    quick.decide("r", "c1", "approve")
    desk.work()
    assert "also waits, as call c2" in quick.call("r", "c3").repeats
    quick.decide("r", "c3", "approve")
    quick.decide("r", "c2", "reject")
    assert (desk.work(), desk.paid) == (None, [5])
    assert "already succeeded, as call c1" in quick.call("r", "c3").repeats


@pytest.mark.parametrize("reason", [None, "looks fine"])
def test_a_second_approvers_late_copy_does_not_repeat_the_write(quick, reason):
    desk = Desk(quick, [call()], [call("c2", cents=5, currency="usd")])
    quick.decide("r", "c1", "approve")
    desk.work()
    for actor in ("ana", "bo"):
        quick.decide("r", "c2", "approve", actor=actor, reason=reason)
    desk.work()
    assert "`seen_seq`" in refusal(quick.decide, "r", "c2", "approve", actor="bo", reason=reason)
    assert (desk.work(), desk.paid) == (None, [5])
    quick.decide("r", "c2", "approve", actor="bo", seen_seq=quick.run("r").seq)
    assert (desk.work(), desk.paid) == ("done", [5, 5])


def two_equal_calls(store):
    named = [{"id": each, "name": "pay", "arguments": {"cents": 5}} for each in ("c1", "c2")]
    tools = [{"name": "pay", "effect": "write", "needs_approval": True}]
    store.append("r", [run_started(tools=tools), event("model.responded", tool_calls=named)])


def test_an_approval_from_a_page_older_than_the_first_write_is_refused(store):
    two_equal_calls(store)
    seen_seq = store.run("r").seq
    store.append("r", [decided("approve", "c2"), started("c2"), succeeded("c2")])
    assert "has changed" in refusal(store.decide, "r", "c1", "approve", seen_seq=seen_seq)
    store.decide("r", "c1", "approve", seen_seq=store.run("r").seq)
    assert store.append("r", started("c1"))


def test_an_approval_from_a_page_older_than_an_edit_that_made_a_twin_is_refused(quick):
    desk = Desk(quick, [call(), call("c2", cents=9)])
    seen_seq = quick.run("r").seq
    quick.decide("r", "c1", "approve", arguments={"cents": 9}, seen_seq=seen_seq)
    assert "has changed" in refusal(quick.decide, "r", "c2", "approve", seen_seq=seen_seq)
    assert "already approved, as call c1" in quick.call("r", "c2").repeats
    quick.decide("r", "c2", "reject", seen_seq=seen_seq)
    assert (desk.work(), desk.paid) == ("done", [9])


def test_equal_calls_are_all_approved_from_one_page(quick):
    desk = Desk(quick, [call(), call("c2"), call("c3")])
    seen_seq = quick.run("r").seq
    for each in ("c3", "c1", "c2"):
        quick.decide("r", each, "approve", seen_seq=seen_seq)
    assert (desk.work(), desk.paid) == ("done", [5, 5, 5])


def test_a_retry_waits_again_if_another_call_has_made_the_write_meanwhile(store):
    two_equal_calls(store)
    store.append("r", [decided("approve"), started(), receipt("not_applied")])
    store.append("r", [decided("approve", "c2"), started("c2"), succeeded("c2")])
    assert "already succeeded, as call c2" in refusal(store.append, "r", started())

    store.append("r", event("approval.requested", call="c1"))
    assert store.call("r", "c1").action == "await_decision"
    store.decide("r", "c1", "approve", seen_seq=store.run("r").seq)
    store.append("r", [started(), receipt("not_applied")])
    assert store.append("r", started())  # the approved repeat is tried again without a new question


def test_a_writer_that_compares_by_its_own_form_gives_it_when_it_asks(store):
    pay = {"name": "pay", "compared_as": {"cents": 5}}
    store.append("r", [run_started(), started(arguments={"cents": "5"}, **pay), succeeded()])
    again = {"arguments": {"cents": "5.0"}, **pay}
    assert "already succeeded" in refusal(store.append, "r", started("c2", **again))
    store.append("r", [event("approval.requested", call="c2", **again), decided("approve", "c2")])
    assert store.append("r", started("c2", **again))


@pytest.mark.parametrize("second", [{"cents": 5}, {"cents": 5, "currency": "usd"}])
def test_two_equal_calls_that_a_fork_copied_pay_twice_only_after_a_warning(store, second):
    desk = Desk(store, [call(), call("c2", **second)])
    desk.run_id = store.fork("r", before_step=1).run_id
    store.decide(desk.run_id, "c1", "approve")
    if (first_warning := store.call(desk.run_id, "c2").repeats) is None:
        store.decide(desk.run_id, "c2", "approve")
        assert (desk.work(), desk.paid) == (None, [5])
    assert "as call c1" in (first_warning or store.call(desk.run_id, "c2").repeats)
    store.decide(desk.run_id, "c2", "approve", seen_seq=store.run(desk.run_id).seq)
    assert (desk.work(), desk.paid) == ("done", [5, 5])


def test_a_copied_call_that_needs_no_approval_waits_once_its_twin_has_run_in_the_fork(store):
    named = [{"id": each, "name": "pay", "arguments": {"cents": 5}} for each in ("c1", "c2")]
    store.append("r", [run_started(), event("model.responded", tool_calls=named)])
    store.fork("r", 1, "f")
    store.append("f", [started(), succeeded()])
    assert "already succeeded, as call c1" in refusal(store.append, "f", started("c2"))
    store.append("f", event("approval.requested", call="c2"))
    assert "already succeeded" in store.call("f", "c2").repeats
    store.decide("f", "c2", "approve")
    assert store.append("f", started("c2"))
