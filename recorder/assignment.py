"""What a `Worker` has to do with the runs that are taken for one of its jobs."""

import contextvars
import threading
from collections.abc import Mapping
from typing import Any, Protocol

from firstcause.projections.run.views import Lease


class Suspendable(Protocol):
    closed: bool
    stays_ready: bool

    @property
    def epoch(self) -> int: ...

    def suspend(self) -> None: ...

    def let_go_after_its_writes(self, can_wait: bool) -> None: ...


class Assignment:
    """A framework takes its run by itself, so this reaches the taking through the job's context."""

    def __init__(
        self, run_id: str, options: Mapping[str, Any], longest_sleep_s: float, *, is_alone: bool
    ) -> None:
        self.run_id, self.options = run_id, options
        self.longest_sleep_s = longest_sleep_s
        """A longer wait lets go of the run."""
        self.is_alone = is_alone
        """The worker has made way for it, and takes no other run until this one makes progress."""
        self.must_be_alone = False
        """The store refused the run for that reason."""
        self.taken_at_seq: dict[str, int] = {}
        self.runs: list[Suspendable] = []
        """The job's own run first, and then its children."""
        self.is_suspended = False
        self._lock = threading.Lock()

    def add(self, run: Suspendable, lease: Lease) -> None:
        with self._lock:
            self.runs.append(run)
            self.taken_at_seq.setdefault(lease.run_id, lease.seq)
        if self.is_suspended:
            run.suspend()

    def suspend(self) -> None:
        """Each run is let go once its writes in flight have ended, and stays ready."""
        with self._lock:
            self.is_suspended = True
            runs = list(self.runs)
            # First, since a child that is suspended ends its parent's call, and the parent would park itself.
            for run in runs:
                run.stays_ready = run.stays_ready or not run.closed
        for run in reversed(runs):
            run.suspend()


current: contextvars.ContextVar[Assignment | None] = contextvars.ContextVar("firstcause_job", default=None)
