"""One worker's way to a run's log: it outlasts an outage, drops no fact, and reports each event."""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Sent, plain
from firstcause.projections.run.next import action_of, call_view, next_actions, state_view
from firstcause.projections.run.views import CallState, Next, State
from firstcause.projections.secrets.echoes import MAY_ECHO, error_without_echoes
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.committer import before_blocking, is_leading
from firstcause.recorder.outcomes import Unrecorded
from firstcause.recorder.replica import Replica
from firstcause.recorder.steps import Offer, Plan, Result
from firstcause.recorder.store import AppendRequest, RunStore, SharingStore
from firstcause.recorder.threads import uncounted

logger = logging.getLogger("firstcause.recorder")

OUTAGE_S = 60.0
KEPT_OF_A_LARGE_RESULT = 64 * 1024
# Nothing is lost by giving up on a question, so that takes less long than giving up on a fact.
_ASKING_S = 10.0
_PLAIN_WORK = ("run_tool", "call_model")
_LOGGED = ("run_id", "seq", "type", "step", "tool_call_id", "request_id", "tool", "category", "late")

Hook = Callable[[Event], Any]


def patiently(request: Callable[[], Result], seconds: float) -> Result:
    """Not with tenacity, which would cost every append its set-up and every program its import."""
    before_blocking()
    end, pause = time.monotonic() + seconds, 0.05
    while True:
        try:
            return request()
        except Unavailable:
            if (left := end - time.monotonic()) <= 0:
                raise
        time.sleep(min(pause, left))
        pause = min(pause * 2, 1.0)


class Journal:
    def __init__(self, store: RunStore, run_id: str, outage_s: float, hook: Hook | None) -> None:
        self.store = store
        self.run_id = run_id
        self.epoch = 0
        self.reported_seq = 0
        self.was_cut_off = False
        """An append got no answer. Whoever has since heard from the store sets this back."""
        self.secrets: list[str] = []
        """Those of the calls that this is a child run of. The store looks only at a run's own."""
        self._outage_s = outage_s
        self.hook = hook
        self.hand_on: Callable[[Replica | None], None] | None = None
        """Is given the replica once this worker has let go of the run."""
        self._last_read: list[Event] = []
        self.start_afresh()

    def start_afresh(self) -> None:
        """A fork copies a lock, but not the thread that holds it."""
        self._unsent: dict[str, list[dict[str, Any]]] = {}
        self._reporting = threading.RLock()
        self._folding = threading.RLock()
        self._replica: Replica | None = None

    def retrying(self, request: Callable[[], Result]) -> Result:
        return patiently(request, min(self._outage_s, _ASKING_S))

    @contextmanager
    def replica(self) -> Iterator[Replica]:
        """The first use reads the whole run, as asking the model must anyway."""
        self.flush()
        with self._folding:
            replica = self._replica = self._replica or Replica(self.run_id)
            if replica.is_behind:
                for event in self.events(after_seq=replica.state.seq):
                    replica.add(event)
                replica.is_behind = False
            yield replica

    def fold_from_the_start(self, events: list[Event]) -> None:
        if events:
            replica = self._replica = Replica(self.run_id)
            for event in events:
                replica.add(event)
            replica.is_behind = False

    def fold_when_asked(self) -> None:
        """For a worker that will ask the model: its first question then reads the log alone."""
        self._replica = self._replica or Replica(self.run_id)

    def fold_on(self, replica: Replica) -> None:
        """Goes on with an earlier worker's, unless this one knows more."""
        with self._folding:
            if self._replica is None or self._replica.state.seq < replica.state.seq:
                self._replica, replica.is_behind = replica, True

    def stop_folding(self) -> None:
        # A thread that uses the replica may be waiting out an outage. It is then dropped, and not waited for.
        is_unused = self._folding.acquire(blocking=False)
        replica, self._replica = self._replica, None
        if is_unused:
            self._folding.release()
            if self.hand_on:
                self.hand_on(replica)

    def types_between(self, after_seq: int, before_seq: int) -> list[str] | None:
        """None if the replica does not reach that far."""
        with self._folding:
            types = self._replica.types if self._replica else []
            return types[after_seq : before_seq - 1] if len(types) >= before_seq - 1 else None

    def final_reply(self) -> tuple[Event, int] | None:
        """The model's answer and the run's seq, if this worker knows of nothing else that is open."""
        with self._folding:
            replica = self._replica
            if replica is None or replica.is_behind or self._unsent or not replica.response_seqs:
                return None
            state, reply = replica.state, replica.naming[replica.response_seqs[-1]]
            if state.phase != "running" or not state.responded or state.wants_model or state.calls.open():
                return None
            return None if reply.late or reply.facts.get("ignored") else (reply, state.seq)

    def seq_of_open_request(self, step: int | None) -> int | None:
        """The run's seq, if the last thing that this worker knows of is its request, and no call is open."""
        with self._folding:
            if (replica := self._replica) is None or replica.is_behind:
                return None
            state = replica.state
            is_last = state.requested and (state.step, state.requested_seq) == (step, state.seq)
            return state.seq if is_last and state.phase == "running" and not state.calls.open() else None

    def state(self) -> State:
        self.flush()
        if self._replica:
            seq = self.retrying(lambda: self.store.run(self.run_id)).seq
            with self._folding:
                if replica := self._replica:
                    replica.is_behind |= seq > replica.state.seq
                    if seq == replica.state.seq and replica.state.phase == "running":
                        return state_view(replica.state)
        return self.retrying(lambda: self.store.state(self.run_id))

    def due(self) -> list[Next]:
        """What is to be done next. Anything but plain work is confirmed, since others may have seen to it."""
        if self._replica:
            with self.replica() as replica:
                due = next_actions(replica.state)
            if due and all(each.action in _PLAIN_WORK for each in due):
                return due
        return self.state().next

    def call(self, tool_call_id: str, step: int | None) -> CallState:
        if self._replica:
            with self.replica() as replica:
                call = replica.state.find(tool_call_id, step)
                is_meant = call and (step is not None or call.step == replica.state.step)
                if call and is_meant and action_of(call) in _PLAIN_WORK:
                    return call_view(replica.state, call)
        self.flush()
        return self.retrying(lambda: self.store.call(self.run_id, tool_call_id, step))

    def events(self, **query: Any) -> list[Event]:
        return self.retrying(lambda: list(self.store.events(self.run_id, exact=True, **query)))

    def newest(self, type: str, **query: Any) -> Event | None:
        return next(iter(self.events(type=type, last=1, **query)), None)

    def at(self, seq: int) -> Event:
        """The calls of one response all ask for that response, so the last page is kept."""
        known = (replica := self._replica) and replica.naming.get(seq)
        found = known or next((event for event in self._last_read if event.seq == seq), None)
        if found is None:
            query = EventQuery(run_id=self.run_id, after_seq=seq - 1, exact=True)
            page = self._last_read = self.retrying(lambda: self.store.event_page(query, limit=2)).items
            found = page[0]
        return found

    def record_intent(self, *events: Sent) -> list[Event]:
        """Records that work is about to begin. Whatever this raises, the work must not begin."""
        self.flush()
        batch = [plain(event) for event in events]
        return self.report(self.retrying(lambda: self._append(batch)))

    def offer_intent(self, intent: dict[str, Any]) -> Plan[Event | None]:
        """`record_intent` in a commit that other runs share. None if it is yet to be recorded."""
        stored = None if self._unsent else (yield from self._share_a_commit([intent], None))
        return self.report(stored)[0] if stored else None

    def record(self, *events: Sent) -> list[Event]:
        """Records what has happened. If the store stays away, it is sent again before anything else."""
        batch = [plain(event) for event in events]
        self._unsent[batch[0]["id"]] = batch
        with suppress(Unavailable):
            return patiently(lambda: self._send_up_to(batch), self._outage_s)
        raise self._unrecorded(batch)

    def record_with_intent(
        self, facts: Sequence[Sent], intent: Sent, seen_seq: int | None = None
    ) -> Plan[Event | None]:
        """Both in one commit, if nobody else has appended and the store allows the intent.

        Otherwise None, and the facts are yet to be told.
        """
        if self._unsent or (replica := self._replica) is None:
            return None
        seen_seq = seen_seq or replica.state.seq
        batch: list[dict[str, Any]] = []
        try:
            batch = [plain(event) for event in (*facts, intent)]
            stored = yield from self._share_a_commit(batch, seen_seq)
            stored = stored or patiently(lambda: self._append(batch, seen_seq), self._outage_s)
        except Refused:
            return None
        except Unavailable:
            raise self._unrecorded(batch[:-1]) from None
        except BaseException:  # as Ctrl-C: they go before the next event
            unsent = [plain(event) for event in batch[:-1] or facts]
            self._unsent[unsent[0]["id"]] = unsent
            raise
        return self.report(stored)[-1]

    def record_unless_moved(self, event: Sent, seen_seq: int) -> bool:
        """Stores the event if the run still ends at `seen_seq`."""
        batch = [plain(event)]
        try:
            self.report(patiently(lambda: self._append(batch, seen_seq), self._outage_s))
        except Refused:
            return False
        except Unavailable:
            raise self._unrecorded(batch) from None
        return True

    def _unrecorded(self, facts: list[dict[str, Any]]) -> Unrecorded:
        self._unsent[facts[0]["id"]] = facts
        logger.error("run %r: could not record %s", self.run_id, facts[0]["type"], extra=self.ids)
        return Unrecorded(self.run_id, facts)

    def record_result(self, event: dict[str, Any], along: Sequence[Sent] = ()) -> list[Event]:
        """A finished write is recorded whatever its result holds."""
        try:
            return self.record(*along, event)
        except Refused as refusal:
            if refusal.code != "too_large":
                raise
        cut = {"result": beginning_of(event["data"]["result"]), "truncated": True}
        return self.record(*along, {**event, "data": event["data"] | cut})

    def flush(self) -> None:
        if self._unsent:
            self.retrying(lambda: self._send_up_to(None))

    def _send_up_to(self, own: list[dict[str, Any]] | None) -> list[Event]:
        """Another thread may be sending the same facts, which is harmless: a resend is stored once."""
        for batch in list(self._unsent.values()):
            if batch is own:
                break
            with suppress(Refused):  # whoever sent it first is told so
                self._send(batch)
        return self._send(own) if own else []

    def _send(self, batch: list[dict[str, Any]]) -> list[Event]:
        try:
            stored = self._append(batch)
        except Refused:
            self._unsent.pop(batch[0]["id"], None)
            raise
        self._unsent.pop(batch[0]["id"], None)
        return self.report(stored)

    def _share_a_commit(
        self, batch: list[dict[str, Any]], expected_seq: int | None
    ) -> Plan[list[Event] | None]:
        """None if the batch is yet to be sent. It may have been stored, which a resend then finds."""
        if not (is_leading() and hasattr(self.store, "try_appends")):
            return None
        offered = yield Offer(cast(SharingStore, self.store), self._request(batch, expected_seq))
        return offered.value and self._fold(offered.value)

    def _request(self, batch: list[dict[str, Any]], expected_seq: int | None) -> AppendRequest:
        if self.secrets:
            batch = [self._without_secrets(event) for event in batch]
        return AppendRequest(self.run_id, batch, expected_seq, self.epoch)

    def _append(self, batch: list[dict[str, Any]], expected_seq: int | None = None) -> list[Event]:
        try:
            stored = self.store.append(*self._request(batch, expected_seq))
        except BaseException as error:
            self.was_cut_off |= isinstance(error, Unavailable)
            # The store knew something that we do not, or has stored what we never heard of.
            with self._folding:
                if replica := self._replica:
                    replica.is_behind = True
            raise
        return self._fold(stored)

    def _fold(self, stored: list[Event]) -> list[Event]:
        with self._folding:
            if any(event.erased for event in stored):
                self._replica = None
            if replica := self._replica:
                for event in stored:
                    replica.add(event)
        return stored

    def _without_secrets(self, event: dict[str, Any]) -> dict[str, Any]:
        if event.get("type") not in MAY_ECHO or not isinstance(event.get("data"), dict):
            return event
        return event | {"data": error_without_echoes(event["type"], event["data"], self.secrets)}

    @property
    def ids(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "epoch": self.epoch}

    @property
    def is_heard(self) -> bool:
        return self.hook is not None or logger.isEnabledFor(logging.INFO)

    def report(self, stored: list[Event]) -> list[Event]:
        """Each event once and in order, with those that others appended in between."""
        if not self.is_heard:
            self.reported_seq = max([self.reported_seq, *(event.seq for event in stored)])
            return stored
        with self._reporting:
            events: Iterable[Event] = stored
            if not stored or stored[0].seq > self.reported_seq + 1:
                events = []
                with suppress(Unavailable, Refused):  # the next report catches up
                    events = list(self.store.events(self.run_id, after_seq=self.reported_seq, exact=True))
            for event in events:
                if event.seq == self.reported_seq + 1:
                    self.reported_seq = event.seq
                    self._report(event)
        return stored

    def _report(self, event: Event) -> None:
        ids = {name: getattr(event, name) for name in _LOGGED} | {"event_id": event.id, "epoch": self.epoch}
        logger.info("run %r: %d %s", self.run_id, event.seq, event.type, extra=ids)
        if self.hook:
            try:
                uncounted(self.hook, event.model_copy(update={"data": mask(codec.json_safe(event.data))}))
            except Exception as error:
                logger.warning("run %r: on_event raised %s", self.run_id, type(error).__name__, extra=ids)


def beginning_of(result: Any) -> str:
    if isinstance(result, str):
        return result[:KEPT_OF_A_LARGE_RESULT]
    pieces, room = [], KEPT_OF_A_LARGE_RESULT
    with suppress(Exception):  # too deep, or circular: keep what came before
        for piece in json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=_inside).iterencode(result):
            pieces.append(piece[:room])
            if (room := room - len(piece)) <= 0:
                break
    return "".join(pieces)


def _inside(value: Any) -> Any:
    with suppress(Refused):
        return codec.json_safe(value)
    return value.model_dump() if hasattr(value, "model_dump") else f"<{type(value).__name__}>"
