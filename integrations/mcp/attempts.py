"""The calls that this process is running: it keeps their leases, and records how they end."""

import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from firstcause import Refused, Unavailable
from firstcause.integrations.mcp.calls import Call
from firstcause.integrations.mcp.json_values import Json
from firstcause.integrations.mcp.replies import Reply, is_question
from firstcause.integrations.mcp.runs import CALL_ID, CLIENT_LEFT, Runs, event_of_call, new_id

logger = logging.getLogger("firstcause.mcp")

_RENEWALS_A_LEASE = 4
_LONGEST_MESSAGE = 100_000


def _clocks() -> tuple[float, float]:
    """The monotonic clock stands still while a machine sleeps, and the other can be set back."""
    return time.monotonic(), time.time()


@dataclass(eq=False)
class Attempt:
    """A call whose start is durable, and which may be forwarded once."""

    run_id: str
    call: Call
    operation_id: str
    number: int
    epoch: int
    worker: str
    """A name that no other attempt has."""
    began: tuple[float, float] = field(default_factory=_clocks)
    is_held: bool = False
    is_awaited: bool = True
    """Its client is there and has heard of no failure, so no other call is a retry of it."""
    ending: list[Json] | None = None
    """Its last events, which stay the same however often they must be sent."""

    @property
    def age_s(self) -> float:
        return max(now - then for now, then in zip(_clocks(), self.began, strict=True))


class Attempts:
    def __init__(self, runs: Runs, lease_s: float) -> None:
        self._runs, self._store, self._lease_s = runs, runs.store, lease_s
        self._process = f"{socket.gethostname()[:64]}:{os.getpid()}:{new_id()[:6]}"
        self._numbers = itertools.count(1)
        self._open: dict[str, Attempt] = {}
        self._unconfirmed: list[Attempt] = []
        self._stopped = threading.Event()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """On a thread of its own, so that neither a busy event loop nor a slow call costs a lease."""
        threading.Thread(target=self._keep, name="firstcause-mcp-keeper", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    def _keep(self) -> None:
        while not self._stopped.wait(self._lease_s / _RENEWALS_A_LEASE):
            held = [each for each in list(self._open.values()) if each.is_held]
            due = {each.run_id: each.epoch for each in held if each.age_s > self._lease_s / _RENEWALS_A_LEASE}
            try:
                if due:
                    self._store.heartbeats(due, self._lease_s)
                while self._unconfirmed:
                    self._disown(self._unconfirmed[0])
                    del self._unconfirmed[0]
            except Exception as error:  # the store may be back before the leases run out
                logger.debug("no heartbeat: %s", type(error).__name__)

    @contextmanager
    def starting(
        self, run_id: str, call: Call, operation_id: str, number: int, epoch: int
    ) -> Iterator[Attempt]:
        """Around the commit of a start."""
        attempt = Attempt(run_id, call, operation_id, number, epoch, f"{self._process}/{next(self._numbers)}")
        self._open[attempt.worker] = attempt
        try:
            yield attempt
        except BaseException as error:
            self.forget(attempt)
            if isinstance(error, Unavailable):
                self._unconfirmed.append(attempt)
            raise
        attempt.is_held = True

    def _disown(self, attempt: Attempt) -> None:
        """A start whose reply was lost may be stored. Only this process knows that nothing was sent."""
        run = self._runs.find(attempt.run_id)
        if run and run.worker == attempt.worker:
            self.record_unsent(attempt, "the store did not confirm its start")

    def is_awaited(self, worker: str | None) -> bool:
        """Whether this process is running that attempt for a client that is still there."""
        attempt = self._open.get(worker or "")
        return attempt is not None and attempt.is_awaited

    def is_stale(self, attempt: Attempt) -> bool:
        """Whether this process may have been frozen for long enough to have lost the run."""
        return attempt.age_s > self._lease_s / 2

    def is_still_ours(self, attempt: Attempt) -> bool:
        lost = self._store.heartbeats({attempt.run_id: attempt.epoch}, self._lease_s)
        return not (lost.changed or lost.not_renewed) and self._store.call(attempt.run_id, CALL_ID).in_flight

    def note_client_left(self, attempt: Attempt) -> None:
        note = {"type": CLIENT_LEFT, "step": 0, "tool_call_id": CALL_ID, "data": {}}
        self._store.append(attempt.run_id, [note], epoch=attempt.epoch)

    def record_unsent(self, attempt: Attempt, why: str) -> None:
        signal = {"code": "not_forwarded", "message": f"It was not forwarded: {why}.", "not_applied": True}
        self._end(attempt, self._failed(attempt, signal))

    def record(self, attempt: Attempt, reply: Reply, receipt: Json | None = None) -> None:
        """`receipt` is the event by which a write that reported a failure took effect after all."""
        runs = self._runs
        if signal := reply.signal:
            failed, end = self._failed(attempt, signal)
            self._end(attempt, [failed, receipt, runs.ending()] if receipt else [failed, end])
        else:
            succeeded = event_of_call("tool.succeeded", attempt=attempt.number, **runs.kept(reply.result))
            stop_reason = "input_required" if is_question(reply.result) else "completed"
            self._end(attempt, [succeeded, runs.ending(stop_reason)])

    def _failed(self, attempt: Attempt, signal: Json) -> list[Json]:
        # The cut may leave a credential's beginning, which is then found as any part of one is.
        signal = signal | {"message": signal["message"][:_LONGEST_MESSAGE]}
        if "body" in signal:
            signal["body"] = self._runs.kept(signal["body"])["result"]
        error = self._runs.credentials.out_of_error(signal)
        failed = event_of_call("tool.failed", attempt=attempt.number, error=error)
        return [failed, self._runs.failing(failed["id"])]

    def _end(self, attempt: Attempt, events: list[Json]) -> None:
        attempt.ending = attempt.ending or events
        try:
            self._store.append(attempt.run_id, attempt.ending, epoch=attempt.epoch)
        except Refused as refusal:
            logger.error("run %s: its outcome was refused: %s", attempt.run_id, refusal)

    def forget(self, attempt: Attempt) -> None:
        self._open.pop(attempt.worker, None)
