"""What a run asks of a person: a decision on a call, the receipt of a write, or leave to go on."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Literal

from firstcause.api import narration
from firstcause.api.access.caller import TAKES_DECISION, Caller, calls_given_up
from firstcause.api.web import edits, history
from firstcause.api.web.evidence import Evidence, Message, Value
from firstcause.api.web.links import url
from firstcause.api.web.text import readable
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import HALTS, CallState, RunSummary, State

Kind = Literal["decision", "question", "retry", "receipt", "repeat", "withdrawal"]

REQUIRED = ("await_decision", "query_receipt")
OPTIONAL = ("human", "request_access")
_WHOLE_UP_TO = 5000


@dataclass(frozen=True)
class Ask:
    run: RunSummary
    """Read before the call, so a decision that carries its `seq` is refused if the call has moved on."""
    call: CallState
    kind: Kind
    arguments: str
    values: list[Value]
    first_arguments: str | None
    """The model's, if a person has changed them."""
    editable: str | None
    unmasked: bool
    messages: list[Message]
    is_searched_whole: bool
    since: datetime
    why: str
    repeat: str | None
    """Why an approval would, or might, repeat a write."""
    may_answer: bool

    @property
    def key(self) -> str:
        """The same for as long as the question is."""
        call = self.call
        where = (self.run.run_id, call.step, call.tool_call_id, call.named_seq)
        return _key(*where, call.action, call.attempts, self.since)

    @property
    def is_long(self) -> bool:
        return len(self.arguments) > _WHOLE_UP_TO

    @property
    def seconds_left(self) -> float | None:
        expires_at = self.call.expires_at
        return None if expires_at is None else (expires_at - datetime.now(UTC)).total_seconds()

    @property
    def is_expired(self) -> bool:
        return narration.has_expired(self.call)

    def address(self, back: str | None = None) -> str:
        call = self.call
        attempt = call.unsettled_attempt or call.attempts
        where = {"run": self.run.run_id, "step": call.step, "call": call.tool_call_id}
        return url("call", **where, seen_seq=self.run.seq, attempt=attempt, back=back)


@dataclass(frozen=True)
class Halt:
    run: RunSummary
    state: State
    why: str
    since: datetime
    messages: list[Message]
    kind = "halt"

    @property
    def key(self) -> str:
        return _key(self.run.run_id, self.since)


def _key(*question: object) -> str:
    return "ask-" + sha256(repr(question).encode()).hexdigest()[:12]


class Asks:
    """Those of one run."""

    def __init__(self, caller: Caller, run: RunSummary) -> None:
        self._caller, self.run = caller, run
        self.state = caller.store.state(run.run_id)
        self.evidence = Evidence(caller.store, self.state)

    @property
    def takes_answers(self) -> bool:
        return self.run.mode == "guarded" and not self.run.erased

    def open(self, actions: tuple[str, ...], tool: str | None = None) -> Iterator[Ask | Halt]:
        state, store = self.state, self._caller.store
        if not self.takes_answers:
            return
        calls = [(each.tool_call_id, each.step) for each in state.repeated_writes]
        calls += [
            (each.tool_call_id, each.step)
            for each in state.next
            if each.tool_call_id and each.action in actions and tool in (None, each.tool)
        ]
        if set(OPTIONAL) <= set(actions):
            calls += calls_given_up(store, state)
        for call_id, step in dict.fromkeys(calls):
            call = store.call(state.run_id, call_id, step)
            if tool in (None, call.tool) and (ask := self.about(call)):
                yield ask
        if tool is None and (halt := self.halt()):
            yield halt

    def halt(self) -> Halt | None:
        state = self.state
        if not state.halted or state.status != "waiting":
            return None
        [halted] = history.newest(self._caller, state.run_id, ["run.halted"], 1)
        return Halt(
            self.run, state, HALTS[state.halted], halted.recorded_at, self.evidence.messages(halted.seq)
        )

    def about(self, call: CallState) -> Ask | None:
        caller, kind = self._caller, self.kind_of(call)
        if kind is None:
            return None
        decides = kind in ("decision", "question", "retry")
        unmasked = decides and caller.may("decide")
        named = history.event_at(caller, self.run.run_id, call.named_seq, exact=unmasked)
        arguments = narration.arguments_of(named, call.tool_call_id)
        text = "" if arguments is None else readable(arguments)
        why, since = self._reason(call, kind)
        can_approve = kind in ("decision", "retry")
        repeat = call.repeats if can_approve else None
        return Ask(
            run=self.run,
            call=call,
            kind=kind,
            arguments=text,
            values=self.evidence.values(arguments, call.named_seq),
            first_arguments=first_arguments(caller, self.run.run_id, call) if call.edited else None,
            editable=edits.editable(arguments) if unmasked and not call.unsettled_attempt else None,
            unmasked=unmasked,
            messages=self.evidence.messages(call.named_seq),
            is_searched_whole=self.evidence.is_searched_whole,
            since=since or (None if decides else call.started_at) or named.recorded_at,
            why="" if why == repeat else why,
            repeat=repeat,
            may_answer=caller.may("decide") and not call.ambiguous if decides else caller.may("intervene"),
        )

    def kind_of(self, call: CallState) -> Kind | None:
        if not self.takes_answers or narration.is_being_run(call, self.run):
            return None
        if call.repeated:
            return "repeat"
        if call.action == "query_receipt":
            return "receipt"
        if call.action not in TAKES_DECISION or self.state.cancellation:
            return "withdrawal" if call.can_withdraw else None
        if call.action in OPTIONAL:
            return "retry"
        asked = self._newest(call, "approval.requested")
        return "question" if asked and narration.asks_for_a_result(asked) else "decision"

    def _reason(self, call: CallState, kind: Kind) -> tuple[str, datetime | None]:
        if kind == "repeat":
            return "Two attempts of this write succeeded.", None
        if call.in_flight:
            return "It was started, and no result was recorded.", None
        causes = ("approval.requested",) if kind in ("decision", "question") else ("tool.failed",)
        event = self._newest(call, *history.OF_A_CALL, *causes)
        if event is None:
            return "", None
        is_request = event.type == "approval.requested"
        words = event.data.get("reason") if is_request else narration.summary(event, 400)
        return narration.brief(words, 600), event.recorded_at

    def _newest(self, call: CallState, *kinds: str) -> Event | None:
        found = history.newest(self._caller, self.run.run_id, kinds, 1, call.step, call.tool_call_id)
        return found[0] if found else None


def first_arguments(caller: Caller, run_id: str, call: CallState) -> str | None:
    """Masked, as they were before any person changed them."""
    call_id = call.tool_call_id
    naming = history.newest(caller, run_id, ["model.responded"], 5, call.step)
    naming += history.newest(caller, run_id, ["approval.requested"], 5, call.step, call_id)
    given: Iterator[Any] = (narration.arguments_of(event, call_id) for event in naming)
    return next((readable(arguments) for arguments in given if arguments is not None), None)
