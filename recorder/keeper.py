"""One thread for each store renews the leases of all its held runs, and watches them for a stop.

It does nothing else, so neither a slow tool nor a blocked event loop costs a lease.
"""

import logging
import os
import threading
import time
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

from firstcause.recorder.committer import Committer
from firstcause.recorder.store import RunStore
from firstcause.recorder.threads import Pool, start

logger = logging.getLogger("firstcause.recorder")

POLL_S = 0.2
_RENEWALS_A_LEASE = 4
_WORKING_THREADS = 24


class Kept(Protocol):
    """What the keeper needs of a held run."""

    run_id: str
    lease_s: float
    renewed_at: float

    @property
    def epoch(self) -> int: ...

    def notice(self, has_changed: bool) -> None:
        """Called at each look. It must not wait for the store to come back."""


class Keeper:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.threads = Pool(_WORKING_THREADS)
        """On these, the store's runs talk to it under asyncio."""
        self.committer = Committer(self.threads)
        self._runs: set[Kept] = set()
        self._lock = threading.Lock()
        self._pause = POLL_S
        self._woken = threading.Event()
        self._is_watching = False

    def keep(self, store: RunStore, run: Kept) -> None:
        with self._lock:
            self._runs.add(run)
            if run.lease_s / _RENEWALS_A_LEASE < self._pause:
                self._pause = run.lease_s / _RENEWALS_A_LEASE
                self._woken.set()
            if not self._is_watching:
                start(partial(self._watch, store), lambda _: None)
                self._is_watching = True

    def forget(self, run: Kept) -> None:
        with self._lock:
            self._runs.discard(run)

    def _watch(self, store: RunStore) -> None:
        while True:
            self._woken.wait(self._pause)
            with self._lock:
                self._woken.clear()
                if not self._runs:
                    self._is_watching, self._pause = False, POLL_S
                    return
                runs = list(self._runs)
            # A run that this process took over from itself is here twice, at two epochs.
            groups: dict[float, list[dict[str, Kept]]] = {}
            for run in runs:
                _add_to(groups.setdefault(run.lease_s, []), run)
            for lease_s, alike in groups.items():
                for group in alike:
                    _look(store, group, lease_s)


def _add_to(groups: list[dict[str, Kept]], run: Kept) -> None:
    for group in groups:
        if group.setdefault(run.run_id, run) is run:
            return
    groups.append({run.run_id: run})


def _look(store: RunStore, runs: dict[str, Kept], lease_s: float) -> None:
    """When one lease is due, all are renewed, so that they come due together."""
    asked_at = time.monotonic()
    is_due = asked_at - min(run.renewed_at for run in runs.values()) >= lease_s / _RENEWALS_A_LEASE
    try:
        seen = store.heartbeats({name: run.epoch for name, run in runs.items()}, lease_s if is_due else None)
    except Exception as error:  # the store may be back before the leases run out
        logger.debug("no heartbeat for %d runs: %s", len(runs), type(error).__name__)
        return
    changed, not_renewed = set(seen.changed), set(seen.not_renewed)
    for name, run in runs.items():
        try:
            run.notice(name in changed)
        except Exception as error:
            logger.debug("run %r: no heartbeat: %s", name, type(error).__name__)
        else:
            if is_due and name not in not_renewed:
                run.renewed_at = asked_at


_keepers: WeakKeyDictionary[RunStore, Keeper] = WeakKeyDictionary()


def keeper_of(store: RunStore) -> Keeper:
    """A fork copies a keeper but not its threads, and so gets one of its own."""
    keeper = _keepers.get(store) or _keepers.setdefault(store, Keeper())
    if keeper.process != os.getpid():
        keeper = _keepers[store] = Keeper()
    return keeper
