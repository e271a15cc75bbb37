"""What judging any kind of event takes: the run's state, and what is known of the writer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from firstcause.eventstore.events import FailureFacts, ToolNamingFacts
from firstcause.eventstore.records import Record
from firstcause.eventstore.signals import Classification, Effect, Origin, Signal
from firstcause.projections.classification import classify
from firstcause.projections.policy import Policy, RecordedPolicy
from firstcause.projections.run import digests
from firstcause.projections.run.calls import Call
from firstcause.projections.run.state import RunState

Failing = TypeVar("Failing", bound=FailureFacts)


@dataclass(frozen=True)
class SameAs:
    """The event repeats this earlier one, and is not stored."""

    seq: int


@dataclass(slots=True)
class AppendContext:
    state: RunState
    key: bytes
    policy: Policy
    epoch: int | None
    """The epoch that the writer gave."""
    is_leased: bool
    """A worker's lease on the run has not run out."""
    find_event: Callable[[str], Record | None]
    arguments_of: Callable[[Call], Any]
    """Those of a call that the log has named."""

    def _compared_as(self, tool: str | None, arguments: Any) -> str:
        key_arguments = digests.key_arguments(arguments, self.state.spec(tool).get("key"))
        return digests.call_fingerprint(self.key, tool, key_arguments)

    def _fingerprints(self, tool: str | None, arguments: Any) -> list[str]:
        """That of the arguments, and for a tool with a key, that by which its writes are compared."""
        fingerprint = digests.call_fingerprint(self.key, tool, arguments)
        has_key = "key" in self.state.spec(tool)
        return [fingerprint, self._compared_as(tool, arguments)] if has_key else [fingerprint]

    def _note_effects(self, facts: ToolNamingFacts, tools: Iterable[str | None]) -> None:
        """Keeps what the policy says of undeclared tools, so that a later policy changes no past."""
        for tool in tools:
            if not tool or tool in self.state.tools:
                continue
            effect, undoing = self.policy.effect_of(tool), self.policy.undoing_of(tool)
            if effect or undoing:
                facts.setdefault("effects", {})[tool] = effect or "write"
            if undoing:
                facts.setdefault("undoing", {})[tool] = undoing

    def _classify(
        self, signal: Signal, record: Record[Failing], effect: Effect, origin: Origin, **more: Any
    ) -> Classification:
        verdict = classify(signal, effect, origin, policy=self.policy, seed=record.run_id, **more)
        if type(self.policy) is RecordedPolicy and record.type != "run.failed":
            verdict = self.policy.expected(record.step, record.tool_call_id) or verdict
        record.category = verdict.category
        facts: FailureFacts = record.facts
        facts["sig"], facts["action"] = digests.error_fingerprint(self.key, signal), verdict.action
        if verdict.wait_s:
            facts["wait_s"] = verdict.wait_s
        return verdict
