"""Binds each `interrupt()` to the calls that it asks about, and each answer to a decision in the log."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from langgraph.types import Interrupt

from firstcause import Event, Paused, Refused, Run
from firstcause.adapter import CallState, Next, RunLog, RunStore, as_object, ask_a_person, codec, own_copy

ASKED = "x.langgraph.asked"

_APPROVALS = ("approve", "approved", "accept", "yes", "y", "ok", "continue", "edit")
_REJECTIONS = ("reject", "rejected", "deny", "denied", "decline", "ignore", "no", "n", "cancel")
_FIELDS = ("approved", "approve", "decision", "action", "type")
_MAY_BE_LATE = (
    "this yes may have been meant for an earlier interrupt of the thread: "
    "to let call {} go on, answer by its id, Command(resume={{{!r}: ...}})"
)

Call = tuple[int, str]


def approves(answer: Any) -> bool | None:
    """Reads the usual ways to say yes or no. None if the answer is none of them."""
    if isinstance(answer, Mapping):
        answer = next((answer[name] for name in _FIELDS if name in answer), None)
    if isinstance(answer, str) and (word := answer.strip().lower()) in _APPROVALS + _REJECTIONS:
        return word in _APPROVALS
    return answer if isinstance(answer, bool) else None


@dataclass(frozen=True)
class Answers:
    """How a graph words a decision. `interrupt()` returns `approve` or `reject` for one made elsewhere."""

    approve: Any = True
    reject: Any = False
    read: Callable[[Any], bool | None] = approves

    def verdict(self, answer: Any) -> bool | None:
        return answer == self.approve if answer in (self.approve, self.reject) else self.read(answer)


def _interrupt_id(*parts: Any) -> str:
    """LangGraph takes a dict for a map of answers only if its keys are 32 hex digits."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _gate_id(store: RunStore, run_id: str, due: Next) -> str:
    """It changes with the arguments and with each attempt, so an old answer cannot reach a new question."""
    call = store.call(run_id, due.tool_call_id or "", due.step)
    attempts = [call.attempts] if call.attempts else []
    return _interrupt_id("gate", run_id, due.step, due.tool_call_id, call.named_seq, *attempts)


def interrupts_for(store: RunStore, paused: Paused) -> list[Interrupt]:
    """For calls that the log holds back, though the graph asked nothing."""
    fields = {"action", "tool", "tool_call_id", "step"}
    return [
        Interrupt(
            {"run_id": paused.run_id, **due.model_dump(include=fields)}, _gate_id(store, paused.run_id, due)
        )
        for due in paused.calls
    ]


def _calls_in(asked: Event) -> list[Call]:
    return [(step, call_id) for step, call_id in asked.data["calls"]]


def decisions_in(
    resume: Any, store: RunStore, run_id: str, log: RunLog, answers: Answers, actor: str | None
) -> list[dict[str, Any]]:
    """What `Command(resume=...)` decides."""
    if resume is None or not log.events:
        return []
    open_calls = [due for due in store.state(run_id).next if due.tool_call_id]
    waiting = [due for due in open_calls if due.action == "await_decision"]
    asked_last = {(due.step, due.tool_call_id or ""): _gate_id(store, run_id, due) for due in waiting}
    for asked in log.of_type(ASKED):
        asked_last |= dict.fromkeys(_calls_in(asked), asked.data["id"])
    about: dict[str, list[Call]] = {}
    for call, interrupt_id in asked_last.items():
        about.setdefault(interrupt_id, []).append(call)

    if not (isinstance(resume, dict) and all(_is_an_id(key) for key in resume)):
        open_ids = {asked_last[due.step, due.tool_call_id or ""] for due in waiting}
        named = ", ".join(due.tool_call_id or "" for due in waiting)
        if len(open_ids) > 1:
            raise Refused("decision_required", f"calls {named} wait: answer each by its interrupt's id")
        has_been_answered = bool(waiting and log.of_type("decision.recorded"))
        if has_been_answered and any(answers.verdict(each) for each in _one_each(resume, len(waiting))):
            calls_due = (store.call(run_id, due.tool_call_id or "", due.step) for due in open_calls)
            if any(call.effect != "read" for call in calls_due):
                raise Refused("decision_required", _MAY_BE_LATE.format(named, *open_ids))
        resume = dict.fromkeys(open_ids, resume)
    decisions = []
    for interrupt_id, answer in resume.items():
        if interrupt_id not in about:
            raise Refused("not_pending", f"run {run_id} has no interrupt {interrupt_id} to answer")
        calls = about[interrupt_id]
        for (step, call_id), own in zip(calls, _one_each(answer, len(calls)), strict=True):
            call_state = store.call(run_id, call_id, step)
            decision = _decision(call_state, interrupt_id, own, answers)
            if decision["decision"] == "approve" and (edit := _edit_in(own, call_state, log)) is not None:
                decision["arguments"] = edit
            decisions.append(
                decision | {"tool_call_id": call_id, "step": step, "result": answer, "actor": actor}
            )
    return decisions


def _is_an_id(key: Any) -> bool:
    return isinstance(key, str) and len(key) == 32 and not key.strip("0123456789abcdef")


def _one_each(answer: Any, calls: int) -> Sequence[Any]:
    listed = answer.get("decisions") if isinstance(answer, Mapping) else answer
    return listed if isinstance(listed, list) and len(listed) == calls else [answer] * calls


def _decision(call: CallState, interrupt_id: str, answer: Any, answers: Answers) -> dict[str, Any]:
    if call.tool_call_id == interrupt_id:
        return {"decision": "supply"}
    verdict = answers.verdict(answer)
    if verdict is None and call.effect != "read":
        raise Refused(
            "invalid_request",
            f"the answer for call {call.tool_call_id} says neither yes nor no: "
            "resume with True or False, or give record() answers=Answers(read=...)",
        )
    reason = (answer.get("reason") or answer.get("message")) if isinstance(answer, Mapping) else None
    return {"decision": "reject" if verdict is False else "approve", "reason": reason and str(reason)}


def _edit_in(answer: Any, call: CallState, log: RunLog) -> dict[str, Any] | None:
    """The arguments of an `edit`, as LangChain's middleware, the agent inbox or LangGraph's guide word it."""
    if not (isinstance(answer, Mapping) and any(answer.get(name) == "edit" for name in _FIELDS)):
        return None
    match answer:
        case {"edited_action": {"args": dict(arguments)} as action}:
            tool = action.get("name")
        case {"args": {"args": dict(arguments)} as action} if action.keys() <= {"action", "args"}:
            tool = action.get("action")
        case {"args": dict(changes)}:
            calls = (each for reply in log.replies if reply.step == call.step for each in reply.calls)
            made = next((each.arguments for each in calls if each.id == call.tool_call_id), None)
            return as_object(made) | changes
        case _:
            return None
    if tool not in (None, call.tool):
        raise Refused("invalid_request", f"an edit of call {call.tool_call_id} cannot change its tool")
    return arguments


class Questions:
    """What a held run has asked, and been answered."""

    def __init__(self, run: Run, log: RunLog, answers: Answers) -> None:
        self._run, self._answers = run, answers
        self._asked = {event.data["id"]: event for event in log.of_type(ASKED)}
        self._decisions = {(each.step, each.tool_call_id): each for each in log.of_type("decision.recorded")}
        self._gates: set[str] = set()

    def _answer(self, interrupt_id: str) -> Any:
        if (asked := self._asked.get(interrupt_id)) is None:
            return None
        found = [self._decisions.get(call) for call in _calls_in(asked)]
        decided = [event.data for event in found if event and event.seq > asked.seq]
        if len(decided) < len(found):
            return None
        for each in decided:
            # A result supplied for a tool is for the model, and not for whoever asked.
            own = each["decision"] != "supply" or _calls_in(asked)[0][1] == interrupt_id
            if own and each.get("result") is not None:
                return own_copy(each["result"])
        rejected = all(each["decision"] == "reject" for each in decided)
        return self._answers.reject if rejected else self._answers.approve

    def answers_for_nodes(self, pending: Iterable[Interrupt]) -> dict[str, Any]:
        own = (each.id for each in pending if each.id in self._asked and self._asked[each.id].data["by_node"])
        return {each: answer for each in own if (answer := self._answer(each)) is not None}

    def answers_for(self, call: CallState) -> Iterator[Any]:
        """To the call's own interrupts, in the order in which it raises them."""
        for number in count():
            own = _interrupt_id(call.step, call.tool_call_id, number)
            answer = self._answer(own) if number or own in self._asked else self._approval_of(call)
            if answer is None:
                return
            yield answer

    def _approval_of(self, call: CallState) -> Any:
        """A write's first interrupt asks whether it may run. The log may have asked that before it could."""
        key = call.step, call.tool_call_id
        by_a_node = any(each.data["by_node"] and key in _calls_in(each) for each in self._asked.values())
        if call.effect == "read" or call.decision != "approve" or by_a_node:
            return None
        given = self._decisions[key].data.get("result") if key in self._decisions else None
        return self._answers.approve if given is None else own_copy(given)

    def asked_in(self, call: CallState, raised: Interrupt) -> Interrupt:
        key = call.step, call.tool_call_id
        own = _interrupt_id(*key, sum(1 for _ in self.answers_for(call)))
        self._ask(own, raised.value, [key] if call.decision is None and not call.settled else [])
        return Interrupt(raised.value, own, response_schema=raised.response_schema)

    def about(self, paused: Paused) -> list[Interrupt]:
        interrupts = interrupts_for(self._run.store, paused)
        self._gates.update(each.id for each in interrupts)
        for due, interrupt in zip(paused.calls, interrupts, strict=True):
            if paused.run_id == self._run.run_id and due.action == "await_decision":
                self._bind(interrupt.id, [(due.step, due.tool_call_id or "")])
        return interrupts

    def asked_by_nodes(self, pending: Iterable[Interrupt]) -> None:
        for each in pending:
            if each.id not in self._gates and (
                each.id not in self._asked or self._asked[each.id].data["by_node"]
            ):
                self._ask(each.id, each.value, self._calls_meant_by(each.value), by_node=True)

    def _calls_meant_by(self, question: Any) -> list[Call]:
        """Of the calls still to run: those that it names by id, else by tool, else the writes."""
        run, text = self._run, codec.dumps(codec.json_safe(question)).decode()
        bound = {call for asked in self._asked.values() for call in _calls_in(asked)}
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

    def _ask(self, interrupt_id: str, question: Any, calls: list[Call], *, by_node: bool = False) -> None:
        # The binding comes first: alone it only has the question asked again.
        self._bind(interrupt_id, calls or [(self._run.state().step, interrupt_id)], question, by_node)
        reason = question if isinstance(question, str) else "the graph was interrupted"
        for step, call_id in calls:
            self._run.request_approval(call_id, step=step, reason=reason)
        if not calls:
            ask_a_person(self._run, interrupt_id, question)

    def _bind(
        self, interrupt_id: str, calls: list[Call], question: Any = None, by_node: bool = False
    ) -> None:
        data = {"id": interrupt_id, "calls": calls, "question": question, "by_node": by_node}
        (stored,) = self._run.append([{"type": ASKED, "data": data}])
        self._asked[interrupt_id] = stored.model_copy(update={"data": data})
