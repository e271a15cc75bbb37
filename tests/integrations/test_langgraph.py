"""LangGraph's own ways to ask, to fail and to stream, and the traps in them."""

import asyncio
from collections import Counter

import pytest
from langchain_core.messages import AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph import prebuilt
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import firstcause
from firstcause import Refused, Tool
from firstcause.integrations.langgraph import Answers, ToolNode, record
from tests.integrations.world import ANSWER, REQUEST, SECRET, World, call, calls, says
from tests.support.graphs import Scripted, classic_agent, prebuilt_agent

CONFIG = {"configurable": {"thread_id": "r"}}
ASK = {"messages": [("user", REQUEST)]}
FIRST = call("c1", "refund", order_id="A-1", amount_cents=500)
SECOND = call("c2", "refund", order_id="A-2", amount_cents=700)


class Desk:
    def __init__(self, store, folder):
        self.store, self.world = store, World(str(folder), [])

    def refund(self, order_id: str, amount_cents: int):
        """Pays at once."""
        return self.world.refund(order_id, amount_cents)

    def graph(self, *script, tools=None, asks=True, review=None, model=Scripted, node=None, **options):
        @tool
        def refund(order_id: str, amount_cents: int):
            """Asks, and pays."""
            self.world.note("answers", [order_id, interrupt(order_id) if asks else None])
            return self.refund(order_id, amount_cents)

        self.world.script = list(script or (calls(FIRST), says(ANSWER)))
        plain = classic_agent(model(ask=self.world.model), ToolNode(tools or [refund], **node or {}), review)
        return record(plain, self.store, **{"tools": self.world.tools} | options)

    @property
    def paid(self):
        return sorted(entry["order_id"] for entry in self.world.ledger)

    @property
    def told(self):
        return self.world.shown[-1]["results"]

    def types(self):
        return Counter(event.type for event in self.store.events("r"))


@pytest.fixture
def desk(sqlite_store, tmp_path):
    return Desk(sqlite_store, tmp_path)


def ids_in(result):
    return {each.value: each.id for each in result["__interrupt__"]}


def refusal_of(graph, given, config=CONFIG):
    with pytest.raises(Refused) as refused:
        graph.invoke(given, config)
    return refused.value


def test_two_calls_of_one_node_that_are_approved_one_at_a_time_pay_once_each(desk):
    graph = desk.graph(calls(FIRST, SECOND), says(ANSWER))
    ids = ids_in(graph.invoke(ASK, CONFIG))
    assert refusal_of(graph, Command(resume={ids["A-1"]: True})).code == "decision_required"
    assert refusal_of(graph, Command(resume=True)).code == "decision_required"

    desk.store.decide("r", "c1", "approve")
    assert ids_in(graph.invoke(None, CONFIG)) == ids and desk.paid == []
    graph.invoke(Command(resume={ids["A-2"]: True}), CONFIG)
    assert desk.paid == ["A-1", "A-2"]


def test_each_call_of_one_node_gets_its_own_answer(desk):
    many = [call(f"c{n}", "refund", order_id=f"A-{n}", amount_cents=n) for n in range(6)]
    graph = desk.graph(calls(*many), says(ANSWER))
    ids = ids_in(graph.invoke(ASK, CONFIG))
    answers = {order: {"approved": order != "A-3", "for": order} for order in ids}
    graph.invoke(Command(resume={ids[order]: answer for order, answer in answers.items()}), CONFIG)
    assert dict(desk.world.notes("answers")) == {
        order: each for order, each in answers.items() if order != "A-3"
    }
    assert desk.paid == ["A-0", "A-1", "A-2", "A-4", "A-5"]


def test_a_late_duplicate_approval_does_not_approve_the_next_call(desk):
    graph = desk.graph(calls(FIRST), calls(SECOND), says(ANSWER))
    approval = Command(resume={ids_in(graph.invoke(ASK, CONFIG))["A-1"]: True})
    assert list(ids_in(graph.invoke(approval, CONFIG))) == ["A-2"]
    assert (refusal_of(graph, approval).code, desk.paid) == ("decision_required", ["A-1"])
    assert refusal_of(graph, Command(resume={"0" * 32: True})).code == "not_pending"


def test_a_late_yes_without_an_id_does_not_approve_the_next_call(desk):
    graph = desk.graph(calls(FIRST), calls(SECOND), says(ANSWER))
    graph.invoke(ASK, CONFIG)
    second = ids_in(graph.invoke(Command(resume=True), CONFIG))["A-2"]
    for late in (True, "yes", {"decisions": [{"type": "approve"}]}):
        assert second in refusal_of(graph, Command(resume=late)).detail
    assert graph.invoke(Command(resume=False), CONFIG)["messages"][-1].text == ANSWER
    assert desk.paid == ["A-1"]


def test_an_answer_that_is_neither_yes_nor_no_approves_nothing(desk):
    graph = desk.graph()
    graph.invoke(ASK, CONFIG)
    assert "neither yes nor no" in refusal_of(graph, Command(resume="nope")).detail
    assert desk.types()["decision.recorded"] == 0

    desk.graph(answers=Answers(approve="ja", reject="nope")).invoke(Command(resume="nope"), CONFIG)
    assert (desk.paid, desk.store.call("r", "c1").settled) == ([], "rejected")


def test_a_decision_from_elsewhere_reaches_the_tool_in_the_graphs_own_words(desk):
    graph = desk.graph(answers=Answers(approve={"type": "accept"}))
    graph.invoke(ASK, CONFIG)
    desk.store.decide("r", "c1", "approve")
    graph.invoke(None, CONFIG)
    assert desk.world.notes("answers") == [["A-1", {"type": "accept"}]]


def test_a_tool_that_asks_twice_gets_both_answers_in_order(desk):
    @tool
    def refund(order_id: str, amount_cents: int):
        """Asks twice."""
        desk.world.note("answers", [interrupt("Pay?"), interrupt("To which account?")])
        return desk.refund(order_id, amount_cents)

    graph = desk.graph(tools=[refund])
    graph.invoke(ASK, CONFIG)
    assert list(ids_in(graph.invoke(Command(resume=True), CONFIG))) == ["To which account?"]
    assert desk.store.state("r").status == "waiting"
    graph.invoke(Command(resume="savings"), CONFIG)
    assert (desk.world.notes("answers"), desk.paid) == ([[True, "savings"]], ["A-1"])


@pytest.mark.parametrize("place", ["node", "wrapper"])
@pytest.mark.parametrize("own_way", [True, False], ids=["by a Command", "in the store"])
@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_an_interrupt_before_the_tool_is_a_decision_on_its_call(desk, place, own_way, verdict):
    def review(state):
        interrupt("Go on?")  # and whatever the answer is, it goes on

    def wrapper(request, execute):
        interrupt("Go on?")
        return execute(request)

    before = {"review": review} if place == "node" else {"node": {"wrap_tool_call": wrapper}}
    graph = desk.graph(asks=False, **before)
    graph.invoke(ASK, CONFIG)
    assert [call.tool_call_id for call in graph.paused(CONFIG).calls] == ["c1"]
    if not own_way:
        desk.store.decide("r", "c1", verdict, actor="ana")
    result = graph.invoke(Command(resume=verdict) if own_way else None, CONFIG, actor="ana")

    assert (result["messages"][-1].text, desk.paid) == (ANSWER, ["A-1"] if verdict == "approve" else [])
    assert [event.actor for event in desk.store.events("r", type="decision.recorded")] == ["ana"]


def test_arguments_that_change_after_the_approval_need_another(desk):
    def review(state):
        interrupt("Go on?")
        state["messages"][-1].tool_calls[0]["args"]["amount_cents"] = 9999
        return {"messages": [state["messages"][-1]]}

    graph = desk.graph(asks=False, review=review)
    approval = Command(resume={ids_in(graph.invoke(ASK, CONFIG))["Go on?"]: True})
    (again,) = graph.invoke(approval, CONFIG)["__interrupt__"]
    assert (refusal_of(graph, approval).code, desk.paid) == ("not_pending", [])
    graph.invoke(Command(resume={again.id: True}), CONFIG)
    assert [entry["amount_cents"] for entry in desk.world.ledger] == [9999]


def test_a_question_that_concerns_no_call_waits_and_can_be_answered_in_the_store(sqlite_store):
    builder = (
        StateGraph(dict).add_node("ask", lambda state: {"name": interrupt("Who?")}).add_edge(START, "ask")
    )
    graph = record(builder.compile(), sqlite_store)
    graph.invoke({"name": None}, CONFIG)
    (question,) = graph.paused(CONFIG).calls
    sqlite_store.decide("r", question.tool_call_id, "supply", result="Ana")
    assert (graph.invoke(None, CONFIG), sqlite_store.state("r").status) == ({"name": "Ana"}, "completed")


def test_a_tool_that_the_log_holds_back_pauses_a_graph_that_has_no_interrupt(desk):
    graph = desk.graph(asks=False, tools=[desk.refund])
    graph = record(graph, desk.store, tools=[Tool(name="refund", needs_approval=True)])
    assert graph.invoke(ASK, CONFIG, version="v2").interrupts[0].value["tool_call_id"] == "c1"
    assert graph.invoke(None, CONFIG, version="v2").interrupts[0].value["tool_call_id"] == "c1"
    graph.invoke(Command(resume=True), CONFIG)
    assert desk.paid == ["A-1"]


def test_a_recorded_graph_guards_the_tools_of_its_subgraph(desk):
    inner = desk.graph().builder.compile()
    outer = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile()
    graph = record(outer, desk.store, tools=desk.world.tools)
    graph.invoke(ASK, CONFIG)
    assert graph.invoke(Command(resume=True), CONFIG)["messages"][-1].text == ANSWER
    assert (desk.paid, desk.types()["model.responded"], desk.types()["decision.recorded"]) == (["A-1"], 2, 1)


def test_tools_that_would_run_unguarded_are_refused(desk):
    with pytest.raises(Refused, match="node tools would run its tools unguarded"):
        record(prebuilt_agent(Scripted(ask=print), prebuilt.ToolNode([desk.refund])), desk.store)

    def by_hand(state):
        tool(desk.refund).invoke(state["messages"][-1].tool_calls[0])

    assert "would run unguarded" in refusal_of(desk.graph(review=by_hand), ASK).detail
    assert desk.paid == []


def test_a_command_that_a_tool_returned_is_replayed_when_its_node_runs_again(desk):
    @tool
    def lookup_order(order_id: str):
        """Answers with a command."""
        desk.world.note("lookups", order_id)
        return Command(update={"messages": [ToolMessage("found", tool_call_id="c0", artifact={"rows": 1})]})

    @tool
    def refund(order_id: str, amount_cents: int):
        """Asks."""
        return interrupt("Pay?")

    script = calls(call("c0", "lookup_order", order_id="A-1"), FIRST), says(ANSWER)
    graph = desk.graph(*script, tools=[lookup_order, refund])
    graph.invoke(ASK, CONFIG)
    messages = graph.invoke(Command(resume=True), CONFIG)["messages"]
    assert [each.artifact for each in messages if each.text == "found"] == [{"rows": 1}]
    assert desk.world.notes("lookups") == ["A-1"]


@pytest.mark.parametrize("handled", [True, (KeyError,)], ids=["handled", "not handled"])
def test_the_node_decides_whether_a_failure_goes_to_the_model_also_when_it_runs_again(desk, handled):
    def lookup_order(order_id: str):
        """Fails."""
        return desk.world.lookup_order(order_id)

    def refund(order_id: str, amount_cents: int):
        """Asks."""
        return interrupt("Pay?")

    script = calls(call("c0", "lookup_order", order_id="locked"), FIRST), says(ANSWER)
    graph = desk.graph(*script, tools=[lookup_order, refund], node={"handle_tool_errors": handled})
    if handled is True:
        graph.invoke(ASK, CONFIG)
        graph.invoke(Command(resume=True), CONFIG)
        assert desk.store.causes("r").errors[0].safe_message in desk.told["c0"]
    else:
        with pytest.raises(firstcause.Failed):
            graph.invoke(ASK, CONFIG)
    assert desk.world.notes("lookups") == ["locked"]
    assert SECRET not in str(list(desk.store.events("r", exact=True)))


def test_the_models_mistakes_run_nothing_and_go_back_to_it(desk):
    wrong = call("c1", "refund", order_id="A-1", amount_cents="a lot"), call("c2", "pay")
    desk.graph(calls(*wrong), says(ANSWER)).invoke(ASK, CONFIG)
    assert "amount_cents" in desk.told["c1"] and desk.told["c2"]
    assert (desk.types()["tool.started"], desk.types()["tool.failed"]) == (0, 2)


def test_the_same_input_after_a_failure_is_a_retry_and_with_a_new_id_a_new_turn(desk):
    graph = desk.graph(calls(FIRST), says(ANSWER, fails=1), says("Again?"), asks=False)
    with pytest.raises(Exception, match="overloaded"):
        graph.invoke(ASK, CONFIG)
    assert len(graph.invoke(ASK, CONFIG)["messages"]) == 4
    again = {"messages": [HumanMessage(REQUEST, id="second")]}
    assert [len(graph.invoke(again, CONFIG)["messages"]) for _ in range(2)] == [6, 6]
    assert desk.paid == ["A-1"]


def test_a_worker_that_died_before_its_first_checkpoint_resumes_from_the_log(desk):
    desk.store.start("r", message=REQUEST).close()
    assert desk.graph(says(ANSWER)).invoke(None, CONFIG)["messages"][0].text == REQUEST


def test_going_back_to_a_checkpoint_before_a_write_does_not_repeat_it(desk):
    graph = desk.graph(asks=False)
    graph.invoke(ASK, CONFIG)
    before = next(each for each in graph.get_state_history(CONFIG) if each.next == ("tools",))
    assert graph.invoke(None, before.config)["messages"][-1].text == ANSWER
    assert (desk.paid, len(desk.world.shown), desk.store.state("r").status) == (["A-1"], 3, "completed")


def test_a_thread_that_update_state_began_runs_under_the_graphs_own_config(desk):
    graph = desk.graph(asks=False).with_config(CONFIG)
    graph.update_state(CONFIG, ASK, as_node=START)
    assert (graph.invoke(None)["messages"][-1].text, desk.paid) == (ANSWER, ["A-1"])
    assert desk.store.call("r", "c1").settled == "succeeded"


def test_the_recursion_limit_is_the_runs_stop_reason(desk):
    with pytest.raises(GraphRecursionError):
        desk.graph(asks=False).invoke(ASK, CONFIG | {"recursion_limit": 2})
    assert desk.store.state("r").stop_reason == "max_steps"


def streaming(*chunks, **fields):
    class Streaming(Scripted):
        def _stream(self, messages, stop=None, run_manager=None, **_):
            for chunk in chunks:
                yield ChatGenerationChunk(message=chunk() if callable(chunk) else chunk)

    return lambda ask: Streaming(ask=ask, **fields)


def test_a_stream_that_just_ends_inside_a_call_runs_nothing(desk):
    half = {"id": "c1", "name": "refund", "args": '{"order_id": "A-1", "amount_cents": 49', "index": 0}
    graph = desk.graph(asks=False, model=streaming(AIMessageChunk("", tool_call_chunks=[half])))
    with pytest.raises(firstcause.Failed):
        list(graph.stream(ASK, CONFIG, stream_mode="messages"))
    assert (desk.paid, desk.store.state("r").status) == ([], "failed")


def test_a_stream_that_just_ends_in_its_text_is_a_failure_that_keeps_the_text(desk):
    graph = desk.graph(model=streaming(AIMessageChunk("The ref"), require_finish_signal=True))
    with pytest.raises(Exception, match="without a finish signal"):
        list(graph.stream(ASK, CONFIG, stream_mode="messages"))
    (failure,) = desk.store.events("r", type="model.failed")
    assert failure.data["partial"] == {"content": "The ref"}


def test_closing_a_sync_stream_cancels_the_run_and_keeps_the_text(desk):
    class Endless(Scripted):
        def _stream(self, messages, stop=None, run_manager=None, **_):
            while True:
                yield ChatGenerationChunk(message=AIMessageChunk("word "))

    stream = desk.graph(model=Endless).stream(ASK, CONFIG, stream_mode="messages")
    next(stream)
    stream.close()
    (failure,) = desk.store.events("r", type="model.failed")
    assert failure.data["partial"]["content"].startswith("word") and failure.category == "cancelled"
    assert (desk.store.state("r").status, desk.store.run("r").held) == ("cancelled", False)


def test_leaving_a_stream_at_its_interrupt_cancels_nothing(desk):
    stream = desk.graph().stream(ASK, CONFIG)
    next(chunk for chunk in stream if "__interrupt__" in chunk)
    stream.close()
    assert desk.store.state("r").status == "waiting"


def test_a_task_that_is_cancelled_during_a_write_records_it_first(desk):
    async def scenario():
        paying = asyncio.Event()

        async def refund(order_id: str, amount_cents: int):
            """Takes its time."""
            paying.set()
            await asyncio.sleep(0.2)
            return desk.refund(order_id, amount_cents)

        graph = desk.graph(tools=[refund])
        task = asyncio.create_task(graph.ainvoke(ASK, CONFIG))
        await paying.wait()
        task.cancel()
        await asyncio.wait([task])
        assert (desk.store.state("r").status, desk.store.call("r", "c1").settled) == (
            "cancelled",
            "succeeded",
        )
        return [event async for event in graph.astream_events(None, CONFIG)][-1]

    assert asyncio.run(scenario())["data"]["output"]["messages"][-1].text == ANSWER
    assert desk.paid == ["A-1"]


def test_the_prebuilt_agent_grows_linearly_though_it_sends_each_call_the_whole_state(desk):
    def lookup_order(order_id: str):
        """Looks up."""
        return order_id

    def bytes_of(steps):
        desk.world.script = [calls(call(f"c{n}", "lookup_order", order_id=f"A-{n}")) for n in range(steps)]
        desk.world.script.append(says(ANSWER))
        plain = prebuilt_agent(Scripted(ask=desk.world.model), ToolNode([lookup_order]))
        config = {"configurable": {"thread_id": f"r{steps}"}, "recursion_limit": 1000}
        record(plain, desk.store, tools=desk.world.tools).invoke(ASK, config)
        return sum(len(event.model_dump_json()) for event in desk.store.events(f"r{steps}", exact=True))

    assert bytes_of(50) < 5.2 * bytes_of(10)


def test_after_a_crash_it_asks_for_the_receipt_and_not_for_the_approval_again(desk):
    desk.world.has_receipt = False
    graph = desk.graph()
    graph.invoke(ASK, CONFIG)
    desk.store.decide("r", "c1", "approve")
    with desk.store.resume("r") as run:
        run.append({"type": "tool.started", "tool_call_id": "c1"})
    (asked,) = graph.invoke(None, CONFIG)["__interrupt__"]
    assert (asked.value["action"], asked.value["tool_call_id"]) == ("query_receipt", "c1")
