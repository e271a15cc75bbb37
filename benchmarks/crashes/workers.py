"""A `Worker` at one run, seen as the caller of a loop sees its run: as an output, or an exception."""

import time

import firstcause

_GLANCE_S = 0.003


class HasFailed(Exception):
    """`firstcause.Failed` is for the caller that met the error."""


def work_off(worker, run_id, wait_s=0):
    """Works until the run has its answer or needs a person. `wait_s` is for another worker's lease."""
    give_up_at = time.monotonic() + wait_s
    while True:
        worker.run(until_idle=True)
        try:
            return _output_of(worker.store.wait(run_id, timeout=0))
        except TimeoutError:
            if worker.store.run(run_id).held and time.monotonic() >= give_up_at:
                raise firstcause.Refused("run_held", "another worker has the run") from None
        time.sleep(_GLANCE_S)


def _output_of(state):
    if state.status == "completed":
        return state.output
    if state.status == "cancelled":
        raise firstcause.Cancelled(state.run_id, state.stop_reason)
    if state.status == "failed":
        raise HasFailed(f"run {state.run_id} has failed ({state.stop_reason})")
    if state.needs_person:
        waiting = [due for due in state.next if due.action in ("await_decision", "query_receipt")]
        raise firstcause.Paused(state.run_id, waiting, state.halted)
    raise RuntimeError(f"run {state.run_id} is {state.status}, and neither a worker nor a person is asked")


def end_the_lease(store, run_id):
    """Spares the wait until a dead worker's lease runs out."""
    try:
        store.heartbeat(run_id, store.run(run_id).epoch, 1e-6)
    except firstcause.Refused as refusal:
        if refusal.code != "not_found":
            raise
