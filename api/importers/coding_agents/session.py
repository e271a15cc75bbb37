"""A session in no agent's form: what its lines say, in their order."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from firstcause.projections.providers.sent import SentCall


@dataclass(slots=True)
class Message:
    role: str
    content: Any
    is_request: bool
    """False for what the agent's own program adds, which asks the model for nothing."""


@dataclass(slots=True)
class ReplyPart:
    """A response is logged in several lines, and its first calls may be answered before it ends."""

    reply_id: str
    model: str | None
    text: str = ""
    calls: list[SentCall] = field(default_factory=list)
    blocks: list[Any] = field(default_factory=list)
    request_id: str | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    """Of the whole response so far."""


@dataclass(slots=True)
class HostedCall:
    """One that the provider ran within the response before it."""

    call: SentCall


@dataclass(slots=True)
class Usage:
    """Of the response just before or just after it, in a line of its own."""

    tokens: dict[str, Any]
    model: str | None


@dataclass(slots=True)
class Result:
    call_id: str | None
    content: Any
    error: dict[str, Any] | None = None
    has_run: bool = True


@dataclass(slots=True)
class ModelError:
    error: dict[str, Any]
    model: str | None
    ends_turn: bool


@dataclass(slots=True)
class Compaction:
    summary: str


@dataclass(slots=True)
class Note:
    type: str
    data: dict[str, Any]


INTERRUPTED = Note("x.interrupted", {"text": "The user stopped the turn."})
REWOUND = Note("x.rewound", {"text": "The user went back to an earlier message."})

Content = Message | ReplyPart | HostedCall | Usage | Result | ModelError | Compaction | Note


class Entry(NamedTuple):
    position: int
    """Which of the session's lines it is from, counted from 1."""
    at: datetime | None
    content: Content


class Agent(NamedTuple):
    name: str
    provider: str
    reading_tools: Collection[str]
    delegating_tools: Collection[str]
    """Those that start a sub-agent."""


@dataclass
class Session:
    run_id: str
    agent: Agent
    labels: dict[str, str | None]
    parent_id: str | None = None
    entries: list[Entry] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    """For each line, of that line and all before it. They tell a file that grew from one that changed."""
    _at: datetime | None = None

    def begin_line(self, identity: Any, timestamp: Any) -> None:
        text = json.dumps([self.digests[-1:], identity], sort_keys=True)
        self.digests.append(hashlib.sha256(text.encode()).hexdigest()[:12])
        self._at = moment_of(timestamp) or self._at

    def add(self, content: Content) -> None:
        self.entries.append(Entry(len(self.digests), self._at, content))


def moment_of(timestamp: Any) -> datetime | None:
    try:
        moment = datetime.fromisoformat(timestamp)
    except (TypeError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
