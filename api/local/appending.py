"""Appending to a run."""

from dataclasses import dataclass

from firstcause.api.drafts import Batch, Draft, check_name, draft_all
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change
from firstcause.api.local.head import Author
from firstcause.api.local.writer import Writer
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event


@dataclass(slots=True)
class Append:
    """A checked batch whose events have their ids, so trying it a second time cannot double it."""

    writer: Writer
    author: Author
    run_id: str
    drafts: list[Draft]
    expected_seq: int | None
    epoch: int | None
    observed: bool = False

    def __post_init__(self) -> None:
        check_name("run_id", self.run_id)
        for name, number in (("expected_seq", self.expected_seq), ("epoch", self.epoch)):
            if number is not None and type(number) is not int:
                raise Refused("invalid_request", f"{name}: expected a whole number")

    def make(self, change: Change) -> list[Event]:
        state = change.state
        if self.observed and (state.mode if state.seq else self.drafts[0].event.data.mode) != "observed":
            raise Refused(
                "forbidden", f"run {self.run_id} is guarded, and imports and telemetry never write to one"
            )
        return change.append(self.drafts, self.expected_seq, self.epoch)

    def commit(self) -> list[Event]:
        if not self.drafts:
            return []
        starts = self.drafts[0].event.type == "run.started"
        stored = None if starts else self.writer.try_unlocked(self.author, self.run_id, self.make)
        if stored is not None:
            return stored
        with self.writer.locked(self.author, self.run_id, create=starts) as locked:
            locked.change.look_up([draft.event.id for draft in self.drafts])
            return self.make(locked.change)


class Appending(LocalBase):
    def append(
        self, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        return Append(self.writer, self.author, run_id, draft_all(events), expected_seq, epoch).commit()

    def observe(self, run_id: str, events: Batch, expected_seq: int | None = None) -> list[Event]:
        drafts = draft_all(events)
        return Append(self.writer, self.author, run_id, drafts, expected_seq, None, observed=True).commit()
