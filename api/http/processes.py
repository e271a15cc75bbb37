"""Several processes that serve on one socket, and the parent that keeps them running.

The parent has a pipe to each. A process says on it whether it has started, and stops when the parent's end
closes, which also happens when the parent is killed. uvicorn's own supervisor would leave them running then.
"""

import gc
import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from types import FrameType
from typing import Self

from fastapi import FastAPI
from prometheus_client.multiprocess import mark_process_dead

from firstcause.api.http.listener import Listener
from firstcause.api.http.metrics import SHARED_FOLDER
from firstcause.api.http.server import GRACE_S, Server, log_to_stderr
from firstcause.api.http.shares import Share, SharedSocket
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.projections.secrets.redaction import redact_text

OpenApp = Callable[[], AbstractContextManager[FastAPI]]
"""Is pickled, and called in each process."""

_LOOK_S = 0.1
_RETRY_S = 2
_KILL_AFTER_S = GRACE_S + 5
_STARTED = ""

logger = logging.getLogger("firstcause.http")


class Processes:
    """Serving once it has been entered. A process that ends is replaced."""

    def __init__(self, open_app: OpenApp, listener: Listener, count: int) -> None:
        self._open_app = open_app
        self._listener = listener
        self._free_shares = Share.for_each_of(count)
        self._children: list[_Child] = []
        self._signals = 0

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="firstcause-metrics-"))
            os.environ[SHARED_FOLDER] = folder
            cleanup.callback(os.environ.pop, SHARED_FOLDER)
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self._count_signal))
            cleanup.callback(self._stop_all)
            self._start_missing()
            while not (self._signals or all(child.has_started for child in self._children)):
                for ended in self._ended():
                    raise Unavailable(f"a server process could not start: {ended.fate}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def serve_until_stopped(self) -> None:
        retry_at = 0.0
        while not self._signals:
            if time.monotonic() >= retry_at:
                self._start_missing()
            for ended in self._ended():
                if not self._signals:  # a signal to the whole group may reach the children first
                    logger.error(
                        "server process %s ended, and is replaced: %s", ended.process.pid, ended.fate
                    )
                if not ended.has_started:
                    retry_at = time.monotonic() + _RETRY_S

    def _count_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1

    def _start_missing(self) -> None:
        while self._free_shares:
            self._children.append(_Child(self._open_app, self._listener, self._free_shares.pop()))

    def _ended(self) -> list["_Child"]:
        """Waits a moment for news, and takes the processes that have ended off the list."""
        with_news = wait([child.pipe for child in self._children], _LOOK_S)
        ended = [child for child in self._children if child.pipe in with_news and not child.hear()]
        for child in ended:
            self._children.remove(child)
            child.share.withdraw()
            self._free_shares.append(child.share)
        return ended

    def _stop_all(self) -> None:
        """They finish their requests, unless that takes too long or a second signal comes."""
        self._listener.close()
        for child in self._children:
            child.pipe.close()
        deadline = time.monotonic() + _KILL_AFTER_S
        for child in self._children:
            while child.process.is_alive():
                if self._signals > 1 or time.monotonic() > deadline:
                    child.process.kill()
                child.process.join(_LOOK_S)


class _Child:
    """One process, as the parent sees it."""

    def __init__(self, open_app: OpenApp, listener: Listener, share: Share) -> None:
        self.share = share
        # Not forked: the parent has had the database open, and not every system can fork.
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(open_app, listener, share, other_end, gc.get_threshold())
        )
        self.has_started = False
        self.fate = ""
        # It inherits this, so that Ctrl-C during its imports prints no traceback.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
            other_end.close()

    def hear(self) -> bool:
        """Reads its news. False once it has ended."""
        try:
            self.fate = self.pipe.recv()
        except (EOFError, OSError):
            self.pipe.close()
            self.process.join(GRACE_S)
            self.process.kill()
            self.process.join()
            mark_process_dead(self.process.pid)  # type: ignore[no-untyped-call]
            code = self.process.exitcode or 0
            self.fate = self.fate or (f"killed by signal {-code}" if code < 0 else f"exit status {code}")
            return False
        self.has_started = self.fate == _STARTED
        return True


def _serve(
    open_app: OpenApp, listener: Listener, share: Share, parent: Connection, collector: tuple[int, ...]
) -> None:
    """The whole life of one process. `collector` has the parent's thresholds for garbage."""
    log_to_stderr()
    gc.set_threshold(*collector)
    try:
        with open_app() as app:
            server = _ChildServer(app, listener, share)
            threading.Thread(target=_stop_at_end_of, args=(parent, server), daemon=True).start()
            _tell(parent, _STARTED)
            server.serve_until_stopped()
    except Refused as refusal:
        _tell(parent, refusal.detail)
    except (Unavailable, OSError) as error:
        _tell(parent, str(error))
    finally:
        if (supervisor := multiprocessing.parent_process()) and not supervisor.is_alive():
            shutil.rmtree(os.environ[SHARED_FOLDER], ignore_errors=True)


def _tell(parent: Connection, news: str) -> None:
    with suppress(OSError):  # the parent has stopped listening
        parent.send(redact_text(news))


def _stop_at_end_of(parent: Connection, server: Server) -> None:
    with suppress(EOFError, OSError):
        parent.recv()
    server.stop()


class _ChildServer(Server):
    def __init__(self, app: FastAPI, listener: Listener, share: Share) -> None:
        super().__init__(app, listener)
        self._share = share
        self.make_socket = partial(SharedSocket, share)

    async def on_tick(self, counter: int) -> bool:
        self._share.set(len(self.server_state.connections))
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # A signal to the whole group comes beside the parent's word, and is no second signal.
        self.stop()
