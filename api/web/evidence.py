"""What a person judges a call by: what the user said, and where the value of each argument came from."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from firstcause.api import narration
from firstcause.api.local.store import LocalStore
from firstcause.api.web.text import unpacked
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import State
from firstcause.projections.secrets.credentials import REDACTED
from firstcause.projections.secrets.redaction import mask

_EVENTS_SEARCHED = 300
_MOST_VALUES = 60
_MESSAGES_READ = 20
_MESSAGES_BEFORE = 3
_QUEUED_SHOWN = 5
_MESSAGE_CHARS = 600
_SOURCES = {
    "message.added": "content",
    "tool.succeeded": "result",
    "receipt.checked": "result",
    "decision.recorded": "result",
}


class Message(NamedTuple):
    seq: int
    text: str
    is_later: bool
    """The model had not seen it when it made the call."""


class Source(NamedTuple):
    seq: int
    words: str


class Value(NamedTuple):
    path: str
    text: str
    is_string: bool
    source: Source | None
    is_unfounded: bool
    """It was looked for, and not found."""


class Evidence:
    """Of one run. Its events are read once, however many of its calls wait."""

    def __init__(self, store: LocalStore, state: State) -> None:
        self._store, self._state = store, state

    def messages(self, call_seq: int) -> list[Message]:
        before = [_message(each, False) for each in self._said if each.seq < call_seq]
        later = [_message(each, True) for each in self._said if each.seq > call_seq]
        return before[-_MESSAGES_BEFORE:] + later + self.queued

    def has_message_after(self, seq: int) -> bool:
        return any(each.seq > seq for each in self.messages(seq))

    @cached_property
    def queued(self) -> list[Message]:
        """The newest of the messages that wait for their turn."""
        seqs = {each.seq for each in self._state.queued}
        newest = self._newest(_QUEUED_SHOWN, "message.queued") if seqs else []
        return [_message(each, True) for each in newest if each.seq in seqs]

    def values(self, arguments: Any, call_seq: int) -> list[Value]:
        """Empty where only the arguments' own text shows them truly, or shows them better."""
        parsed = unpacked(arguments) if isinstance(arguments, str) else arguments
        leaves = list(_leaves(parsed)) if isinstance(parsed, dict) and parsed else []
        if len(leaves) > _MOST_VALUES:
            return []
        values = []
        for path, value in leaves:
            text, pattern = _as_text(value), _pattern_of(value)
            source = self._source(pattern, call_seq) if pattern else None
            values.append(Value(path, text, isinstance(value, str), source, bool(pattern and not source)))
        return values

    @property
    def is_searched_whole(self) -> bool:
        return len(self._searched) >= self._state.seq

    def _source(self, pattern: re.Pattern[str], before: int) -> Source | None:
        found = (each for each, text in self._texts if each.seq < before and pattern.search(text))
        return next(found, None)

    @cached_property
    def _texts(self) -> list[tuple[Source, str]]:
        """The user's words first, and then the newest first. The model's own words are no source."""
        texts = []
        for event in sorted(self._searched, key=lambda each: (each.facts.get("role") != "user", -each.seq)):
            role = event.facts.get("role")
            if event.type in _SOURCES and role != "assistant" and _SOURCES[event.type] in event.data:
                content = event.data[_SOURCES[event.type]]
                leaves = _leaves(unpacked(content) if isinstance(content, str) else content)
                words = f"the {role}'s message" if role else f"the result of {event.tool or 'a tool'}"
                texts.append((Source(event.seq, words), "\n".join(_as_text(leaf) for _, leaf in leaves)))
        return texts

    @cached_property
    def _searched(self) -> list[Event]:
        return self._newest(_EVENTS_SEARCHED)

    @cached_property
    def _said(self) -> list[Event]:
        newest = self._newest(_MESSAGES_READ, "message.added")
        return [each for each in newest if each.facts.get("role") == "user"]

    def _newest(self, count: int, kind: str | None = None) -> list[Event]:
        # Exact, so that only what is shown has to be masked.
        query = EventQuery(run_id=self._state.run_id, type=kind, last=count, exact=True)
        return self._store.event_page(query, limit=count).items


def _message(event: Event, is_later: bool) -> Message:
    return Message(event.seq, narration.brief(mask(event.data).get("content"), _MESSAGE_CHARS), is_later)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, member in value.items():
            # Quoted, so that no key can pass for a path.
            key = name if name.isidentifier() else json.dumps(name, ensure_ascii=False)
            yield from _leaves(member, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for place, member in enumerate(value):
            yield from _leaves(member, f"{path}[{place}]")
    else:
        yield path, value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _pattern_of(value: Any) -> re.Pattern[str] | None:
    """Finds the value standing by itself: 5 is in "$5.00", and not in "15", "5.5" or "A-5"."""
    if isinstance(value, str) and value.strip() and REDACTED not in value:
        return re.compile(rf"(?<!\w)(?<!\w[-.@]){re.escape(value)}(?![-.@]?\w)")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    whole, _, fraction = f"{Decimal(str(value)):,f}".partition(".")
    decimals = rf"\.{fraction.rstrip('0')}0*" if fraction.strip("0") else r"(\.0+)?"
    return re.compile(rf"(?<![\w.-])(?<!\d,){whole.replace(',', ',?')}{decimals}(?![-.,]\d|\w)")
