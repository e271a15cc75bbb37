"""Reads the decisions in a `Command(resume=...)`."""

from collections.abc import Mapping, Sequence
from typing import Any

from firstcause import Event, Refused
from firstcause.adapter import CallState, RunLog, RunStore, as_object
from firstcause.integrations.langgraph import reviews
from firstcause.integrations.langgraph.answers import VERDICT_FIELDS, Answers
from firstcause.integrations.langgraph.questions import (
    ASKED,
    Call,
    actions_asked_in,
    calls_in,
    gate_id,
    is_a_question,
)

_MAY_BE_LATE = (
    "this yes may have been meant for an earlier interrupt of the thread: "
    "to let call {} go on, answer by its id, Command(resume={{{!r}: ...}})"
)


def decisions_in(
    resume: Any, store: RunStore, run_id: str, log: RunLog, answers: Answers, actor: str | None
) -> list[dict[str, Any]]:
    """What `Command(resume=...)` decides."""
    if resume is None or not log.events:
        return []
    open_calls = [due for due in store.state(run_id).next if due.tool_call_id]
    waiting = [due for due in open_calls if due.action == "await_decision"]
    asked_last = {(due.step, due.tool_call_id or ""): gate_id(store, run_id, due) for due in waiting}
    bindings = {asked.data["id"]: asked for asked in log.of_type(ASKED)}
    for asked in log.of_type(ASKED):
        asked_last |= dict.fromkeys(calls_in(asked), asked.data["id"])
    about: dict[str, list[Call]] = {}
    for call, interrupt_id in asked_last.items():
        about.setdefault(interrupt_id, []).append(call)

    if not (isinstance(resume, dict) and all(_is_an_id(key) for key in resume)):
        open_ids = {asked_last[due.step, due.tool_call_id or ""] for due in waiting}
        named = ", ".join(due.tool_call_id or "" for due in waiting)
        if len(open_ids) > 1:
            raise Refused("decision_required", f"calls {named} wait: answer each by its interrupt's id")
        has_been_answered = bool(waiting and log.of_type("decision.recorded"))
        if has_been_answered and any(answers.verdict(each) for each in [resume, *_listed(resume)]):
            calls_due = (store.call(run_id, due.tool_call_id or "", due.step) for due in open_calls)
            if any(call.effect != "read" for call in calls_due):
                raise Refused("decision_required", _MAY_BE_LATE.format(named, *open_ids))
        resume = dict.fromkeys(open_ids, resume)
    decisions = []
    for interrupt_id, answer in resume.items():
        if interrupt_id not in about:
            raise Refused("not_pending", f"run {run_id} has no interrupt {interrupt_id} to answer")
        calls, asked_as = about[interrupt_id], bindings.get(interrupt_id)
        reviewed = _reviewed(asked_as, answer) if asked_as else {}
        for (step, call_id), each in zip(calls, _one_each(answer, len(calls)), strict=True):
            call_state, own = store.call(run_id, call_id, step), reviewed.get((step, call_id), each)
            decision = (
                reviews.recorded(own) if reviewed else _decision(call_state, interrupt_id, own, answers)
            )
            if decision["decision"] == "approve" and (edit := _edit_in(own, call_state, log)) is not None:
                decision["arguments"] = edit
            decisions.append(
                {"tool_call_id": call_id, "step": step, "result": answer, "actor": actor} | decision
            )
    return decisions


def _reviewed(asked: Event, answer: Any) -> dict[Call, Any]:
    """Each call's own part of the answer to a review. Empty for any other interrupt."""
    if not (actions := actions_asked_in(asked)):
        return {}
    calls = calls_in(asked)
    if is_a_question(asked):
        reviews.checked(answer, actions, [action.name for action in actions])
        return {}
    return dict(zip(calls, reviews.checked(answer, actions, [call_id for _, call_id in calls]), strict=True))


def _is_an_id(key: Any) -> bool:
    return isinstance(key, str) and len(key) == 32 and not key.strip("0123456789abcdef")


def _listed(answer: Any) -> list[Any]:
    listed = answer.get("decisions") if isinstance(answer, Mapping) else answer
    return listed if isinstance(listed, list) else [answer]


def _one_each(answer: Any, calls: int) -> Sequence[Any]:
    return listed if len(listed := _listed(answer)) == calls else [answer] * calls


def _decision(call: CallState, interrupt_id: str, answer: Any, answers: Answers) -> dict[str, Any]:
    if call.tool_call_id == interrupt_id:
        return {"decision": "supply"}
    if isinstance(answer, Mapping) and answer.get("type") == "respond" and "message" in answer:
        return reviews.recorded(answer)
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
    if not (isinstance(answer, Mapping) and any(answer.get(name) == "edit" for name in VERDICT_FIELDS)):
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
