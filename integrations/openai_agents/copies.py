"""Copies of the user's agents, with guarded tools and recorded models. The originals are never changed."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agents import Agent, FunctionTool, Handoff, Model, RunConfig, RunContextWrapper, handoff

from firstcause.integrations.openai_agents.models import RecordedModel, RecordedProvider
from firstcause.integrations.openai_agents.tools import guarded, known_of
from firstcause.integrations.openai_agents.turn import Turn

_ORIGINAL = "_firstcause_original"


def original_of(agent: Agent[Any]) -> Agent[Any]:
    """A result's `last_agent` is a copy, and may be given for the next turn."""
    found: Agent[Any] = vars(agent).get(_ORIGINAL, agent)
    return found


def reachable_from(agent: Agent[Any]) -> Iterator[Agent[Any]]:
    seen, to_visit = set(), [original_of(agent)]
    while to_visit:
        if id(each := to_visit.pop()) not in seen:
            seen.add(id(each))
            yield each
            targets = (way._agent_ref and way._agent_ref() for way in _handoffs_of(each))
            to_visit += [target for target in targets if isinstance(target, Agent)]


def tools_known_to(agent: Agent[Any]) -> dict[str, dict[str, Any]]:
    known: dict[str, dict[str, Any]] = {}
    for each in reachable_from(agent):
        found: dict[str, dict[str, Any]] = {way.tool_name: {"effect": "read"} for way in _handoffs_of(each)}
        found |= {tool.name: known_of(tool) for tool in each.tools if isinstance(tool, FunctionTool)}
        for name, own in found.items():
            # The log has one declaration for a name, and one agent's tool must not pass for another's.
            if known.setdefault(name, own).get("effect") != own.get("effect"):
                known[name].pop("effect", None)
    return known


def _handoffs_of(agent: Agent[Any]) -> list[Handoff[Any, Any]]:
    return [way if isinstance(way, Handoff) else handoff(way) for way in agent.handoffs]


class AgentCopies:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._made: dict[int, Agent[Any]] = {}

    def config(self, config: RunConfig) -> RunConfig:
        provider = RecordedProvider(config.model_provider, self._turn)
        if self._turn.recording.adapter.is_in_a_replay:  # a thread of the SDK's would upload the trace
            config = replace(config, tracing_disabled=True)
        return replace(config, model=self._model(config.model), model_provider=provider)

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        agent = original_of(agent)
        if id(agent) in self._made:
            return self._made[id(agent)]
        copied = self._made[id(agent)] = copy.copy(agent)

        # This is where the tools of MCP servers appear too.
        async def get_all_tools(context: RunContextWrapper[Any]) -> list[Any]:
            self._turn.agent = agent.name
            await self._turn.context.begin()
            self._turn.context.catch_up(self._turn.step)
            tools = await type(agent).get_all_tools(copied, context)
            tools += self._disabled_since(agent, tools)
            return [guarded(tool, self._turn) if isinstance(tool, FunctionTool) else tool for tool in tools]

        vars(copied).update({_ORIGINAL: agent, "get_all_tools": get_all_tools})
        copied.model = self._model(agent.model)
        copied.handoffs = [self._handoff(way) for way in _handoffs_of(agent)]
        return copied

    def _disabled_since(self, agent: Agent[Any], enabled: list[Any]) -> list[Any]:
        """A logged call stands, though the context of a later step may rule its tool out."""
        replies = self._turn.to_replay
        if len(replies) <= int(self._turn.recording.is_held):  # the newest step's calls may have yet to run
            return []
        names = {call.name for call in replies[0].calls} - {tool.name for tool in enabled}
        return [tool for tool in agent.tools if tool.name in names]

    def _model(self, model: str | Model | None) -> str | Model | None:
        """A name stays a name, for the SDK derives default settings from it."""
        return RecordedModel(model, self._turn) if isinstance(model, Model) else model

    def _handoff(self, way: Handoff[Any, Any]) -> Handoff[Any, Any]:
        turn = self._turn

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            target = await way.on_invoke_handoff(context, arguments)
            if not turn.is_past:
                call_id = next(call["id"] for call in turn.calls if call["name"] == way.tool_name)
                await turn.recording.run.guard(
                    call_id, lambda _: way.get_transfer_message(target), step=turn.step
                )
            return self.agent(target)

        copied = copy.copy(way)
        copied.on_invoke_handoff = invoke
        # A paused state is saved by walking these links, and must come upon the copies.
        if isinstance(target := way._agent_ref and way._agent_ref(), Agent):
            copied._agent_ref = handoff(self.agent(target))._agent_ref
        return copied
