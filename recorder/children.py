"""The runs below a run, which share its cancellation."""

from collections.abc import Iterator

from firstcause.projections.drafts import present
from firstcause.projections.run.evolve import cancellation_stands
from firstcause.projections.run.views import RunSummary
from firstcause.recorder.store import RunStore


def cancel_children(store: RunStore, run_id: str, reason: str, actor: str | None) -> None:
    """Passes a run's cancellation on to the runs below it, which go on again when it does."""
    stands = cancellation_stands(reason, actor)
    for child in runs_below(store, run_id):
        was_interrupted = child.status == "cancelled" and not store.state(child.run_id).cancellation
        if child.status in ("running", "waiting") or (stands and was_interrupted):
            data = present(reason=reason, actor=actor, with_parent=True)
            store.append(child.run_id, [{"type": "run.cancelled", "data": data}])


def runs_below(store: RunStore, run_id: str) -> Iterator[RunSummary]:
    parents, seen = [run_id], {run_id}
    while parents:
        for child in store.runs(parent_id=parents.pop()):
            if child.run_id not in seen and child.mode == "guarded":
                seen.add(child.run_id)
                parents.append(child.run_id)
                yield child
