"""Transcripts of runs that went through a store, and were read after it was opened again."""

import base64

import pytest

import firstcause
from firstcause.projections.providers import FORMATS
from tests.support.provider_rules import check
from tests.transcripts.logs import TOOLS, call

STARTED = {"type": "tool.started", "tool_call_id": "c1"}


def responded(*calls, **data):
    return {"type": "model.responded", "data": {"tool_calls": list(calls), **data}}


def failed(**error):
    return {"type": "tool.failed", "tool_call_id": "c1", "data": {"error": error}}


def succeeded(result):
    return {"type": "tool.succeeded", "tool_call_id": "c1", "data": {"result": result}}


@pytest.fixture
def reopened(db):
    def reopened(*events):
        with firstcause.open(db) as store:
            opening = {"type": "message.added", "data": {"role": "user", "content": "Refund my order"}}
            store.append("r", [{"type": "run.started", "data": {"tools": TOOLS}}, opening, *events])
        with firstcause.open(db) as store:
            return {format: store.transcript("r", format) for format in FORMATS}

    return reopened


def results(transcripts):
    first, *others = [check(transcript, format) for format, transcript in transcripts.items()]
    assert all(other == first for other in others)
    return first


def test_a_write_that_was_cut_off_is_closed_as_interrupted(reopened):
    [result] = results(reopened(responded(call()), STARTED))
    assert "interrupted" in result and "may have taken effect" in result


def test_a_write_that_timed_out_is_not_shown_as_a_plain_failure(reopened):
    [result] = results(reopened(responded(call()), STARTED, failed(code="timeout")))
    assert result.count("may have taken effect") == 1


def test_a_failure_shows_the_services_words_and_no_stack(reopened):
    error = failed(code="bad_argument", message="order_id is empty", stack="line 7 of pay.py")
    [result] = results(reopened(responded(call()), STARTED, error))
    assert "order_id is empty" in result and "pay.py" not in result and "taken effect" not in result


def test_a_reused_id_gives_two_calls_and_two_results(reopened):
    second = {**responded(call(arguments={"order": "B2"})), "step": 1}
    events = [responded(call()), STARTED, succeeded("one"), second, STARTED, succeeded("two")]
    assert results(reopened(*events)) == ["one", "two"]


def test_missing_fields_are_fed_back(reopened):
    error = {"code": "model_format", "fields": ["total"]}
    transcripts = reopened({"type": "model.requested"}, {"type": "model.failed", "data": {"error": error}})
    assert "total" in transcripts["openai"]["messages"][-1]["content"]


def test_signatures_come_back_identical(reopened):
    # Random base64 can hold what looks like a credential.
    signature = "/AKIA" + "B" * 16 + "/" + base64.b64encode(bytes(range(256)) * 12).decode()
    thinking = {"type": "thinking", "thinking": "t", "signature": signature}
    transcripts = reopened(responded(call(thought_signature=b"\x00\xff"), raw=[thinking]))
    assert transcripts["anthropic"]["messages"][1]["content"][0] == thinking
    assert (
        base64.b64decode(transcripts["gemini"]["contents"][1]["parts"][0]["thoughtSignature"]) == b"\x00\xff"
    )
