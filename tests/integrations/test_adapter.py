"""What the adapter promises an integration, with no framework in between."""

import asyncio
import shutil
from dataclasses import dataclass, field
from decimal import Decimal
from uuid import uuid4

import pytest

import firstcause
from firstcause import Failed, Paused, Refused, Tool
from firstcause.adapter import (
    Adapter,
    AsyncModelCall,
    Invocation,
    ModelCall,
    RunLog,
    known_call,
    known_types,
    received,
    take_run,
)
from tests.integrations.world import SECRET


def failures(store):
    return [
        (event.data["error"], event.data.get("partial")) for event in store.events("r", type="model.failed")
    ]


def test_a_path_in_place_of_a_store_is_refused_by_name():
    with pytest.raises(TypeError, match=r"an open store, such as firstcause.open\(path\), not str"):
        Adapter("runs.db")


@pytest.mark.parametrize("error", [GeneratorExit, asyncio.CancelledError, KeyboardInterrupt])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_interrupted_model_call_is_one_cancellation_with_what_had_arrived(sqlite_store, error, is_async):
    async def ask(run):
        with pytest.raises(error):
            if is_async:
                async with AsyncModelCall(run.aio) as call:
                    call.text += ["Half ", "an"]
                    raise error
            with ModelCall(run) as call:
                call.text += ["Half ", "an"]
                raise error

    with sqlite_store.start("r", message="Hello") as run:
        asyncio.run(ask(run))
    ((signal, partial),) = failures(sqlite_store)
    assert (signal["code"], partial) == ("cancelled", {"content": "Half an"})


def test_a_reply_that_is_cut_off_fails_its_model_call_once(sqlite_store):
    with sqlite_store.start("r", message="Hello") as run, pytest.raises(Failed), ModelCall(run) as call:
        call.responded(content="Half", finish_reason="length")
    assert [signal["finish_reason"] for signal, _ in failures(sqlite_store)] == ["length"]


def test_each_of_two_parallel_model_calls_has_its_response_counted(sqlite_store):
    with sqlite_store.start("r", message="Hello") as run, ModelCall(run) as left, ModelCall(run) as right:
        right.responded(content="right")
        left.responded(content="left")
    assert [reply.content for reply in RunLog.read(sqlite_store, "r").replies] == ["right", "left"]


def test_a_decision_reaches_the_call_that_was_shown_and_never_a_later_one_with_its_id(sqlite_store):
    with sqlite_store.start("r", message="Hello") as run:
        steps = []
        for cents in (5, 9):
            with ModelCall(run) as call:
                call.responded(tool_calls=[{"id": "c1", "name": "pay", "arguments": {"cents": cents}}])
            steps.append(call.step)
            run.request_approval("c1")
            if cents == 5:
                assert RunLog.read(sqlite_store, "r").step_meant_by("c1") == call.step
                sqlite_store.decide("r", "c1", "reject")
    log = RunLog.read(sqlite_store, "r")
    assert log.step_meant_by("c1", lambda _, call: call.name == "pay") == steps[0]
    assert log.step_meant_by("c1", lambda _, call: call.arguments == {"cents": 9}) == steps[1]
    assert log.step_meant_by("c2") is None
    with pytest.raises(Refused, match="both have a call c1: show it"):
        log.step_meant_by("c1", advice="show it")


def test_a_reading_that_follows_on_is_the_same_as_a_whole_one_and_outlives_no_erasure(sqlite_store):
    adapter = Adapter(sqlite_store)
    with sqlite_store.start("r", message="One") as run:
        first = adapter.log_of("r")
        run.say("Two")
        run.complete("Done")
    second = adapter.log_of("r", first)
    assert second.events == adapter.log_of("r").events
    assert (first.message.content, second.message.content) == ("One", "Two")
    assert (first.is_completed, second.is_completed) == (False, True)
    sqlite_store.erase("r", actor="dpo", reason="asked")
    assert adapter.log_of("r", second).events == []


def test_events_that_precede_a_request_are_stored_also_if_it_is_refused(sqlite_store):
    pay = Tool(name="pay", needs_approval=True)
    with sqlite_store.start("r", message="Pay", tools=[pay]) as run:
        with ModelCall(run, preceded_by=[{"type": "x.first"}]) as call:
            call.responded(tool_calls=[{"id": "c1", "name": "pay", "arguments": {}}])
        with pytest.raises(Paused):
            ModelCall(run, preceded_by=[{"type": "x.second"}]).start()
        with pytest.raises(Refused, match="must begin with x"):
            ModelCall(run, preceded_by=[{"type": "tool.started", "tool_call_id": "c1"}]).start()
    types = [event.type for event in sqlite_store.events("r") if event.type.startswith(("x.", "model."))]
    assert types == ["x.first", "model.requested", "model.responded", "x.second"]


def take(adapter, message, known):
    invocation = Invocation(tools=[Tool(name="look", effect="read")], message=message, known_log=known)
    recording = take_run(adapter, "r", invocation)
    return recording.run.sync, recording.log


def answer(adapter, message, known, notes=0):
    run, log = take(adapter, message, known)
    run.append([{"type": "x.note"}] * notes)
    with ModelCall(run) as call:
        call.responded(content=f"To {message}")
    assert run.complete() == f"To {message}"
    return log


def test_a_worker_knows_a_long_chat_with_the_turns_that_others_took_meanwhile(sqlite_store):
    adapter = Adapter(sqlite_store)
    log = answer(adapter, "One", None, notes=100)
    answer(adapter, "Two", None)
    run, log = take(adapter, "Three", log)
    with run:
        assert known_types(run, 0, log.seq + 1) == [event.type for event in sqlite_store.events("r")]
        assert known_types(run, 0, log.seq + 2) is None
        for step in (2, 3):  # the provider uses the id again
            with ModelCall(run) as call:
                call.responded(tool_calls=[{"id": "c1", "name": "look", "arguments": {}}])
            assert known_call(run, "c1") == sqlite_store.call("r", "c1", call.step)
            assert run.guard("c1", lambda _, step=step: step) == step


def test_a_worker_forgets_the_end_of_a_turn_that_a_restored_store_lacks(tmp_path):
    first, copy = str(tmp_path / "first.db"), str(tmp_path / "copy.db")
    with firstcause.open(first) as store:
        store.start("r", message="One").close()
    shutil.copy(first, copy)
    with firstcause.open(first) as store, firstcause.open(copy) as restored:
        before = Adapter(store).log_of("r")
        answer(Adapter(store), "Two", before)
        restored.append("r", [{"type": "x.other"}] * 20)
        run, log = take(Adapter(restored), "Other", before)
        with run:
            assert known_types(run, 0, log.seq + 1) == [event.type for event in restored.events("r")]


@dataclass
class Payment:
    amount: Decimal
    currency: str = "EUR"
    nonce: str = field(default_factory=lambda: str(uuid4()))
    api_key: str | None = None


@pytest.mark.parametrize("has_hooks", [False, True])
def test_arguments_show_only_what_changed_and_compare_as_the_function_gets_them(has_hooks):
    def arguments(given, **changed):
        def validate():
            return Payment(**given | {"amount": Decimal(given["amount"])})

        values = validate()
        vars(values).update(changed)
        schema = {"properties": {"currency": {"default": "EUR"}}}
        return received(given, values, **{"schema": schema, "without_hooks": validate} if has_hooks else {})

    plain, spelt_out = arguments({"amount": "20.5"}), arguments({"amount": "20.50", "currency": "EUR"})
    assert plain.shown == {"amount": "20.5"}
    assert plain.compared == spelt_out.compared == {"amount": "20.5"}
    changed = arguments({"amount": "20.5"}, amount=Decimal(7), api_key=SECRET)
    assert changed.shown["amount"] == "7"
    assert "api_key" in changed.shown and SECRET not in str(changed)
