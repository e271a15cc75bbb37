"""Spares an import most of Python's garbage collections, which would take a quarter of its time.

An import holds tens of thousands of objects for a moment, and makes next to no cycles. At the usual threshold
they are looked over again and again, and with them every other object of the process.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 100_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """The threshold is the whole process's, so only the caller that raised it puts it back."""
    before = gc.get_threshold()[0]
    if not 0 < before < _THRESHOLD:
        yield
        return
    gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(before)
