import pytest

from tests.support.story import (
    answered,
    called,
    calls,
    decided,
    event,
    failed,
    receipt,
    requested,
    said,
    started,
    succeeded,
)

CANCELLED = event("run.cancelled")


def test_a_write_that_may_have_landed_cannot_start_again_until_a_receipt_clears_it(given):
    run = given(called("refund"), started()).refuses(started(), "outcome_unknown")
    run.then(failed("timeout")).refuses(started(), "outcome_unknown").refuses(requested(), "outcome_unknown")
    run.then(receipt("not_applied"), started())
    first, second = (each.data for each in run.events("tool.started"))
    assert (first["attempt"], second["attempt"]) == (1, 2)
    assert first["operation_id"] == second["operation_id"]


def test_a_recovery_error_does_not_offer_a_write_for_a_blind_rerun(given):
    run = given(called("refund"), event("tool.failed", call="c1", error={"message": "interrupted, retry"}))
    assert run.refuses(started(), "outcome_unknown").next == [("query_receipt", "c1")]


@pytest.mark.parametrize("tool", ["refund", "ping", "undeclared"])
def test_a_write_of_unknown_outcome_cannot_start_under_a_new_id(given, tool):
    run = given(called(tool, arguments={"a": 1, "b": 2}), started(), failed("timeout"))
    run.then(called(tool, "c2", '{"b": 2.0,  "a": 1}')).refuses(started("c2"), "outcome_unknown")
    run.refuses(started("c3", name=tool, arguments={"b": 2, "a": 1}), "outcome_unknown")
    run.then(started("c3", name=tool, arguments={"a": 3}))


@pytest.mark.parametrize("ending", [succeeded(), receipt("applied")])
def test_a_call_that_succeeded_is_settled(given, ending):
    given(called("refund"), started(), ending).refuses(started(), "call_settled")


@pytest.mark.parametrize("decision", [decided("reject"), decided("supply", result=None)])
def test_a_call_that_a_person_answered_is_settled(given, decision):
    run = given(called("wire"), decision).refuses(started(), "call_settled")
    assert run.next == [("call_model", 1)]


def test_a_gated_call_blocks_itself_and_the_model_until_it_is_decided(given):
    run = given(calls(("wire", "c1", None), ("lookup", "c2", None)), said("yes, go ahead"))
    assert (run.state.status, run.next) == ("waiting", [("await_decision", "c1"), ("run_tool", "c2")])
    run.refuses(started(), "decision_required").refuses(requested(), "decision_required").then(started("c2"))
    assert run.then(decided("approve"), started()).state.status == "running"


def test_naming_a_gated_call_in_its_own_start_does_not_get_round_the_approval(given):
    run = given().refuses(started(name="wire", arguments={}), "decision_required")
    run.then(event("approval.requested", call="c1", name="wire", arguments={}), decided("approve"), started())


def test_a_decision_binds_the_tool_and_its_arguments(given):
    run = given(called("wire", arguments={"amount": 5}), decided("approve"))
    run.refuses(started(arguments={"amount": 500}), "decision_required")
    run.refuses(started(name="lookup", arguments={"amount": 5}), "decision_required")
    run.then(event("approval.requested", call="c1", arguments={"amount": 500}))
    run.refuses(started(), "decision_required")


def test_a_harmless_call_cannot_start_as_a_gated_tool(given):
    given(called("lookup")).refuses(started(name="wire", arguments={}), "decision_required")


def test_an_approval_does_not_carry_over_to_a_reused_id(given):
    run = given(
        called("wire"), decided("approve"), started(), succeeded(), called("wire", arguments={"to": 2})
    )
    run.refuses(started(), "decision_required")


@pytest.mark.parametrize("outcome", [succeeded(), failed("bad_argument"), receipt("applied")])
def test_an_outcome_does_not_stand_in_for_a_decision(given, outcome):
    assert given(called("wire"), outcome).refuses(requested(), "decision_required").state.status == "waiting"


def test_arguments_that_fail_the_schema_go_back_to_the_model_without_a_decision(given):
    run = given(called("wire"), event("tool.failed", call="c1", error={"phase": "arguments"}))
    assert run.refuses(started(), "decision_required").next == [("fix_argument", "c1")]
    run.then(requested())


def test_the_same_decision_again_is_a_no_op_and_another_is_refused(given):
    run = given(called("wire"), decided("supply", result=1))
    assert run.store.append("run", [decided("supply", result=1)]) == run.events("decision.recorded")
    run.refuses(decided("supply", result=2), "not_pending").refuses(decided("approve"), "not_pending")


def test_a_decision_needs_a_call_that_waits(given):
    given(called("lookup")).refuses(decided("approve"), "not_pending").refuses(
        decided("approve", "c9"), "not_pending"
    )


def test_two_calls_with_one_id_are_ambiguous_and_nothing_runs(given):
    run = given(calls(("wire", "dup", {"to": 1}), ("wire", "dup", {"to": 2})))
    run.refuses(decided("approve", "dup"), "not_pending").refuses(started("dup"), "decision_required")


def test_ambiguous_calls_that_need_no_approval_do_not_run_either(given):
    given(calls(("refund", "dup", {"to": 1}), ("refund", "dup", {"to": 2}))).refuses(
        started("dup"), "invalid_event"
    )


def test_a_write_that_has_started_cannot_be_rejected(given):
    run = given(called("refund"), started(), event("approval.requested", call="c1"))
    run.refuses(decided("reject"), "not_pending")


def test_a_write_that_already_succeeded_in_this_turn_needs_a_decision(given):
    run = given(called("refund"), started(), succeeded(), called("refund", "c2"))
    assert run.refuses(started("c2"), "decision_required").next == [("await_decision", "c2")]
    run.then(decided("approve", "c2"), started("c2"), succeeded("c2"))
    run.then(said("again, please"), called("refund", "c3"), started("c3"))


def test_of_two_equal_writes_in_one_step_the_second_needs_a_decision(given):
    run = given(calls(("refund", "c1", None), ("refund", "c2", None)), started())
    run.refuses(started("c2"), "outcome_unknown").then(succeeded())
    assert run.refuses(started("c2"), "decision_required").state.status == "waiting"


@pytest.mark.parametrize("tool", ["ping", "lookup"])
def test_other_tools_may_repeat_a_success(given, tool):
    assert given(called(tool), started(), succeeded(), called(tool, "c2")).next == [("run_tool", "c2")]


def test_a_reissued_idempotent_write_inherits_its_operation_id_within_the_turn(given):
    run = given(called("set_address"), started(), failed(), called("set_address", "c2"), started("c2"))
    run.then(succeeded("c2"), said(), called("set_address", "c3"), started("c3"))
    first, second, third = (each.data["operation_id"] for each in run.events("tool.started"))
    assert first == second != third


def test_a_retry_cannot_change_the_operation_id(given):
    run = given(called("set_address"), started(operation_id="op-1"))
    run.refuses(started(operation_id="op-2"), "invalid_event")


def test_the_rules_hold_for_calls_far_behind_the_snapshot(given):
    run = given(called("refund"), started(), succeeded())
    run.store.append("run", [event("x.note") for _ in range(100)])
    run.then(called("lookup", "c2")).refuses(started(step=0), "call_settled").refuses(
        started(), "call_settled"
    )
    assert run.then(called("refund", "c3")).next == [("await_decision", "c3")]


@pytest.mark.parametrize("ending", ["run.cancelled", "run.failed", "run.completed"])
def test_a_stopped_run_takes_facts_and_no_new_work(given, ending):
    run = given(calls(("refund", "c1", None), ("lookup", "c2", None)), started(), event(ending))
    run.refuses(started("c2"), "run_stopped").refuses(requested(), "run_stopped").then(succeeded())
    assert run.store.call("run", "c1").settled == "succeeded"


def test_a_call_that_needs_access_takes_a_decision_that_blocks_nothing(given):
    run = given(called("refund"), started(), failed("denied"))
    assert (run.state.status, run.next) == ("running", [("request_access", "c1")])
    assert run.then(decided("approve")).next == [("retry_write", "c1")]
    assert run.then(started(), failed("denied"), decided("reject")).next == [("call_model", 1)]


def test_a_click_on_a_call_that_has_changed_since_does_nothing(given):
    run = given(called("wire"))
    seen = run.state.seq
    run.then(
        decided("approve", seen_seq=seen), started(), failed("denied"), decided("approve", seen_seq=seen)
    )
    assert len(run.events("decision.recorded")) == 1
    run.refuses(decided("reject", seen_seq=seen), "not_pending")


def test_a_start_needs_a_name_if_no_response_gave_one(given):
    given().refuses(started(), "invalid_event")


def test_an_observed_run_checks_nothing(given):
    run = given(called("wire"), started(), started(), succeeded(), CANCELLED, requested(), mode="observed")
    assert run.then(started(), decided("reject", "c9"), answered()).next == []


def test_an_approval_asked_before_the_call_is_named_gates_it(given):
    run = given(event("approval.requested", call="c1", reason="a large refund"))
    run.refuses(started(name="refund", arguments={}), "decision_required").then(decided("approve"))
    run.refuses(started(name="wire", arguments={}), "decision_required")
    assert run.then(started(name="refund", arguments={})).next == [("query_receipt", "c1")]


def test_a_response_that_names_a_waiting_call_leaves_it_waiting(given):
    run = given(event("approval.requested", call="c1"), called("lookup"))
    assert run.next == [("await_decision", "c1")]
    assert run.then(decided("approve"), started()).next == [("retry_read", "c1")]


def test_an_idempotent_write_in_doubt_keeps_its_arguments_and_a_person_can_end_it(given):
    run = given(called("set_address"), *(started(), failed()) * 3)
    assert run.refuses(started(arguments={"order": "B2"}), "invalid_event").next == [("human", "c1")]
    run.store.receipt("run", "c1", "not_applied")
    assert run.store.call("run", "c1").unsettled_attempt is None
    assert run.then(started(), failed(), decided("supply", result="set")).next == [("call_model", 1)]


def test_no_work_starts_past_the_deadline(given):
    run = given(called("lookup"), deadline="2020-01-01T00:00:00Z")
    run.refuses(started(), "run_stopped").refuses(requested(), "run_stopped")


def test_a_doubt_that_a_person_raises_is_settled_by_the_next_receipt(given):
    run = given(called("refund"), started(), failed(id="error"), receipt("not_applied"))
    run.store.reclassify("run", "error", "uncertain_result", action="query_receipt")
    assert run.refuses(started(), "outcome_unknown").then(receipt("not_applied")).next == [
        ("retry_write", "c1")
    ]


def test_a_response_that_renames_a_call_needs_its_own_approval(given):
    run = given(event("approval.requested", call="c1", name="wire", arguments={"n": 1}), decided("approve"))
    run.then(called("wire", arguments={"n": 1000})).refuses(started(), "decision_required")


def test_a_response_cannot_turn_a_call_that_has_run_into_another(given):
    run = given(started(name="lookup", arguments={}), failed(), called("wire"))
    run.refuses(started(), "decision_required").refuses(decided("approve"), "not_pending")
