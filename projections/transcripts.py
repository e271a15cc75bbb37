"""A run's history as the request fields that a provider takes."""

from collections.abc import Iterable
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
        self._rendered_as: tuple[Any, ...] = ()
        """The format, and what stood in for the earlier steps."""
        self._rendering: Rendering | None = None
        self._rendered_turns = 0
        self._copies: list[dict[str, Any]] = []

    def fields(self, format: str, last_steps: int | None = None) -> dict[str, Any]:
        """What `build_transcript` would give. Changing it changes no later one."""
        conversation = self.conversation
        if last_steps is not None or conversation.feedback:
            return _copy(render(conversation.history(last_steps), format))
        form = (format, conversation.state.compacted_seq, *conversation.state.spared_steps)
        if conversation.take_changes() < self._rendered_turns or form != self._rendered_as:
            self._rendering, self._rendered_as = None, form
        turns = (
            conversation.turns_from(self._rendered_turns) if self._rendering else conversation.history().turns
        )
        rendering = self._rendering = self._rendering or new_rendering(format)
        for turn in turns:
            rendering.add(turn)
        self._rendered_turns = len(conversation.turns)
        # Comparing the copies that were handed out is far cheaper than making them again.
        kept = self._copies[:-1]
        if kept != rendering.items[: len(kept)]:
            pairs = zip(kept, rendering.items, strict=False)
            kept = [copy if copy == item else _copy(item) for copy, item in pairs]
        self._copies = kept + [_copy(item) for item in rendering.items[len(kept) :]]
        items = self._copies.copy()
        return {
            name: each if each is items else _copy(each) for name, each in rendering.fields(items).items()
        }


def _copy(value: Copied) -> Copied:
    """A copy that shares its strings, so that it compares equal without reading them."""
    copy: Any = value
    if isinstance(value, dict):
        copy = {name: each if type(each) is str else _copy(each) for name, each in value.items()}
    elif isinstance(value, list):
        copy = [_copy(each) for each in value]
    return cast(Copied, copy)
