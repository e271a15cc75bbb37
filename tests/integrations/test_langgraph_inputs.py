"""Which input is a retry and which is new, and that none is lost before LangGraph has saved it."""

import operator
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import firstcause
from firstcause.integrations.langgraph import ToolNode, record
from firstcause.integrations.langgraph.launch import begin
from tests.integrations.test_langgraph import ASK, CONFIG, FIRST, SECOND, Desk
from tests.integrations.world import ANSWER, REQUEST, SECRET, Turn, calls, says
from tests.support.graphs import Scripted, classic_agent, prebuilt_agent


class State(MessagesState):
    dry_run: bool
    notes: Annotated[list, operator.add]
    password: str


@pytest.fixture
def desk(sqlite_store, tmp_path):
    return Desk(sqlite_store, tmp_path)


def echo(store, asks=False, **options):
    def node(state):
        if asks:
            interrupt("Go on?")
        seen = "|".join(message.text for message in state["messages"] if message.type != "ai")
        return {"messages": [AIMessage(f"{seen} {state.get('dry_run')} {state['notes']}")]}

    plain = StateGraph(State).add_node("node", node).add_edge(START, "node").compile()
    return record(plain, store, **options)


def answer_of(graph, given, config=CONFIG):
    return graph.invoke(given, config)["messages"][-1].text


def stored_only(graph, given, config=CONFIG):
    """As if the worker died once it had the run, before LangGraph saw the input."""
    begin(graph, graph.settings, given, config, None).recording.run.close()


@pytest.mark.parametrize("again", [False, True], ids=["by the id alone", "by the same input"])
def test_the_whole_input_of_each_turn_survives_a_death_before_its_first_checkpoint(sqlite_store, again):
    graph = echo(sqlite_store)
    first = {"messages": [("system", "Be brief."), ("user", "One")], "dry_run": True, "password": SECRET}
    stored_only(graph, first)
    assert answer_of(echo(sqlite_store), first if again else None) == "Be brief.|One True []"

    second = {"messages": ["Two", "Three"], "dry_run": False, "notes": ["n"]}
    stored_only(graph, second)
    assert answer_of(echo(sqlite_store), second if again else None) == "Be brief.|One|Two|Three False ['n']"
    assert SECRET not in str(list(sqlite_store.events("r")))


def test_an_input_that_no_checkpoint_has_is_not_lost_behind_the_next(sqlite_store):
    graph = echo(sqlite_store)
    stored_only(graph, {"messages": ["One"], "dry_run": True})
    assert answer_of(graph, {"messages": ["Two"]}) == "One|Two True []"


def test_a_fork_with_new_input_survives_a_death_before_its_first_checkpoint(sqlite_store):
    graph = echo(sqlite_store)
    graph.invoke({"messages": ["One"]}, CONFIG)
    after_one = graph.get_state(CONFIG).config
    graph.invoke({"messages": ["Two"]}, CONFIG)
    stored_only(graph, {"messages": ["Other"]}, after_one)
    assert answer_of(graph, None) == "One|Other None []"


@pytest.mark.parametrize("dies", [False, True])
def test_what_an_answer_changes_in_the_state_is_applied_once(sqlite_store, dies):
    graph = echo(sqlite_store, asks=True)
    (asked,) = graph.invoke({"messages": ["One"]}, CONFIG)["__interrupt__"]
    answer = Command(resume={asked.id: True}, update={"dry_run": True, "notes": ["n"]})
    if dies:
        stored_only(graph, answer)
    assert answer_of(graph, None if dies else answer) == "One True ['n']"
    seq = sqlite_store.run("r").seq
    assert (graph.invoke(answer, CONFIG)["notes"], sqlite_store.run("r").seq) == (["n"], seq)


def test_what_came_with_a_refused_answer_is_not_applied(desk):
    graph = desk.graph(calls(FIRST, SECOND), says(ANSWER))
    first, _ = graph.invoke(ASK, CONFIG)["__interrupt__"]
    with pytest.raises(firstcause.Refused):
        graph.invoke(Command(resume={first.id: True}, update={"messages": ["Stale"]}), CONFIG)
    for call_id in ("c1", "c2"):
        desk.store.decide("r", call_id, "approve")
    assert "Stale" not in [each.text for each in graph.invoke(None, CONFIG)["messages"]]


@pytest.mark.parametrize("where", ["message", "config"])
def test_a_known_id_is_a_retry_however_late_and_a_new_id_is_a_new_message(sqlite_store, where):
    graph = echo(sqlite_store)
    for message_id in ("m1", "m2", "m1", "m2"):
        message = HumanMessage("yes", id=message_id if where == "message" else None)
        own = {"message_id": message_id} if where == "config" else {}
        result = graph.invoke({"messages": [message]}, {"configurable": CONFIG["configurable"] | own})
    assert [each.type for each in result["messages"]] == ["human", "ai", "human", "ai"]
    assert [event.id for event in sqlite_store.events("r", type="message.added")] == ["m1", "m2"]


def test_a_message_object_that_langgraph_gave_an_id_is_a_retry_when_it_is_sent_again(sqlite_store):
    graph, message = echo(sqlite_store), HumanMessage("Two")
    graph.invoke({"messages": ["One"]}, CONFIG)
    assert [len(graph.invoke({"messages": [message]}, CONFIG)["messages"]) for _ in range(2)] == [4, 4]


def test_other_words_under_a_known_id_edit_the_message_once(sqlite_store):
    graph = echo(sqlite_store)
    for words in ("One", "Uno", "Uno", "One"):
        result = graph.invoke({"messages": [HumanMessage(words, id="m1")]}, CONFIG)
    assert [each.text for each in result["messages"]] == ["Uno", "One None []", "Uno None []"]


def test_the_only_message_again_is_new_with_other_state_or_after_a_deletion(sqlite_store):
    graph = echo(sqlite_store)
    graph.invoke({"messages": ["Go"], "dry_run": True}, CONFIG)
    assert answer_of(graph, {"messages": ["Go"], "dry_run": False}) == "Go|Go False []"

    other = {"configurable": {"thread_id": "other"}}
    graph.invoke({"messages": ["Go"]}, other)
    graph.checkpointer.delete_thread("other")
    assert answer_of(graph, {"messages": ["Go"]}, other) == "Go None []"


def test_a_fork_before_the_model_does_not_repeat_its_write_unasked(desk):
    def ask(_, results):
        return Turn("a", ANSWER) if results else Turn("b", calls=[FIRST | {"id": next(ids)}])

    ids = iter(["c1", "c2"])
    plain = classic_agent(Scripted(ask=ask), ToolNode([desk.refund]))
    graph = record(plain, desk.store, tools=desk.world.tools)
    graph.invoke(ASK, CONFIG)
    *_, before = (each for each in graph.get_state_history(CONFIG) if each.next == ("agent",))
    (asked,) = graph.invoke(None, before.config)["__interrupt__"]
    assert (asked.value["tool_call_id"], desk.paid) == ("c2", ["A-1"])


def test_a_retry_runs_no_node_unguarded(desk):
    graph = desk.graph(asks=False, tools=[desk.refund])
    graph.invoke(ASK, CONFIG)
    before = next(each for each in graph.get_state_history(CONFIG) if each.next == ("tools",))
    graph.update_state(before.config, None)
    assert (answer_of(graph, ASK), desk.paid) == (ANSWER, ["A-1"])


@pytest.mark.parametrize("agent", [classic_agent, prebuilt_agent])
def test_after_a_cancellation_a_new_message_follows_the_outcome_of_each_open_call(desk, agent):
    def refund(order_id: str, amount_cents: int):
        """Asks about the second."""
        if order_id == "A-2":
            interrupt("Pay?")
        return desk.refund(order_id, amount_cents)

    desk.world.script = [calls(FIRST, SECOND), says(ANSWER), says("Stopped.")]
    graph = record(agent(Scripted(ask=desk.world.model), ToolNode([refund])), desk.store)
    graph.invoke(ASK, CONFIG)
    desk.store.cancel("r", actor="ana")
    messages = graph.invoke({"messages": ["Stop."]}, CONFIG)["messages"]
    assert [each.type for each in messages] == ["human", "ai", "tool", "tool", "human", "ai"]
    assert ([each.status for each in messages[2:4]], desk.paid) == (["success", "error"], ["A-1"])


def test_a_client_that_sends_the_whole_chat_each_turn_stores_each_message_once(sqlite_store):
    graph, messages = echo(sqlite_store), [HumanMessage(REQUEST, id="first")]
    for turn in range(4):
        messages = graph.invoke({"messages": [*messages, HumanMessage(str(turn))]}, CONFIG)["messages"]
    assert str([each.data for each in sqlite_store.events("r", exact=True)]).count(f"'{REQUEST}'") == 1


def test_a_long_chat_saves_a_message_that_was_changed_in_place_or_removed(sqlite_store):
    def node(state):
        said = state["messages"][-1].text
        if said == "edit":
            state["messages"][1].additional_kwargs["seen"] = True
        removed = [RemoveMessage(state["messages"][2].id)] if said == "remove" else []
        return {"messages": [*removed, AIMessage(f"Heard {said}")]}

    plain = StateGraph(MessagesState).add_node("node", node).add_edge(START, "node").compile()
    graph = record(plain, sqlite_store)
    for said in [*"abcdef", "edit", "g", "remove", "h"]:
        messages = graph.invoke({"messages": [said]}, CONFIG)["messages"]
        assert record(plain, sqlite_store).get_state(CONFIG).values["messages"] == messages
        messages[0].content = "The caller's own copy"
    messages = graph.get_state(CONFIG).values["messages"]
    assert (len(messages), messages[0].text, messages[1].additional_kwargs) == (19, "a", {"seen": True})


def test_a_turn_of_a_chat_reads_no_more_events_as_the_chat_grows(sqlite_store, monkeypatch):
    graph, usual, counts = echo(sqlite_store), sqlite_store.events, []

    def events(*args, **query):
        found = list(usual(*args, **query))
        counts[-1] += 0 if query.get("last") else len(found)
        return iter(found)

    monkeypatch.setattr(sqlite_store, "events", events)
    for turn in range(14):
        counts.append(0)
        graph.invoke({"messages": [f"Turn {turn}"]}, CONFIG)
    assert 0 < counts[-1] == counts[-4]


def test_two_workers_that_take_turns_in_a_long_chat_each_see_all_of_it(store):
    graphs = [echo(store), echo(store)]
    said = [f"Turn {number}" for number in range(14)]
    for number, words in enumerate(said):
        answer = answer_of(graphs[number % 3 == 0], {"messages": [words]})
        assert answer == f"{'|'.join(said[: number + 1])} None []"
    assert len(list(store.events("r", type="run.completed"))) == len(said)


def test_a_checkpoint_that_someone_else_saves_during_a_step_is_a_conflict(sqlite_store):
    def node(state):
        echo(sqlite_store).update_state(CONFIG, {"notes": ["From outside"]}, as_node="node")
        return {"notes": ["From the node"]}

    graph = record(StateGraph(State).add_node("node", node).add_edge(START, "node").compile(), sqlite_store)
    with pytest.raises(firstcause.Refused, match="another invocation changed thread"):
        graph.invoke({"messages": ["One"]}, CONFIG)
    assert graph.get_state(CONFIG).values["notes"] == ["From outside"]
