"""Many async runs at once, which share one thread and their commits."""

import asyncio
import threading

import pytest
from pydantic import BaseModel, field_validator

import firstcause
from firstcause import Tool
from tests.support.agents import Bank, Model, call, types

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
    assert sum(bool(stored) for commit in offered for stored in commit) == 6 * len(RUNS) > len(offered)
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
