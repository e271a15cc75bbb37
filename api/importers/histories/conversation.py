"""Turns the messages, replies and results of any history into an observed run's events."""

import re
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from firstcause.api.importers.failures import failure_in, reported_error, reports_failure
from firstcause.api.importers.histories.details import as_name, reply_details, time_in
from firstcause.api.importers.histories.hosted import hosted_in
from firstcause.api.importers.histories.unread import Taken
from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.projections.drafts import present
from firstcause.projections.providers import OUTPUTS
from firstcause.projections.providers.calls import CallIds
from firstcause.projections.providers.history import Reply
from firstcause.projections.providers.parts import as_text, text_of
from firstcause.projections.providers.sent import BrokenHistory, SentCall, SentResult
from firstcause.projections.secrets.redaction import redact

_MADE_UP_ID = re.compile(r"call_\d+_\d+")


@dataclass
class LoggedCall:
    step: int
    id: str
    name: str
    identity: str
    """The same in every copy of the history, even if its readers had to make the id up."""
    is_started: bool = False
    is_answered: bool = False

    @property
    def where(self) -> dict[str, Any]:
        return {"step": self.step, "tool_call_id": self.id}


class SubAgent(NamedTuple):
    """The history of an agent that a call ran."""

    call: LoggedCall
    messages: list[Any]


class Conversation:
    def __init__(self, model: str | None) -> None:
        self.tools: dict[str, None] = {}  # in the order of their first call
        self.taken = Taken()
        self.sub_agents: list[SubAgent] = []
        self.gist: set[tuple[Any, ...]] = set()
        """What happened, in terms that do not depend on the format."""
        self.outputs: set[tuple[str, str]] = set()
        """The content of the results, which does depend on it."""
        self.session_id: str | None = None
        """The id of its run, if it is a session that may grow."""
        self._model = model
        self._agent: str | None = None
        self._at: datetime | None = None
        self._events: list[dict[str, Any]] = []
        self._replies: list[dict[str, Any]] = []
        self._ending: dict[str, Any] | None = None
        self._step = -1
        self._ids = CallIds(MAX_NAME_LENGTH)
        # Providers reuse ids, so a result belongs to the newest step that has its id.
        self._by_id: dict[str, deque[LoggedCall]] = {}
        self._calls_of: Counter[str] = Counter()
        self._newest: list[LoggedCall] = []

    @property
    def is_empty(self) -> bool:
        return not self._events

    @property
    def is_only_prompts(self) -> bool:
        return all(entry[0] == "user" for entry in self.gist)

    @property
    def awaits_reply(self) -> bool:
        last = self._events[-1]["type"]
        return not self._ending and last in ("message.added", "tool.succeeded", "tool.failed")

    def note_time(self, saved: Any) -> None:
        """What follows happened at the time that `saved` gives, if it gives one."""
        self._at = time_in(saved) or self._at

    def note_agent(self, name: Any) -> None:
        """Several agents may share one conversation. The log says when another takes the word."""
        if as_name(name) and name != self._agent:
            self._agent = name
            self.add_note("x.agent", {"agent": name})

    def add_note(self, type: str, data: Any, call: LoggedCall | None = None) -> None:
        self._add({"type": type, "data": data, **call.where} if call else {"type": type, "data": data})

    def _add(self, event: dict[str, Any]) -> dict[str, Any]:
        if self._at:
            event["at"] = self._at
        self._events.append(event)
        return event

    def add_message(self, role: str, content: Any, raw: Any) -> None:
        self.note_time(raw)
        if role == "user":
            self.gist.add(("user", text_of(content)))
        data = {"role": "user" if role == "user" else "system", "content": content}
        self.add_note("message.added", data if raw is None else {**data, "raw": raw})
        self._ending = None

    def add_reply(self, raw: Any, calls: list[SentCall]) -> None:
        """A reply in a provider's own form."""
        self.add_step(OUTPUTS.spoken(Reply(None, raw=raw)), calls, raw, saved=raw)

    def add_step(self, text: str, calls: list[SentCall], raw: Any, *, saved: Any) -> None:
        """A reply in any form. `saved` is the message, which may have details and hosted calls."""
        self.note_time(saved)
        self._step += 1
        if self._newest:
            self._ids, self._newest = CallIds(MAX_NAME_LENGTH), []
        data = {"content": text or None, "raw": raw}
        if calls:
            data["tool_calls"] = [call.as_logged(self._log(call).id) for call in calls]
        if self._model:
            data["model"] = self._model
        data |= reply_details(saved)
        self._replies.append(self._add({"type": "model.responded", "step": self._step, "data": data}))
        if text:
            self.gist.add(("model", text))
        self._ending = None if calls else self._replies[-1]
        followed_from = len(self._events)
        self._add_hosted(saved)
        if reports_failure(saved):
            self.fail_model(reported_error(saved))
        followers = self._events[followed_from:]
        if followers and any(event["type"].endswith(".failed") for event in followers):
            # It holds those errors too, and the store redacts only their own events.
            data["raw"] = redact(raw)

    def detail_last_replies(self, responses: list[Any]) -> None:
        """For the responses from which the last replies came, if they are saved apart from the messages."""
        if len(responses) <= len(self._replies):
            for reply, response in zip(reversed(self._replies), reversed(responses), strict=False):
                reply["data"] |= reply_details(response)
                reply |= present(at=reply.get("at") or time_in(response))

    def fail_model(self, error: dict[str, Any], saved: Any = None) -> None:
        """The request for the next step failed. Unless the history goes on, so did the run."""
        if details := reply_details(saved):
            request = present(model=details.get("model"))
            self._add({"type": "model.requested", "step": self._step + 1, "data": request})
        self._ending = self._add({"type": "model.failed", "step": self._step + 1, "data": {"error": error}})
        self.gist.add(("failure", error.get("message")))

    def fail_run(self, error: dict[str, Any]) -> None:
        self._ending = {"type": "run.failed", "data": {"error": error}}

    def complete(self, output: Any) -> None:
        """For an agent whose answer is no reply of the model's."""
        self._ending = {"type": "run.completed", "data": {"output": output}}

    def _log(self, call: SentCall) -> LoggedCall:
        number = len(self._newest) + 1
        if not isinstance(call.name, str) or not call.name:
            raise BrokenHistory(f"call {number} names no tool")
        sent_id = _id_text(call.id)
        call_id = self._ids.take(sent_id or f"call_{self._step}_{number}")
        self._calls_of[call.name] += 1
        identity = str(self._calls_of[call.name]) if _MADE_UP_ID.fullmatch(call_id) else call_id
        logged = LoggedCall(self._step, call_id, call.name, f"{call.name} {identity}")
        self._newest.append(logged)
        same_id = self._by_id.get(sent_id)
        if same_id is None or same_id[0].step != self._step:
            same_id = self._by_id[sent_id] = deque()
        same_id.append(logged)
        self.tools[call.name] = None
        self.taken.call(sent_id, call.name)
        self.gist.add(("call", logged.identity))
        self.outputs.add((logged.identity, as_text(call.arguments)))
        return logged

    def _add_hosted(self, saved: Any) -> None:
        ending, newest_hosted = self._ending, None
        for piece in hosted_in(saved):
            if isinstance(piece, SentCall):
                newest_hosted = call = self._log(piece)
                call.is_started = True
                self.add_note(
                    "tool.started", {"name": call.name, "arguments": piece.arguments, "hosted": True}, call
                )
            elif piece.call_id or newest_hosted:
                self.add_result(piece, None, name=newest_hosted.name if newest_hosted else None)
        self._ending = ending

    def call_with(self, call_id: Any, name: Any = None) -> LoggedCall | None:
        """The first such call that is still open, or else the last."""
        calls = self._by_id.get(_id_text(call_id))
        if _id_text(call_id):
            while calls and len(calls) > 1 and calls[0].is_answered:
                calls.popleft()
            return calls[0] if calls else None
        named = [call for call in self._newest if call.name == name] or self._newest
        return next((call for call in named if not call.is_answered), named[-1] if named else None)

    def add_result(
        self, result: SentResult, raw: Any, *, name: Any = None, refusal: dict[str, Any] | None = None
    ) -> None:
        """`refusal` is the error of a call that never ran."""
        self.note_time(raw)
        call_id, content, flagged = result
        sent_id = _id_text(call_id)
        name = name or (raw.get("name") if isinstance(raw, dict) else None)
        call = self.call_with(call_id, name)
        if call:
            where = call.where
            if not (call.is_started or refusal):
                self.add_note("tool.started", None, call)
            call.is_started = call.is_answered = True
        elif sent_id:
            # No transcript can hold a result without its call, but the log keeps it, and marks it.
            where = {"tool_call_id": CallIds(MAX_NAME_LENGTH).take(sent_id)}
        else:
            raise BrokenHistory("a tool result names no call, and follows none")
        error = refusal or _error_of(content, flagged, raw)
        data = {"result": content} if error is None else {"error": error, "seen": content}
        type = "tool.succeeded" if error is None else "tool.failed"
        data["raw"] = raw
        if self.sub_agents and self.sub_agents[-1].call is call:
            data = redact(data)  # it holds the sub-agent's errors
        self._add({"type": type, **where, "data": data})
        self._ending = None
        self.taken.result(sent_id, name or (call and call.name), error is not None)
        identity = call.identity if call else sent_id
        self.gist.add((type, identity))
        self.outputs.add((identity, as_text(content)))

    def add_sub_agent(self, call_id: Any, messages: list[Any]) -> None:
        """Before the result of the call that ran it."""
        if call := self.call_with(call_id):
            self.sub_agents.append(SubAgent(call, messages))

    def events(self, event_id: Callable[[int, str], str]) -> list[dict[str, Any]]:
        """Those after `run.started`. `event_id` makes an id of an event's position and type."""
        events = [*self._events, *self._end(event_id)]
        # An event with no time of its own would get that of the import.
        at = next((event["at"] for event in events if "at" in event), None)
        for position, event in enumerate(events):
            event["id"] = event_id(position, event["type"])
            if at:
                at = event.setdefault("at", at)
        return events

    def _end(self, event_id: Callable[[int, str], str]) -> list[dict[str, Any]]:
        match self._ending:
            case {"type": "model.responded", "data": data}:
                output = {"output": data["content"], **present(stop_reason=data.get("finish_reason"))}
                return [{"type": "run.completed", "data": output}]
            case {"type": "model.failed", "data": data}:
                position = next(n for n, event in enumerate(self._events) if event is self._ending)
                return [{"type": "run.failed", "data": data, "caused_by": event_id(position, "model.failed")}]
        return [self._ending] if self._ending else []


def _error_of(content: Any, flagged: bool, raw: Any) -> dict[str, Any] | None:
    is_success = False
    match raw:
        case {"toolResult": {"status": "success"}}:
            is_success = True
        case {"success": False}:
            flagged = True
        case dict() if reports_failure(raw):
            if not content or isinstance(raw.get("error"), str | dict):
                return reported_error(raw)
            flagged = True
    message = failure_in(content, flagged, is_success=is_success)
    return None if message is None else {"message": message}


def _id_text(call_id: Any) -> str:
    return "" if call_id is None else str(call_id)
