"""Phaseo. Its other style streams."""

from phaseo_agent import AgentMessage, AgentModelResponse, AgentTool, AgentToolCall, create_agent

from benchmarks.simulation.model import Message
from benchmarks.simulation.scenario import DEFAULTS
from benchmarks.simulation.tools import declarations, function_named, on_error_of
from benchmarks.simulation.ways import MOST_STEPS, Waits
from firstcause.integrations.phaseo import RecordedAgent

_PARAMETERS = {
    "type": "object",
    "properties": {
        "order": {"type": "string"},
        "cents": {"type": "integer"},
        "currency": {"type": "string", "default": DEFAULTS["currency"]},
        "note": {"type": ["string", "null"]},
    },
    "required": ["order", "cents"],
}


class _Client:
    def __init__(self, world):
        self.world = world

    def generate(self, request):
        reply = self.world.answer([Message(m.role, m.content, m.tool_call_id) for m in request.messages])
        calls = [AgentToolCall(call["id"], call["tool"], dict(call["arguments"])) for call in reply.calls]
        return AgentModelResponse(
            AgentMessage("assistant", reply.text, calls), finish_reason=reply.finish_reason
        )

    def stream(self, request):
        yield {"type": "response.completed", "response": self.generate(request)}


def _tool(tool):
    function = function_named(tool.name)
    return AgentTool(
        tool.name,
        lambda input, _: function(**input),
        parameters=_PARAMETERS,
        require_approval=tool.asks_in_the_framework,
        on_error=on_error_of(tool),
    )


def work(world, job):
    streams = world.scenario.other_style
    tools = [_tool(tool) for tool in world.scenario.tools.values()]
    plain = create_agent({"id": "orders", "tools": tools, "max_steps": MOST_STEPS})
    agent = RecordedAgent(plain, world.store, tools=declarations(world.scenario), **job.options)
    options = {"run_id": world.scenario.run_id, "client": _Client(world), **job.identified}
    if job.text and job.turn == 0:
        result = (agent.stream if streams else agent.run)(input=job.text, **options)
    else:
        result = (agent.continue_stream if streams else agent.continue_run)(
            run=job.saved,
            human_input=job.text,
            approvals=[call_id for call_id, is_approved in job.approved.items() if is_approved],
            rejections=[call_id for call_id, is_approved in job.approved.items() if not is_approved],
            **options,
        )
    result = result.result() if streams else result
    if result.run.status == "waiting_for_human":
        raise Waits(result)
    return result.output
