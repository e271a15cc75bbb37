"""The history of OpenAI's Agents SDK for JavaScript: the Responses API's items, spelt in its own way."""

from typing import Any

from firstcause.api.importers.histories.framework import Framework, Saved, attachment_from
from firstcause.projections.providers import provider_of_format
from firstcause.projections.providers.raw import said_in
from firstcause.projections.providers.sent import SentCall, SentResult

_RESPONSES = provider_of_format("openai-responses")


class OpenAIAgents(Framework):
    """It stands between the Responses reader and the conversation, as that reader's `HistoryWriter`."""

    format = "openai-agents-js"

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        kind = item.get("type")
        if "callId" in item and isinstance(kind, str):
            return kind.endswith(("_call", "_call_result", "_call_output"))
        return kind == "hosted_tool_call"

    def read(self, messages: list[Any]) -> None:
        _RESPONSES.read_history([_respelt(item) for item in messages], self)

    def add_message(self, role: str, content: Any, raw: Any) -> None:
        self.conversation.note_time(raw)
        self.conversation.add_message(role, _neutral(content), self.raw(raw))

    def add_reply(self, raw: Any, calls: list[SentCall]) -> None:
        self.conversation.add_step("".join(map(said_in, raw)), calls, self.raw(raw), saved=raw)

    def add_result(self, result: SentResult, raw: Any) -> None:
        has_failed = result.is_flagged or raw.get("status") == "incomplete"
        self.conversation.add_result(
            SentResult(result.call_id, _neutral(result.content), has_failed), self.raw(raw)
        )


def _respelt(item: Any) -> Any:
    match item:
        case {"callId": call_id, "type": str(kind), **rest}:
            return {**rest, "call_id": call_id, "type": kind.replace("_call_result", "_call_output")}
    return item


def _neutral(content: Any) -> Any:
    match content:
        case list():
            return [_part(part) for part in content]
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "computer_screenshot"}:
            return [_part(content)]
    return content


def _part(part: Any) -> Any:
    match part:
        case {"type": "image" | "input_image" | "computer_screenshot"}:
            source = part.get("image") or part.get("data")
            return attachment_from(part.get("mediaType", "image/png"), source) or part
    return part
