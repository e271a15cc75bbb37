"""Which runs a worker takes, and what it does with them."""

import asyncio
import threading
import time
from datetime import timedelta

import pytest
import sqlalchemy

import firstcause
from firstcause import NotApplied, Refused, Reply, Tool, Worker
from firstcause.eventstore.postgres_session import Session
from firstcause.recorder import assignment
from firstcause.recorder.held_run import HeldRun
from tests.support.agents import Bank, Model, ServiceError, call, eventually, time_out, types


def echo(messages, **_):
    """Pays when told to, and otherwise repeats the newest message."""
    if messages[-1]["content"] == "Pay.":
        return Reply(tool_calls=[call(f"c{len(messages)}")])
    return f"Re: {messages[-1]['content']}"


def worker_on(store, *tools, model=echo, options=None, **settings):
    worker = Worker(store, **settings)
    worker.add("shop", lambda run: run.loop(model), tools=tools, **options or {})
    return worker


def said(store, run_id="r"):
    return [each["content"] for each in store.transcript(run_id)["messages"] if each["role"] != "tool"]


def ready(store):
    return [run.run_id for run in store.runs(ready=True)]


def test_messages_are_answered_once_each_and_in_order(store):
    for text, message_id in (("One", "m1"), ("Two", "m2"), ("One", "m1"), ("Two", None)):
        store.send("r", text, agent="shop", message_id=message_id)
    store.send("other", "Hello", agent="another")
    assert (ready(store), store.backlog().ready_runs) == (["r", "other"], 2)

    worker_on(store, options={"system": "Be brief."}).run(until_idle=True)
    store.send("r", "One", message_id="m1")
    assert said(store) == ["Be brief.", "One", "Re: One", "Two", "Re: Two", "Two", "Re: Two"]
    assert (store.wait("r", timeout=0).output, ready(store)) == ("Re: Two", ["other"])
    assert store.verify().ok


def test_what_send_refuses(store):
    store.send("r", "One", agent="shop", message_id="m1")
    for code, run_id, more in (
        ("not_found", "new", {}),
        ("invalid_request", "r", {"agent": "another"}),
        ("id_conflict", "r", {"message_id": "m1"}),
    ):
        with pytest.raises(Refused) as refusal:
            store.send(run_id, "Two", **more)
        assert refusal.value.code == code
    with pytest.raises(TimeoutError, match="no worker has it"):
        store.wait("r", timeout=0.01)


def test_a_message_to_a_waiting_run_decides_nothing_and_is_answered_afterwards(store):
    bank = Bank()
    with worker_on(store, bank.tool(needs_approval=True)):
        store.send("r", "Pay.", agent="shop")
        assert store.wait("r", timeout=30).status == "waiting"
        store.send("r", "Yes, do it.")
        assert (ready(store), store.backlog().waiting_decisions, bank.paid) == ([], 1, [])
        store.decide("r", "c1", "approve", actor="ana")
        assert store.wait("r", timeout=30).output == "Re: Yes, do it."
    assert (len(bank.paid), types(store).count("run.completed")) == (1, 2)


def test_a_write_that_needs_a_person_causes_no_work_until_they_answer(store):
    bank = Bank(time_out)
    worker = worker_on(store, bank.tool(receipt=None))
    store.send("r", "Pay.", agent="shop")
    worker.run(until_idle=True)
    state = store.wait("r", timeout=0)
    worker.run(until_idle=True)
    assert (state.needs_person, store.run("r").seq, ready(store)) == (True, state.seq, [])

    store.receipt("r", "c1", "applied", result="paid")
    worker.run(until_idle=True)
    assert (store.wait("r", timeout=0).output, len(bank.paid)) == ("Re: paid", 1)


def delegating(store, bank, **tool):
    def delegate():
        with firstcause.current_call().child(message="Pay.", tools=[bank.tool(**tool)]) as child:
            return child.loop(echo)

    model = Model([call(name="delegate")])
    return worker_on(store, Tool(delegate, effect="idempotent_write"), model=model, longest_sleep_s=0.1)


def test_a_decision_in_a_child_run_wakes_its_parent(store):
    bank = Bank()
    worker = delegating(store, bank, needs_approval=True)
    store.send("r", "Go.", agent="shop")
    worker.run(until_idle=True)
    [child] = store.runs(parent_id="r")
    assert (store.wait("r", timeout=0).needs_person, ready(store)) == (True, [])

    store.decide(child.run_id, "c1", "approve", actor="ana")
    assert ready(store) == ["r"]
    worker.run(until_idle=True)
    assert (store.run("r").status, len(bank.paid), store.verify().ok) == ("completed", 1, True)


@pytest.mark.parametrize("in_child", [False, True])
def test_a_long_wait_for_a_receipt_lets_go_of_the_run_and_wakes_once(sqlite_store, in_child):
    store, bank = sqlite_store, Bank(TimeoutError())
    worker = (
        delegating(store, bank, settle_s=0.6)
        if in_child
        else worker_on(store, bank.tool(settle_s=0.6), longest_sleep_s=0.1)
    )
    store.send("r", "Pay.", agent="shop")
    began = time.monotonic()
    with worker:
        assert store.wait("r", timeout=30).status == "completed"
    assert time.monotonic() - began >= 0.6
    assert (types(store).count("run.parked"), len(bank.attempts), len(bank.paid)) == (1, 2, 1)


def test_a_long_retry_after_lets_go_of_the_run(sqlite_store):
    busy = ServiceError(429)
    busy.headers = {"retry-after": "50"}
    sqlite_store.send("r", "Hello", agent="shop")
    worker_on(sqlite_store, model=Model(busy)).run(until_idle=True)
    run = sqlite_store.run("r")
    assert (run.held, ready(sqlite_store), run.status) == (False, [], "running")
    assert timedelta(seconds=45) < run.ready_at - run.updated_at < timedelta(seconds=65)


def test_an_approval_that_expires_is_rejected_by_the_worker_also_in_a_child(sqlite_store):
    bank = Bank()
    sqlite_store.send("r", "Go.", agent="shop")
    with delegating(sqlite_store, bank, needs_approval=True, approval_timeout=timedelta(seconds=0.3)):
        eventually(lambda: sqlite_store.run("r").status == "completed")
    [decision] = sqlite_store.events(type="decision.recorded")
    assert (decision.facts["expired"], bank.paid) == (True, [])


@pytest.mark.parametrize("stop", ["cancelled", "failed"])
def test_a_stopped_run_goes_on_only_after_reopening_or_a_new_message(store, stop):
    worker = worker_on(store)
    for run_id in ("r", "s"):
        store.send(run_id, "One", agent="shop")
        store.append(run_id, {"type": f"run.{stop}"})
    assert (ready(store), store.wait("r", timeout=0).status) == ([], stop)

    store.reopen("r")
    store.send("s", "Two")
    worker.run(until_idle=True)
    assert said(store, "r") == ["One", "Re: One"]
    # What was cancelled gets no turn of its own, in which it could act before the new message is seen.
    assert said(store, "s") == ["One", *(["Re: One"] if stop == "failed" else []), "Two", "Re: Two"]


@pytest.mark.parametrize("error", [ValueError("a bug"), Refused("invalid_request", "a mistake")])
def test_a_function_that_raises_fails_its_run_once(sqlite_store, error):
    worker, calls = Worker(sqlite_store), []

    @worker.agent("shop")
    def broken(run):
        calls.append(run.run_id)
        raise error

    sqlite_store.send("r", "Hello", agent="shop")
    worker.run(until_idle=True)
    assert (sqlite_store.wait("r", timeout=0).status, calls) == ("failed", ["r"])


def test_a_run_that_kills_three_workers_goes_to_a_person(store):
    store.send("r", "Hello", agent="shop")
    for _ in range(3):
        store.claim("r", firstcause.recorder.store.Claim(if_ready=True, lease_s=0.001))
        eventually(lambda: store.run("r").abandoned)
    worker = worker_on(store)
    worker.run(until_idle=True)
    assert (store.wait("r", timeout=0).halted, store.run("r").needs_person) == ("crashes", True)
    assert "died three times" in store.causes("r").errors[0].safe_message

    store.reopen("r", actor="ana")
    worker.run(until_idle=True)
    assert store.wait("r", timeout=0).output == "Re: Hello"


def test_a_shutdown_finishes_a_write_and_leaves_every_run_to_the_next_worker(store):
    paying, asking, may_end = threading.Event(), threading.Event(), threading.Event()

    def slowly():
        paying.set()
        may_end.wait()
        assert not firstcause.current_call().cancelled

    def model(messages, **_):
        if messages[-1]["content"] == "Think." and not may_end.is_set():
            asking.set()
            may_end.wait()
        return echo(messages)

    bank = Bank(slowly)
    store.send("r", "Pay.", agent="shop")
    store.send("s", "Think.", agent="shop")
    with worker_on(store, bank.tool(), model=model) as worker:
        assert paying.wait(30) and asking.wait(30)
        worker.stop()
        eventually(lambda: not store.run("s").held)
        assert store.run("r").held
        may_end.set()
    assert (sorted(ready(store)), types(store)[-1]) == (["r", "s"], "tool.succeeded")

    worker.run(until_idle=True)
    assert [(run.status, run.errors) for run in store.runs()] == [("completed", 0)] * 2
    assert len(bank.paid) == 1


def test_workers_share_a_store_within_their_concurrency_and_no_run_starves(store):
    active, most, order, lock = set(), [], [], threading.Lock()

    def model(messages, **_):
        with lock:
            active.add(threading.get_ident())
            most.append(len(active))
            order.append(messages[0]["content"])
        time.sleep(0.01)
        active.discard(threading.get_ident())
        return echo(messages)

    for number in range(6):
        store.send("busy", "busy", agent="shop", message_id=str(number))
    for number in range(8):
        store.send(str(number), "quiet", agent="shop")
    with worker_on(store, model=model, concurrency=2), worker_on(store, model=model, concurrency=1):
        outputs = [store.wait(run.run_id, timeout=60).output for run in list(store.runs())]
    assert outputs == ["Re: busy"] + ["Re: quiet"] * 8
    assert (len(order), order[-3:]) == (14, ["busy"] * 3) and max(most) <= 3


def test_an_async_agent_runs_on_the_callers_loop(db):
    async def scenario():
        async with firstcause.open_async(db) as store:
            worker, loops = Worker(store), []

            @worker.agent("shop")
            async def shop(run):
                loops.append(asyncio.get_running_loop())
                return await run.loop(echo)

            async with worker:
                await store.send("r", "Hello", agent="shop")
                assert (await store.wait("r", timeout=30)).output == "Re: Hello"
            assert loops == [asyncio.get_running_loop()]

    asyncio.run(scenario())


def test_a_function_that_only_asks_has_its_run_completed(sqlite_store):
    worker = Worker(sqlite_store)

    @worker.agent("shop")
    async def shop(run):
        await run.ask(echo)

    sqlite_store.send("r", "Hello", agent="shop")
    worker.run(until_idle=True)
    assert sqlite_store.wait("r", timeout=0).output == "Re: Hello"


def test_start_or_resume_answers_a_message_that_was_sent(store):
    store.send("r", "Hello", agent="shop")
    assert store.start_or_resume("r").loop(echo) == "Re: Hello"


def test_interrupted_runs_are_listed_and_not_taken(store):
    for run_id, reason in (("r", "interrupt"), ("s", "user")):
        store.start(run_id, agent="shop", message="Hello").cancel(reason)
    assert ([run.run_id for run in store.runs(interrupted=True)], ready(store)) == (["r"], [])


def test_a_tool_that_proves_it_did_nothing_is_retried_after_the_run_was_let_go(tmp_path):
    refusal = NotApplied("busy")
    refusal.__cause__ = ServiceError(429)
    refusal.__cause__.headers = {"retry-after": "1"}
    bank = Bank(refusal)
    with firstcause.open(tmp_path / "runs.db") as store, worker_on(store, bank.tool(), longest_sleep_s=0.1):
        store.send("r", "Pay.", agent="shop")
        assert (store.wait("r", timeout=30).status, len(bank.paid)) == ("completed", 1)
        assert types(store).count("run.parked") == 1


def test_an_idle_worker_hears_of_a_message_and_a_decision_without_asking(store, monkeypatch):
    if not hasattr(store, "database") or is_pooled(store):
        pytest.skip("only a direct connection hears anything")
    for pause in ("_SHORTEST_PAUSE_S", "_LONGEST_PAUSE_S"):
        monkeypatch.setattr(f"firstcause.recorder.worker.dispatcher.{pause}", 3600)
    paid = []
    with worker_on(
        store, Tool(lambda **_: paid.append(1), name=call("c")["name"], effect="write", needs_approval=True)
    ):
        store.send("r", "Pay.", agent="shop")
        (due,) = store.wait("r", timeout=60).next
        time.sleep(0.3)  # so that the look which follows a job is over
        store.decide("r", due.tool_call_id, "approve")
        assert (store.wait("r", timeout=60).status, paid) == ("completed", [1])


def is_pooled(store):
    with store.database.reading() as connection:
        return (
            connection.dialect.name == "postgresql" and not connection.connection.driver_connection.is_direct
        )


def test_a_parent_stays_ready_though_its_child_is_let_go_first(db, monkeypatch):
    asking, suspend = threading.Event(), HeldRun.suspend

    def slow_model(**_):
        asking.set()
        eventually(lambda: held_child[0].must_stop)
        return Reply(tool_calls=[call("c")])

    def delegate(**_):
        with firstcause.current_call().child(message="Go.") as child:
            held_child.append(child)
            return child.loop(slow_model)

    def suspend_slowly(held):
        suspend(held)
        if held.parent:
            eventually(lambda: held.parent.closed)

    held_child = []
    monkeypatch.setattr(HeldRun, "suspend", suspend_slowly)
    with firstcause.open(db) as store:
        store.send("r", "Pay.", agent="shop")
        with worker_on(store, Tool(delegate, name=call("c")["name"], effect="idempotent_write")):
            assert asking.wait(60)
        assert ready(store) == ["r"]


@pytest.mark.parametrize("earlier_turns, most", [(1, 4), (8, 10)])
def test_few_statements_lie_between_a_ready_run_and_its_model(db, earlier_turns, most, monkeypatch):
    statements, counts = [], []

    def model(messages, **_):
        counts.append(len(statements))
        return echo(messages)

    def note(connection, cursor, statement, *_):
        if assignment.current.get():
            statements.append(statement)

    def send(session, sent, send=Session.send, **options):
        note(None, None, sent)
        return send(session, sent, **options)

    with firstcause.open(db) as store, firstcause.open(db) as sender:
        if not hasattr(store, "database"):
            pytest.skip("the statements are the server's")
        sqlalchemy.event.listen(store.database.engine, "before_cursor_execute", note)
        monkeypatch.setattr(Session, "send", send)
        for _ in range(earlier_turns + 1):
            sender.send("r", "Hello", agent="shop")
            statements.clear()
            worker_on(store, model=model).run(until_idle=True)
    assert 0 < counts[-1] <= most, statements
