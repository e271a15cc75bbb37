"""One scripted agent on the OpenAI Agents SDK or on pydantic-ai, called whole or streamed.

A script's step is the answer's text, or a list of `(call id, tool, arguments)`.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

import agents
import pydantic_ai
from agents.mcp import MCPServerStdio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from fastmcp.client.transports import StdioTransport
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from firstcause.integrations.openai_agents import RecordedRunner
from firstcause.integrations.pydantic_ai import RecordedAgent

SHOP = str(Path(__file__).with_name("mcp_shop.py"))


@dataclass
class Ending:
    text: str | None
    waiting: dict
    """The arguments that the framework shows of each call that waits."""
    approval: dict = field(default_factory=dict, compare=False, repr=False)
    """The options that approve them all, in the framework's own way."""


class Desk:
    def __init__(self, store, stream, *script, tools=()):
        self.store, self.stream, self.script, self.declared = store, stream, list(script), tools
        self.tools, self.options, self.told, self.ledger = [], {}, {}, None
        self.hold = {}

    def run(self, said=None, **options):
        return asyncio.run(self.run_async(said, **options))


class OpenAIDesk(Desk):
    def add(self, function, *, needs_approval=False, timeout=None):
        options = {"needs_approval": needs_approval, "timeout": timeout, "strict_mode": False}
        self.tools.append(agents.function_tool(function, **options))

    def connect(self, ledger, **options):
        self.ledger, self.server_options = ledger, options

    def respond(self, request):
        self.told = {item["call_id"]: str(item["output"]) for item in request.input if "output" in item}
        step = self.script.pop(0)
        if isinstance(step, str):
            return ModelStep([assistant_message(step)])
        return ModelStep([function_call(name, given, call_id=call_id) for call_id, name, given in step])

    async def run_async(self, said=None, *, state=None, **options):
        runner = RecordedRunner(self.store, tools=self.declared, **self.hold)
        model = ScriptedModel([ModelStep.respond(self.respond)] * 10)
        agent = agents.Agent("a", model=model, tools=self.tools, **self.options)
        async with AsyncExitStack() as stack:
            if self.ledger:
                command = {"command": sys.executable, "args": [SHOP, str(self.ledger)]}
                server = MCPServerStdio(command, client_session_timeout_seconds=60, **self.server_options)
                self.server = await stack.enter_async_context(server)
                agent.mcp_servers = [server]
            run = runner.run_streamed if self.stream else runner.run
            result = await run(agent, state or said, run_id="r1", **options)
            if self.stream:
                async for _ in result.stream_events():
                    pass
        state = result.to_state() if result.interruptions else None
        for item in result.interruptions:
            state.approve(item)
        waiting = {item.call_id: json.loads(item.raw_item.arguments) for item in result.interruptions}
        return Ending(result.final_output, waiting, {"state": state})


class PydanticDesk(Desk):
    def add(self, function, *, needs_approval=False, timeout=None):
        self.tools.append(pydantic_ai.Tool(function, requires_approval=needs_approval, timeout=timeout))

    def connect(self, ledger, **options):
        transport = StdioTransport(sys.executable, [SHOP, str(ledger)], keep_alive=False)
        self.options["toolsets"] = [MCPToolset(transport, init_timeout=60, **options)]

    def next_step(self, messages):
        returns = [part for each in messages for part in each.parts if part.part_kind == "tool-return"]
        self.told = {part.tool_call_id: part.model_response_str() for part in returns}
        return self.script.pop(0)

    def respond(self, messages, _):
        step = self.next_step(messages)
        if isinstance(step, str):
            return ModelResponse([TextPart(step)])
        return ModelResponse([ToolCallPart(name, given, call_id) for call_id, name, given in step])

    async def respond_in_parts(self, messages, _):
        step = self.next_step(messages)
        if isinstance(step, str):
            yield step
            return
        for place, (call_id, name, given) in enumerate(step):
            yield {place: DeltaToolCall(name, json.dumps(given), tool_call_id=call_id)}

    @property
    def agent(self):
        model = FunctionModel(self.respond, stream_function=self.respond_in_parts)
        options = {"output_type": [str, pydantic_ai.DeferredToolRequests], "retries": 5} | self.options
        agent = pydantic_ai.Agent(model, name="a", tools=self.tools, **options)
        return RecordedAgent(agent, self.store, tools=self.declared, **self.hold)

    async def run_async(self, said=None, **options):
        if self.stream:
            async with self.agent.run_stream(said, run_id="r1", **options) as result:
                output = await result.get_output()
        else:
            result = await self.agent.run(said, run_id="r1", **options)
            output = result.output
        if not isinstance(output, pydantic_ai.DeferredToolRequests):
            return Ending(output, {})
        results = output.build_results(approve_all=True)
        approval = {"message_history": result.all_messages(), "deferred_tool_results": results}
        return Ending(None, {part.tool_call_id: part.args_as_dict() for part in output.approvals}, approval)
