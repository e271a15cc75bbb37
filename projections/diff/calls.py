"""A run's tool calls, read from its events for a comparison."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Effect
from firstcause.eventstore.stored import Event
from firstcause.projections.conversation.fold import conversation_of
from firstcause.projections.diff.views import CallOutcome
from firstcause.projections.policy import Policy
from firstcause.projections.providers.history import Call, Message
from firstcause.projections.run.digests import key_arguments
from firstcause.projections.run.next import standing_of
from firstcause.projections.run.state import RunState


@dataclass(slots=True, eq=False)
class MadeCall:
    step: int
    seq: int
    id: str
    tool: str
    effect: Effect
    arguments: Any
    outcome: CallOutcome
    result: Any

    @property
    def may_have_run(self) -> bool:
        """A person supplies the result of a write that they have made by hand."""
        return self.outcome in ("succeeded", "supplied", "unknown")


def calls_and_messages(events: Iterable[Event], policy: Policy) -> list[MadeCall | Message]:
    """In the order in which the model saw them. The events are one run's, exact."""
    edits: dict[int, Any] = {}

    def noting_edits() -> Iterable[Event]:
        for event in events:
            if event.erased:
                detail = f"run {event.run_id} was erased, so its calls cannot be compared"
                raise Refused("not_found", detail)
            if "edits" in event.facts:
                edits[event.seq] = event.data["arguments"]
            yield event

    conversation = conversation_of(noting_edits(), is_whole=True)
    found: list[MadeCall | Message] = []
    for turn in conversation.history().turns:
        if isinstance(turn, Message):
            found.append(turn)
        else:
            found += [_made(conversation.state, turn.step or 0, call, edits, policy) for call in turn.calls]
    return found


def _made(state: RunState, step: int, call: Call, edits: dict[int, Any], policy: Policy) -> MadeCall:
    tracked = state.find(call.id, step)
    seq = tracked.named_seq if tracked else state.seq
    outcome: CallOutcome = "not_run"
    if tracked and tracked.settled:
        outcome = tracked.settled
    elif tracked and standing_of(state, tracked).may_have_acted:
        outcome = "unknown"
    elif tracked and tracked.answer_seq:
        outcome = "failed"
    return MadeCall(
        step=step,
        seq=seq,
        id=call.id,
        tool=call.name,
        effect=state.spec(call.name).get("effect") or policy.effect_of(call.name) or "write",
        arguments=key_arguments(edits.get(seq, call.arguments), None),
        outcome=outcome,
        result=None if call.answer.is_error else call.answer.content,
    )
