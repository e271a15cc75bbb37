"""Carries out a plan's steps on threads."""

import asyncio
import inspect
import queue
import socket
import threading
import time
from collections.abc import Awaitable
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from firstcause.recorder import threads
from firstcause.recorder.replies import response_of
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
        self._stream: Any = None
        on_a_thread(self._read).add_done_callback(lambda read: self.chunks.put(read.result()))

    def _read(self) -> None:
        with ExitStack() as stack:
            stream = self._step.stream
            if hasattr(stream, "__enter__"):
                stream = stack.enter_context(stream)
            elif hasattr(stream, "close"):
                stack.callback(stream.close)
            self._step.opened(stream)
            self._stream = stream
            try:
                for chunk in stream:
                    if self._left.is_set():
                        return
                    self.chunks.put(chunk)
            finally:
                self._stream = None

    def leave(self) -> None:
        """Closing a socket does not wake the thread that reads it, and shutting it down does."""
        self._left.set()
        with suppress(AttributeError, KeyError, OSError):
            response = response_of(self._stream)
            # An HTTP/2 connection carries other requests too.
            if response.http_version == "HTTP/1.1" and not response.is_closed:
                response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)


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
