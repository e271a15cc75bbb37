"""A conversation in no provider's form. A result hangs on its call, so nothing can part them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firstcause.eventstore.stored import Event, Gist

Told = Event | Gist

# The label by which an imported run names the format that it was sent in.
IMPORTED_FROM = "firstcause.format"


class Answer(NamedTuple):
    """What the model is told of a call. Only an imported one has `raw`."""

    content: Any
    is_error: bool = False
    raw: Any = None
    seq: int = 0


@dataclass(slots=True, eq=False)
class Call:
    id: str
    name: str
    arguments: Any
    signature: Any = None
    answer: Answer = Answer(None)


@dataclass(slots=True)
class Message:
    role: str
    content: Any
    raw: Any = None


@dataclass(slots=True)
class Reply:
    step: int | None
    content: Any = None
    raw: Any = None
    calls: list[Call] = field(default_factory=list)


@dataclass(slots=True)
class History:
    turns: list[Message | Reply]
    imported_from: str | None = None


class Rendering(ABC):
    """A history in one provider's form, which grows turn by turn. It never changes the turns."""

    def __init__(self, imported_from: str | None = None) -> None:
        self.imported_from = imported_from
        self.items: list[dict[str, Any]] = []
        """The messages so far. Another turn changes none of them but the last."""

    @abstractmethod
    def add(self, turn: Message | Reply) -> None: ...

    @abstractmethod
    def fields(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        """The request fields that hold these items, and the system prompt where that stands apart."""

    @classmethod
    def of(cls, history: History) -> dict[str, Any]:
        rendering = cls(history.imported_from)
        for turn in history.turns:
            rendering.add(turn)
        return rendering.fields(rendering.items)
