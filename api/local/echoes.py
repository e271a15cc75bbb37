"""Keeps what is secret in a call's arguments out of the errors that follow, whoever wrote them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import Record
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Draft, redraft
from firstcause.projections.run.calls import Call
from firstcause.projections.run.state import RunState
from firstcause.projections.secrets.echoes import MAY_ECHO, error_without_echoes, secrets_of

RECENT_EVENTS = 64


def calls_behind(draft: Draft, state: RunState, recent: Callable[[], Iterable[Record]]) -> list[Call]:
    """The calls that an error may quote: its own or, if it names none, the open and the recent ones."""
    event = draft.event
    if not (isinstance(draft.data, dict) and any(map(draft.data.get, MAY_ECHO[event.type]))):
        return []
    if event.type == "tool.failed":
        calls = [state.find(event.tool_call_id, event.step)]
    else:
        named = dict.fromkeys((record.tool_call_id, record.step) for record in recent())
        calls = [*state.calls.open()[-RECENT_EVENTS:], *(state.find(*key) for key in named)]
    return [call for call in calls if call]


def unechoed(draft: Draft, calls: list[Call], event_at: Callable[[int], Event]) -> Draft:
    """The draft itself, unless it quotes a secret of these calls."""
    secrets = dict.fromkeys(each for given in _arguments(calls, event_at) for each in secrets_of(given))
    if not secrets:
        return draft
    # As sent: redaction and cutting may leave half of a secret, which could no longer be recognised.
    sent = codec.json_safe(draft.event.data)
    data = error_without_echoes(draft.event.type, sent, secrets)
    return draft if data == sent else replace(redraft(draft, data), original=draft)


def _arguments(calls: list[Call], event_at: Callable[[int], Event]) -> Iterator[Any]:
    ids = {call.id for call in calls}
    for seq in sorted({call.named_seq for call in calls}):
        with suppress(Refused):  # a damaged body must not keep a failure out of the log
            data = event_at(seq).data
            named = [call for call in data.get("tool_calls") or () if call["id"] in ids]
            yield from (each.get("arguments") for each in named or [data])
