"""Reads what the SDK takes as input: text, a list of items, or a paused state with its decisions."""

from functools import partial
from typing import Any

from agents import Agent, RunState

from firstcause import Refused
from firstcause.adapter import Adapter, Invocation, LoggedCall, LoggedReply, RunLog, as_dict, as_object
from firstcause.integrations.openai_agents.copies import tools_known_to

Input = str | list[Any] | RunState[Any] | None


def invocation_of(adapter: Adapter, agent: Agent[Any], given: Input, actor: str | None = None) -> Invocation:
    system = agent.instructions if isinstance(agent.instructions, str) else None
    invocation = Invocation(agent.name, adapter.declare(tools_known_to(agent)), system)
    if isinstance(given, RunState):
        invocation.decisions = partial(_decisions_in, given, actor)
        given = given.pending_input or None
    if isinstance(given, list):
        match [as_dict(item) for item in given]:
            case [*earlier, {"role": "user", "content": content}]:
                invocation.earlier, invocation.message = earlier, content
            case _:
                raise Refused("invalid_request", "a list of input items must end with the user's message")
    else:
        invocation.message = given
    return invocation


def context_in(state: RunState[Any]) -> Any:
    """The SDK has no public way to read a state's context or its decisions."""
    return state._context


def _decisions_in(state: RunState[Any], actor: str | None, log: RunLog) -> list[dict[str, Any]]:
    context, decisions = context_in(state), []
    for item in state.get_interruptions():
        call, about = (
            as_dict(item.raw_item),
            {"tool_namespace": item.tool_namespace, "existing_pending": item},
        )
        approved = context.get_approval_status(item.tool_name, item.call_id, **about)
        if approved is None:
            continue
        step = _step_of(call, log)
        if log.changed_arguments(call["call_id"], step) not in (None, as_object(call.get("arguments"))):
            continue  # the state is from before a hook changed them
        reason = None if approved else context.get_rejection_message(item.tool_name, item.call_id, **about)
        decision = {"decision": "approve" if approved else "reject", "actor": actor, "reason": reason}
        decisions.append({"tool_call_id": item.call_id, "step": step} | decision)
    return decisions


def _step_of(call: dict[str, Any], log: RunLog) -> int:
    def was_shown(reply: LoggedReply, logged: LoggedCall) -> bool:
        versions = [as_object(logged.arguments), *log.argument_changes(logged.id, reply.step)]
        return logged.name == call.get("name") and as_object(call.get("arguments")) in versions

    call_id = call.get("call_id") or ""
    if (step := log.step_meant_by(call_id, was_shown)) is None:
        raise Refused("not_pending", f"this state is not of this run, which has no such call {call_id}")
    return step
