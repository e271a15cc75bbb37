"""Carries out a plan's steps on threads."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Awaitable
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from firstcause.recorder import threads
from firstcause.recorder.hanging_up import hang_up_on
from firstcause.recorder.steps import (
    GLANCE_S,
    Consume,
    Ended,
    Invoke,
    Offer,
    Plan,
    Result,
    Step,
    Together,
    Wait,
    advance,
    ended_by,
    on_a_thread,
)

_LONGEST_PAUSE_S = 5.0


def drive(plan: Plan[Result]) -> Result:
    step = advance(plan, None)
    while not isinstance(step, Ended):
        try:
            ended = _take(step)
        except BaseException as error:
            ended = Ended(error=error)
        step = advance(plan, ended)
    return cast(Result, step.result())


def _take(step: Step) -> Ended:
    match step:
        case Invoke():
            return _invoke(step)
        case Consume():
            return consume(step)
        case Together():
            return _together(step)
        case Offer():
            return Ended()
        case Wait():
            end = time.monotonic() + step.seconds
            while (left := end - time.monotonic()) > 0 and not step.until():
                time.sleep(min(left, GLANCE_S))
            return Ended()


def _invoke(step: Invoke) -> Ended:
    if step.in_place or step.until is None:
        return step.context.run(_call, step)
    # A queue wakes its reader sooner than a future does, and every request to a model waits here.
    ended: queue.SimpleQueue[Ended] = queue.SimpleQueue()
    threads.start(partial(step.context.copy().run, ended_by, lambda: _call(step).result()), ended.put)
    while True:
        with suppress(queue.Empty):
            return ended.get(timeout=GLANCE_S)
        if step.until():
            # A stream that opens after its caller gave up would go on being paid for.
            on_a_thread(lambda: ended.get().value.close())
            return Ended(given_up=True)


def _call(step: Invoke) -> Ended:
    ended = ended_by(step.function)
    return _wait_for(ended.value, step) if inspect.isawaitable(ended.value) else ended


def _wait_for(value: Awaitable[Any], step: Invoke) -> Ended:
    """On another thread, since this one may be running an event loop of its own."""
    running: futures.Future[Ended] = futures.Future()
    stop: futures.Future[None] = futures.Future()

    def work() -> None:
        if running.set_running_or_notify_cancel():
            running.set_result(ended_by(lambda: asyncio.run(_awaited(value, stop))))

    interruption = ended_by(lambda: on_a_thread(work).result()).error
    if interruption is None:
        return running.result()
    if running.cancel():
        return Ended(error=interruption)
    # Ctrl-C has ended only the wait. A write may finish; a second cancels it, and a third leaves it behind.
    if step.writes and ended_by(running.result).error is None:
        return replace(running.result(), interruption=interruption)
    stop.set_result(None)
    if step.writes and ended_by(running.result).error is None:
        return replace(running.result(), interruption=interruption)
    return Ended(error=interruption, still_running=running if step.writes else None)


async def _awaited(value: Awaitable[Any], stop: futures.Future[None]) -> Any:
    task = asyncio.ensure_future(value)
    stop.add_done_callback(
        lambda _: task.get_loop().call_soon_threadsafe(task.cancel) if not task.done() else None
    )
    return await task


def _together(step: Together) -> Ended:
    running = [on_a_thread(partial(drive, plan)) for plan in step.plans]
    try:
        futures.wait(running)
    except KeyboardInterrupt:
        step.interrupt()
        futures.wait(running)
        raise
    return Ended([each.result() for each in running])


class Pump:
    """Reads a blocking stream on another thread, so that its reader can leave while it is silent."""

    def __init__(self, step: Consume) -> None:
        self.chunks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._step = step
        self._left = threading.Event()
        self._reader: int | None = None
        # The thread goes on to other work, whose responses are not ours to end.
        self._while_reading = threading.Lock()
        self._reading = on_a_thread(self._read)
        self._reading.add_done_callback(lambda read: self.chunks.put(read.result()))

    def _read(self) -> None:
        with ExitStack() as stack:
            stream = self._step.stream
            if hasattr(stream, "__enter__"):
                stream = stack.enter_context(stream)
            elif hasattr(stream, "close"):
                stack.callback(stream.close)
            self._step.opened(stream)
            self._reader = threading.get_ident()
            try:
                for chunk in stream:
                    if self._left.is_set():
                        return
                    self.chunks.put(chunk)
            finally:
                with self._while_reading:
                    self._reader = None

    def leave(self) -> None:
        self._left.set()
        if not self._reading.done():
            on_a_thread(self._hang_up)

    def _hang_up(self) -> None:
        """Repeatedly, since the reader may be between two chunks, or still wait for the response."""
        pause = GLANCE_S
        while not self._reading.done():
            with self._while_reading:
                if self._reader is not None:
                    hang_up_on(self._reader)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)


def consume(step: Consume) -> Ended:
    pump = Pump(step)
    try:
        while not step.until():
            try:
                chunk = pump.chunks.get(timeout=GLANCE_S)
            except queue.Empty:
                continue
            if isinstance(chunk, Ended):
                return chunk
            step.each(chunk)
        return Ended(given_up=True)
    finally:
        pump.leave()
