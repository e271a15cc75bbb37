"""The level that a framework calls from its hooks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from firstcause import Failed, Paused, Refused, Rejected, Reply
from tests.support.agents import Bank, ServiceError, call, eventually, time_out, types


def pay(run, bank, id="c1", cents=5, **more):
    return run.guard(
        id, lambda call: bank.pay(cents, call.operation_id), name="pay", arguments={"cents": cents}, **more
    )


def test_guarding_a_call_twice_replays_it_also_after_a_resume(take):
    bank = Bank()
    with take(bank.tool()) as run:
        results = [pay(run, bank), pay(run, bank)]
    with take(bank.tool()) as run:
        assert [*results, pay(run, bank)] == [{"paid": 5}] * 3
        with pytest.raises(Refused, match="other arguments"):
            pay(run, bank, cents=6)
    assert len(bank.paid) == 1


def test_two_guards_of_one_call_take_turns(take):
    bank = Bank(lambda: time.sleep(0.1))
    with take(bank.tool()) as run, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: pay(run, bank), range(4))) == [{"paid": 5}] * 4
    assert len(bank.attempts) == 1


def test_an_id_that_a_later_step_uses_again_is_another_call(take):
    bank = Bank()
    with take(bank.tool()) as run:
        for cents in (1, 2):
            step = run.model_requested("acme", "m1")
            assert run.model_responded(tool_calls=[call(cents=cents)], request_id="req").step == step
            assert pay(run, bank, cents=cents) == {"paid": cents}
    assert len(set(bank.paid)) == 2


def test_a_write_that_comes_back_under_a_new_id_is_checked_and_not_repeated(take):
    bank = Bank(time_out)
    with take(bank.tool(receipt=None)) as run, pytest.raises(Paused):
        pay(run, bank)
    with take(bank.tool()) as run, pytest.raises(Paused, match="decision on call c2"):
        pay(run, bank, "c2")
    assert len(bank.paid) == 1


def test_a_model_request_first_settles_what_a_crash_left_unknown(quick, take):
    bank = Bank(time_out)
    with take(bank.tool(receipt=None)) as run:
        with pytest.raises(Paused):
            pay(run, bank)
        for refused in (run.model_requested, run.complete):
            with pytest.raises(Paused, match="receipt"):
                refused()
    with take(bank.tool()) as run:
        run.model_requested()
    assert types(quick)[-2:] == ["receipt.checked", "model.requested"]


def test_a_decision_binds_the_arguments(quick, take):
    bank = Bank()
    with take(bank.tool(needs_approval=True)) as run:
        with pytest.raises(Paused):
            pay(run, bank)
        quick.decide("r", "c1", "approve")
        assert run.request_approval("c1", name="pay", arguments={"cents": 5}).decision == "approve"
        with pytest.raises(Paused):
            pay(run, bank, cents=500)
        quick.decide("r", "c1", "reject", reason="no", actor="ana")
        with pytest.raises(Rejected) as rejected:
            pay(run, bank, cents=500)
    assert (bank.attempts, rejected.value.actor) == ([], "ana")


def test_a_failure_is_replayed_until_another_attempt_is_asked_for_or_the_run_is_resumed(take):
    bank = Bank(*[ServiceError(403)] * 2)
    with pytest.raises(Failed), take(bank.tool()) as run:
        for _ in range(2):
            with pytest.raises(Failed):
                pay(run, bank)
        assert len(bank.attempts) == 1
        pay(run, bank, again=True)
    with take(bank.tool()) as run:
        assert (pay(run, bank), len(bank.attempts)) == ({"paid": 5}, 3)


def test_a_frameworks_own_interrupt_passes_through_and_the_call_can_start_again(quick, take):
    bank = Bank(LookupError())
    with take(bank.tool(receipt=None)) as run:
        with pytest.raises(LookupError):
            pay(run, bank, not_run=(LookupError,))
        assert (pay(run, bank), quick.run("r").errors) == ({"paid": 5}, 0)


def test_a_frameworks_schema_failure_spends_the_same_budget(take):
    with take(Bank().tool(needs_approval=True)) as run:
        goes_on = []
        for _ in range(3):
            run.model_requested()
            run.model_responded(tool_calls=[call(cents="x")])
            goes_on.append(run.refuse_arguments("c1", ValueError("cents: not a number")).to_model)
    assert goes_on == [True, True, False]


def test_calls_that_were_cut_off_are_never_named(quick, take):
    with take() as run, pytest.raises(Failed):
        run.model_responded(Reply(tool_calls=[call()], finish_reason="length"))
    assert types(quick)[-1] == "model.failed"


def test_a_write_that_its_framework_abandoned_keeps_the_run_until_it_ends(quick):
    finish = threading.Event()
    bank = Bank(finish.wait)
    with ThreadPoolExecutor() as pool:
        with pytest.raises(TimeoutError), quick.start("r", tools=[bank.tool()]) as run:
            paying = pool.submit(pay, run, bank)
            eventually(lambda: bank.paid)
            paying.result(timeout=0)
        try:
            with pytest.raises(Refused, match="run_held"):
                quick.resume("r")
        finally:
            finish.set()
    assert (types(quick)[-2:], quick.run("r").held) == (["tool.succeeded", "run.failed"], False)


@pytest.mark.parametrize("rule", [lambda arguments: arguments["cents"] > 100, True])
def test_a_guard_asks_for_an_approval_that_the_log_was_never_told_of(quick, take, rule):
    bank = Bank()
    with take() as run:
        run.add_tools(bank.tool(needs_approval=rule))
        run.model_responded(tool_calls=[call(cents=500)])
        for cents in (500, 600):
            with pytest.raises(Paused, match="decision on call c1"):
                pay(run, bank, cents=cents)
            assert bank.attempts == []
            quick.decide("r", "c1", "approve")
        assert pay(run, bank, cents=600) == {"paid": 600}


def test_a_call_that_needed_no_approval_needs_one_for_larger_arguments(take):
    bank = Bank(ServiceError(403))
    with take(bank.tool(needs_approval=lambda arguments: arguments["cents"] > 100)) as run:
        with pytest.raises(Failed):
            pay(run, bank)
        with pytest.raises(Paused):
            pay(run, bank, cents=500, again=True)
    assert bank.paid == []


def test_approved_arguments_that_may_have_landed_cannot_be_changed(quick, take):
    bank = Bank()
    with take(bank.tool(effect="idempotent_write", needs_approval=True)) as run:
        run.model_responded(tool_calls=[call()])
        quick.decide("r", "c1", "approve")
        run.append({"type": "tool.started", "tool_call_id": "c1"})
        with pytest.raises(Refused, match="decision_required"):
            pay(run, bank, cents=500)
    assert bank.attempts == []


def test_guarding_a_write_of_unknown_outcome_and_its_twin_at_once_ends(quick, take, monkeypatch):
    bank, append, first = Bank(), quick.append, []
    with ThreadPoolExecutor() as pool, take(bank.tool(repeatable=True)) as run:
        run.model_responded(tool_calls=[call("c1"), call("c2")])
        run.append({"type": "tool.started", "tool_call_id": "c1"})

        def slowly(*args, **keywords):
            if not first:
                first.append(pool.submit(pay, run, bank, "c1"))
                time.sleep(0.2)
            return append(*args, **keywords)

        monkeypatch.setattr(quick, "append", slowly)
        assert pool.submit(pay, run, bank, "c2").result(30) == first[0].result(30) == {"paid": 5}
    assert len(set(bank.paid)) == len(bank.paid) == 2


def test_a_twin_pauses_behind_a_write_of_unknown_outcome_that_waits_for_a_decision(take):
    bank = Bank(time_out)
    with take(bank.tool(receipt=None)) as run:
        with pytest.raises(Paused):
            pay(run, bank)
        run.request_approval("c1")
        with pytest.raises(Paused, match="call c1"):
            pay(run, bank, "c2")
    assert len(bank.attempts) == 1


def test_a_framework_may_drop_a_call_that_is_its_own_to_run(quick, take):
    with take({"name": "pay"}) as run:
        for _ in range(2):
            run.model_requested()
            run.model_responded(tool_calls=[call()])
        run.complete()
    assert quick.run("r").status == "completed"


def test_a_question_passes_through_once_its_receipt_says_that_the_tool_did_nothing(take):
    class Question(Exception):
        pass

    def ask(call):
        asked.append(call.attempt)
        assert len(asked) == 1
        raise Question

    asked = []
    with take(Bank().tool()) as run, pytest.raises(Question):
        run.guard("c1", ask, name="pay", arguments={"cents": 5}, not_run=(Question,))
