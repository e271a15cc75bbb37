"""Carries out a plan's steps under asyncio. Between steps it is on a thread, so the loop never blocks."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, cast

from firstcause.recorder.blocking import Pump
from firstcause.recorder.committer import Committer
from firstcause.recorder.steps import (
    GLANCE_S,
    Consume,
    Ended,
    Invoke,
    Offer,
    Plan,
    PutOff,
    Result,
    Step,
    Together,
    Until,
    Wait,
    advance,
    driving_loop,
    ended_by,
    on_a_thread,
)


async def drive(plan: Plan[Result], committer: Committer | None) -> Result:
    """Without a committer, each stretch between two steps gets a thread of its own."""
    return await _Driver(committer).drive(plan)


async def to_the_end(
    function: Callable[[], Result],
    undo: Callable[[Result], None] | None = None,
    threads: Executor | None = None,
) -> Result:
    """Runs it on a thread. A cancellation takes effect only once it has ended, and has been undone.

    What may wait for a lease needs a thread of its own: on shared `threads` it could keep the holder waiting.
    """
    driver = _Driver()
    ended = await driver.off_the_loop(partial(ended_by, function), threads)
    if driver.cancellation is None:
        return cast(Result, ended.result())
    if undo and ended.error is None:
        await driver.off_the_loop(partial(undo, ended.value), threads)
    raise driver.cancellation


class _Driver:
    """Holds a cancellation back until the plan has recorded what became of its work."""

    def __init__(self, committer: Committer | None = None) -> None:
        self.committer = committer
        self.cancellation: asyncio.CancelledError | None = None

    async def drive(self, plan: Plan[Result]) -> Result:
        step = await self._advance(plan, None)
        while not isinstance(step, Ended):
            step = await self._advance(plan, await self._take(step))
        return cast(Result, Ended(step.value, self.cancellation or step.error).result())

    async def _advance(self, plan: Plan[Any], ended: Ended | None) -> Step | Ended:
        if self.committer is None:
            return await self.off_the_loop(partial(advance, plan, ended), None)
        advancing = self.committer.advance(plan, ended, _context_for_a_thread())
        while await self.is_cancelled_during(advancing):
            pass
        return advancing.result()

    async def off_the_loop(self, function: Callable[[], Result], threads: Executor | None) -> Result:
        context = _context_for_a_thread()
        running = (
            threads.submit(context.run, ended_by, function) if threads else on_a_thread(function, context)
        )
        while await self.is_cancelled_during(running):
            pass
        return cast(Result, running.result().result())

    async def is_cancelled_during(self, work: asyncio.Future[Any] | Future[Any]) -> bool:
        """Waits for the work, which a cancellation of the waiting task does not reach."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()

        def wake(_: object) -> None:
            if not waiter.done():
                waiter.set_result(None)

        work.add_done_callback(partial(_soon, loop, wake) if isinstance(work, Future) else wake)
        try:
            await waiter
        except asyncio.CancelledError as cancellation:
            self.cancellation = cancellation
            return True
        return False

    async def _take(self, step: Step) -> Ended:
        if isinstance(step, Offer):
            return Ended()
        if self.cancellation:
            return Ended(error=self.cancellation, began=False)
        match step:
            case Invoke():
                task = asyncio.create_task(_invoked(step), context=step.context)
                return await self._watch(task, step.until, patient=step.writes)
            case Consume():
                return await self._watch(asyncio.create_task(_caught(_consume, step)), step.until)
            case Wait():
                return await self._watch(
                    asyncio.create_task(_caught(asyncio.sleep, step.seconds)), step.until
                )
            case Together():
                return await self._together(step)

    async def _watch(self, task: asyncio.Task[Ended], until: Until | None, *, patient: bool = False) -> Ended:
        given_up, loop = False, asyncio.get_running_loop()

        def look() -> None:
            nonlocal given_up
            given_up = given_up or bool(until and not task.done() and until() and task.cancel())

        wake, watchers = partial(_soon, loop, look), until.watchers if until else set()
        watchers.add(wake)
        if until and until():
            loop.call_soon(look)
        try:
            while not task.done():
                if await self.is_cancelled_during(task):
                    if not patient:
                        task.cancel()
                    patient = False
        finally:
            watchers.discard(wake)
        ended = Ended(error=asyncio.CancelledError(), began=False) if task.cancelled() else task.result()
        if given_up and not self.cancellation and isinstance(ended.error, asyncio.CancelledError):
            return Ended(given_up=True)
        return ended

    async def _together(self, step: Together) -> Ended:
        tasks = [
            asyncio.create_task(_caught(partial(drive, committer=self.committer), plan))
            for plan in step.plans
        ]
        together = asyncio.gather(*tasks, return_exceptions=True)
        while not together.done():
            if await self.is_cancelled_during(together):
                for task in tasks:
                    task.cancel()
        if any(task.cancelled() for task in tasks):
            return Ended(error=asyncio.CancelledError())
        return Ended([task.result() for task in tasks], self.cancellation)


def _context_for_a_thread() -> contextvars.Context:
    context = contextvars.copy_context()
    context.run(driving_loop.set, asyncio.get_running_loop())
    return context


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: object) -> None:
    with suppress(RuntimeError):  # the loop has been closed
        loop.call_soon_threadsafe(function, *arguments)


async def _caught(function: Callable[[Any], Awaitable[Any]], argument: Any) -> Ended:
    try:
        return Ended(await function(argument))
    except BaseException as error:
        return Ended(error=error)


async def _invoked(step: Invoke) -> Ended:
    try:
        return await _invoke(step)
    except BaseException as error:
        return Ended(error=error)


async def _invoke(step: Invoke) -> Ended:
    if step.unless and step.unless():
        raise PutOff
    if inspect.iscoroutinefunction(step.function):
        return Ended(await step.function(), was_awaited=True)
    thread = on_a_thread(step.function)
    waiting = _Driver()
    # A thread cannot be stopped, so a write on one is in flight until it returns.
    while not thread.done():
        if await waiting.is_cancelled_during(thread) and not step.writes:
            raise asyncio.CancelledError
    value = thread.result().result()
    return Ended(await value, was_awaited=True) if inspect.isawaitable(value) else Ended(value)


async def _consume(step: Consume) -> None:
    async with AsyncExitStack() as stack:
        stream = step.stream
        if hasattr(stream, "__aenter__"):
            stream = await stack.enter_async_context(stream)
        elif hasattr(stream, "aclose"):
            stack.push_async_callback(stream.aclose)
        if hasattr(stream, "__aiter__") and (step.was_awaited or not hasattr(step.stream, "__iter__")):
            step.opened(stream)
        else:
            pump = Pump(step)
            stack.callback(pump.leave)
            stream = _pumped(pump)
        async for chunk in stream:
            if inspect.isawaitable(shown := step.each(chunk)):
                await shown


async def _pumped(pump: Pump) -> Any:
    while True:
        if pump.chunks.empty():
            await asyncio.sleep(GLANCE_S)
        elif isinstance(chunk := pump.chunks.get(), Ended):
            chunk.result()
            return
        else:
            yield chunk
