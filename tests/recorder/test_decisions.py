import uuid

import pytest

import firstcause
from firstcause import Paused, Refused, Tool
from tests.support.agents import Bank, Model, call, loop, time_out, types


@pytest.fixture
def waiting(quick, take):
    bank = Bank()
    with pytest.raises(Paused):
        loop(take(bank.tool(needs_approval=True)), Model([call(f"c{n}", cents=n) for n in (1, 2, 3)]))
    assert (quick.run("r").status, quick.run("r").held) == ("waiting", False)
    return bank


def test_each_call_gets_its_own_decision(take, waiting):
    decisions = [
        {"tool_call_id": "c1", "decision": "approve"},
        {"tool_call_id": "c2", "decision": "reject", "reason": "too much"},
        {"tool_call_id": "c3", "decision": "supply", "result": "paid in cash"},
    ]
    model = Model()
    loop(take(waiting.tool(), decisions=decisions), model)
    assert model.results == ['{"paid":1}', "This call was rejected: too much", "paid in cash"]
    assert len(waiting.paid) == 1


def test_an_incomplete_set_or_a_plain_message_is_refused_before_anything_is_stored(quick, waiting):
    before = types(quick)
    with pytest.raises(Refused, match="c2.*c3"):
        quick.resume("r", [{"tool_call_id": "c1", "decision": "approve"}], tools=[waiting.tool()])
    with pytest.raises(Refused, match="decision_required"):
        quick.resume("r", message="yes, go ahead")
    assert types(quick) == [*before, "resume.refused", "resume.refused"]


def test_looking_in_on_a_waiting_run_leaves_no_error(quick, take, waiting):
    with pytest.raises(Paused, match="c1.*c2.*c3"):
        take(waiting.tool())
    assert quick.run("r").errors == 0


def test_a_tool_without_a_function_waits_for_a_person_to_answer(quick, take):
    tool, model = Tool(name="ask_user", effect="read"), Model([call(name="ask_user")])
    with pytest.raises(Paused):
        loop(take(tool), model)
    quick.decide("r", "c1", "supply", result="blue")
    loop(take(tool), model)
    assert model.results == ["blue"]


def test_a_chat_goes_on_for_many_turns_and_a_completed_one_is_left_alone(quick, take):
    bank, model = Bank(), Model([call()], "one", [call()], "two")
    assert loop(take(bank.tool()), model) == "one"
    assert loop(quick.resume("r", message="Again.", tools=[bank.tool()]), model) == "two"
    seq = quick.run("r").seq
    assert (loop(take(bank.tool()), model), quick.run("r").seq, len(bank.paid)) == ("two", seq, 2)


def pay_after_approval(worker, approver):
    bank, model = Bank(time_out), Model([call()])
    tools = [bank.tool(needs_approval=True)]
    with pytest.raises(Paused):
        loop(worker.start("r", tools=tools, message="Pay."), model)
    approver.decide("r", "c1", "approve", actor="ana")
    with worker.resume("r", tools=tools) as run:
        with pytest.raises(Refused, match="run_held"):
            worker.resume("r")
        assert (run.epoch, loop(run, model), len(bank.paid)) == (2, "done", 1)


def test_a_run_is_the_same_on_either_database(store):
    pay_after_approval(store, store)


def test_a_writers_token_is_enough_on_a_server(shared_service):
    tenant = uuid.uuid4().hex
    worker = shared_service.open("writer", tenant)
    pay_after_approval(worker, shared_service.open("approver", tenant))
    with pytest.raises(firstcause.Cancelled), worker.start("late", deadline="2020-01-01T00:00:00Z") as run:
        run.run_tools()
    assert worker.state("late").stop_reason == "deadline"


@pytest.mark.parametrize("needs_approval", [False, True])
def test_approving_a_tool_without_a_function_is_refused_and_the_call_waits_on(quick, take, needs_approval):
    tool, model = Tool(name="ask_user", needs_approval=needs_approval), Model([call(name="ask_user")])
    with pytest.raises(Paused):
        loop(take(tool), model)
    before = quick.state("r")
    for edit in ({}, {"arguments": {"question": "Which?"}}):
        with pytest.raises(Refused, match="only a person can answer this tool"):
            quick.decide("r", "c1", "approve", **edit)
    with pytest.raises(Refused, match="supply its result, or reject it"):
        take(tool, decisions=[{"tool_call_id": "c1", "decision": "approve"}])
    assert quick.state("r") == before and before.status == "waiting"
    quick.decide("r", "c1", "supply", result="blue")
    loop(take(tool), model)
    assert model.results == ["blue"]


def test_a_tool_that_lost_its_function_can_still_be_answered_after_it_was_approved(quick, take):
    tool, model = Tool(name="ask_user"), Model([call(name="ask_user")])
    with pytest.raises(Paused):
        loop(take(Tool(lambda **_: None, name="ask_user", needs_approval=True)), model)
    for _ in range(2):
        quick.decide("r", "c1", "approve")
        with pytest.raises(firstcause.Failed, match="supply its result"):
            loop(take(tool), model)
    quick.decide("r", "c1", "supply", result="blue")
    loop(take(tool), model)
    assert model.results == ["blue"]


def test_a_decision_that_is_sent_again_does_not_reach_a_later_call_with_its_id(take):
    bank, model = Bank(), Model([call(cents=5)], [call(cents=99999)])
    tool, approval = bank.tool(needs_approval=True), {"tool_call_id": "c1", "decision": "approve"}
    for decisions in ([], [approval]):
        with pytest.raises(Paused) as paused:
            loop(take(tool, decisions=decisions), model)
    with pytest.raises(Refused, match="give its `step`"):
        take(tool, decisions=[approval])
    assert len(bank.paid) == 1
    loop(take(tool, decisions=[approval | {"step": paused.value.calls[0].step}]), model)
    assert len(bank.paid) == 2
