"""The ways in which a call or a run stops short. Each carries only what is safe to show."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.events import HaltReason
from firstcause.eventstore.signals import Classification
from firstcause.eventstore.stored import Event
from firstcause.projections.conversation.answers import explain
from firstcause.projections.run import rules
from firstcause.projections.run.views import Next


class Stopped(Exception):
    """The log already says why. `str()` of it is one safe sentence."""

    lets_go = False
    """Whether the worker has nothing more to do for the run."""


class Paused(Stopped):
    """A person must decide `calls`, record their receipts, or reopen a run that is `halted`.

    `run_id` may be that of a child run, or of a parent whose budget is spent.
    """

    lets_go = True

    def __init__(self, run_id: str, calls: Sequence[Next], halted: HaltReason | None = None) -> None:
        super().__init__(run_id, calls, halted)
        self.halted = halted
        self.run_id = run_id
        self.calls = list(calls)

    def __str__(self) -> str:
        if self.halted:
            return rules.halted(self.run_id, self.halted).detail
        wants = {"await_decision": "a decision on", "query_receipt": "the receipt of"}
        named = (f"{wants[call.action]} call {call.tool_call_id} ({call.tool})" for call in self.calls)
        return f"run {self.run_id} waits for {' and '.join(named)}"


class Cancelled(Stopped):
    code = "cancelled"
    lets_go = True

    def __init__(self, run_id: str, reason: str, *, on_opening: bool = False) -> None:
        super().__init__(run_id, reason)
        self.on_opening = on_opening
        self.run_id = run_id
        self.reason = reason

    def __str__(self) -> str:
        return f"run {self.run_id} was cancelled ({self.reason})"


class Suspended(Refused):
    """The `Worker` has let go of the run, to shut down or to wait. A worker will go on with it."""

    def __init__(self, run_id: str) -> None:
        super().__init__("run_stopped", f"run {run_id} was let go by this worker, and will be taken again")
        self.args = (run_id,)


def could_not_go_on(error: BaseException | None) -> bool:
    """A run waits, or stood cancelled when it was to be opened. That ends neither its parent nor the call."""
    return isinstance(error, Paused | Suspended) or (isinstance(error, Cancelled) and error.on_opening)


class Rejected(Stopped):
    """A person rejected the call. `str()` of it is what the model should be told."""

    def __init__(self, tool_call_id: str, reason: str | None, actor: str | None) -> None:
        super().__init__(tool_call_id, reason, actor)
        self.tool_call_id = tool_call_id
        self.reason = reason
        self.actor = actor

    def __str__(self) -> str:
        return "This call was rejected" + (f": {self.reason}" if self.reason else ".")


class Failed(Stopped):
    """A call or a model request failed, and the policy has no retry left. `str()` is the safe message.

    `to_model` says that the run goes on, with that message as the call's result.
    """

    def __init__(
        self,
        run_id: str,
        event_id: str,
        classification: Classification,
        stop_reason: str,
        to_model: bool = False,
    ) -> None:
        super().__init__(run_id, event_id, classification, stop_reason, to_model)
        self.run_id = run_id
        self.event_id = event_id
        self.classification = classification
        self.code = classification.code
        self.stop_reason = stop_reason
        self.to_model = to_model

    def __str__(self) -> str:
        return explain(self.classification.model_dump())


class Misdeclared(Refused):
    """Raised inside a tool, and meant for its author: it passes through to the caller."""


class Unrecorded(Unavailable):
    """Something happened that the store could not be told. `events` can be appended once it is back."""

    def __init__(self, run_id: str, events: list[dict[str, Any]]) -> None:
        kinds = ", ".join(event["type"] for event in events)
        super().__init__(f"the store stayed unreachable, so run {run_id} lacks its {kinds}")
        self.run_id = run_id
        self.events = deepcopy([dict(event) for event in events])


def classification_in(event: Event) -> Classification:
    """A newer server may add fields."""
    known = Classification.model_fields
    return Classification(**{name: value for name, value in event.data.items() if name in known})
