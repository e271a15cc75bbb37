"""A framework's agent is replayed, or says that it cannot be. Either way no tool runs."""

import agents
import pytest
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from firstcause import Worker, replay
from firstcause.integrations.openai_agents import RecordedRunner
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
