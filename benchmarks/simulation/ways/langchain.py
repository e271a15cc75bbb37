"""LangChain: `invoke` with one review for a whole reply, and in its other style `ainvoke` with one a call."""

from functools import cache, partial

from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.tools import StructuredTool

from benchmarks.simulation.tools import function_named
from benchmarks.simulation.ways import langgraph
from firstcause.integrations.langchain import create_agent
from tests.support.graphs import answers_to_reviews


@cache
def _tool(name):
    return StructuredTool.from_function(function_named(name))


def work(world, job):
    scenario, tools = world.scenario, world.scenario.tools.values()
    retry = ToolRetryMiddleware(
        on_failure="error" if any(t.fails_run for t in tools) else "continue", initial_delay=0
    )
    review = HumanInTheLoopMiddleware(
        {t.name: t.asks_in_the_framework for t in tools},
        interrupt_mode="per_call" if scenario.other_style else "batched",
    )
    middleware = [retry, review] if scenario.seed % 2 else [review, retry]
    plain = create_agent(langgraph.Model(world=world), [_tool(t.name) for t in tools], middleware=middleware)
    decisions = {call: {"type": "approve" if yes else "reject"} for call, yes in job.approved.items()}
    return langgraph.run(plain, world, job, partial(answers_to_reviews, decisions))
