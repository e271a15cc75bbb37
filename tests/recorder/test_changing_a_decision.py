"""An approval with other arguments, one that is withdrawn, and one that expires."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest

from firstcause import Failed, Paused, Refused, Tool, replay
from tests.support.agents import Bank, Model, ServiceError, call, loop, time_out
from tests.support.remote import backend, db  # noqa: F401


class Desk:
    def __init__(self, store, *replies, run_id="r", **tool):
        self.store, self.run_id, self.paid = store, run_id, []
        self.model = Model(*replies or [[call()]])
        self.tools = [Tool(self.pay, **{"needs_approval": True, **tool})]
        assert self.work() is None

    def pay(self, cents: int, currency: str = "usd"):
        self.paid.append(cents)
        return f"paid {cents}"

    def work(self):
        with suppress(Paused):
            return self.store.start_or_resume(self.run_id, tools=self.tools, message="Pay.").loop(self.model)
        return None


def refusal(act, *args, **keywords):
    with pytest.raises(Refused) as refused:
        act(*args, **keywords)
    return refused.value.detail


def test_the_persons_arguments_run_and_the_log_and_the_model_have_both(store):
    desk = Desk(store)
    assert "cents" in refusal(store.decide, "r", "c1", "approve", arguments={"cents": "3"})
    assert "only an approval" in refusal(store.decide, "r", "c1", "reject", arguments={"cents": 3})
    first, again = (store.decide("r", "c1", "approve", arguments={"cents": 3}) for _ in range(2))
    assert "other arguments" in refusal(store.decide, "r", "c1", "approve", arguments={"cents": 4})
    assert "other arguments" in refusal(store.decide, "r", "c1", "approve")

    assert (desk.work(), desk.paid, again.seq) == ("done", [3], first.seq)
    assert desk.model.results == ['A person changed the arguments of this call to {"cents":3}.\npaid 3']
    assert store.transcript("r")["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"cents":5}'
    assert store.verify().ok


@pytest.mark.parametrize("changed", [{"cents": 5}, {"cents": 5, "currency": "usd"}])
def test_arguments_that_repeat_a_write_are_asked_about_again(store, changed):
    desk = Desk(store, [call()], [call("c2", cents=9)])
    store.decide("r", "c1", "approve")
    desk.work()
    for _ in range(2):  # the same decision is delivered twice
        store.decide("r", "c2", "approve", arguments=changed)
        assert (desk.work(), desk.paid) == (None, [5])
    store.decide("r", "c2", "approve", reason="twice on purpose")
    assert (desk.work(), desk.paid) == ("done", [5, 5])


def test_a_withdrawn_approval_waits_again_with_the_models_arguments(store):
    desk = Desk(store)
    assert "no unused" in refusal(store.withdraw, "r", "c1")
    store.decide("r", "c1", "approve", arguments={"cents": 3})
    assert store.call("r", "c1").can_withdraw == "approval"
    store.withdraw("r", "c1", actor="ana")
    assert (desk.work(), desk.paid, store.run("r").undecided) == (None, [], 1)

    store.decide("r", "c1", "approve")
    assert (desk.work(), desk.paid, desk.model.results) == ("done", [5], ["paid 5"])
    assert "too late" in refusal(store.withdraw, "r", "c1")


def test_a_start_for_arguments_that_were_changed_meanwhile_runs_the_new_ones(quick, monkeypatch):
    desk, append = Desk(quick), quick.append
    quick.decide("r", "c1", "approve")

    def overtaken(run_id, batch, *more):
        if batch[0]["type"] == "tool.started":
            monkeypatch.undo()
            quick.withdraw("r", "c1")
            quick.decide("r", "c1", "approve", arguments={"cents": 3})
        return append(run_id, batch, *more)

    monkeypatch.setattr(quick, "append", overtaken)
    assert (desk.work(), desk.paid) == ("done", [3])


def test_a_withdrawal_and_a_start_have_one_winner(store):
    def withdraw(run_id, delay_s):
        time.sleep(delay_s)
        with suppress(Refused):
            return store.withdraw(run_id, "c1")

    with ThreadPoolExecutor() as pool:
        for number in range(8):
            desk = Desk(store, run_id=str(number))
            store.decide(desk.run_id, "c1", "approve")
            withdrawn = pool.submit(withdraw, desk.run_id, number * 0.003)
            desk.work()
            assert bool(withdrawn.result()) != bool(desk.paid)


def test_a_wrong_not_applied_can_be_withdrawn(quick, take):
    bank = Bank(time_out)
    for answer in (None, "not_applied"):
        if answer:
            quick.receipt("r", "c1", answer, actor="ana")
            quick.withdraw("r", "c1", actor="ana")
        with pytest.raises(Paused, match="receipt"):
            loop(take(bank.tool(receipt=None)), Model([call()]))
    quick.receipt("r", "c1", "applied", actor="ana")
    assert (loop(take(bank.tool(receipt=None)), Model()), len(bank.paid)) == ("done", 1)


def test_an_approval_expires_only_where_its_tool_says_so(store):
    patient, desk = Desk(store, run_id="s"), Desk(store, approval_timeout=timedelta(seconds=0.05))
    assert [store.call(run_id, "c1").expires_at is None for run_id in "rs"] == [False, True]
    time.sleep(0.06)
    assert "expired" in refusal(store.decide, "r", "c1", "approve")
    assert (desk.work(), desk.paid, patient.work()) == ("done", [], None)
    assert "expired" in desk.model.results[0]
    assert "reject" in refusal(store.decide, "r", "c1", "approve")


def test_a_decision_that_somebody_else_withdrew_is_not_revived_by_a_resend(quick, take):
    desk = Desk(quick, run_id="s")
    quick.decide("s", "c1", "approve", actor="ana")
    quick.withdraw("s", "c1", actor="bo")
    assert "withdrew" in refusal(quick.decide, "s", "c1", "approve", actor="ana")
    quick.decide("s", "c1", "approve", actor="ana", reason="We talked.")
    assert (desk.work(), desk.paid) == ("done", [5])

    with pytest.raises(Paused):
        loop(take(Bank(time_out).tool(receipt=None)), Model([call()]))
    quick.receipt("r", "c1", "not_applied", actor="ana")
    quick.withdraw("r", "c1", actor="bo")
    assert "withdrew" in refusal(quick.receipt, "r", "c1", "not_applied", actor="ana")


def test_a_withdrawal_after_a_refusal_takes_the_newest_approval_and_its_arguments(quick):
    bank = Bank(ServiceError(403))

    def work():
        with suppress(Paused, Failed):
            quick.start_or_resume(
                "r", tools=[bank.tool(receipt=None, needs_approval=True)], message="Pay."
            ).loop(model)

    model = Model([call()])
    work()
    first = quick.decide("r", "c1", "approve", arguments={"cents": 3})
    work()
    quick.receipt("r", "c1", "not_applied")
    quick.decide("r", "c1", "approve", arguments={"cents": 9})
    assert quick.withdraw("r", "c1").facts["of"] == "approval"
    work()
    assert (bank.paid, quick.call("r", "c1").named_seq) == ([], first.seq)
    assert '{"cents":3}' in quick.transcript("r")["messages"][2]["content"]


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
        assert "with a new reason" in refusal(store.decide, "r", "c2", "approve")  # as a late resend
    assert len(desk.paid) <= 1 and "call c1 (pay, step 0)" in store.call("r", "c2").repeats

    store.decide("r", "c2", "approve", reason="twice is right")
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
