"""What a run already holds of its trace.

Each span that is taken in leaves a note, an `x.span` event. The notes are all the memory that intake has,
so any server can take the trace's next request, and a span that has a note is a resend.
"""

from collections import defaultdict
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from firstcause.api.importers.otlp.conventions import Role
from firstcause.eventstore.events import Count, Name

NOTE = "x.span"

CallState = Literal["asked", "paused", "answered", "ran"]


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class NotedCall(_Record):
    step: Count
    id: Name
    name: str
    arguments: str
    state: CallState
    unnamed_since: int | None = None  # when it began, if no response has named it


class NotedError(_Record):
    event_id: Name | None = None
    signal: dict[str, str] = {}


class Turn(_Record):
    step: Count
    history: str
    failed: bool = False
    made_calls: bool = False


class Note(_Record):
    name: str
    role: Role
    span_id: str
    parent_id: str | None = None
    start_ns: int
    end_ns: int
    attributes: dict[str, Any] = {}
    events: list[dict[str, Any]] = []
    documents: list[dict[str, Any]] = []
    output: Any = None
    error: NotedError | None = None
    turn: Turn | None = None
    calls: list[NotedCall] = []
    messages: list[str] = []
    ends_run: bool = False


class Known:
    """The fold of a run's notes."""

    def __init__(self) -> None:
        self.notes: dict[str, Note] = {}
        self.children: defaultdict[str | None, list[Note]] = defaultdict(list)
        self.messages: set[str] = set()
        self.calls: dict[str, NotedCall] = {}  # the newest call with each id
        self.unrun: defaultdict[str, dict[str, NotedCall]] = defaultdict(dict)  # by tool, then by id
        self.last_calls: list[NotedCall] = []  # of the newest response, in order
        self.paused: set[str] = set()
        self.step = -1
        self.answered_steps: set[int] = set()
        self.turn: Turn | None = None
        self.agent: Note | None = None  # the one that ended last, which is the outermost
        self.failure: NotedError | None = None  # the newest that an event reports
        self.ending: Note | None = None

    def add(self, note: Note) -> None:
        self.notes[note.span_id] = note
        self.children[note.parent_id].append(note)
        self.messages.update(note.messages)
        if note.turn:
            self.turn = note.turn
            self.step = max(self.step, note.turn.step)
            if not note.turn.failed:
                self.answered_steps.add(note.turn.step)
                self.last_calls = [call for call in note.calls if call.step == note.turn.step]
        for call in note.calls:
            self.add_call(call)
        if note.role == "agent" and (self.agent is None or note.end_ns >= self.agent.end_ns):
            self.agent = note
        if note.error and note.error.event_id:
            self.failure = note.error
        if note.ends_run:
            self.ending = note

    def step_of_early(self, call_id: str | None, requested: int) -> int | None:
        """The step given to a call whose span came before that of the request which asked for it."""
        call = self.calls.get(call_id or "")
        began = call.unnamed_since if call else None
        return call.step if call and began is not None and began >= requested else None

    def add_call(self, call: NotedCall) -> None:
        self.calls[call.id] = call
        self.step = max(self.step, call.step)
        self.unrun[call.name].pop(call.id, None)
        self.paused.discard(call.id)
        if call.state in ("asked", "paused"):
            self.unrun[call.name][call.id] = call
        if call.state == "paused":
            self.paused.add(call.id)
