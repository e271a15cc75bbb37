"""Scripted runs. A model's answer follows from the transcript alone, so every run should end the same."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

import firstcause
from benchmarks.crashes.workers import end_the_lease, work_off
from firstcause import Receipt, Reply, Tool


class ServiceError(Exception):
    def __init__(self, status):
        super().__init__(f"the service answered {status}")
        self.status_code = status


@dataclass(frozen=True)
class Script:
    name: str
    steps: tuple
    """For each step its calls, as (tool, key), or the text that ends a turn."""
    payments: str
    """The keys that the ledger must hold, once each."""
    parallel: bool = False
    on_asyncio: bool = False
    follow_up: str | None = None
    by_worker: bool = False
    """Its messages all come by `send`, at the start, and a `Worker` runs it."""

    def model(self, messages, **_):
        step = self.steps[sum(message["role"] == "assistant" for message in messages)]
        if isinstance(step, str):
            return Reply(step, finish_reason="stop")
        # Each step uses the same ids again, as some providers do.
        calls = [
            {"id": f"c{n}", "name": tool, "arguments": {"key": key}} for n, (tool, key) in enumerate(step)
        ]
        return Reply(tool_calls=calls, finish_reason="tool_calls")


CHILD = Script("child", ([("pay", "x")], "child done"), "x")
MIXED = [("pay", "a"), ("look", "b"), ("pay", "c")]
SCRIPTS = [
    Script("plain", ([("look", "a")], [("pay", "a")], [("pay", "b")], "done"), "ab"),
    Script("approval", ([("pay_approved", "a"), ("pay_approved", "rejected"), ("pay", "b")], "done"), "ab"),
    Script("lost reply", ([("pay_and_time_out", "a")], "done"), "a"),
    Script(
        "retries", ([("pay_when_free", "a")], [("pay", 7), ("pay_denied", "b")], [("pay", "c")], "done"), "ac"
    ),
    Script("no receipt function", ([("pay_unchecked", "a")], "done"), "a"),
    Script("parallel", (MIXED, "done"), "ac", parallel=True),
    Script("asyncio", (MIXED, [("pay_and_time_out", "d")], "done"), "acd", parallel=True, on_asyncio=True),
    Script("chat", ([("pay", "a")], "paid", [("pay", "b")], "paid too"), "ab", follow_up="And the other."),
    Script("child run", ([("delegate", "a")], [("pay", "b")], "done"), "xb"),
]
SCRIPTS += [
    replace(script, name=f"worker, {script.name}", by_worker=True)
    for script in SCRIPTS
    if script.name in ("approval", "no receipt function", "asyncio", "chat", "child run")
]


class Agent:
    """Takes a script's run as far as it will go."""

    def __init__(self, store, ledger, boundaries):
        self.store, self.ledger = store, ledger
        self._around = around = boundaries.around
        self._send = around(lambda key, operation_id: self.ledger.pay(key, operation_id))
        # The ledger is a local file, so no request of a dead worker is still on its way.
        receipt = Receipt(around(lambda operation_id: self.ledger.find(operation_id)), settle_s=0)
        self.tools = [
            Tool(self.look, effect="read"),
            Tool(self.delegate, effect="idempotent_write"),
            Tool(self.pay, effect="write", receipt=receipt),
            Tool(self.pay, name="pay_approved", effect="write", receipt=receipt, needs_approval=True),
            Tool(self.pay, name="pay_unchecked", effect="write"),
            Tool(self.pay_and_time_out, effect="write", receipt=receipt),
            Tool(self.pay_when_free, effect="write", receipt=receipt),
            Tool(self.pay_denied, effect="write", receipt=receipt, on_error="return-to-model"),
        ]

    def look(self, key: str):
        return {"found": key}

    def pay(self, key: str, operation_id: str):
        return self._send(key, operation_id)

    def pay_and_time_out(self, key: str, operation_id: str):
        self._send(key, operation_id)
        raise TimeoutError

    def pay_when_free(self, key: str, operation_id: str):
        if firstcause.current_call().attempt == 1:
            raise ServiceError(429)
        return self._send(key, operation_id)

    def pay_denied(self, key: str):
        raise ServiceError(403)

    def delegate(self, key: str):
        with firstcause.current_call().child(tools=self.tools, message=key) as child:
            return self._loop(child, CHILD)

    def work(self, script, run_id, **hold):
        if script.by_worker:
            return self._work_as_a_worker(script, run_id, **hold)
        options = {"tools": self.tools, **hold}
        if script.on_asyncio:
            return asyncio.run(self._work_on_asyncio(script, run_id, options))
        with self.store.start_or_resume(run_id, message="Pay.", **options) as run:
            output = self._loop(run, script)
        if script.follow_up and output != script.steps[-1]:
            message = {"role": "user", "content": script.follow_up}
            self.store.append(run_id, {"id": "follow-up", "type": "message.added", "data": message})
            with self.store.start_or_resume(run_id, **options) as run:
                output = self._loop(run, script)
        return output

    def worker_for(self, script, run_id, **options):
        """Sends the messages, perhaps again. The agent is named after the run, so no other run is taken."""

        async def on_asyncio(run):
            return await self._loop(run, script)

        for number, message in enumerate(filter(None, ["Pay.", script.follow_up])):
            self.store.send(run_id, message, agent=run_id, message_id=f"message-{number}")
        worker = firstcause.Worker(self.store, concurrency=1, **options)
        handler = on_asyncio if script.on_asyncio else partial(self._loop, script=script)
        worker.add(run_id, handler, tools=self.tools)
        return worker

    def _work_as_a_worker(self, script, run_id, take_over=False, wait_s=0, **options):
        if take_over:
            end_the_lease(self.store, run_id)
        return work_off(self.worker_for(script, run_id, **options), run_id, wait_s)

    def _loop(self, run, script):
        return run.loop(self._around(script.model), parallel=script.parallel)

    async def _work_on_asyncio(self, script, run_id, options):
        async with firstcause.AsyncStore(self.store).start_or_resume(
            run_id, message="Pay.", **options
        ) as run:
            while await run.run_tools(parallel=script.parallel):
                await run.ask(self._around(script.model))
            return await run.complete()

    def answer_as_a_person(self, run_id):
        """Decides what waits, looks unknown writes up in the ledger, and forgives a run its crashes."""
        if self.store.state(run_id).halted == "crashes":
            self.store.reopen(run_id)
        for due in self.store.state(run_id).next:
            if due.action == "await_decision":
                self.store.decide(
                    run_id, due.tool_call_id, "reject" if due.tool_call_id == "c1" else "approve"
                )
            elif due.action == "query_receipt" and not self.store.run(run_id).held:
                found = self.ledger.find(due.operation_id)
                self.store.receipt(
                    run_id,
                    due.tool_call_id,
                    "applied" if found else "not_applied",
                    step=due.step,
                    attempt=due.attempt,
                    result=found,
                )
