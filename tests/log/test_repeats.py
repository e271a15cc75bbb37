"""The store's own rules against a write that is made twice, or on a word that meant another."""

import pytest

from firstcause.recorder.store import Claim
from tests.support.story import (
    answered,
    called,
    decided,
    event,
    failed,
    receipt,
    refusal,
    said,
    started,
    succeeded,
)

FILLER = [event("x.note")] * 40
"""Enough events for the closed calls to move to the archive."""


def test_an_undeclared_tool_needs_a_decision_to_repeat_a_success(given):
    run = given(called("undeclared"), started(), succeeded(), called("undeclared", "c2"))
    assert run.next == [("await_decision", "c2")]


@pytest.mark.parametrize("filler", [[], FILLER], ids=["held", "archived"])
def test_the_store_compares_writes_by_their_key(given, filler):
    first, second = ({"order": "A", "why": why} for why in ("late", "it came late"))
    run = given(
        called("pay", "c1", first), started(), succeeded(), *filler, tools=[{"name": "pay", "key": ["order"]}]
    )
    assert run.then(called("pay", "c2", second)).next == [("await_decision", "c2")]
    assert run.store.verify().ok


@pytest.mark.parametrize("error, action", [({}, "query_receipt"), ({"not_applied": True}, "retry_write")])
def test_a_throttled_write_is_retried_only_if_its_writer_says_that_it_did_nothing(given, error, action):
    run = given(called("refund"), started(), failed(error={"http_status": 429} | error))
    assert run.next == [(action, "c1")]


@pytest.mark.parametrize(
    "proof", [receipt("not_applied"), decided("approve", "c2")], ids=["receipt", "approval"]
)
def test_a_refused_write_starts_under_a_new_id_only_on_proof(given, proof):
    run = given(
        called("refund"), started(), failed(error={"http_status": 400}), *FILLER, called("refund", "c2")
    )
    run.refuses(started("c2"), "decision_required").then(proof, started("c2"))


def test_a_refusal_does_not_hold_the_next_turn_back(given):
    run = given(called("refund"), started(), failed(error={"http_status": 400}), answered(), said("again"))
    assert run.then(called("refund", "c2"), started("c2")).next == [("query_receipt", "c2")]


@pytest.mark.parametrize("filler", [[], FILLER], ids=["held", "archived"])
def test_a_decision_without_its_step_never_reaches_a_later_call_with_that_id(given, filler):
    run = given(called("wire"), decided("approve"), started(), succeeded(), *filler)
    run.then(called("wire", "c1", {"order": "B"})).refuses(decided("approve"), "invalid_request")
    run.then(decided("approve", step=0))
    assert run.next == [("await_decision", "c1")]
    assert run.then(decided("approve", seen_seq=run.state.seq)).next == [("run_tool", "c1")]


def test_it_needs_no_step_if_no_earlier_call_with_that_id_asked_anyone(given):
    run = given(called("lookup"), started(), succeeded(), called("wire"), decided("approve"))
    assert run.next == [("run_tool", "c1")]


def test_a_receipt_without_its_step_never_reaches_a_later_call_with_that_id(given):
    run = given(called("refund"), started(), failed(), receipt("applied"))
    run.then(called("refund", "c1", {"order": "B"}), started(), failed())
    assert refusal(run.store.receipt, "run", "c1", "applied").code == "invalid_request"


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_two_attempts_that_both_succeed_are_an_error_until_a_person_sees_to_it(given, order):
    run = given(called("refund"), started(), receipt("not_applied"), started())
    run.then(*(succeeded(attempt=number) for number in order), answered(), event("run.completed"))
    store, causes = run.store, run.store.causes("run")
    assert [(each.type, each.event_id) for each in causes.errors] == [("write.repeated", causes.first_cause)]
    assert [each.run_id for each in store.runs(needs_person=True)] == ["run"]
    store.receipt("run", "c1", "applied", actor="ana", reason="took one back")
    assert (store.causes("run").errors[0].recovered, list(store.runs(needs_person=True))) == (True, [])
    assert store.verify().ok


def test_so_is_a_write_that_lands_after_the_model_was_let_ask_for_it_again(given):
    run = given(called("refund"))
    lost = run.store.claim("run", Claim()).epoch
    run.then(started(), epoch=lost).store.release("run", run.store.claim("run", Claim(take_over=True)).epoch)
    run.then(receipt("not_applied"), called("refund", "c2"), started("c2"), succeeded("c2"))
    assert [each.tool_call_id for each in run.then(succeeded(), epoch=lost).state.repeated_writes] == ["c1"]


def test_one_success_that_is_told_twice_or_a_second_that_was_approved_is_none(given):
    run = given(called("refund"), started(), receipt("not_applied"), started(), succeeded(), succeeded())
    run.then(called("refund", "c2"), decided("approve", "c2"), started("c2"), succeeded("c2"))
    assert run.events("write.repeated") == []


@pytest.mark.parametrize(
    "end", [event("run.cancelled", reason="jane.doe"), event("run.failed", stop_reason="jane.doe")]
)
def test_a_reason_of_one_word_goes_with_an_erasure(given, end):
    run = given(end)
    assert run.state.stop_reason == "jane.doe"
    run.store.erase("run", reason="asked for")
    assert "jane" not in f"{run.state} {run.events()} {list(run.store.export('run'))}"
