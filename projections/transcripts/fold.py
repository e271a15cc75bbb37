"""From a run's events to its history."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any

from firstcause.eventstore.catalog import is_newer
from firstcause.eventstore.errors import Refused
from firstcause.projections.providers.history import IMPORTED_FROM, Call, History, Message, Reply, Told
from firstcause.projections.transcripts.outcomes import Outcome, explain

_ABOUT_A_CALL: dict[str, Callable[[Outcome, Told], None]] = {
    "tool.started": Outcome.started,
    "tool.succeeded": Outcome.succeeded,
    "tool.failed": Outcome.failed,
    "receipt.checked": Outcome.checked,
    "approval.requested": Outcome.approval_requested,
    "decision.recorded": Outcome.decision_recorded,
}
TOLD_TYPES = (
    *_ABOUT_A_CALL,
    "error.classified",
    "model.responded",
    "message.added",
    "model.failed",
    "run.started",
    "run.resumed",
)
"""A store reads only these for `history_of`."""


def history_of(events: Iterable[Told]) -> History:
    return Conversation(events).history()


class Conversation:
    """The fold of a run's content, which takes one event at a time."""

    def __init__(self, events: Iterable[Told] = ()) -> None:
        self.turns: list[Message | Reply] = []
        self.observed = False
        self.imported_from: str | None = None
        self.tools: dict[str, dict[str, Any]] = {}
        self.answered_steps: set[int | None] = set()
        self.by_id: dict[tuple[int | None, str | None], Outcome] = {}
        self.unnamed: dict[Call, Reply] = {}  # calls that no response has named, and the reply made for them
        self.failures: dict[str | None, tuple[Outcome, Told]] = {}
        self.model_failure: str | None = None
        self.feedback: str | None = None
        self._places: dict[str, list[int]] = {"system": [], "user": []}  # of each role's messages in `turns`
        self._turn_of: dict[Outcome, int] = {}
        self._unanswered: set[Outcome] = set()
        self._changed_from = 0
        for event in events:
            self.add(event)

    def add(self, event: Told) -> None:
        if event.erased:
            raise Refused("not_found", f"run {event.run_id} was erased, so it has no transcript")
        if is_newer(event.type, event.version) or event.facts.get("ignored"):
            return
        kind = event.type
        if kind in _ABOUT_A_CALL:
            self.call_event(event)
        elif kind == "error.classified":
            self.classified(event)
        elif event.late:
            return
        elif kind == "model.responded":
            self.responded(event)
        elif kind == "message.added":
            self._places[event.data["role"]].append(len(self.turns))
            self.turns.append(Message(event.data["role"], event.data.get("content"), event.data.get("raw")))
        elif kind == "model.failed":
            self.model_failure = event.id
        elif kind in ("run.started", "run.resumed"):
            self.declared(event.data)

    def declared(self, data: dict[str, Any]) -> None:
        self.tools.update((tool["name"], tool) for tool in data.get("tools") or ())
        if data.get("tools"):
            self._unanswered.update(self._turn_of)
        if data.get("mode") == "observed":
            self.observed = True
            self.imported_from = (data.get("labels") or {}).get(IMPORTED_FROM)

    def responded(self, event: Told) -> None:
        step, data = event.step, event.data
        if step in self.answered_steps:
            return
        self.answered_steps.add(step)
        self.feedback = None
        reply = Reply(step, data.get("content"), data.get("raw"))
        self.turns.append(reply)
        newest: dict[str, Outcome] = {}
        for named in data.get("tool_calls") or ():
            call = Call(named["id"], named["name"], named.get("arguments"), named.get("thought_signature"))
            reply.calls.append(call)
            earlier = self.by_id.get((step, call.id))
            if earlier is None:
                outcome = self.by_id[step, call.id] = self._track(call)
            elif earlier.call in self.unnamed:
                # A streaming agent may start a call before the response that names it is whole.
                self.unnamed.pop(earlier.call).calls.remove(earlier.call)
                outcome, earlier.call = earlier, call
                self._changed_from = min(self._changed_from, self._turn_of[outcome])
                self._place(outcome)
            else:
                outcome = newest[call.id].twin = self._track(call)
            newest[call.id] = outcome

    def call_event(self, event: Told) -> None:
        key = (event.step, event.tool_call_id)
        outcome = self.by_id.get(key) or self._call_named_by(event)
        if outcome is None:
            return
        # Calls that share an id within a step take their answers in turn.
        while outcome.twin and (outcome.settlement or outcome.failure):
            outcome = self.by_id[key] = outcome.twin
        _ABOUT_A_CALL[event.type](outcome, event)
        self._unanswered.add(outcome)
        if event.type == "tool.failed":
            self.failures[event.id] = (outcome, event)

    def _call_named_by(self, event: Told) -> Outcome | None:
        """A call that the model did not ask for is shown all the same, or the model might make it again."""
        name = event.data.get("name")
        if not name or not event.tool_call_id:
            return None
        reply = self.turns[-1] if self.turns else None
        if not (
            isinstance(reply, Reply)
            and reply.step == event.step
            and reply.calls
            and reply.calls[0] in self.unnamed
        ):
            reply = Reply(event.step)
            self.turns.append(reply)
        call = Call(event.tool_call_id, name, event.data.get("arguments"))
        reply.calls.append(call)
        self.unnamed[call] = reply
        outcome = self.by_id[event.step, call.id] = self._track(call)
        return outcome

    def _track(self, call: Call) -> Outcome:
        return self._place(Outcome(call))

    def _place(self, outcome: Outcome) -> Outcome:
        """Its call is one of the newest turn."""
        self._turn_of[outcome] = len(self.turns) - 1
        self._unanswered.add(outcome)
        return outcome

    def classified(self, event: Told) -> None:
        if event.caused_by in self.failures:
            outcome, failure = self.failures.pop(event.caused_by)
            outcome.classified(failure, event.data)
            self._unanswered.add(outcome)
        elif event.caused_by == self.model_failure and event.data.get("action") == "regenerate_with_schema":
            self.feedback = (
                f"Your last answer could not be used: {explain(event.data)}\n"
                "Answer again, in the required form."
            )

    def drop_raw(self) -> None:
        for turn in self.turns:
            turn.raw = None

    def _answer(self) -> None:
        for outcome in self._unanswered:
            outcome.call.answer = outcome.answer(self.tools.get(outcome.call.name, {}), self.observed)
            self._changed_from = min(self._changed_from, self._turn_of[outcome])
        self._unanswered.clear()

    def take_changes(self) -> int:
        """The place in `turns` before which nothing has changed since this was last asked."""
        self._answer()
        changed_from, self._changed_from = self._changed_from, len(self.turns)
        return changed_from

    def turns_from(self, place: int) -> list[Message | Reply]:
        return [turn for turn in self.turns[place:] if not _is_empty(turn)]

    def history(self, last_steps: int | None = None) -> History:
        """With `last_steps`: those, with every system message and what the user last said before them."""
        self._answer()
        cut = 0 if last_steps is None else self._start_of_last(last_steps)
        turns = [*self._opening_before(cut), *self.turns_from(cut)]
        if self.feedback:
            turns.append(Message("user", self.feedback))
        return History(turns, self.imported_from)

    def _start_of_last(self, steps: int) -> int:
        cut = len(self.turns)
        kept: set[int | None] = set()
        for place in reversed(range(cut)):
            turn = self.turns[place]
            if isinstance(turn, Reply) and not _is_empty(turn):
                kept.add(turn.step)
                if len(kept) > steps:
                    return cut
                cut = place
        return 0

    def _opening_before(self, cut: int) -> list[Message | Reply]:
        systems, users = self._places["system"], self._places["user"]
        count = bisect_left(users, cut)
        asked = users[count - 1] if count else 0
        while asked and (isinstance(before := self.turns[asked - 1], Message) or _is_empty(before)):
            asked -= 1
        places = systems[: bisect_left(systems, cut)] + users[bisect_left(users, asked) : count]
        return [self.turns[place] for place in sorted(places)]


def _is_empty(turn: Message | Reply) -> bool:
    return isinstance(turn, Reply) and not turn.calls and turn.content is None and turn.raw is None
