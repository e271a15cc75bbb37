"""Brings one receiver up to date.

The feed only says which runs to look at. A notice is made from the run as it stands just before sending, so
none is stale and none is stored.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path

from firstcause.api.feed import NOW, FeedPage, FeedQuery
from firstcause.api.notices.checkpoint import Checkpoint, Pending, Place, receiver_key
from firstcause.api.notices.notice import Notice
from firstcause.api.notices.reading import RunReader
from firstcause.api.notices.receivers import Receiver, Undelivered, log
from firstcause.api.store import Store
from firstcause.eventstore.errors import Refused

_PAGES_A_ROUND = 20
_CLOCKS_DIFFER_BY = timedelta(hours=1)
_LOOK_AGAIN_S = 10


@dataclass(frozen=True)
class Settings:
    """What the couriers of one notifier share."""

    store: Store
    folder: Path
    console: str | None
    observed: bool
    on_delivery: Callable[[str, Notice], object] | None


class Courier:
    def __init__(self, settings: Settings, name: str, url: str, receiver: Receiver) -> None:
        self.name = name
        self.delivered = 0
        self._settings, self._store, self._receiver = settings, settings.store, receiver
        self._key = receiver_key(url)
        self._checkpoint: Checkpoint | None = None
        self._watched: dict[Pending, tuple[tuple[int, bool], float]] = {}
        """For each run that may change silently: its seq and whether it was held, and when that was read."""

    def round(self, stopped: threading.Event) -> bool:
        """Reads on in the feed and sends what is owed. Returns whether that was all."""
        checkpoint = self._checkpoint = self._checkpoint or self._open()
        if checkpoint is None:
            return True
        caught_up = self._read_feed(checkpoint)
        if self._send_owed(checkpoint, stopped):
            checkpoint.take_up_again()
            self._send_owed(checkpoint, stopped)
        return caught_up

    def _send_owed(self, checkpoint: Checkpoint, stopped: threading.Event) -> bool:
        """Returns whether it passed over a notice that is put off."""
        passed_over = False
        done = []
        try:
            for pending in checkpoint.pending():
                is_done = True
                for notice in self._notices(pending):
                    if stopped.is_set():
                        return False
                    if checkpoint.is_delivered(notice.id):
                        continue
                    if checkpoint.is_put_off(notice.id):
                        is_done, passed_over = False, True
                    else:
                        self._send(checkpoint, notice)
                if not is_done:
                    self._watched.pop(pending, None)
                elif pending not in self._watched:
                    done.append(pending)
                if stopped.is_set():
                    return False
        finally:
            checkpoint.finish(done)
        return passed_over

    def close(self) -> None:
        if self._checkpoint:
            self._checkpoint.close()
        self._checkpoint = None
        self._watched.clear()

    def _open(self) -> Checkpoint | None:
        """A store is known by its first event, the same by any path, URL or token. None until then."""
        folder = self._settings.folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        saw_no_event = folder / f"{self._key}.empty"
        first = next(iter(self._store.feed_page(FeedQuery(), limit=1).items), None)
        if first is None:
            if not saw_no_event.exists():
                saw_no_event.touch()
            return None
        checkpoint = Checkpoint(folder / f"{self._key}-{first.hash[:20]}.db")
        try:
            if checkpoint.place() is None:
                began = saw_no_event.exists() and datetime.fromtimestamp(saw_no_event.stat().st_mtime, UTC)
                if began and first.recorded_at > began - _CLOCKS_DIFFER_BY:
                    checkpoint.advance(Place(None, began), [])
                    saw_no_event.unlink(missing_ok=True)
                else:
                    self._begin_now(checkpoint)
        except BaseException:
            checkpoint.close()
            raise
        return checkpoint

    def _begin_now(self, checkpoint: Checkpoint) -> None:
        # The cursor is taken first, so a run that the list misses is met in the feed.
        place = Place(self._store.feed_page(FeedQuery(), NOW).next, datetime.now(UTC))
        # A run that is parked for a person is among those that have no work for a worker.
        idle = (run for run in self._store.runs("running") if run.mode == "guarded" and not run.ready_at)
        runs = chain(self._store.runs(needs_person=True), idle)
        checkpoint.advance(place, [Pending(run.run_id) for run in runs])

    def _read_feed(self, checkpoint: Checkpoint) -> bool:
        for _ in range(_PAGES_A_ROUND):
            place = checkpoint.place()
            assert place is not None
            try:
                page = self._store.feed_page(FeedQuery(content=False), place.cursor)
            except Refused as refusal:
                if refusal.code != "invalid_request":
                    raise
                self._begin_now(checkpoint)
                log.warning("The store ends before the checkpoint of %s, which begins anew.", self.name)
                continue
            if page.next != place.cursor:
                checkpoint.advance(place._replace(cursor=page.next), _work_in(page, place.began))
            if page.caught_up:
                return True
        return False

    def _notices(self, pending: Pending) -> Iterator[Notice]:
        watched = self._watched.pop(pending, None)
        try:
            reader = RunReader(self._store, pending.run_id, self._settings.console)
            run = reader.run
            if pending.failed_seq:
                is_wanted = self._settings.observed or reader.is_whole_agent
                if is_wanted and (notice := reader.failure(pending.failed_seq)):
                    yield notice
            elif (
                watched
                and watched[0] == (run.seq, run.held)
                and time.monotonic() < watched[1] + _LOOK_AGAIN_S
            ):
                self._watched[pending] = watched
            else:
                yield from reader.needs()
                if reader.may_change_silently:
                    self._watched[pending] = (run.seq, run.held), time.monotonic()
        except Refused as refusal:
            # One run that is damaged or gone must not silence all the others.
            if refusal.code not in ("not_found", "incompatible_store"):
                raise
            log.warning("%s is told nothing of run %r: %s", self.name, pending.run_id, refusal)

    def _send(self, checkpoint: Checkpoint, notice: Notice) -> None:
        try:
            self._receiver.send(notice)
        except Undelivered as failure:
            if failure.may_be_the_notice:
                checkpoint.put_off(notice.id)
            raise
        checkpoint.note_delivered(notice.id)
        self.delivered += 1
        if self._settings.on_delivery:
            self._settings.on_delivery(self.name, notice)


def _work_in(page: FeedPage, began: datetime) -> Iterator[Pending]:
    for event in page.items:
        yield Pending(event.run_id)
        # A restored run comes through the feed with its old times, and its failures are history.
        if event.type == "run.failed" and event.recorded_at > began - _CLOCKS_DIFFER_BY:
            yield Pending(event.run_id, event.seq)
