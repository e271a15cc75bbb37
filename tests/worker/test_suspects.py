"""Telling a run that kills its worker from the runs that only shared one with it."""

import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import firstcause
from firstcause import Refused, Reply, Tool
from firstcause.recorder.store import Claim
from firstcause.recorder.worker import dispatcher, trials
from tests.support.agents import Bank, Model, ServiceError, call, eventually, types
from tests.worker.test_work import echo, worker_on

POISONED = """
import os, time, firstcause
store = firstcause.open("runs.db")

def model(messages, **_):
    # Every run is in the middle of a request at the first two deaths.
    is_poison = messages[-1]["content"] == "Poison."
    while store.run("poison" if is_poison else messages[-1]["content"]).epoch < 3:
        if is_poison and all(run.held for run in store.runs()):
            break
        time.sleep(0.01)
    return os._exit(9) if is_poison else "Fine."

worker = firstcause.Worker(store, lease_s=60)
worker.add("shop", lambda run: run.loop(model))
worker.run(until_idle=True)
"""


def make_a_suspect(store, run_id):
    store.send(run_id, "Suspect.", agent="shop")
    for _ in range(2):
        store.claim(run_id, Claim(if_ready=True, lease_s=0.001))
        eventually(lambda: store.run(run_id).abandoned)


def die(store, run_id="r"):
    store.heartbeat(run_id, store.run(run_id).epoch, 1e-6)
    eventually(lambda: store.run(run_id).abandoned)


def held(store):
    return {run.run_id for run in store.runs() if run.held}


def test_a_busy_worker_gets_no_lease_on_a_suspect(store):
    make_a_suspect(store, "r")
    before = types(store)
    with pytest.raises(Refused) as refusal:
        store.claim("r", Claim(if_ready=True, shares_worker=True))
    assert (refusal.value.data["must_be_alone"], types(store)) == (True, before)


def test_a_suspect_has_its_worker_to_itself_until_it_makes_progress(store, monkeypatch):
    monkeypatch.setattr(trials, "CLEARING_S", 0.05)
    is_tried, company = threading.Event(), []

    def model(messages, **_):
        if messages[-1]["content"] == "Suspect.":
            is_tried.set()
            store.send("later", "Hello.", agent="shop")
            threading.Event().wait(0.3)
            company.append((held(store), store.run("later").epoch))
            return Reply(tool_calls=[call(name="wait_for_the_others")])
        if messages[-1]["content"] == "Slow.":
            is_tried.wait(30)
        return echo(messages)

    def wait_for_the_others():
        return [store.wait(run_id, timeout=30).output for run_id in ("slow", "later")]

    make_a_suspect(store, "suspect")
    store.send("slow", "Slow.", agent="shop")
    with worker_on(store, Tool(wait_for_the_others, effect="read"), model=model):
        assert store.wait("suspect", timeout=60).output == 'Re: ["Re: Slow.","Re: Hello."]'
    assert company == [({"suspect"}, 0)]


def test_other_runs_are_served_between_spells_of_trials(sqlite_store, monkeypatch):
    monkeypatch.setattr(trials, "_SPELL_S", 0)
    monkeypatch.setattr(trials, "_OTHER_WORK_A_SPELL", 10**6)
    store, order = sqlite_store, []

    def model(messages, **_):
        order.append(messages[-1]["content"])
        store.send("other", "Hello.", agent="shop", message_id="once")
        return "Done."

    for run_id in "abc":
        make_a_suspect(store, run_id)
    worker_on(store, model=model).run(until_idle=True)
    assert order == ["Suspect.", "Hello.", "Suspect.", "Suspect."]


def test_a_run_that_kills_three_workers_takes_none_of_its_company_with_it(tmp_path):
    with firstcause.open(tmp_path / "runs.db") as store:
        for run_id, message in {"a": "a", "poison": "Poison.", "b": "b"}.items():
            store.send(run_id, message, agent="shop")
        exits = []
        for _ in range(4):
            exits.append(
                subprocess.run([sys.executable, "-c", POISONED], cwd=tmp_path, timeout=120).returncode
            )
            for run_id in held(store):
                store.heartbeat(run_id, store.run(run_id).epoch, 1e-6)
        assert exits == [9, 9, 9, 0]
        ends = [store.wait(run_id, timeout=0) for run_id in ("a", "poison", "b")]
        assert [end.output or end.halted for end in ends] == ["Fine.", "crashes", "Fine."]


@pytest.mark.parametrize("wait_for", ["a retry", "a receipt"])
def test_a_suspect_is_not_held_while_it_waits(tmp_path, wait_for):
    with firstcause.open(tmp_path / "runs.db", policy=firstcause.Policy(backoff_s=10)) as store:
        tool = Bank().tool(settle_s=20)
        store.send("r", "Pay.", agent="shop")
        epoch = store.claim("r", Claim(if_ready=True, tools=[tool.spec])).epoch
        if wait_for == "a receipt":
            responded = {"type": "model.responded", "data": {"tool_calls": [call()]}}
            store.append("r", [responded, {"type": "tool.started", "tool_call_id": "c1"}], epoch=epoch)
        die(store)
        store.claim("r", Claim(if_ready=True))
        die(store)
        busy = ServiceError(429)
        busy.headers = {"retry-after": "20"}
        worker_on(store, tool, model=Model(busy), longest_sleep_s=60).run(until_idle=True)
        assert (types(store)[-1], held(store)) == ("run.parked", set())


def test_a_childs_progress_clears_its_parent_of_earlier_deaths(store):
    store.append("child", {"type": "run.started", "data": {"parent": {"run_id": "r", "tool_call_id": "c"}}})
    make_a_suspect(store, "r")
    third = store.claim("r", Claim(if_ready=True))
    store.append("child", {"type": "model.responded", "data": {"content": "Further."}})
    store.release("r", third.epoch)
    crashes = [third.crashes]
    for _ in range(3):
        crashes.append(store.claim("r", Claim(if_ready=True)).crashes)
        die(store)
    assert crashes == [2, 0, 1, 2]
    with pytest.raises(Refused):
        store.claim("r", Claim(if_ready=True))
    assert store.state("r").halted == "crashes"


def test_after_an_outage_a_suspects_worker_may_renew_before_it_counts_as_dead(sqlite_store, monkeypatch):
    store, looks, ready_runs = sqlite_store, [], sqlite_store.ready_runs
    make_a_suspect(store, "r")
    third = store.claim("r", Claim(if_ready=True))
    die(store)

    def look(*args):
        looks.append(args)
        if len(looks) == 1:
            raise firstcause.Unavailable("the store is away")
        return ready_runs(*args)

    monkeypatch.setattr(store, "ready_runs", look)
    renewing = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: store.heartbeat("r", third.epoch))
    monkeypatch.setattr(dispatcher, "time", renewing)
    worker_on(store).run(until_idle=True)
    assert (store.state("r").halted, held(store)) == (None, {"r"})
