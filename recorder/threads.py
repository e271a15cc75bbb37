"""A thread for each call of the user's code. One that has just ended a call takes the next.

They are daemons, and no call waits for one: a call that hangs holds up neither others nor the process's exit.
The standard library's pool gives neither.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

Given = ParamSpec("Given")
Result = TypeVar("Result")

_IDLE_S = 10.0

Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]]]

_idle: list[Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(call: Callable[[], Any], deliver: Callable[[Any], None]) -> None:
    """Gives what `call` returns to `deliver`, on the same thread. Neither may raise."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = Inbox()
        threading.Thread(target=_serve, args=[inbox], name="firstcause-call", daemon=True).start()
    inbox.put((call, deliver))


def _serve(inbox: Inbox) -> None:
    while True:
        try:
            call, deliver = inbox.get(timeout=_IDLE_S)
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # somebody has just taken this thread
                continue
            return
        deliver(call())
        del call, deliver
        _idle.append(inbox)


class _Serving(threading.local):
    pool: "Pool | None" = None


_serving = _Serving()


def uncounted(function: Callable[[Any], Result], argument: Any) -> Result:
    """Calls the user's code, which may block for any time. Meanwhile this thread takes up no pool's room."""
    if (pool := _serving.pool) is None:
        return function(argument)
    try:
        pool.resize(+1)
        return function(argument)
    finally:
        pool.resize(-1)


class Pool(Executor):
    """At most `size` of these threads at a time.

    The standard library's takes no work once the main thread has ended, not even a finished write's result.
    """

    def __init__(self, size: int) -> None:
        self._room = size
        self._lock = threading.Lock()
        self._line: deque[Callable[[], None]] = deque()

    def submit(
        self, function: Callable[Given, Result], /, *args: Given.args, **keywords: Given.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._add_a_thread()
            self._line.append(partial(_fulfil, future, partial(function, *args, **keywords)))
        return future

    def resize(self, by: int) -> None:
        with self._lock:
            self._room += by
            if by > 0 and self._line:
                self._add_a_thread()

    def _add_a_thread(self) -> None:
        if self._room > 0:
            start(self._work_off_the_line, lambda _: None)
            self._room -= 1

    def _work_off_the_line(self) -> None:
        _serving.pool = self
        while True:
            with self._lock:
                if self._room < 0 or not self._line:
                    self._room += 1
                    _serving.pool = None
                    return
                work = self._line.popleft()
            work()
            del work  # what it holds may have a finalizer, which must not run under the lock


def _fulfil(future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
