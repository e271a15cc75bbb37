"""Reads a run's notes. An exporter may send one span at a time, so they are kept for its next request."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from pydantic import ValidationError

from firstcause.api.importers.otlp.notes import NOTE, Known, Note
from firstcause.eventstore.records import Record
from firstcause.eventstore.stored import Event

_lock = threading.Lock()
_kept: LRUCache[str, tuple[int, str, Known]] = LRUCache(maxsize=256)


def recall(store: Any, run_id: str) -> Known:
    """The caller's own to change: it is not kept again until `keep`."""
    with _lock:
        seq, last_hash, known = _kept.pop(run_id, (0, "", Known()))
    # An event's hash stands for the whole run up to it, so another store's or tenant's run cannot match.
    if seq and not any(e.hash == last_hash for e in store.events(run_id, after_seq=seq - 1, type=NOTE)):
        seq, known = 0, Known()
    for event in store.events(run_id, type=NOTE, after_seq=seq, exact=True):
        with suppress(ValidationError):  # a writer's own event of the same type
            known.add(Note.model_validate(event.data))
    return known


def keep(known: Known, stored: Sequence[Event | Record]) -> None:
    """`known` must be the fold of the run's notes, up to the last of these events."""
    notes = [event for event in stored if event.type == NOTE]
    if notes and known.ending is None:
        last = notes[-1]
        with _lock:
            _kept[last.run_id] = last.seq, last.hash if isinstance(last, Event) else last.hash.hex(), known
