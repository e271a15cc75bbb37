"""A long run in each framework, alone or recorded. Its model and its one tool take no time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import firstcause

RUN_ID, REQUEST, ANSWER = "long", "Look up every order.", "That is all."


def look_up(order_id: str) -> str:
    """Finds an order."""
    return f"Order {order_id} was delivered on Monday, and signed for by a neighbour. " * 3


@dataclass
class Script:
    steps: int
    store: firstcause.Store | None
    """None for the framework alone."""
    on_step: Callable[[], None]
    """Called each time that the model is asked."""
    step: int = 0

    @property
    def recording(self) -> dict[str, Any]:
        return {"store": self.store, "tools": [firstcause.Tool(name="look_up", effect="read")]}

    def next_call(self) -> tuple[str, dict[str, str]] | None:
        """The id and arguments of the call that the model makes now. None once it is to answer."""
        self.on_step()
        step = self.step = self.step + 1
        return (f"call_{step}", {"order_id": f"A-{step}"}) if step < self.steps else None
