"""Many async runs at once, which share one thread and their commits."""

import asyncio
import contextvars
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, field_validator

import firstcause
from firstcause import Tool
from firstcause.recorder import awaiting, keeper
from firstcause.recorder.committer import Committer, before_blocking
from firstcause.recorder.keeper import POLL_S
from firstcause.recorder.steps import Offer
from firstcause.recorder.store import AppendRequest, Claim
from firstcause.recorder.threads import Pool
from tests.support.agents import Bank, Model, call, eventually, types

RUNS = [f"run-{number}" for number in range(20)]


def together(store, tools_of, steps=3, before_a_reply=lambda run_id, step: None):
    """What each run's loop returns or raises. The models all answer at the same moment."""

    async def work(run_id, everyone):
        script = Model(*([call(f"c{step}", cents=step)] for step in range(steps)))

        async def model(messages, **_):
            if not script.seen:
                await everyone.wait()
            before_a_reply(run_id, len(script.seen))
            return script(messages)

        async with firstcause.AsyncStore(store).start(run_id, tools=tools_of(run_id), message="Pay.") as run:
            return await run.loop(model)

    async def scenario():
        everyone = asyncio.Barrier(len(RUNS))
        return await asyncio.gather(*(work(run_id, everyone) for run_id in RUNS), return_exceptions=True)

    return dict(zip(RUNS, asyncio.run(scenario()), strict=True))


def watch_commits(store, monkeypatch, reply=lambda is_stored: is_stored):
    sizes, try_commit = [], store.database.try_commit
    monkeypatch.setattr(
        store.database,
        "try_commit",
        lambda commits: (sizes.append(len(commits)), reply(try_commit(commits)))[1],
    )
    return sizes


def test_their_steps_share_commits_and_are_stored_as_a_lone_runs_are(store, monkeypatch):
    bank = Bank()
    alone = Model(*([call(f"c{step}", cents=step)] for step in range(3)))
    store.start("alone", tools=[Bank().tool()], message="Pay.").loop(alone)
    offered, try_appends = [], store.try_appends
    monkeypatch.setattr(store, "try_appends", lambda some: offered.append(try_appends(some)) or offered[-1])
    assert set(together(store, lambda _: [bank.tool()]).values()) == {"done"}
    assert len(bank.paid) == len(set(bank.paid)) == 3 * len(RUNS)
    assert all(types(store, run_id) == types(store, "alone") for run_id in RUNS)
    assert sum(bool(stored) for commit in offered for stored in commit) == 8 * len(RUNS) > len(offered)
    assert store.verify().ok


def test_a_shared_commit_whose_answer_is_lost_repeats_no_write(store, monkeypatch):
    bank = Bank()
    sizes = watch_commits(store, monkeypatch, reply=lambda is_stored: False)
    assert set(together(store, lambda _: [bank.tool()]).values()) == {"done"}
    assert sizes and len(bank.paid) == len(set(bank.paid)) == 3 * len(RUNS)
    assert all(types(store, run_id).count("tool.started") == 3 for run_id in RUNS)


def test_a_run_that_another_process_cancels_stops_and_its_neighbours_go_on(db):
    banks = {run_id: Bank() for run_id in RUNS}
    with firstcause.open(db) as store, firstcause.open(db) as other:

        def cancel_one(run_id, step):
            if (run_id, step) == (RUNS[7], 1):
                other.cancel(run_id)

        ends = together(store, lambda run_id: [banks[run_id].tool()], before_a_reply=cancel_one)
    assert isinstance(ends.pop(RUNS[7]), firstcause.Cancelled) and len(banks.pop(RUNS[7]).paid) == 1
    assert set(ends.values()) == {"done"} and {len(bank.paid) for bank in banks.values()} == {3}


@pytest.mark.parametrize("blocker", ["validator", "approval rule"])
def test_users_code_that_blocks_in_one_run_holds_up_no_other(quick, blocker):
    finished, others_are_done = [], threading.Event()

    def block(*_):
        if not others_are_done.wait(60):
            finished.append("it gave up")

    class Slow(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def look_up(cls, cents):
            return block() or cents

    def note(run_id, step):
        if step == 1:
            finished.append(run_id)
            if len(finished) == len(RUNS) - 1:
                others_are_done.set()

    slow = {"schema": Slow} if blocker == "validator" else {"needs_approval": block}

    def tools_of(run_id):
        return [Tool(lambda cents: "paid", name="pay", **(slow if run_id == RUNS[0] else {}))]

    assert set(together(quick, tools_of, steps=1, before_a_reply=note).values()) == {"done"}
    assert sorted(finished) == sorted(RUNS) and finished[-1] == RUNS[0]


@pytest.mark.parametrize("blocker", ["validator", "approval rule"])
def test_more_of_it_can_block_at_once_than_the_store_has_threads(tmp_path, monkeypatch, blocker):
    monkeypatch.setattr(keeper, "_WORKING_THREADS", 3)
    arrived, everyone_is_here = [], threading.Event()

    def block(*_):
        arrived.append(threading.get_ident())
        if len(set(arrived)) == len(RUNS):
            everyone_is_here.set()
        everyone_is_here.wait(5)

    class Slow(BaseModel):
        cents: Annotated[int, AfterValidator(lambda cents: block() or cents)]

    slow = {"schema": Slow} if blocker == "validator" else {"needs_approval": block}
    with firstcause.open(tmp_path / "runs.db") as store:
        ended = together(store, lambda _: [Tool(lambda cents: "paid", name="pay", **slow)], steps=1)
    assert set(ended.values()) == {"done"}
    assert len(set(arrived[: len(RUNS)])) == len(RUNS)


def test_a_task_that_is_cancelled_while_its_result_is_being_stored_keeps_the_result(quick, monkeypatch):
    bank = Bank()

    async def scenario():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def cancel_once_paid(is_stored):
            if bank.paid and not task.cancelling():
                cancelled = threading.Event()
                loop.call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
                cancelled.wait()
            return is_stored

        watch_commits(quick, monkeypatch, cancel_once_paid)
        await quick.start("r", tools=[bank.tool()], message="Pay.").aio.loop(Model([call()]))

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert len(bank.paid) == types(quick).count("tool.succeeded") == 1
    assert quick.run("r").status == "cancelled"


@pytest.mark.parametrize("meanwhile", ["cancelled", "taken over", "taken over unnoticed"])
def test_a_write_does_not_begin_if_its_run_stopped_while_the_event_loop_stood_still(
    quick, monkeypatch, meanwhile
):
    bank, run = Bank(), quick.start("r", message="Pay.")
    run.add_tools(bank.tool())
    held, invoke = run._held, awaiting._invoke

    async def after_standing_still(step):
        if step.writes and not held.is_gone():
            if meanwhile == "taken over unnoticed":  # as when the whole process was frozen
                held.keeper.forget(held)
                time.sleep(2 * POLL_S)
                held.renewed_at -= held.lease_s
            quick.cancel("r") if meanwhile == "cancelled" else quick.claim("r", Claim(take_over=True))
            eventually(lambda: held.must_stop() or held.may_be_lost())
        return await invoke(step)

    monkeypatch.setattr(awaiting, "_invoke", after_standing_still)
    with pytest.raises(firstcause.Cancelled if meanwhile == "cancelled" else firstcause.Refused):
        asyncio.run(run.aio.loop(Model([call()])))
    assert (types(quick).count("tool.started"), bank.attempts) == (1, [])


def test_a_plan_that_blocks_after_a_slow_commit_holds_up_none_of_its_round():
    all_wait, may_commit, other_ended = threading.Event(), threading.Event(), threading.Event()
    committer = Committer(Pool(4))

    def try_appends(requests):
        may_commit.wait(30)
        return [None] * len(requests)

    def plan(before=lambda: None, after=lambda: None, offers=True):
        before()
        if offers:
            yield Offer(SimpleNamespace(try_appends=try_appends), None)
        return after()

    def begin(**parts):
        return committer.advance(plan(**parts), None, contextvars.copy_context())

    async def scenario():
        blocked = begin(before=all_wait.wait, after=lambda: other_ended.wait(10))
        other = begin(after=other_ended.set)
        all_wait.set()
        eventually(lambda: not (committer._waiting or committer._offering) and committer._tasks_begun >= 3)
        await begin(offers=False)
        eventually(lambda: not committer._is_watched)
        may_commit.set()
        return (await asyncio.gather(blocked, other))[0].value

    assert asyncio.run(scenario()) is True


def test_a_run_that_another_process_has_moved_costs_its_round_no_lock(db):
    note = {"type": "message.added", "data": {"role": "user", "content": "Hello."}}
    with firstcause.open(db) as store, firstcause.open(db) as other:
        runs = [store.start(run_id, message="Pay.") for run_id in "abc"]
        other.label("b", {"moved": True})
        stored = store.try_appends([AppendRequest(run.run_id, [note], None, run.epoch) for run in runs])
        assert [events and events[0].seq for events in stored] == [3, None, 3]
        assert [types(store, run_id).count("message.added") for run_id in "abc"] == [2, 1, 2]
        assert store.verify().ok


OUTLASTS_THE_MAIN_THREAD = """
import asyncio, threading, firstcause
is_paying = threading.Event()

def pay():
    is_paying.set()
    threading.main_thread().join()
    return "paid"

def model(messages, **_):
    if messages[-1]["role"] == "tool":
        return messages[-1]["content"]
    return firstcause.Reply(tool_calls=[{"id": "c1", "name": "pay", "arguments": {}}])

run = firstcause.open("runs.db").start("r", tools=[firstcause.Tool(pay, effect="write")], message="Pay.")
threading.Thread(target=lambda: print(asyncio.run(run.aio.loop(model)))).start()
is_paying.wait()
"""


def test_a_run_goes_on_when_the_main_thread_has_ended(tmp_path):
    command = [sys.executable, "-c", OUTLASTS_THE_MAIN_THREAD]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (ended.stdout, ended.stderr) == ("paid\n", "")


def test_an_offer_is_stored_however_many_other_plans_keep_coming():
    committer, all_wait, order = Committer(Pool(1)), threading.Event(), []

    def offering():
        all_wait.wait()
        yield Offer(SimpleNamespace(try_appends=lambda _: order.append("stored")), None)

    def appending_by_itself():
        before_blocking()
        yield order.append("another")

    async def scenario():
        plans = [offering(), *(appending_by_itself() for _ in range(300))]
        answers = [committer.advance(plan, None, contextvars.copy_context()) for plan in plans]
        all_wait.set()
        await asyncio.gather(*answers)

    asyncio.run(scenario())
    assert order.index("stored") < 100
