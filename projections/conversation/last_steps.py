"""Finds the few events of a long run whose conversation has the same last steps as the whole one.

`Conversation.history` keeps the last steps, the system messages, and what the user last said before the
steps. So three stretches of the log are enough. Each of the two that begin in mid-run begins two replies
early: the first gives the calls that later events may name, and the second shows where trimming stops.
A run that was compacted is read in the same way, from just before the first step that was kept.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from firstcause.eventstore.stored import BareEvent
from firstcause.projections.conversation.fold import CONTENT_TYPES, names_a_call
from firstcause.projections.run.evolve import counts
from firstcause.projections.run.state import RunState

_EVENTS_A_STEP = 5
"""A first guess. Each further read goes twice as far back."""


class LogReader(Protocol):
    def between(self, first: int, last: int, types: Sequence[str]) -> list[BareEvent]: ...

    def backwards(self, before: int, event_type: str) -> Iterator[BareEvent]: ...


def events_to_fold(log: LogReader, state: RunState, last_steps: int | None) -> list[BareEvent]:
    """In log order. All of them, if steps overlap so that no part of the run can be read alone."""
    if state.from_step:
        kept = state.step - state.from_step + 1
        last_steps = kept if last_steps is None else min(last_steps, kept)
    can_skip = state.in_step_order and not state.spared_steps
    some = _for_last_steps(log, state, last_steps) if last_steps is not None and can_skip else None
    return some or log.between(1, state.seq, CONTENT_TYPES)


def _for_last_steps(log: LogReader, state: RunState, last_steps: int) -> list[BareEvent] | None:
    ending, replies = _back_from(log, state.seq, last_steps + 2)
    if len(replies) < last_steps + 2:
        return ending
    if any((step or 0) <= (replies[0].step or 0) for step in _steps_named(ending, after=replies[1].seq)):
        return None
    request, earlier = _back_from(log, _user_seq_before(log, state, replies[1].seq), 2)
    # Whether a call parts two of the user's messages may depend on a response that comes after both.
    last_seq, last_step = (earlier[-1].seq, earlier[-1].step) if earlier else (0, None)
    if any(step != last_step for step in _steps_named(request, after=last_seq)):
        return None
    opening = log.between(1, state.system_seq or 1, ("run.started", "message.added"))
    opening = [event for event in opening if event.facts.get("role") != "user"]
    if state.from_step:
        opening += log.between(state.compacted_seq, state.compacted_seq, ("history.compacted",))
    by_seq = {event.seq: event for event in (*opening, *request, *ending)}
    return [by_seq[seq] for seq in sorted(by_seq)]


def _back_from(log: LogReader, last: int, wanted: int) -> tuple[list[BareEvent], list[BareEvent]]:
    """The events that end at `last` and begin with so many replies, or with the run. And those replies."""
    events: list[BareEvent] = []
    span = _EVENTS_A_STEP * wanted
    while last > 0:
        events[:0] = log.between(max(last - span + 1, 1), last, CONTENT_TYPES)
        replies = [event for event in events if _is_reply(event)][-wanted:]
        if len(replies) == wanted:
            return events[events.index(replies[0]) :], replies
        last, span = last - span, 2 * span
    return events, [event for event in events if _is_reply(event)]


def _is_reply(event: BareEvent) -> bool:
    if event.type != "model.responded" or not counts(event):
        return False
    data = event.data
    return bool(data.get("tool_calls")) or data.get("content") is not None


def _steps_named(events: list[BareEvent], after: int) -> Iterator[int | None]:
    return (event.step for event in events if event.seq > after and names_a_call(event))


def _user_seq_before(log: LogReader, state: RunState, seq: int) -> int:
    if state.user_seq < seq:
        return state.user_seq
    messages = log.backwards(seq, "message.added")
    return next((each.seq for each in messages if each.facts.get("role") == "user" and counts(each)), 0)
