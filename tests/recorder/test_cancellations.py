"""A person's word stands until it is undone on purpose."""

from datetime import UTC, datetime, timedelta

import pytest

from firstcause import Cancelled, Paused, Refused, Rejected, Tool, current_call
from tests.support.agents import Bank, Model, call, eventually, loop, types
from tests.support.remote import backend, db  # noqa: F401


class Shop:
    """A run whose one payment needs approval, on its own or in a child run."""

    def __init__(self, store, in_a_child=False):
        self.store, self.bank, self.payer = store, Bank(), Model([call()])
        self.tools, self.model = [self.bank.tool(needs_approval=True)], self.payer
        if in_a_child:
            inner = self.tools

            def delegate():
                return loop(current_call().child(tools=inner, message="Pay."), self.payer)

            self.tools, self.model = (
                [Tool(delegate, effect="idempotent_write")],
                Model([call(name="delegate")]),
            )

    def work(self, **more):
        return loop(
            self.store.start_or_resume("r", tools=self.tools, **{"message": "Pay."} | more), self.model
        )

    def resume(self, **more):
        return loop(self.store.resume("r", tools=self.tools, **more), self.model)

    def approve(self, **more):
        """Works until the payment waits, approves it, and returns its run."""
        with pytest.raises(Paused) as paused:
            self.work(**more)
        self.store.decide(paused.value.run_id, "c1", "approve", step=0, actor="ana")
        return paused.value.run_id

    def stays_cancelled(self, **more):
        for _ in range(2):
            with pytest.raises(Cancelled):
                self.work(**more)
        assert self.bank.paid == []


@pytest.fixture(params=[False, True], ids=["own", "in a child"])
def shop(store, request):
    return Shop(store, request.param)


def test_a_cancellation_voids_the_approval_and_stands_until_the_run_is_reopened(store, shop):
    payer = shop.approve()
    store.cancel("r", "fraud", actor="boss")
    shop.stays_cancelled()
    with pytest.raises(Refused, match="lost its approval"):
        store.decide(payer, "c1", "approve", step=0, actor="ana")
    store.reopen("r", actor="boss", reason="it was no fraud")
    assert store.run(payer).status == "waiting"
    shop.approve()
    assert (shop.work(), len(shop.bank.paid)) == ("done", 1)
    assert store.causes("r").first_cause is None


def test_a_resume_on_purpose_asks_for_the_approval_again(store, shop):
    shop.approve()
    store.cancel("r")
    with pytest.raises((Refused, Paused)):
        shop.resume()
    shop.approve()
    assert (shop.work(), len(shop.bank.paid)) == ("done", 1)


def test_a_resume_with_a_message_that_is_a_retry_is_not_on_purpose(store, shop):
    shop.approve()
    store.cancel("r")
    with pytest.raises(Cancelled):
        shop.resume(message="Pay.")


@pytest.mark.parametrize("approved", [True, False])
def test_a_new_message_goes_on_without_the_calls_that_were_cancelled(store, shop, approved):
    if approved:
        shop.approve()
    else:
        pytest.raises(Paused, shop.work)
    store.cancel("r")
    assert (shop.work(message="Hello?", message_id="m2"), shop.bank.paid) == ("done", [])


def test_a_dropped_call_takes_no_decision_and_never_starts(store):
    shop = Shop(store)
    shop.approve()
    store.cancel("r")
    with store.resume("r", message="Hello?") as run:
        with pytest.raises(Refused, match="cancelled with its run"):
            store.decide("r", "c1", "approve", step=0)
        with pytest.raises(Rejected):
            run.guard("c1", shop.bank.paid.append)
        assert "It has not run" in run.transcript()["messages"][2]["content"]


@pytest.mark.parametrize("late", [False, True], ids=["approved in time", "approved late"])
def test_a_deadline_that_passed_stands_although_the_job_brings_a_new_one(store, shop, late):
    pytest.raises(Paused, shop.work)
    deadline = datetime.now(UTC) + timedelta(seconds=0.5)
    store.cancel("r")
    store.reopen("r", deadline=deadline)
    payer = next(store.runs(status="waiting")).run_id
    if not late:
        store.decide(payer, "c1", "approve")
    eventually(lambda: datetime.now(UTC) > deadline)
    if late:
        store.decide(payer, "c1", "approve")
    shop.stays_cancelled(deadline=timedelta(hours=1))
    assert store.state("r").stop_reason == "deadline"


def test_a_deadline_voids_the_approval_in_a_child_that_it_never_reached(store):
    shop, deadline = Shop(store, in_a_child=True), datetime.now(UTC) + timedelta(seconds=0.2)
    shop.approve()
    store.append("r", [{"type": "run.failed"}])
    store.reopen("r", deadline=deadline)
    eventually(lambda: datetime.now(UTC) > deadline)
    pytest.raises(Paused, shop.resume)
    assert shop.bank.paid == []


def test_a_child_that_was_cancelled_by_itself_stops_its_parent_until_it_is_reopened(store):
    shop = Shop(store, in_a_child=True)
    child = shop.approve()
    store.cancel(child, actor="boss")
    shop.stays_cancelled()
    pytest.raises(Cancelled, shop.resume)
    store.reopen(child)
    shop.approve()
    assert (shop.work(), len(shop.bank.paid)) == ("done", 1)


def test_after_ctrl_c_the_program_goes_on_with_its_approval(store, shop):
    shop.approve()
    store.cancel("r", "interrupt")
    assert (shop.work(), len(shop.bank.paid)) == ("done", 1)


def test_ctrl_c_after_a_cancellation_does_not_undo_it(store, shop):
    shop.approve()
    store.cancel("r", "fraud")
    store.cancel("r", "interrupt")
    shop.stays_cancelled()
    assert store.state("r").stop_reason == "fraud"


def test_a_message_of_the_workers_own_undoes_no_cancellation(store):
    with store.start("r", message="Pay.") as run:
        store.cancel("r")
        run.say("Try another way.")
    pytest.raises(Cancelled, store.start_or_resume, "r")


def test_only_a_run_that_has_stopped_short_can_be_reopened(store):
    run = store.start("r", message="Hello.")
    with pytest.raises(Refused, match="is running, so there is nothing to reopen"):
        store.reopen("r")
    run.fail()
    assert (store.reopen("r", actor="ana").actor, store.state("r").status) == ("ana", "running")
    assert types(store)[-2:] == ["run.failed", "run.reopened"]
