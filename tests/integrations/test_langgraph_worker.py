"""What only LangGraph has: a whole input as a message, and an answer that edits a call."""

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from firstcause import Refused, Worker
from firstcause.integrations.langgraph import record
from tests.integrations.drivers import Job
from tests.integrations.drivers.langgraph import graph_for
from tests.integrations.world import ANSWER, World, call, calls, says

CONFIG = {"configurable": {"thread_id": "r1"}}
LESS = {"order_id": "A-1", "amount_cents": 300}


def refund(call_id):
    return calls(call(call_id, "refund", order_id="A-1", amount_cents=500))


def paid(world):
    return [entry["amount_cents"] for entry in world.ledger]


def test_a_worker_gives_a_graph_a_whole_input_and_each_turn_its_config(store):
    class State(MessagesState):
        name: str

    def greet(state, config):
        return {"messages": [("ai", f"Hello {state['name']} of {config['configurable']['desk']}.")]}

    graph = record(StateGraph(State).add_node(greet).add_edge(START, "greet").compile(), store)
    worker = Worker(store)
    worker.add(
        "greeter",
        graph.for_worker(each_turn=lambda turn: {"config": {"configurable": {"desk": turn.run_id}}}),
    )
    for message, name in (({"name": "A", "messages": ["Hi."]}, "A"), ({"name": "B"}, "B"), ("Hi.", "B")):
        store.send("r1", message, agent="greeter")
        worker.run(until_idle=True)
        assert store.wait("r1", timeout=0).output == f"Hello {name} of r1."
    assert len(graph.get_state(CONFIG).values["messages"]) == 5
    with pytest.raises(TypeError, match="each_turn"):
        graph.for_worker(context={})


@pytest.mark.parametrize(
    "edit",
    [
        {"decisions": [{"type": "edit", "edited_action": {"name": "refund", "args": LESS}}]},
        [{"type": "edit", "args": {"action": "refund", "args": LESS}}],
        {"type": "edit", "args": {"amount_cents": 300}},
    ],
)
def test_an_edit_is_an_approval_with_other_arguments(store, tmp_path, edit):
    world = World(str(tmp_path), [refund("c1"), says(ANSWER)])
    graph = graph_for(world, store, Job())
    (asked,) = graph.invoke({"messages": ["Pay."]}, CONFIG)["__interrupt__"]
    other_tool = {"type": "edit", "edited_action": {"name": "lookup_order", "args": LESS}}
    with pytest.raises(Refused, match="cannot change its tool"):
        graph.invoke(Command(resume={asked.id: other_tool}), CONFIG)
    for _ in range(2):
        graph.invoke(Command(resume={asked.id: edit}), CONFIG)
    assert (paid(world), store.call("r1", "c1").edited) == ([300], True)
    assert world.shown[-1]["results"]["c1"].startswith("A person changed the arguments")


def test_the_approval_of_a_repeated_write_answers_the_tools_own_interrupt(store, tmp_path):
    world = World(str(tmp_path), [refund("c1"), refund("c2"), says(ANSWER)])
    graph = graph_for(world, store, Job())
    graph.invoke({"messages": ["Pay twice."]}, CONFIG)
    for call_id in ("c1", "c2"):
        store.decide("r1", call_id, "approve")
        result = graph.invoke(None, CONFIG)
    assert (result["messages"][-1].text, paid(world)) == (ANSWER, [500, 500])
