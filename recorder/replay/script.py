"""A run's events, sorted into what its code did and what came to it from outside."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import COPIED, record_of
from firstcause.eventstore.signals import Classification
from firstcause.eventstore.stored import Event
from firstcause.projections.conversation.fold import check_readable
from firstcause.projections.run.digests import key_arguments
from firstcause.projections.run.evolve import counts, evolve, reports_success
from firstcause.projections.run.state import RunState
from firstcause.recorder.adapter.run_log import EARLIER
from firstcause.recorder.calls import NEVER_BEGAN
from firstcause.recorder.context import naming_in
from firstcause.recorder.outcomes import classification_in

_FROM_OUTSIDE = (
    "decision.recorded",
    "decision.withdrawn",
    "error.reclassified",
    "run.cancelled",
    "run.reopened",
    EARLIER,
)


@dataclass(eq=False)
class Act:
    """A model request, an attempt of a call, or a look at a receipt that found something."""

    event: Event
    call: dict[str, Any] | None = None
    """The tool and the arguments with which an attempt ran."""
    outcome: Event | None = None
    """None if its worker stopped first. It is a request for approval if the tool itself raised one."""
    verdict: Classification | None = None
    was_approved: bool = False

    @property
    def has_only_asked(self) -> bool:
        return self.outcome is not None and self.outcome.type == "approval.requested"


@dataclass(eq=False)
class Hold:
    """The time for which one worker held the run, and so one call of the agent's function."""

    seq: int
    is_a_workers: bool = False
    has_acted: bool = False
    ending: Event | None = None
    cancelled_seq: int | None = None
    asked_seqs: dict[str | None, int] = field(default_factory=dict)
    """By a call's id, its newest request for approval."""
    fork_seqs: dict[str | None, int] = field(default_factory=dict)
    """By a call's id, the event with which a fork answered it, or asked about it, over an earlier write."""
    compactions: list[Event] = field(default_factory=list)
    unplayed: OrderedDict[int, Act] = field(default_factory=OrderedDict)
    _queues: dict[tuple[str, str | None], deque[Act]] = field(default_factory=lambda: defaultdict(deque))

    def add(self, act: Act) -> Act:
        self.unplayed[act.event.seq] = act
        self._queues[act.event.type, act.event.tool_call_id].append(act)
        self.ending = None
        return act

    @property
    def first(self) -> Act | None:
        return next(iter(self.unplayed.values()), None)

    def next_of(self, type: str, tool_call_id: str | None = None) -> Act | None:
        """A call's act is out of reach until the requests before it have been played."""
        act = next(iter(self._queues[type, tool_call_id]), None)
        request = self.next_of("model.requested") if act and tool_call_id else None
        return None if act and request and request.event.seq < act.event.seq else act

    def play(self, act: Act) -> None:
        del self.unplayed[act.event.seq]
        self._queues[act.event.type, act.event.tool_call_id].popleft()


@dataclass
class Arrival:
    """What a person or a user's message did to the run."""

    event: Event
    ordinal: int = 0
    """Of a user's message: how many the run then had."""
    may_be_own: bool = False
    """Outside a `Worker`, the log does not tell whether the code said it itself."""


@dataclass(eq=False)
class RecordedCall:
    step: int
    id: str
    asked: dict[str, Any]
    """The tool and the arguments, as they were first named."""
    ran: dict[str, Any] | None = None
    result: Event | None = None
    was_asked_by_a_fork: bool = False
    attempts: dict[int, Act] = field(default_factory=dict)
    receipts: dict[int, Event] = field(default_factory=dict)
    notes: list[Event] = field(default_factory=list)

    @property
    def has_run(self) -> bool:
        """A tool that only asked for approval has not."""
        attempts = self.attempts.values()
        return self.result is not None or not all(act.has_only_asked for act in attempts)

    def attempt_without_an_answer(self, hold: Hold) -> Act | None:
        """The newest, if it is of this hold and its tool has neither returned nor failed."""
        act = next(reversed(self.attempts.values()), None)
        if act is None or act.event.seq < hold.seq:
            return None
        return act if act.outcome is None or act.outcome.type == "receipt.checked" else None


def call_in(event: Event, tool: str | None, tool_call_id: str) -> dict[str, Any]:
    """A call as a divergence shows it, from the event that names it."""
    arguments = naming_in(event, tool_call_id)[0].get("arguments")
    return {"tool": tool, "arguments": key_arguments(arguments, None)}


def _moment_of(event: Event) -> datetime:
    """The events of one transaction share it. A fork's copies were all recorded at once."""
    return event.at if COPIED in event.facts else event.recorded_at


class Script:
    def __init__(self, events: Sequence[Event]) -> None:
        """The events are all of one run's, exact."""
        self.events, self.started = events, events[0]
        self.run_id = self.started.run_id
        self._check_replayable()
        self.state = RunState(self.run_id)
        self.holds = [Hold(self.started.seq)]
        self.arrivals: list[Arrival] = []
        self.calls: dict[tuple[int | None, str | None], RecordedCall] = {}
        self.has_a_forks_system = bool(self.started.facts.get("system"))
        self.system: list[Any] = [self.started.data["system"]] if self.has_a_forks_system else []
        """The system prompts with which it was opened."""
        self.has_an_agents_system = False
        """They came when a worker took it, and not with its start."""
        self.opened_seq = self.started.seq + len(list(takewhile(self._came_with_the_start, events[1:])))
        self.output: Any = None
        self._openings = {_moment_of(each) for each in events if each.type == "run.resumed"}
        self._request: Act | None = None
        self._failed: dict[str | None, Act] = {}
        for event in events:
            evolve(self.state, record_of(event))
            if counts(event) or event.type == "error.classified":
                self._note_calls(event)
                self._sort(event, self.holds[-1])
        check_readable(self.state)

    def _check_replayable(self) -> None:
        if any(event.erased for event in self.events):
            raise Refused("not_found", f"run {self.run_id} was erased, so nothing is left to replay")
        if self.started.facts.get("mode") == "observed":
            detail = f"run {self.run_id} was imported or traced, so its log lacks what the code was to ask"
            raise Refused("not_resumable", detail)

    def _came_with_the_start(self, event: Event) -> bool:
        """A fork's start has the time of the fork, so there the leading messages count."""
        if COPIED in event.facts:
            return event.type in ("message.added", EARLIER)
        return event.recorded_at == self.started.recorded_at

    def at(self, seq: int) -> Event:
        return self.events[seq - 1]

    def _note_calls(self, event: Event) -> None:
        named = [each[0] for each in event.facts.get("calls", ())] or [event.tool_call_id]
        for call_id in named:
            tracked = self.state.find(call_id, event.step)
            if tracked and tracked.key not in self.calls:
                asked = call_in(self.at(tracked.named_seq), tracked.tool, tracked.id)
                self.calls[tracked.key] = RecordedCall(tracked.step, tracked.id, asked)

    def _sort(self, event: Event, hold: Hold) -> None:
        call = self.calls.get((event.step, event.tool_call_id))
        if event.type == "run.resumed":
            self.holds.append(Hold(event.seq, is_a_workers=bool(event.facts.get("assigned"))))
            self._request = None
        elif event.type in _FROM_OUTSIDE:
            self.arrivals.append(Arrival(event))
            if event.type == "run.cancelled":
                hold.cancelled_seq = hold.cancelled_seq or event.seq
        elif event.type == "message.added":
            self._message(event, hold)
        elif event.type == "error.classified":
            if act := self._failed.pop(event.caused_by, None):
                act.verdict = classification_in(event)
        elif call:
            self._call_event(event, call, hold)
        else:
            self._run_event(event, hold)

    def _message(self, event: Event, hold: Hold) -> None:
        opens = event.seq <= self.opened_seq or _moment_of(event) in self._openings
        if event.data["role"] == "system":
            is_opening = opens and not self.state.user_messages
            self.system += [event.data["content"]] * is_opening
            self.has_an_agents_system |= is_opening and event.seq > self.opened_seq
            hold.has_acted |= not is_opening
        elif event.facts.get("by_worker") and not opens:
            hold.has_acted = True
        else:
            may_be_own = not (opens or hold.is_a_workers)
            self.arrivals.append(Arrival(event, self.state.user_messages, may_be_own))

    def _run_event(self, event: Event, hold: Hold) -> None:
        match event.type:
            case "model.requested":
                self._request = hold.add(Act(event))
            case "model.responded" | "model.failed" if self._request:
                self._end(self._request, event)
                self._request = None
            case "model.responded":  # its writer records no requests
                self._end(
                    hold.add(Act(event.model_copy(update={"type": "model.requested", "data": {}}))), event
                )
            case "history.compacted":
                hold.compactions.append(event)
            case "run.completed" | "run.failed":
                hold.ending = event
                self.output = event.data.get("output", self.output)
            case _:
                return
        hold.has_acted = True

    def _end(self, act: Act, outcome: Event) -> None:
        act.outcome = outcome
        if outcome.type in ("model.failed", "tool.failed"):
            self._failed[outcome.id] = act

    def _call_event(self, event: Event, call: RecordedCall, hold: Hold) -> None:
        attempt = event.facts.get("attempt", 0)
        act, unanswered = call.attempts.get(attempt), call.attempt_without_an_answer(hold)
        if reports_success(event) and (call.result is None or event.type == "tool.succeeded"):
            call.result = event
        if event.type.startswith("x."):
            call.notes.append(event)
        elif event.type == "write.inherited" or "earlier" in event.facts:
            # The scratch run is no fork, so it is told from outside what the fork's store said.
            hold.fork_seqs[call.id], hold.has_acted = event.seq, True
            call.was_asked_by_a_fork = True
            self.arrivals.append(Arrival(event))
        elif event.type == "approval.requested":
            hold.asked_seqs[call.id], hold.has_acted = event.seq, True
            if unanswered:
                unanswered.outcome = event
        elif event.type == "tool.started":
            tracked = self.state.find(call.id, call.step)
            assert tracked
            call.ran = call_in(self.at(tracked.named_seq), tracked.tool, call.id)
            call.attempts[attempt] = hold.add(
                Act(event, call.ran, was_approved=tracked.decision == "approve")
            )
            hold.has_acted = True
        elif event.type == "receipt.checked":
            call.receipts[attempt] = event
            if event.late or not event.facts.get("by_worker") or event.data.get("reason") == NEVER_BEGAN:
                self.arrivals.append(Arrival(event))
            elif unanswered and unanswered.outcome is None:  # the tool raised one of `guard`'s `not_run`
                unanswered.outcome = event
            else:
                hold.add(Act(event, call.ran or call.asked, event))
                hold.has_acted = True
        elif act and act.outcome is None and act.event.seq > hold.seq and not event.late:
            self._end(act, event)
        elif act:
            self.arrivals.append(Arrival(event))
