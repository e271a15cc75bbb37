"""The interrupts of LangChain's `HumanInTheLoopMiddleware`, whose every call has a decision of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Interrupt

from firstcause import Refused
from firstcause.adapter import json_safe

_RECORDED_AS = {"approve": "approve", "edit": "approve", "reject": "reject", "respond": "supply"}
# A person in the store is not held to `allowed_decisions`. The guard itself applies an edit, a rejection or a
# supplied result, so letting the call through to it serves for any of them.
_WORDED_AS = {
    "approve": ("approve", "edit", "reject", "respond"),
    "reject": ("reject", "approve", "edit", "respond"),
    "supply": ("respond", "approve", "edit", "reject"),
}
NOT_ALLOWED = "A person approved this call, but its tool needs an answer, so it has not run."


class Action(NamedTuple):
    """A call that is under review."""

    name: str
    arguments: Any
    allowed: list[str]


def actions_in(interrupt: Interrupt) -> list[Action]:
    """Empty for any other interrupt."""
    match json_safe(interrupt.value):
        case {"action_requests": list(requests), "review_configs": list(configs)}:
            return [
                Action(request["name"], request["args"], config["allowed_decisions"])
                for request, config in zip(requests, configs, strict=True)
            ]
        case {"type": "tool_approval", "name": name, "args": arguments} if interrupt.response_schema:
            return [Action(name, arguments, _allowed_by(interrupt.response_schema))]
    return []


def _allowed_by(schema: Any) -> list[str]:
    forms = [schema, *schema.get("$defs", {}).values()]
    types = [form.get("properties", {}).get("type", {}).get("const") for form in forms]
    return [each for each in _RECORDED_AS if each in types]


def ids_among(calls: Sequence[Mapping[str, Any]], actions: Sequence[Action]) -> list[str] | None:
    """Which calls of a reply are meant, since a review gives no ids. None if it is about another reply."""
    left = list(calls)
    found: list[str] = []
    for action in actions:
        named = [call for call in left if call["name"] == action.name]
        same = [call for call in named if call.get("arguments") == action.arguments]
        # Other middleware may have changed the arguments. If all of a tool's calls are meant, order tells.
        is_each_meant = len(named) == sum(each.name == action.name for each in actions[len(found) :])
        if not (meant := named if is_each_meant else same):
            return None
        left.remove(meant[0])
        found.append(meant[0]["id"])
    return found


def checked(answer: Any, actions: Sequence[Action], call_ids: Sequence[str]) -> list[Mapping[str, Any]]:
    """One decision for each action. LangChain would raise only after the log had taken them for good."""
    given = answer.get("decisions", [answer]) if isinstance(answer, Mapping) else None
    if not (isinstance(given, list) and len(given) == len(actions)):
        form = '{"decisions": [{"type": ...}, ...]}'
        raise Refused(
            "decision_required"
            if isinstance(given, list) and len(given) < len(actions)
            else "invalid_request",
            f"answer with {form}, one decision for each of these calls: {', '.join(call_ids)}",
        )
    for decision, action in zip(given, actions, strict=True):
        kind = decision.get("type") if isinstance(decision, Mapping) else None
        if kind not in action.allowed:
            allowed = ", ".join(action.allowed)
            raise Refused("invalid_request", f"the type of a decision on {action.name} is one of: {allowed}")
        if kind == "respond" and not isinstance(decision.get("message"), str):
            raise Refused("invalid_request", f"a response in place of {action.name} needs its message")
        edited = decision.get("edited_action")
        if kind == "edit" and not (isinstance(edited, Mapping) and isinstance(edited.get("args"), dict)):
            raise Refused("invalid_request", f"an edit of {action.name} needs edited_action, with its args")
    return given


def recorded(decision: Mapping[str, Any]) -> dict[str, Any]:
    """One of LangChain's decisions as the log takes it, without the arguments of an edit."""
    verdict, message = _RECORDED_AS[decision["type"]], decision.get("message")
    if verdict == "supply":
        return {"decision": verdict, "result": message}
    return {"decision": verdict, "reason": message and str(message)}


def worded(question: Mapping[str, Any], actions: Sequence[Action], decided: Sequence[Any]) -> dict[str, Any]:
    """The answer that the middleware expects, from the data of each action's `decision.recorded`."""
    decisions = [_worded(action, each) for action, each in zip(actions, decided, strict=True)]
    return {"decisions": decisions} if "action_requests" in question else decisions[0]


def _worded(action: Action, decided: Mapping[str, Any]) -> dict[str, Any]:
    verdict = decided["decision"]
    kind = next(each for each in _WORDED_AS[verdict] if each in action.allowed)
    if kind == "approve":
        return {"type": kind}
    if kind == "edit":
        arguments = action.arguments if decided.get("arguments") is None else decided["arguments"]
        return {"type": kind, "edited_action": {"name": action.name, "args": arguments}}
    if verdict == "supply":
        return {"type": kind, "message": msg_content_output(decided.get("result"))}
    if verdict == "approve":
        return {"type": kind, "message": NOT_ALLOWED}
    return {"type": kind, "message": decided.get("reason") or ("" if kind == "reject" else "Rejected.")}
