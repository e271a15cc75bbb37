"""Reads a run's errors from its events, and finds out which were recovered.

Whether a call succeeded or is in doubt, and which error stopped the run, are read from the run's state.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

from firstcause.eventstore.catalog import ERRORS, is_newer
from firstcause.eventstore.records import COPIED, record_of
from firstcause.eventstore.signals import Action
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.failures import CallContent, Failure, data_of
from firstcause.projections.causes.identifiers import words
from firstcause.projections.run.evolve import counts, evolve, reports_success
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import HALTS
from firstcause.projections.secrets.redaction import redact_text

_ACTION_OF_CATEGORY: dict[str, Action] = {
    "input": "fix_argument",
    "context_length": "reduce_context",
    "permission": "request_access",
    "data": "try_other_source",
    "output": "regenerate_with_schema",
    "cancelled": "stop",
}
_REFUSED_AS_ASKED = ("declined", "conflict")
_MAX_MESSAGE = 2000


class ErrorHistory:
    """`failures` in log order, and `stop`: the error that the run stands stopped at, if any."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.events = [event for event in events if not is_newer(event.type, event.version)]
        self.newer_seqs = [event.seq for event in events if is_newer(event.type, event.version)]
        self.failures = classified(self.events)
        self.erasure: Event | None = None
        self._by_seq = {failure.seq: failure for failure in self.failures}
        self._calls: dict[tuple[int | None, str | None], CallContent] = {}
        self._tools: dict[str, dict[str, Any]] = {}
        self._state = RunState("")
        self._succeeded_calls: set[CallContent] = set()
        self._step: int | None = None
        self._turn = self._epoch = 0
        self._answered: set[int | None] = set()
        self._successes: Counter[Hashable] = Counter()
        self._accepted: set[str] = set()
        self._unread_successes: list[CallContent] = []
        self._awaiting: defaultdict[Hashable, list[Failure]] = defaultdict(list)
        self._correctable: dict[Hashable, dict[str | None, deque[Failure]]] = {}
        if self.failures:
            for event in self.events:
                evolve(self._state, record_of(event))
                self._read(event)
        has_stopped = self._state.phase in ("failed", "cancelled")
        self.stop = self._by_seq[self._state.stop_seq] if has_stopped else None

    def _read(self, event: Event) -> None:
        if event.type in ERRORS:
            if COPIED not in event.facts:
                self._failed(self._by_seq[event.seq])
            return
        facts = event.facts
        match event.type:
            case "run.started":
                self._tools.update(facts.get("tools") or {})
            case "run.resumed" | "run.reopened":
                self._tools.update(facts.get("tools") or {})
                self._epoch += 1
                self._recover("resume", event)
            case "run.erased":
                self._erased(event)
            case "model.requested":
                self._step, self._turn = event.step, self._turn + 1
            case "model.responded" if counts(event):
                self._responded(event)
            case "tool.started" | "approval.requested":
                self._call(event)
            case "tool.succeeded" | "receipt.checked" | "write.inherited" if reports_success(event):
                self._succeeded(event)
                if facts.get("sees_to_repeat"):
                    self._recover(("repeated", self._call(event)), event)
            case "decision.recorded" if "edits" in facts:
                self._call(event).arguments = data_of(event).get("arguments")
            case "decision.recorded" if facts.get("decision") == "supply":
                self._recover(self._call(event), event)
            case "error.reclassified" if facts.get("action") == "query_receipt":
                self._questioned(event)

    def _questioned(self, event: Event) -> None:
        """A doubt that a person raised stands until a receipt, whatever they make of the error later."""
        failure = self._by_seq.get(event.facts["error_seq"])
        call = self._state.find(event.tool_call_id, event.step)
        if failure and call and call.answer_seq == failure.seq and call.unsettled_attempt:
            failure.action, failure.outcome_unknown = "query_receipt", True

    def _recover(self, awaited: Hashable, event: Event) -> None:
        for failure in self._awaiting.pop(awaited, ()):
            failure.recovered_at = failure.recovered_at or event.seq

    def _call(self, event: Event) -> CallContent:
        call = self._calls.get((event.step, event.tool_call_id))
        if call is None:
            call = CallContent(event.tool, event.facts.get("fp"), event.seq, data_of(event).get("arguments"))
            self._calls[event.step, event.tool_call_id] = call
        return call

    def _responded(self, event: Event) -> None:
        self._step, self._turn = event.step, self._turn + 1
        self._answered.add(event.step)
        self._successes["model", event.provider] += 1
        self._recover(("step", event.step), event)
        self._recover("next response", event)
        written = {c["id"]: c.get("arguments") for c in reversed(data_of(event).get("tool_calls") or ())}
        for call_id, tool, fingerprint, *_ in event.facts.get("calls") or ():
            call = CallContent(tool, fingerprint, event.seq, written.get(call_id))
            self._calls.setdefault((event.step, call_id), call)

    def _succeeded(self, event: Event) -> None:
        call = self._call(event)
        self._successes[call.operation] += 1
        self._recover(call, event)
        self._recover(("arguments", call.fingerprint), event)
        if call in self._succeeded_calls:
            return
        self._succeeded_calls.add(call)
        self._unread_successes.append(call)
        if not (by_subject := self._correctable.get(call.operation)):
            return
        for subject in (None, *call.identifiers):
            # Only a call that was made after the error can be a correction of it.
            waiting = by_subject.get(subject)
            while waiting and waiting[0].seq < call.named_seq:
                failure = waiting.popleft()
                failure.recovered_at = failure.recovered_at or event.seq

    def _failed(self, failure: Failure) -> None:
        event = failure.event
        failure.turn, failure.epoch = self._turn, self._epoch
        if failure.step is None:
            failure.step = self._step
        if event.type == "tool.failed":
            self._tool_failed(failure, self._call(event))
        elif event.type == "write.repeated":
            self._awaiting["repeated", self._call(event)].append(failure)
        elif event.type == "model.failed":
            failure.successes = self._successes["model", event.provider]
            if event.step not in self._answered:
                self._awaiting["step", event.step].append(failure)
            elif event.late:
                failure.recovered_at = event.seq
            else:  # the response itself was unusable, and the next one takes its place
                self._awaiting["next response"].append(failure)
        elif event.late or (self._state.phase == "completed" and event.type == "run.cancelled"):
            # It stopped nothing: its worker had lost the run, or the run was over.
            failure.recovered_at = event.seq
        else:
            self._awaiting["resume"].append(failure)

    def _tool_failed(self, failure: Failure, call: CallContent) -> None:
        failure.call = call
        failure.successes = self._successes[call.operation]
        declared = self._tools.get(call.tool or "")
        failure.stops_run = (
            self._state.guarded if declared is None else declared.get("on_error") != "return-to-model"
        )
        # The state does not know a call that nothing named, such as one of a trace that has gaps.
        tracked = self._state.find(failure.event.tool_call_id, failure.event.step)
        if tracked.settled == "succeeded" if tracked else call in self._succeeded_calls:
            failure.recovered_at = failure.seq
            return
        self._awaiting[call].append(failure)
        if call.fingerprint:
            self._awaiting["arguments", call.fingerprint].append(failure)
        if failure.event.erased:
            return
        failure.suspects = self._suspects(failure, call)
        # Changing order A fails, and changing order B works: that is another job, not a correction.
        subject = next(iter(call.identifiers), None)
        if failure.on_its_values:
            if subject not in self._accepted or subject in failure.suspects:
                subject = None
        elif subject is None or failure.category not in _REFUSED_AS_ASKED:
            return
        if call.tool:
            self._correctable.setdefault(call.operation, {}).setdefault(subject, deque()).append(failure)

    def _suspects(self, failure: Failure, call: CallContent) -> list[str]:
        """Of the fields in question: the identifiers that the error names, else those that never worked."""
        while self._unread_successes:
            self._accepted.update(self._unread_successes.pop().identifiers)
        message = str(failure.signal.get("message") or "")[:_MAX_MESSAGE]
        said = words(message)
        named = [value for value in call.identifiers if value in said or (" " in value and value in message)]
        untried = [value for value in call.identifiers if value not in self._accepted]
        missing = list(call.identifiers) if failure.category == "data" else []
        suspects = named or [*call.blank_ids, *untried] or missing
        blamed = {name for field in failure.wrong_fields for name in re.split(r"[./\[\]]", field)}
        names = call.identifiers | call.blank_ids
        return [value for value in suspects if not blamed or names[value] in blamed]

    def _erased(self, event: Event) -> None:
        self.erasure = event
        for link in data_of(event).get("links") or ():
            failure = self._by_seq.get(link["seq"])
            if failure and link.get("recovered"):
                failure.recovered_at = failure.recovered_at or event.seq


def classified(events: Sequence[Event]) -> list[Failure]:
    """Each error with its newest classification, which decides what it can cause and what recovers it."""
    failures: dict[str | None, Failure] = {}
    for event in events:
        if event.type in ERRORS and COPIED not in event.facts:
            failures[event.id] = _failure(event)
        elif event.type == "error.classified" and (failure := failures.get(event.caused_by)):
            failure.category = event.category or failure.category
            failure.action = event.facts.get("action") or failure.action
            failure.location = event.facts.get("location")
            failure.outcome_unknown = bool(event.facts.get("outcome_unknown"))
            failure.message = data_of(event).get("safe_message") or ""
            failure.wrong_fields = data_of(event).get("fields") or []
            if not (failure.signal or failure.event.erased or event.erased):
                failure.message = _without_error(failure.event) or failure.message
        elif event.type == "error.reclassified" and (failure := failures.get(event.caused_by)):
            _reclassify(failure, event)
    return list(failures.values())


def _failure(event: Event) -> Failure:
    data = data_of(event)
    if event.type == "run.cancelled":
        message = "" if event.erased else _said("the run was cancelled", data.get("reason") or "user")
        return Failure(event, event.step, event.category or "cancelled", "stop", message=message)
    if event.type == "write.repeated":
        first = event.facts["data"]["first_seq"]
        message = f"this write had already succeeded at #{first}, so it took effect twice"
        if fork := event.facts["data"].get("first_run_id"):
            message = f"this write landed late, and run {fork} has sent it too, at #{first}"
        message += ": undo one at the service"
        return Failure(event, event.step, event.category or "conflict", "human", message=message)
    if event.type == "run.halted":
        message = f"{HALTS[event.facts['reason']]}, so a person must reopen the run"
        return Failure(event, event.step, event.category or "quota", "human", message=message)
    if event.type == "resume.refused":
        calls = ", ".join(call["tool_call_id"] for call in (data.get("calls") or ())[:10])
        message = _said("resume was refused, as calls lack a decision", calls)
        return Failure(event, event.step, event.category or "permission", "human", message=message)
    return Failure(event, event.step, event.category or "unknown", "human")


def _without_error(event: Event) -> str | None:
    if why := data_of(event).get("stop_reason"):
        return _said("the run failed", why)
    return "the run failed, and recorded no error or reason" if event.type == "run.failed" else None


def _said(what: str, detail: str) -> str:
    return f"{what}: {redact_text(detail)[:300]}"


def _reclassify(failure: Failure, event: Event) -> None:
    category = event.category or failure.category
    changed = category != failure.category
    if not failure.outcome_unknown:  # only a receipt settles that
        usual = _ACTION_OF_CATEGORY.get(category, "human") if changed else failure.action
        failure.action = event.facts.get("action") or usual
    failure.category = category
    failure.located_by_person = bool(event.facts.get("location"))
    if changed or failure.located_by_person:
        failure.location = event.facts.get("location")
