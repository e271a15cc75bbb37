"""Stores what is new in a session: nothing that its run has, and nothing that was copied from another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from firstcause.api.importers.coding_agents.session import Entry, Message, Note, ReplyPart, Result, Session
from firstcause.api.importers.coding_agents.steps import Steps, line_of
from firstcause.api.importers.format import NothingToImport, Unreadable
from firstcause.api.importers.snapshots import declared, stored_events
from firstcause.eventstore.signals import Effect
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.failures import parsed
from firstcause.projections.drafts import present
from firstcause.projections.providers.parts import text_of
from firstcause.projections.secrets.redaction import redact


def runs_of(sessions: Iterable[Session]) -> Iterator["SessionRun | NothingToImport"]:
    """Parents come first, since a sub-agent looks for its call in the store."""
    spoken = [each for each in sessions if any(not isinstance(e.content, Note) for e in each.entries)]
    yield from map(SessionRun, sorted(spoken, key=lambda session: session.parent_id is not None))
    if not spoken:
        yield NothingToImport("the session has no message yet")


@dataclass
class SessionRun:
    session: Session

    @property
    def run_id(self) -> str:
        return self.session.run_id

    def save(self, store: Any) -> Iterable[Event]:
        entries = self.session.entries
        stored = stored_events(store, self.run_id)
        if any(event.erased for event in stored):
            return stored
        origin, first_new = (None, self._first_unstored(stored)) if stored else self._copied(store)
        if not stored and first_new == len(entries):
            raise NothingToImport(f"all of it is a copy of run {origin}")
        steps = Steps(self.session, stored, entries[:first_new])
        events = steps.events(entries[first_new:])
        if not stored:
            events.insert(0, self._start(store, entries[first_new:], steps.tools, origin))
        # The events go on from the stored ones, so they are refused if another import has come between.
        return [*stored, *store.observe(self.run_id, events, len(stored))] if events else stored

    def _first_unstored(self, stored: list[Event]) -> int:
        digests = self.session.digests
        lines = sorted(filter(None, (line_of(event.id) for event in stored)))
        if not lines:
            raise Unreadable(f"run {self.run_id} is already stored, and is not from this session's file")
        changed = next((at for at, digest in lines if at <= len(digests) and digests[at - 1] != digest), None)
        if changed:
            entry = next((each for each in self.session.entries if each.position >= changed), None)
            when = f", at or before {entry.at:%Y-%m-%d %H:%M:%S %Z}" if entry and entry.at else ""
            raise Unreadable(
                f"the part that run {self.run_id} already holds has changed{when}. "
                "A run can only grow: import this file into another store"
            )
        return sum(entry.position <= lines[-1][0] for entry in self.session.entries)

    def _copied(self, store: Any) -> tuple[str | None, int]:
        """A resumed or forked session opens with copies. The last run copied, and how many entries."""
        entries = self.session.entries
        origin, count = None, 0
        responses: set[tuple[str | None, Any]] = set()
        answered: set[str | None] = set()
        parts: dict[str | None, list[int]] = {}
        for index, (_, _, content) in enumerate(entries):
            if isinstance(content, ReplyPart):
                parts.setdefault(content.request_id, []).append(index)
        for request_id, indexes in parts.items():
            # Some gateways repeat their ids, so the time must agree too.
            known_as = {(request_id, entries[index].at) for index in indexes if entries[index].at}
            if request_id and responses.isdisjoint(known_as):
                same_id = store.events(request_id=request_id, type="model.responded")
                if found := next((each for each in same_id if (request_id, each.at) in known_as), None):
                    origin, events = found.run_id, stored_events(store, found.run_id)
                    responses |= {(each.request_id, each.at) for each in events if each.request_id}
                    answered |= {each.tool_call_id for each in events if each.type != "tool.started"}
            if responses.isdisjoint(known_as):
                break
            count = 1 + max(index for index in indexes if (request_id, entries[index].at) in responses)
        while origin and count < len(entries) and _belongs_to_step(entries[count], answered):
            count += 1
        return origin, count

    def _start(self, store: Any, entries: list[Entry], tools: set[str], origin: str | None) -> dict[str, Any]:
        session = self.session

        def effect_of(tool: str) -> Effect:
            return store.policy.effect_of(tool) or (
                "read" if tool in session.agent.reading_tools else "write"
            )

        labels = present(**{"source": session.agent.name, "continues": origin} | session.labels)
        data = present(
            agent=session.agent.name,
            mode="observed",
            tools=declared(tools, effect_of),
            labels={name: value for name, value in redact(labels).items() if value},
            parent=session.parent_id and {"run_id": session.parent_id, **self._parent_call(store, entries)},
        )
        return present(id="start", type="run.started", at=entries[0].at, data=data)

    def _parent_call(self, store: Any, entries: list[Entry]) -> dict[str, Any]:
        """The call that has the sub-agent's prompt among its arguments."""
        parent_id, began = self.session.parent_id or "", entries[0].at
        prompts = [text_of(each.content.content) for each in entries if isinstance(each.content, Message)]
        calls = [
            start
            for start in stored_events(store, parent_id, type="tool.started")
            if isinstance(arguments := parsed(start.data.get("arguments")), dict)
            and any(value and value in prompts for value in arguments.values())
            and not (began and start.at and start.at > began)
        ]
        if len(calls) > 1:
            taken = {child.parent.tool_call_id for child in store.runs(parent_id=parent_id)}
            calls = [call for call in calls if call.tool_call_id not in taken] or calls
        newest = max(calls, key=lambda call: call.step or 0, default=None)
        return {"step": newest.step, "tool_call_id": newest.tool_call_id} if newest else {}


def _belongs_to_step(entry: Entry, answered: set[str | None]) -> bool:
    match entry.content:
        case Result(call_id):
            return call_id in answered
        case Message(is_request=False) | Note():
            return True
    return False
