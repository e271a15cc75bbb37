"""A run's history as the request fields that a provider takes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.conversation.fold import Conversation, conversation_of
from firstcause.projections.providers import FORMATS, new_rendering, render
from firstcause.projections.providers.provider import Rendering
from firstcause.projections.run.state import RunState

Copied = TypeVar("Copied")


def check_transcript(format: str, last_steps: int | None) -> None:
    if format not in FORMATS:
        raise Refused("invalid_request", f"a transcript's format is one of {', '.join(FORMATS)}")
    if last_steps is not None and (type(last_steps) is not int or last_steps < 0):
        raise Refused("invalid_request", "last_steps is a whole number, 0 or more")


def build_transcript(
    events: Iterable[Event], format: str = "openai", *, last_steps: int | None = None
) -> dict[str, Any]:
    """The transcript of one run, from its exact events in log order. Every call has exactly one result."""
    check_transcript(format, last_steps)
    return transcript_of(conversation_of(events), format, last_steps)


def transcript_of(conversation: Conversation, format: str, last_steps: int | None) -> dict[str, Any]:
    if conversation.imported_from not in (None, format):
        conversation.drop_raw()
    return render(conversation.history(last_steps), format)


class GrowingTranscript:
    """The transcript of a guarded run at each of its steps, for the cost of what has been added."""

    def __init__(self, state: RunState) -> None:
        self.conversation = Conversation(state)
        self._compaction: tuple[int, ...] = ()
        """What stands in for the earlier steps."""
        self._renderings: dict[tuple[str, str | None], _Growing] = {}

    def fields(
        self, format: str, last_steps: int | None = None, dialect: str | None = None
    ) -> dict[str, Any]:
        """What `build_transcript` would give. Changing it changes no later one."""
        conversation = self.conversation
        if last_steps is not None or conversation.feedback:
            return _copy(render(conversation.history(last_steps), format, dialect))
        compaction = (conversation.state.compacted_seq, *conversation.state.spared_steps)
        unchanged_turns = conversation.take_changes()
        if compaction != self._compaction:
            self._compaction, self._renderings = compaction, {}
        self._renderings = {
            form: each for form, each in self._renderings.items() if each.rendered_turns <= unchanged_turns
        }
        if growing := self._renderings.get((format, dialect)):
            turns = conversation.turns_from(growing.rendered_turns)
        else:
            growing = self._renderings[format, dialect] = _Growing(new_rendering(format, None, dialect))
            turns = conversation.history().turns
        for turn in turns:
            growing.rendering.add(turn)
        growing.rendered_turns = len(conversation.turns)
        return growing.fields()


@dataclass(slots=True)
class _Growing:
    rendering: Rendering
    rendered_turns: int = 0
    copies: list[dict[str, Any]] = field(default_factory=list)
    """Of the rendering's items, as they were handed out."""

    def fields(self) -> dict[str, Any]:
        """Comparing the copies is far cheaper than making them again."""
        copies, originals = self.copies, self.rendering.items
        kept = max(len(copies) - 1, 0)
        copies[kept:] = map(_copy, originals[kept:])
        if copies != originals:
            pairs = zip(copies, originals, strict=True)
            copies[:] = [copy if copy == original else _copy(original) for copy, original in pairs]
        items = copies.copy()
        fields = self.rendering.fields(items)
        return {name: each if each is items else _copy(each) for name, each in fields.items()}


def _copy(value: Copied) -> Copied:
    """A copy that shares its strings, so that it compares equal without reading them."""
    copy: Any = value
    if isinstance(value, dict):
        copy = {name: each if type(each) is str else _copy(each) for name, each in value.items()}
    elif isinstance(value, list):
        copy = [_copy(each) for each in value]
    return cast(Copied, copy)
