"""A framework's agent is replayed, or says that it cannot be. Either way no tool runs."""

from unittest.mock import Mock

import agents
import pydantic_ai
import pytest
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tracing.provider import DefaultTraceProvider
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool

from firstcause import Receipt, Tool, Worker, replay
from firstcause.integrations.openai_agents import RecordedRunner
from firstcause.integrations.pydantic_ai import RecordedAgent
from tests.integrations import world as given
from tests.integrations.test_with_a_worker import LOOKUP, REFUND, open_desk  # noqa: F401
from tests.integrations.world import ANSWER, call, calls, says
from tests.support.story import refusal

REPLAYED = ("openai_agents", "pydantic_ai")


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def test_a_chat_with_a_failure_and_an_approval(open_desk, store, monkeypatch):  # noqa: F811
    wrong = calls(call("c9", "lookup_order", order_id=""))
    desk = open_desk(wrong, LOOKUP, REFUND, says(ANSWER), says("Two."), errors_to_model=True)
    desk.send()
    desk.send("More.")
    desk.serve()
    store.decide("r1", "c1", "approve")
    assert desk.serve().output == "Two."
    assert len(list(store.events("r1", type="tool.failed"))) == 1
    before, asked = list(store.events()), len(desk.world.shown)
    if desk.driver.__name__.endswith(REPLAYED):
        result = replay(store, "r1", desk.worker())
        assert (result.divergence, result.output, result.attempts) == (None, "Two.", 3)
        assert len(desk.world.shown) == asked
        monkeypatch.setattr(given, "SYSTEM", "You refuse.")
        assert replay(store, "r1", desk.worker()).divergence.replayed == "You refuse."
        live = replay(store, "r1", desk.worker(), live=True)
        assert (live.divergence, len(desk.world.shown)) == (None, asked * 2)
    else:
        for live in (False, True):
            assert "cannot be replayed" in refusal(replay, store, "r1", desk.worker(), live=live).detail
    assert (list(store.events()), desk.paid) == (before, [500])


def test_what_a_tool_did_to_its_context_is_done_again_without_the_tool(store):
    logins, contexts = [], []

    @agents.function_tool
    def login(wrapper: agents.RunContextWrapper):
        logins.append(wrapper.context.update(customer="bob"))

    def each_turn(turn):
        contexts.append({})
        return {"context": contexts[-1]}

    steps = [ModelStep([function_call("login", {}, call_id="c1")]), ModelStep([assistant_message("Hi.")])]
    agent = agents.Agent(
        "a",
        instructions=lambda wrapper, _: f"Serve {wrapper.context}.",
        model=ScriptedModel(steps),
        tools=[login],
    )
    worker = Worker(store)
    worker.add("a", RecordedRunner(store).for_worker(agent, each_turn=each_turn))
    store.send("r", "Log in.", agent="a")
    worker.run(until_idle=True)
    result = replay(store, "r", worker)
    assert (result.divergence, result.output, len(logins)) == (None, "Hi.", 1)
    assert contexts == [{"customer": "bob"}] * 2


def worker_with(store, handler):
    worker = Worker(store)
    worker.add("a", handler)
    return worker


def served(store, handler):
    worker = worker_with(store, handler)
    store.send("r", "Pay.", agent="a")
    worker.run(until_idle=True)
    return worker


def paying_once(messages, _):
    part = ToolCallPart("pay", {"cents": 5}, "c1") if len(messages) == 1 else TextPart("Done.")
    return ModelResponse([part])


@pytest.mark.parametrize(
    ("declared", "raised", "decision"),
    [
        ({"effect": "write"}, pydantic_ai.ApprovalRequired, {"decision": "approve"}),
        ({"effect": "read"}, pydantic_ai.ApprovalRequired, {"decision": "approve"}),
        (
            {"effect": "write", "receipt": Receipt(lambda operation_id: None, 0)},
            pydantic_ai.ApprovalRequired,
            {"decision": "reject"},
        ),
        ({"effect": "write"}, pydantic_ai.CallDeferred, {"decision": "supply", "result": "by hand"}),
    ],
)
def test_a_tool_that_itself_asked_for_a_decision_waits_again_unrun(store, declared, raised, decision):
    def pay(context: pydantic_ai.RunContext, cents: int):
        entered.append(cents)
        if not context.tool_call_approved:
            raise raised
        return "paid"

    entered, outputs = [], [str, pydantic_ai.DeferredToolRequests]
    agent = pydantic_ai.Agent(FunctionModel(paying_once), tools=[pay], output_type=outputs)
    worker = served(store, RecordedAgent(agent, store, tools=[Tool(name="pay", **declared)]))
    for output in (None, "Done."):
        if output:
            store.decide("r", "c1", **decision)
            worker.run(until_idle=True)
        entered.clear()
        for live in (False, True):
            result = replay(store, "r", worker, live=live)
            assert (result.divergence, result.output, entered) == (None, output, [])


@pytest.mark.parametrize("cause", ["output function", "streams", "MCP server"])
def test_what_pydantic_ai_would_run_unguarded_is_refused(store, cause):
    def answer(text: str) -> str:
        ran.append(text)
        return text

    async def on_events(_, events):
        ran.extend([event async for event in events])

    def recorded(**more):
        model = FunctionModel(lambda *_: ModelResponse([TextPart("Hi.")]), stream_function=ran.append)
        return RecordedAgent(pydantic_ai.Agent(model, **more), store)

    ran, server = [], MCPServerTool(id="bank", url="http://127.0.0.1/mcp")
    served(store, recorded())
    changed = {
        "output function": recorded(output_type=pydantic_ai.TextOutput(answer)),
        "streams": recorded().for_worker(event_stream_handler=on_events),
        "MCP server": recorded(capabilities=[pydantic_ai.capabilities.NativeTool(server)]),
    }[cause]
    for live in (False, True):
        assert cause in refusal(replay, store, "r", worker_with(store, changed), live=live).detail
    assert ran == []


def greeting(store, tools=(), **options):
    agent = agents.Agent("a", model=ScriptedModel([ModelStep([assistant_message("Hi.")])]), tools=[*tools])
    return RecordedRunner(store).for_worker(agent, **options)


def test_what_openai_agents_would_change_outside_the_log_is_refused(store):
    def cause(handler, live):
        return refusal(replay, store, "r", handler, live=live).detail

    served(store, greeting(store))
    session = agents.SQLiteSession("s")
    session.close()  # so that even a read of it fails
    hosted = agents.HostedMCPTool({"type": "mcp", "server_label": "bank", "require_approval": "never"})
    for live in (False, True):
        assert "real session" in cause(greeting(store, session=session), live)
        assert "MCP server" in cause(greeting(store, [hosted]), live)
    assert "real conversation" in cause(greeting(store, conversation_id="conv_1"), live=True)
    assert replay(store, "r", greeting(store, conversation_id="conv_1")).matches


def test_a_replay_gives_openai_agents_no_trace_to_upload(store, monkeypatch):
    processor, provider = Mock(agents.TracingProcessor), DefaultTraceProvider()
    provider.set_disabled(False)
    provider.set_processors([processor])  # in place of the exporter
    monkeypatch.setattr(agents.tracing.setup, "GLOBAL_TRACE_PROVIDER", provider)
    worker = served(store, greeting(store))
    assert processor.on_trace_start.call_count == 1
    processor.reset_mock()
    assert replay(store, "r", worker).matches
    assert processor.mock_calls == []
