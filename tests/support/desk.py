"""An agent whose payments wait for approval."""

from contextlib import suppress

from firstcause import Paused, Tool
from tests.support.agents import Model, call


class Desk:
    def __init__(self, store, *replies, run_id="r", **tool):
        self.store, self.run_id, self.paid = store, run_id, []
        self.model = Model(*replies or [[call()]])
        self.tools = [Tool(self.pay, **{"needs_approval": True, **tool})]
        assert self.work() is None

    def pay(self, cents: int, currency: str = "usd"):
        self.paid.append(cents)
        return f"paid {cents}"

    def work(self):
        with suppress(Paused):
            return self.store.start_or_resume(self.run_id, tools=self.tools, message="Pay.").loop(self.model)
        return None
