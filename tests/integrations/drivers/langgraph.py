"""`invoke` runs the classic graph with one node for all calls, and `astream` the prebuilt agent."""

import asyncio
import json
from contextlib import aclosing
from functools import partial
from pathlib import Path

from langchain_core.messages import AIMessageChunk
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

import firstcause
from firstcause.integrations.langgraph import ToolNode, record
from tests.integrations import world as given
from tests.support.graphs import Scripted, calls_by_interrupt, classic_agent, prebuilt_agent


def graph_for(world, store, job, child=False):
    @tool
    def lookup_order(order_id: str):
        """Looks an order up."""
        return world.lookup_order(order_id)

    @tool
    def refund(order_id: str, amount_cents: world.cents):
        """Pays an amount back."""
        if world.needs_approval and not interrupt({"tool_call_id": firstcause.current_call().tool_call_id}):
            return "not refunded"
        return world.refund(order_id, amount_cents)

    @tool
    def research(question: str):
        """Asks a sub-agent."""
        return graph_for(world, store, job, True).invoke({"messages": [question]})["messages"][-1].text

    node = ToolNode([lookup_order, refund, research], handle_tool_errors=world.errors_to_model)
    graph = (prebuilt_agent if job.stream else classic_agent)(
        Scripted(ask=partial(world.model, child=child)), node
    )
    return record(graph, store, tools=world.tools, approver=job.approver, **job.hold)


def for_worker(world, store, job):
    return graph_for(world, store, job)


def work(world, store, job):
    words = {"approve": True, "reject": {"approved": False, "reason": given.REASON}}

    def answers(shown):
        return {key: words[job.decisions[call]] for key, (call,) in shown.items() if call in job.decisions}

    return run(graph_for(world, store, job), world, job, answers)


def run(graph, world, job, answers):
    """`answers` gets the calls of each interrupt that was last shown, by its id."""
    saved = Path(world.folder, "interrupts.json")
    config = {
        "configurable": {"thread_id": job.run_id, "message_id": job.message_id},
        "recursion_limit": 1000,
    }
    said = job.say or (None if graph.get_state(config).values else given.REQUEST)
    asked = said and {"messages": [("user", said)]}
    if job.decisions:
        asked = Command(resume=answers(json.loads(saved.read_text())))
    if job.stream:
        result = asyncio.run(_streamed(graph, asked, config, job))
    else:
        result = graph.invoke(asked, config, actor=given.APPROVER)
    if result and "__interrupt__" in result:
        shown = calls_by_interrupt(result)
        saved.write_text(json.dumps(shown))
        paused = graph.paused(config)
        assert {call.tool_call_id for call in paused.calls} == {
            call for each in shown.values() for call in each
        }
        raise paused
    return result and result["messages"][-1].text


async def _streamed(graph, asked, config, job):
    values, interrupts = {}, []
    modes = ["messages", "updates", "values"]
    async with aclosing(graph.astream(asked, config, stream_mode=modes, actor=given.APPROVER)) as stream:
        async for mode, chunk in stream:
            if mode == "values":
                values = chunk
            elif mode == "updates":
                interrupts += chunk.get("__interrupt__", ())
            elif job.cancel and isinstance(chunk[0], AIMessageChunk) and chunk[0].text:
                return None
    return values | ({"__interrupt__": interrupts} if interrupts else {})
