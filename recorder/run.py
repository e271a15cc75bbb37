"""`Run` and `AsyncRun`: the same operations, carried out by one driver or the other."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager
from copy import deepcopy
from functools import partial, wraps
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.recorder import (
    awaiting,
    blocking,
    calls,
    ending,
    own_log,
    receipts,
    screening,
    tool_calls,
    turns,
)
from firstcause.recorder.committer import Committer
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.journal import logger
from firstcause.recorder.keeper import keeper_of
from firstcause.recorder.loop import loop
from firstcause.recorder.steps import Plan, Result
from firstcause.recorder.store import RunStore
from firstcause.recorder.tools import Tool, ToolLike, tool_schemas, tools_by_name

Given = ParamSpec("Given")
Opened = TypeVar("Opened", bound=AbstractAsyncContextManager[Any])
Options = TypeVar("Options")


class _Held:
    def __init__(self, held: HeldRun) -> None:
        self._held = held
        self.run_id = held.run_id
        self.epoch = held.journal.epoch

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.run_id!r}, epoch={self.epoch})"

    @property
    def _committer(self) -> Committer | None:
        """A hook that blocks must not hold up the store's other runs."""
        hook = self._held.journal.hook
        is_quick = hook is None or getattr(hook, "func", None) is _on_the_loop
        return keeper_of(self._held.store).committer if is_quick else None

    @property
    def _threads(self) -> Executor | None:
        return committer.threads if (committer := self._committer) else None

    @property
    def store(self) -> RunStore:
        """The synchronous store, also under asyncio."""
        return self._held.store

    @property
    def tools(self) -> dict[str, Tool]:
        return dict(self._held.tools)

    @property
    def closed(self) -> bool:
        return self._held.closed

    @property
    def was_complete(self) -> bool:
        """`start_or_resume` found the run completed. `complete()` gives its output, and stores nothing."""
        return self._held.was_complete

    @property
    def must_stop(self) -> bool:
        """The run is cancelled, lost or let go. Cheap enough to read for each chunk of a stream."""
        return self._held.must_stop()

    def add_tools(self, *tools: ToolLike) -> None:
        """For tools found only now. The log takes declarations only at a start or a resume."""
        added = tools_by_name(tools)
        for name, tool in added.items():
            known = self._held.tools.get(name)
            if tool.spec.max_result_chars != (known.spec.max_result_chars if known else None):
                detail = f"tool {name}: max_result_chars is declared when the run is started or resumed"
                raise Refused("invalid_request", detail)
        self._held.undeclared |= added.keys() - self._held.tools.keys()
        self._held.tools.update(self._held.usable(added))

    def tool_schemas(self, format: str = "openai") -> list[dict[str, Any]]:
        return deepcopy(tool_schemas(self._held.tools.values(), format))


def _check(held: HeldRun) -> None:
    """Raises `Cancelled`, or `Refused` if this worker no longer has the run."""
    held.check()


def _giving_whole_results(
    plan: Callable[Concatenate[HeldRun, Given], Plan[Result]],
) -> Callable[Concatenate[HeldRun, Given], Plan[Result]]:
    @wraps(plan)
    def checked(held: HeldRun, /, *args: Given.args, **keywords: Given.kwargs) -> Plan[Result]:
        for tool in list(held.tools.values()):
            tool.check_suits_a_framework()
        return plan(held, *args, **keywords)

    return checked


def _now(act: Callable[Concatenate[HeldRun, Given], Result]) -> Callable[Concatenate[_Held, Given], Result]:
    @wraps(act)
    def method(self: _Held, /, *args: Given.args, **keywords: Given.kwargs) -> Result:
        return act(self._held, *args, **keywords)

    return method


def _driven(
    plan: Callable[Concatenate[HeldRun, Given], Plan[Result]],
) -> Callable[Concatenate[_Held, Given], Result]:
    @wraps(plan)
    def method(self: _Held, /, *args: Given.args, **keywords: Given.kwargs) -> Result:
        return blocking.drive(plan(self._held, *args, **keywords))

    return method


def _on_a_thread(
    act: Callable[Concatenate[HeldRun, Given], Result],
) -> Callable[Concatenate[_Held, Given], Coroutine[Any, Any, Result]]:
    @wraps(act)
    async def method(self: _Held, /, *args: Given.args, **keywords: Given.kwargs) -> Result:
        return await awaiting.to_the_end(partial(act, self._held, *args, **keywords), threads=self._threads)

    return method


def _awaited(
    plan: Callable[Concatenate[HeldRun, Given], Plan[Result]], *, cancels_the_run: bool = False
) -> Callable[Concatenate[_Held, Given], Coroutine[Any, Any, Result]]:
    @wraps(plan)
    async def method(self: _Held, /, *args: Given.args, **keywords: Given.kwargs) -> Result:
        try:
            return await awaiting.drive(plan(self._held, *args, **keywords), self._committer)
        except asyncio.CancelledError as cancellation:
            # One that comes after the plan's last step never reaches the plan.
            if cancels_the_run and not self._held.closed:
                await awaiting.to_the_end(
                    partial(ending.leave, self._held, cancellation), threads=self._threads
                )
            raise

    return method


class Run(_Held):
    """A run that this worker holds until it is closed. Thread-safe, and a context manager.

    The methods from `model_requested` to `settle` are for a framework that owns the loop. None of them ends
    the run or lets go of it. Guarding a call again gives its recorded result, as JSON, or its failure, and
    two guards of one call take turns. `guard` checks no schema.

    While a write is in flight on any thread, closing the run keeps the lease until that write has ended.
    Closing the store waits for it. From inside a tool, or on the event loop that runs the write, it cannot
    wait, and leaves the lease to run out and the write to its receipt.
    """

    loop = _driven(loop)
    run_tools = _driven(tool_calls.run_tools)
    ask = _driven(turns.ask)
    say = _now(own_log.say)
    compact = _now(own_log.compact)
    label = _now(own_log.label)
    complete = _driven(ending.complete)
    fail = _now(ending.fail)
    cancel = _now(ending.cancel)
    pause = _now(ending.pause)
    close = _now(ending.close)
    leave = _now(ending.leave)
    check = _now(_check)
    state = _now(own_log.state)
    transcript = _now(own_log.transcript)
    append = _now(own_log.append)

    model_requested = _driven(turns.model_requested)
    model_responded = _now(turns.model_responded)
    model_failed = _now(turns.model_failed)
    guard = _driven(_giving_whole_results(calls.guard))
    request_approval = _now(calls.request_approval)
    refuse_arguments = _now(screening.refuse_arguments)
    settle = _driven(receipts.settle)

    @property
    def aio(self) -> "AsyncRun":
        """The same hold on the run, for asyncio."""
        return AsyncRun(self._held)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.leave(error)


class AsyncRun(_Held):
    """`Run` for asyncio. Tools, receipt functions and model clients may be sync or async."""

    loop = _awaited(loop, cancels_the_run=True)
    run_tools = _awaited(tool_calls.run_tools, cancels_the_run=True)
    ask = _awaited(turns.ask, cancels_the_run=True)
    say = _on_a_thread(own_log.say)
    compact = _on_a_thread(own_log.compact)
    label = _on_a_thread(own_log.label)
    complete = _awaited(ending.complete, cancels_the_run=True)
    fail = _on_a_thread(ending.fail)
    cancel = _on_a_thread(ending.cancel)
    pause = _on_a_thread(ending.pause)
    close = _on_a_thread(ending.close)
    leave = _on_a_thread(ending.leave)
    check = _on_a_thread(_check)
    state = _on_a_thread(own_log.state)
    transcript = _on_a_thread(own_log.transcript)
    append = _on_a_thread(own_log.append)

    model_requested = _awaited(turns.model_requested)
    model_responded = _on_a_thread(turns.model_responded)
    model_failed = _on_a_thread(turns.model_failed)
    guard = _awaited(_giving_whole_results(calls.guard))
    request_approval = _on_a_thread(calls.request_approval)
    refuse_arguments = _on_a_thread(screening.refuse_arguments)
    settle = _awaited(receipts.settle)

    @property
    def sync(self) -> Run:
        """The same hold on the run, for code on a thread."""
        return Run(self._held)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.leave(error)


class Opening(Coroutine[Any, Any, Opened], Generic[Opened]):
    """Await it, or enter it with `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, Opened]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._opening.__await__()

    def send(self, value: Any, /) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Opened:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._opened.__aexit__(kind, error, trace)


def opening_run(store: RunStore, take: Callable[[Options], HeldRun], options: Options) -> Opening[AsyncRun]:
    async def opened() -> AsyncRun:
        given = cast(dict[str, Any], options)
        if inspect.iscoroutinefunction(hook := given.get("on_event")):
            given = given | {"on_event": partial(_on_the_loop, hook, asyncio.get_running_loop())}
        threads = None if given.get("wait_s") else keeper_of(store).threads
        return AsyncRun(
            await awaiting.to_the_end(partial(take, cast(Options, given)), HeldRun.close, threads)
        )

    return Opening(opened())


def _on_the_loop(
    hook: Callable[[Event], Awaitable[Any]], on: asyncio.AbstractEventLoop, event: Event
) -> None:
    async def heard() -> None:
        try:
            await hook(event)
        except Exception as error:
            logger.warning("run %r: on_event raised %s", event.run_id, type(error).__name__)

    asyncio.run_coroutine_threadsafe(heard(), on)
