"""Ends the HTTP response that another thread is reading, so that a stream which was left is not paid for.

Closing a socket does not wake the thread that reads it, and shutting it down does. Some SDKs keep the
response inside a generator, so it is looked for where all of them have it: on the stack of that thread.
"""

import socket
import sys
import traceback
from contextlib import suppress
from typing import Any


def hang_up_on(thread_id: int) -> None:
    """Does nothing unless the thread is reading a response of httpx or urllib3 just now."""
    if (innermost := sys._current_frames().get(thread_id)) is None:
        return
    for frame, _ in traceback.walk_stack(innermost):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        with suppress(AttributeError, KeyError, OSError, RuntimeError, ValueError):
            if package.startswith("httpx") and frame.f_code.co_name == "iter_raw":
                _shut_down(frame.f_locals["self"])
            elif package == "urllib3" and frame.f_code.co_name == "stream":
                frame.f_locals["self"].shutdown()


def _shut_down(response: Any) -> None:
    # An HTTP/2 connection carries other requests too.
    if response.http_version != "HTTP/2" and not response.is_closed:
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
