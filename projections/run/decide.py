"""Judges a new event against the state, and notes in its envelope what `evolve` will need of its content."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from firstcause.eventstore import codec, own_events
from firstcause.eventstore import events as sent
from firstcause.eventstore.catalog import ERRORS, INTENTS, OWN_EVENTS
from firstcause.eventstore.clock import to_micros
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import Record
from firstcause.eventstore.signals import Classification, Effect, Signal
from firstcause.projections.prices import Tariff, cost_of, limits_of
from firstcause.projections.providers import count_usage
from firstcause.projections.providers.provider import Tokens
from firstcause.projections.run import rules
from firstcause.projections.run.append_context import SameAs
from firstcause.projections.run.decide_tool_events import ToolEventDecider
from firstcause.projections.run.digests import digest
from firstcause.projections.run.state import STRICTNESS
from firstcause.projections.secrets.redaction import redact_text

_FORMAT = 2
_MOST_QUEUED = 1000
# The envelope outlives an erasure, so only these reasons go there: even one word may be a name.
_REASONS = frozenset(
    """user deadline interrupt error completed continued tool_failed model_failed invalid_arguments max_steps
    forked stop end_turn stop_sequence tool_calls tool_use length max_tokens""".split()  # noqa: SIM905
)
NEWS_OF_A_WRITE = ("tool.succeeded", "tool.failed", "receipt.checked", "error.reclassified")
# What may still be said of a run whose place a fork has taken. A cancellation would stop nothing.
_AFTER_A_FORK = frozenset({*NEWS_OF_A_WRITE, "run.labelled", *OWN_EVENTS})

Outcome = Classification | own_events.WriteRepeatedData | SameAs | None


class Decider(ToolEventDecider):
    def decide(self, event: sent.NewEvent, record: Record) -> Outcome:
        """Fills in the record, or raises `Refused`. Leaves the state as it is."""
        state, kind, guarded = self.state, record.type, self.state.guarded
        if guarded and kind in INTENTS:
            rules.check_understood(state)
        record.late = guarded and state.seq > 0 and self.epoch not in (None, state.epoch)
        describe = _DESCRIBE.get(kind)
        if describe is None:
            return None
        if state.forked_to and guarded and not record.late and kind not in _AFTER_A_FORK:
            rules.check_not_forked(state)
        if actor := vars(event.data).get("actor"):
            record.actor = redact_text(actor)
        return describe(self, event, record)

    def _run_started(self, event: sent.RunStarted, record: Record[sent.RunStarted.Facts]) -> None:
        data = event.data
        if self.state.seq:
            raise Refused("invalid_event", f"run {record.run_id} has already started")
        record.note({"agent": data.agent, "mode": data.mode, "tools": self.stricter(data.tools)})
        record.note(
            {"deadline": _micros(data.deadline), "parent": data.parent.model_dump() if data.parent else None}
        )
        record.note({"format": data.mode == "guarded" and _FORMAT, "budget": limits_of(data.budget)})
        record.note({"not_for_workers": not data.for_workers, "own_instructions": data.own_instructions})
        if data.mode == "guarded" and data.tools:
            record.facts["wording"] = self.wording_of(data.tools)

    def _run_resumed(self, event: own_events.RunResumed, record: Record[own_events.RunResumed.Facts]) -> None:
        data = event.data
        record.note(
            {
                "epoch": data.epoch,
                "worker": data.worker,
                "tools": self.stricter(data.tools),
                "format": _FORMAT,
            }
        )
        record.note({"deadline": self._next_deadline(data.deadline, record), "after_crash": data.after_crash})
        record.note({"budget": limits_of(data.budget), "assigned": data.assigned})
        record.note(
            {"after_progress_below": data.after_progress_below, "own_instructions": data.own_instructions}
        )
        if data.all_tools:
            record.facts["wording"] = self.wording_of(data.tools)

    def _run_forked(self, event: own_events.RunForked, record: Record[own_events.RunForked.Facts]) -> None:
        data = event.data
        record.facts["before_step"] = data.before_step
        record.note({"tools": self.stricter(data.tools), "format": _FORMAT, "epoch": self.state.epoch})
        record.note({"deadline": _micros(data.deadline), "budget": limits_of(data.budget)})

    def _run_parked(self, event: own_events.RunParked, record: Record[own_events.RunParked.Facts]) -> None:
        data = event.data
        record.note(
            {"since": to_micros(data.since), "until": _micros(data.until), "for_person": data.for_person}
        )

    def _run_halted(self, event: sent.RunHalted, record: Record[sent.RunHalted.Facts]) -> None:
        record.category, record.facts["reason"] = "quota", event.data.reason

    def _message_queued(
        self, event: sent.MessageQueued, record: Record[sent.MessageQueued.Facts]
    ) -> SameAs | None:
        state, data = self.state, event.data
        rules.check_resumable(state)
        if known := self.find_event(data.message_id):
            if known.type != "message.added":
                raise Refused("id_conflict", f"event {known.id} is already stored, and is no message")
            return SameAs(known.seq)
        if earlier := next((seq for seq, name in state.queued if name == data.message_id), None):
            return SameAs(earlier)
        if len(state.queued) >= _MOST_QUEUED:
            raise Refused("too_large", f"run {state.run_id} already has {_MOST_QUEUED:,} messages that wait")
        record.facts["message_id"] = data.message_id
        return None

    def _run_reopened(self, event: sent.RunReopened, record: Record[sent.RunReopened.Facts]) -> None:
        rules.check_reopenable(self.state, record.recorded_at)
        record.note({"deadline": self._next_deadline(event.data.deadline, record)})
        record.note({"budget": limits_of(event.data.budget)})

    def _run_extended(self, event: sent.RunExtended, record: Record) -> None:
        if self.state.guarded:
            raise Refused("invalid_event", f"run {record.run_id} is guarded: reopen it, or send it a message")

    def _next_deadline(self, given: datetime | None, record: Record[Any]) -> int | None:
        """Whoever lets a run go on after its deadline means it to go on without."""
        state = self.state
        return _micros(given) or (None if state.is_past_deadline(record.recorded_at) else state.deadline)

    def wording_of(self, tools: Iterable[sent.ToolSpec]) -> str:
        """Equal for two lists of tools that a model would be shown alike."""
        shown = {tool.name: [tool.description, tool.schema_] for tool in tools}
        return digest(self.key, codec.json_safe(shown))

    def stricter(self, tools: Iterable[sent.ToolSpec]) -> dict[str, sent.ToolGuards]:
        """The declarations that change. A tool's guards can be tightened, never loosened."""
        changed: dict[str, Any] = {}
        for tool in tools:
            declared = "effect" in tool.model_fields_set
            effect = tool.effect if declared else self.policy.effect_of(tool.name) or tool.effect
            old = changed.get(tool.name) or self.state.tools.get(tool.name)
            before: sent.ToolGuards = old or {"effect": effect, "repeatable": tool.repeatable}
            by_policy = self.policy.undoing_of(tool.name)
            undone_by = by_policy.get("undone_by") if tool.undone_by is None else tool.undone_by
            spec = {
                "effect": max(effect, before["effect"], key=STRICTNESS.__getitem__),
                "needs_approval": tool.needs_approval or before.get("needs_approval"),
                "repeatable": tool.repeatable and before.get("repeatable"),
                "key": sorted(tool.key) if tool.key else before.get("key"),
                "writes": tool.writes or by_policy.get("writes") or before.get("writes"),
                "on_error": tool.on_error != "fail-run" and tool.on_error,
                "approval_timeout_s": tool.approval_timeout_s or before.get("approval_timeout_s"),
                "max_result_chars": tool.max_result_chars,
            }
            spec = {name: value for name, value in spec.items() if value}
            if undone_by is not None or "undone_by" in before:  # an empty list says that nothing undoes it
                spec["undone_by"] = sorted({*(undone_by or ()), *before.get("undone_by", ())})
            if spec != old:
                changed[tool.name] = spec
        return changed

    def _message_added(self, event: sent.MessageAdded, record: Record[sent.MessageAdded.Facts]) -> None:
        data = event.data
        record.facts["role"] = data.role
        # What the worker itself adds to the conversation is no word of the user's on the cancellation.
        reopens = data.role == "user" and self.state.cancellation is not None and self.epoch is None
        by_worker = self.epoch is not None and self.state.assigned
        record.note({"repeats": data.repeats, "reopens": reopens, "by_worker": by_worker})

    def _history_compacted(
        self, event: sent.HistoryCompacted, record: Record[sent.HistoryCompacted.Facts]
    ) -> None:
        record.note({"from_step": self.state.first_step_to_keep(event.data.keep_steps)})
        data = event.data
        if data.usage or data.model:
            record.provider, record.model = data.provider, data.model
            self._note_usage(record, count_usage(data.usage), record.model)

    def _place_model_event(self, record: Record[Any], provider: str | None, model: str | None) -> int:
        step = record.step = self.state.step_to_request if record.step is None else record.step
        inherits = step == self.state.step
        record.provider = provider or (self.state.provider if inherits else None)
        record.model = model or (self.state.model if inherits else None)
        return step

    def _model_requested(self, event: sent.ModelRequested, record: Record) -> None:
        if self.state.guarded:
            rules.check_model_request(self.state, record.recorded_at)
        self._place_model_event(record, None, None)
        record.provider, record.model = event.data.provider, event.data.model

    def _model_responded(self, event: sent.ModelResponded, record: Record[sent.ModelResponded.Facts]) -> None:
        state, data = self.state, event.data
        step = self._place_model_event(record, data.provider, data.model)
        # Telemetry arrives in any order, so there an earlier step may still get its response.
        answered = step < state.step_to_request and (state.guarded or step == state.step)
        self._note_usage(record, count_usage(data.usage), record.model)
        if answered or record.late:
            record.facts["ignored"] = True
        elif state.guarded and state.unseen_message:
            record.facts["saw_until"] = state.requested_seq
        if data.tool_calls:
            record.facts["calls"] = [
                [call.id, call.name, *self._fingerprints(call.name, call.arguments)]
                for call in data.tool_calls
            ]
            self._note_effects(record.facts, [call.name for call in data.tool_calls])

    def _note_usage(self, record: Record[Any], used: Tokens, model: str | None) -> None:
        record.facts["cached"] = used.cache_read
        if any(used):
            record.facts["usage"] = [used.input, used.output]
        if used.cache_write:
            record.facts["cache_written"] = [used.cache_write, used.cache_write_1h]
        if used.reasoning:
            record.facts["reasoning"] = used.reasoning
        if self.state.priced:
            cost = cost_of(used, Tariff(self.policy.prices, record.provider, model), record.happened_at)
            record.note({"cost": cost or 0, "unpriced": cost is None})

    def _model_failed(
        self, event: sent.ModelFailed, record: Record[sent.ModelFailed.Facts]
    ) -> Classification:
        step = self._place_model_event(record, None, None)
        signal, partial = event.data.error, event.data.partial
        # A reply that was cut off is paid for like any other.
        if isinstance(partial, dict) and any(used := count_usage(partial.get("usage"))):
            model = partial.get("model")
            self._note_usage(record, used, model if model and isinstance(model, str) else record.model)
        else:
            record.facts["cached"] = 0
        if signal.provider is None and record.provider:
            signal = signal.model_copy(update={"provider": record.provider})
        failures = self.state.model_failures + 1 if step == self.state.step else 1
        return self._classify(signal, record, "read", "model", failures=failures)

    def _error_reclassified(
        self, event: sent.ErrorReclassified, record: Record[sent.ErrorReclassified.Facts]
    ) -> None:
        error = self.find_event(event.caused_by)
        if error is None or error.type not in ERRORS:
            raise Refused("not_found", f"caused_by: run {record.run_id} has no error {event.caused_by}")
        record.step, record.tool_call_id, record.tool = error.step, error.tool_call_id, error.tool
        record.category = event.data.category
        record.note({"error_seq": error.seq, "action": event.data.action, "location": event.data.location})

    def _run_cancelled(self, event: sent.RunCancelled, record: Record[sent.RunCancelled.Facts]) -> None:
        record.category = "cancelled"
        record.note({"reason": _as_code(event.data.reason), "with_parent": event.data.with_parent})
        record.note({"voids": self.state.guarded})

    def _write_repeated(
        self, event: own_events.WriteRepeated, record: Record[own_events.WriteRepeated.Facts]
    ) -> None:
        record.category = "conflict"
        self._kept_whole(event, record)

    def _run_completed(self, event: sent.RunCompleted, record: Record[sent.RunCompleted.Facts]) -> None:
        record.note({"stop_reason": _as_code(event.data.stop_reason)})

    def _run_failed(self, event: sent.RunFailed, record: Record[sent.RunFailed.Facts]) -> Classification:
        record.note({"stop_reason": _as_code(event.data.stop_reason)})
        effect: Effect = "write" if self.state.calls.unknown else "read"
        return self._classify(
            event.data.error or Signal(), record, effect, "tool", answered=not self.state.guarded
        )

    def _error_classified(
        self, event: own_events.ErrorClassified, record: Record[own_events.ErrorClassified.Facts]
    ) -> None:
        data = event.data
        record.category = data.category
        record.note(
            {"action": data.action, "location": data.location, "outcome_unknown": data.outcome_unknown}
        )
        record.note({"wait_s": data.wait_s, "max_attempts": data.max_attempts})

    def _kept_whole(
        self, event: own_events.PermanentEvent, record: Record[own_events.PermanentEvent.Facts]
    ) -> None:
        record.facts["data"] = codec.json_safe(event.data)


def _micros(moment: datetime | None) -> int | None:
    return None if moment is None else to_micros(moment)


def _as_code(reason: str | None) -> str | None:
    return reason if reason in _REASONS else None


_DESCRIBE: dict[str, Callable[[Decider, Any, Record[Any]], Outcome]] = {
    **{
        name: Decider._kept_whole
        for name, model in OWN_EVENTS.items()
        if issubclass(model, own_events.PermanentEvent)
    },
    "run.started": Decider._run_started,
    "run.resumed": Decider._run_resumed,
    "run.forked": Decider._run_forked,
    "write.inherited": Decider._write_inherited,
    "run.parked": Decider._run_parked,
    "run.halted": Decider._run_halted,
    "message.queued": Decider._message_queued,
    "decision.withdrawn": Decider._decision_withdrawn,
    "run.cancelled": Decider._run_cancelled,
    "run.reopened": Decider._run_reopened,
    "run.extended": Decider._run_extended,
    "run.completed": Decider._run_completed,
    "run.failed": Decider._run_failed,
    "message.added": Decider._message_added,
    "history.compacted": Decider._history_compacted,
    "model.requested": Decider._model_requested,
    "model.responded": Decider._model_responded,
    "model.failed": Decider._model_failed,
    "approval.requested": Decider._approval_requested,
    "decision.recorded": Decider._decision_recorded,
    "tool.started": Decider._tool_started,
    "tool.succeeded": Decider._tool_succeeded,
    "tool.failed": Decider._tool_failed,
    "receipt.checked": Decider._receipt_checked,
    "write.repeated": Decider._write_repeated,
    "error.classified": Decider._error_classified,
    "error.reclassified": Decider._error_reclassified,
}
