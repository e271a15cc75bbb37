"""Spreads connections over the processes that listen on one socket.

Left alone, the process that wakes first accepts all of a burst. Clients keep their connections, so it would
go on doing all the work.
"""

import socket
import time
from ctypes import c_int
from multiprocessing.sharedctypes import RawArray
from typing import Any

_NOT_SERVING = 2**30
_LEEWAY = 1.125
_HEAD_START_S = 0.001


class Share:
    """One process's count of open connections, in memory that the others can read."""

    def __init__(self, counts: Any, place: int) -> None:
        self._counts = counts
        self._place = place

    @classmethod
    def for_each_of(cls, processes: int) -> list["Share"]:
        counts = RawArray(c_int, [_NOT_SERVING] * processes)
        return [cls(counts, place) for place in range(processes)]

    def set(self, connections: int) -> None:
        self._counts[self._place] = connections

    def add_one(self) -> None:
        self._counts[self._place] += 1

    def withdraw(self) -> None:
        self.set(_NOT_SERVING)

    @property
    def is_too_large(self) -> bool:
        return bool(self._counts[self._place] > min(self._counts) * _LEEWAY + 1)


class SharedSocket(socket.socket):
    """Gives a head start to a process with fewer connections. One that is stuck so holds nobody up."""

    def __init__(self, share: Share, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._share = share
        self._has_waited = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_waited:  # asyncio would ask on, and leave this process's own clients waiting
            self._has_waited = False
            raise BlockingIOError
        if must_wait := self._share.is_too_large:
            time.sleep(_HEAD_START_S)
        accepted = super().accept()
        self._share.add_one()
        self._has_waited = must_wait
        return accepted
