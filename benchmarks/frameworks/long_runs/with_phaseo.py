from phaseo_agent import AgentMessage, AgentModelResponse, AgentTool, AgentToolCall, create_agent

from benchmarks.frameworks.long_runs import ANSWER, REQUEST, RUN_ID, Script, look_up
from firstcause.integrations.phaseo import RecordedAgent


def run(script: Script):
    class Client:
        def generate(self, _request):
            call = script.next_call()
            calls = [AgentToolCall(call[0], "look_up", call[1])] if call else []
            return AgentModelResponse(AgentMessage("assistant", "" if call else ANSWER, calls))

    tool = AgentTool("look_up", lambda input, _: look_up(**input))
    agent = create_agent({"id": "orders", "tools": [tool], "max_steps": script.steps})
    if script.store:
        RecordedAgent(agent, **script.recording).run(input=REQUEST, client=Client(), run_id=RUN_ID)
    else:
        agent.run(input=REQUEST, client=Client())
