"""The OpenAI Agents SDK. Its other style streams."""

import asyncio
from functools import cache, partial

from agents import Agent, RunState, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from benchmarks.simulation.model import Message
from benchmarks.simulation.tools import declarations, function_named
from benchmarks.simulation.ways import MOST_STEPS, Waits
from firstcause.integrations.openai_agents import RecordedRunner


def _message(item):
    if "output" in item:
        return Message("tool", str(item["output"]), item["call_id"])
    content = item.get("content", "")
    return Message(item.get("role"), content if isinstance(content, str) else content[0]["text"])


def _respond(world, request):
    reply = world.answer([_message(item) for item in request.input])
    calls = [function_call(call["tool"], call["arguments"], call_id=call["id"]) for call in reply.calls]
    if reply.is_cut_off:  # the SDK has no finish reason
        calls[-1].status = "incomplete"
    said = assistant_message(reply.text)
    for index, item in enumerate([said, *calls]):
        item.id = f"item {index} of {reply.text}"
    return ModelStep([said, *calls])


@cache
def _tool(name, needs_approval, fails_run):
    on_error = {"failure_error_function": None} if fails_run else {}
    return function_tool(function_named(name), needs_approval=needs_approval, **on_error)


def work(world, job):
    return asyncio.run(_work(world, job))


async def _work(world, job):
    model = ScriptedModel([ModelStep.respond(partial(_respond, world))] * MOST_STEPS)
    tools = [_tool(t.name, t.asks_in_the_framework, t.fails_run) for t in world.scenario.tools.values()]
    agent = Agent("orders", model=model, tools=tools)
    runner, given = RecordedRunner(world.store, tools=declarations(world.scenario), **job.options), job.text
    if job.approved:
        given = await RunState.from_string(agent, job.saved.to_state().to_string())
        for item in given.get_interruptions():
            if item.call_id in job.approved:
                (given.approve if job.approved[item.call_id] else given.reject)(item)
    run = runner.run_streamed if world.scenario.other_style else runner.run
    result = await run(agent, given, run_id=world.scenario.run_id, max_turns=MOST_STEPS, **job.identified)
    if world.scenario.other_style:
        async for _ in result.stream_events():
            pass
    if result.interruptions:
        raise Waits(result)
    return result.final_output
