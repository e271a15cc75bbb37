"""Each framework's own model clients, against a server whose replies do not end well."""

# ruff: noqa: F811

import asyncio

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from phaseo import Phaseo
from phaseo_agent import AgentDefinition, AgentTool, GatewayAgentClient, create_agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from firstcause import Failed
from firstcause.integrations import langgraph, openai_agents, phaseo
from firstcause.integrations.pydantic_ai import RecordedAgent
from tests.recorder.test_models import no_certificates, server  # noqa: F401
from tests.support.finishes import APPROVAL, CENTS, COMPACTION, DISGUISED, UNFINISHED, assert_failed_by
from tests.support.graphs import classic_agent
from tests.support.providers import Turn


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def stream(request):
    return request.param


class Agents:
    """Each method runs the run "r" on one framework, and returns its answer."""

    def __init__(self, store, server, stream):
        self.store, self.server, self.stream, self.paid = store, server, stream, []

        def pay(cents: int):
            """Pays."""
            self.paid.append(cents)
            return "paid"

        self.pay = pay

    def _client(self, api):
        sdk, kind = (
            (anthropic, anthropic.AsyncAnthropic) if api == "anthropic" else (openai, openai.AsyncOpenAI)
        )
        http = sdk.DefaultAsyncHttpxClient(verify=no_certificates(), trust_env=False)
        return kind(base_url=self.server.url, api_key="none", max_retries=0, http_client=http)

    def run(self, framework, api, *turns):
        self.server.turns[:] = turns
        return asyncio.run(getattr(self, framework)(api))

    async def openai_agents(self, api):
        kind = agents.OpenAIChatCompletionsModel if api == "openai" else agents.OpenAIResponsesModel
        runner = openai_agents.RecordedRunner(self.store)
        async with self._client(api) as client:
            agent = agents.Agent("a", model=kind("m", client), tools=[agents.function_tool(self.pay)])
            if not self.stream:
                return (await runner.run(agent, "Pay.", run_id="r")).final_output
            result = await runner.run_streamed(agent, "Pay.", run_id="r")
            async for _ in result.stream_events():
                pass
            return result.final_output

    async def pydantic_ai(self, api):
        async with self._client(api) as client:
            if api == "anthropic":
                model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
            else:
                kind = OpenAIChatModel if api == "openai" else OpenAIResponsesModel
                model = kind("m", provider=OpenAIProvider(openai_client=client))
            agent = RecordedAgent(pydantic_ai.Agent(model, name="a", tools=[self.pay]), self.store)
            if not self.stream:
                return (await agent.run("Pay.", run_id="r")).output
            async with agent.run_stream("Pay.", run_id="r") as result:
                self.shown = await result.get_output()
            return self.shown

    async def phaseo(self, _):
        tools = [AgentTool("pay", execute=lambda input, _: self.pay(**input))]
        agent = phaseo.RecordedAgent(create_agent(AgentDefinition("a", tools=tools)), self.store)
        client = GatewayAgentClient(client=Phaseo(api_key="none", base_url=self.server.url))
        given = {"input": "Pay.", "run_id": "r", "client": client}
        return (agent.stream(**given).result() if self.stream else agent.run(**given)).output

    def langgraph(self, *replies, build=None):
        model = Replaying(replies=list(replies), disable_streaming=not self.stream)
        plain = build(model) if build else classic_agent(model, langgraph.ToolNode([tool(self.pay)]))
        given = {"messages": ["Pay."]}, {"configurable": {"thread_id": "r"}}
        chunks = langgraph.record(plain, self.store).stream(*given, stream_mode=["messages", "values"])
        return [chunk for mode, chunk in chunks if mode == "values"][-1]["messages"][-1].text


class Replaying(BaseChatModel):
    """Each reply is a list of chunks."""

    replies: list
    _llm_type = "replaying"

    def _stream(self, *_, **__):
        yield from (ChatGenerationChunk(message=chunk) for chunk in self.replies.pop(0))

    def _generate(self, *_, **__):
        whole = self.replies.pop(0)[0]
        fields = whole.model_dump(
            include={"content", "tool_calls", "invalid_tool_calls", "response_metadata"}
        )
        return ChatResult(generations=[ChatGeneration(message=AIMessage(**fields))])


def chunk(content="I will", arguments=None, **metadata):
    calls = [{"id": "c1", "name": "pay", "args": arguments, "index": 0}] if arguments else []
    return AIMessageChunk(content, tool_call_chunks=calls, response_metadata=metadata)


@pytest.fixture
def on(sqlite_store, server, stream):
    return Agents(sqlite_store, server, stream)


SPOKEN = {
    "openai_agents": ("openai", "openai-responses"),
    "pydantic_ai": ("openai", "openai-responses", "anthropic"),
    "phaseo": ("openai-responses",),
}
each_client = pytest.mark.parametrize(("framework", "api"), [(f, api) for f in SPOKEN for api in SPOKEN[f]])
CASES = {
    f"{framework}-{label}": (framework, *case)
    for framework, apis in SPOKEN.items()
    for label, case in (UNFINISHED | DISGUISED).items()
    if case[0] in apis
}


@pytest.mark.parametrize(("framework", "api", "turn", "name", "category"), CASES.values(), ids=CASES)
def test_a_reply_that_is_not_complete_fails_by_its_name(on, framework, api, turn, name, category):
    with pytest.raises((Failed, agents.ModelBehaviorError, pydantic_ai.ModelAPIError)):
        on.run(framework, api, turn)
    assert (on.paid, hasattr(on, "shown")) == ([], False)
    assert_failed_by(on.store, name, category)
    assert (on.run(framework, api, Turn("Whole.")), on.paid) == ("Whole.", [])


@each_client
def test_complete_replies_run_their_calls_and_end_the_run(on, framework, api):
    answer = Turn("Paid.", finish="eos" if api == "openai" else None)
    assert (on.run(framework, api, Turn("", CENTS), answer), on.paid) == ("Paid.", [5])


@each_client
@pytest.mark.parametrize("stream", [True])
def test_a_stream_that_merely_stops_is_no_answer(on, framework, api):
    with pytest.raises((Failed, ConnectionError, agents.ModelBehaviorError)):
        on.run(framework, api, Turn("I will", then="end"))
    assert_failed_by(on.store, "ended before", "network")


@pytest.mark.parametrize("stream", [False])
@pytest.mark.parametrize(
    ("framework", "api"),
    [("openai_agents", "openai-responses"), *(("pydantic_ai", api) for api in SPOKEN["pydantic_ai"])],
)
def test_a_gateways_page_with_status_200_is_the_providers_fault(on, framework, api):
    with pytest.raises((AttributeError, pydantic_ai.ModelAPIError)):
        on.run(framework, api, Turn(page_as="text/html"))
    [failure] = on.store.events("r", type="model.failed")
    assert (failure.category, failure.facts["action"]) == ("unavailable", "retry_read")


@pytest.mark.parametrize(
    "paused", [Turn(finish="compaction", items=[COMPACTION]), Turn("Hm", finish="pause_turn")]
)
def test_pydantic_ai_continues_a_paused_reply(on, paused):
    assert on.run("pydantic_ai", "anthropic", paused, Turn("Done.")).endswith("Done.")
    sent = on.server.requests[1]["messages"][-1]
    assert (sent["role"], sent["content"][-1]["type"]) == (
        "assistant",
        "text" if paused.text else "compaction",
    )


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize(
    ("framework", "api", "fields"),
    [
        ("openai_agents", "openai", {"native_finish_reason": "pause_turn"}),
        ("phaseo", "openai-responses", {"stop_reason": "pause_turn"}),
    ],
)
def test_a_reply_that_a_gateway_paused_is_continued(on, framework, api, fields, is_interrupted):
    turns = [Turn("Searching.", fields=fields), Turn("", CENTS), Turn("Paid.")]
    if is_interrupted:
        with pytest.raises(Exception, match=r"503|Overloaded"):
            on.run(framework, api, turns.pop(0), Turn(status=503))
    assert (on.run(framework, api, *turns), on.paid) == ("Paid.", [5])
    assert all(str(request).count("Searching.") == 1 for request in on.server.requests[1:])


@pytest.mark.parametrize(
    ("reply", "name", "category"),
    [
        (chunk(finish_reason="length"), "length", "output"),
        (chunk(arguments=CENTS, finish_reason="gave_up"), "gave_up", "unknown"),
        (chunk(arguments=CENTS, stopReason="guardrail_intervened"), "guardrail", "content_policy"),
        (chunk(arguments=CENTS, stop_reason="server_timeout"), "server_timeout", "network"),
        (chunk(done_reason="length"), "length", "output"),
        (chunk(status="queued"), "queued", "configuration"),
        (
            chunk(
                finish_reason="incomplete",
                status="incomplete",
                incomplete_details={"reason": "content_filter"},
            ),
            "filter",
            "content_policy",
        ),
        (chunk(finish_reason="stop", native_finish_reason="RECITATION"), "recitation", "content_policy"),
        (chunk([APPROVAL], status="completed"), APPROVAL["type"], "configuration"),
        (chunk(arguments="cents=5", finish_reason="tool_calls"), "malformed", "output"),
        (chunk(finish_reason="tool_calls"), "malformed", "output"),
    ],
)
def test_langgraph_fails_on_a_reply_that_is_not_complete(on, reply, name, category):
    with pytest.raises(Failed):
        on.langgraph([reply])
    assert_failed_by(on.store, name, category)
    assert (on.langgraph([chunk("Whole.", finish_reason="STOP")]), on.paid) == ("Whole.", [])


def test_langgraph_takes_a_reason_that_comes_twice_and_a_status_of_another_meaning(on):
    paying = [chunk(arguments=CENTS, finish_reason="tool_calls"), chunk("", finish_reason="tool_calls")]
    assert (on.langgraph(paying, [chunk("Paid.", status="success")]), on.paid) == ("Paid.", [5])


@pytest.mark.parametrize("stream", [True])
def test_langgraph_fails_on_a_stream_that_merely_stops(on):
    with pytest.raises(Failed):
        on.langgraph([chunk(model_provider="openai")])
    assert_failed_by(on.store, "ended before", "network")


def test_a_graph_does_not_complete_on_a_paused_reply(on):
    with pytest.raises(Failed, match="compaction"):
        on.langgraph([chunk(stop_reason="compaction")])
    assert on.store.state("r").status == "failed"


def test_a_graph_may_send_a_paused_reply_back_to_its_model(on):
    def continuing(model):
        def route(state):
            return (
                "agent"
                if state["messages"][-1].response_metadata["stop_reason"] == "pause_turn"
                else "__end__"
            )

        builder = StateGraph(MessagesState)
        builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
        return builder.add_edge(START, "agent").add_conditional_edges("agent", route).compile()

    replies = [chunk(stop_reason="pause_turn")], [chunk("Done.", stop_reason="end_turn")]
    assert on.langgraph(*replies, build=continuing) == "Done."
