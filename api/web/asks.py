"""What a run asks of a person: a decision on a call, the receipt of a write, or leave to go on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256
from typing import Literal, NamedTuple

from sqlalchemy import Connection

from firstcause.api import narration
from firstcause.api.access.caller import TAKES_DECISION, Caller
from firstcause.api.web import edits, history
from firstcause.api.web.evidence import Evidence, Message, Value, gather
from firstcause.api.web.links import url
from firstcause.api.web.reading import ReadRun, masked, read_run
from firstcause.api.web.text import readable
from firstcause.eventstore import scattered
from firstcause.eventstore.audit import find_run
from firstcause.eventstore.clock import to_time
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record, read_event
from firstcause.eventstore.scattered import SeqRange
from firstcause.eventstore.stored import Event
from firstcause.projections.run.calls import CallKey
from firstcause.projections.run.next import action_of, call_view, state_view
from firstcause.projections.run.views import HALTS, CallState, RunSummary, State

Kind = Literal["decision", "question", "retry", "receipt", "repeat", "withdrawal"]

REQUIRED = ("await_decision", "query_receipt")
OPTIONAL = ("human", "request_access")
_WHOLE_UP_TO = 5000


class Earlier(NamedTuple):
    """The write of an earlier run over which a fork asks."""

    run_id: str
    arguments: str
    result: str | None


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
    earlier: list[Earlier]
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
    """Those of one run. `cards` turns them into what a page shows."""

    def __init__(self, caller: Caller, read: ReadRun) -> None:
        self.caller, self.read, self.run = caller, read, read.summary
        self.state = state_view(read.state)
        self.evidence = Evidence(read)

    @property
    def takes_answers(self) -> bool:
        return takes_answers(self.run)

    def call(self, call_id: str, step: int) -> CallState:
        if call := self.read.state.find(call_id, step):
            return call_view(self.read.state, call)
        raise Refused("not_found", f"run {self.run.run_id} has no call {call_id} in step {step}")

    def unedited_seq(self, call: CallState) -> int:
        tracked = self.read.state.find(call.tool_call_id, call.step)
        return tracked.unedited_seq if tracked else call.named_seq

    def open(self, actions: tuple[str, ...], tool: str | None = None) -> Iterator["Question"]:
        state = self.state
        if not self.takes_answers:
            return
        calls = [(each.tool_call_id, each.step) for each in state.repeated_writes]
        calls += [
            (each.tool_call_id, each.step)
            for each in sorted(state.next, key=lambda each: each.action != "query_receipt")
            if each.tool_call_id and each.action in actions
        ]
        if set(OPTIONAL) <= set(actions):
            calls += self._given_up
        for call_id, step in dict.fromkeys(calls):
            call = self.call(call_id, step)
            if tool in (None, call.tool):
                yield from self.about(call)
        if tool is None:
            yield from self.halt()

    def halt(self) -> list["Question"]:
        return [Question(self, "halt", None)] if self.state.halted and self.state.status == "waiting" else []

    def about(self, call: CallState) -> list["Question"]:
        kind = kind_of(self.run, self.state, call)
        return [Question(self, kind, call)] if kind else []

    def may_read_exact(self, call: CallState) -> bool:
        """An approver sees unmasked only what takes their decision now."""
        key = (call.tool_call_id, call.step)
        is_due = key in self._given_up or any(
            (each.tool_call_id, each.step) == key for each in self.state.next
        )
        return self.caller.may("decide") and (is_due or self.caller.may("read_exact"))

    @cached_property
    def _given_up(self) -> list[tuple[str, int]]:
        """The calls that the run failed over, and that a person may still decide."""
        state = self.read.state
        left = state.calls.open() if state.status == "failed" else []
        return [(call.id, call.step) for call in left if call.given_up and action_of(call) in TAKES_DECISION]


class Question(NamedTuple):
    """A card, as far as the run's state tells it."""

    asks: Asks
    kind: Kind | Literal["halt"]
    call: CallState | None


@contextmanager
def asks_of(caller: Caller, run_id: str) -> Iterator[tuple[Connection, Asks]]:
    """One moment of a run, for as long as the block lasts."""
    with caller.store.database.snapshot() as connection:
        yield connection, Asks(caller, read_run(connection, caller.store, run_id))


def takes_answers(run: RunSummary) -> bool:
    return run.mode == "guarded" and not run.erased


def kind_of(run: RunSummary, state: State, call: CallState) -> Kind | None:
    """A decision turns out to be a question once its request has been read."""
    if not takes_answers(run) or narration.is_being_run(call, run):
        return None
    if call.repeated:
        return "repeat"
    if call.action == "query_receipt":
        return "receipt"
    if call.action not in TAKES_DECISION or state.cancellation:
        return "withdrawal" if call.can_withdraw else None
    return "retry" if call.action in OPTIONAL else "decision"


def cards(connection: Connection, tenant: str, questions: Sequence[Question]) -> list[Ask | Halt]:
    """Reads the events of all of them together."""
    keys: defaultdict[SeqRange, set[CallKey]] = defaultdict(set)
    seqs: defaultdict[RunKey, set[int]] = defaultdict(set)
    for asks, _, call in questions:
        if call is not None:
            keys[SeqRange(asks.read.key)].add((call.step, call.tool_call_id))
            seqs[asks.read.key].update((call.named_seq, asks.unedited_seq(call)))
    halted = [asks.read.key for asks, kind, _ in questions if kind == "halt"]
    halts = scattered.of_types(connection, tenant, halted, ["run.halted"], slice(-1, None))
    of_calls, naming = scattered.of_calls(connection, tenant, keys), scattered.at_seqs(connection, seqs)
    gather(connection, tenant, list(dict.fromkeys(each.asks.evidence for each in questions)))
    found: list[Ask | Halt] = []
    for asks, kind, call in questions:
        run_id = asks.run.run_id
        if call is None or kind == "halt":
            found.append(_halt(asks, halts[run_id][-1]))
        else:
            own = [
                each
                for each in of_calls[run_id]
                if (each.step, each.tool_call_id) == (call.step, call.tool_call_id)
            ]
            named = {each.seq: each for each in naming[run_id]}
            found.append(_ask(asks, kind, call, own, named, _earlier(connection, tenant, call)))
    return found


def _earlier(connection: Connection, tenant: str, call: CallState) -> list[Earlier]:
    fork = call.earlier and find_run(connection, tenant, call.earlier.fork_id)
    if not (call.earlier and fork):
        return []
    found = []
    for seq in call.earlier.known_seqs:
        [known] = map(masked, scattered.at_seqs(connection, {fork: [seq]})[fork.run_id])
        arguments, result = readable(known.data.get("arguments"))[:_WHOLE_UP_TO], known.data.get("result")
        returned = None if result is None else narration.brief(result, 600)
        found.append(Earlier(known.facts["of"][0], arguments, returned))
    return found


def _halt(asks: Asks, halted: Record) -> Halt:
    why, since = HALTS[halted.facts["reason"]], to_time(halted.recorded_at)
    return Halt(asks.run, asks.state, why, since, asks.evidence.messages(halted.seq))


def _ask(
    asks: Asks,
    kind: Kind,
    call: CallState,
    events: list[Record],
    naming: dict[int, Record],
    earlier: list[Earlier],
) -> Ask:
    caller, evidence = asks.caller, asks.evidence
    request = _newest(events, "approval.requested")
    if kind in ("decision", "retry") and request and narration.asks_for_a_result(request):
        kind = "question"
    decides = kind in ("decision", "question", "retry")
    unmasked = decides and asks.may_read_exact(call)
    named = (read_event if unmasked else masked)(naming[call.named_seq])
    arguments = narration.arguments_of(named, call.tool_call_id)
    unedited = None
    if call.edited:
        unedited = narration.arguments_of(masked(naming[asks.unedited_seq(call)]), call.tool_call_id)
    why, since = _reason(call, kind, events)
    repeat = call.repeats if kind in ("decision", "retry") else None
    return Ask(
        run=asks.run,
        call=call,
        kind=kind,
        arguments="" if arguments is None else readable(arguments),
        values=evidence.values(arguments, call.named_seq),
        first_arguments=None if unedited is None else readable(unedited),
        editable=edits.editable(arguments) if unmasked and not call.unsettled_attempt else None,
        unmasked=unmasked,
        messages=evidence.messages(call.named_seq),
        is_searched_whole=evidence.is_searched_whole,
        since=since or (None if decides else call.started_at) or named.recorded_at,
        why="" if why == repeat else why,
        repeat=repeat,
        earlier=earlier,
        may_answer=caller.may("decide") and not call.ambiguous if decides else caller.may("intervene"),
    )


def _reason(call: CallState, kind: Kind, events: list[Record]) -> tuple[str, datetime | None]:
    if kind == "repeat":
        return "Two attempts of this write succeeded.", None
    if call.in_flight:
        return "It was started, and no result was recorded.", None
    cause = "approval.requested" if kind in ("decision", "question") else "tool.failed"
    event = _newest(events, *history.OF_A_CALL, cause)
    if event is None:
        return "", None
    is_request = event.type == "approval.requested"
    words = event.data.get("reason") if is_request else narration.summary(event, 400)
    return narration.brief(words, 600), event.recorded_at


def _newest(events: list[Record], *kinds: str) -> Event | None:
    return next((masked(each) for each in reversed(events) if each.type in kinds), None)
