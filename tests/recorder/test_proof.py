"""A write is sent again only on proof that its last attempt did nothing."""

import threading

import pytest
from mcp.types import CallToolResult, TextContent

import firstcause
from firstcause import Failed, NotApplied, Paused, Policy, Receipt, Refused, Tool
from tests.support.agents import Bank, Model, ServiceError, call, loop, types

TROUBLES = [ConnectionRefusedError(), ServiceError(429), ServiceError(503), ModuleNotFoundError("mail")]
REFUSALS = [ServiceError(400), ServiceError(402), ServiceError(403), ServiceError(404)]


def raising(error, cause=None):
    def act():
        raise error from cause

    return act


def mcp_error(text="The card was declined."):
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)


def waits_for(run, model):
    with pytest.raises(Paused) as paused:
        loop(run, model)
    return [(each.action, each.tool_call_id) for each in paused.value.calls]


@pytest.mark.parametrize("error", TROUBLES + REFUSALS, ids=repr)
def test_a_tool_that_pays_and_then_fails_is_settled_by_its_receipt(take, error):
    bank, model = Bank(raising(error)), Model([call()])
    assert loop(take(bank.tool()), model) == "done"
    assert (len(bank.paid), model.results) == (1, ['{"found":true}'])


@pytest.mark.parametrize("error", TROUBLES, ids=repr)
def test_without_a_receipt_function_a_person_must_say_that_it_did_nothing(quick, take, error):
    bank, model = Bank(error), Model([call()])
    assert waits_for(take(bank.tool(receipt=None)), model) == [("query_receipt", "c1")]
    quick.receipt("r", "c1", "not_applied", actor="ana")
    assert (loop(take(bank.tool(receipt=None)), model), len(bank.paid)) == ("done", 1)


def test_a_receipt_that_came_twice_does_not_speak_for_the_next_attempt(quick, take):
    bank, model = Bank(TimeoutError(), raising(TimeoutError())), Model([call()])
    waits_for(take(bank.tool(receipt=None)), model)
    quick.receipt("r", "c1", "not_applied")
    waits_for(take(bank.tool(receipt=None)), model)
    with pytest.raises(Refused, match="give this one's `attempt`, 2"):
        quick.receipt("r", "c1", "not_applied")
    quick.receipt("r", "c1", "applied", attempt=2)
    assert (loop(take(bank.tool(receipt=None)), model), len(bank.paid)) == ("done", 1)


def test_the_wait_that_a_service_named_is_kept_for_after_the_receipt(quick, take):
    throttle = ServiceError(429)
    throttle.headers = {"retry-after": "600"}
    waits_for(take(Bank(throttle).tool(receipt=None)), Model([call()]))
    receipt = quick.receipt("r", "c1", "not_applied")
    [due] = quick.state("r").next
    assert due.action == "retry_write"
    assert 500 < (due.not_before - receipt.recorded_at).total_seconds() <= 600


@pytest.mark.parametrize("cause", [TimeoutError(), ServiceError(429), ServiceError(503)], ids=repr)
def test_a_tool_that_says_it_did_nothing_is_retried_as_the_error_behind_that_asks(quick, take, cause):
    said = NotApplied("nothing was sent")
    said.__cause__ = cause
    bank = Bank(said)
    assert loop(take(bank.tool(receipt=None)), Model([call()])) == "done"
    assert (len(bank.attempts), len(set(bank.attempts)), len(bank.paid)) == (2, 1, 1)
    [failure] = quick.events("r", type="tool.failed")
    assert failure.category == firstcause.classify(cause).category
    assert failure.data["error"]["message"].startswith("nothing was sent")


def test_not_applied_from_inside_another_error_speaks_only_for_a_part_of_the_tool(take):
    bank = Bank(raising(RuntimeError("no mail"), NotApplied()))
    assert waits_for(take(bank.tool(receipt=None)), Model([call()])) == [("query_receipt", "c1")]


@pytest.mark.parametrize("not_applied, payments", [(True, 1), (None, 0)])
def test_only_a_rule_that_says_not_applied_in_so_many_words_is_proof(path, not_applied, payments):
    rule = {"http_status": 429, "category": "rate_limit", "not_applied": not_applied}
    bank = Bank(ServiceError(429))
    with firstcause.open(path, policy=Policy(backoff_s=0.0, rules=[rule])) as store:
        try:
            loop(store.start("r", tools=[bank.tool(receipt=None)], message="Pay."), Model([call()]))
        except Paused:
            assert not_applied is None
    assert len(bank.paid) == payments


def test_without_a_receipt_function_the_model_gets_a_refusal_and_corrects_its_arguments(take):
    bank, model = Bank(ServiceError(400, "too much")), Model([call(cents=900)], [call("c2", cents=9)])
    assert loop(take(bank.tool(receipt=None, on_error="return-to-model")), model) == "done"
    assert (model.results, len(bank.paid)) == (["too much", '{"paid":9}'], 1)


def test_the_same_write_after_a_refusal_waits_for_a_person(quick, take):
    bank, model = Bank(raising(ServiceError(400))), Model([call()], [call("c2")])
    tool = bank.tool(receipt=None, on_error="return-to-model")
    assert waits_for(take(tool), model) == [("await_decision", "c2")]
    [asked] = quick.events("r", type="approval.requested")
    assert "was refused as call c1" in asked.data["reason"]
    quick.decide("r", "c2", "reject")
    assert (loop(take(tool), model), len(bank.paid)) == ("done", 1)


@pytest.mark.parametrize("settle_s", [0, 0.05])
def test_the_same_write_after_a_refusal_goes_out_once_the_receipt_says_no(take, settle_s):
    bank, model = Bank(ServiceError(400, "not now")), Model([call()], [call("c2")])
    assert loop(take(bank.tool(settle_s, on_error="return-to-model")), model) == "done"
    assert (model.results, len(bank.paid)) == (["not now", '{"paid":5}'], 1)


def test_a_refused_write_that_shows_late_is_found_before_it_is_sent_again(take):
    bank, answers = Bank(raising(ServiceError(400))), iter([None, "paid"])
    tool = bank.tool(receipt=Receipt(lambda _: next(answers), 60), on_error="return-to-model")
    assert waits_for(take(tool), Model([call()], [call("c2")])) == [("await_decision", "c2")]
    assert len(bank.paid) == 1


def test_a_refusal_that_a_dead_worker_never_looked_up_is_looked_up_by_the_next(quick, take):
    with take(Tool(name="pay")) as run:
        run.model_responded(tool_calls=[call()])
        run.append({"type": "tool.started", "tool_call_id": "c1"})
        run.append({"type": "tool.failed", "tool_call_id": "c1", "data": {"error": {"http_status": 400}}})
    with take(Tool(name="pay", receipt=Receipt(lambda _: "paid", 60))) as run:
        assert run.settle() == []
    assert quick.call("r", "c1").settled == "succeeded"


def test_an_approval_from_before_a_refusal_does_not_cover_another_attempt(quick, take):
    bank = Bank(raising(ServiceError(403)))
    tool = Tool(name="pay", needs_approval=True)

    def attempt():
        with take(tool) as run:
            run.guard("c1", lambda call: bank.pay(5, call.operation_id), name="pay", again=True)

    with pytest.raises(Paused):
        attempt()
    quick.decide("r", "c1", "approve", actor="ana")
    with pytest.raises(Failed):
        attempt()
    with pytest.raises(Refused, match="refused after this same approval"):
        quick.decide("r", "c1", "approve", actor="ana")
    with pytest.raises(Paused):
        attempt()
    assert len(bank.attempts) == 1
    quick.decide("r", "c1", "approve", actor="ana", reason="nothing was paid")
    attempt()
    assert len(bank.attempts) == 2


@pytest.mark.parametrize(
    "result", [mcp_error(), mcp_error().model_dump(by_alias=True)], ids=["object", "json"]
)
def test_an_mcp_error_is_a_failure_that_the_model_is_told(quick, take, result):
    model = Model([call()])
    assert loop(take(Tool(lambda cents: result, name="pay")), model) == "done"
    assert model.results == ["The card was declined."]
    assert [error.category for error in quick.causes("r").errors] == ["declined"]
    assert "tool.succeeded" not in types(quick)


def test_an_mcp_error_from_a_receipt_function_is_no_answer(take):
    tool = Bank(TimeoutError()).tool(receipt=Receipt(lambda _: mcp_error("try later"), 0))
    assert waits_for(take(tool), Model([call()])) == [("query_receipt", "c1")]


@pytest.mark.parametrize(
    "kind, data",
    [("receipt.checked", {"outcome": "not_applied"}), ("tool.failed", {"error": {"not_applied": True}})],
)
def test_no_route_calls_a_write_undone_while_it_runs(quick, kind, data):
    inside, refusals = threading.Event(), []

    def tried():
        event = {"type": kind, "tool_call_id": "c1", "data": data}
        for send in (lambda: quick.append("r", [event]), lambda: run.append(event)):
            with pytest.raises(Refused) as refusal:
                send()
            refusals.append(refusal.value.code)
        inside.set()

    run = quick.start("r", tools=[Bank(tried).tool()], message="Pay.")
    loop(run, Model([call()]))
    assert (inside.is_set(), refusals) == (True, ["run_held", "run_held"])


@pytest.mark.parametrize("text", [False, True])
def test_a_tool_and_its_receipt_function_get_the_arguments_as_a_dict(take, text):
    seen = []

    def pay(cents: int):
        seen.append(firstcause.current_call().arguments)
        raise TimeoutError

    receipt = Receipt(lambda _: seen.append(firstcause.current_call().arguments) or "paid", 0)
    asked = call() | ({"arguments": '{"cents": 5}'} if text else {})
    loop(take(Tool(pay, receipt=receipt)), Model([asked]))
    assert seen == [{"cents": 5}] * 2
