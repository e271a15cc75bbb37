"""Waiting for a run's answer, by a store's other operations."""

import time
from collections.abc import Iterator

from firstcause.eventstore.errors import Refused
from firstcause.projections.run.views import State
from firstcause.recorder.store import RunStore

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.25
_NEWEST = 3
"""Further turns may have ended since the state was read."""


def looks(store: RunStore, run_id: str, timeout: float | None) -> Iterator[State | float]:
    """Seconds to sleep before each next look, and at last the state. Raises `TimeoutError`."""
    began, seen_seq = time.monotonic(), None
    while True:
        run = store.run(run_id)
        # While a worker has work in hand, the row says enough.
        if run.seq != seen_seq and not (run.held and run.ready_at and run.status == "running"):
            seen_seq, state = run.seq, store.state(run_id)
            if _is_settled(state):
                yield _with_output(store, state)
                return
        waited_s = time.monotonic() - began
        if timeout is not None and waited_s >= timeout:
            why = "its worker is still at work" if run.held else "no worker has it"
            raise TimeoutError(f"run {run_id} has no answer after {timeout:g} s: {why}")
        pause_s = min(max(waited_s / 20, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        yield pause_s if timeout is None else min(pause_s, timeout - waited_s)


def _is_settled(state: State) -> bool:
    if state.mode == "observed":
        return state.status != "running"
    return state.needs_person or state.ready_at is None


def _with_output(store: RunStore, state: State) -> State:
    if state.status != "completed":
        return state
    try:
        ends = list(store.events(state.run_id, type="run.completed", last=_NEWEST, exact=True))
    except Refused as refusal:
        if refusal.code != "forbidden":
            raise
        ends = list(store.events(state.run_id, type="run.completed", last=_NEWEST))
    outputs = [each.data.get("output") for each in ends if each.seq <= state.seq and not each.late]
    return state.model_copy(update={"output": outputs[-1] if outputs else None})
