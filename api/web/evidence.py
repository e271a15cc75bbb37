"""What a person judges a call by: what the user said, and where the value of each argument came from."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Connection, false, or_

from firstcause.api import narration
from firstcause.api.web.allowance import Allowance
from firstcause.api.web.reading import ReadRun, masked
from firstcause.api.web.text import unpacked
from firstcause.eventstore import scattered
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record, content_of
from firstcause.eventstore.tables import events
from firstcause.projections.secrets.credentials import REDACTED

_EVENTS_SEARCHED = 300
_MOST_VALUES = 60
_MESSAGES_READ = 20
_BLOCKS_OF_MESSAGES = 6
_MESSAGES_BEFORE = 3
_QUEUED_SHOWN = 5
_MESSAGE_CHARS = 600
_SOURCES = {
    "message.added": "content",
    "tool.succeeded": "result",
    "receipt.checked": "result",
    "write.inherited": "result",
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
    """Of one run. `gather` reads it, once, however many of the run's calls wait."""

    def __init__(self, run: ReadRun) -> None:
        self.run = run
        self.said: list[Record] = []
        """The newest of the user's messages."""
        self.queued: list[Message] = []
        """The newest of the messages that wait for their turn."""
        self.searched: list[Record] = []
        self.is_searched_whole = False

    def messages(self, call_seq: int) -> list[Message]:
        before = [each for each in self.said if each.seq < call_seq][-_MESSAGES_BEFORE:]
        later = [each for each in self.said if each.seq > call_seq]
        return [_message(each, each.seq > call_seq) for each in (*before, *later)] + self.queued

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

    def _source(self, pattern: re.Pattern[str], before: int) -> Source | None:
        found = (each for each, text in self._texts if each.seq < before and pattern.search(text))
        return next(found, None)

    @cached_property
    def _texts(self) -> list[tuple[Source, str]]:
        """The user's words first, and then the newest first. The model's own words are no source."""
        texts = []
        for record in sorted(self.searched, key=lambda each: (each.facts.get("role") != "user", -each.seq)):
            role, data = record.facts.get("role"), content_of(record)[0]
            if role != "assistant" and _SOURCES[record.type] in data:
                content = data[_SOURCES[record.type]]
                words = f"the {role}'s message" if role else f"the result of {record.tool or 'a tool'}"
                texts.append((Source(record.seq, words), content))
        return [(source, "\n".join(_texts_in(content))) for source, content in texts]


def gather(connection: Connection, tenant: str, all_evidence: Sequence[Evidence]) -> None:
    runs = [each.run.key for each in all_evidence]
    said = scattered.of_types(connection, tenant, runs, ["message.added"], slice(-_BLOCKS_OF_MESSAGES, None))
    in_queue = {each.run.key: [seq for seq, _ in each.run.state.queued] for each in all_evidence}
    queued = queued_messages(connection, in_queue)
    newest = [
        scattered.SeqRange(each.run.key, max(each.run.state.seq - _EVENTS_SEARCHED, 0) + 1)
        for each in all_evidence
    ]
    allowance = Allowance(connection)
    in_reach = or_(false(), *(each.holds_event() for each in newest))
    sources = allowance.read(runs, in_reach, unindexed(events.c.type).in_(list(_SOURCES))) if runs else []
    for each in all_evidence:
        run_id = each.run.key.run_id
        each.said = [record for record in said[run_id] if record.facts.get("role") == "user"][
            -_MESSAGES_READ:
        ]
        its_own = [record for record in sources if record.run_id == run_id]
        each.queued, each.searched = (
            queued[run_id],
            [record for record in its_own if not allowance.lacks(record)],
        )
        each.is_searched_whole = each.run.state.seq <= _EVENTS_SEARCHED and len(each.searched) == len(its_own)


def queued_messages(connection: Connection, seqs: Mapping[RunKey, Sequence[int]]) -> dict[str, list[Message]]:
    found = scattered.at_seqs(connection, {run: of_run[-_QUEUED_SHOWN:] for run, of_run in seqs.items()})
    return {run.run_id: [_message(record, True) for record in found[run.run_id]] for run in seqs}


def _message(record: Record, is_later: bool) -> Message:
    return Message(record.seq, narration.brief(masked(record).data.get("content"), _MESSAGE_CHARS), is_later)


def _texts_in(content: Any) -> Iterator[str]:
    pending = [unpacked(content) if isinstance(content, str) else content]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        else:
            yield _as_text(value)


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
