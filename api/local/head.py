"""What a change starts from: who makes it, and where the run stands."""

from dataclasses import dataclass, field
from typing import Any

from firstcause.eventstore.block_index import Firsts
from firstcause.eventstore.log import RunKey
from firstcause.projections.policy import Policy
from firstcause.projections.run.inheritance import Inheritance
from firstcause.projections.run.state import RunState
from firstcause.projections.snapshots import Connect, StoredCalls


@dataclass(frozen=True)
class Author:
    tenant: str
    name: str
    """Stored as `recorded_by`."""
    policy: Policy


@dataclass(slots=True)
class Head:
    """A run as of its newest event. A change alters it in place, so a change that fails throws it away."""

    run: RunKey
    state: RunState
    hash: bytes
    salt: bytes
    saved_seq: int
    columns: dict[str, Any]
    leased: bool
    needs_adoption: bool
    firsts: Firsts = field(default_factory=Firsts)
    inheritance: Inheritance | None = None

    def use_archive(self, connect: Connect) -> None:
        if self.saved_seq:
            self.state.calls.archive = StoredCalls(self.run, connect)
