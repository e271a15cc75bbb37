"""How far a long command has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from firstcause.api.cli.output import Output


@contextmanager
def progress(err: Output, doing: str, unit: str = "") -> Iterator[Callable[[int, int | None], None]]:
    """A bar that a terminal redraws; in a log, a line now and then. Quick work shows none."""
    every_s = 0.2 if err.redraws else 3.0
    due = time.monotonic() + every_s

    def report(done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + every_s
            share = min(done / total, 1) if total else None
            how_far = f"{done:,} {unit}" if share is None else f"{share:.0%}"
            err.show_progress(f"{doing}: {how_far}", share)

    try:
        yield report
    finally:
        err.clear_progress()
