from functools import partial

from phaseo_agent import (
    AgentMessage,
    AgentModelResponse,
    AgentTool,
    AgentToolCall,
    AgentToolDecision,
    create_agent,
)
from pydantic import create_model

from firstcause.integrations.phaseo import RecordedAgent
from tests.integrations import world as given


class Scripted:
    """`ask(user_messages, results)` gives each `Turn`."""

    def __init__(self, ask):
        self.ask = ask

    def _turn(self, request):
        said = [each.content for each in request.messages if each.role == "user"]
        return self.ask(
            said, {each.tool_call_id: each.content for each in request.messages if each.role == "tool"}
        )

    def generate(self, request):
        return _response(self._turn(request))

    def stream(self, request):
        turn = self._turn(request)
        for word in turn.words:
            yield {"type": "response.output_text.delta", "delta": word}
            if turn.stalls:
                request.cancel_event.wait(given.PATIENCE_S)
                return
        yield {"type": "response.completed", "response": _response(turn)}


def _response(turn):
    calls = [AgentToolCall(each["id"], each["name"], each["arguments"]) for each in turn.calls]
    return AgentModelResponse(
        AgentMessage("assistant", turn.text or "", calls),
        {"input_tokens": given.INPUT_TOKENS, "output_tokens": given.OUTPUT_TOKENS},
        turn.request_id,
        provider=given.PROVIDER,
        model=given.MODEL,
        finish_reason="tool_calls" if calls else "stop",
    )


def agent_for(world, store, job, child=False):
    def research(input, _):
        client = Scripted(partial(world.model, child=True))
        return agent_for(world, store, job, True).run(input=input["question"], client=client).output

    on_error = "return-to-model" if world.errors_to_model else "fail-run"
    tools = [
        AgentTool("lookup_order", lambda input, _: world.lookup_order(**input), on_error=on_error),
        AgentTool(
            "refund",
            lambda input, _: world.refund(**dict(input)),
            input_schema=create_model("Refund", order_id=str, amount_cents=world.cents),
            require_approval=world.needs_approval,
            timeout_ms=int(given.TOOL_TIMEOUT_S * 1000) if world.refund_fault == "slow" else None,
            on_error=on_error,
        ),
        AgentTool("research", research, on_error=on_error),
    ]
    name = "researcher" if child else "refunds"
    agent = create_agent({"id": name, "instructions": given.SYSTEM, "tools": tools, "max_steps": 1000})
    return RecordedAgent(agent, store, tools=world.tools, approver=job.approver, **job.hold)


def for_worker(world, store, job):
    return agent_for(world, store, job).for_worker(client=Scripted(world.model))


def work(world, store, job):
    agent, options = agent_for(world, store, job), {"run_id": job.run_id, "client": Scripted(world.model)}
    options["message_id"] = job.message_id
    if agent.load(job.run_id) is None:
        result = (agent.stream if job.stream else agent.run)(input=job.say or given.REQUEST, **options)
    else:
        decided = job.decisions.items()
        result = (agent.continue_stream if job.stream else agent.continue_run)(
            approvals=[call for call, decision in decided if decision == "approve"],
            rejections=[
                AgentToolDecision(call, given.REASON) for call, decision in decided if decision == "reject"
            ],
            human_input=job.say,
            actor=given.APPROVER,
            **options,
        )
    if job.stream:
        try:
            for _ in result.text_stream():
                if job.cancel:
                    result.cancel()
        except InterruptedError:
            return None
        result = result.result()
    if result.run.status == "waiting_for_human":
        raise agent.paused(job.run_id)
    return result.output
