"""Whether approving a call would repeat a write. An approval lifts the guard, so the approver must know."""

from firstcause.api.local.store import LocalStore
from firstcause.projections.run.repeats import repeat_in
from firstcause.projections.run.views import CallState


def repeat_warning(store: LocalStore, run_id: str, call: CallState) -> str | None:
    if call.effect == "read":
        return None
    with (
        store.database.snapshot() as connection,
        store.writer.state_of(connection, store.run_row(connection, run_id)) as state,
    ):
        found = state.find(call.tool_call_id, call.step)
        repeat = repeat_in(state, found, found.identity) if found else None
    return repeat.reason if repeat else None
