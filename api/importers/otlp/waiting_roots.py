"""Remembers root spans that came before any span about an agent, so that each can still end its run.

Most such roots are of traces that never have an agent, and those must leave nothing in the store. So a root
waits in this process's memory, for a limited time and only while there is room.
"""

import pickle
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from firstcause.api.importers.otlp.spans import Span

LONGEST_WAIT_S = 3600
MOST_BYTES = 32 * 2**20
_BYTES_OF_AN_ENTRY = 600  # its key, and its place in the cache

_lock = threading.Lock()
# Pickled, so that their size is known.
_waiting: TTLCache[tuple[str, str, str], bytes] = TTLCache(
    MOST_BYTES, LONGEST_WAIT_S, getsizeof=lambda root: len(root) + _BYTES_OF_AN_ENTRY
)


def remember(store: Any, trace_id: str, spans: Iterable[Span]) -> None:
    """The top of the trace or, until that comes, the longest span that another process called."""
    if tops := [span for span in spans if span.parent_id is None or span.parent_is_remote]:
        key = _key(store, trace_id)
        with _lock, suppress(ValueError):  # larger than all the room
            if known := _waiting.get(key):
                tops.append(pickle.loads(known))
            root = max(tops, key=lambda span: (span.parent_id is None, span.end - span.start))
            _waiting[key] = pickle.dumps(root)


def root_of(store: Any, trace_id: str) -> Span | None:
    with _lock:
        known = _waiting.get(_key(store, trace_id))
    return pickle.loads(known) if known else None


def forget(store: Any, trace_id: str) -> None:
    with _lock:
        _waiting.pop(_key(store, trace_id), None)


def _key(store: Any, trace_id: str) -> tuple[str, str, str]:
    return str(store.database), store.tenant, trace_id
