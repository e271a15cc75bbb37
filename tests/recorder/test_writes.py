import threading
import time

import pytest

import firstcause
from firstcause import Failed, Paused, Receipt, Tool
from tests.support.agents import Bank, Model, ServiceError, call, loop, time_out, types


def test_the_start_is_stored_before_the_tool_runs_and_names_its_operation(quick, take):
    seen = []
    bank = Bank(lambda: seen.extend(quick.events("r", type="tool.started")))
    assert loop(take(bank.tool()), Model([call()])) == "done"
    assert [event.facts["operation_id"] for event in seen] == bank.paid


def test_a_write_that_was_turned_away_is_retried_with_the_same_operation_id(take):
    bank = Bank(ServiceError(429), ServiceError(429))
    loop(take(bank.tool()), Model([call()]))
    assert (len(bank.attempts), len(set(bank.attempts)), len(bank.paid)) == (3, 1, 1)


def test_a_write_whose_reply_was_lost_is_settled_by_its_receipt(take):
    bank, model = Bank(time_out), Model([call()])
    loop(take(bank.tool()), model)
    assert (len(bank.attempts), model.results) == (1, ['{"found":true}'])


def test_not_found_counts_only_after_the_request_can_no_longer_land(take):
    bank = Bank(TimeoutError())
    looks = []

    def lands_after_the_first_look(operation_id):
        looks.append(bank.find(operation_id))
        bank.paid[:] = [operation_id]
        return looks[-1]

    loop(take(bank.tool(receipt=Receipt(lands_after_the_first_look, 600))), Model([call()]))
    assert (len(bank.attempts), looks) == (1, [None, {"found": True}])


def test_a_not_found_that_was_asked_for_too_early_does_not_count_by_coming_late(take):
    bank = Bank(TimeoutError())

    def slow(operation_id):
        found = bank.find(operation_id)
        bank.paid[:] = [operation_id]
        time.sleep(0 if found else 2.1)
        return found

    loop(take(bank.tool(receipt=Receipt(slow, 2))), Model([call()]))
    assert len(bank.attempts) == 1


def test_a_write_that_never_landed_is_made_again(quick, take):
    bank = Bank(TimeoutError())
    loop(take(bank.tool(settle_s=0.05)), Model([call()]))
    assert (len(bank.attempts), len(bank.paid)) == (2, 1)
    assert [event.data["outcome"] for event in quick.events("r", type="receipt.checked")] == ["not_applied"]


@pytest.mark.parametrize("receipt", [None, Receipt(lambda _: 1 / 0, 0), Receipt(lambda _: [], 0)])
def test_without_a_clear_receipt_the_run_waits_for_a_person(quick, take, receipt):
    bank, model = Bank(time_out), Model([call()])
    with pytest.raises(Paused) as paused:
        loop(take(bank.tool(receipt=receipt, on_error="return-to-model")), model)
    assert [each.action for each in paused.value.calls] == ["query_receipt"]
    assert (len(model.seen), quick.run("r").held, quick.run("r").needs_person) == (1, False, True)
    quick.receipt("r", "c1", "applied", result="seen at the bank")
    loop(take(bank.tool(receipt=receipt)), model)
    assert (len(bank.attempts), model.results) == (1, ["seen at the bank"])


def test_a_write_that_keeps_timing_out_fails_as_one_that_did_not_happen(take):
    bank = Bank(*[TimeoutError()] * 9)
    with pytest.raises(Failed, match="did not take effect") as failed:
        loop(take(bank.tool()), Model([call()]))
    assert (len(bank.attempts), failed.value.classification.outcome_unknown) == (3, False)


def test_an_idempotent_write_is_retried_without_a_receipt(take):
    bank = Bank(time_out)
    loop(take(Tool(bank.pay, effect="idempotent_write")), Model([call()]))
    assert (len(bank.attempts), len(set(bank.attempts))) == (2, 1)


def test_a_tool_is_a_write_unless_it_or_the_policy_says_otherwise(path):
    bank = Bank(time_out, time_out)
    with firstcause.open(path, policy=firstcause.Policy(tools={"peek": "read"}, backoff_s=0.0)) as store:
        with pytest.raises(Paused):
            loop(store.start(tools=[bank.pay]), Model([call()]))
        assert loop(store.start(tools=[Tool(bank.pay, name="peek")]), Model([call(name="peek", cents=1)]))


def test_by_default_a_failure_fails_the_run_with_only_what_is_safe(quick, take):
    key = "sk-" + "a1B2" * 12
    with pytest.raises(Failed) as failed:
        loop(take(Bank(ServiceError(403, f"bad key {key}")).tool()), Model([call()]))
    error = failed.value
    assert (error.__cause__, error.__context__, key in repr(error) + str(error)) == (None, None, False)
    assert (quick.state("r").status, quick.state("r").stop_reason) == ("failed", "tool_failed")
    assert (quick.causes("r").first_cause, quick.run("r").held) == (error.event_id, False)


def test_return_to_model_gives_the_model_the_safe_message(take):
    model = Model([call()])
    assert loop(take(Bank(ServiceError(403)).tool(on_error="return-to-model")), model) == "done"
    assert model.results == ["the service said no"]


def test_a_failed_call_is_tried_again_once_a_person_approves(quick, take):
    bank = Bank(ServiceError(403))
    with pytest.raises(Failed):
        loop(take(bank.tool()), Model([call()]))
    loop(take(bank.tool(), decisions=[{"tool_call_id": "c1", "decision": "approve"}]), Model())
    assert len(bank.paid) == 1


def test_a_read_that_says_it_was_cancelled_does_not_loop(take):
    bank = Bank(*[ServiceError(499)] * 50)
    with pytest.raises(Failed):
        loop(take(Tool(bank.pay, effect="read")), Model([call()]))
    assert len(bank.attempts) == 1


def test_parallel_calls_run_side_by_side(take):
    together = threading.Barrier(3, timeout=30)
    bank = Bank(*[together.wait] * 3)
    loop(take(bank.tool()), Model([call(f"c{n}", cents=n) for n in range(3)]), parallel=True)
    assert len(set(bank.paid)) == 3


def test_of_two_equal_writes_the_second_needs_a_decision(take):
    bank = Bank(lambda: time.sleep(0.1))
    with pytest.raises(Paused) as paused:
        loop(take(bank.tool()), Model([call("c1"), call("c2")]), parallel=True)
    assert (len(bank.paid), [each.action for each in paused.value.calls]) == (1, ["await_decision"])


def test_equal_repeatable_writes_run_one_after_the_other(quick, take):
    bank = Bank(lambda: time.sleep(0.1))
    loop(take(bank.tool(repeatable=True)), Model([call("c1"), call("c2")]), parallel=True)
    assert [kind for kind in types(quick) if "tool" in kind] == ["tool.started", "tool.succeeded"] * 2


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "make", [lambda: "x" * 2**25, lambda: {"rows": ["é" * 2**20] * 20}, lambda: nested(5000)]
)
def test_a_result_that_cannot_be_stored_whole_is_kept_cut_and_marked(quick, make):
    model = Model([call(name="export")])
    loop(quick.start("r", tools=[Tool(make, name="export")]), model)
    [event] = quick.events("r", type="tool.succeeded")
    assert event.data["truncated"] and 500 < len(event.data["result"]) <= 65_536
    assert "cut off" in model.results[0]


@pytest.mark.parametrize("started", [False, True])
def test_neither_asking_nor_completing_drops_a_write_that_is_due(quick, take, started):
    for leave_it in (lambda run: run.ask(Model()), lambda run: run.complete()):
        bank = Bank()
        with take(bank.tool()) as run:
            if not quick.state("r").next[0].tool_call_id:
                run.model_responded(tool_calls=[call()])
            if started:
                run.append({"type": "tool.started", "tool_call_id": "c1"})
        with take(bank.tool()) as run, pytest.raises(firstcause.Refused, match="call run_tools first"):
            leave_it(run)
    loop(take(bank.tool()), Model())
    assert len(bank.paid) == 1


@pytest.mark.parametrize("later", [TimeoutError(), ServiceError(403)])
def test_an_idempotent_write_in_doubt_is_looked_up_before_it_is_given_up(take, later):
    bank, model = Bank(time_out, later, later), Model([call()])
    loop(take(bank.tool(effect="idempotent_write")), model)
    assert model.results == ['{"found":true}']


@pytest.mark.parametrize("has_receipt", [False, True])
def test_an_idempotent_write_fails_plainly_only_once_it_is_known_not_to_have_landed(quick, take, has_receipt):
    bank = Bank(*[TimeoutError()] * 3)
    tool = bank.tool(effect="idempotent_write", **({} if has_receipt else {"receipt": None}))
    with pytest.raises(Failed) as failed:
        loop(take(tool), Model([call()]))
    assert ("may have taken effect" in str(failed.value)) != has_receipt
    assert (quick.call("r", "c1").unsettled_attempt is None) == has_receipt


def test_a_receipt_that_changes_nothing_is_recorded_once(quick, take, monkeypatch):
    with take(Bank().tool()) as run:
        run.model_responded(tool_calls=[call()])
        run.append({"type": "tool.started", "tool_call_id": "c1"})
        stuck = quick.call("r", "c1")
        monkeypatch.setattr(quick, "call", lambda *_: stuck)
        with pytest.raises(Paused):
            run.guard("c1", print)
    assert types(quick).count("receipt.checked") == 1


def test_a_run_that_pauses_for_an_idempotent_writes_receipt_is_listed_for_a_person(quick, take):
    bank = Bank(Exception("who knows"))
    with pytest.raises(Paused) as paused:
        loop(take(bank.tool(effect="idempotent_write", receipt=None)), Model([call()]))
    assert [each.action for each in paused.value.calls] == ["query_receipt"]
    assert quick.state("r").next == paused.value.calls
    assert [run.run_id for run in quick.runs(needs_person=True)] == ["r"]
    quick.receipt("r", "c1", "not_applied")
    assert not quick.run("r").needs_person


@pytest.mark.parametrize("left_by", ["run.failed", "model.requested"])
def test_a_guard_does_not_pause_for_a_call_that_the_state_no_longer_lists(quick, take, left_by):
    tool = Bank().tool(effect="idempotent_write", receipt=None)
    with take(tool) as run:
        run.model_responded(tool_calls=[call()])
        run.append({"type": "tool.started", "tool_call_id": "c1"})
        run.append({"type": "tool.failed", "tool_call_id": "c1", "data": {"error": Exception("who knows")}})
        failed = quick.call("r", "c1")
        run.append({"type": left_by})
    assert failed.action == "query_receipt"
    assert ([each.action for each in quick.state("r").next], quick.run("r").needs_person) == (
        ["call_model"],
        False,
    )
    with take(tool) as run:
        if left_by == "run.failed":
            assert run.guard("c1", lambda call: call.operation_id) == failed.operation_id
        else:
            with pytest.raises(Failed):
                run.guard("c1", print)
