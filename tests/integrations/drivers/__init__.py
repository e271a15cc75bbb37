"""One module for each framework. The suite runs every scenario on every module that it finds here.

A driver's main function is `work(world, store, job)`. It builds an agent on the real framework and runs it
once, in a process of its own, through the integration:

- The model asks `world.model(user_messages, results)` for each `Turn`, and lets its exceptions through. It
  reports `PROVIDER`, `MODEL`, the turn's `request_id`, a finish reason and the two token counts.
- `lookup_order(order_id: str)` and `refund(order_id: str, amount_cents: world.cents)` call the world's
  methods. `research(question: str)` runs a sub-agent that has the same two tools and asks
  `world.model(..., child=True)`.
- `world.needs_approval` and `world.errors_to_model` are declared in the framework's own way. With
  `refund_fault == "slow"`, `refund` has the framework's own timeout of `TOOL_TIMEOUT_S`.
- The integration gets `world.tools`, and the lease options `job.hold`.

`for_worker(world, store, job)` gives the same agent as `worker.add` takes it.

`work` returns the final text. It raises `firstcause.Paused` if calls wait, and lets all else through.
`CANNOT` maps the name of a test to the reason why the framework makes it impossible.
"""

import os
import signal
from dataclasses import dataclass, field
from typing import Any

from tests.integrations.world import HOLD


@dataclass
class Job:
    """With no more than an id: start the run with `REQUEST`, or go on with it from the log alone."""

    run_id: str = "r1"
    say: str | None = None
    """A further message of the user's."""
    message_id: str | None = None
    decisions: dict = field(default_factory=dict)
    """Call ids and `approve` or `reject` (with `REASON`), given the framework's own way, by `APPROVER`."""
    stream: bool = False
    cancel: bool = False
    """Cancel the stream in the framework's own way once its first word has come, and return None."""
    wait_s: float = 0
    dies_after: str | None = None
    """The type of the event after which the process is killed."""
    approver: Any = None
    """On a remote store: an approver's token in a test, and that store, opened, in `work`."""

    budget: Any = None

    @property
    def hold(self):
        return (
            HOLD
            | {"wait_s": self.wait_s}
            | ({"budget": self.budget} if self.budget else {})
            | ({"on_event": self._die} if self.dies_after else {})
        )

    def _die(self, event):
        if event.type == self.dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
