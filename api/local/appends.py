"""Appending to a run."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change
from firstcause.api.local.children import cancel_below
from firstcause.api.local.head import Author
from firstcause.api.local.writer import Writer
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import RunHalted, RunHaltedData, ToolStarted
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch, Draft, check_name, draft_all
from firstcause.projections.run import rules
from firstcause.projections.run.state import RunState
from firstcause.recorder.store import AppendRequest

_BEGIN_IT = ": a run begins with run.started"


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

    def check_mode(self, state: RunState) -> None:
        if self.observed and (state.mode if state.seq else self.drafts[0].event.data.mode) != "observed":
            raise Refused(
                "forbidden", f"run {self.run_id} is guarded, and imports and telemetry never write to one"
            )

    def make(self, change: Change) -> list[Event]:
        self.check_mode(change.state)
        return change.append(self.drafts, self.expected_seq, self.epoch)

    def look_up_and_make(self, change: Change) -> list[Event]:
        change.look_up([draft.event.id for draft in self.drafts])
        return self.make(change)

    @property
    def starts_run(self) -> bool:
        return self.drafts[0].event.type == "run.started"

    @property
    def cancels_run(self) -> bool:
        return any(draft.event.type == "run.cancelled" for draft in self.drafts)

    def commit(self) -> list[Event]:
        if not self.drafts:
            return []
        starts = self.starts_run
        stored = None if starts else self.writer.try_unlocked(self.author, self.run_id, self.make)
        if stored is not None:
            return stored
        with self.writer.locked(self.author, self.run_id, create=starts, if_missing=_BEGIN_IT) as locked:
            return self.look_up_and_make(locked.change)


def append(
    store: LocalBase, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
) -> list[Event]:
    return commit(store, Append(store.writer, store.author, run_id, draft_all(events), expected_seq, epoch))


def try_appends(store: LocalBase, requests: Sequence[AppendRequest]) -> list[list[Event] | None]:
    pending: dict[int, Append] = {}
    for place, (run_id, events, expected_seq, epoch) in enumerate(requests):
        with suppress(Refused):  # `append` says why
            pending[place] = Append(
                store.writer, store.author, run_id, draft_all(events), expected_seq, epoch
            )
    stored = dict(zip(pending, commit_together(store.writer, list(pending.values())), strict=True))
    return [stored.get(place) for place in range(len(requests))]


def commit_together(writer: Writer, appends: Sequence[Append]) -> list[list[Event] | None]:
    """None for each that needs a `commit` of its own. A cancellation does, to reach the runs below."""
    changes = [(each.author, each.run_id, each.make) for each in appends if not each.cancels_run]
    stored = iter(writer.try_together(changes))
    return [None if each.cancels_run else next(stored) for each in appends]


def commit(store: LocalBase, pending: Append) -> list[Event]:
    """Also passes a cancellation on to the runs below, and halts a run whose budget is spent."""
    try:
        stored = pending.commit()
    except Refused as refusal:
        # A writer that named a seq comes again without, once its other events are stored.
        if "halted" in refusal.data and pending.expected_seq is None:
            with store.writer.locked(store.author, refusal.data["run_id"]) as locked:
                if not locked.change.state.halted:
                    locked.change.append_own(RunHalted(data=RunHaltedData(reason=refusal.data["halted"])))
        if "earlier_write" in refusal.data and (pending.expected_seq is None or len(pending.drafts) == 1):
            _answer_instead(store, pending)
        raise
    for event in stored:
        if event.type == "run.cancelled":
            cancel_below(store, event)
    return stored


def _answer_instead(store: LocalBase, refused: Append) -> None:
    """In a transaction of its own, since a writer takes any start that is not refused as leave to act."""
    with store.writer.locked(store.author, refused.run_id) as locked:
        rules.check_epoch(locked.change.state, refused.epoch)
        for draft in refused.drafts:
            if isinstance(draft.event, ToolStarted):
                locked.change.answer_instead(draft.event)


def observe(store: LocalBase, run_id: str, events: Batch, expected_seq: int | None = None) -> list[Event]:
    drafts = draft_all(events)
    return Append(store.writer, store.author, run_id, drafts, expected_seq, None, observed=True).commit()


def observe_in_batches(
    store: LocalBase,
    run_id: str,
    batches: Iterable[list[Draft]],
    expected_seq: int | None,
    on_batch: Callable[[list[Event]], None],
) -> None:
    """One transaction, with one batch in memory at a time. Nothing is stored until this returns."""
    appends = (Append(store.writer, store.author, run_id, each, expected_seq, None, True) for each in batches)
    first = next(appends, None)
    if first is None:
        return
    with store.writer.locked(store.author, run_id, create=first.starts_run, if_missing=_BEGIN_IT) as locked:
        for append in itertools.chain([first], appends):
            change = Change(locked.change.head, store.author, locked.change.connect, held=locked.change.held)
            if change.state.seq > locked.row.seq:
                append.expected_seq = None
            on_batch(append.look_up_and_make(change))
            if commit := change.to_commit():
                store.writer.apply(locked.connection, change, commit)
