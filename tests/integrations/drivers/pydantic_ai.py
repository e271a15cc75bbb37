import asyncio
import json
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ToolDenied, UsageLimits
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

import firstcause
from firstcause.integrations.pydantic_ai import RecordedAgent
from tests.integrations import world as given


def usage():
    return RequestUsage(input_tokens=given.INPUT_TOKENS, output_tokens=given.OUTPUT_TOKENS)


class Scripted(FunctionModel):
    system = given.PROVIDER

    def __init__(self, world, child):
        super().__init__(self.respond, stream_function=self.stream, model_name=given.MODEL)
        self.world, self.child = world, child

    def next_turn(self, messages):
        parts = [part for message in messages for part in message.parts]
        said = [part.content for part in parts if part.part_kind == "user-prompt"]
        returns = [part for part in parts if part.part_kind == "tool-return"]
        results = {part.tool_call_id: part.model_response_str() for part in returns}
        self.turn = self.world.model(said, results, child=self.child)
        return self.turn

    async def respond(self, messages, _):
        turn = self.next_turn(messages)
        calls = [ToolCallPart(made["name"], made["arguments"], made["id"]) for made in turn.calls]
        return ModelResponse(
            calls or [TextPart(turn.text)], usage=usage(), provider_response_id=turn.request_id
        )

    async def stream(self, messages, _):
        turn = self.next_turn(messages)
        for number, made in enumerate(turn.calls):
            yield {
                number: DeltaToolCall(made["name"], json.dumps(made["arguments"]), tool_call_id=made["id"])
            }
        for word in turn.words:
            yield word
            if turn.stalls:
                await asyncio.Event().wait()

    @asynccontextmanager
    async def request_stream(self, *request):
        """`FunctionModel` gives a stream no id, and estimates its usage."""
        async with super().request_stream(*request) as stream:
            stream.provider_response_id = self.turn.request_id
            as_it_stands = stream.get

            def counted():
                response = as_it_stands()
                response.usage = usage()
                return response

            stream.get = counted
            yield stream


def agent_for(world, store, job, child=False):
    name = "researcher" if child else "refunds"
    output_type = [str, DeferredToolRequests]
    agent = Agent(Scripted(world, child), name=name, instructions=given.SYSTEM, output_type=output_type)
    timeout = given.TOOL_TIMEOUT_S if world.refund_fault == "slow" else None

    @contextmanager
    def errors_as_declared():
        try:
            yield
        except Exception as error:
            if world.errors_to_model:
                raise ToolFailed(str(error)) from error
            raise

    @agent.tool_plain
    def lookup_order(order_id: str):
        with errors_as_declared():
            return world.lookup_order(order_id)

    @agent.tool_plain(requires_approval=world.needs_approval, timeout=timeout)
    def refund(order_id: str, amount_cents: world.cents):
        with errors_as_declared():
            return world.refund(order_id, amount_cents)

    @agent.tool_plain
    async def research(question: str):
        return (await agent_for(world, store, job, child=True).run(question)).output

    return RecordedAgent(agent, store, tools=world.tools, approver=job.approver, **job.hold)


def for_worker(world, store, job):
    return agent_for(world, store, job)


def work(world, store, job):
    return asyncio.run(_work(world, store, job))


async def _work(world, store, job):
    agent, saved = agent_for(world, store, job), Path(world.folder, "messages.json")
    options = {
        "run_id": job.run_id,
        "message_id": job.message_id,
        "usage_limits": UsageLimits(request_limit=None),
    }
    prompt = job.say or (None if saved.exists() else given.REQUEST)
    if job.decisions:
        approvals = {
            key: word == "approve" or ToolDenied(given.REASON) for key, word in job.decisions.items()
        }
        results = DeferredToolResults(
            approvals=approvals, answered_by=dict.fromkeys(approvals, given.APPROVER)
        )
        history = ModelMessagesTypeAdapter.validate_json(saved.read_bytes())
        options |= {"message_history": history, "deferred_tool_results": results}
    if job.stream:
        async with agent.run_stream(prompt, **options) as result:
            if job.cancel:
                async for _ in result.stream_text(delta=True, debounce_by=None):
                    return await result.cancel()
            output = await result.get_output()
    else:
        result = await agent.run(prompt, **options)
        output = result.output
    if isinstance(output, DeferredToolRequests):
        saved.write_bytes(result.all_messages_json())
        asked = {part.tool_call_id for part in output.approvals}
        raise firstcause.Paused(
            job.run_id, [n for n in store.state(job.run_id).next if n.tool_call_id in asked]
        )
    return output
