"""What a person can tell a run. Each is one event, so a remote store needs nothing more for it."""

from typing import Any, Literal

from firstcause.api.drafts import present
from firstcause.api.surface.log import Log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Verdict
from firstcause.eventstore.signals import Action, Category, Location
from firstcause.eventstore.stored import Event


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
        """Settles a write of unknown outcome by what a person found at the service."""
        while True:
            run, call = self.run(run_id), self.call(run_id, tool_call_id, step)
            if call.action != "query_receipt" and call.unsettled_attempt is None:
                raise Refused("not_pending", f"the outcome of call {tool_call_id} is known")
            open_attempt = call.unsettled_attempt or call.attempts
            if attempt not in (None, open_attempt):
                raise Refused("not_pending", f"call {tool_call_id} has gone on to attempt {open_attempt}")
            # "Not there" proves nothing while the request may be on its way.
            if outcome == "not_applied" and call.in_flight and run.held and call.started_epoch == run.epoch:
                raise Refused("run_held", f"{run.worker or 'a worker'} is still running call {tool_call_id}")
            data = present(outcome=outcome, attempt=open_attempt, result=result, actor=actor, reason=reason)
            event = {"type": "receipt.checked", "tool_call_id": tool_call_id, "step": call.step, "data": data}
            try:
                return self.append(run_id, [event], expected_seq=run.seq)[0]
            except Refused as refusal:
                if refusal.code != "seq_conflict":
                    raise

    def cancel(self, run_id: str, reason: str = "user", *, actor: str | None = None) -> Event:
        """Stops the run and the open runs below it. Their workers notice, and each can be resumed."""
        data = present(reason=reason, actor=actor)
        cancelled = self._tell(run_id, "run.cancelled", data)
        parents, seen = [run_id], {run_id}
        while parents:
            for child in self.runs(parent_id=parents.pop()):
                if (
                    child.run_id not in seen
                    and child.mode == "guarded"
                    and child.status in ("running", "waiting")
                ):
                    self._tell(child.run_id, "run.cancelled", data)
                    seen.add(child.run_id)
                    parents.append(child.run_id)
        return cancelled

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
