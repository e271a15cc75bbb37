"""A till whose tools write, and an agent that makes the calls it is given, for the tests of forks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

from firstcause import Paused, Refused, Reply, Tool, current_call
from tests.support.agents import Model

_ids = count()


def refund(order="A", cents=5, **more):
    return asks("refund", order=order, cents=cents, **more)


def asks(name, **arguments):
    """One step of the model. Its call has an id that no other run has seen."""
    named = {"id": f"c{next(_ids)}", "name": name, "arguments": arguments}
    return Reply(tool_calls=[named], usage={"input_tokens": 10, "output_tokens": 1}, model="m")


class Till:
    """Does not deduplicate."""

    def __init__(self, store, **declared):
        self.store, self.declared = store, declared
        self.made, self.operation_ids, self.troubles = [], [], []
        self.below = []
        """For each child run to come, the steps of its model."""

    def _write(self, what):
        self.operation_ids.append(current_call().operation_id)
        if self.troubles:
            raise self.troubles.pop(0)
        self.made.append(what)
        return f"receipt-{len(self.made)}"

    def refund(self, order: str, cents: int, currency: str = "EUR"):
        return self._write((order, cents))

    def mail(self, text: str):
        return self._write(text)

    def set_plan(self, plan: str):
        return self._write(plan)

    def look(self):
        return "looked"

    def delegate(self, task: str):
        self.operation_ids.append(current_call().operation_id)
        with current_call().child(tools=self.tools, message=task) as child:
            self.child_model = Model(*self.below.pop(0))
            return child.loop(self.child_model)

    @property
    def tools(self):
        effects = {"refund": "write", "mail": "write", "look": "read"}
        tools = []
        for name in ("refund", "mail", "set_plan", "look", "delegate"):
            usual = {
                "effect": effects.get(name, "idempotent_write"),
                "writes": "add" if name == "refund" else None,
            }
            tools.append(Tool(getattr(self, name), **usual | self.declared.get(name, {})))
        return tools

    def start(self, *steps, run_id="r", message="Refund A.", **options):
        run = self.store.start(run_id, tools=self.tools, system="Be kind.", message=message, **options)
        return self._drive(run, steps)

    def resume(self, run_id, *steps, **options):
        return self._drive(self.store.resume(run_id, tools=self.tools, **options), steps)

    def _drive(self, run, steps):
        """The output, or the one call that waits."""
        self.model = Model(*steps)
        try:
            with run:
                return run.loop(self.model)
        except Paused as paused:
            [due] = paused.calls
            return self.store.call(paused.run_id, due.tool_call_id, due.step)

    def approve(self, run_id, call):
        self.store.decide(run_id, call.tool_call_id, "approve", step=call.step)


def race_over_a_family(store):
    """Forks a run with children from several threads. Returns what was paid, and the runs left open."""
    till = Till(store, delegate={"effect": "read"})
    till.below = [[refund("A")], [refund("B")], [refund("B"), refund("A")]]
    till.start(asks("delegate", task="A"), asks("delegate", task="B"))

    def fork(step):
        with suppress(Refused):
            store.fork("r", step % 3)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(fork, range(6)))
    left_open = [run.run_id for run in store.runs() if not run.forked_to]
    till.resume(store.fork(left_open[0], 0).run_id, asks("delegate", task="Both"))
    assert len(list(store.events(type="tool.succeeded", tool="refund"))) == 2
    assert store.verify().ok
    assert len(store.erase("r", reason="asked").erased) == len(list(store.runs()))
    return till.made, len(left_open)
