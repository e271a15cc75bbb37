"""`Worker`: its agents, and the ways to start and stop it."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.queries import checked
from firstcause.projections.drafts import check_name, present
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.opening import Options
from firstcause.recorder.store import LEASE_S, AnyStore, LeaseTerms, blocking_store, moment_of
from firstcause.recorder.tools import tools_by_name
from firstcause.recorder.worker.dispatcher import Dispatcher
from firstcause.recorder.worker.job import Agent, Handler, TakesTurns

Registered = TypeVar("Registered", bound=Handler)

_OF_ONE_RUN = {"message", "message_id", "wait_s"}
_OF_THE_START = {"labels": "give them to `send`", "parent": "a worker's runs have none"}


class AgentOptions(Options, total=False):
    system: Any


class Worker:
    """Takes each run of its agents that has work, at most `concurrency` at a time.

    A wait of more than `longest_sleep_s`, as for a retry, lets go of the run until it is over.
    """

    def __init__(
        self,
        store: AnyStore,
        *,
        lease_s: float = LEASE_S,
        concurrency: int = 16,
        name: str | None = None,
        longest_sleep_s: float = 2.0,
    ) -> None:
        if type(concurrency) is not int or not 1 <= concurrency <= 100_000:
            raise Refused("invalid_request", "concurrency: expected a whole number from 1 to 100,000")
        self.store = blocking_store(store)
        self.concurrency, self._longest_sleep_s = concurrency, longest_sleep_s
        self._options = present(lease_s=checked(LeaseTerms, lease_s=lease_s).lease_s, worker=name)
        self.agents: dict[str, Agent] = {}
        self._dispatcher: Dispatcher | None = None
        self._background: threading.Thread | None = None

    def agent(self, name: str, **options: Unpack[AgentOptions]) -> Callable[[Registered], Registered]:
        """A decorator for a function, sync or async, that gets each run of this agent once it is held.

        The options are those of `store.start`. A `deadline` given as a `timedelta` is for each turn.
        """

        def register(handler: Registered) -> Registered:
            self.add(name, handler, **options)
            return handler

        return register

    def add(self, name: str, handler: Handler, **options: Unpack[AgentOptions]) -> None:
        """`agent` as a call. The handler may also be a recorded agent or graph of a framework."""
        check_name("agent", name)
        if name in self.agents:
            raise Refused("invalid_request", f"this worker already has an agent {name}")
        if not (callable(handler) or isinstance(handler, TakesTurns)):
            raise TypeError(
                f"agent {name}: expected a function or a recorded agent, not {type(handler).__name__}"
            )
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError(f"agent {name} is a generator, which the worker would never run")
        moment_of(options.get("deadline"))
        for unknown in sorted(options.keys() - (AgentOptions.__annotations__.keys() - _OF_ONE_RUN)):
            advice = f": {_OF_THE_START[unknown]}" if unknown in _OF_THE_START else ""
            raise TypeError(f"unexpected keyword argument {unknown!r}{advice}")
        if "tools" in options:  # once, and so that a wrong one shows now
            options["tools"] = list(tools_by_name(options["tools"]).values())
        self.agents[name] = Agent(handler, self._options | options)

    def run(self, *, until_idle: bool = False) -> None:
        """Works until SIGTERM, Ctrl-C or `stop`. With `until_idle`, only until no run has work now.

        It then lets the writes in flight finish, and leaves its runs to other workers.
        """
        dispatcher = self._begin(None)
        with _stopped_by_signals(dispatcher):
            self._dispatch(dispatcher, until_idle)

    def stop(self) -> None:
        """Begins to shut down, from any thread."""
        if dispatcher := self._dispatcher:
            dispatcher.stop()

    def _begin(self, loop: asyncio.AbstractEventLoop | None) -> Dispatcher:
        if self._dispatcher:
            raise Refused("invalid_request", "this worker is already running")
        if not self.agents:
            raise Refused("invalid_request", "this worker has no agent: register one with worker.agent")
        with suppress(Unavailable):  # so that a wrong token shows here, and not on another thread
            self.store.heartbeats({})
        self._dispatcher = Dispatcher(self.store, self.agents, self.concurrency, self._longest_sleep_s, loop)
        return self._dispatcher

    def _dispatch(self, dispatcher: Dispatcher, until_idle: bool = False) -> None:
        try:
            dispatcher.run(until_idle)
        finally:
            self._dispatcher = None

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> Self:
        dispatcher = self._begin(loop)
        self._background = threading.Thread(
            target=self._dispatch, args=[dispatcher], name="firstcause-worker", daemon=True
        )
        self._background.start()
        return self

    def __enter__(self) -> Self:
        return self._start(None)

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._background:
            self._background.join()

    async def __aenter__(self) -> Self:
        """Async agents then run on this event loop."""
        return await to_the_end(partial(self._start, asyncio.get_running_loop()), lambda _: self.stop())

    async def __aexit__(self, *_: object) -> None:
        await to_the_end(self.__exit__)


@contextmanager
def _stopped_by_signals(dispatcher: Dispatcher) -> Iterator[None]:
    """A second signal has its usual effect, so that a write that hangs cannot keep the process."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if is_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def stop(*_: object) -> None:
        restore()
        dispatcher.stop()

    for number in before:
        signal.signal(number, stop)
    try:
        yield
    finally:
        restore()
