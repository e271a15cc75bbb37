"""A person's word on whether a write took effect, and the attempt that it belongs to."""

from functools import partial
from itertools import product
from typing import Any, Literal

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.run import rules
from firstcause.projections.run.views import CallState
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.store import RunStore

Outcome = Literal["applied", "not_applied"]


def record_receipt(
    store: RunStore,
    run_id: str,
    tool_call_id: str,
    outcome: Outcome,
    step: int | None,
    attempt: int | None,
    details: dict[str, Any],
) -> Event:
    while True:
        run, call = store.run(run_id), store.call(run_id, tool_call_id, step)
        _check_is_no_resend(store, run_id, call, step, attempt)
        if outcome == "not_applied":
            _check_was_not_overruled(store, run_id, call, details)
        is_open = call.action == "query_receipt" or call.unsettled_attempt or call.refused_attempt
        if not (is_open or (call.repeated and outcome == "applied")):
            raise Refused("not_pending", f"the outcome of call {tool_call_id} is known")
        open_attempt = call.unsettled_attempt or call.attempts
        if attempt not in (None, open_attempt):
            raise Refused("not_pending", f"call {tool_call_id} has gone on to attempt {open_attempt}")
        data = {"outcome": outcome, "attempt": open_attempt, **details}
        event = {"type": "receipt.checked", "tool_call_id": tool_call_id, "step": call.step, "data": data}
        try:
            return store.append(run_id, [event], expected_seq=run.seq)[0]
        except Refused as refusal:
            if refusal.code != "seq_conflict":
                raise


def _check_was_not_overruled(store: RunStore, run_id: str, call: CallState, details: dict[str, Any]) -> None:
    """The same receipt again, after somebody else has withdrawn it, may be a late resend."""
    about = partial(store.events, run_id, call.step, call.tool_call_id, last=1)
    for withdrawal, receipt in product(about(type="decision.withdrawn"), about(type="receipt.checked")):
        is_same = all(receipt.data.get(name) == mask(details.get(name)) for name in ("actor", "reason"))
        if is_same and withdrawal.seq > receipt.seq and withdrawal.actor != receipt.actor:
            detail = f"somebody withdrew this same receipt of call {call.tool_call_id}"
            raise Refused("not_pending", f"{detail}: if it is right after all, give a new reason")


def _check_is_no_resend(
    store: RunStore, run_id: str, call: CallState, step: int | None, attempt: int | None
) -> None:
    """A receipt that comes twice must not reach a later call or attempt, which nobody looked up."""
    call_id, open_attempt = call.tool_call_id, call.unsettled_attempt
    for earlier in store.events(run_id, step, call_id, type="receipt.checked"):
        if earlier.step != call.step:
            raise rules.step_needed(call_id, earlier.step, call.step)
        is_later = (open_attempt or call.refused_attempt or 0) > earlier.facts.get("attempt", 0)
        if attempt is None and is_later and not earlier.facts.get("by_worker"):
            detail = f"an earlier attempt of call {call_id} has its receipt: give this one's `attempt`"
            raise Refused("invalid_request", f"{detail}, {call.attempts}")
