"""The events that are being made of a batch of spans."""

from typing import Any

from firstcause.api.importers.otlp import conventions
from firstcause.api.importers.otlp.batch import Batch
from firstcause.api.importers.otlp.notes import CallState, Known, Note, NotedCall
from firstcause.api.importers.otlp.spans import Span, moment
from firstcause.projections.drafts import present


class Draft:
    """Adds to `known` as it goes, so that one is spent if the events are then not stored."""

    def __init__(self, known: Known, batch: Batch) -> None:
        self.known = known
        self.batch = batch
        self.events: list[dict[str, Any]] = []
        self.taken: dict[str, tuple[Span, Note]] = {}
        self.turns = [
            s for s in batch.in_order if batch.roles[s.id] == "model" and s.id not in batch.wrappers
        ]
        self.rejected = {
            call_id
            for span in batch.in_order
            for call_id, _, decision in conventions.decisions_of(span)
            if decision["decision"] == "reject"
        }
        self.traced_calls = {conventions.call_of(s).id for s in batch.in_order if batch.roles[s.id] == "tool"}
        self.opened: dict[str, tuple[list[str], list[Any]]] = {}

    def emit(self, span: Span, suffix: str, type: str, time: int, data: Any, **envelope: Any) -> str:
        event_id = f"{span.id}.{suffix}"
        self.events.append(present(id=event_id, type=type, at=moment(time), data=data, **envelope))
        return event_id

    def note_call(self, note: Note, call: NotedCall, state: CallState) -> None:
        note.calls.append(call.model_copy(update={"state": state}))
        self.known.add_call(note.calls[-1])
