"""A thread for each call of the user's code. One that has just ended a call takes the next.

They are daemons, and no call waits for one: a call that hangs holds up neither others nor the process's exit.
The standard library's pool gives neither.
"""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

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
