"""An approval with other arguments, one that is withdrawn, and one that expires."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from firstcause import Failed, Paused, Refused
from tests.support.agents import Bank, Model, ServiceError, call, loop, time_out
from tests.support.desk import Desk
from tests.support.remote import backend, db  # noqa: F401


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
    assert "`seen_seq`" in refusal(store.decide, "r", "c2", "approve", actor="bo")  # as a late colleague
    assert (desk.work(), desk.paid) == (None, [5])
    store.decide("r", "c2", "approve", seen_seq=store.run("r").seq)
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
