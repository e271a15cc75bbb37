"""What the policy asks of whoever drives it: the things that differ between threads and asyncio.

Between two steps the policy talks to the store, and blocks.

A *plan* is a generator that yields a step whenever it must call the user's code or wait. So the logic is
written once for both.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from firstcause.recorder import threads
from firstcause.recorder.store import AppendRequest, SharingStore

Result = TypeVar("Result")

GLANCE_S = 0.02
"""How often a thread that waits looks at a step's `until`."""

driving_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("firstcause_loop")
"""The event loop that carries out this plan's steps, if one does."""


@dataclass(slots=True)
class Until:
    """A condition that ends a wait. Whoever may have made it true calls each of the `watchers`."""

    holds: Callable[[], bool]
    watchers: set[Callable[[], None]]

    def __call__(self) -> bool:
        return self.holds()


@dataclass(frozen=True)
class Invoke:
    """Calls the user's code, sync or async."""

    function: Callable[[], Any]
    context: contextvars.Context
    until: Until | None = None
    """Once true, stop waiting for it."""
    in_place: bool = False
    """Without asyncio, stay on the caller's thread, even though that rules out giving up."""
    writes: bool = False
    """Let it finish if the task is cancelled, for its result is the best receipt."""
    unless: Callable[[], bool] | None = None
    """Under asyncio, any time may pass before the call. If this is then true, it ends with `PutOff`."""


class PutOff(Exception):
    """The function of an `Invoke` was not called."""


@dataclass(frozen=True)
class Consume:
    """Reads a stream to its end and closes it. `each` may return something to await."""

    stream: Any
    opened: Callable[[Any], None]
    each: Callable[[Any], Any]
    until: Until
    was_awaited: bool = False
    """Some streams, as LiteLLM's, offer both ways of reading and honour only that of their call."""


@dataclass(frozen=True)
class Wait:
    seconds: float
    until: Until


@dataclass(frozen=True)
class Together:
    """Drives the plans side by side. Its value is the `Ended` of each."""

    plans: Sequence["Plan[Any]"]
    interrupt: Callable[[], None]
    """Tells plans on other threads of a Ctrl-C."""


@dataclass(slots=True)
class Offer:
    """Lets an append share a commit with other runs'. Its value is the stored events, or None."""

    store: SharingStore
    append: AppendRequest


@dataclass(frozen=True)
class Ended:
    """An error travels as a value, so that what the policy raises never has it as its context."""

    value: Any = None
    error: BaseException | None = None
    given_up: bool = False
    began: bool = True
    interruption: BaseException | None = None
    """What interrupted the wait for a write, held back so that its outcome is recorded first."""
    still_running: "Future[Ended] | None" = None
    was_awaited: bool = False

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def raise_interruption(self) -> None:
        """Ctrl-C, a cancelled task and an exit are never the policy's to absorb."""
        if self.interruption is not None:
            raise self.interruption
        if self.error is not None and not isinstance(self.error, Exception):
            raise self.error


Step = Invoke | Consume | Wait | Together | Offer
Plan = Generator[Step, Ended, Result]


def advance(plan: Plan[Any], ended: Ended | None) -> Step | Ended:
    """The plan's next step, or how it ended."""
    try:
        return next(plan) if ended is None else plan.send(ended)
    except StopIteration as end:
        return Ended(end.value)
    except BaseException as error:
        return Ended(error=error)


def ended_by(function: Callable[[], Any]) -> Ended:
    try:
        return Ended(function())
    except BaseException as error:
        return Ended(error=error)


def wait(seconds: float, until: Until) -> Plan[None]:
    if seconds > 0:
        (yield Wait(seconds, until)).result()


def on_a_thread(function: Callable[[], Any], context: contextvars.Context | None = None) -> Future[Ended]:
    future: Future[Ended] = Future()
    future.set_running_or_notify_cancel()
    inside = (contextvars.copy_context() if context is None else context.copy()).run
    threads.start(lambda: inside(ended_by, function), future.set_result)
    return future


def goes_on_by_itself() -> Callable[[], bool]:
    """For whoever would block until this plan has ended: whether it can end meanwhile."""
    thread, loop = threading.current_thread(), driving_loop.get(None)
    return lambda: (
        thread is not threading.current_thread()
        and (loop is None or (loop.is_running() and loop is not asyncio._get_running_loop()))
    )
