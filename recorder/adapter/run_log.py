"""What the log holds of a run, for a framework to go on from."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any

from firstcause.eventstore.codec import json_safe
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.conversation.fold import history_of
from firstcause.projections.providers.history import Answer, Call, Message, Reply
from firstcause.recorder.adapter.arguments import as_object
from firstcause.recorder.adapter.spare_replica import SpareReplica
from firstcause.recorder.store import RunStore

EARLIER = "x.earlier"
"""The conversation before the run began, in the framework's own form."""
WITH_DECISION = "with_decision"
"""In an event's data: the id of the decision that it was sent with."""


class RunLog:
    """A run's log, as it was read once. A reading that follows on from it shares its events."""

    def __init__(self, events: Iterable[Event], after: "RunLog | None" = None) -> None:
        self.events: list[Event] = list(after.events) if after else []
        """Without those that a worker stored after it had lost the run, unless they are about a call."""
        self._by_type: dict[str, list[Event]] = (
            {kind: list(each) for kind, each in after._by_type.items()} if after else {}
        )
        self._ids: set[str] = set(after._ids) if after else set()
        self._last: Event | None = after._last if after else None
        self._spare: SpareReplica = after._spare if after else SpareReplica()
        for event in events:
            if event.erased:
                raise Refused("not_found", f"run {event.run_id} was erased, so it has no transcript")
            self._last = event
            if not event.late or event.tool_call_id:
                self.events.append(event)
                self._by_type.setdefault(event.type, []).append(event)
                self._ids.add(event.id)
        self.seq = self._last.seq if self._last else 0
        self.message = self.newest("user")
        """The user's newest message."""

    @classmethod
    def read(cls, store: RunStore, run_id: str, known: "RunLog | None" = None) -> "RunLog":
        """Of a `known` log, only what has been added since is read."""
        if known and not known.seq:
            return cls(store.events(run_id, exact=True), known)
        if known and (last := known._last):
            # Its last event comes again, to show that this is still the same run.
            events = list(store.events(run_id, after_seq=last.seq - 1, exact=True))
            if events[:1] == [last] and not any(each.type == "run.erased" for each in events):
                return cls(events[1:], known)
        return cls(store.events(run_id, exact=True))

    @cached_property
    def turns(self) -> list[Message | Reply]:
        """The conversation, in no provider's form."""
        return history_of(self.events).turns

    @cached_property
    def replies(self) -> list[Reply]:
        return [turn for turn in self.turns if isinstance(turn, Reply)]

    @cached_property
    def answers(self) -> dict[tuple[int | None, str], Answer]:
        """By step and id, what the model is told of each call."""
        return {(reply.step, call.id): call.answer for reply in self.replies for call in reply.calls}

    @property
    def earlier(self) -> list[Any]:
        """The `earlier` of the invocation that started the run."""
        return next((each.data.get("items", []) for each in self.of_type(EARLIER)), [])

    @property
    def is_completed(self) -> bool:
        return self.newest_seq("run.completed") > max(map(self.newest_seq, ("run.resumed", "message.added")))

    def of_type(self, kind: str, after_seq: int = 0) -> list[Event]:
        events = self._by_type.get(kind, [])
        return events[bisect_right(events, after_seq, key=lambda event: event.seq) :]

    def since(self, seq: int) -> list[Event]:
        return self.events[bisect_right(self.events, seq, key=lambda event: event.seq) :]

    def _has(self, seq: int, hash: str) -> bool:
        return any(event.hash == hash for event in self.since(seq - 1)[:1])

    def newest_seq(self, kind: str) -> int:
        """0 if there is no event of this type."""
        return self._by_type[kind][-1].seq if kind in self._by_type else 0

    def newest(self, role: str) -> Message | None:
        for each in reversed(self._by_type.get("message.added", ())):
            if each.data["role"] == role and not (each.late or each.facts.get("ignored")):
                return Message(role, each.data.get("content"), each.data.get("raw"))
        return None

    def may_hold(self, message: Any, message_id: str | None) -> bool:
        """False for a message that is surely new. Of the same words again, the store judges."""
        if message_id is not None:
            return message_id in self._ids
        return self.message is not None and json_safe(message) == self.message.content

    def sent(self, kind: str, after_seq: int = 0) -> list[Event]:
        """Without those that were sent with a decision which was not recorded."""
        counted = {None, *(event.id for event in self.of_type("decision.recorded"))}
        return [event for event in self.of_type(kind, after_seq) if event.data.get(WITH_DECISION) in counted]

    def step_meant_by(
        self, call_id: str, was_shown: Callable[[Reply, Call], bool] | None = None, *, advice: str = ""
    ) -> int | None:
        """The step of the call that a decision is about. None if the run has no such call.

        Providers reuse ids, so a decision that is sent again could reach a later call which nobody saw.
        `was_shown` tells whether a call is one that the person saw, and the oldest of those is meant. An id
        alone means its newest call, and is refused with `advice` if an older one was asked about too.
        """
        calls = [(reply, call) for reply in self.replies for call in reply.calls if call.id == call_id]
        if was_shown:
            return next((reply.step for reply, call in calls if was_shown(reply, call)), None)
        if not calls:
            return None
        newest = calls[-1][0].step
        for earlier in self.of_type("decision.recorded") + self.of_type("approval.requested"):
            if earlier.tool_call_id == call_id and earlier.step != newest:
                detail = f"steps {earlier.step} and {newest} both have a call {call_id}"
                raise Refused("invalid_request", f"{detail}: {advice or 'say which is meant'}")
        return newest

    def about(self, call_id: str, step: int | None) -> list[Event]:
        """The events of one call."""
        return [each for each in self.events if (each.step, each.tool_call_id) == (step, call_id)]

    def argument_changes(self, call_id: str, step: int | None) -> list[dict[str, Any]]:
        """Each form that a validator, a hook or a person gave the model's arguments, the oldest first."""
        events = _without_withdrawn_edits(self.about(call_id, step))
        return _arguments_in(events, ("approval.requested", "decision.recorded", "tool.started"))

    def edited_arguments(self, call_id: str, step: int | None) -> dict[str, Any] | None:
        """The arguments that a person gave a call. The framework is to take them for the model's."""
        if not any("edits" in each.facts for each in self.of_type("decision.recorded")):
            return None
        events = _without_withdrawn_edits(self.about(call_id, step))
        return next(reversed(_arguments_in(events, ("decision.recorded",))), None)

    def changed_arguments(self, call_id: str, step: int | None) -> dict[str, Any] | None:
        """The arguments that the log shows of a call, if they are not the model's."""
        return next(reversed(self.argument_changes(call_id, step)), None)

    def arguments_asked_again(self, call_id: str, step: int | None) -> dict[str, Any] | None:
        """The arguments that a person was asked about, after a decision on others."""
        since = dropwhile(lambda each: each.type != "decision.recorded", self.about(call_id, step))
        return next(reversed(_arguments_in(since, ("approval.requested",))), None)


def _without_withdrawn_edits(events: list[Event]) -> list[Event]:
    """Of one call. A withdrawal takes back all since the first edit, unless an attempt has used it."""
    kept: list[Event] = []
    for each in events:
        if each.type == "decision.withdrawn":
            before = list(takewhile(lambda one: "edits" not in one.facts, kept))
            kept = kept if any(one.type == "tool.started" for one in kept[len(before) :]) else before
        elif each.type != "decision.recorded" or "edits" in each.facts:
            kept.append(each)
    return kept


def _arguments_in(events: Iterable[Event], kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    named = (each.data.get("arguments") for each in events if each.type in kinds)
    return [as_object(each) for each in named if each is not None]
