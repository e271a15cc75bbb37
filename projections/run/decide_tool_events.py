"""Judges the events of a tool call, and finds the call and attempt that each one means."""

from typing import Any, TypeVar

from firstcause.eventstore import events as sent
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.own_events import WriteInherited, WriteInheritedData, WriteRepeatedData
from firstcause.eventstore.records import Record
from firstcause.eventstore.signals import Classification
from firstcause.projections.run import digests, repeats, rules, tool_names
from firstcause.projections.run.append_context import AppendContext, SameAs
from firstcause.projections.run.calls import Attempt, Call
from firstcause.projections.run.transitions import counts_as_failure, new_call

EXPIRED = "nobody decided it in time, so its approval expired"
ONLY_A_PERSON_ANSWERS = "a person supplies this tool's result"
"""The reason with which approval is requested for a tool that has no function."""

OfCall = TypeVar("OfCall", bound=sent.CallFacts)


class ToolEventDecider(AppendContext):
    def _place_call_event(self, record: Record[OfCall]) -> Call | None:
        call = self.state.find(record.tool_call_id, record.step)
        if call is not None:
            record.step, record.tool, record.facts["fp"] = call.step, call.tool, call.fingerprint
        return call

    def _note_limit(self, record: Record[Any]) -> None:
        """For an event that has a result. An observed run's model was sent its history by somebody else."""
        if self.state.guarded:
            record.note({"max_chars": self.state.spec(record.tool).get("max_result_chars")})

    def _name(
        self,
        data: sent.ToolStartedData | sent.ApprovalRequestedData | WriteInheritedData,
        record: Record[OfCall],
        call: Call | None,
        compared_as: str | None = None,
    ) -> Call:
        """The call as this event describes it: the known one, unless name or arguments are new."""
        tool = data.name or record.tool
        if call is not None and tool == call.tool and data.arguments is None:
            return call
        fingerprint, *by_key = self._fingerprints(tool, data.arguments)
        if call is not None and fingerprint == call.fingerprint:
            return call
        step = record.step = self.state.step if record.step is None else record.step
        facts: sent.CallFacts = record.facts
        record.tool, facts["fp"] = tool, fingerprint
        self._note_effects(facts, [tool])
        compared_as = compared_as or next(iter(by_key), None)
        if compared_as:
            facts["compared_as"] = compared_as
        key = (step, record.tool_call_id or "")
        named = new_call(self.state, key, tool, fingerprint, compared_as, record.seq)
        named.effect = facts.get("effects", {}).get(tool or "", named.effect)
        return named

    def _name_and_identity(
        self,
        data: sent.ToolStartedData | sent.ApprovalRequestedData,
        record: Record[OfCall],
        call: Call | None,
    ) -> tuple[Call, str]:
        compared_as = None
        if data.compared_as is not None:
            facts: sent.CallFacts = record.facts
            compared_as = facts["compared_as"] = self._compared_as(data.name or record.tool, data.compared_as)
        named = self._name(data, record, call, compared_as)
        return named, compared_as or named.identity

    def _identity_in_fork(self, named: Call, record: Record[OfCall]) -> str | None:
        """A copied call's identity is under the source's key, and equals that of no call which ran here."""
        if named.tool is None or named.named_seq >= self.state.fork_seq or "compared_as" in record.facts:
            return None
        return self._compared_as(named.tool, self.arguments_of(named))

    def _approval_requested(
        self, event: sent.ApprovalRequested, record: Record[sent.ApprovalRequested.Facts]
    ) -> SameAs | None:
        call = self._place_call_event(record)
        if call and call.inherited and call.answer_seq:
            return SameAs(call.answer_seq)
        if call is not None or event.data.name or self.state.guarded:
            named, identity = self._name_and_identity(event.data, record, call)
            in_fork = self._identity_in_fork(named, record)
            if in_fork and repeats.repeat_of_another(self.state, named, in_fork):
                identity = record.facts["compared_as"] = in_fork
            is_outdated = named.decision is not None and (
                (named.approves_edit and named.has_unused_approval)
                or (self.state.guarded and repeats.repeat_in(self.state, named, identity) is not None)
            )
            record.note({"anew": is_outdated})
        return None

    def _write_inherited(self, event: WriteInherited, record: Record[WriteInherited.Facts]) -> None:
        self._name(event.data, record, self._place_call_event(record))
        self._note_limit(record)

    def _decision_recorded(
        self, event: sent.DecisionRecorded, record: Record[sent.DecisionRecorded.Facts]
    ) -> SameAs | None:
        data, call = event.data, self._place_call_event(record)
        supplied = digests.digest(self.key, data.result) if data.decision == "supply" else None
        said = [data.actor, data.reason, *([] if data.arguments is None else [data.arguments])]
        approval = digests.digest(self.key, said) if data.decision == "approve" else None
        if data.decision == "supply" and "result" not in data.model_fields_set:
            raise Refused("invalid_event", "data.result: a decision to supply needs the result")
        if data.arguments is not None and data.decision != "approve":
            raise Refused("invalid_event", "data.arguments: only an approval can change them")
        is_expiry = (data.decision, data.reason) == ("reject", EXPIRED)
        edits = None if data.arguments is None else self._fingerprints(record.tool, data.arguments)
        if edits and call and edits[0] == call.fingerprint and not call.before_edit:
            edits = None
        if self.state.guarded:
            if call is None:
                raise rules.no_such_call(record.run_id, event.tool_call_id, event.step)
            if not is_expiry:
                rules.check_not_expired(call, record.recorded_at)
            if event.step is None and data.seen_seq is None:
                rules.check_names_one_call(self.state, call)
            is_other_edit = bool(edits and edits[0] != call.fingerprint)
            if is_other_edit:
                rules.check_editable(call)
            if not rules.is_new_decision(self.state, call, data.decision, supplied, approval, data.seen_seq):
                if is_other_edit or (call.approves_edit and not edits and data.decision == "approve"):
                    raise Refused("not_pending", f"{call} is already approved with other arguments")
                return SameAs(call.decision_seq)
            if approval and not is_other_edit:
                rules.check_knows_of_repeat(self.state, call, data, approval)
        record.note({"decision": data.decision, "supplied": supplied, "approval": approval})
        record.note({"edits": edits or [], "expired": is_expiry})
        if data.decision == "supply":
            self._note_limit(record)
        return None

    def _decision_withdrawn(
        self, event: sent.DecisionWithdrawn, record: Record[sent.DecisionWithdrawn.Facts]
    ) -> None:
        call = self._place_call_event(record)
        if not self.state.guarded:
            return
        if call is None:
            raise rules.no_such_call(record.run_id, event.tool_call_id, event.step)
        if event.step is None:
            rules.check_names_one_call(self.state, call)
        if call.can_withdraw is None:
            raise rules.nothing_to_withdraw(call)
        record.facts["of"] = call.can_withdraw

    def _tool_started(self, event: sent.ToolStarted, record: Record[sent.ToolStarted.Facts]) -> None:
        state, data = self.state, event.data
        known = self._place_call_event(record)
        started, identity = self._name_and_identity(data, record, known)
        call, in_fork = known or started, self._identity_in_fork(started, record)
        if state.guarded:
            rules.check_running(state, record.recorded_at)
            if started.tool is None:
                raise Refused(
                    "invalid_event", f"data.name: no model response named call {call.id}, so name it here"
                )
            if data.named_seq not in (None, call.named_seq):
                raise Refused("not_pending", f"the arguments of {call} have changed", {"renamed": True})
            rules.check_start(state, call, started, identity)
            if in_fork:
                rules.check_start(state, call, started, in_fork)
                record.facts["compared_as"] = in_fork
            if started.operation_id and data.operation_id not in (None, started.operation_id):
                raise Refused(
                    "invalid_event", f"data.operation_id: every attempt of {call} uses {call.operation_id}"
                )
        operation_id = (
            data.operation_id
            or started.operation_id
            or record.facts.get("operation_id")  # that of an earlier run's write, which a fork sends again
            or repeats.inherited_operation_id(state, started, identity)
            or digests.operation_id(self.key, started.step, started.id, started.fingerprint)
        )
        record.note({"attempt": call.newest_attempt + 1, "operation_id": operation_id})
        if self.epoch is not None and started.effect == "write":
            record.facts["epoch"] = self.epoch
        if state.guarded and (target := self._target_of(started, data)):
            record.facts["target"] = target

    def _target_of(self, call: Call, start: sent.ToolStartedData) -> str | None:
        """Equal for two calls that set the same thing, as when they differ only in `set_plan`'s `plan`."""
        setting = tool_names.setting_of(call.tool) if call.effect == "idempotent_write" else None
        if setting is None or self.state.spec(call.tool).get("writes"):
            return None
        given = start.arguments if start.compared_as is None else start.compared_as
        if given is None and call.named_seq <= self.state.seq:
            given = self.arguments_of(call)
        arguments = digests.key_arguments(given, None)
        if not isinstance(arguments, dict):
            return None
        values = {name: None for name in arguments if tool_names.holds_the_value(name, setting)}
        if len(values) != 1:  # of `email_address` and `address`, one may say whose is set
            return None
        return digests.call_fingerprint(self.key, call.tool, arguments | values)

    def _attempt(self, call: Call, given: int | None, record: Record[Any]) -> int:
        if given or not call.attempts:
            return given or 1
        if record.late:
            # A worker that lost the run cannot be speaking of its successor's attempt.
            return max((each.number for each in call.attempts if each.epoch <= (self.epoch or 0)), default=0)
        return call.newest_attempt

    def _tool_succeeded(
        self, event: sent.ToolSucceeded, record: Record[sent.ToolSucceeded.Facts]
    ) -> WriteRepeatedData | None:
        if (call := self._place_call_event(record)) is None:
            record.facts["no_call"] = True
            return None
        attempt = record.facts["attempt"] = self._attempt(call, event.data.attempt, record)
        self._note_limit(record)
        first_seq = repeats.earlier_effect(self.state, call, attempt)
        return WriteRepeatedData(first_seq=first_seq) if first_seq else None

    def _receipt_checked(self, event: sent.ReceiptChecked, record: Record[sent.ReceiptChecked.Facts]) -> None:
        data = event.data
        if call := self._place_call_event(record):
            attempt = record.facts["attempt"] = self._attempt(call, data.attempt, record)
            if data.outcome == "not_applied":
                self._check_has_ended(call, attempt)
            elif self.epoch is None:
                record.note({"sees_to_repeat": list(call.key) in self.state.repeated_writes})
        if data.outcome == "applied":
            self._note_limit(record)
        record.note({"outcome": data.outcome, "by_worker": self.epoch is not None})

    def _check_has_ended(self, call: Call, attempt: int) -> None:
        """That a write is not there proves nothing while it may be on its way. Only its worker can know."""
        state = self.state
        is_running = call.in_flight and call.attempts[-1] == Attempt(attempt, "open", state.epoch)
        if is_running and self.is_leased and self.epoch is None:
            raise Refused("run_held", f"{state.worker or 'a worker'} is still running call {call.id}")

    def _tool_failed(self, event: sent.ToolFailed, record: Record[sent.ToolFailed.Facts]) -> Classification:
        data, call = event.data, self._place_call_event(record)
        only_text = data.error.model_dump(exclude_none=True).keys() <= {"message"}
        # A tool that answered has a known outcome, unless its own status says otherwise, as a 504 does.
        has_status = data.error.code or data.error.http_status or data.error.grpc_status
        answered = not self.state.guarded and (only_text or (data.seen is not None and not has_status))
        if call is None:
            record.facts["no_call"] = True
            return self._classify(data.error, record, "write", "tool", answered=answered)
        if data.error.phase == "arguments" and not call.attempts:
            # A worker that lost the run checked a response that does not count.
            attempt = 0
            record.note({"ignored": record.late, "withdraws": not record.late})
        elif call.started_at is None and data.attempt is None:
            attempt = call.newest_attempt + 1  # this writer records no starts
        else:
            attempt = self._attempt(call, data.attempt, record)
            if call.effect != "read":
                self._check_has_ended(call, attempt)
        verdict = self._classify(
            data.error,
            record,
            call.effect,
            "tool",
            failures=max(call.failures + counts_as_failure(call, attempt), 1),
            operation_id=call.operation_id,
            tool=call.tool,
            answered=answered,
            whole_call=self.state.guarded,
        )
        unknown = verdict.outcome_unknown or verdict.action == "query_receipt"
        record.note({"attempt": attempt, "unknown": unknown, "max_attempts": verdict.max_attempts})
        record.note({"not_applied": verdict.not_applied})
        return verdict
