"""LangGraph: `invoke` on the classic graph, and in its other style `ainvoke` on the prebuilt agent."""

import asyncio
from functools import cache, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.types import Command, interrupt

import firstcause
from benchmarks.simulation.model import Message
from benchmarks.simulation.tools import declarations, function_named
from benchmarks.simulation.ways import MOST_STEPS, Waits
from firstcause.integrations.langgraph import ToolNode, record
from tests.support.graphs import calls_by_interrupt, classic_agent, prebuilt_agent

_ROLES = {"human": "user", "ai": "assistant"}


class Model(BaseChatModel):
    world: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        reply = self.world.answer(
            [Message(_ROLES.get(m.type, m.type), m.text, getattr(m, "tool_call_id", None)) for m in messages]
        )
        calls = [{"id": c["id"], "name": c["tool"], "args": dict(c["arguments"])} for c in reply.calls]
        message = AIMessage(
            reply.text, tool_calls=calls, response_metadata={"finish_reason": reply.finish_reason}
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


@cache
def _tool(name, needs_approval):
    function = function_named(name)

    @wraps(function)
    def asking_first(**arguments):
        is_approved = interrupt({"tool_call_id": firstcause.current_call().tool_call_id})
        return function(**arguments) if is_approved else "declined"

    return StructuredTool.from_function(asking_first if needs_approval else function)


def work(world, job):
    scenario, tools = world.scenario, world.scenario.tools.values()
    node = ToolNode(
        [_tool(t.name, t.asks_in_the_framework) for t in tools],
        handle_tool_errors=not any(t.fails_run for t in tools),
    )
    plain = (prebuilt_agent if scenario.other_style else classic_agent)(Model(world=world), node)

    def answers(shown):
        return {key: job.approved[call] for key, (call,) in shown.items() if call in job.approved}

    return run(plain, world, job, answers)


def run(plain, world, job, answers):
    """`answers` gets the calls of each interrupt that was shown, by its id."""
    scenario = world.scenario
    graph = record(plain, world.store, tools=declarations(scenario), **job.options)
    config = {"configurable": {"thread_id": scenario.run_id}, "recursion_limit": MOST_STEPS}
    given = job.text and {"messages": [HumanMessage(job.text, id=job.message_id)]}
    if job.approved:
        given = Command(resume=answers(job.saved))
    result = (
        asyncio.run(graph.ainvoke(given, config)) if scenario.other_style else graph.invoke(given, config)
    )
    if "__interrupt__" in result:
        raise Waits(calls_by_interrupt(result))
    return result["messages"][-1].text
