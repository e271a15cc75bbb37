from datetime import timedelta

import pytest

from tests.support.story import (
    answered,
    called,
    calls,
    event,
    failed,
    receipt,
    refusal,
    requested,
    said,
    started,
    succeeded,
)


def test_next_follows_a_turn_from_the_message_to_the_answer(given):
    run = given()
    assert run.next == run.then(requested()).next == [("call_model", 0)]
    assert run.then(called("lookup")).next == [("run_tool", "c1")]
    assert run.then(started(), succeeded()).next == [("call_model", 1)]
    assert run.then(requested(), answered()).next == []
    assert run.then(said()).next == [("call_model", 2)]


def test_a_message_that_comes_during_a_request_is_still_unanswered(given):
    assert given(requested(), said("and this"), answered()).next == [("call_model", 1)]


@pytest.mark.parametrize(
    ("tool", "action", "attempt"),
    [
        ("lookup", "retry_read", 2),
        ("refund", "query_receipt", 1),
        ("other", "query_receipt", 1),
        ("set_address", "retry_write", 2),
    ],
)
def test_a_call_in_flight_is_taken_over_by_its_effect(given, tool, action, attempt):
    [todo] = given(called(tool), started(operation_id="op-1")).state.next
    assert (todo.action, todo.attempt, todo.operation_id) == (action, attempt, "op-1")


@pytest.mark.parametrize(
    ("tool", "code", "category", "action"),
    [
        ("lookup", "timeout", "network", "retry_read"),
        ("lookup", "bad_argument", "input", "fix_argument"),
        ("refund", "denied", "permission", "request_access"),
        ("refund", "write_unknown", "uncertain_result", "query_receipt"),
        ("refund", "timeout", "uncertain_result", "query_receipt"),
        ("lookup", "missing_evidence", "data", "try_other_source"),
        ("lookup", "model_format", "output", "regenerate_with_schema"),
        ("lookup", "xyzzy", "unknown", "human"),
    ],
)
def test_an_error_is_classified_in_its_own_append(given, tool, code, category, action):
    run = given(called(tool), started())
    error, verdict = run.store.append("run", [failed(code)])
    assert (verdict.type, verdict.caused_by, verdict.seq) == ("error.classified", error.id, run.state.seq)
    assert (verdict.data["category"], verdict.data["action"]) == (category, action)
    assert run.next == [(action, "c1")]


def test_three_failures_spend_the_budget_and_a_crash_is_not_one(given):
    run = given(called("lookup"), started(), started(), started(), failed(), failed(), started(), failed())
    assert run.next == [("retry_read", "c1")]
    assert run.then(started(), failed()).next == [("human", "c1")]


def test_a_spent_budget_never_hides_an_unknown_outcome(given):
    attempt = (started(), failed("timeout"), receipt("not_applied"))
    run = given(called("refund"), *attempt, *attempt)
    assert run.next == [("retry_write", "c1")]
    assert run.then(*attempt[:2]).next == [("query_receipt", "c1")]
    assert run.then(attempt[2]).next == [("human", "c1")]


def test_a_retry_waits_as_long_as_the_service_asked(given):
    throttled = {"http_status": 429, "headers": {"retry-after": "7"}}
    run = given(called("lookup"), started(), failed(error=throttled))
    waited = run.state.next[0].not_before - run.events("tool.failed")[0].recorded_at
    assert timedelta(seconds=7) <= waited < timedelta(seconds=9)


@pytest.mark.parametrize(
    "about_the_first", [failed("bad_argument", attempt=1), receipt("not_applied", attempt=1)]
)
def test_news_of_an_earlier_attempt_does_not_settle_a_later_one(given, about_the_first):
    run = given(called("refund"), started(), receipt("not_applied"), started(), about_the_first)
    assert [(each.action, each.attempt) for each in run.state.next] == [("query_receipt", 2)]


def test_a_success_always_wins(given):
    run = given(
        called("refund"), started(), receipt("not_applied"), started(), succeeded(attempt=1), failed()
    )
    assert run.next == [("call_model", 1)]


def test_after_a_new_step_only_unknown_outcomes_stay(given):
    run = given(
        calls(("refund", "c1", None), ("lookup", "c2", None)), started(), started("c2"), failed(call="c2")
    )
    assert run.then(answered()).next == [("query_receipt", "c1")]
    assert run.then(receipt("not_applied")).next == []


def test_a_model_failure_keeps_its_step_and_shows_its_action(given):
    failure = event("model.failed", error={"code": "model_format"})
    run = given(requested(provider="openai", model="gpt"), failure)
    assert run.next == [("regenerate_with_schema", 0)]
    assert (run.events("model.failed")[0].provider, run.events("model.failed")[0].step) == ("openai", 0)
    assert run.then(requested()).next == [("call_model", 0)]
    assert run.then(failure, requested(), failure).next == [("human", 0)]


def test_the_first_response_of_a_step_stands_and_both_cost_tokens(given):
    run = given(
        called("lookup", step=0, usage={"prompt_tokens": 10, "completion_tokens": 2}),
        called("refund", "c2", step=0, usage={"input_tokens": 10, "output_tokens": 3}),
    )
    assert run.next == [("run_tool", "c1")]
    assert run.state.usage.model_dump() == {"input_tokens": 20, "output_tokens": 5, "total_tokens": 25}


def test_a_reused_id_is_a_new_call_in_a_new_step(given):
    run = given(
        called("refund", "s:1"), started("s:1"), succeeded("s:1"), called("refund", "s:1", {"order": "B2"})
    )
    assert run.then(started("s:1")).next == [("query_receipt", "s:1")]
    assert [each.step for each in run.events("tool.started")] == [0, 1]


def test_a_response_recorded_after_its_tool_ran_keeps_the_outcome(given):
    run = given(
        started(step=0, name="refund", arguments={"order": "A1"}), succeeded(), called("refund", step=0)
    )
    assert run.next == [("call_model", 1)]


def test_a_cancelled_or_failed_run_shows_what_a_resume_would_do(given):
    run = given(
        calls(("lookup", "c1", None), ("refund", "c2", None)),
        started(),
        failed("bad_argument"),
        started("c2"),
    )
    run.then(event("run.cancelled", reason="deadline"))
    assert (run.state.status, run.state.stop_reason) == ("cancelled", "deadline")
    assert run.next == [("fix_argument", "c1"), ("query_receipt", "c2")]
    run.store.resume("run").close()
    run.then(event("run.failed", stop_reason="Gave up after 2 tools"))
    assert (run.state.status, run.state.stop_reason) == ("failed", "Gave up after 2 tools")
    assert run.next == [("query_receipt", "c2")]
    assert run.then(succeeded("c2")).next == [("call_model", 1)]


def test_a_cancellation_after_the_end_stops_nothing(given):
    assert given(answered(), event("run.completed"), event("run.cancelled")).state.status == "completed"


def test_a_person_can_reclassify_an_error_but_not_an_unknown_outcome_away(given):
    run = given(calls(("lookup", "c1", None), ("refund", "c2", None)), started(), started("c2"))
    run.then(failed("xyzzy", id="read"), failed("xyzzy", "c2", id="write"))
    run.store.reclassify("run", "read", "network", action="retry_read", actor="ops")
    run.store.reclassify("run", "write", "network", action="retry_write", actor="ops")
    assert run.next == [("retry_read", "c1"), ("query_receipt", "c2")]
    assert refusal(run.store.reclassify, "run", "nothing", "network").code == "not_found"


def test_the_state_can_be_read_as_of_any_event(given):
    run = given()
    seen = [run.state]
    for each in (called("refund"), started(), succeeded()):
        seen.append(run.then(each).state)
    assert [run.store.state("run", at_seq=state.seq) for state in seen] == seen
    assert refusal(run.store.state, "run", at_seq=99).code == "not_found"


@pytest.mark.parametrize(
    ("error", "unknown"), [({"message": "Error: no seats"}, False), ({"http_status": 504}, True)]
)
def test_an_observed_answer_has_a_known_outcome_unless_its_status_says_otherwise(given, error, unknown):
    run = given(called("refund"), started(), failed(error=error, seen="Error"), mode="observed")
    assert run.store.call("run", "c1").outcome_unknown is unknown
