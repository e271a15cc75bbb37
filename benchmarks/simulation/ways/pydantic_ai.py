"""pydantic-ai. In its other style a tool's failure reaches the model as a `ModelRetry`."""

import asyncio
from functools import cache, wraps

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry, Tool, UsageLimits
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.simulation.model import Message
from benchmarks.simulation.tools import declarations, function_named
from benchmarks.simulation.ways import MOST_STEPS, Waits
from firstcause.integrations.pydantic_ai import RecordedAgent

_ROLES = {"user-prompt": "user", "text": "assistant", "tool-return": "tool", "retry-prompt": "tool"}


def _model(world):
    async def respond(messages, _):
        parts = [part for message in messages for part in message.parts if part.part_kind in _ROLES]
        reply = world.answer(
            [Message(_ROLES[p.part_kind], str(p.content), getattr(p, "tool_call_id", None)) for p in parts]
        )
        calls = [ToolCallPart(call["tool"], dict(call["arguments"]), call["id"]) for call in reply.calls]
        finish_reason = "tool_call" if reply.finish_reason == "tool_calls" else reply.finish_reason
        return ModelResponse([TextPart(reply.text), *calls], finish_reason=finish_reason)

    return FunctionModel(respond)


@cache
def _tool(name, needs_approval, failure):
    """`failure` is what tells the model of an exception. Without one, that fails the run."""
    function = function_named(name)

    @wraps(function)
    def telling_the_model(*args, **arguments):
        try:
            return function(*args, **arguments)
        except Exception as error:
            raise failure(str(error)) from error

    return Tool(
        telling_the_model if failure else function, requires_approval=needs_approval, max_retries=MOST_STEPS
    )


def work(world, job):
    failure = ModelRetry if world.scenario.other_style else ToolFailed
    tools = [
        _tool(t.name, t.asks_in_the_framework, None if t.fails_run else failure)
        for t in world.scenario.tools.values()
    ]
    plain = Agent(_model(world), name="orders", output_type=[str, DeferredToolRequests], tools=tools)
    agent = RecordedAgent(plain, world.store, tools=declarations(world.scenario), **job.options)
    options = {"run_id": world.scenario.run_id, "usage_limits": UsageLimits(request_limit=MOST_STEPS)}
    if job.approved:
        results = DeferredToolResults(approvals=job.approved)
        options |= {"message_history": job.saved.all_messages(), "deferred_tool_results": results}
    result = asyncio.run(agent.run(job.text, **options, **job.identified))
    if isinstance(result.output, DeferredToolRequests):
        raise Waits(result)
    return result.output
