import asyncio
import os
import signal
import threading
import time
from datetime import datetime, timedelta

import pytest

import firstcause
from firstcause import Cancelled, Failed, Paused, Tool, current_call
from tests.support.agents import Bank, Model, ServiceError, call, eventually, loop, once, time_out, types


def test_a_cancellation_lets_the_write_in_flight_finish_and_starts_no_other(quick, take):
    bank, model = Bank(lambda: quick.cancel("r")), Model([call("c1", cents=1), call("c2", cents=2)])
    with pytest.raises(Cancelled):
        loop(take(bank.tool()), model)
    assert (types(quick)[-2:], quick.run("r").held) == (["run.cancelled", "tool.succeeded"], False)
    quick.reopen("r")
    assert (loop(take(bank.tool()), model), len(bank.paid)) == ("done", 2)


def test_a_cancelled_run_still_settles_its_write_by_the_receipt(quick, take):
    with pytest.raises(Cancelled):
        loop(take(Bank(lambda: (quick.cancel("r"), time_out())).tool()), Model([call()]))
    assert types(quick)[-1] == "receipt.checked"


class ComeBackLater(ServiceError):
    headers = {"retry-after": "3000"}


@pytest.mark.parametrize("who", ["tool", "model"])
def test_a_cancellation_from_elsewhere_ends_the_wait_for_a_retry(path, quick, take, who):
    error = ComeBackLater(429)
    run = take(Bank(error).tool())
    with firstcause.open(path) as elsewhere, pytest.raises(Cancelled):
        once(lambda: f"{who}.failed" in types(elsewhere), lambda: elsewhere.cancel("r"))
        loop(run, Model(error if who == "model" else [call()]))


def test_a_deadline_stops_a_model_that_hangs_until_the_run_is_reopened(quick, take):
    never = threading.Event()
    with pytest.raises(Cancelled, match="deadline"):
        loop(take(deadline=timedelta(seconds=0.3)), lambda **_: never.wait())
    never.set()
    assert (quick.state("r").stop_reason, types(quick).count("run.cancelled")) == ("deadline", 1)
    quick.reopen("r")
    assert loop(take(), Model()) == "done"


def test_ctrl_c_in_a_write_is_recorded_and_the_resume_checks_the_receipt(quick):
    bank, model = Bank(lambda: signal.raise_signal(signal.SIGINT)), Model([call()])
    with pytest.raises(KeyboardInterrupt):
        loop(quick.start("r", tools=[bank.tool()]), model)
    assert (quick.state("r").stop_reason, quick.run("r").held) == ("interrupt", False)
    loop(quick.resume("r", tools=[bank.tool()]), model)
    assert len(bank.attempts) == 1


def test_ctrl_c_lets_parallel_writes_finish(quick):
    both = threading.Barrier(2, action=lambda: os.kill(os.getpid(), signal.SIGINT), timeout=30)
    bank = Bank(*[lambda: (both.wait(), eventually(lambda: current_call().cancelled))] * 2)
    with pytest.raises(KeyboardInterrupt):
        loop(quick.start("r", tools=[bank.tool()]), Model([call("a", cents=1), call("b", cents=2)]), True)
    assert types(quick)[-3:] == ["run.cancelled", "tool.succeeded", "tool.succeeded"]


@pytest.mark.parametrize(("cancels", "outcome"), [(1, "tool.succeeded"), (2, "tool.failed")])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_cancelled_task_waits_for_its_write_unless_it_is_cancelled_again(quick, cancels, outcome, parallel):
    async def scenario():
        paying, finish = asyncio.Event(), asyncio.Event()

        async def pay(cents: int):
            paying.set()
            await finish.wait()

        async def look():
            await asyncio.Event().wait()

        async with firstcause.AsyncStore(quick).start("r", tools=[pay, Tool(look, effect="read")]) as run:
            await run.ask(Model([call(), call("c2", "look")]))
            task = asyncio.create_task(run.run_tools(parallel=parallel))
            await paying.wait()
            for _ in range(cancels):
                task.cancel()
                await asyncio.sleep(0.05)
            finish.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(scenario())
    assert [event.type for event in quick.events("r", tool_call_id="c1")][:2] == ["tool.started", outcome]
    assert quick.state("r").status == "cancelled"
    assert quick.call("r", "c1").outcome_unknown == (cancels == 2)


def test_a_task_that_is_cancelled_between_the_start_and_the_tool_leaves_no_doubt(quick):
    bank = Bank()

    async def scenario():
        task, cancelled = asyncio.current_task(), threading.Event()

        def on_event(event):
            if event.type == "tool.started":
                task.get_loop().call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
                cancelled.wait()

        async with firstcause.AsyncStore(quick).start("r", tools=[bank.pay], on_event=on_event) as run:
            await run.ask(Model([call()]))
            await run.run_tools()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert (bank.attempts, quick.call("r", "c1").action) == ([], "retry_write")


def test_an_exception_in_the_callers_own_code_fails_the_run(quick, take):
    with pytest.raises(ZeroDivisionError), take():
        raise ZeroDivisionError
    assert (quick.state("r").status, quick.run("r").held) == ("failed", False)


def delegating_to(*tools, model, **more):
    def delegate():
        return loop(current_call().child(tools=tools, message="Help."), model)

    return Tool(delegate, effect="idempotent_write", **more)


def test_a_child_that_waits_pauses_its_parent_and_the_retry_resumes_the_same_child(quick, take):
    bank, model = Bank(), Model([call(name="delegate")])
    tool = delegating_to(bank.tool(needs_approval=True), model=Model([call()], "paid"))
    for _ in range(2):
        with pytest.raises(Paused) as paused:
            loop(take(tool), model)
    quick.decide(paused.value.run_id, "c1", "approve")
    loop(take(tool), model)
    assert (model.results, len(bank.paid), quick.run("r").errors) == (["paid"], 1, 0)
    assert [child.run_id for child in quick.runs(parent_id="r")] == [
        f"{quick.call('r', 'c1').operation_id}-child"
    ]


def test_a_parents_first_cause_leads_into_the_child_that_failed(quick, take):
    tool = delegating_to(Bank(ServiceError(403)).tool(), model=Model([call()]))
    with pytest.raises(Failed):
        loop(take(tool), Model([call(name="delegate")]))
    [child] = quick.runs(parent_id="r")
    assert (quick.run("r").status, child.status) == ("failed", "failed")
    assert quick.causes("r").origin.run_id == child.run_id


def test_a_failed_child_that_is_asked_for_again_does_not_repeat_its_writes(quick, take):
    bank, model = Bank(), Model([call(name="delegate")], [call(name="delegate")])
    helper = Model([call()], ZeroDivisionError(), "paid")
    loop(take(delegating_to(bank.tool(), model=helper, on_error="return-to-model")), model)
    assert (len(bank.attempts), model.results[-1]) == (1, "paid")
    assert "may have taken effect" in model.results[0]


def test_a_cancellation_reaches_a_child_even_as_a_bare_event(quick, take):
    def hangs(**_):
        quick.append("r", {"type": "run.cancelled"})
        time.sleep(60)

    with pytest.raises(Cancelled):
        loop(take(delegating_to(model=hangs)), Model([call(name="delegate")]))
    assert [(run.status, run.held) for run in quick.runs()] == [("cancelled", False)] * 2


def test_a_child_under_a_plain_write_is_refused_with_the_remedy_before_it_starts(quick, take):
    def delegate():
        return current_call().child(message="Help.")

    with pytest.raises(firstcause.Refused, match="idempotent_write"):
        loop(take(delegate), Model([call(name="delegate")]))
    assert list(quick.runs(parent_id="r")) == []


@pytest.mark.parametrize("presses", [1, 2, 3])
def test_ctrl_c_keeps_the_run_until_an_async_write_has_ended(quick, presses):
    left, held = threading.Event(), []

    async def pay(cents: int):
        try:
            time.sleep(0.3)  # Python misses a signal that comes just as the main thread begins to wait
            for _ in range(presses):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.3)
            if presses > 1:
                await asyncio.Event().wait()
        finally:
            if presses == 3:
                left.wait(30)
            held.append(quick.run("r").held)

    with pytest.raises(KeyboardInterrupt):
        loop(quick.start("r", tools=[pay]), Model([call()]))
    left.set()
    eventually(lambda: not quick.run("r").held)
    assert (held, quick.state("r").stop_reason) == ([True], "interrupt")
    assert quick.call("r", "c1").settled == ("succeeded" if presses == 1 else None)


@pytest.mark.parametrize("failing", ["tool", "caller"])
def test_a_failure_just_after_a_cancellation_does_not_overwrite_it(quick, take, failing):
    def look():
        quick.cancel("r")
        raise ValueError

    with (
        pytest.raises(Cancelled if failing == "tool" else ValueError),
        take(Tool(look, effect="read")) as run,
    ):
        run.ask(Model([call(name="look")]))
        run.run_tools() if failing == "tool" else look()
    assert quick.state("r").status == "cancelled"


def test_a_task_that_is_cancelled_while_its_answer_is_being_stored_cancels_the_run(quick):
    async def scenario():
        task, cancelled = asyncio.current_task(), threading.Event()

        def on_event(event):
            if event.type == "model.responded":
                task.get_loop().call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
                cancelled.wait()

        await quick.start("r", message="Hello", on_event=on_event).aio.ask(Model())

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert (quick.state("r").stop_reason, quick.run("r").held) == ("interrupt", False)


def test_a_deadline_that_the_stores_clock_reaches_first_cancels_the_run(quick, take, monkeypatch):
    class Behind(datetime):
        now = staticmethod(lambda zone: datetime(2019, 1, 1, tzinfo=zone))

    monkeypatch.setattr("firstcause.recorder.held_run.datetime", Behind)
    with pytest.raises(Cancelled, match="deadline"):
        loop(take(deadline="2020-01-01T00:00:00Z"), Model())
    assert quick.state("r").stop_reason == "deadline"
