"""Turns a session's entries into events, which go on from those that its run already has."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from firstcause.api.importers.coding_agents.session import (
    INTERRUPTED,
    Compaction,
    Entry,
    HostedCall,
    Message,
    ModelError,
    Note,
    ReplyPart,
    Result,
    Session,
    Usage,
)
from firstcause.api.importers.snapshots import has_ended
from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present
from firstcause.projections.providers.calls import CallIds
from firstcause.projections.providers.parts import Text, parts_of, text_of
from firstcause.projections.providers.provider import tokens
from firstcause.projections.providers.sent import SentCall
from firstcause.projections.secrets.redaction import redact


@dataclass(slots=True)
class _Call:
    step: int
    id: str
    at: datetime | None
    has_started: bool = False
    is_answered: bool = False


def line_of(event_id: str) -> tuple[int, str] | None:
    """The position and digest of the newest line that went into an event."""
    position, _, digest = event_id.partition(".")[0].partition("-")
    return (int(position), digest) if position.isdecimal() and digest else None


class Steps:
    def __init__(self, session: Session, stored: list[Event], passed: Iterable[Entry]) -> None:
        """`passed` are the entries that some run already has."""
        self.tools: set[str] = set()
        self._session = session
        self._events: list[dict[str, Any]] = []
        self._events_by_position: Counter[int] = Counter()
        self._step = -1
        self._calls: dict[str, _Call] = {}  # an id may be used again, so the newest
        self._previous_at: datetime | None = None
        self._ending: dict[str, Any] | None = None
        self._has_ended = has_ended(stored)
        # The response that may still get parts, and all that was logged since it began.
        self._parts: list[tuple[Entry, ReplyPart]] = []
        self._meanwhile: list[Entry] = []
        self._usage: tuple[Entry, Usage] | None = None
        self._usage_before: tuple[Entry, Usage] | None = None
        self._is_usage_owed = False
        self._counted: dict[str, dict[str, Any]] = {}
        for event in stored:
            self._recall(event)
        for _, self._previous_at, content in passed:
            if isinstance(content, ReplyPart) and content.usage:
                self._counted[content.reply_id] = content.usage

    def _recall(self, event: Event) -> None:
        if event.type == "model.responded":
            self._step = event.step or 0
            self._is_usage_owed = "usage" not in event.facts
            for call_id, *_ in event.facts.get("calls", ()):
                self._calls[call_id] = _Call(self._step, call_id, event.at)
        elif event.type == "tool.started" and event.tool_call_id and event.data.get("hosted"):
            self._calls[event.tool_call_id] = _Call(
                self._step, event.tool_call_id, event.at, has_started=True
            )
        elif call := self._calls.get(event.tool_call_id or ""):
            call.has_started = True
            call.is_answered |= event.type in ("tool.succeeded", "tool.failed")

    def events(self, entries: list[Entry]) -> list[dict[str, Any]]:
        for entry in entries:
            self._take(entry)
        self._close_reply()
        self._count_usage_alone()
        if self._ending:
            self._add(entries[-1], **self._ending)
        return self._events

    def _take(self, entry: Entry) -> None:
        match entry.content:
            case ReplyPart() as part:
                if not self._parts or self._parts[0][1].reply_id != part.reply_id:
                    self._close_reply()
                    self._usage, self._usage_before, self._is_usage_owed = self._usage_before, None, False
                self._parts.append((entry, part))
            case Usage() as usage if self._parts and not self._usage:
                self._usage = entry, usage
            case Usage() as usage:
                self._close_reply()
                self._count_usage_alone()
                self._usage_before = entry, usage
                if self._is_usage_owed:
                    self._count_usage_alone()
            case Message(is_request=True) | Compaction():
                self._close_reply()
                self._count_usage_alone()
                self._write(entry)
            case _ if self._parts:
                self._meanwhile.append(entry)
            case _:
                self._write(entry)

    def _add(self, entry: Entry, type: str, data: Any, **envelope: Any) -> str:
        position = entry.position
        self._events_by_position[position] += 1
        event_id = f"{position}-{self._session.digests[position - 1]}.{self._events_by_position[position]}"
        self._events.append(
            present(**{"id": event_id, "type": type, "data": data, "at": entry.at} | envelope)
        )
        return event_id

    def _write(self, entry: Entry) -> None:
        match entry.content:
            case Message(role, content, is_request):
                if is_request:
                    self._go_on(entry)
                self._add(entry, "message.added", {"role": role, "content": _plainly(content)})
            case HostedCall(call):
                self._start_hosted(entry, call)
            case Result() as result:
                self._write_result(entry, result)
            case ModelError(error, model, ends_turn):
                self._request(entry, self._step + 1, model)
                failure = self._add(entry, "model.failed", {"error": error}, step=self._step + 1)
                ending = {"type": "run.failed", "data": {"stop_reason": "model_failed"}, "caused_by": failure}
                self._ending = ending | {"at": entry.at} if ends_turn else None
            case Compaction(summary):
                self._add(entry, "history.compacted", {"summary": summary})
            case Note(kind, data) as note:
                self._add(entry, kind, redact(data))  # it may quote an error
                if note is INTERRUPTED:
                    self._ending = {"type": "run.cancelled", "data": {"reason": "user"}, "at": entry.at}
        self._previous_at = entry.at

    def _go_on(self, entry: Entry) -> None:
        self._ending = None
        if self._has_ended:
            self._add(entry, "run.extended", None)
            self._has_ended = False

    def _request(self, entry: Entry, step: int, model: str | None, request_id: str | None = None) -> None:
        """No request is logged. It is taken to be made as soon as the line before is written."""
        self._go_on(entry)
        data = present(provider=self._session.agent.provider, model=model)
        at = self._previous_at or entry.at
        self._add(entry, "model.requested", data, step=step, request_id=request_id, at=at)

    def _close_reply(self) -> None:
        if self._parts:
            self._write_reply()
        for entry in self._meanwhile:
            self._write(entry)
        self._parts, self._meanwhile, self._usage = [], [], None

    def _write_reply(self) -> None:
        self._step += 1
        last, last_part = self._parts[-1]
        parts = [part for _, part in self._parts]
        if self._usage and self._usage[0].position > last.position:
            last = last._replace(position=self._usage[0].position)
        calls = self._name_calls()
        text = "\n\n".join(part.text for part in parts if part.text)
        blocks = [block for part in parts for block in part.blocks]
        says_more = len(blocks) > len(calls) + sum(bool(part.text) for part in parts)
        finish_reason = next((part.finish_reason for part in reversed(parts) if part.finish_reason), None)
        data = present(
            content=text or None,
            tool_calls=calls or None,
            finish_reason=finish_reason,
            usage=self._usage[1].tokens if self._usage else self._uncounted_usage(parts),
            raw=blocks if says_more else None,
        )
        self._request(last, self._step, last_part.model, last_part.request_id)
        self._add(last, "model.responded", data, step=self._step, request_id=last_part.request_id)
        self._previous_at = last.at
        ending = {"type": "run.completed", "data": {"output": text}, "at": last.at}
        is_answer = last_part.text and finish_reason != "tool_use" and not calls
        self._ending = ending if is_answer else None
        self._start_delegations(last, calls)

    def _name_calls(self) -> list[dict[str, Any]]:
        ids = CallIds(MAX_NAME_LENGTH)
        named: list[dict[str, Any]] = []
        for entry, part in self._parts:
            for call in part.calls:
                call_id = ids.take(call.id or f"call_{self._step}_{len(named) + 1}")
                self._calls[call.id or call_id] = _Call(self._step, call_id, entry.at)
                named.append(call.as_logged(call_id))
        self.tools.update(call["name"] for call in named)
        return named

    def _start_delegations(self, entry: Entry, calls: list[dict[str, Any]]) -> None:
        """A sub-agent finds its call by these arguments, also while the call has no result yet."""
        results = [each.content for each in self._meanwhile if isinstance(each.content, Result)]
        refused = {result.call_id for result in results if not result.has_run}
        for named in calls:
            call = self._calls.get(named["id"])
            if call and named["name"] in self._session.agent.delegating_tools and call.id not in refused:
                self._start(entry, call, {"name": named["name"], "arguments": named["arguments"]})

    def _start(self, entry: Entry, call: _Call, data: dict[str, Any] | None = None) -> None:
        self._add(entry, "tool.started", data, step=call.step, tool_call_id=call.id, at=call.at)
        call.has_started = True

    def _start_hosted(self, entry: Entry, sent: SentCall) -> None:
        """The reply's own blocks hold it, so it is none of the `tool_calls` that a transcript answers."""
        named = sent.as_logged(CallIds(MAX_NAME_LENGTH).take(sent.id))
        call = self._calls[sent.id] = _Call(max(self._step, 0), named["id"], entry.at)
        self.tools.add(named["name"])
        self._start(entry, call, {"name": named["name"], "arguments": sent.arguments, "hosted": True})

    def _uncounted_usage(self, parts: list[ReplyPart]) -> dict[str, Any] | None:
        """Each part repeats the usage, and an earlier import may have stored the first parts as a step."""
        usage = next((part.usage for part in reversed(parts) if part.usage), None)
        if usage is None:
            return None
        counted = self._counted.get(parts[0].reply_id)
        self._counted[parts[0].reply_id] = usage
        return usage if counted is None else _growth(usage, counted)

    def _count_usage_alone(self) -> None:
        """A step's second response counts for its tokens only."""
        if self._usage_before:
            entry, usage = self._usage_before
            self._step = max(self._step, 0)
            data = present(usage=usage.tokens, provider=self._session.agent.provider, model=usage.model)
            self._add(entry, "model.responded", data, step=self._step)
        self._usage_before, self._is_usage_owed = None, False

    def _write_result(self, entry: Entry, result: Result) -> None:
        unanswered = (
            each for each in self._calls.values() if each.step == self._step and not each.is_answered
        )
        call = self._calls.get(result.call_id) if result.call_id else next(unanswered, None)
        where: dict[str, Any] = {"tool_call_id": CallIds(MAX_NAME_LENGTH).take(result.call_id or "unknown")}
        if call:
            if result.has_run and not call.has_started:
                self._start(entry, call)
            call.is_answered = True
            where = {"step": call.step, "tool_call_id": call.id}
        if result.error:
            self._add(entry, "tool.failed", {"error": result.error, "seen": result.content}, **where)
        else:
            self._add(entry, "tool.succeeded", {"result": result.content}, **where)


def _plainly(content: Any) -> Any:
    """A message that is all text is stored as a string."""
    is_text = isinstance(content, list) and all(isinstance(part, Text) for part in parts_of(content))
    return text_of(content) if is_text else content


def _growth(usage: dict[str, Any], before: Any) -> dict[str, Any]:
    grown: dict[str, Any] = {}
    for name, value in usage.items():
        if isinstance(value, dict):
            grown[name] = _growth(value, before.get(name) if isinstance(before, dict) else None)
        elif count := tokens(usage, name):
            grown[name] = max(0, count - tokens(before, name))
    return grown
