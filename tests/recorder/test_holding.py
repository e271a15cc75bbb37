import asyncio
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import firstcause
from firstcause import Refused, Unavailable, Unrecorded
from tests.support.agents import Bank, Model, call, eventually, loop, types


class Outage:
    """Stands between a run and its store, and is down for every request while `down` is set."""

    def __init__(self, store, monkeypatch):
        self.down, self.turned_away = False, 0
        for name in ("append", "heartbeat", "heartbeats", "release", "run"):
            monkeypatch.setattr(store, name, self._unless_down(getattr(store, name)))

    def _unless_down(self, method):
        def request(*args, **keywords):
            if self.down:
                self.turned_away += 1
                raise Unavailable("down")
            return method(*args, **keywords)

        return request

    def begin(self):
        self.down = True


def test_closing_the_store_releases_its_runs_and_each_has_its_own_worker_name(path, quick):
    with firstcause.open(path) as store:
        store.start("a", worker="w"), store.start("b", worker="w")
        assert [run.held for run in quick.runs()] == [True, True]
        assert len({run.worker for run in quick.runs()}) == 2
    assert [run.held or run.abandoned for run in quick.runs()] == [False, False]


def test_a_worker_that_lost_its_run_keeps_its_fact_and_starts_nothing(quick, take):
    bank = Bank(lambda: quick.resume("r", take_over=True))
    with pytest.raises(Refused, match="stale_epoch"):
        loop(take(bank.tool()), Model([call("c1", cents=1), call("c2", cents=2)]))
    last = list(quick.events("r"))[-1]
    assert (last.type, last.late, len(bank.paid), quick.run("r").held) == ("tool.succeeded", True, 1, True)


def test_the_heartbeat_outlives_a_blocked_event_loop_an_outage_and_a_fork(path, quick, monkeypatch):
    async def scenario(elsewhere):
        async with firstcause.AsyncStore(quick).start("r", lease_s=0.5):
            outage.begin()
            eventually(lambda: elsewhere.run("r").abandoned)
            outage.down = False
            eventually(lambda: elsewhere.run("r").held)
            if not (child := os.fork()):
                quick.close()
                os._exit(0)
            os.waitpid(child, 0)
            time.sleep(0.6)
            eventually(lambda: elsewhere.run("r").held)

    outage = Outage(quick, monkeypatch)
    with firstcause.open(path) as elsewhere:
        asyncio.run(scenario(elsewhere))


def test_a_resume_can_wait_for_the_holder_to_let_go(quick):
    threading.Timer(0.2, quick.start("r").close).start()
    assert quick.resume("r", wait_s=60).epoch == 2


def test_the_tool_does_not_run_while_the_store_is_unreachable(quick, take, monkeypatch):
    bank, outage = Bank(), Outage(quick, monkeypatch)
    with pytest.raises(Unavailable), take(bank.tool(), outage_s=0.1) as run:
        run.ask(Model([call()]))
        outage.begin()
        run.run_tools()
    assert bank.attempts == []


def test_an_outcome_that_the_store_missed_is_raised_and_sent_again_later(quick, take, monkeypatch):
    outage = Outage(quick, monkeypatch)
    bank = Bank(outage.begin)
    with take(bank.tool(), outage_s=0.1) as run:
        run.ask(Model([call()]))
        with pytest.raises(Unrecorded) as unrecorded:
            run.guard("c1", lambda call: bank.pay(5, call.operation_id))
        outage.down = False
    assert [event.id for event in quick.events("r", type="tool.succeeded")] == [
        unrecorded.value.events[0]["id"]
    ]


def test_an_outcome_waits_for_postgres_to_come_back(own_postgres):
    def crash():
        own_postgres.kill()
        restart.start()

    restart = threading.Timer(0.2, own_postgres.start)
    bank = Bank(crash)
    with firstcause.open(own_postgres.url) as store:
        assert loop(store.start("r", tools=[bank.pay]), Model([call()])) == "done"
        restart.join()
        assert (len(bank.paid), types(store).count("tool.succeeded")) == (1, 1)


def test_every_reply_of_the_store_can_be_lost_once(quick, take, monkeypatch):
    def losing(method):
        def request(run_id, sent, *args, **keywords):
            result = method(run_id, sent, *args, **keywords)
            if repr(sent) not in lost:
                lost.add(repr(sent))
                raise Unavailable("the reply was lost")
            return result

        return request

    lost, bank = set(), Bank()
    for name in ("append", "begin", "claim"):
        monkeypatch.setattr(quick, name, losing(getattr(quick, name)))
    take().close()
    assert loop(take(bank.tool()), Model([call()])) == "done"
    assert (len(bank.attempts), quick.run("r").seq, quick.run("r").epoch) == (1, 10, 2)


def test_ctrl_c_while_a_result_is_being_stored_does_not_lose_it(quick, monkeypatch):
    def interrupt_the_next_append():
        def interrupted(*_, **__):
            monkeypatch.undo()
            raise KeyboardInterrupt

        monkeypatch.setattr(quick, "append", interrupted)

    with pytest.raises(KeyboardInterrupt):
        loop(quick.start("r", tools=[Bank(interrupt_the_next_append).pay]), Model([call()]))
    assert types(quick)[-2:] == ["tool.succeeded", "run.cancelled"]


def test_the_hook_gets_each_event_once_in_order_and_cannot_break_the_run(quick, take):
    def hook(event):
        heard.append(event.seq)
        raise RuntimeError

    heard, bank = [], Bank(lambda: quick.append("r", {"type": "x.from_elsewhere"}))
    take(on_event=hook).close()
    loop(take(bank.tool(), on_event=hook), Model([call(f"c{n}", cents=n) for n in range(3)]), parallel=True)
    assert heard == list(range(1, quick.run("r").seq + 1))


def test_log_records_have_the_ids_and_no_content(quick, caplog):
    with caplog.at_level(logging.DEBUG, "firstcause.recorder"):
        loop(quick.start("r", tools=[Bank().tool()], message="private"), Model([call()], "private"))
    assert [record.type for record in caplog.records] == types(quick)
    assert ("r", 0, "c1") in [(record.run_id, record.step, record.tool_call_id) for record in caplog.records]
    assert "private" not in repr([vars(record) for record in caplog.records])


def test_closing_the_store_waits_for_a_write_in_flight(path, quick):
    store, held = firstcause.open(path), []
    bank = Bank(lambda: (eventually(lambda: run.closed), time.sleep(0.1), held.append(quick.run("r").held)))
    run = store.start("r", tools=[bank.tool()])
    run.model_responded(tool_calls=[call()])
    with ThreadPoolExecutor() as pool:
        pool.submit(run.run_tools)
        eventually(lambda: bank.paid)
        store.close()
    assert (held, types(quick)[-1], quick.run("r").held) == ([True], "tool.succeeded", False)


@pytest.mark.parametrize("closer", ["the tool", "its event loop"])
def test_a_store_that_cannot_wait_for_a_write_leaves_its_lease_to_run_out(path, quick, closer):
    store = firstcause.open(path)

    async def scenario():
        paying, finish = asyncio.Event(), asyncio.Event()

        async def pay(cents: int):
            if closer == "the tool":
                await asyncio.to_thread(store.close)
            paying.set()
            await finish.wait()

        run = store.start("r", tools=[pay], outage_s=0, lease_s=600).aio
        await run.model_responded(tool_calls=[call()])
        task = asyncio.create_task(run.run_tools())
        await paying.wait()
        store.close()
        assert quick.run("r").held
        finish.set()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(scenario())
    assert quick.call("r", "c1").outcome_unknown


def test_a_tool_can_tell_that_its_worker_has_been_cut_off_for_a_whole_lease(quick, take, monkeypatch):
    def down(*_):
        raise Unavailable("down")

    def pay(cents: int):
        with monkeypatch.context() as outage:
            outage.setattr(quick, "heartbeats", down)
            eventually(lambda: firstcause.current_call().cancelled)
        eventually(lambda: not firstcause.current_call().cancelled)

    assert loop(take(pay, lease_s=0.4), Model([call()])) == "done"


def test_a_message_for_a_run_that_is_lost_raises(quick, take):
    with take() as run, quick.resume("r", take_over=True), pytest.raises(Refused, match="stale_epoch"):
        run.say("Also refund B.")


def test_waiting_for_a_lease_takes_no_thread_that_its_holder_needs(quick):
    async def scenario():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        store = firstcause.AsyncStore(quick)
        holder = await store.start("r")
        waiter = asyncio.create_task(store.resume("r", wait_s=20))
        await asyncio.sleep(0.1)
        await holder.close()
        return (await waiter).epoch

    assert asyncio.run(scenario()) == quick.run("r").epoch
