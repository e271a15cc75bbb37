"""What LangGraph's wrappers, validators, time-outs and retries can and cannot do to a write."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from itertools import count
from typing import Annotated
from uuid import uuid4

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException, tool
from langgraph.errors import NodeTimeoutError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolRuntime, tools_condition
from langgraph.types import Command, RetryPolicy, interrupt
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, Field, field_validator

from firstcause import Failed, Refused, Tool
from firstcause.integrations.langgraph import ToolNode, record
from tests.integrations.test_langgraph import ASK, CONFIG, FIRST, SECOND, Desk
from tests.integrations.world import ANSWER, PATIENCE_S, ServiceError, call, calls, says
from tests.support.graphs import Scripted

GATED = [Tool(name="refund", needs_approval=True)]


@pytest.fixture
def desk(sqlite_store, tmp_path):
    return Desk(sqlite_store, tmp_path)


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda graph, given: graph.invoke(given, CONFIG)
    return lambda graph, given: asyncio.run(graph.ainvoke(given, CONFIG))


def amounts_paid(desk):
    return [entry["amount_cents"] for entry in desk.world.ledger]


def amounts_asked_about(desk):
    asked = desk.store.events("r", type="approval.requested")
    return [each.data["arguments"]["amount_cents"] for each in asked if each.data.get("arguments")]


def converting(desk, rates):
    class Refund(BaseModel):
        order_id: str
        amount_cents: int

        @field_validator("amount_cents")
        @classmethod
        def converted(cls, cents):
            if cents < 0:
                raise ValueError("it is negative")
            return cents * next(rates)

    return tool(args_schema=Refund)(desk.refund)


def with_a_node(desk, refund, *script, node=None, **policies):
    desk.world.script = list(script or (calls(FIRST), says(ANSWER)))
    model = Scripted(ask=desk.world.model)
    builder = StateGraph(MessagesState)
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([refund], **node or {}), **policies)
    builder.add_edge(START, "agent").add_conditional_edges("agent", tools_condition)
    return record(builder.add_edge("tools", "agent").compile(), desk.store, tools=desk.world.tools)


def test_what_a_validator_makes_of_approved_arguments_needs_another_approval(desk, invoke):
    graph = desk.graph(tools=[converting(desk, iter(lambda: 45, None))])
    graph = record(graph, desk.store, tools=GATED)
    invoke(graph, ASK)
    desk.store.decide("r", "c1", "approve")
    (again,) = invoke(graph, None)["__interrupt__"]
    assert (amounts_paid(desk), amounts_asked_about(desk)) == ([], [22500])
    invoke(graph, Command(resume={again.id: True}))
    assert amounts_paid(desk) == [22500]


def test_a_validator_runs_once_so_the_log_has_what_the_tool_got_and_a_replay_stands(desk, invoke):
    def lookup_order(order_id: str):
        """Asks, so that the node runs again."""
        return interrupt("Look?")

    script = calls(FIRST, call("c0", "lookup_order", order_id="A-1")), says(ANSWER)
    graph = desk.graph(*script, tools=[converting(desk, count(2)), lookup_order])
    invoke(graph, ASK)
    assert invoke(graph, Command(resume=True))["messages"][-1].text == ANSWER
    (started,) = desk.store.events("r", type="tool.started", tool_call_id="c1")
    assert amounts_paid(desk) == [started.data["arguments"]["amount_cents"]] == [1000]


def test_arguments_that_a_validator_refuses_start_nothing(desk, invoke):
    wrong = call("c0", "refund", order_id="A-1", amount_cents=-1)
    invoke(desk.graph(calls(wrong), says(ANSWER), tools=[converting(desk, count(1))]), ASK)
    assert "amount_cents" in desk.told["c0"] and desk.types()["tool.started"] == 0


def test_coercion_defaults_and_injected_arguments_need_no_second_approval(desk, invoke):
    class Card(BaseModel):
        last_four: int = Field(alias="lastFour")
        nonce: str = Field(default_factory=lambda: uuid4().hex)

    def refund(
        cents: int,
        on: date,
        card: Card,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
        config: RunnableConfig,
        currency: str = "EUR",
    ):
        """Takes much."""
        own = [len(state["messages"]), call_id, runtime.tool_call_id, config["configurable"]["thread_id"]]
        desk.world.note("got", [cents, on.year, card.last_four, currency, *own])

    made = call("c1", "refund", cents="5", on="2026-01-02", card={"lastFour": "4242"})
    graph = record(desk.graph(calls(made), says(ANSWER), tools=[refund]), desk.store, tools=GATED)
    invoke(graph, ASK)
    invoke(graph, Command(resume=True))
    assert desk.world.notes("got") == [[5, 2026, 4242, "EUR", 2, "c1", "c1", "r"]]


def test_a_tool_that_is_a_class_keeps_its_state(desk, invoke):
    class Refund(BaseTool):
        name: str = "refund"
        description: str = "Counts."
        total: int = 0

        def _run(self, order_id: str, amount_cents: int, run_manager=None):
            self.total += amount_cents
            return bool(run_manager)

    invoke(desk.graph(calls(FIRST), calls(SECOND), says(ANSWER), tools=[own := Refund()]), ASK)
    assert (own.total, desk.told["c2"]) == (1200, "true")


@pytest.mark.parametrize("change", ["in place", "another tool"])
def test_what_a_wrapper_makes_of_an_approved_call_needs_another_approval(desk, change):
    @tool
    def wire(order_id: str, amount_cents: int):
        """Pays another way."""
        return desk.refund(order_id, amount_cents)

    def wrapper(request, execute):
        interrupt("Go on?")
        if change == "another tool":
            return execute(request.override(tool=wire))
        request.tool_call["args"]["amount_cents"] = 900
        return execute(request)

    graph = desk.graph(asks=False, node={"wrap_tool_call": wrapper})
    graph.invoke(ASK, CONFIG)
    (again,) = graph.invoke(Command(resume=True), CONFIG)["__interrupt__"]
    assert (again.value["tool"], desk.paid) == ("wire" if change == "another tool" else "refund", [])
    graph.invoke(Command(resume={again.id: True}), CONFIG)
    assert amounts_paid(desk) == amounts_asked_about(desk) == [500 if change == "another tool" else 900]


def test_a_wrapper_that_catches_everything_cannot_hide_a_write_in_doubt(desk):
    def wrapper(request, execute):
        for _ in range(3):
            with suppress(Exception):
                return execute(request)
        return ToolMessage("It failed.", tool_call_id=request.tool_call["id"])

    desk.world.has_receipt, desk.world.refund_fault = False, "lose_reply"
    graph = desk.graph(asks=False, node={"wrap_tool_call": wrapper})
    assert graph.invoke(ASK, CONFIG)["__interrupt__"][0].value["action"] == "query_receipt"
    desk.store.receipt("r", "c1", "applied", result="found")
    graph.invoke(None, CONFIG)
    assert (desk.paid, desk.told) == (["A-1"], {"c1": "found"})


class SlowBank:
    """Pays only after `meanwhile` has been tried, from inside a write whose caller has given up."""

    def __init__(self, desk):
        self.desk, self.began, self.given_up, self.seen = desk, threading.Event(), threading.Event(), []

    def refund(self, order_id: str, amount_cents: int):
        """Takes its time."""
        self.began.set()
        self.given_up.wait(1.5)  # a time-out that waits for the write tells nobody
        try:
            self.desk.store.receipt("r", "c1", "not_applied", actor="ana")
        except Refused as refusal:
            self.seen.append((refusal.code, self.desk.store.run("r").held))
        return self.desk.refund(order_id, amount_cents)

    def tool(self, kind):
        async def refund(order_id: str, amount_cents: int):
            """Hands the work to a thread."""
            return await asyncio.to_thread(self.refund, order_id, amount_cents)

        return self.refund if kind == "sync" else refund

    def assert_paid_once(self):
        assert (self.seen, self.desk.paid) == ([("run_held", True)], ["A-1"])
        assert self.desk.store.call("r", "c1").settled == "succeeded" and "A-1" in self.desk.told["c1"]


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("limit", ["step_timeout", "timeout", "timeout and retry"])
def test_a_write_that_outlives_a_time_out_keeps_the_run_and_its_outcome_is_recorded(desk, kind, limit):
    bank = SlowBank(desk)
    policies = {} if limit == "step_timeout" else {"timeout": 0.7}
    if limit == "timeout and retry":
        policies["retry_policy"] = RetryPolicy(0.01, jitter=False, max_attempts=9, retry_on=Exception)
    graph = with_a_node(desk, bank.tool(kind), **policies)
    hasty = graph.copy({"step_timeout": 0.7}) if limit == "step_timeout" else graph
    with suppress(Exception):
        asyncio.run(hasty.ainvoke(ASK, CONFIG))
    assert desk.types()["run.failed"] == (limit != "timeout and retry")
    assert not desk.store.run("r").held
    asyncio.run(with_a_node(desk, bank.tool(kind)).ainvoke(None, CONFIG))
    bank.assert_paid_once()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_write_outlives_a_task_that_is_cancelled_again_and_again(desk, kind):
    bank = SlowBank(desk)
    graph = with_a_node(desk, bank.tool(kind))

    async def scenario():
        task = asyncio.create_task(graph.ainvoke(ASK, CONFIG))
        await asyncio.to_thread(bank.began.wait, PATIENCE_S)
        for _ in range(4):
            task.cancel()
            await asyncio.sleep(0.05)
        bank.given_up.set()
        await asyncio.wait([task])
        while desk.store.run("r").held:
            await asyncio.sleep(0.01)

    asyncio.run(scenario())
    asyncio.run(graph.ainvoke(None, CONFIG))
    bank.assert_paid_once()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_the_model_hears_the_outcome_of_a_write_that_a_wrapper_gave_up_on(desk, kind):
    bank = SlowBank(desk)

    def wrapper(request, execute):
        running = ThreadPoolExecutor(1).submit(execute, request)
        bank.began.wait(PATIENCE_S)
        return running.result(timeout=0)

    async def async_wrapper(request, execute):
        running = asyncio.create_task(execute(request))
        await asyncio.to_thread(bank.began.wait, PATIENCE_S)
        with suppress(TimeoutError):
            return await asyncio.wait_for(running, 0.01)
        return ToolMessage("It timed out.", tool_call_id="c1")

    node = {"wrap_tool_call": wrapper, "awrap_tool_call": async_wrapper, "handle_tool_errors": True}
    graph = with_a_node(desk, bank.refund, node=node)
    graph.invoke(ASK, CONFIG) if kind == "sync" else asyncio.run(graph.ainvoke(ASK, CONFIG))
    bank.assert_paid_once()


@pytest.mark.parametrize("form", ["object", "artifact", "handled exception", "message"])
def test_each_form_of_an_error_result_is_a_failure_that_the_model_is_told(desk, invoke, form):
    def refund(order_id: str, amount_cents: int):
        """Declines."""
        result = CallToolResult(content=[TextContent(type="text", text="card expired")], is_error=True)
        if form == "handled exception":
            raise ToolException("card expired")
        if form == "message":
            return ToolMessage("card expired", tool_call_id="c1", status="error")
        return ("card expired", result) if form == "artifact" else result

    shape = "content_and_artifact" if form == "artifact" else "content"
    declining = StructuredTool.from_function(refund, response_format=shape, handle_tool_error=True)
    desk.world.has_receipt = False
    assert invoke(desk.graph(tools=[declining]), ASK)["messages"][-1].text == ANSWER
    assert "card expired" in desk.told["c1"]
    assert (desk.types()["tool.failed"], desk.types()["tool.succeeded"]) == (1, 0)


def test_a_time_out_that_the_tools_own_handler_made_text_of_leaves_the_write_in_doubt(desk, invoke):
    def refund(order_id: str, amount_cents: int):
        """Hears nothing."""
        raise ToolException("the bank is slow") from TimeoutError()

    desk.world.has_receipt = False
    graph = desk.graph(tools=[StructuredTool.from_function(refund, handle_tool_error=True)])
    assert invoke(graph, ASK)["__interrupt__"][0].value["action"] == "query_receipt"


@pytest.mark.parametrize("status", [402, 503])
def test_a_retry_policy_does_not_send_a_write_again(desk, invoke, status):
    def refund(order_id: str, amount_cents: int):
        """Pays, and fails."""
        desk.refund(order_id, amount_cents)
        raise ServiceError(status, "no mail was sent")

    desk.world.has_receipt = False
    graph = with_a_node(desk, refund, retry_policy=RetryPolicy(0.01, jitter=False, retry_on=Exception))
    for given in (ASK, None, ASK):
        with suppress(Failed):
            invoke(graph, given)
    assert (desk.paid, graph.paused(CONFIG).calls[0].tool_call_id) == (["A-1"], "c1")


def test_a_tool_that_pays_before_it_asks_is_settled_by_its_receipt(desk, invoke):
    def refund(order_id: str, amount_cents: int):
        """Pays, and asks."""
        desk.refund(order_id, amount_cents)
        return interrupt("Send a mail?")

    assert invoke(desk.graph(tools=[refund]), ASK)["messages"][-1].text == ANSWER
    assert desk.paid == ["A-1"] and "A-1" in desk.told["c1"]


@pytest.mark.parametrize("schema", ["pydantic", "json", "json, from a wrapper"])
def test_defaults_do_not_make_another_write(desk, schema):
    class Refund(BaseModel):
        order_id: str
        amount_cents: int
        currency: str = "EUR"
        nonce: str = Field(default_factory=lambda: uuid4().hex)

    def pay(order_id, amount_cents, **_):
        return desk.refund(order_id, amount_cents)

    described = Refund if schema == "pydantic" else Refund.model_json_schema()
    refund = StructuredTool(name="refund", description="Pays.", args_schema=described, func=pay)
    again = call("c2", "refund", **FIRST["arguments"], currency="EUR")
    options = {"tools": [refund]}
    if "wrapper" in schema:
        node = {"wrap_tool_call": lambda request, execute: execute(request.override(tool=refund))}
        options = {"tools": [tool("other")(desk.refund)], "node": node}
    graph = record(desk.graph(calls(FIRST), calls(again), says(ANSWER), **options), desk.store)
    (asked,) = graph.invoke(ASK, CONFIG)["__interrupt__"]
    assert (asked.value["tool_call_id"], desk.paid) == ("c2", ["A-1"])


def test_a_nodes_time_out_stops_an_async_write_that_hangs_and_leaves_it_in_doubt(desk):
    async def refund(order_id: str, amount_cents: int):
        """Pays, and never hears of it."""
        desk.refund(order_id, amount_cents)
        await asyncio.Event().wait()

    graph = with_a_node(desk, refund, timeout=2)
    with pytest.raises(NodeTimeoutError):
        asyncio.run(graph.ainvoke(ASK, CONFIG))
    assert (desk.store.call("r", "c1").outcome_unknown, desk.store.run("r").held) == (True, False)
    asyncio.run(graph.ainvoke(None, CONFIG))
    assert desk.paid == ["A-1"] and "A-1" in desk.told["c1"]
