"""What the log holds of a run, for a framework to go on from."""

from collections.abc import Iterable
from typing import Any

from firstcause import Event, Refused
from firstcause.eventstore.codec import json_safe
from firstcause.projections.providers.history import Message, Reply
from firstcause.projections.transcripts.fold import history_of

EARLIER = "x.earlier"
"""The conversation before the run began, in the framework's own form."""
WITH_DECISION = "with_decision"
"""In an event's data: the id of the decision that it was sent with."""


class Past:
    """A run's log, as it was read once."""

    def __init__(self, events: Iterable[Event]) -> None:
        events = list(events)
        self.seq = events[-1].seq if events else 0
        self.events = [event for event in events if not event.late or event.tool_call_id]
        self.turns = history_of(self.events).turns
        self.message = self.newest("user")
        self.earlier: list[Any] = next((each.data.get("items", []) for each in self.of_type(EARLIER)), [])
        self.replies = [turn for turn in self.turns if isinstance(turn, Reply)]
        self.answers = {(reply.step, call.id): call.answer for reply in self.replies for call in reply.calls}

    def newest(self, role: str) -> Message | None:
        said = (turn for turn in reversed(self.turns) if isinstance(turn, Message) and turn.role == role)
        return next(said, None)

    def may_hold(self, message: Any, message_id: str | None) -> bool:
        """False for a message that is surely new. Of the same words again, the store judges."""
        if message_id is not None:
            return any(event.id == message_id for event in self.events)
        return self.message is not None and json_safe(message) == self.message.content

    def of_type(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.type == kind]

    def sent(self, kind: str) -> list[Event]:
        """Without those that were sent with a decision which was not recorded."""
        counted = {None, *(event.id for event in self.of_type("decision.recorded"))}
        return [event for event in self.of_type(kind) if event.data.get(WITH_DECISION) in counted]

    @property
    def is_completed(self) -> bool:
        kinds = ("run.completed", "run.resumed", "message.added")
        return next((e.type for e in reversed(self.events) if e.type in kinds), None) == "run.completed"

    def step_meant_by(self, call_id: str, advice: str) -> int | None:
        """Providers reuse ids, so a decision by id alone, sent again, could reach a call that nobody saw."""
        steps = [step for step, each in self.answers if each == call_id]
        for earlier in self.of_type("decision.recorded") + self.of_type("approval.requested"):
            if steps and earlier.tool_call_id == call_id and earlier.step != steps[-1]:
                detail = f"steps {earlier.step} and {steps[-1]} both have a call {call_id}: {advice}"
                raise Refused("invalid_request", detail)
        return steps[-1] if steps else None
