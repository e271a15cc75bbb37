"""A run shares the cancellation and the deadline of the runs above it."""

from collections.abc import Iterator
from datetime import UTC, datetime

from firstcause.api.store import Store, runs_below
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present
from firstcause.projections.run.evolve import cancellation_stands
from firstcause.projections.run.views import RunSummary


def cancel_below(store: Store, cancelled: Event) -> None:
    """Passes a cancellation on to the runs below, which go on again when its own run does."""
    if cancelled.late or cancelled.facts.get("with_parent"):
        return
    run = store.run(cancelled.run_id)
    if run.mode != "guarded" or run.status not in ("cancelled", "completed"):  # a resend, after a reopening
        return
    reason, actor = cancelled.data.get("reason", "user"), cancelled.data.get("actor")
    stands = cancellation_stands(reason, actor)
    for child in runs_below(store, run.run_id):
        was_interrupted = child.status == "cancelled" and not store.state(child.run_id).cancellation
        if child.status in ("running", "waiting") or (stands and was_interrupted):
            _cancel_with_parent(store, child.run_id, reason, actor)


def follow_ancestors(store: Store, run_id: str) -> datetime | None:
    """Cancels a run that a stop above it has not reached. Returns the next deadline of the runs above it."""
    deadlines = []
    for ancestor in _runs_above(store, run_id):
        state = store.state(ancestor.run_id)
        if state.cancellation:
            [cancelled] = store.events(ancestor.run_id, type="run.cancelled", last=1, exact=True)
            _stop_unless_let_go_on(store, run_id, cancelled.recorded_at, state.stop_reason, cancelled.actor)
        elif state.deadline and state.status != "completed":
            if state.deadline > datetime.now(UTC):
                deadlines.append(state.deadline)
            else:
                _stop_unless_let_go_on(store, run_id, state.deadline, "deadline", None)
    return min(deadlines, default=None)


def taken_at(store: Store, run_id: str) -> datetime:
    """When a worker last took the run."""
    newest = next(store.events(run_id, type="run.resumed", last=1), None)
    return (newest or next(store.events(run_id, type="run.started", last=1))).recorded_at


def has_progressed_below(store: Store, run_id: str) -> bool:
    """Whether a run below it has come any further since it was last taken."""
    since = taken_at(store, run_id)
    return any(
        event.recorded_at > since
        for child in runs_below(store, run_id)
        if child.updated_at > since
        for kind in ("model.responded", "tool.succeeded")
        for event in store.events(child.run_id, type=kind, last=1)
    )


def _stop_unless_let_go_on(
    store: Store, run_id: str, stopped_at: datetime, reason: str | None, actor: str | None
) -> None:
    state = store.state(run_id)
    if state.cancellation or state.erased or state.status == "completed":
        return
    for kind in ("run.started", "run.resumed", "run.reopened", "message.added"):
        if any(event.recorded_at > stopped_at for event in store.events(run_id, type=kind, last=1)):
            return
    _cancel_with_parent(store, run_id, reason, actor)


def _cancel_with_parent(store: Store, run_id: str, reason: str | None, actor: str | None) -> None:
    data = present(reason=reason, actor=actor, with_parent=True)
    store.append(run_id, [{"type": "run.cancelled", "data": data}])


def _runs_above(store: Store, run_id: str) -> Iterator[RunSummary]:
    run, seen = store.run(run_id), {run_id}
    while run.parent and run.parent.run_id not in seen:
        try:
            run = store.run(run.parent.run_id)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return
        seen.add(run.run_id)
        yield run
