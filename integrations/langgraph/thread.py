"""A thread's checkpoints, folded from its run's events."""

import threading
from dataclasses import dataclass
from typing import Any

from firstcause import Event, Refused, Run, Store
from firstcause.adapter import RunLog, json_safe, known_types
from firstcause.integrations.langgraph.values import Values

CHECKPOINT = "x.langgraph.checkpoint"
WRITES = "x.langgraph.writes"
DELETED = "x.langgraph.deleted"
INPUT = "x.langgraph.input"
"""What an invocation was given, for as long as no checkpoint has it."""
_FOLDED = frozenset({CHECKPOINT, WRITES, DELETED, INPUT, "run.erased"})

Place = tuple[str, str]
"""A namespace and a checkpoint's id."""


@dataclass
class Saved:
    parent: str | None
    checkpoint: Any
    metadata: Any
    values: dict[str, Any]


class Thread:
    """Hold `lock` around any use."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store, self.run_id = store, run_id
        self.lock = threading.Lock()
        self._seq = 0
        self._forget_all()

    def _forget_all(self) -> None:
        self.values = Values()
        self.log: RunLog | None = None
        """As the last invocation read it."""
        self._forget_checkpoints()

    def _forget_checkpoints(self) -> None:
        self.saved: dict[Place, Saved] = {}
        self.writes: dict[Place, dict[tuple[str, int], tuple[str, str, Any]]] = {}
        self.newest: dict[str, str] = {}

    @property
    def exists(self) -> bool:
        return self._seq > 0

    def catch_up(self) -> set[str]:
        """Returns the ids of the events that it passed over, because another invocation had come first."""
        try:
            events = list(self.store.events(self.run_id, after_seq=self._seq, exact=True))
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return set()
        return {event.id for event in events if not self._apply(event)}

    def catch_up_with(self, log: RunLog) -> None:
        """`catch_up` as far as a reading of the log reaches, without another."""
        events = log.since(self._seq)
        if len(events) < log.seq - self._seq:  # it has left out some that came late
            self.catch_up()
            return
        for event in events:
            self._apply(event)

    def append(self, kind: str, data: dict[str, Any], run: Run | None) -> None:
        """The fold judges a conflict, so every reader agrees on who lost, and no lock is needed."""
        values = self.values
        event = {"type": kind, "data": data | ({"pieces": dict(values.unsent)} if values.unsent else {})}
        try:
            (stored,) = run.append([event]) if run else self._append_alone(event)
        except Refused:
            # What it could not store must not come along with every later event.
            self._seq = 0
            self._forget_all()
            raise
        if self._has_missed_nothing_before(stored, run):
            counts = self._apply(stored.model_copy(update={"data": json_safe(event["data"])}))
        else:
            counts = stored.id not in self.catch_up()
        if stored.late:
            if run and run.must_stop:
                run.check()
            raise Refused("stale_epoch", f"this worker has lost run {self.run_id}, so its step was not saved")
        if not counts or values is not self.values:
            detail = (
                f"another invocation changed thread {self.run_id} first, so this one's step was not saved"
            )
            raise Refused("seq_conflict", detail)

    def _has_missed_nothing_before(self, stored: Event, run: Run | None) -> bool:
        if stored.seq == self._seq + 1:
            return True
        between = known_types(run, self._seq, stored.seq) if run and self._seq < stored.seq else None
        return between is not None and _FOLDED.isdisjoint(between)

    def _append_alone(self, event: dict[str, Any]) -> list[Event]:
        if not self.exists:
            try:
                self.store.append(self.run_id, [{"type": "run.started"}], expected_seq=0)
            except Refused as refusal:
                if refusal.code != "seq_conflict":
                    raise
        return self.store.append(self.run_id, [event])

    def _apply(self, event: Event) -> bool:
        self._seq = event.seq
        if event.type == "run.erased":
            self._forget_all()
            return True
        if event.erased or event.type not in _FOLDED:
            return True
        data = event.data
        self.values.learn(data.get("pieces", {}))
        if event.late:
            return False
        if event.type == INPUT:
            return True
        if event.type == CHECKPOINT:
            return self._checkpoint(data)
        if event.type == DELETED:
            self._forget_checkpoints()
            return True
        writes = self.writes.setdefault((data["ns"], data["id"]), {})
        for index, channel, value in data["writes"]:
            # A negative index is that of an error, an interrupt or an answer, of which the newest counts.
            if index < 0 or (data["task"], index) not in writes:
                writes[data["task"], index] = (data["path"], channel, value)
        return True

    def _checkpoint(self, data: dict[str, Any]) -> bool:
        ns, own = data["ns"], data["id"]
        newest = self.newest.get(ns)
        if "follows" in data and newest not in (*data["follows"], own):
            return False
        parent = self.saved.get((ns, data["parent"]))
        kept = {name: parent.values[name] for name in data["kept"]} if parent else {}
        self.saved[ns, own] = Saved(
            data["parent"], data["checkpoint"], data["metadata"], kept | data["values"]
        )
        self.newest[ns] = max(newest or own, own)
        return True
