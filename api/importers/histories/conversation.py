"""Turns the messages, replies and results of any history into an observed run's events."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from firstcause.api.importers.histories.failures import failure_in
from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.projections.providers import OUTPUTS
from firstcause.projections.providers.calls import CallIds
from firstcause.projections.providers.history import Reply
from firstcause.projections.providers.sent import BrokenHistory, SentCall, SentResult


@dataclass
class _LoggedCall:
    step: int
    id: str
    answered: bool = False


class Conversation:
    def __init__(self, model: str | None) -> None:
        self.tools: dict[str, None] = {}  # in the order of their first call
        self._model = model
        self._events: list[dict[str, Any]] = []
        self._step = -1
        # Providers reuse ids, so a result belongs to the newest step that has its id.
        self._by_id: dict[str, deque[_LoggedCall]] = {}
        self._newest: deque[_LoggedCall] = deque()

    def add_message(self, role: str, content: Any, raw: Any) -> None:
        data = {"role": "user" if role == "user" else "system", "content": content}
        self._events.append({"type": "message.added", "data": data if raw is None else {**data, "raw": raw}})

    def add_reply(self, raw: Any, calls: list[SentCall]) -> None:
        self._step += 1
        self._newest = deque()
        ids = CallIds(MAX_NAME_LENGTH)
        by_id: dict[str, deque[_LoggedCall]] = {}
        named = []
        for number, call in enumerate(calls, 1):
            if not isinstance(call.name, str) or not call.name:
                raise BrokenHistory(f"call {number} names no tool")
            sent_id = _id_text(call.id)
            logged = _LoggedCall(self._step, ids.take(sent_id or f"call_{self._step}_{number}"))
            self._newest.append(logged)
            by_id.setdefault(sent_id, deque()).append(logged)
            self.tools[call.name] = None
            named.append(call.as_logged(logged.id))
        self._by_id.update(by_id)
        data: dict[str, Any] = {"content": OUTPUTS.spoken(Reply(None, raw=raw)) or None, "raw": raw}
        if named:
            data["tool_calls"] = named
        if self._model:
            data["model"] = self._model
        self._events.append({"type": "model.responded", "step": self._step, "data": data})

    def add_result(self, result: SentResult, raw: Any) -> None:
        call_id, content, flagged = result
        sent_id = _id_text(call_id)
        candidates = self._by_id.get(sent_id) if sent_id else self._newest
        where: dict[str, Any]
        if candidates:
            while len(candidates) > 1 and candidates[0].answered:
                candidates.popleft()
            call = candidates[0]
            where = {"step": call.step, "tool_call_id": call.id}
            if not call.answered:
                call.answered = True
                self._events.append({"type": "tool.started", **where})
        elif sent_id:
            # No transcript can hold a result without its call, but the log keeps it.
            where = {"tool_call_id": CallIds(MAX_NAME_LENGTH).take(sent_id)}
        else:
            raise BrokenHistory("a tool result names no call, and follows none")
        message = failure_in(content, flagged)
        if message is None:
            self._events.append({"type": "tool.succeeded", **where, "data": {"result": content, "raw": raw}})
        else:
            data = {"error": {"message": message}, "seen": content, "raw": raw}
            self._events.append({"type": "tool.failed", **where, "data": data})

    def events(self, started: dict[str, Any]) -> list[dict[str, Any]]:
        events = [{"type": "run.started", "data": started}, *self._events]
        last = events[-1]
        if last["type"] == "model.responded" and not self._newest:
            events.append({"type": "run.completed", "data": {"output": self._events[-1]["data"]["content"]}})
        return [{"id": f"e{number}", **event} for number, event in enumerate(events, 1)]


def _id_text(call_id: Any) -> str:
    return "" if call_id is None else str(call_id)
