import asyncio

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model

from benchmarks.frameworks.long_runs import ANSWER, REQUEST, RUN_ID, Script, look_up
from firstcause.integrations.pydantic_ai import RecordedAgent


def run(script: Script):
    class Scripted(Model):
        """`FunctionModel` would count the words of the whole history at each step."""

        model_name = system = "scripted"

        async def request(self, *_):
            call = script.next_call()
            return ModelResponse([ToolCallPart("look_up", call[1], call[0]) if call else TextPart(ANSWER)])

    agent = Agent(Scripted(), tools=[look_up], name="orders")
    if script.store:
        agent = RecordedAgent(agent, **script.recording)
    asyncio.run(agent.run(REQUEST, conversation_id=RUN_ID, usage_limits=UsageLimits(request_limit=None)))
