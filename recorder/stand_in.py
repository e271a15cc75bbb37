"""What a run asks during a replay, in place of the model, the tools and the receipt functions.

It belongs to the replay's store, so it holds for every run that is opened there, on any thread.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import CallState
from firstcause.recorder.replies import Reply
from firstcause.recorder.store import RunStore


class StandIn(Protocol):
    """A method raises `Suspended` where the code must stop: it has diverged, or its worker stopped there."""

    store: RunStore
    is_live: bool
    """The model is really asked."""
    has_adapter: bool
    """The code is a framework's integration that takes recorded responses from `ModelCall`."""
    held: Any
    """The newest `HeldRun`."""

    def admit(self, run_id: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options with which a run may be opened."""

    def before(self, intent: Mapping[str, Any]) -> None:
        """The store is about to be asked whether this work may begin."""

    def is_next(self, intent: Mapping[str, Any]) -> bool:
        """Whether `before` would do nothing, so that the intent may share a commit with earlier facts."""

    def reply(self, format: str, last_steps: int | None) -> Reply | None:
        """The answer to the request that was just stored. None if the model is to be asked."""

    def outcome(self, step: int, tool_call_id: str) -> Event:
        """The recorded event with which the attempt that was just started ends."""

    def receipt(self, call: CallState) -> dict[str, Any] | None:
        """What the receipt function found, if anything."""

    def summary(self) -> str | None:
        """What `summarize` gave. None if it is to be called."""

    def take_notes(self, step: int | None, tool_call_id: str, type: str) -> list[Event]:
        """The `x.` events that were recorded for a call. Each is given once."""

    def give_up(self, reason: str) -> NoReturn:
        """This code cannot be replayed."""


current: ContextVar[StandIn | None] = ContextVar("firstcause_stand_in", default=None)
"""For code that has a store of its own, as a framework's agent does."""


def stand_in_of(store: object) -> StandIn | None:
    found: StandIn | None = getattr(store, "stand_in", None)
    return found
