"""Keeps replayed code off the network, unless its model is live."""

import functools
import sys
from typing import Any

from firstcause.recorder import stand_in

_REACHING_OUT = frozenset(
    {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "http.client.send"}
)


@functools.cache
def watch_the_network() -> None:
    """Python cannot remove an audit hook. Outside a replay's context, this one does nothing."""
    sys.addaudithook(_refuse)


def _refuse(event: str, _: tuple[Any, ...]) -> None:
    if event not in _REACHING_OUT or (replaying := stand_in.current.get()) is None or replaying.is_live:
        return
    # On Windows, each new event loop connects two sockets of its own.
    if not sys._getframe(1).f_code.co_name.endswith("socketpair"):
        raise PermissionError("code that is being replayed cannot use the network")
