"""From the content of a run's events to its history."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from firstcause.eventstore.catalog import is_newer
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import record_of
from firstcause.eventstore.stored import BareEvent, Event
from firstcause.projections.conversation.answers import Reports, explain
from firstcause.projections.providers.history import IMPORTED_FROM, Call, History, Message, Reply
from firstcause.projections.run.calls import CallKey
from firstcause.projections.run.evolve import counts, evolve
from firstcause.projections.run.state import RunState

CONTENT_TYPES = (
    "run.started",
    "message.added",
    "history.compacted",
    "model.responded",
    "model.failed",
    "approval.requested",
    "decision.recorded",
    "decision.withdrawn",
    "tool.started",
    "tool.succeeded",
    "tool.failed",
    "receipt.checked",
    "write.inherited",
    "error.classified",
)
"""A conversation whose state is already up to date needs no others."""

_SUMMARY = "[Earlier steps of this conversation are left out. This is a summary of them.]\n{}"


class _Compaction(NamedTuple):
    summary: Message
    cut: int
    """The place in `turns` after the last reply that it replaces."""
    keeps_request: bool
    """False if that reply answered what the user last said before it, and the user has gone on."""


def conversation_of(events: Iterable[Event], *, is_whole: bool = False) -> "Conversation":
    """For one run's exact events, in log order, where no state of the run is at hand."""
    conversation = Conversation(RunState(""), is_whole=is_whole)
    for event in events:
        conversation.state.run_id = event.run_id
        evolve(conversation.state, record_of(event))
        conversation.add(event)
    return conversation


def history_of(events: Iterable[Event]) -> History:
    """All that was said, for a framework that keeps its own history: nothing is summarised or cut."""
    return conversation_of(events, is_whole=True).history()


def check_readable(state: RunState) -> None:
    """A transcript that lacks an event could make the model repeat a write."""
    if state.newer_event:
        raise Refused(
            "incompatible_store",
            f"run {state.run_id} holds a {state.newer_event} event of a newer release: upgrade firstcause",
        )


def names_a_call(event: Event | BareEvent) -> bool:
    is_naming = event.type in ("tool.started", "approval.requested", "write.inherited")
    return is_naming and bool(event.data.get("name")) and not event.data.get("hosted")


class Conversation:
    """Takes one event at a time. It only reads `state`, which its owner keeps up to date."""

    def __init__(
        self, state: RunState, events: Iterable[Event | BareEvent] = (), *, is_whole: bool = False
    ) -> None:
        self.state = state
        self._is_whole = is_whole
        self._compaction: _Compaction | None = None
        self.turns: list[Message | Reply] = []
        self.imported_from: str | None = None
        self.feedback: str | None = None
        self._answered_steps: set[int | None] = set()
        self._by_id: dict[tuple[int | None, str | None], Reports] = {}
        self._unnamed: dict[Call, Reply] = {}  # calls that no response has named, and the reply made for them
        self._unclassified: dict[str | None, Reports] = {}  # by the id of the failure
        self._model_failure: str | None = None
        self._places: dict[str, list[int]] = {"system": [], "user": []}  # of each role's messages in `turns`
        self._message_seqs: list[int] = []
        self._to_answer: set[Reports] = set()
        self._changed_from = 0
        for event in events:
            self.add(event)

    def add(self, event: Event | BareEvent) -> None:
        if event.erased:
            raise Refused("not_found", f"run {event.run_id} was erased, so it has no transcript")
        kind = event.type
        if is_newer(kind, event.version):
            return  # `check_readable` refuses to give a history without it
        if kind == "error.classified":
            self._classified(event)
        elif not counts(event):
            return
        elif kind == "model.responded":
            self._responded(event)
        elif kind == "message.added":
            self._message_seqs.append(event.seq)
            self._say(Message(event.data["role"], event.data.get("content"), event.data.get("raw")))
        elif kind == "history.compacted" and not self._is_whole:
            self._compacted(event)
        elif kind == "model.failed":
            self._model_failure = event.id
        elif kind == "run.started":
            if event.facts.get("system"):
                self._say(Message("system", event.data["system"]))
            if event.data.get("mode") == "observed":
                self.imported_from = (event.data.get("labels") or {}).get(IMPORTED_FROM)
        elif event.tool_call_id and not kind.startswith("x."):
            self._call_event(event)

    def _say(self, message: Message) -> None:
        self._places[message.role].append(len(self.turns))
        self.turns.append(message)

    def _compacted(self, event: Event | BareEvent) -> None:
        if "from_step" not in event.facts:  # it replaced nothing
            return
        cut = self._end_of_steps_before(event.facts["from_step"])
        last = self.turns[cut - 1] if cut else None
        is_asked_anew = any(
            isinstance(turn, Message) and turn.role == "user"
            for turn in takewhile(lambda turn: isinstance(turn, Message), self.turns_from(cut))
        )
        was_answered = isinstance(last, Reply) and not last.calls
        summary = Message("user", _SUMMARY.format(event.data["summary"]))
        self._compaction = _Compaction(summary, cut, keeps_request=not (was_answered and is_asked_anew))

    def _end_of_steps_before(self, step: int) -> int:
        end = self._cut
        for place in range(end, len(self.turns)):
            if isinstance(turn := self.turns[place], Reply) and not _is_empty(turn):
                if (turn.step or 0) >= step:
                    break
                end = place + 1
        return end

    @property
    def _cut(self) -> int:
        return self._compaction.cut if self._compaction else 0

    def _take_back_messages(self, after_seq: int) -> list[Message]:
        """Those that came while the model was answering. They belong after its reply."""
        unseen: list[Message] = []
        for seq in reversed(self._message_seqs):
            if seq <= after_seq or not isinstance(newest := self.turns[-1], Message):
                break
            self.turns.pop()
            self._places[newest.role].pop()
            unseen.insert(0, newest)
        self._changed_from = min(self._changed_from, len(self.turns))
        return unseen

    def _responded(self, event: Event | BareEvent) -> None:
        step, data = event.step, event.data
        if step in self._answered_steps:
            return
        self._answered_steps.add(step)
        self.feedback = None
        unseen = self._take_back_messages(event.facts["saw_until"]) if "saw_until" in event.facts else []
        reply = Reply(step, data.get("content"), data.get("raw"))
        self.turns.append(reply)
        newest: dict[str, Reports] = {}
        for named in data.get("tool_calls") or ():
            call = Call(named["id"], named["name"], named.get("arguments"), named.get("thought_signature"))
            call.is_declared = call.name in self.state.tools
            reply.calls.append(call)
            earlier = self._by_id.get((step, call.id))
            if earlier is None:
                reports = self._by_id[step, call.id] = self._new_reports(step, call)
            elif earlier.call in self._unnamed:
                # A streaming agent may start a call before the response that names it is whole.
                self._unnamed.pop(earlier.call).calls.remove(earlier.call)
                self._changed_from = min(self._changed_from, earlier.place)
                reports, earlier.call, earlier.place = earlier, call, len(self.turns) - 1
                self._to_answer.add(reports)
            else:
                reports = newest[call.id].next_with_id = self._new_reports(step, call)
                reports.is_first_with_id = False
            newest[call.id] = reports
        for message in unseen:
            self._say(message)

    def _call_event(self, event: Event | BareEvent) -> None:
        key = (event.step, event.tool_call_id)
        reports = self._by_id.get(key) or self._call_named_by(event)
        if reports is None:
            return
        # Calls that share an id within a step take their answers in turn.
        while reports.next_with_id and (reports.result or reports.decision or reports.failure):
            reports = self._by_id[key] = reports.next_with_id
        reports.add(event)
        self._to_answer.add(reports)
        if reports.failure is event:
            self._unclassified[event.id] = reports

    def _call_named_by(self, event: Event | BareEvent) -> Reports | None:
        """A call that the model did not ask for is shown all the same, or the model might make it again."""
        if not (event.tool_call_id and names_a_call(event)):
            return None
        reply = self.turns[-1] if self.turns else None
        if not (
            isinstance(reply, Reply)
            and reply.step == event.step
            and reply.calls
            and reply.calls[0] in self._unnamed
        ):
            reply = Reply(event.step)
            self.turns.append(reply)
        call = Call(event.tool_call_id, event.data["name"], event.data.get("arguments"))
        reply.calls.append(call)
        self._unnamed[call] = reply
        reports = self._by_id[event.step, call.id] = self._new_reports(event.step, call)
        return reports

    def _new_reports(self, step: int | None, call: Call) -> Reports:
        """For a call of the newest turn."""
        reports = Reports(step or 0, call, len(self.turns) - 1, is_whole=self._is_whole)
        self._to_answer.add(reports)
        return reports

    def _classified(self, event: Event | BareEvent) -> None:
        if reports := self._unclassified.pop(event.caused_by, None):
            reports.classification = event.data
            self._to_answer.add(reports)
        elif event.caused_by == self._model_failure and event.data.get("action") == "regenerate_with_schema":
            self.feedback = (
                f"Your last answer could not be used: {explain(event.data)}\n"
                "Answer again, in the required form."
            )

    def drop_raw(self) -> None:
        for turn in self.turns:
            turn.raw = None

    def calls_to_look_up(self) -> list[CallKey]:
        """The calls that the state will be asked about."""
        return [(each.step, each.call.id) for each in self._to_answer if not each.result]

    def _answer(self) -> None:
        check_readable(self.state)
        for reports in self._to_answer:
            if (answer := reports.answer(self.state)) != reports.call.answer:
                reports.call.answer = answer
                self._changed_from = min(self._changed_from, reports.place)
        # A closed call changes only by an event that names it. An open one also changes with its run.
        is_open = self.state.calls.is_open
        self._to_answer = {
            each for each in self._to_answer if not each.result and is_open((each.step, each.call.id))
        }

    def take_changes(self) -> int:
        """The place in `turns` before which nothing has changed since this was last asked."""
        self._answer()
        changed_from, self._changed_from = self._changed_from, len(self.turns)
        return changed_from

    def turns_from(self, place: int) -> list[Message | Reply]:
        return [turn for turn in self.turns[place:] if not _is_empty(turn)]

    def history(self, last_steps: int | None = None) -> History:
        """With `last_steps`: those, after the system messages, the user's request and any summary."""
        self._answer()
        cut = None if last_steps is None else self._start_of_last(last_steps)
        if cut is None:
            turns = [*self._in_place_of_replaced(), *self.turns_from(self._cut)]
        else:
            summary = [self._compaction.summary] if self._compaction else []
            turns = [*self._opening_before(cut), *summary, *self._spared(), *self.turns_from(cut)]
        if self.feedback:
            turns.append(Message("user", self.feedback))
        return History(turns, self.imported_from)

    def history_before(self, step: int) -> History:
        """What a summary must tell, if it is to replace the steps before this one."""
        self._answer()
        turns = self.turns[self._cut : self._end_of_steps_before(step)]
        return History([*self._in_place_of_replaced(), *(turn for turn in turns if not _is_empty(turn))])

    def _in_place_of_replaced(self) -> list[Message | Reply]:
        if self._compaction is None:
            return []
        summary, cut, keeps_request = self._compaction
        opening = self._opening_before(cut, with_request=keeps_request)
        return [*opening, summary, *self._spared()]

    def _spared(self) -> list[Message | Reply]:
        steps = self.state.spared_steps
        replaced = self.turns[: self._cut] if steps else []
        return [turn for turn in replaced if isinstance(turn, Reply) and turn.step in steps and turn.calls]

    def _start_of_last(self, steps: int) -> int | None:
        """None if there are no more than so many."""
        cut = len(self.turns)
        kept: set[int | None] = set()
        for place in reversed(range(self._cut, cut)):
            turn = self.turns[place]
            if isinstance(turn, Reply) and not _is_empty(turn):
                kept.add(turn.step)
                if len(kept) > steps:
                    return cut
                cut = place
        return None

    def _opening_before(self, cut: int, *, with_request: bool = True) -> list[Message | Reply]:
        systems, users = self._places["system"], self._places["user"]
        count = bisect_left(users, cut) if with_request else 0
        asked = users[count - 1] if count else 0
        while asked and (isinstance(before := self.turns[asked - 1], Message) or _is_empty(before)):
            asked -= 1
        places = systems[: bisect_left(systems, cut)] + users[bisect_left(users, asked) : count]
        return [self.turns[place] for place in sorted(places)]


def _is_empty(turn: Message | Reply) -> bool:
    return isinstance(turn, Reply) and not turn.calls and turn.content is None and turn.raw is None
