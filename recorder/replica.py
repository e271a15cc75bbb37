"""A worker's own fold of its run, so that a step that goes well reads nothing from the store."""

import sys

from firstcause.eventstore.records import record_of
from firstcause.eventstore.stored import Event
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.state import RunState
from firstcause.projections.transcripts import GrowingTranscript

_NAMING = ("model.responded", "approval.requested", "decision.recorded")


class Replica:
    """It may lack what others have appended since. That is safe, as the store judges every intent."""

    def __init__(self, run_id: str) -> None:
        self.state = RunState(run_id)
        self.transcript = GrowingTranscript(self.state)
        self.naming: dict[int, Event] = {}
        """By seq, the events that hold the arguments of the newest step's calls."""
        self.request: Event | None = None
        """The newest."""
        self.response_seqs: list[int] = []
        self.types: list[str] = []
        """Of each event, in order."""
        self.hash = ""
        """Of the last event."""
        self.is_behind = True
        """The store is known to have more."""

    def add(self, event: Event) -> None:
        if event.seq != self.state.seq + 1:
            self.is_behind = self.is_behind or event.seq > self.state.seq
            return
        self.transcript.conversation.add(event)
        evolve(self.state, record_of(event))
        self.types.append(sys.intern(event.type))
        self.hash = event.hash
        if event.type == "model.requested":
            self.request = event
        if event.type == "model.responded":
            self.response_seqs.append(event.seq)
            self.naming.clear()
        if event.type in _NAMING:
            self.naming[event.seq] = event
