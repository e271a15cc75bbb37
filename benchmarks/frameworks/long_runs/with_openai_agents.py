import asyncio

from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool
from agents.testing import assistant_message, function_call

from benchmarks.frameworks.long_runs import ANSWER, REQUEST, RUN_ID, Script, look_up
from firstcause.integrations.openai_agents import RecordedRunner


def run(script: Script):
    class Scripted(Model):
        async def get_response(self, *_, **__):
            call = script.next_call()
            item = function_call("look_up", call[1], call_id=call[0]) if call else assistant_message(ANSWER)
            return ModelResponse([item], Usage(), None)

        def stream_response(self, *_, **__):
            raise NotImplementedError("this run does not stream")

    agent = Agent("orders", model=Scripted(), tools=[function_tool(look_up)])
    runner, named = (RecordedRunner(**script.recording), {"run_id": RUN_ID}) if script.store else (Runner, {})
    asyncio.run(runner.run(agent, REQUEST, max_turns=script.steps, **named))
