"""What is particular to `run.loop`. The `driven` fixture runs the other tests through it too."""

import asyncio
import threading
from collections import Counter
from copy import deepcopy

import pytest
from pydantic import BaseModel

import firstcause
from firstcause import Tool
from tests.support.agents import Bank, Model, call, eventually, loop


def look(n: int):
    return f"seen {n}"


def script(steps):
    kinds = [lambda n: call(f"c{n}", "look", n=n), lambda n: call(f"c{n}", cents=n)]
    return Model(*([kinds[n % 2](n)] for n in range(steps)))


def tools(bank):
    return [Tool(look, effect="read"), bank.tool()]


def test_it_stores_and_sends_what_the_loop_by_hand_does(store):
    seen = {}
    for name, drive in (("whole", firstcause.Run.loop), ("by hand", loop)):
        model = script(4)
        model.answers.append([call("a", "look", n=7), call("b", cents=7), call("c", "look", wrong=1)])
        assert drive(store.start(name, tools=tools(Bank()), message="Go."), model) == "done"
        seen[name] = model.seen, [(e.type, e.step, e.tool_call_id) for e in store.events(name)]
    assert seen["whole"] == seen["by hand"]


def test_a_step_takes_two_commits_and_no_read(quick, monkeypatch):
    used = Counter()

    def counted(name, method):
        return lambda *args, **keywords: (used.update([name]), method(*args, **keywords))[1]

    for name in ("append", "event_page", "state", "call", "transcript"):
        monkeypatch.setattr(quick, name, counted(name, getattr(quick, name)))
    totals = []
    for steps in (2, 12):
        used.clear()
        quick.start(tools=tools(Bank()), message="Go.").loop(script(steps))
        totals.append(used.copy())
    assert totals == [{"append": 2 + 2 * 2}, {"append": 2 + 2 * 12}]


def test_a_write_begins_only_once_its_start_is_stored(quick, path):
    def pay(cents: int):
        with firstcause.open(path) as other:
            return [event.type for event in other.events("r", last=2)]

    model = Model([call()])
    quick.start("r", tools=[pay], message="Pay.").loop(model)
    assert "model.responded" in model.results[0] and "tool.started" in model.results[0]


def test_a_response_is_kept_when_its_call_may_not_start(quick, path):
    bank = Bank()

    def model(**_):
        with firstcause.open(path) as other:
            other.cancel("r")
        return firstcause.Reply(tool_calls=[call()])

    with pytest.raises(firstcause.Cancelled):
        quick.start("r", tools=[bank.tool()], message="Pay.").loop(model)
    assert (bank.paid, list(quick.events("r", type="tool.started"))) == ([], [])
    assert [each.type for each in quick.events("r", step=0)][1] in ("model.responded", "model.failed")


def test_a_message_that_another_writer_adds_reaches_the_model(quick, path):
    def pay(cents: int):
        with firstcause.open(path) as other:
            other.append("r", {"type": "message.added", "data": {"role": "user", "content": "And hurry."}})

    model = Model([call()])
    quick.start("r", tools=[pay], message="Pay.").loop(model)
    assert model.seen[-1][-1] == {"role": "user", "content": "And hurry."}


@pytest.mark.parametrize("model_name", ["gpt-5", "claude-x", "mistral-large", "gemini-3-pro"])
def test_what_a_client_changes_in_a_translated_history_is_not_sent_again(quick, model_name):
    model = script(3)

    def vandal(messages, **params):
        reply = model(messages=deepcopy(messages), **params)
        for message in messages:
            message.clear()
        return reply

    quick.start("r", tools=tools(Bank()), message="Go.").loop(vandal, model=model_name)
    untouched = script(3)
    quick.start("s", tools=tools(Bank()), message="Go.").loop(untouched, model=model_name)
    assert model.seen == untouched.seen


def test_a_model_function_that_changes_its_messages_changes_no_later_request(quick):
    model = script(3)

    def careless(messages, **_):
        assert messages == quick.transcript("r")["messages"]
        messages[0]["content"] = "changed"
        messages.append({"role": "user", "content": "mine"})
        return model(messages)

    assert quick.start("r", tools=tools(Bank()), message="Go.").loop(careless) == "done"


def test_it_gives_the_parsed_output_again_for_a_completed_run(quick):
    class Answer(BaseModel):
        cents: int

    model = Model('{"cents": "many"}', '{"cents": 5}')
    for _ in range(2):
        assert quick.start_or_resume("r", message="How much?").loop(model, output=Answer) == Answer(cents=5)
    assert len(model.seen) == 2


def test_waiting_async_runs_share_their_threads(path):
    async def scenario():
        answer, asked = asyncio.Event(), []

        async def model(**_):
            asked.append(None)
            await answer.wait()
            return "done"

        async def work(number):
            async with store.start(str(number), message="Hello") as run:
                return await run.loop(model)

        async with firstcause.open_async(path) as store:
            before = threading.active_count()
            working = asyncio.gather(*map(work, range(150)))
            await asyncio.to_thread(eventually, lambda: len(asked) == 150)
            added = threading.active_count() - before
            answer.set()
            assert await working == ["done"] * 150
        return added

    assert asyncio.run(scenario()) < 40
