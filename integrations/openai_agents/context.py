"""Keeps what tools put in the context. A resume runs no tool again, and takes their changes from the log."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from firstcause import Refused
from firstcause.adapter import Recording, codec
from firstcause.integrations.openai_agents.snapshots import ABSENT, Restorer, Snapshot

logger = logging.getLogger("firstcause.recorder")

CHANGED = "x.openai_agents.context"
"""Stored with a call's outcome. One without a call is what the turn kept of the turns before."""


class KeptContext:
    def __init__(self, recording: Recording, context: Any) -> None:
        self._recording, self._context = recording, context
        said = [each.seq for each in recording.log.of_type("message.added") if each.data["role"] == "user"]
        changes = recording.log.of_type(CHANGED)
        self._earlier = [each.data["change"] for each in changes if each.seq < said[-1]]
        # Parallel calls may be stored in another order than they ended in.
        own = sorted((each for each in changes if each.seq > said[-1]), key=lambda each: each.data["number"])
        self._to_make = deque(own)
        self._numbers = count(own[-1].data["number"] + 1 if own else 0)
        self._has_begun = bool(own) or any(
            each.seq > said[-1] for each in recording.log.of_type("model.responded")
        )
        self._restorer = Restorer()
        if context is None and own and recording.is_held:
            detail = f"tools of run {recording.run_id} changed its context: give context= to go on with it"
            raise Refused("invalid_request", detail)
        self.catch_up(-1)

    async def begin(self) -> None:
        """A turn starts on the context that it is given, which may hold what earlier turns put there."""
        if self._earlier and not self._has_begun and self._context is not None and self._recording.is_held:
            self._has_begun = True
            await self._recording.run.append(self._events(Snapshot(self._context).where(self._earlier), {}))

    def catch_up(self, step: int | None) -> None:
        """Makes the changes of the calls up to this step, and none that the SDK had not seen by then."""
        if self._context is None or step is None or not self._to_make:
            return
        while self._to_make and ((made_in := self._to_make[0].step) is None or made_in <= step):
            self._restorer.restored(self._context, self._to_make.popleft().data["change"])
        if not self._to_make and self._restorer.missing and self._recording.is_held:
            places = ", ".join(sorted(self._restorer.missing))
            warning = "run %r: the log keeps no credential or live object, so these are as you gave them: %s"
            logger.warning(warning, self._recording.run_id, places)

    @contextmanager
    def noting(self, events: list[dict[str, Any]], step: int | None, call_id: str) -> Iterator[None]:
        """Around an attempt. It leaves in `events` what is to be stored with the outcome."""
        before = Snapshot(self._context)
        try:
            yield
        finally:
            change = Snapshot(self._context).since(before)
            events[:] = self._events(change, {"step": step, "tool_call_id": call_id})

    def as_recorded(self, step: int | None, call_id: str) -> list[dict[str, Any]]:
        """In a replay no tool runs, so this makes the changes that it made, and returns them to be stored."""
        events = []
        for note in self._recording.recorded_notes(call_id, step, CHANGED):
            if self._context is not None:
                self._restorer.restored(self._context, note.data["change"])
                events += self._events(note.data["change"], {"step": step, "tool_call_id": call_id})
        return events

    def _events(self, change: Any, call: dict[str, Any]) -> list[dict[str, Any]]:
        if change is ABSENT:
            return []
        with suppress(Refused):
            data = codec.json_safe({"number": next(self._numbers), "change": change})
            if len(codec.dumps(data)) <= codec.MAX_EVENT_BYTES:
                return [{"type": CHANGED, **call, "data": data}]
        # The outcome must be stored all the same.
        logger.warning("run %r: a change to the context is too large to keep", self._recording.run_id)
        return []
