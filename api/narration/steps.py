"""A run's events by step, with all that belongs to one call together, in whatever order it was logged."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from firstcause.eventstore.catalog import is_newer
from firstcause.eventstore.stored import Event
from firstcause.projections.run.evolve import counts

# They are told within the call that goes on after them.
_OF_A_WORKER = ("run.parked", "run.woken", "run.resumed")
_NAMING = ("tool.started", "approval.requested", "write.inherited")


@dataclass(eq=False)
class CallStory:
    step: int | None
    id: str
    tool: str | None
    named_in: Event | None = None
    """The event that holds `arguments`, if it is among those given."""
    arguments: Any = None
    events: list[Event] = field(default_factory=list)
    is_passed_over: bool = False
    """Its response did not count, or an earlier call of that response has its id."""


@dataclass(eq=False)
class Passage:
    """The events of a step, or some that stand between two steps."""

    step: int | None
    first: Event
    items: list[Event | CallStory] = field(default_factory=list)

    @property
    def events(self) -> Iterator[Event]:
        for item in self.items:
            yield from item.events if isinstance(item, CallStory) else [item]


def passages(events: Iterable[Event], *, wait: float = math.inf) -> Iterator[Passage]:
    """A passage is given up `wait` events after its end. A later event of its calls starts a new story."""
    sorter = _Sorter()
    for event in events:
        sorter.add(event)
        while len(sorter.open) > 1 and event.seq - sorter.open[1].first.seq > wait:
            yield sorter.close_oldest()
    sorter.place_worker_events()
    yield from sorter.open


class _Sorter:
    def __init__(self) -> None:
        self.open: deque[Passage] = deque()
        self._calls: dict[tuple[int | None, str], CallStory] = {}
        self._of_a_worker: list[Event] = []

    def add(self, event: Event) -> None:
        if event.type in _OF_A_WORKER:
            self._of_a_worker.append(event)
            return
        call = self._call_of(event)
        if call is not None:
            call.events += self._of_a_worker
            self._of_a_worker = []
        self.place_worker_events()
        if call is None and event.tool_call_id and not event.type.startswith("x."):
            call = self._begin_call(event, event.tool_call_id, event.tool)
        if call is not None:
            call.events.append(event)
            if call.named_in is None and event.type in _NAMING and "arguments" in event.data:
                call.named_in, call.arguments = event, event.data["arguments"]
            return
        self._passage_of(event).items.append(event)
        if event.type == "model.responded" and not is_newer(event.type, event.version):
            self._name_calls(event)

    def place_worker_events(self) -> None:
        for event in self._of_a_worker:
            self._passage_of(event).items.append(event)
        self._of_a_worker = []

    def close_oldest(self) -> Passage:
        passage = self.open.popleft()
        for item in passage.items:
            if isinstance(item, CallStory) and not item.is_passed_over:
                del self._calls[item.step, item.id]
        return passage

    def _call_of(self, event: Event) -> CallStory | None:
        if event.tool_call_id is None:
            return None
        # The store does not fill in the step of a user's own event.
        is_unplaced = event.step is None and event.type.startswith("x.") and self.open
        return self._calls.get((self.open[-1].step if is_unplaced else event.step, event.tool_call_id))

    def _name_calls(self, response: Event) -> None:
        # What is left of an erased response is in its facts.
        erased = [{"id": call[0], "name": call[1]} for call in response.facts.get("calls", ())]
        for named in response.data.get("tool_calls") or erased:
            call = self._calls.get((response.step, named["id"]))
            if not counts(response) or (call and call.named_in is response):
                call = CallStory(response.step, named["id"], named["name"], is_passed_over=True)
                self._passage_of(response).items.append(call)
            # A tool may have started before its response was recorded.
            call = call or self._begin_call(response, named["id"], named["name"])
            call.named_in, call.arguments = response, named.get("arguments")

    def _begin_call(self, event: Event, call_id: str, tool: str | None) -> CallStory:
        call = self._calls[event.step, call_id] = CallStory(event.step, call_id, tool)
        self._passage_of(event).items.append(call)
        return call

    def _passage_of(self, event: Event) -> Passage:
        if not self.open or _begins_passage(event, self.open[-1]):
            self.open.append(Passage(event.step, event))
        return self.open[-1]


def _begins_passage(event: Event, passage: Passage) -> bool:
    if event.step is not None:
        return event.step != passage.step
    is_of_the_run = (
        event.type.startswith(("message.", "run.", "write.known")) and event.type not in _OF_A_WORKER
    )
    return passage.step is not None and is_of_the_run
