"""One turn of the conversation. It is resumed by running it again on the answers that the log holds."""

import asyncio
import json
from collections import deque
from typing import Any

from agents.function_schema import FuncSchema, function_schema

from firstcause.adapter import (
    Answer,
    History,
    LoggedMessage,
    LoggedReply,
    Mismatch,
    Recording,
    arguments_in,
    render,
)
from firstcause.integrations.openai_agents.context import KeptContext

DISCARDED = "x.openai_agents.discarded"
"""The SDK failed the run over this step's response, so a resume asks the model again."""
REPLACED = "x.openai_agents.replaced"
"""A guardrail gave the model this in place of the call's result, and so must later turns."""
STOPPED = "firstcause stopped the run"


class Turn:
    def __init__(self, recording: Recording, context: KeptContext) -> None:
        self.recording, self.context = recording, context
        log = recording.log
        discarded = {event.step for event in log.of_type(DISCARDED)}
        turns = [turn for turn in log.turns if _counts(turn, discarded)]
        replaced = {(each.step, each.tool_call_id): each.data["message"] for each in log.of_type(REPLACED)}
        for reply in log.replies:
            for call in reply.calls:
                if (reply.step, call.id) in replaced:
                    call.answer = Answer(replaced[reply.step, call.id])
        opening = next(n for n in reversed(range(len(turns))) if isinstance(turns[n], LoggedMessage)) + 1
        self.input: list[Any] = log.earlier + render(History(turns[:opening]), "openai-responses")["input"]
        self.to_replay = deque(turn for turn in turns[opening:] if isinstance(turn, LoggedReply))
        for reply in self.to_replay:
            self._take_edits(reply)
        if self.to_replay and recording.waiting:
            self._show_what_would_run(self.to_replay[-1])
        self.step: int | None = None
        """Of the response that the SDK is working on."""
        self.agent: str | None = None
        self.stop: BaseException | None = None
        """Why a tool stopped the run. The SDK would wrap it in an error of its own."""
        self.calls: list[dict[str, Any]] = []
        self._schemas: dict[int, tuple[Any, FuncSchema]] = {}
        self.used_ids: set[str] = set()
        self.in_flight: set[asyncio.Future[None]] = set()
        self.asks_about_more = False
        """A call waits that the SDK does not show, or shows with other arguments than would run."""
        self.has_acted = False
        """Whether any call of this step got as far as its tool."""
        asked = log.of_type("model.requested")
        self._left_behind = asked[-1].step or 0 if asked else 0
        first = next((each for each in asked if self.to_replay and each.step == self.to_replay[0].step), None)
        self.first_agent: str | None = (first.data.get("context") or {}).get("agent") if first else None

    @property
    def is_past(self) -> bool:
        """Whether the calls at hand are answered from the log, whatever became of them."""
        return not self.recording.is_held or (self.step is not None and self.step < self._left_behind)

    def waits_for(self, step: int | None, call_id: str | None) -> bool:
        """Whether the call was waiting as the SDK began."""
        return any((each.step, each.tool_call_id) == (step, call_id) for each in self.recording.waiting)

    def _take_edits(self, reply: LoggedReply) -> None:
        """The SDK's validation and guardrails get a person's arguments in place of the model's."""
        items = {item["call_id"]: item for item in _calls_in(reply)}
        for call in reply.calls:
            edit = self.recording.log.edited_arguments(call.id, reply.step)
            if edit is not None and call.id in items:
                call.arguments = items[call.id]["arguments"] = json.dumps(edit)

    def _show_what_would_run(self, reply: LoggedReply) -> None:
        for item in _calls_in(reply):
            if self.waits_for(reply.step, item["call_id"]):
                changed = self.recording.log.changed_arguments(item["call_id"], reply.step)
                item["arguments"] = item["arguments"] if changed is None else json.dumps(changed)

    def at(self, step: int | None, calls: list[dict[str, Any]]) -> None:
        self.step, self.calls, self.has_acted = step, calls, False
        self.used_ids.update(call["id"] for call in calls)

    def schema_of(self, function: Any) -> FuncSchema:
        """Tools are copied at every step, and a schema takes milliseconds. A callable may be unhashable."""
        if id(function) not in self._schemas:
            schema = function_schema(function, name_override="tool", strict_json_schema=False)
            self._schemas[id(function)] = function, schema
        return self._schemas[id(function)][1]

    def arguments_of(self, call_id: str) -> Any:
        return next(call["arguments"] for call in self.calls if call["id"] == call_id)


def _calls_in(reply: LoggedReply) -> list[dict[str, Any]]:
    items = reply.raw.get("output", ()) if isinstance(reply.raw, dict) else ()
    return [item for item in items if item.get("type") == "function_call"]


def readable(arguments: str) -> str:
    """The SDK asks a person about arguments that it cannot read, without asking the tool's guard first."""
    try:
        return arguments if arguments_in(arguments) else "{}"
    except Mismatch:
        return "{}"


def _counts(turn: LoggedMessage | LoggedReply, discarded: set[int | None]) -> bool:
    """The SDK sends instructions beside the input."""
    return turn.role == "user" if isinstance(turn, LoggedMessage) else turn.step not in discarded
