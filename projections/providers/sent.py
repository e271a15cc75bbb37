"""Calls, results and histories as another program sent them, and what every reader of them needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Protocol

ERROR_FLAGS = ("isError", "is_error")
SPEAKERS = ("system", "developer", "user")


@dataclass(slots=True)
class SentCall:
    """Nothing in it is checked: an id may be missing, too long, or used twice in one step."""

    id: Any
    name: Any
    arguments: Any
    signature: Any = None

    def as_logged(self, call_id: str) -> dict[str, Any]:
        """As an item of `tool_calls`."""
        logged = {"id": call_id, "name": self.name or "unnamed", "arguments": self.arguments}
        return logged | {"thought_signature": self.signature} if self.signature else logged


class SentResult(NamedTuple):
    call_id: Any
    content: Any
    is_flagged: bool = False


@dataclass
class SentHistory:
    """A list of messages, with the object that holds it under `key`, if there is one."""

    messages: list[Any]
    holder: dict[str, Any]
    key: str | None

    @cached_property
    def objects(self) -> list[dict[str, Any]]:
        return [message for message in self.messages if isinstance(message, dict)]

    @cached_property
    def parts(self) -> list[dict[str, Any]]:
        contents = [each["content"] for each in self.objects if isinstance(each.get("content"), list)]
        return [part for content in contents for part in content if isinstance(part, dict)]


class Fit(IntEnum):
    """How strongly a history's shape points to one format."""

    NONE = 0
    POSSIBLE = 1
    HINTED = 2
    LIKELY = 3
    CERTAIN = 4


class BrokenHistory(ValueError):
    """The message names the cause, and none of the content."""


class HistoryWriter(Protocol):
    """Takes a history piece by piece. Each `raw` is what renders that piece again as it was sent."""

    def add_message(self, role: str, content: Any, raw: Any) -> None: ...

    def add_reply(self, raw: Any, calls: list[SentCall]) -> None: ...

    def add_result(self, result: SentResult, raw: Any) -> None: ...


def is_flagged(value: dict[str, Any]) -> bool:
    return any(value.get(flag) is True for flag in ERROR_FLAGS)


@contextmanager
def in_message(number: int) -> Iterator[None]:
    try:
        yield
    except BrokenHistory as error:
        raise BrokenHistory(f"message {number}: {error}") from None


def require_object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BrokenHistory(f"{what} is not an object")
    return value


def add_plain_message(message: dict[str, Any], writer: HistoryWriter, other_roles: str) -> None:
    if message.get("role") not in SPEAKERS:
        raise BrokenHistory(f"its role is none of {', '.join(SPEAKERS)}, {other_roles}")
    if "content" not in message:
        raise BrokenHistory("it has no content")
    writer.add_message(message["role"], message["content"], message)
