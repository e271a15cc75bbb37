"""Chat messages whose calls have a name and arguments, with no `function` around them.

Benchmarks and evaluation tools write them: τ²-bench in `tool_calls`, and Azure AI Evaluation in `content`.
"""

from typing import Any

from firstcause.api.importers.failures import reports_failure
from firstcause.api.importers.histories.framework import MessageByMessage, Saved, objects_in
from firstcause.projections.providers import call_in
from firstcause.projections.providers.raw import said_in
from firstcause.projections.providers.sent import SPEAKERS, BrokenHistory, SentCall, SentResult

_LISTS = ("tool_calls", "toolCalls")


class PlainCalls(MessageByMessage):
    format = "chat"

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        match item:
            case {"tool_calls": [dict(call), *_]} | {"toolCalls": [dict(call), *_]}:
                return "role" in item and "name" in call and "function" not in call
            case {"role": _, "content": list(blocks)}:
                return any(isinstance(block, dict) and block.get("type") == "tool_call" for block in blocks)
        return False

    def read_message(self, message: Saved) -> None:
        role, content = message.get("role"), message.get("content")
        self.conversation.note_time(message)
        if role == "assistant":
            made = [call for key in _LISTS for call in objects_in(message, key)]
            blocks = objects_in(message, "content") if isinstance(content, list) else []
            made = made or [block for block in blocks if block.get("type") == "tool_call"]
            self.conversation.add_step(
                said_in(message), list(map(_call, made)), self.raw(message), saved=message
            )
        elif role == "tool":
            result = SentResult(_id_in(message), _output(content), reports_failure(message))
            self.conversation.add_result(result, self.raw(message), name=message.get("name"))
        elif role in SPEAKERS:
            self.conversation.add_message(role, content, self.raw(message))
        else:
            raise BrokenHistory(f"its role is none of {', '.join(SPEAKERS)}, assistant, tool")


def _id_in(saved: Saved) -> Any:
    return saved.get("tool_call_id") or saved.get("toolCallId") or saved.get("id")


def _call(call: Saved) -> SentCall:
    if isinstance(call.get("tool_call"), dict):
        call = call["tool_call"]
    given = (call[key] for key in ("arguments", "args", "input", "parameters") if key in call)
    return call_in(call) or SentCall(
        _id_in(call), call.get("name") or call.get("tool_name"), next(given, None)
    )


def _output(content: Any) -> Any:
    match content:
        case [{"type": "tool_result", "tool_result": output}]:
            return output
    return content
