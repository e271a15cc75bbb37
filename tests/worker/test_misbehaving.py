"""People who stop a run between its turns, and agents that do not keep to the pattern."""

import threading
import time
from datetime import timedelta

import pytest

import firstcause
from firstcause import Refused, Tool, Worker
from firstcause.recorder.store import Claim
from tests.support.agents import Bank, Model, ServiceError, call, eventually, types
from tests.worker.test_work import echo, ready, said, worker_on


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.mark.parametrize("before_the_end", [False, True])
def test_a_cancellation_between_turns_stops_the_next_message(store, before_the_end):
    bank = Bank()
    with store.start("r", agent="shop", message="Hello") as run:
        run.ask(echo)
        store.send("r", "Pay.")
        for kind in ("run.completed", "run.cancelled")[:: -1 if before_the_end else 1]:
            store.append("r", {"type": kind})
    worker = worker_on(store, bank.tool())
    worker.run(until_idle=True)
    assert (store.wait("r", timeout=0).status, bank.paid) == ("cancelled", [])

    store.reopen("r")
    worker.run(until_idle=True)
    assert (len(bank.paid), types(store).count("run.completed")) == (1, 2)


def test_a_message_to_a_failed_run_does_not_set_off_what_it_left_undone(store):
    def look():
        raise ServiceError(403)

    bank, model = Bank(), Model([call("c0", "look"), call()])
    worker = worker_on(store, Tool(look, effect="read"), bank.tool(), model=model)
    for text, status in (("Pay.", "failed"), ("Never mind.", "completed")):
        store.send("r", text, agent="shop")
        worker.run(until_idle=True)
        assert store.run("r").status == status
    assert bank.paid == [] and "has not run" in model.results[1]


def test_a_restored_run_with_a_queued_message_must_be_adopted(store, tmp_path):
    store.start("r", agent="shop", message="Hello").loop(echo)
    store.send("r", "Pay.")
    with firstcause.open(tmp_path / "copy.db") as copy:
        copy.restore(store.export_lines(firstcause.projections.proof.views.ExportQuery()))
        assert (copy.run("r").needs_adoption, ready(copy)) == (True, [])


def delegate_to(tool, model=echo):
    def delegate():
        with firstcause.current_call().child(message="Pay.", tools=[tool]) as child:
            return child.loop(model)

    return delegate


def test_a_shutdown_keeps_a_parent_while_its_child_writes(store):
    paying, may_end = threading.Event(), threading.Event()
    bank = Bank(lambda: (paying.set(), may_end.wait()))
    tool = Tool(delegate_to(bank.tool()), effect="read")
    store.send("r", "Go.", agent="shop")
    with worker_on(store, tool, model=Model([call(name="delegate")])) as worker:
        assert paying.wait(30)
        worker.stop()
        time.sleep(0.3)
        was_held = store.run("r").held
        may_end.set()
    assert (was_held, ready(store)) == (True, ["r"])


def test_a_childs_expiry_that_passed_while_a_sibling_ran_wakes_the_parent(store):
    asking = Bank().tool(needs_approval=True, approval_timeout=timedelta(seconds=0.05))
    tools = Tool(delegate_to(asking), effect="idempotent_write"), Tool(lambda: time.sleep(0.2), name="slow")
    store.send("r", "Go.", agent="shop")
    with worker_on(store, *tools, model=Model([call(name="delegate"), call("c2", "slow")])):
        eventually(lambda: store.run("r").status == "completed")


def test_a_childs_progress_counts_for_a_parent_whose_worker_dies(store):
    store.send("r", "Go.", agent="shop")
    store.append("child", {"type": "run.started", "data": {"parent": {"run_id": "r", "tool_call_id": "c"}}})
    for _ in range(4):
        assert store.claim("r", Claim(if_ready=True, lease_s=0.001)).crashes == 0
        store.append("child", {"type": "model.responded", "data": {"content": "Further."}})
        eventually(lambda: store.run("r").abandoned)


def test_an_agents_own_last_message_opens_no_turn(store):
    worker = Worker(store)
    worker.add("shop", lambda run: (run.ask(echo), run.say("A note."))[0].content)
    store.send("r", "Hello", agent="shop")
    worker.run(until_idle=True)
    assert said(store) == ["Hello", "Re: Hello", "A note."]


def test_an_agent_that_lets_go_without_an_answer_fails_its_run(store):
    worker = Worker(store)
    worker.add("shop", lambda run: run.close())
    store.send("r", "Hello", agent="shop")
    worker.run(until_idle=True)
    assert (store.wait("r", timeout=0).status, store.run("r").held) == ("failed", False)


def test_an_agent_that_hangs_does_not_keep_a_cancelled_run(store):
    began, may_end = threading.Event(), threading.Event()
    hanging = Worker(store, lease_s=0.5)
    hanging.add("shop", lambda run: (began.set(), may_end.wait()))
    store.send("r", "One", agent="shop")
    with hanging:
        assert began.wait(30)
        store.cancel("r")
        store.send("r", "Two")
        with worker_on(store):
            assert store.wait("r", timeout=30).output == "Re: Two"
        may_end.set()


def test_what_a_worker_refuses_at_once(store, shared_service):
    def generator(run):
        yield

    with pytest.raises(TypeError, match="generator"):
        Worker(store).add("shop", generator)
    with pytest.raises(Refused, match="not a number"):
        Worker(store).add("shop", echo, deadline=30)
    with (
        firstcause.open(shared_service.url, token="wrong") as remote,
        pytest.raises(Refused),
        worker_on(remote),
    ):
        pass
