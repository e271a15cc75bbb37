"""The worker, budgets and decisions that change, in every framework."""

import importlib
import pkgutil
import time
from datetime import timedelta

import pytest

from firstcause import Budget, Paused, Receipt, Refused, Tool, Worker
from tests.integrations import drivers
from tests.integrations import world as given
from tests.integrations.drivers import Job
from tests.integrations.world import ANSWER, REQUEST, World, call, calls, says
from tests.support.agents import eventually

LOOKUP = calls(call("c0", "lookup_order", order_id="A-1"))
REFUND = calls(call("c1", "refund", order_id="A-1", amount_cents=500))
RESEARCH = calls(call("c5", "research", question="What is owed?"))
LESS = {"order_id": "A-1", "amount_cents": 300}
ASKED_BY = {"framework": {}, "log": {"needs_approval": False, "approval_above": 100}}


class Desk:
    def __init__(self, driver, store, world):
        self.driver, self.store, self.world = driver, store, world

    def worker(self, **options):
        worker = Worker(self.store)
        worker.add("support", self.driver.for_worker(self.world, self.store, Job()), **options)
        return worker

    def send(self, message=REQUEST):
        self.store.send("r1", message, agent="support")

    def serve(self, **options):
        self.worker(**options).run(until_idle=True)
        return self.store.wait("r1", timeout=0)

    def invoke(self, **job):
        return self.driver.work(self.world, self.store, Job(**job))

    def declare_refund(self, monkeypatch, **declared):
        tools = [
            *(each for each in self.world.tools if each.name != "refund"),
            Tool(name="refund", **declared),
        ]
        monkeypatch.setattr(World, "tools", tools)

    def assert_at_rest(self):
        before = self.store.run("r1").seq, len(self.world.shown)
        self.serve()
        assert (self.store.run("r1").seq, len(self.world.shown)) == before
        assert list(self.store.runs(ready=True)) == []

    def assert_never_stopped(self):
        for run in self.store.runs():
            assert not {"run.failed", "run.cancelled"} & {each.type for each in self.store.events(run.run_id)}

    @property
    def paid(self):
        return [entry["amount_cents"] for entry in self.world.ledger]

    @property
    def told(self):
        return self.world.shown[-1]["results"]["c1"]


@pytest.fixture(params=[module.name for module in pkgutil.iter_modules(drivers.__path__)])
def open_desk(request, store, tmp_path_factory):
    driver = importlib.import_module(f"{drivers.__name__}.{request.param}")
    return lambda *script, **options: Desk(
        driver, store, World(str(tmp_path_factory.mktemp("world")), list(script), **options)
    )


def test_queued_messages_are_answered_in_order_around_an_approval(open_desk, store):
    desk = open_desk(LOOKUP, REFUND, says(ANSWER), says("Two."), says("Three."))
    desk.send()
    desk.send("More.")
    assert desk.serve().needs_person
    desk.send("More.")
    desk.assert_at_rest()

    store.decide("r1", "c1", "approve")
    assert (desk.serve().output, desk.paid) == ("Three.", [500])
    assert desk.world.shown[-1]["user_messages"] == [REQUEST, "More.", "More."]
    assert [each.data["output"] for each in store.events("r1", type="run.completed")] == [
        ANSWER,
        "Two.",
        "Three.",
    ]
    desk.assert_at_rest()


def test_a_decision_in_a_sub_agent_wakes_its_parent(open_desk, store):
    desk = open_desk(RESEARCH, says(ANSWER), child_script=[REFUND, says("Paid.")])
    desk.send()
    assert desk.serve().needs_person
    desk.assert_at_rest()
    (child,) = store.runs(parent_id="r1")
    store.decide(child.run_id, "c1", "approve", arguments=LESS)
    assert (desk.serve().output, desk.paid) == (ANSWER, [300])


def test_a_write_that_needs_a_person_causes_no_more_work(open_desk, store):
    desk = open_desk(REFUND, says(ANSWER), needs_approval=False, has_receipt=False, refund_fault="lose_reply")
    desk.send()
    assert desk.serve().needs_person
    desk.assert_at_rest()
    store.receipt("r1", "c1", "applied")
    assert (desk.serve().output, desk.paid) == (ANSWER, [500])


def test_a_run_is_finished_after_a_crash(workers, open_shop, db, store):
    shop = open_shop(db, REFUND, says(ANSWER), needs_approval=False, refund_fault="kill")
    assert shop.work().ending == "killed"
    driver = importlib.import_module(f"{drivers.__name__}.{workers.framework}")
    worker = Worker(store)
    worker.add(store.state("r1").agent, driver.for_worker(shop.world, store, Job()))
    with worker:
        assert (store.wait("r1", timeout=30).output, len(shop.world.ledger)) == (ANSWER, 1)


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_shutdown_in_mid_write_leaves_the_run_to_the_next_worker(open_desk, store, in_a_child):
    desk = open_desk(
        RESEARCH if in_a_child else REFUND,
        says(ANSWER),
        child_script=[REFUND, says("Paid.")],
        needs_approval=False,
        errors_to_model=True,
        refund_fault="hold",
    )
    desk.send()
    with desk.worker() as worker:
        desk.world.wait_for("ledger")
        worker.stop()
        time.sleep(0.3)  # so that the framework is interrupted while the write is in flight
        desk.world.note("released")
    assert store.state("r1").status == "running"
    assert (desk.serve().output, desk.paid) == (ANSWER, [500])
    assert "let go" not in str(desk.world.shown)
    assert not [each for run in store.runs() for each in store.events(run.run_id, type="tool.failed")]
    desk.assert_never_stopped()


def test_a_long_wait_for_a_receipt_lets_go_of_the_run(open_desk, store, monkeypatch):
    desk = open_desk(
        REFUND, says(ANSWER), needs_approval=False, errors_to_model=True, refund_fault="lose_reply"
    )
    desk.declare_refund(monkeypatch, receipt=Receipt(lambda _: None, settle_s=600))
    desk.send()
    desk.worker().run(until_idle=True)
    run = store.run("r1")
    assert (run.status, run.held, len(desk.world.shown)) == ("running", False, 1)
    assert run.ready_at > run.updated_at
    store.receipt("r1", "c1", "applied")
    assert (desk.serve().output, desk.paid) == (ANSWER, [500])
    desk.assert_never_stopped()


def test_a_message_after_a_cancellation_drops_the_call_that_waited(open_desk, store):
    desk = open_desk(REFUND, says(ANSWER), says("Nothing was paid."))
    desk.send()
    desk.serve()
    store.cancel("r1")
    desk.send("Never mind.")
    assert (desk.serve().output, desk.paid) == ("Nothing was paid.", [])


def test_tools_that_are_given_to_the_worker_are_refused_rather_than_ignored(open_desk):
    desk = open_desk(REFUND, says(ANSWER), needs_approval=False)
    desk.send()
    assert (desk.serve(tools=[Tool(name="refund", needs_approval=True)]).status, desk.paid) == ("failed", [])


@pytest.mark.parametrize(("reason", "limit"), [("steps", 1), ("tokens", 10), ("usd", 1e-6)])
def test_a_spent_budget_pauses_the_run_until_it_is_reopened(open_desk, store, monkeypatch, reason, limit):
    desk = open_desk(REFUND, says(ANSWER), needs_approval=False, errors_to_model=True)
    for owner, name, value in (
        (given, "MODEL", "gpt-4o"),
        (given, "PROVIDER", "openai"),
        (desk.driver.Scripted, "model", "gpt-4o"),
        (desk.driver.Scripted, "provider", "openai"),
        (desk.driver.Scripted, "system", "openai"),
    ):
        if isinstance(getattr(owner, name, None), str):
            monkeypatch.setattr(owner, name, value)
    for _ in range(2):
        with pytest.raises(Paused) as paused:
            desk.invoke(budget=Budget(**{reason: limit}))
        assert (paused.value.halted, len(desk.world.shown)) == (reason, 1)
    store.reopen("r1", budget=Budget(**{reason: 100}))
    assert (desk.invoke(), desk.paid) == (ANSWER, [500])
    desk.assert_never_stopped()


def test_a_sub_agent_spends_its_parents_budget(open_desk, store):
    desk = open_desk(
        RESEARCH,
        says(ANSWER),
        child_script=[REFUND, says("Paid.")],
        needs_approval=False,
        errors_to_model=True,
    )
    desk.send()
    assert desk.serve(budget=Budget(steps=2)).halted == "steps"
    desk.assert_at_rest()
    store.reopen("r1", budget=Budget(steps=10))
    assert (desk.serve().output, desk.paid) == (ANSWER, [500])
    desk.assert_never_stopped()


@pytest.mark.parametrize("asked_by", ["framework", "log"])
def test_a_call_runs_with_a_persons_arguments_and_the_model_is_told(open_desk, store, asked_by):
    desk = open_desk(REFUND, says(ANSWER), says("Two."), **ASKED_BY[asked_by])
    desk.send()
    desk.serve()
    store.decide("r1", "c1", "approve", arguments=LESS)
    for answer in (ANSWER, "Two."):
        assert (desk.serve().output, desk.paid) == (answer, [300])
        assert desk.told.count("A person changed the arguments of this call to") == 1
        desk.send("More.")


def test_a_persons_arguments_are_validated(open_desk, store):
    desk = open_desk(REFUND, says(ANSWER), errors_to_model=True)
    desk.send()
    desk.serve()
    store.decide("r1", "c1", "approve", arguments=LESS | {"amount_cents": "many"})
    assert (desk.serve().output, desk.paid) == (ANSWER, [])
    assert "amount_cents" in desk.told


@pytest.mark.parametrize("asked_by", ["framework", "log"])
def test_a_withdrawal_takes_back_the_arguments_and_no_saved_state_undoes_it(open_desk, store, asked_by):
    desk = open_desk(REFUND, says(ANSWER), **ASKED_BY[asked_by])
    with pytest.raises(Paused):
        desk.invoke()
    store.decide("r1", "c1", "approve", arguments=LESS)
    store.withdraw("r1", "c1")
    with pytest.raises(Refused, match="withdrawn"):
        desk.invoke(decisions={"c1": "approve"})
    with pytest.raises(Paused):
        desk.invoke()
    store.decide("r1", "c1", "approve")
    assert (desk.invoke(), desk.paid) == (ANSWER, [500])
    assert "changed" not in desk.told


def test_an_approval_that_expires_is_a_rejection(open_desk, store, monkeypatch):
    desk = open_desk(REFUND, says(ANSWER))
    desk.declare_refund(monkeypatch, approval_timeout=timedelta(seconds=0.2))
    desk.send()
    with desk.worker():
        eventually(lambda: store.state("r1").status == "completed")
    assert (desk.paid, "expired" in desk.told) == ([], True)


def test_one_approval_answers_both_the_log_and_the_framework(open_desk, store):
    desk = open_desk(REFUND, says(ANSWER), approval_above=100)
    desk.send()
    desk.serve()
    store.decide("r1", "c1", "approve")
    assert (desk.serve().output, desk.paid) == (ANSWER, [500])
