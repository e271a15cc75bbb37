"""Sending a run a message, and waiting for its answer. Both are made of a store's other operations."""

import hashlib
import time
from collections.abc import Iterator
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import new_event_id
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import check_name, plain
from firstcause.projections.run.views import State
from firstcause.recorder.store import RunStore

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.25
_NEWEST = 3
"""Further turns may have ended since the state was read."""


def send(store: RunStore, run_id: str, message: Any, message_id: str | None, start: dict[str, Any]) -> Event:
    """`start` is the data of the `run.started`, should the run need one."""
    if message is None:
        raise Refused("invalid_request", "message: it cannot be null")
    message_id = new_event_id() if message_id is None else message_id
    check_name("message_id", message_id)
    # Its own id follows from the message's, so that the store refuses the same id with other words.
    event_id = "queued-" + hashlib.sha256(message_id.encode()).hexdigest()[:32]
    data = {"message_id": message_id, "content": message}
    queued = plain({"id": event_id, "type": "message.queued", "data": data})
    while "agent" in start:
        try:
            if (agent := store.run(run_id).agent) == start["agent"]:
                break
            raise Refused("invalid_request", f"agent: run {run_id} belongs to {agent or 'no agent'}")
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
        try:
            return store.append(run_id, [{"type": "run.started", "data": start}, queued], expected_seq=0)[1]
        except Refused as race:
            if race.code != "seq_conflict":
                raise
    try:
        return store.append(run_id, [queued])[0]
    except Refused as missing:
        if missing.code != "not_found":
            raise
    raise Refused("not_found", f"there is no run {run_id}: to start it, name its agent")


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
