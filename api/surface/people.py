"""What a person can tell a run. Each is one event, so a remote store needs nothing more for it."""

from datetime import datetime, timedelta
from typing import Any, Literal

from firstcause.api.surface.log import Log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Verdict
from firstcause.eventstore.signals import Action, Category, Location
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present
from firstcause.projections.run import rules
from firstcause.projections.run.views import CallState
from firstcause.recorder.children import cancel_children, runs_below
from firstcause.recorder.store import moment_of


class People(Log):
    def decide(
        self,
        run_id: str,
        tool_call_id: str,
        decision: Verdict,
        *,
        step: int | None = None,
        result: Any = None,
        actor: str | None = None,
        reason: str | None = None,
        seen_seq: int | None = None,
    ) -> Event:
        """Approves, rejects or answers one call. With `seen_seq`, only as the call stood at that event."""
        data = present(decision=decision, actor=actor, reason=reason, seen_seq=seen_seq, result=result)
        if decision == "supply":
            data["result"] = result
        return self._tell(run_id, "decision.recorded", data, tool_call_id=tool_call_id, step=step)

    def receipt(
        self,
        run_id: str,
        tool_call_id: str,
        outcome: Literal["applied", "not_applied"],
        *,
        step: int | None = None,
        attempt: int | None = None,
        result: Any = None,
        actor: str | None = None,
        reason: str | None = None,
    ) -> Event:
        """Settles a write of unknown outcome by what a person found at the service.

        `applied` for a write that took effect twice says that a person has seen to it.
        """
        while True:
            run, call = self.run(run_id), self.call(run_id, tool_call_id, step)
            self._check_is_no_resend(run_id, call, step, attempt)
            is_open = call.action == "query_receipt" or call.unsettled_attempt or call.refused_attempt
            if not (is_open or (call.repeated and outcome == "applied")):
                raise Refused("not_pending", f"the outcome of call {tool_call_id} is known")
            open_attempt = call.unsettled_attempt or call.attempts
            if attempt not in (None, open_attempt):
                raise Refused("not_pending", f"call {tool_call_id} has gone on to attempt {open_attempt}")
            data = present(outcome=outcome, attempt=open_attempt, result=result, actor=actor, reason=reason)
            event = {"type": "receipt.checked", "tool_call_id": tool_call_id, "step": call.step, "data": data}
            try:
                return self.append(run_id, [event], expected_seq=run.seq)[0]
            except Refused as refusal:
                if refusal.code != "seq_conflict":
                    raise

    def _check_is_no_resend(
        self, run_id: str, call: CallState, step: int | None, attempt: int | None
    ) -> None:
        """A receipt that comes twice must not reach a later call or attempt, which nobody looked up."""
        call_id, open_attempt = call.tool_call_id, call.unsettled_attempt
        for earlier in self.events(run_id, step, call_id, type="receipt.checked"):
            if earlier.step != call.step:
                raise rules.step_needed(call_id, earlier.step, call.step)
            is_later = (open_attempt or call.refused_attempt or 0) > earlier.facts.get("attempt", 0)
            if attempt is None and is_later and not earlier.facts.get("by_worker"):
                detail = f"an earlier attempt of call {call_id} has its receipt: give this one's `attempt`"
                raise Refused("invalid_request", f"{detail}, {call.attempts}")

    def cancel(self, run_id: str, reason: str = "user", *, actor: str | None = None) -> Event:
        """Stops the run and the open runs below it, and voids the approvals that no attempt has used."""
        cancelled = self._tell(run_id, "run.cancelled", present(reason=reason, actor=actor))
        cancel_children(self, run_id, reason, actor)
        return cancelled

    def reopen(
        self,
        run_id: str,
        *,
        actor: str | None = None,
        reason: str | None = None,
        deadline: datetime | timedelta | str | None = None,
    ) -> Event:
        """Lets a cancelled or failed run go on, and the runs that were cancelled with it. It runs nothing."""
        said = present(actor=actor, reason=reason)
        reopened = self._tell(run_id, "run.reopened", said | present(deadline=moment_of(deadline)))
        for child in runs_below(self, run_id):
            if not child.erased and self.state(child.run_id).cancellation == "with_parent":
                self._tell(child.run_id, "run.reopened", said)
        return reopened

    def reclassify(
        self,
        run_id: str,
        event_id: str,
        category: Category,
        *,
        action: Action | None = None,
        location: Location | None = None,
        actor: str | None = None,
        reason: str | None = None,
    ) -> Event:
        """Corrects an error's classification. It never settles an unknown outcome."""
        data = present(category=category, action=action, location=location, actor=actor, reason=reason)
        return self._tell(run_id, "error.reclassified", data, caused_by=event_id)

    def _tell(self, run_id: str, kind: str, data: dict[str, Any], **envelope: Any) -> Event:
        return self.append(run_id, [{"type": kind, "data": data, **envelope}])[0]
