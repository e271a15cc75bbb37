"""How soon a worker acts, what it costs while idle, and whether a large store slows its search for work.

Another process sends a message or a decision to a worker, after 2 to 3 s of idleness. Each time is a
median, and includes the sender's commit. DBOS takes its turn in the same run, with its default settings, as a
workflow that waits in `recv`. The large store is made by copying the rows of a waiting and a finished run.
"""

import functools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from sqlalchemy import String, cast, func, insert, literal, select, true

import firstcause
from benchmarks.contenders import durable_workflow
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds
from firstcause.eventstore.tables import runs

_AGENT = "support"
_ROUNDS, _KILLS = 7, 2
_IDLE_BEFORE_S = 2
_IDLE_FOR_S = 8
_LEASE_S = 2
_FEW, _MANY = 100, 100_000
_PATIENCE_S = 60


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="A worker"))
    for database in setting.databases:
        put = functools.partial(_put, figures, database)
        empty = functools.partial(setting.places.empty, database)
        with empty() as ours, empty() as theirs:
            message, decision, dbos = _reactions(ours, theirs, setting.scaled(_ROUNDS))
        for name, took in (("a message to the model", message), ("a decision to the tool", decision)):
            put(f"Milliseconds from {name}", took * 1000)
            figures.aim(f"Time from {name}, against DBOS", database, took / dbos, "at most", 1)
        put("DBOS: milliseconds from `send` to the step after `recv`", dbos * 1000)

        with empty() as target:
            took = max(_takeover(target, str(number)) for number in range(setting.scaled(_KILLS)))
        put(f"Most seconds from `kill -9` to another worker, with a lease of {_LEASE_S} s", took)
        measured = "Time from `kill -9` to another worker, against the lease plus 1 s"
        figures.aim(measured, database, took / (_LEASE_S + 1), "at most", 1)

        many = setting.scaled(_MANY, _FEW)
        with empty() as small, empty() as large, _filled(small, _FEW) as few, _filled(large, many) as full:
            looks = {_FEW: functools.partial(_look, few), many: functools.partial(_look, full)}
            times = interleaved(looks, 300)
            share = _idle_share(full, max(_IDLE_FOR_S * setting.scale, 2))
        for size, took in times.items():
            put(f"Milliseconds to find work among {size:,} runs", took * 1000)
        measured = f"Time to find work among {many:,} runs, against {_FEW}"
        figures.aim(measured, database, times[many] / times[_FEW], "at most", 2)
        put("Percent of a core while idle", share * 100)
        figures.aim("An idle worker, against 1% of a core", database, share * 100, "at most", 1)
    return figures


def _put(figures: Figures, database: str, row: str, value: float) -> None:
    figures.table.put(row, database, value)


@contextmanager
def _process(work: Callable[..., None], *arguments: Any) -> Iterator[tuple[Any, Callable[[], float]]]:
    """Gives the process once it is up, and a function that waits for the next time that it reports."""
    context = multiprocessing.get_context("spawn")
    hears, tells = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(tells, *arguments), daemon=True)
    process.start()
    tells.close()

    def next_time() -> float:
        if not hears.poll(_PATIENCE_S):
            raise TimeoutError(f"{work.__name__} did not act")
        return float(hears.recv())

    try:
        next_time()
        yield process, next_time
    finally:
        process.kill()
        process.join()


def _refund_agent(tells: Connection, target: str) -> None:
    def refund() -> None:
        tells.send(time.monotonic())

    def model(messages: list[dict[str, Any]], **_: Any) -> Any:
        if messages[-1]["role"] == "tool":
            return "Refunded."
        tells.send(time.monotonic())
        return firstcause.Reply(tool_calls=[{"id": "c1", "name": "refund", "arguments": {}}])

    tool = firstcause.Tool(refund, effect="write", needs_approval=True)
    _serve(tells, target, model, tools=[tool])


def _stuck_agent(tells: Connection, target: str) -> None:
    def model(**_: Any) -> None:
        tells.send(time.monotonic())
        time.sleep(_PATIENCE_S)

    _serve(tells, target, model)


def _serve(tells: Connection, target: str, model: Callable[..., Any], **options: Any) -> None:
    worker = firstcause.Worker(firstcause.open(target), lease_s=_LEASE_S)
    worker.add(_AGENT, lambda run: run.loop(model), **options)
    tells.send(time.monotonic())
    worker.run()


def _reactions(ours: str, theirs: str, rounds: int) -> list[float]:
    """Each time counts from before the sending, so it includes the sender's commit."""
    times: list[list[float]] = [[], [], []]

    def note(kind: int, next_time: Callable[[], float], act: Callable[[], object]) -> None:
        # Both start from a machine that has been idle, and out of step with anyone's polling.
        time.sleep(_IDLE_BEFORE_S + random.random())
        began = time.monotonic()
        act()
        times[kind].append(next_time() - began)

    with (
        firstcause.open(ours) as store,
        _process(_refund_agent, ours) as (_, acted),
        _process(durable_workflow.receive, theirs) as (_, received),
        durable_workflow.sender(theirs) as send,
    ):
        for number in range(rounds + 1):  # the first warms both up
            run_id = str(number)
            note(0, acted, functools.partial(store.send, run_id, "Refund it.", agent=_AGENT))
            store.wait(run_id, timeout=_PATIENCE_S)
            note(2, received, send)
            note(1, acted, functools.partial(store.decide, run_id, "c1", "approve"))
            store.wait(run_id, timeout=_PATIENCE_S)
            note(2, received, send)
    return [statistics.median(each[1:]) for each in times]


def _takeover(target: str, run_id: str) -> float:
    with firstcause.open(target) as store, _process(_stuck_agent, target) as (victim, asked):
        store.send(run_id, "Hello.", agent=_AGENT)
        asked()
        with _process(_stuck_agent, target) as (_, asked_again):
            time.sleep(_IDLE_BEFORE_S)
            killed_at = time.monotonic()
            victim.kill()
            took = asked_again() - killed_at
        store.cancel(run_id)
    return took


@contextmanager
def _filled(target: str, count: int) -> Iterator[Any]:
    """One run is ready. The rest are copied rows of a waiting and a finished run, which a look reads."""

    def model(messages: list[dict[str, Any]], **_: Any) -> Any:
        call = {"id": "c1", "name": "refund", "arguments": {}}
        return "Hello." if messages[-1]["content"] == "finished" else firstcause.Reply(tool_calls=[call])

    with firstcause.open(target) as store:
        worker = firstcause.Worker(store)
        tool = firstcause.Tool(lambda: None, name="refund", effect="write", needs_approval=True)
        worker.add(_AGENT, lambda run: run.loop(model), tools=[tool])
        for name in ("waiting", "finished"):
            store.send(name, name, agent=_AGENT)
        worker.run(until_idle=True)
        numbers = select(literal(1).label("number")).cte(recursive=True)
        numbers = numbers.union_all(select(numbers.c.number + 1).where(numbers.c.number < count // 2 - 1))
        kept = [column for column in runs.c if column.name not in ("run_no", "run_id")]
        copies = select(runs.c.run_id + cast(numbers.c.number, String), *kept).join_from(
            runs, numbers, true()
        )
        with store.database.writing() as connection:
            connection.execute(insert(runs).from_select([runs.c.run_id, *kept], copies))
            if connection.scalar(select(func.count()).select_from(runs)) != count // 2 * 2:
                raise RuntimeError("the store was not filled")
        store.send("ready", "Hello.", agent=_AGENT)
        yield store


def _look(store: Any) -> float:
    found = []
    took = seconds(lambda: found.extend(store.ready_runs([_AGENT], 16)))
    if [ready.run_id for ready in found] != ["ready"]:
        raise RuntimeError(f"found {found}")
    return took


def _idle_share(store: Any, duration_s: float) -> float:
    worker = firstcause.Worker(store)
    worker.add(_AGENT, lambda run: run.loop(lambda **_: "Hello."))
    with worker:
        store.wait("ready", timeout=_PATIENCE_S)
        time.sleep(_IDLE_BEFORE_S + 0.5)
        before = time.process_time()
        time.sleep(duration_s)
        return (time.process_time() - before) / duration_s
