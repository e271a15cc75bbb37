"""Keeps what is secret in a call's arguments out of the errors that follow, whoever wrote them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import Record
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Draft, redraft
from firstcause.projections.run.calls import Call
from firstcause.projections.run.state import RunState
from firstcause.projections.secrets.echoes import (
    MAY_ECHO,
    arguments_named_in,
    error_without_echoes,
    error_without_possible_secrets,
    secrets_of,
)

RECENT_EVENTS = 64


class Behind(NamedTuple):
    """What an error may quote."""

    arguments: list[Any]
    is_early: bool = False
    """It may quote others, which the log does not have."""
    expects_more: bool = False
    """There is a sign that those will come."""


class Ahead:
    """The arguments in a batch, which an error that comes earlier in it may quote."""

    def __init__(self, drafts: Sequence[Draft] = ()) -> None:
        self._drafts = drafts
        self.place = 0
        """That of the draft being added."""

    @cached_property
    def _by_call(self) -> dict[str | None, list[Any]]:
        found: dict[str | None, list[Any]] = {}
        for draft in self._drafts:
            for call_id, arguments in arguments_named_in(
                draft.event.type, draft.event.tool_call_id, draft.data
            ):
                found.setdefault(call_id, []).append(arguments)
        return found

    def of_call(self, call_id: str | None) -> list[Any]:
        return self._by_call.get(call_id, [])

    def soon(self) -> Iterator[Any]:
        for draft in self._drafts[self.place + 1 : self.place + 1 + RECENT_EVENTS]:
            yield from (arguments for _, arguments in arguments_named_in(draft.event.type, None, draft.data))


def behind(
    draft: Draft,
    state: RunState,
    ahead: Ahead,
    recent: Callable[[], list[Record]],
    event_at: Callable[[int], Event],
) -> Behind:
    """The arguments of an error's own call or, if it names none, of the open, recent and next ones."""
    event = draft.event
    if not (isinstance(draft.data, dict) and any(map(draft.data.get, MAY_ECHO[event.type]))):
        return Behind([])
    recent = cache(recent)

    @cache
    def named_at(seq: int) -> list[tuple[str | None, Any]]:
        with suppress(Refused):  # a damaged body must not keep a failure out of the log
            stored = event_at(seq)
            return list(arguments_named_in(stored.type, stored.tool_call_id, stored.data))
        return []

    if event.type == "tool.failed":
        keys, arguments = [(event.tool_call_id, event.step)], []
    else:
        keys = [(call.id, call.step) for call in state.calls.open()[-RECENT_EVENTS:]]
        keys += [(record.tool_call_id, record.step) for record in recent() if record.tool_call_id]
        arguments = list(ahead.soon())
    # An observed run's events come in any order, so an error that names no call may be about one to come.
    is_early, expects_more = not state.guarded and event.type != "tool.failed", False
    for call_id, step in dict.fromkeys(keys):
        call = state.find(call_id, step)
        its_own = [given for each, given in named_at(call.named_seq) if each == call_id] if call else []
        if not its_own:  # named without them, as by a span, or not at all
            seqs = (r.seq for r in recent() if r.tool_call_id == call_id or "calls" in r.facts)
            its_own = [given for seq in seqs for each, given in named_at(seq) if each == call_id]
            its_own += ahead.of_call(call_id)
            # A result that the model saw comes after its call, which a history that was trimmed has lost.
            is_lost = call is None and "seen" in draft.data
            expects_more |= not (its_own or is_lost) and _response_is_to_come(state, call)
        is_early |= not its_own or (call is not None and _response_is_to_come(state, call))
        arguments += its_own
    return Behind(arguments, is_early, expects_more)


def _response_is_to_come(state: RunState, call: Call | None) -> bool:
    """A response that is there and gave no arguments shows that this writer records none."""
    if call is None:
        return True
    return not state.guarded and (call.step > state.step or (call.step == state.step and not state.responded))


def unechoed(draft: Draft, quotable: Behind) -> Draft:
    """The draft itself, unless it quotes a secret of these arguments."""
    secrets = dict.fromkeys(each for given in quotable.arguments for each in secrets_of(given))
    if not (secrets or quotable.expects_more):
        return draft
    # As sent: redaction and cutting may leave too little of a secret for it to be recognised.
    data = sent = codec.json_safe(draft.event.data)
    if secrets:
        data = error_without_echoes(draft.event.type, data, secrets)
    if quotable.expects_more:
        data = error_without_possible_secrets(draft.event.type, data)
    return draft if data == sent else replace(redraft(draft, data), original=draft)
