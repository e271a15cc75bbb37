"""Keeps a write in flight until its threads have ended, whatever a time-out or a cancellation says.

A thread cannot be stopped. If the attempt ended without it, a receipt could say no just before it pays.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any

_GRACE_S = 1.0
"""For a tool to return what its thread gave it."""

Threads = list[asyncio.Future[Any]]
_threads: ContextVar[tuple[Threads, ...]] = ContextVar("firstcause_threads", default=())


async def outlasting_its_threads(
    write: Coroutine[Any, Any, Any],
    timeout_s: float | None,
    timeout_error: Callable[[float], Exception],
    *,
    is_a_thread: bool = False,
) -> Any:
    """The write's result. A time-out or a cancellation stops it only once no thread is at work for it.

    `is_a_thread` is for a write that runs on a thread which the event loop knows nothing of.
    """
    _watch_executors(asyncio.get_running_loop())
    threads: Threads = []
    context = copy_context()
    context.run(_threads.set, (*_threads.get(), threads))
    task = asyncio.create_task(write, context=context)
    cancellation = await _wait([task], timeout_s, patient=False)
    if not task.done():
        if running := [task] if is_a_thread else [each for each in threads if not each.done()]:
            cancellation = await _wait(running) or cancellation
            cancellation = await _wait([task], _GRACE_S) or cancellation
        task.cancel()
        cancellation = await _wait([task]) or cancellation
    elif task.cancelled():  # by its own doing
        cancellation = cancellation or asyncio.CancelledError()
    if task.cancelled() or task.exception():
        await _wait(threads)
    if task.cancelled():
        raise cancellation or timeout_error(timeout_s or 0)
    return task.result()


async def _wait(
    work: Sequence[asyncio.Future[Any]], seconds: float | None = None, *, patient: bool = True
) -> asyncio.CancelledError | None:
    """Returns the cancellation that came meanwhile, if one did."""
    now = asyncio.get_running_loop().time
    end = None if seconds is None else now() + seconds
    cancellation = None
    while not all(each.done() for each in work) and (end is None or now() < end):
        try:
            await asyncio.wait(work, timeout=end and end - now())
        except asyncio.CancelledError as error:
            cancellation = error
            if not patient:
                break
    return cancellation


def _watch_executors(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio has no way to ask which threads a task began. Outside a write, the wrapper does nothing."""
    usual = loop.run_in_executor

    def run_in_executor(executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        thread = usual(executor, func, *args)
        if not (writes := _threads.get()):
            return thread
        for threads in writes:
            threads.append(thread)
        return asyncio.shield(thread)  # or a cancelled waiter would make a running thread look done

    with suppress(TypeError):  # a loop that takes no attributes
        if "_firstcause_watches" not in vars(loop):
            vars(loop).update(run_in_executor=run_in_executor, _firstcause_watches=True)
