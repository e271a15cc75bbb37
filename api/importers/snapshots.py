"""Runs that a framework saves whole, again and again as they grow.

An event's id begins with the position of its message. So a later snapshot adds only what is new, and an
earlier one adds nothing.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from firstcause.api.importers.format import EffectOf, IdTaken, Standalone, Unreadable, run_id_of
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present

_ENDS = ("run.completed", "run.failed", "run.cancelled")
_TURNS = ("message.added", "model.requested", "model.responded")


class Snapshot(Standalone):
    def __init__(self, run_id: str, effect_of: EffectOf, agent: str | None, labels: dict[str, Any]) -> None:
        self.run_id = run_id
        self.effect_of = effect_of
        self.agent = agent
        self.labels = labels
        self.parent: dict[str, Any] | None = None
        self.events: dict[str, dict[str, Any]] = {}
        self.began: datetime | None = None
        self.step = -1
        self.steps_by_call: dict[str, int] = {}  # providers reuse ids, so the newest
        self.unanswered: dict[str, dict[str, Any]] = {}
        self.tools: set[str] = set()

    def add(self, id: str, type: str, data: Any = None, at: datetime | None = None, **envelope: Any) -> None:
        at = at.replace(tzinfo=UTC) if at and at.tzinfo is None else at
        self.began = self.began or at
        self.events.setdefault(id, present(id=id, type=type, data=data, at=at, **envelope))

    def ask(self, calls: list[dict[str, Any]]) -> None:
        """Notes the calls of the current step's response."""
        self.unanswered = {call["id"]: call for call in calls}
        self.steps_by_call.update(dict.fromkeys(self.unanswered, self.step))
        self.tools.update(call["name"] for call in calls)

    def answer(self, call_id: str | None) -> dict[str, Any]:
        """The envelope of the events that answer this call."""
        if not call_id:
            raise Unreadable("a tool's result names no call")
        self.unanswered.pop(call_id, None)
        return {"step": self.steps_by_call.get(call_id), "tool_call_id": call_id}

    @property
    def size(self) -> int:
        return len(self.events)

    def as_new(self) -> list[dict[str, Any]]:
        return self._lacking_in([])

    def save(self, store: Any) -> Iterable[Event]:
        try:
            if events := self._lacking_in(stored_events(store, self.run_id)):
                store.observe(self.run_id, events)
        except Refused as refusal:
            if refusal.code != "id_conflict":
                raise
            # The stored run went another way from some message on. Both happened, so both are kept.
            self.labels = {**self.labels, "branch_of": self.run_id}
            self.run_id = run_id_of(self.run_id, [event.get("data") for event in self.events.values()])
            raise IdTaken from None
        stored: Iterable[Event] = store.events(self.run_id)
        return stored

    def _lacking_in(self, stored: list[Event]) -> list[dict[str, Any]]:
        known, is_ended = {event.id for event in stored}, has_ended(stored)
        reached = max((_position(event_id) or 0 for event_id in known), default=0)
        events = [] if known else [self._start()]
        for event_id, event in self.events.items():
            position = _position(event_id)
            if event_id in known or position is None or position >= reached:
                if is_ended and event["type"] in _TURNS and event_id not in known:
                    events.append(present(id=f"{event_id}.extended", type="run.extended", at=event.get("at")))
                    is_ended = False
                events.append(event)
        return events

    def _start(self) -> dict[str, Any]:
        data = present(
            agent=self.agent,
            mode="observed",
            parent=self.parent,
            tools=declared(self.tools, self.effect_of),
            labels=present(**self.labels),
        )
        return present(id="start", type="run.started", at=self.began, data=data)


def stored_events(store: Any, run_id: str, **filters: Any) -> list[Event]:
    """None if the run is new."""
    try:
        return list(store.events(run_id, **filters))
    except Refused as refusal:
        if refusal.code != "not_found":
            raise
        return []


def has_ended(stored: list[Event]) -> bool:
    marks = (event.type for event in reversed(stored) if event.type in (*_ENDS, "run.extended"))
    return next(marks, None) in _ENDS


def declared(tools: Iterable[str], effect_of: EffectOf) -> list[dict[str, Any]]:
    """What was recorded elsewhere says itself whether an error ended the run, so none is assumed to."""
    return [
        {"name": name, "effect": effect_of(name), "on_error": "return-to-model"} for name in sorted(tools)
    ]


def _position(event_id: str) -> int | None:
    head, dot, _ = event_id.partition(".")
    return int(head) if dot and head.isdecimal() else None
