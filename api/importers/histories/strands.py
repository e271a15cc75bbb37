"""The messages that a Strands session stores. Each is a Converse message, with its number and time."""

from typing import Any

from firstcause.api.importers.format import run_id_of
from firstcause.api.importers.histories.framework import MessageByMessage, Saved
from firstcause.projections.providers import provider_of_format
from firstcause.projections.providers.sent import BrokenHistory, SentHistory, require_object

_CONVERSE = provider_of_format("bedrock")


class StrandsSession(MessageByMessage):
    format = _CONVERSE.format

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        message = item.get("message")
        return type(item.get("message_id")) is int and isinstance(message, dict) and "role" in message

    @classmethod
    def session_id(cls, history: SentHistory, fields: Saved) -> str | None:
        first = min(history.objects, key=lambda each: each["message_id"])
        began = first.get("created_at")
        return run_id_of("strands", [began, first["message"]]) if began else None

    def read(self, messages: list[Any]) -> None:
        if not all(isinstance(each, dict) and self.is_message(each) for each in messages):
            raise BrokenHistory("not every message of this Strands session has a message_id and a message")
        if len(messages) == 1 and messages[0]["message_id"]:
            raise BrokenHistory("this is one message of a Strands session: import the session's folder")
        super().read(sorted(messages, key=lambda each: each["message_id"]))

    def read_message(self, message: Saved) -> None:
        self.conversation.note_time(message)
        # A guardrail's redaction replaces the message, as it does when Strands loads the session.
        kept = require_object(message.get("redact_message") or message["message"], "its redaction")
        try:
            _CONVERSE.read_history([kept], self.conversation)
        except BrokenHistory as error:
            raise BrokenHistory(str(error).removeprefix("message 1: ")) from None
