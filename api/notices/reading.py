"""Reads a run as it stands now, and makes the notices that it calls for."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from firstcause.api import narration
from firstcause.api.notices.arguments import masked_and_cut
from firstcause.api.notices.notice import Cause, Details, Notice, NoticeType, notice_id
from firstcause.api.store import Store, runs_below
from firstcause.api.web import links
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.views import Causes, ExplainedError
from firstcause.projections.run.views import HALTS, CallState

PATIENCE = timedelta(minutes=5)
"""How long a write may stay unsettled where no lease tells whether anyone is still seeing to it."""
_TEXT_CHARS = 400


class RunReader:
    def __init__(self, store: Store, run_id: str, console: str | None) -> None:
        self._store, self._run_id, self._console = store, run_id, console
        self.run = store.run(run_id)
        self.may_change_silently = False
        """`needs` met what will need a person once time passes or a lease ends, which no event marks."""

    @property
    def is_whole_agent(self) -> bool:
        """Its failure stops an agent. That of a proxied call goes to an agent elsewhere, which goes on."""
        return self.run.mode == "guarded" and self._store.state(self._run_id).for_workers

    def needs(self) -> Iterator[Notice]:
        """Lazy: each call is read when its turn comes, so one that was answered meanwhile is passed over."""
        if not self._is_open_to_people():
            return
        self._state = self._store.state(self._run_id)
        asked = ("await_decision", "query_receipt")
        calls = [(each.tool_call_id, each.step) for each in self._state.repeated_writes]
        calls += [
            (each.tool_call_id, each.step)
            for each in self._state.next
            if each.tool_call_id and each.action in asked
        ]
        if notice := self._about_halt() or (None if calls else self._about_parking()):
            yield notice
        for call_id, step in calls:
            self._refresh()
            if not self._is_open_to_people():
                return
            if notice := self._about_call(self._store.call(self._run_id, call_id, step)):
                yield notice

    def failure(self, seq: int) -> Notice | None:
        """For the `run.failed` event at `seq`, even if the run has gone on since."""
        # It fails nothing if it only echoes a cancellation, or came from a worker that had lost the run.
        event = self._at(seq)
        if event.late or self._store.state(self._run_id, at_seq=seq).status != "failed":
            return None
        causes = self._store.causes(self._run_id)
        # The first cause explains how the run stands now. If it has gone on, this error's own root is meant.
        own = _error(causes, event.id)
        has_gone_on = own is None or own.recovered
        first = _error(causes, None if has_gone_on else causes.first_cause) or _root(causes, event)
        return self._run_notice("run.failed", event, event.data.get("stop_reason"), first)

    def _is_open_to_people(self) -> bool:
        return self.run.mode == "guarded" and not (self.run.erased or self.run.needs_adoption)

    def _refresh(self) -> None:
        self.run = self._store.run(self._run_id)
        if self.run.seq != self._state.seq:
            self._state = self._store.state(self._run_id)

    def _about_halt(self) -> Notice | None:
        reason = self._state.halted
        if reason is None or self._state.cancellation or not (halt := self._newest("run.halted")):
            return None
        root = _root(self._store.causes(self._run_id), halt)
        return self._run_notice(
            "run.halted", halt, HALTS[reason], root if root and root.seq != halt.seq else None
        )

    def _about_parking(self) -> Notice | None:
        """For a run that waits for a person, and has no call to decide or settle."""
        if self._state.status != "running" or not self._state.needs_person:
            return None
        # A parent waits for what its child waits for, and the child's notice tells of that.
        if any(child.needs_person for child in runs_below(self._store, self._run_id)):
            return None
        parked = self._newest("run.parked")
        reason = "; ".join(map(narration.next_words, self._state.next))
        return self._run_notice("run.parked", parked, reason) if parked else None

    def _about_call(self, call: CallState) -> Notice | None:
        where = {"step": call.step, "tool_call_id": call.tool_call_id}
        if call.repeated:
            return self._call_notice("write.repeated", call, self._newest("write.repeated", **where))
        is_too_late = self._state.cancellation or narration.has_expired(call)
        if call.action == "await_decision" and not is_too_late:
            # A call waits a second time only after a decision, whatever then took that decision away.
            decided = self._newest("decision.recorded", **where)
            asked = self._newest("approval.requested", **where)
            withdrawn = decided and self._newest("decision.withdrawn", **where)
            since = max(decided, asked, withdrawn, key=_seq)
            reason = call.repeats or (asked and asked.data.get("reason"))
            return self._call_notice("call.waiting", call, since, _seq(decided), reason=reason)
        if call.action != "query_receipt":
            return None
        if self._is_being_seen_to(call):
            self.may_change_silently = True
            return None
        checked = self._newest("receipt.checked", **where)
        reason = "It was started, and no result was recorded."
        if not call.in_flight and (failed := self._newest("tool.failed", **where)):
            reason = narration.summary(failed, _TEXT_CHARS)
        started = self._newest("tool.started", **where)
        doubt = (call.unsettled_attempt, _seq(checked))
        return self._call_notice("write.unknown", call, started, *doubt, reason=reason)

    def _is_being_seen_to(self, call: CallState) -> bool:
        """Whether a worker may yet settle this write of unknown outcome."""
        run = self.run
        if (call.started_epoch or 0) > run.epoch:  # it began after the run was read
            return True
        if narration.is_being_run(call, run):
            return True
        has_no_lease = run.epoch == 0 and call.in_flight
        due = run.updated_at if run.held or has_no_lease else self._parked_until()
        return due is not None and datetime.now(UTC) < due + PATIENCE

    def _parked_until(self) -> datetime | None:
        """When a worker means to come back, if it let go only to wait, as for a receipt to settle."""
        parked = self._newest("run.parked")
        if parked is None or parked.facts.get("for_person") or parked.seq < _seq(self._newest("run.resumed")):
            return None
        return self._state.ready_at

    def _call_notice(
        self,
        kind: NoticeType,
        call: CallState,
        since: Event | None,
        *occasion: int | None,
        reason: Any = None,
    ) -> Notice:
        """`occasion` tells this need from an earlier one of the same call."""
        named = self._at(call.named_seq)
        return self._notice(
            notice_id(kind, named, call.tool_call_id, *occasion),
            kind,
            since or named,
            links.url("call", run=self._run_id, step=call.step, call=call.tool_call_id),
            reason,
            operation_id=call.operation_id,
            expires_at=call.expires_at,
            **self._call_details(call, named),
        )

    def _call_details(self, call: CallState, named: Event) -> dict[str, Any]:
        arguments, cut = masked_and_cut(narration.arguments_of(named, call.tool_call_id))
        where = {"step": call.step, "tool_call_id": call.tool_call_id, "tool": call.tool}
        return {**where, "arguments": arguments, "arguments_cut": cut}

    def _run_notice(
        self, kind: NoticeType, event: Event, reason: Any, first: ExplainedError | None = None
    ) -> Notice:
        details: dict[str, Any] = {}
        if first:
            details["first_cause"] = self._cause(first)
            if first.tool_call_id is not None:
                details |= self._failed_call(first.tool_call_id, first.step)
        return self._notice(
            notice_id(kind, event), kind, event, links.run_url(self._run_id), reason, **details
        )

    def _failed_call(self, call_id: str, step: int | None) -> dict[str, Any]:
        try:
            call = self._store.call(self._run_id, call_id, step)
        except Refused as refusal:
            if refusal.code != "not_found":  # a trace may hold the failure of a call that it never named
                raise
            return {}
        return self._call_details(call, self._at(call.named_seq))

    def _cause(self, error: ExplainedError) -> Cause:
        run_id = self._run_id
        if (origin := error.origin) and (below := _error(self._store.causes(origin.run_id), origin.event_id)):
            run_id, error = origin.run_id, below
        return Cause(
            run_id=run_id,
            seq=error.seq,
            title=narration.error_title(error),
            tool=error.tool,
            category=error.category,
            message=narration.brief(error.safe_message, _TEXT_CHARS),
            advice=narration.advice(error.action),
        )

    def _notice(self, id: str, kind: NoticeType, since: Event, page: str, reason: Any, **more: Any) -> Notice:
        details = Details(
            run_id=self._run_id,
            agent=self.run.agent,
            status=self.run.status,
            reason=narration.brief(reason, _TEXT_CHARS) or None,
            link=self._console and self._console + page,
            **more,
        )
        return Notice(id=id, type=kind, timestamp=since.recorded_at, data=details)

    def _at(self, seq: int) -> Event:
        return self._store.event_page(EventQuery(run_id=self._run_id, after_seq=seq - 1), limit=1).items[0]

    def _newest(self, kind: str, **where: Any) -> Event | None:
        found = self._store.event_page(EventQuery(run_id=self._run_id, type=kind, last=1, **where)).items
        return found[0] if found else None


def _seq(event: Event | None) -> int:
    return event.seq if event else 0


def _error(causes: Causes, event_id: str | None) -> ExplainedError | None:
    return next((error for error in causes.errors if error.event_id == event_id), None)


def _root(causes: Causes, event: Event) -> ExplainedError | None:
    own = _error(causes, event.id)
    return own and _error(causes, own.root)
