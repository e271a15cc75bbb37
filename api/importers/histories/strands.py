"""The messages that a Strands session stores. Each is a Converse message, with its number and time."""

from typing import Any

from firstcause.api.importers.histories.framework import Framework, Saved
from firstcause.projections.providers import provider_of_format
from firstcause.projections.providers.sent import BrokenHistory, require_object

_CONVERSE = provider_of_format("bedrock")


class StrandsSession(Framework):
    format = _CONVERSE.format

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        message = item.get("message")
        return type(item.get("message_id")) is int and isinstance(message, dict) and "role" in message

    def read(self, messages: list[Any]) -> None:
        if not all(isinstance(each, dict) and self.is_message(each) for each in messages):
            raise BrokenHistory("not every message of this Strands session has a message_id and a message")
        if len(messages) == 1:
            raise BrokenHistory(
                "this is one message of a Strands session: give all of its files as one, "
                "as in `cat messages/*.json | firstcause import -`"
            )
        super().read(sorted(messages, key=lambda each: each["message_id"]))

    def read_message(self, message: Saved) -> None:
        self.conversation.note_time(message)
        # A guardrail's redaction replaces the message, as it does when Strands loads the session.
        kept = require_object(message.get("redact_message") or message["message"], "its redaction")
        try:
            _CONVERSE.read_history([kept], self.conversation)
        except BrokenHistory as error:
            raise BrokenHistory(str(error).removeprefix("message 1: ")) from None
