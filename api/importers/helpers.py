"""Other processes that take a share of an import's work, if the machine has cores for them.

`multiprocessing` would either fork a program that may have threads, or run its main module a second time.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from firstcause.api.importers.collector import fewer_collections

Result = TypeVar("Result")

# With more, they would wait for the importing process, which still parses and writes everything.
_MOST_HELPERS = 3
_JOBS_OF_A_HELPER = 4


def spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((cores or 1) - 1, _MOST_HELPERS)


class Helper:
    """Calls functions in a process of its own. Once a call has failed, it takes no more."""

    def __init__(self, warm_up: Callable[[], object]) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no interpreter to start")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Whatever goes wrong there goes wrong again here, when the job is done over.
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        # Two, so that the next job is waiting in the pipe when the helper has done the last.
        self._sender = ThreadPoolExecutor(1, "firstcause-to-helper")
        self._receiver = ThreadPoolExecutor(1, "firstcause-from-helper")
        self._jobs: list[Future[Any]] = []
        self._has_failed = False
        self._starting = self.submit(warm_up)

    @property
    def is_running(self) -> bool:
        return self._starting.done() and not self._has_failed

    @property
    def has_room(self) -> bool:
        self._jobs = [job for job in self._jobs if not job.done()]
        return self.is_running and len(self._jobs) < _JOBS_OF_A_HELPER

    def submit(self, function: Callable[[], Result]) -> Future[Result | None]:
        """The result is None if the call could not be made, or raised."""
        self._sender.submit(self._unless_failed, partial(self._send, function))
        self._jobs.append(self._receiver.submit(self._unless_failed, self._receive))
        return self._jobs[-1]

    def _send(self, function: Callable[[], Any]) -> None:
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(function))
        self._process.stdin.flush()

    def _receive(self) -> Any:
        assert self._process.stdout
        return pickle.load(self._process.stdout)

    def _unless_failed(self, transfer: Callable[[], Any]) -> Any:
        """After one failure, a result might be taken for another job's."""
        try:
            return None if self._has_failed else transfer()
        except Exception:
            self._has_failed = True
            self._process.kill()
            return None

    def close(self) -> None:
        self._process.kill()
        for thread in (self._sender, self._receiver):
            thread.shutdown(cancel_futures=True)
        with suppress(OSError), self._process:  # what was not sent can no longer be flushed
            pass


def _serve() -> None:
    """Ends with an error when the importing process does, even if that is killed."""
    with fewer_collections():
        while True:
            function = pickle.load(sys.stdin.buffer)
            sys.stdout.buffer.write(pickle.dumps(function()))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
