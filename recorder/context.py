"""What a tool can know of the call that it serves."""

import contextvars
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.run.digests import digest
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.schemas import Mismatch, arguments_in

if TYPE_CHECKING:
    from firstcause.recorder.opening import StartOptions
    from firstcause.recorder.run import AsyncRun, Opening, Run

_current: contextvars.ContextVar["CallContext"] = contextvars.ContextVar("firstcause_call")


@dataclass(frozen=True)
class CallContext:
    run_id: str
    step: int
    tool_call_id: str
    tool: str | None
    operation_id: str
    attempt: int
    arguments: Any = field(repr=False)
    """A dict, whether the provider sent an object or JSON text. Only a custom tool's free text stays text."""
    held: HeldRun = field(repr=False)

    def __post_init__(self) -> None:
        with suppress(Mismatch):
            object.__setattr__(self, "arguments", codec.json_safe(arguments_in(self.arguments)))

    @property
    def cancelled(self) -> bool:
        """The run is cancelled, or another worker may have it. A write looks just before its request."""
        held = self.held
        # A worker that shuts down lets its writes finish.
        is_stopped = bool(held.cancelled or held.is_gone()) if held.is_suspended else held.must_stop()
        return is_stopped or held.may_be_lost()

    def child_id(self, name: str = "child") -> str:
        """The same on every attempt, so a retry finds the child that the first attempt began."""
        # A fork may send a write again under its first operation id, whose children are closed.
        own = "-" + digest(b"", self.run_id, 4) if self.held.in_fork else ""
        return f"{self.operation_id}{own}-{name}"

    def child(self, name: str = "child", **options: Unpack["StartOptions"]) -> "Run":
        """Starts or resumes this call's child run. `name` tells several children of one call apart."""
        run: Run = self.held.open_child(self, name, options, False)
        return run

    def child_async(self, name: str = "child", **options: Unpack["StartOptions"]) -> "Opening[AsyncRun]":
        opening: Opening[AsyncRun] = self.held.open_child(self, name, options, True)
        return opening

    def entered(self) -> contextvars.Context:
        context = contextvars.copy_context()
        context.run(_current.set, self)
        return context


def current_call() -> CallContext:
    """The call that this tool or receipt function is serving."""
    call = _current.get(None)
    if call is None:
        raise Refused("invalid_request", "current_call() works only inside a tool that a run is calling")
    return call


def is_inside_a_call_on(store: object) -> bool:
    call = _current.get(None)
    return call is not None and call.held.store is store


def is_inside_a_call_of(held: HeldRun) -> bool:
    call = _current.get(None)
    return call is not None and call.held is held


def named_in(held: HeldRun, named_seq: int, tool_call_id: str) -> list[dict[str, Any]]:
    """The call's name and arguments as the log has them. More than one if it is ambiguous."""
    return naming_in(held.journal.at(named_seq), tool_call_id)


def naming_in(event: Event, tool_call_id: str) -> list[dict[str, Any]]:
    if event.type != "model.responded":
        return [event.data]
    return [call for call in event.data["tool_calls"] if call["id"] == tool_call_id]
