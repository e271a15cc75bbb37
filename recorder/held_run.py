"""A worker's hold on one run: it renews the lease, and notices a cancellation, the deadline or a takeover."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Sent, plain, present
from firstcause.projections.run import rules
from firstcause.projections.secrets.redaction import redact_text
from firstcause.recorder.assignment import Assignment
from firstcause.recorder.committer import before_blocking
from firstcause.recorder.journal import Journal, logger
from firstcause.recorder.keeper import POLL_S, keeper_of
from firstcause.recorder.outcomes import Cancelled, Paused, Stopped, Suspended
from firstcause.recorder.requests import ToolSchemas
from firstcause.recorder.stand_in import stand_in_of
from firstcause.recorder.steps import GLANCE_S, Plan, Until, goes_on_by_itself, wait
from firstcause.recorder.store import LONGEST_LEASE_S, RunStore
from firstcause.recorder.tools import Tool

_open: set["HeldRun"] = set()


def close_all(store: RunStore, *, can_wait: bool) -> None:
    """A run whose write cannot be waited for is not released: its lease runs out."""
    runs = [held for held in _open.copy() if held.store is store]
    for held in runs:
        held.close()
    for held in runs:
        held.let_go_after_its_writes(can_wait)


def _has_passed(deadline: datetime | None) -> bool:
    return deadline is not None and datetime.now(UTC) >= deadline


class HeldRun:
    def __init__(
        self,
        journal: Journal,
        tools: dict[str, Tool],
        parent: "HeldRun | None",
        open_child: Callable[..., Any],
    ) -> None:
        self.journal = journal
        self.store = journal.store
        self.run_id = journal.run_id
        self.stand_in = stand_in_of(self.store)
        """Set in a replay."""
        self.tools = self.usable(tools)
        self.tool_schemas = ToolSchemas()
        self.undeclared: set[str] = set()
        """Those of the tools that were added after the run was taken, and so are not in its log."""
        self.parent = parent
        self.open_child = open_child
        """Given from above, since a run is made of calls and a call can open a run."""
        self.lease_s = 0.0
        self.in_fork = False
        self.deadline: datetime | None = None
        self.parent_deadline: datetime | None = None
        self.cancelled: str | None = None
        self.lost: Refused | None = None
        self.closed = False
        self.assignment: Assignment | None = None
        """Set if a `Worker` runs it. Letting go then parks it, unless it `stays_ready`."""
        self.stays_ready = False
        self.is_suspended = False
        self._wakes_at: float | None = None
        self._cancelled_at: float | None = None
        self.was_complete = False
        """The run had completed before, so it was never taken and nothing is left to do."""
        self.retried_seq: int | None = None
        """The message in the log that the opening call's own was a retry of."""
        self.first_seen: dict[tuple[int, str, int], float] = {}
        """For each attempt of unknown outcome, a time on our own clock by which it had surely begun."""
        self._owner = os.getpid()
        self._start_afresh()

    def usable(self, tools: dict[str, Tool]) -> dict[str, Tool]:
        return {name: tool.disarmed() for name, tool in tools.items()} if self.stand_in else tools

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._cancellation: dict[str, Any] | None = None
        self._released = threading.Event()
        self._busy: set[Hashable] = set()
        self._writes = 0
        self._writers: list[Callable[[], bool]] = []
        """Each stays until it has let go of the run, if that falls to it."""
        self._last_word: Sent | None = None
        self.renewed_at = time.monotonic()
        self._watchers: set[Callable[[], None]] = set()
        self._enforcing: Future[Any] | None = None
        self.keeper = keeper_of(self.store)

    @property
    def epoch(self) -> int:
        return self.journal.epoch

    @property
    def stopping(self) -> Until:
        return Until(self.must_stop, self._watchers)

    @property
    def gone(self) -> Until:
        return Until(self.is_gone, self._watchers)

    def _wake_watchers(self) -> None:
        for wake in self._watchers.copy():
            wake()

    def keep(self) -> None:
        _open.add(self)
        self.renewed_at = time.monotonic()
        self.keeper.keep(self.store, self)

    def notice(self, has_changed: bool) -> None:
        if has_changed:
            self._look(renew=False)
        if self.parent and self.parent.lost:
            self._wake_watchers()
        is_due = not self.cancelled and (self._is_past_deadline() or (self.parent and self.parent.cancelled))
        if is_due and (self._enforcing is None or self._enforcing.done()):
            self._enforcing = self.keeper.threads.submit(self._enforce)
        # An agent's function that hangs must not keep a cancelled run from its next message.
        if self.cancelled and self.assignment and not self.closed:
            self._cancelled_at = self._cancelled_at or time.monotonic()
            if time.monotonic() - self._cancelled_at > self.lease_s:
                self.keeper.threads.submit(self.close)

    def _look(self, *, renew: bool) -> None:
        before_blocking()
        asked_at, epoch = time.monotonic(), self.journal.epoch
        try:
            seen = (
                self.store.heartbeat(self.run_id, epoch, self.lease_s)
                if renew
                else self.store.run(self.run_id)
            )
            if seen.epoch != epoch:
                raise rules.stale_epoch(self.run_id, epoch, seen.epoch)
        except Refused as refusal:
            if refusal.code != "stale_epoch":
                raise
            self.lost = refusal
            self.keeper.forget(self)
            self._wake_watchers()
            return
        if renew:
            self.renewed_at = asked_at
        if seen.status == "cancelled" and not self.cancelled:
            self.cancelled = self.store.state(self.run_id).stop_reason or "user"
            self._wake_watchers()

    def _is_past_deadline(self) -> bool:
        return _has_passed(self.deadline) or _has_passed(self.parent_deadline)

    def _enforce(self) -> None:
        if self._is_past_deadline():
            self.cancel("deadline", with_parent=not _has_passed(self.deadline))
        elif self.parent and self.parent.cancelled and not self.cancelled:
            self._look(renew=False)
            self.cancel(self.parent.cancelled, with_parent=True)

    def is_gone(self) -> bool:
        return bool(self.lost) or self._released.is_set()

    def must_stop(self) -> bool:
        return bool(self.cancelled or self.closed or self.lost or (self.parent and self.parent.lost))

    def may_be_lost(self) -> bool:
        """No renewal has come through for a whole lease. A fork does not see its parent's renewals."""
        return self._process == os.getpid() and time.monotonic() - self.renewed_at > self.lease_s

    def is_cancelled(self) -> bool:
        """By what the store says now, if it answers."""
        if not self.must_stop():
            with suppress(Unavailable):
                self._look(renew=False)
        return bool(self.cancelled)

    def check(self) -> None:
        """Raises if no new work may begin."""
        if self._process != os.getpid() and not self.closed:
            self._start_afresh()
            self.journal.start_afresh()
            self.keep()
        if not self.must_stop():
            self._enforce()
        if lost := self.lost or (self.parent and self.parent.lost):
            raise Refused(lost.code, lost.detail, lost.data)
        if self.cancelled:
            raise Cancelled(self.run_id, redact_text(self.cancelled))
        if self.is_suspended:
            raise Suspended(self.run_id)
        if self.closed:
            how = "is completed" if self.was_complete else "was let go by this worker"
            raise Refused("run_stopped", f"run {self.run_id} {how}: resume it first")

    def refresh(self) -> None:
        """`check`, by what the store says now."""
        if not self.must_stop():
            self.journal.retrying(lambda: self._look(renew=False))
        self.check()

    def confirm_lease(self) -> None:
        """A worker that stood still or was cut off may have lost the run since it was allowed to act."""
        if self.journal.was_cut_off or time.monotonic() - self.renewed_at > self.lease_s / 2:
            self.journal.was_cut_off = False
            self.journal.retrying(lambda: self._look(renew=True))
        if self.is_gone():
            self.check()

    def must_confirm_again(self, confirmed_at: float) -> bool:
        # A lease can be shorter than its own renewal takes, and confirming must come to an end.
        has_waited = time.monotonic() - confirmed_at > GLANCE_S
        return bool(self.cancelled) or self.is_gone() or (has_waited and self.may_be_lost())

    def record_intent(self, *events: Sent) -> list[Event]:
        self.check()
        if self.stand_in:
            for event in events:
                self.stand_in.before(plain(event))
        try:
            return self.journal.record_intent(*events)
        except Refused as refusal:
            if "halted" in refusal.data:
                raise Paused(refusal.data["run_id"], [], refusal.data["halted"]) from None
            if refusal.code not in ("run_stopped", "stale_epoch"):
                raise
            refused = refusal
        # The store's clock may reach the deadline before ours.
        if refused.data.get("reason") == "deadline":
            self.cancel("deadline")
        self.refresh()
        raise refused

    def record_with_intent(
        self, facts: Sequence[Sent], intent: Sent, seen_seq: int | None = None
    ) -> Plan[Event | None]:
        """None if no new work may begin, or this work may not. The facts are then yet to be told."""
        if not self._may_share_a_commit(intent):
            return None
        return (yield from self.journal.record_with_intent(facts, intent, seen_seq))

    def offer_intent(self, intent: dict[str, Any]) -> Plan[Event | None]:
        if not self._may_share_a_commit(intent):
            return None
        return (yield from self.journal.offer_intent(intent))

    def _may_share_a_commit(self, intent: Sent) -> bool:
        return self._may_go_on() and (self.stand_in is None or self.stand_in.is_next(plain(intent)))

    def _may_go_on(self) -> bool:
        """False if `check` might have anything to do."""
        is_stopped = self.must_stop() or (self.parent and self.parent.cancelled) or self._is_past_deadline()
        return not is_stopped and self._process == os.getpid()

    def record(self, *events: Sent) -> list[Event]:
        """For facts that the caller goes on to rely on: raises if they came too late to count."""
        stored = self.journal.record(*events)
        if stored[0].late:
            self.refresh()
        return stored

    def cancel(self, reason: str, actor: str | None = None, *, with_parent: bool = False) -> None:
        """With the epoch, so that a worker which has lost the run cannot stop its successor."""
        if self.cancelled or self.is_gone():
            return
        # Threads that get here together send one and the same event, and each goes on only once it is stored.
        with self._lock:
            data = present(reason=reason, actor=actor or None, with_parent=with_parent or None)
            event = self._cancellation = self._cancellation or plain({"type": "run.cancelled", "data": data})
        try:
            self.journal.record(event)
        finally:
            self.cancelled = event["data"]["reason"]
            self._wake_watchers()

    def sleep(self, seconds: float) -> Plan[None]:
        """Waits, unless the run stops. A `Worker` lets go of the run for a long wait."""
        if self.stand_in and not self.stand_in.is_live:
            return
        if self.assignment and seconds > self.assignment.longest_sleep_s:
            wakes_at = time.monotonic() + seconds
            run: HeldRun | None = self
            while run:
                run._wakes_at, run = min(wakes_at, run._wakes_at or wakes_at), run.parent
            raise Suspended(self.run_id)
        yield from wait(seconds, self.stopping)

    def suspend(self) -> None:
        if not self.closed:
            self.is_suspended = self.stays_ready = True
            self.close()

    def is_running(self, tool_call_id: str | None) -> bool:
        return bool(self._writes) and tool_call_id in self._busy

    def alone(self, key: Hashable, plan: Plan[Any]) -> Plan[Any]:
        """Runs the plan once no other of this worker has the same key."""
        while True:
            with self._lock:
                if key not in self._busy:
                    self._busy.add(key)
                    break
            yield from wait(POLL_S, Until(lambda: key not in self._busy or self.is_gone(), self._watchers))
            if self.is_gone():
                self.check()
        try:
            return (yield from plan)
        finally:
            self._busy.discard(key)
            self._wake_watchers()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Nobody else may have the run while a write is in flight here, even if its caller has left."""
        # Whoever takes the parent takes its children over.
        with self.parent.writing() if self.parent else nullcontext(), self._writing():
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        writer = goes_on_by_itself()
        with self._lock:
            self._writes += 1
            self._writers.append(writer)
        try:
            yield
        finally:
            with self._lock:
                self._writes -= 1
                last_out = self.closed and not self._writes
            try:
                if last_out:
                    self.let_go()
            finally:
                with suppress(ValueError):  # a fork starts with none
                    self._writers.remove(writer)

    def keep_until(self, write: Future[Any]) -> None:
        held = ExitStack()
        held.enter_context(self.writing())
        write.add_done_callback(lambda _: held.close())

    def let_go_after_its_writes(self, can_wait: bool) -> None:
        while self._process == os.getpid() and (writers := self._writers.copy()):
            if not (can_wait and all(goes_on() for goes_on in writers)):
                return
            time.sleep(GLANCE_S)
        self.let_go()

    def close(self, last_word: Sent | None = None) -> None:
        if self._process != os.getpid():
            self.closed = True
            return
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._wake_watchers()
            if self._writes:
                self._last_word = last_word
                return
        try:
            if last_word and self.journal.record(last_word)[0].late:
                self._look(renew=False)
        finally:
            self.let_go()

    def close_unless_moved(self, ending: Sent, seen_seq: int, response: Sent | None) -> Plan[bool]:
        """Ends the run in one commit, which also ends its lease and stores the model's `response`, if given.

        False if anything has happened since `seen_seq`. Then neither is stored.
        """
        if self._writes:
            return False
        if response is None:
            is_stored = self._may_go_on() and self.journal.record_unless_moved(ending, seen_seq)
        else:
            is_stored = (yield from self.record_with_intent([response], ending, seen_seq)) is not None
        if is_stored:
            self.let_go(is_leased=False)
        return is_stored

    def let_go(self, *, is_leased: bool = True) -> None:
        self.closed = True
        _open.discard(self)
        if self._process != os.getpid() or self._released.is_set():
            return
        self._released.set()
        self.keeper.forget(self)
        self._wake_watchers()
        self.journal.stop_folding()
        try:
            if self._last_word:
                self.journal.record(self._last_word)
            self.journal.flush()
            # The process that a fork was made from may still be at work.
            if is_leased and self._owner == os.getpid():
                self._release()
            self.journal.report([])
        except (Unavailable, Refused):
            logger.warning(
                "run %r: not released, so its lease must run out", self.run_id, extra=self.journal.ids
            )

    def _release(self) -> None:
        if self.assignment is None or self.stays_ready:
            self.store.release(self.run_id, self.epoch)
        else:
            wait_s = self._wakes_at and min(max(self._wakes_at - time.monotonic(), GLANCE_S), LONGEST_LEASE_S)
            self.store.park(self.run_id, self.epoch, wait_s)

    @contextmanager
    def ending_on_a_stop(self) -> Iterator[None]:
        """For the loop's own operations: a run that pauses or is cancelled lets go at once."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                with suppress(Unavailable):
                    self.cancel("interrupt")
            if (
                not isinstance(error, Exception)
                or self.lost
                or isinstance(error, Suspended)
                or (isinstance(error, Stopped) and error.lets_go)
            ):
                self.close()
            raise
