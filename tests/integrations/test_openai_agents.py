"""What is particular to the OpenAI Agents SDK."""

import asyncio
import json

import httpx
import mcp.types
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    LocalShellTool,
    MaxTurnsExceeded,
    ModelBehaviorError,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    input_guardrail,
    tool_output_guardrail,
)
from agents.mcp import MCPServer
from agents.models.openai_provider import OpenAIProvider
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI
from pydantic import BaseModel

from firstcause import Cancelled, Failed, Refused, Tool
from firstcause.integrations.openai_agents import RecordedRunner
from tests.integrations.world import ServiceError

PAY = [function_call("pay", {"cents": 5}, call_id="c1")]
DONE = [assistant_message("Done.")]


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def runner(store):
    return RecordedRunner(store, tools=[Tool(name="pay", effect="write")])


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def declared(**options):
        @function_tool(**options)
        def pay(cents: int):
            paid.append(cents)
            return "paid"

        return pay

    return declared


def run(runner, agent, said=None, *, stream=False, **options):
    async def streamed():
        result = await runner.run_streamed(agent, said, run_id="r1", **options)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(streamed()) if stream else runner.run_sync(agent, said, run_id="r1", **options)


def approving(result):
    state = result.to_state()
    for item in result.interruptions:
        state.approve(item)
    return state


def test_the_real_client_sends_reasoning_back_after_a_resume(runner, store, pay, paid):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    outputs, sent = [[reasoning, PAY[0].model_dump(exclude_none=True)], [DONE[0].model_dump()]], []

    def respond(request):
        sent.append(json.loads(request.content))
        details = {
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 1},
        }
        usage = {"input_tokens": 3, "output_tokens": 2, "total_tokens": 5, **details}
        body = {"id": f"resp_{len(sent)}", "status": "completed", "output": outputs.pop(0), "usage": usage}
        return httpx.Response(200, json=body, headers={"x-request-id": f"req_{len(sent)}"})

    client = AsyncOpenAI(
        api_key="none", http_client=httpx.AsyncClient(transport=httpx.MockTransport(respond))
    )
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
    agent = Agent("a", model="gpt-5", tools=[pay(needs_approval=True)])
    run(runner, agent, "Pay.", run_config=config)
    store.decide("r1", "c1", "approve")
    result = run(runner, agent, run_config=config)

    assert (result.final_output, paid, result.context_wrapper.usage.total_tokens) == ("Done.", [5], 10)
    assert sent[1]["input"][1] == reasoning and sent[1]["input"][3]["output"] == "paid"
    turns = [
        (each.provider, each.model, each.request_id) for each in store.events("r1", type="model.responded")
    ]
    assert turns == [("openai", "gpt-5", "req_1"), ("openai", "gpt-5", "req_2")]


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff], ids=["agent", "handoff()"])
def test_a_handoff_stays_in_the_run_and_survives_a_pause(runner, store, pay, paid, wrap):
    tool, model = pay(needs_approval=True), ScriptedModel([PAY, DONE, [assistant_message("Bye.")]])
    billing = Agent("billing", instructions="Bill.", model=model, tools=[tool])
    transfer = [function_call("transfer_to_billing", {}, call_id="h1")]
    triage = Agent("triage", instructions="Sort.", model=ScriptedModel([transfer]), handoffs=[wrap(billing)])
    billing.handoffs.append(triage)

    paused = run(runner, triage, "Pay.")
    assert "billing" in paused.to_state().to_string()
    result = run(runner, triage, approving(paused))
    assert (result.final_output, result.last_agent.name, paid) == ("Done.", "billing", [5])
    assert run(runner, result.last_agent, "Thanks.").final_output == "Bye."
    assert run(runner, triage).final_output == "Bye."

    assert store.call("r1", "h1").settled == "succeeded"
    said = [each.data["content"] for each in store.events("r1", type="message.added")]
    assert said == ["Sort.", "Pay.", "Bill.", "Thanks."]
    assert billing.model is model and billing.tools == [tool] and tool.needs_approval is True


def test_a_run_that_waits_gives_its_interruptions_to_any_process(runner, store, pay, paid):
    agent = Agent("a", model=ScriptedModel([PAY, DONE]), tools=[pay(needs_approval=True)])
    run(runner, agent, "Pay.")
    seq = store.run("r1").seq
    again = run(runner, agent)
    assert store.run("r1").seq == seq
    assert (run(runner, agent, approving(again)).final_output, paid) == ("Done.", [5])


def test_a_state_of_another_run_approves_nothing(runner, pay, paid):
    tools, more = [pay(needs_approval=True)], [function_call("pay", {"cents": 999}, call_id="c1")]
    small = runner.run_sync(Agent("a", model=ScriptedModel([PAY]), tools=tools), "Pay.", run_id="other")
    agent = Agent("a", model=ScriptedModel([more]), tools=tools)
    run(runner, agent, "Pay.")
    with pytest.raises(Refused, match="not of this run"):
        run(runner, agent, approving(small))
    assert paid == []


def test_a_message_cannot_drop_a_call_that_was_approved(runner, store, pay):
    agent = Agent("a", model=ScriptedModel([PAY]), tools=[pay(needs_approval=True)])
    run(runner, agent, "Pay.")
    store.decide("r1", "c1", "approve")
    with pytest.raises(Refused, match=r"c1 \(pay\) is not done"):
        run(runner, agent, "Anything else?")


def test_an_approval_rule_is_asked_about_each_call(runner, pay, paid):
    async def is_large(_, arguments, __):
        return arguments["cents"] > 100

    large = [function_call("pay", {"cents": 500}, call_id="c2")]
    agent = Agent("a", model=ScriptedModel([PAY, large]), tools=[pay(needs_approval=is_large)])
    assert ([item.call_id for item in run(runner, agent, "Pay.").interruptions], paid) == (["c2"], [5])


@pytest.mark.parametrize(("arguments", "told"), [('{"cents": "all"}', "cents"), ('{"cents": ', "JSON")])
def test_wrong_arguments_go_to_the_model_and_not_to_a_person(runner, store, pay, paid, arguments, told):
    model = ScriptedModel([[function_call("pay", arguments, call_id="c1")], DONE])
    result = run(runner, Agent("a", model=model, tools=[pay(needs_approval=True)]), "Pay.")
    assert (result.final_output, paid, store.call("r1", "c1").attempts) == ("Done.", [], 0)
    assert told in model.last_call.input[-1]["output"]


@pytest.mark.parametrize("needs_approval", [False, True])
def test_a_call_with_no_arguments_at_all_waits_only_if_its_tool_says_so(runner, store, needs_approval):
    ping = function_tool(lambda: "pong", name_override="ping", needs_approval=needs_approval)
    agent = Agent("a", model=ScriptedModel([[function_call("ping", "", call_id="c1")], DONE]), tools=[ping])
    result = run(runner, agent, "Ping.")
    assert store.state("r1").status == ("waiting" if needs_approval else "completed")
    assert run(runner, agent, approving(result)).final_output == "Done."


def test_the_users_error_function_gets_the_safe_error(runner, store):
    @function_tool(failure_error_function=lambda _, error: f"{type(error).__name__}: {error}")
    def pay(cents: int):
        raise ServiceError(403, "password=hunter2hunter2 is wrong")

    model = ScriptedModel([PAY, DONE])
    run(runner, Agent("a", model=model, tools=[pay]), "Pay.")
    told = model.last_call.input[-1]["output"]
    assert told.startswith("Failed: ") and "hunter2" not in told
    assert store.call("r1", "c1").on_error == "return-to-model"


@pytest.mark.parametrize("stream", [False, True])
def test_a_refused_write_that_failed_the_run_is_tried_again_only_once_approved(runner, store, stream):
    errors = [ServiceError(403, "no")]

    @function_tool(failure_error_function=None)
    def pay(cents: int):
        if errors:
            raise errors.pop()

    agent = Agent("a", model=ScriptedModel([PAY, DONE]), tools=[pay])
    with pytest.raises(Failed):
        run(runner, agent, "Pay.", stream=stream)
    assert store.state("r1").stop_reason == "tool_failed"
    paused = run(runner, agent, stream=stream)
    assert store.call("r1", "c1").attempts == 1
    assert run(runner, agent, approving(paused), stream=stream).final_output == "Done."


def test_the_sdks_own_model_retries_are_each_in_the_log(runner, store):
    retry = ModelRetrySettings(max_retries=1, backoff={"initial_delay": 0}, policy=lambda _: True)
    model = ScriptedModel([ModelStep.raise_error(ServiceError(503, "busy")), DONE])
    run(runner, Agent("a", model=model, model_settings=ModelSettings(retry=retry)), "Hello.")
    kinds = [(each.type, each.step) for each in store.events("r1") if each.type.startswith("model.")]
    assert kinds == [(f"model.{kind}", 0) for kind in ("requested", "failed", "requested", "responded")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_out_of_turns_says_so_and_goes_on_with_more(runner, store, pay, paid, stream):
    agent = Agent("a", model=ScriptedModel([PAY, DONE]), tools=[pay()])
    with pytest.raises(MaxTurnsExceeded):
        run(runner, agent, "Pay.", max_turns=1, stream=stream)
    assert (store.state("r1").status, store.state("r1").stop_reason) == ("failed", "max_turns")
    assert (run(runner, agent, stream=stream).final_output, paid) == ("Done.", [5])


@pytest.mark.parametrize("stream", [False, True])
def test_a_guardrail_is_the_stop_reason(runner, store, stream):
    guardrail = input_guardrail(lambda *_: GuardrailFunctionOutput(None, True), run_in_parallel=False)
    with pytest.raises(InputGuardrailTripwireTriggered):
        run(
            runner,
            Agent("a", model=ScriptedModel([DONE]), input_guardrails=[guardrail]),
            "Hi.",
            stream=stream,
        )
    assert (store.state("r1").stop_reason, store.run("r1").held) == ("guardrail", False)


def test_a_result_that_a_guardrail_withheld_stays_withheld_in_the_next_turn(runner, pay):
    guardrail = tool_output_guardrail(lambda _: ToolGuardrailFunctionOutput.reject_content("Withheld."))
    model = ScriptedModel([PAY, DONE, DONE])
    agent = Agent("a", model=model, tools=[pay(tool_output_guardrails=[guardrail])])
    run(runner, agent, "Pay.")
    run(runner, agent, "And?")
    assert [call.input[2]["output"] for call in model.calls[1:]] == ["Withheld.", "Withheld."]


def test_a_response_that_failed_the_run_is_asked_for_again_and_typed_output_comes_back(runner):
    class Total(BaseModel):
        cents: int

    agent = Agent("a", model=ScriptedModel([PAY, [assistant_message('{"cents": 5}')]]), output_type=Total)
    with pytest.raises(ModelBehaviorError):
        run(runner, agent, "Add up.")
    assert run(runner, agent).final_output == run(runner, agent).final_output == Total(cents=5)


def test_a_session_is_read_at_the_start_and_written_once(runner, pay):
    session, model = SQLiteSession("s"), ScriptedModel([PAY, DONE])
    asyncio.run(session.add_items([{"role": "user", "content": "Earlier."}]))
    agent = Agent("a", model=model, tools=[pay(needs_approval=True)])
    state = approving(run(runner, agent, "Pay.", session=session))
    for _ in range(2):
        run(runner, agent, state, session=session)
    kept = asyncio.run(session.get_items())
    session.close()
    assert kept[:-1] == model.last_call.input and len(kept) == 5


def test_a_runs_only_message_again_is_a_new_turn_only_when_that_is_said(runner):
    agent = Agent("a", model=ScriptedModel([DONE, [assistant_message("Again.")]]))
    outputs = [run(runner, agent, "Yes.", new_turn=is_new).final_output for is_new in (False, False, True)]
    assert outputs == ["Done.", "Done.", "Again."]


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancellation_in_the_store_stops_a_model_that_is_silent(runner, store, stream):
    async def stall(_):
        store.cancel("r1")
        await asyncio.Event().wait()

    agent = Agent("a", model=ScriptedModel([ModelStep.respond(stall), DONE]))
    with pytest.raises(Cancelled):
        run(runner, agent, "Hi.", stream=stream)
    assert (store.state("r1").status, store.run("r1").held) == ("cancelled", False)
    store.reopen("r1")
    assert run(runner, agent).final_output == "Done."


def test_a_cancelled_task_cancels_the_run(runner, store):
    async def cancelled():
        asked = asyncio.Event()

        async def stall(_):
            asked.set()
            await asyncio.Event().wait()

        agent = Agent("a", model=ScriptedModel([ModelStep.respond(stall)]))
        task = asyncio.create_task(runner.run(agent, "Hi.", run_id="r1"))
        await asked.wait()
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    assert (store.state("r1").status, store.run("r1").held) == ("cancelled", False)


def test_a_tool_that_cannot_be_guarded_is_refused_before_the_model_is_asked(runner):
    model = ScriptedModel([DONE])
    with pytest.raises(Refused, match="LocalShellTool"):
        run(runner, Agent("a", model=model, tools=[LocalShellTool(lambda _: "")]), "Hi.")
    assert model.calls == ()


def test_the_tools_of_an_mcp_server_are_guarded_too(runner, store, paid):
    class Server(MCPServer):
        name = "payments"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [mcp.types.Tool(name="pay", inputSchema={"type": "object", "properties": {}})]

        async def call_tool(self, _, arguments, meta=None):
            paid.append(arguments["cents"])
            return mcp.types.CallToolResult(content=[mcp.types.TextContent(type="text", text="paid")])

    model = ScriptedModel([PAY, ModelStep.raise_error(ServiceError(503, "busy")), DONE])
    agent = Agent("a", model=model, mcp_servers=[Server(require_approval="always")])
    state = approving(run(runner, agent, "Pay."))
    with pytest.raises(ServiceError):
        run(runner, agent, state)
    assert (run(runner, agent, state).final_output, paid) == ("Done.", [5])
    assert model.calls[1].input == model.calls[2].input


def test_a_write_does_not_take_the_effect_of_another_agents_tool_of_its_name(store, pay):
    other = Agent("b", tools=[Agent("c").as_tool("pay", "Asks about a payment.")])
    agent = Agent("a", model=ScriptedModel([PAY, DONE]), tools=[pay()], handoffs=[other])
    run(RecordedRunner(store), agent, "Pay.")
    assert store.call("r1", "c1").effect == "write"
