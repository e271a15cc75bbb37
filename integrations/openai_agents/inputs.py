"""Reads what the SDK takes as input: text, a list of items, or a paused state with its decisions."""

from functools import partial
from typing import Any

from agents import Agent, RunState

from firstcause import Refused
from firstcause.integrations._past import Past
from firstcause.integrations._received import all_changes_in, as_object, changed_in
from firstcause.integrations._setup import Setup, Wish
from firstcause.integrations.openai_agents.twins import tools_known_to
from firstcause.recorder.replies import as_dict

Input = str | list[Any] | RunState[Any] | None


def wish_of(setup: Setup, agent: Agent[Any], given: Input, actor: str | None = None) -> Wish:
    system = agent.instructions if isinstance(agent.instructions, str) else None
    wish = Wish(agent.name, setup.declare(tools_known_to(agent)), system)
    if isinstance(given, RunState):
        wish.decisions = partial(_decisions_in, given, actor)
        given = given.pending_input or None
    if isinstance(given, list):
        match [as_dict(item) for item in given]:
            case [*earlier, {"role": "user", "content": content}]:
                wish.earlier, wish.message = earlier, content
            case _:
                raise Refused("invalid_request", "a list of input items must end with the user's message")
    else:
        wish.message = given
    return wish


def context_in(state: RunState[Any]) -> Any:
    """The SDK has no public way to read a state's context or its decisions."""
    return state._context


def _decisions_in(state: RunState[Any], actor: str | None, past: Past) -> list[dict[str, Any]]:
    context, decisions = context_in(state), []
    for item in state.get_interruptions():
        call, about = (
            as_dict(item.raw_item),
            {"tool_namespace": item.tool_namespace, "existing_pending": item},
        )
        approved = context.get_approval_status(item.tool_name, item.call_id, **about)
        if approved is None:
            continue
        step = _step_of(call, past)
        if changed_in(past.events, step, call["call_id"]) not in (None, as_object(call.get("arguments"))):
            continue  # the state is from before a hook changed them
        reason = None if approved else context.get_rejection_message(item.tool_name, item.call_id, **about)
        decision = {"decision": "approve" if approved else "reject", "actor": actor, "reason": reason}
        decisions.append({"tool_call_id": item.call_id, "step": step} | decision)
    return decisions


def _step_of(call: dict[str, Any], past: Past) -> int | None:
    """The oldest that fits, so that a stale state cannot approve a later call that reuses the id."""
    seen = as_object(call.get("arguments"))
    for reply in past.replies:
        for each in reply.calls:
            if (each.id, each.name) == (call.get("call_id"), call.get("name")):
                versions = [each.arguments, *all_changes_in(past.events, reply.step, each.id)]
                if seen in map(as_object, versions):
                    return reply.step
    raise Refused(
        "not_pending", f"this state is not of this run, which has no such call {call.get('call_id')}"
    )
