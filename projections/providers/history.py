"""A conversation in no provider's form. A result hangs on its call, so nothing can part them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    is_declared: bool = False
    """The run has a tool of this name."""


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
