"""When a run has work for a worker, and which of its queued messages is next.

Each append keeps this in the run's row, so a worker finds work with one index, however many runs wait. What
the state cannot show, such as a missing receipt function or a child that waits, a worker records by parking
the run. An event of a person's ends that.
"""

from typing import Any

from firstcause.projections.run.state import RunState


def ready_at(state: RunState) -> int | None:
    """From when a worker should take the run, if nobody holds it. None while there is nothing to do."""
    if not (state.guarded and state.for_workers):
        return None
    if state.erased or state.newer_event or state.halted or state.forked_to:
        return None
    has_message = next_message(state) is not None
    if state.phase in ("cancelled", "failed"):
        if has_message:  # which drops the calls that wait
            return state.ready_since
        if state.cancellation or state.user_seq < state.stop_seq:
            return None
    if state.calls.waiting:
        expiries = (call.expires_at for call in state.calls.waiting.values() if call.expires_at)
        return min(expiries, default=None) if state.has_approval_timeouts else None
    if has_message:
        return state.ready_since
    if state.phase == "completed":
        return state.ready_since if state.next_turn else None
    if state.phase == "running" and state.parked:
        return state.parked_until
    return state.ready_since


def next_message(state: RunState) -> list[Any] | None:
    """The seq and id of the queued message that opens the next turn, once the last turn is over."""
    if not state.queued:
        return None
    if state.phase == "completed":
        return None if state.next_turn else state.queued[0]
    if state.phase == "running":
        is_over = not state.user_messages or (state.parked and has_nothing_open(state))
        return state.queued[0] if is_over else None
    # Only a message that was sent since undoes a stop.
    since = next((each for each in state.queued if each[0] > state.stop_seq), None)
    if since is None or state.user_seq > state.stop_seq:
        return None
    return since if state.cancellation else state.queued[0]


def has_nothing_open(state: RunState) -> bool:
    return not (state.wants_model or state.calls.open())


def needs_person(state: RunState) -> bool:
    """Unlike a write in flight, which may yet come to need one."""
    is_stuck = state.parked and state.parked_for_person and not has_nothing_open(state)
    return state.status == "waiting" or (state.phase == "running" and is_stuck)


def may_need_person(state: RunState) -> bool:
    """For the run's row. Every call for which a guard pauses makes it true, and so does a write in flight."""
    if not state.guarded or state.erased:
        return False
    calls = state.calls
    # A row of the stored format 0001 did not count these, and must still verify.
    in_doubt = calls.in_doubt.values() if state.guards_undeclared else ()
    has_write = calls.unknown or state.repeated_writes or any(not call.given_up for call in in_doubt)
    # Of a cancelled run, only a write is still anybody's business.
    waits = (calls.waiting or state.halted) and not state.cancellation
    return bool(has_write or waits)
