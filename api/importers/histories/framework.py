"""What the reader of a framework's messages declares, and what such readers share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from firstcause.api.importers.histories.conversation import Conversation
from firstcause.projections.providers.sent import BrokenHistory, SentHistory, in_message, require_object

Saved = dict[str, Any]


class Framework(ABC):
    """Reads one history. Unlike a provider's format, a framework's is never rendered."""

    format: ClassVar[str]

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation

    @classmethod
    @abstractmethod
    def is_message(cls, item: Saved) -> bool:
        """Whether it is of this format and of no provider's. Never raises."""

    @classmethod
    def session_id(cls, history: SentHistory, fields: Saved) -> str | None:
        """For a session that only grows: the id of its run, which is the same however long it is."""
        return None

    @abstractmethod
    def read(self, messages: list[Any]) -> None: ...

    def raw(self, saved: Any) -> Saved:
        """Under the format's name, so that no rendering takes it for a provider's own blocks."""
        return {self.format: saved}


class MessageByMessage(Framework):
    @abstractmethod
    def read_message(self, message: Saved) -> None: ...

    def read(self, messages: list[Any]) -> None:
        for number, message in enumerate(messages, 1):
            with in_message(number):
                self.read_message(require_object(message, "it"))


def objects_in(holder: Saved, key: str) -> list[Saved]:
    items = holder.get(key) or []
    if not isinstance(items, list):
        raise BrokenHistory(f"its {key} is not a list")
    return [require_object(item, f"an item of its {key}") for item in items]


def attachment(media_type: Any, *, data: Any = None, url: Any = None, name: Any = None) -> Saved | None:
    """An image or a file as a chat message has it, which every provider can be given."""
    media_type = media_type if isinstance(media_type, str) else "application/octet-stream"
    address = f"data:{media_type};base64,{data}" if isinstance(data, str) else url
    if not isinstance(address, str):
        return None
    if media_type.startswith("image"):
        return {"type": "image_url", "image_url": {"url": address}}
    if address.startswith("data:"):
        return {"type": "file", "file": {"file_data": address, **({"filename": name} if name else {})}}
    return {"type": "input_file", "file_url": address}


def attachment_from(media_type: Any, source: Any, name: Any = None) -> Saved | None:
    """`attachment` where one field holds either an address or Base64."""
    if isinstance(source, dict):
        source = source.get("url") or source.get("data")
    is_address = isinstance(source, str) and ":" in source[:16]
    return attachment(media_type, data=None if is_address else source, url=source, name=name)
