import asyncio
from pathlib import Path

from agents import Agent, RunState, Usage, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseTextDeltaEvent
from pydantic import BaseModel

import firstcause
from firstcause.integrations.openai_agents import RecordedRunner
from tests.integrations import world as given

STEPS = 250
CANNOT = {
    "test_a_decision_that_is_delivered_again_does_not_reach_a_later_call_of_that_id": (
        "the SDK refuses a call whose id the model has used in that run"
    )
}


class Scripted(ScriptedModel):
    provider, model = given.PROVIDER, given.MODEL

    def __init__(self, world, child):
        super().__init__([ModelStep.respond(self.respond)] * STEPS)
        self.world, self.child = world, child

    async def stream_response(self, *request, **more):
        """`ScriptedModel` puts a name of its own in a stream."""
        async for event in super().stream_response(*request, **more):
            if event.type == "response.completed":
                event.response.model = self.model
            yield event

    def respond(self, call):
        messages = [item["content"] for item in call.input if item.get("role") == "user"]
        results = {item["call_id"]: item["output"] for item in call.input if "output" in item}
        turn = self.world.model(messages, results, child=self.child)
        if turn.stalls:
            return ModelStep.stream(lambda _: stalled(turn.words[0]))
        output = [function_call(made["name"], made["arguments"], call_id=made["id"]) for made in turn.calls]
        usage = Usage(1, given.INPUT_TOKENS, output_tokens=given.OUTPUT_TOKENS)
        return ModelStep(output or [assistant_message(turn.text)], usage, request_id=turn.request_id)


async def stalled(word):
    place = {"item_id": "m", "content_index": 0, "output_index": 0, "sequence_number": 0}
    yield ResponseTextDeltaEvent(type="response.output_text.delta", delta=word, logprobs=[], **place)
    await asyncio.Event().wait()


def agent_for(world, child=False):
    on_error = {} if world.errors_to_model else {"failure_error_function": None}
    timeout = given.TOOL_TIMEOUT_S if world.refund_fault == "slow" else None

    @function_tool(**on_error)
    def lookup_order(order_id: str):
        return world.lookup_order(order_id)

    @function_tool(needs_approval=world.needs_approval, timeout=timeout, **on_error)
    async def refund(order_id: str, amount_cents: world.cents):
        return await asyncio.to_thread(world.refund, order_id, amount_cents)

    tools = [lookup_order, refund]
    if not child:
        tools.append(
            agent_for(world, True).as_tool("research", "Finds out.", parameters=Question, **on_error)
        )
    name = "researcher" if child else "refunds"
    return Agent(name, instructions=given.SYSTEM, model=Scripted(world, child), tools=tools)


class Question(BaseModel):
    question: str


def for_worker(world, store, job):
    return RecordedRunner(store, tools=world.tools, **job.hold).for_worker(agent_for(world))


def work(world, store, job):
    return asyncio.run(_work(world, store, job))


async def _work(world, store, job):
    agent, saved = agent_for(world), Path(world.folder, "state.json")
    runner = RecordedRunner(store, tools=world.tools, approver=job.approver, **job.hold)
    said = job.say or (None if saved.exists() else given.REQUEST)
    if job.decisions:
        said = await RunState.from_string(agent, saved.read_text())
        for item in said.get_interruptions():
            if job.decisions.get(item.call_id) == "approve":
                said.approve(item)
            elif item.call_id in job.decisions:
                said.reject(item, rejection_message=given.REASON)
    run = runner.run_streamed if job.stream else runner.run
    result = await run(
        agent, said, run_id=job.run_id, message_id=job.message_id, actor=given.APPROVER, max_turns=STEPS
    )
    if job.stream:
        async for event in result.stream_events():
            if job.cancel and event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                result.cancel()
    if result.interruptions:
        saved.write_text(result.to_state().to_string())
        asked = {item.call_id for item in result.interruptions}
        raise firstcause.Paused(
            job.run_id, [n for n in store.state(job.run_id).next if n.tool_call_id in asked]
        )
    return result.final_output
