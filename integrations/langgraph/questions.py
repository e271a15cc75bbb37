"""Binds each `interrupt()` to the calls that it asks about, and answers it from the log's decisions."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from langgraph.types import Interrupt

from firstcause import Event, Paused, Run
from firstcause.adapter import CallState, Next, RunLog, RunStore, ask_a_person, codec, own_copy
from firstcause.integrations.langgraph import reviews
from firstcause.integrations.langgraph.answers import Answers

ASKED = "x.langgraph.asked"

_REPLIES_LOOKED_AT = 16
"""For the calls of a review. Other requests to a model may have come between their reply and it."""

Call = tuple[int, str]


def _interrupt_id(*parts: Any) -> str:
    """LangGraph takes a dict for a map of answers only if its keys are 32 hex digits."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def gate_id(store: RunStore, run_id: str, due: Next) -> str:
    """It changes with the arguments and with each attempt, so an old answer cannot reach a new question."""
    call = store.call(run_id, due.tool_call_id or "", due.step)
    attempts = [call.attempts] if call.attempts else []
    return _interrupt_id("gate", run_id, due.step, due.tool_call_id, call.named_seq, *attempts)


def interrupts_for(store: RunStore, paused: Paused) -> list[Interrupt]:
    """For calls that the log holds back, though the graph asked nothing."""
    fields = {"action", "tool", "tool_call_id", "step"}
    return [
        Interrupt(
            {"run_id": paused.run_id, **due.model_dump(include=fields)}, gate_id(store, paused.run_id, due)
        )
        for due in paused.calls
    ]


def interrupts_not_raised(store: RunStore, run_id: str) -> list[Interrupt]:
    """For calls that wait, and that the graph has stopped short of. They too need an id to be answered by."""
    waiting = [due for due in store.state(run_id).next if due.action == "await_decision"]
    asked = {call for each in store.events(run_id, type=ASKED, exact=True) for call in calls_in(each)}
    unasked = [due for due in waiting if (due.step, due.tool_call_id) not in asked]
    return interrupts_for(store, Paused(run_id, unasked))


def calls_in(asked: Event) -> list[Call]:
    return [(step, call_id) for step, call_id in asked.data["calls"]]


def actions_asked_in(asked: Event) -> list[reviews.Action]:
    return [reviews.Action(**each) for each in asked.data.get("actions", ())]


def is_a_question(asked: Event) -> bool:
    """It is about none of the model's calls."""
    return bool(calls_in(asked)[0][1] == asked.data["id"])


def _asks_for_input(question: Any) -> bool:
    """An MCP server wants a form filled in, which is no yes or no."""
    return isinstance(question, Mapping) and question.get("type") == "mcp_elicitation"


def _is_past_review(call: CallState) -> bool:
    return bool(call.attempts or call.dropped or call.ambiguous or call.settled == "succeeded")


class Questions:
    """What a held run has asked, and been answered."""

    def __init__(self, run: Run, log: RunLog, answers: Answers, *, has_one_review: bool) -> None:
        self._run, self._answers, self._has_one_review = run, answers, has_one_review
        self._asked = {event.data["id"]: event for event in log.of_type(ASKED)}
        self._decisions = {(each.step, each.tool_call_id): each for each in log.of_type("decision.recorded")}
        self._gates: set[str] = set()
        self.under_review: dict[str, set[str | None]] = {}
        """By a review's id, the ids of its reply's calls. Middleware may have chosen or made that reply."""

    def _answer(self, interrupt_id: str) -> Any:
        if (asked := self._asked.get(interrupt_id)) is None:
            return None
        found = [self._decisions.get(call) for call in calls_in(asked)]
        actions = actions_asked_in(asked)
        # A review asks what the log may have asked already, so an earlier decision answers it too.
        decided = [event.data for event in found if event and (actions or event.seq > asked.seq)]
        if len(decided) < len(found):
            return None
        is_own_question = is_a_question(asked)
        if actions and not (is_own_question and decided[0]["decision"] == "supply"):
            each_of = decided * len(actions) if is_own_question else decided
            return own_copy(reviews.worded(asked.data["question"], actions, each_of))
        for each in decided:
            # A result supplied for a tool is for the model, and not for whoever asked.
            own = each["decision"] != "supply" or is_own_question
            if own and each.get("result") is not None:
                return own_copy(each["result"])
        rejected = all(each["decision"] == "reject" for each in decided)
        return self._answers.reject if rejected else self._answers.approve

    def is_answered(self, interrupt: Interrupt) -> bool:
        return self._answer(interrupt.id) is not None

    def answer_in_advance(self, review: Interrupt) -> Any:
        """If the log asked about all its calls before it could, and has its decisions. Otherwise None."""
        actions = reviews.actions_in(review)
        named = self._named_by(review, set()) if actions else []
        if named and all(call.inherited for call in named):  # in a fork, so none of them will run
            return own_copy(reviews.worded(review.value, actions, [{"decision": "approve"}] * len(named)))
        found = [self._decisions.get(call) for call in (self._calls_under(review, set()) if actions else ())]
        decided = [event.data for event in found if event]
        is_whole = decided and len(decided) == len(found)
        return own_copy(reviews.worded(review.value, actions, decided)) if is_whole else None

    def answers_for_nodes(self, pending: Iterable[Interrupt]) -> dict[str, Any]:
        own = (each.id for each in pending if each.id in self._asked and self._asked[each.id].data["by_node"])
        return {each: answer for each in own if (answer := self._answer(each)) is not None}

    def answers_for(self, call: CallState, *, by_approval: bool) -> Iterator[Any]:
        """To the call's own interrupts, in order. `by_approval` lets the log's approval answer the first."""
        for number in count():
            own = _interrupt_id(call.step, call.tool_call_id, number)
            is_unasked = by_approval and not number and own not in self._asked
            answer = self._approval_of(call) if is_unasked else self._answer(own)
            if answer is None:
                return
            yield answer

    def _approval_of(self, call: CallState) -> Any:
        """A write's first interrupt asks whether it may run. The log may have asked that before it could."""
        key = call.step, call.tool_call_id
        by_a_node = any(each.data["by_node"] and key in calls_in(each) for each in self._asked.values())
        if call.effect == "read" or call.decision != "approve" or by_a_node:
            return None
        given = self._decisions[key].data.get("result") if key in self._decisions else None
        return self._answers.approve if given is None else own_copy(given)

    def asked_in(self, call: CallState, raised: Interrupt, *, by_approval: bool) -> Interrupt:
        key = call.step, call.tool_call_id
        answered = sum(1 for _ in self.answers_for(call, by_approval=by_approval))
        own, actions = _interrupt_id(*key, answered), reviews.actions_in(raised)
        if actions:
            is_about_the_call = not (answered or call.attempts or self._is_decided_for_another(key, own))
        else:
            is_about_the_call = call.decision is None and not (call.settled or _asks_for_input(raised.value))
        self._ask(own, raised.value, [key] if is_about_the_call else [], actions)
        return Interrupt(raised.value, own, response_schema=raised.response_schema)

    def about(self, paused: Paused) -> list[Interrupt]:
        interrupts = interrupts_for(self._run.store, paused)
        self._gates.update(each.id for each in interrupts)
        for due, interrupt in zip(paused.calls, interrupts, strict=True):
            if paused.run_id == self._run.run_id and due.action == "await_decision":
                self._bind(interrupt.id, [(due.step, due.tool_call_id or "")])
        return interrupts

    def asked_by_nodes(self, pending: Iterable[Interrupt]) -> None:
        reviewed: set[Call] = set()
        for each in pending:
            if each.id not in self._gates and (
                each.id not in self._asked or self._asked[each.id].data["by_node"]
            ):
                actions = reviews.actions_in(each)
                calls = self._calls_under(each, reviewed) if actions else self._calls_meant_by(each.value)
                reviewed.update(calls)
                self._ask(each.id, each.value, calls, actions, by_node=True)

    def _calls_under(self, review: Interrupt, taken: set[Call]) -> list[Call]:
        """A decision on a call that has begun is spent, so such a call is never the one under review."""
        named = self._named_by(review, taken)
        calls = [(call.step, call.tool_call_id) for call in named]
        is_another_review = any(self._is_decided_for_another(call, review.id) for call in calls)
        return [] if is_another_review or any(map(_is_past_review, named)) else calls

    def _named_by(self, review: Interrupt, taken: set[Call]) -> list[CallState]:
        store, run_id = self._run.store, self._run.run_id
        actions, possible = reviews.actions_in(review), self.under_review.get(review.id)
        replies = list(store.events(run_id, type="model.responded", last=_REPLIES_LOOKED_AT, exact=True))
        for reply in reversed(replies):
            ids = reviews.ids_among(reply.data.get("tool_calls") or (), actions)
            calls = [(reply.step or 0, call_id) for call_id in ids or ()]
            if ids and taken.isdisjoint(calls) and (possible is None or possible.issuperset(ids)):
                return [store.call(run_id, call_id, step) for step, call_id in calls]
        return []

    def _is_decided_for_another(self, call: Call, interrupt_id: str) -> bool:
        """Two reviews of one call may be meant for two people, so one's decision is not the other's."""
        askers = {
            own: each for own, each in self._asked.items() if each.data["by_node"] and call in calls_in(each)
        }
        if call not in self._decisions or interrupt_id in askers:
            return False
        return any(not (self._has_one_review and actions_asked_in(each)) for each in askers.values())

    def _calls_meant_by(self, question: Any) -> list[Call]:
        """Of the calls still to run: those that it names by id, else by tool, else the writes."""
        run, text = self._run, codec.dumps(codec.json_safe(question)).decode()
        bound = {call for asked in self._asked.values() for call in calls_in(asked)}
        calls = [
            run.store.call(run.run_id, due.tool_call_id, due.step)
            for due in run.state().next
            if due.tool_call_id and due.action in ("run_tool", "await_decision")
        ]
        calls = [call for call in calls if not call.decision and (call.step, call.tool_call_id) not in bound]
        meant = (
            [call for call in calls if f'"{call.tool_call_id}"' in text]
            or [call for call in calls if f'"{call.tool}"' in text]
            or [call for call in calls if call.effect != "read"]
        )
        return [(call.step, call.tool_call_id) for call in meant]

    def _ask(
        self,
        interrupt_id: str,
        question: Any,
        calls: list[Call],
        actions: list[reviews.Action],
        *,
        by_node: bool = False,
    ) -> None:
        # The binding comes first: alone it only has the question asked again.
        self._bind(
            interrupt_id, calls or [(self._run.state().step, interrupt_id)], question, by_node, actions
        )
        usual = "the tool needs approval" if actions else "the graph was interrupted"
        reason = question if isinstance(question, str) else usual
        for step, call_id in calls:
            self._run.request_approval(call_id, step=step, reason=reason)
        if not calls:
            ask_a_person(self._run, interrupt_id, question)

    def _bind(
        self,
        interrupt_id: str,
        calls: list[Call],
        question: Any = None,
        by_node: bool = False,
        actions: Sequence[reviews.Action] = (),
    ) -> None:
        data = {"id": interrupt_id, "calls": calls, "question": question, "by_node": by_node}
        data |= {"actions": [each._asdict() for each in actions]} if actions else {}
        (stored,) = self._run.append([{"type": ASKED, "data": data}])
        self._asked[interrupt_id] = stored.model_copy(update={"data": data})
