import json

import pytest

from firstcause.eventstore.errors import Refused
from firstcause.projections.providers import FORMATS
from firstcause.projections.transcripts import build_transcript
from tests.transcripts.logs import Log, call

LATE = {"late": True}


def asked(name="refund", mode="guarded"):
    return Log(mode).user().reply(call(name=name))


def roles(log, **options):
    return [message["role"] for message in log.transcript(**options)["messages"]]


def test_a_call_is_followed_by_its_result():
    assert asked().started().succeeded({"paid": 42}).reply(content="Done").transcript() == {
        "messages": [
            {"role": "user", "content": "Refund my order"},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [
                    {
                        "id": "c1",
                        "type": "function",
                        "function": {"name": "refund", "arguments": '{"order":"A1"}'},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": '{"paid":42}'},
            {"role": "assistant", "content": "Done"},
        ]
    }


def test_a_result_with_no_call_is_left_out():
    assert roles(Log().user().succeeded("stray").failed("stray too", id="c2")) == ["user"]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (asked(), "before this call started"),
        (asked("delete"), "awaiting a decision"),
        (asked().add("approval.requested", "c1"), "awaiting a decision"),
        (asked("delete").add("decision.recorded", "c1", decision="approve"), "before this call started"),
        (asked("lookup").started(), "can be made again"),
        (asked().started(), "may have taken effect"),
        (asked("undeclared").started().add("run.cancelled"), "may have taken effect"),
        (asked(mode="observed"), "may have taken effect"),
        (asked().started().failed("Busy").started(), "may have taken effect"),
        (asked().started().failed("Busy").started().failed("Busy", attempt=1), "may have taken effect"),
        (asked().started().add("receipt.checked", "c1", outcome="not_applied"), "did not take effect"),
        (
            asked().started().add("receipt.checked", "c1", LATE, outcome="not_applied"),
            "may have taken effect",
        ),
    ],
)
def test_a_call_with_no_outcome_is_closed_as_interrupted_with_what_is_known(log, words):
    [result] = log.results()
    assert "interrupted" in result and words in result


@pytest.mark.parametrize(
    "log",
    [
        asked().started().failed("Timed out", unknown=True).succeeded("paid", envelope=LATE),
        asked().started().succeeded("paid").failed("Timed out"),
        asked().started().succeeded("paid").succeeded("paid again"),
        asked().started().add("receipt.checked", "c1", outcome="applied", result="paid"),
        asked().started().add("receipt.checked", "c1", outcome="applied").succeeded("paid"),
        asked().add("decision.recorded", "c1", decision="reject").succeeded("paid"),
        asked().failed("Denied").add("decision.recorded", "c1", decision="supply", result="paid"),
    ],
)
def test_a_real_result_wins_whenever_it_comes(log):
    assert log.results() == ["paid"]


def test_a_receipt_without_a_result_says_that_the_call_took_effect():
    assert "took effect" in asked().started().add("receipt.checked", "c1", outcome="applied").results()[0]


def test_a_rejection_gives_its_reason():
    log = asked("delete").add("decision.recorded", "c1", decision="reject", reason="over the limit")
    assert log.results() == ["This call was rejected: over the limit"]


def test_a_truncated_result_is_marked():
    assert asked().succeeded("abc", truncated=True).results()[0].startswith("abc\n[The call succeeded")


def test_a_failure_is_answered_by_its_safe_message_alone():
    assert asked().started().failed("No such order", seen="a stack trace").results() == ["No such order"]


def test_a_schema_failure_names_the_fields():
    assert asked().failed("Bad arguments", fields=["order_id"]).results() == [
        "Bad arguments\nMissing or invalid fields: order_id"
    ]


def test_an_observed_failure_is_answered_by_what_the_model_saw():
    assert asked(mode="observed").failed("No such order", seen="Error: nope").results() == ["Error: nope"]


@pytest.mark.parametrize(
    "log",
    [
        asked().started().failed("Timed out", unknown=True),
        asked().failed("Timed out", unknown=True),
        asked().started().started().failed("Bad request"),
        asked().started().add("tool.failed", "c1"),
        asked().started().failed("Timed out", unknown=True).add("decision.recorded", "c1", decision="reject"),
    ],
)
def test_a_write_of_unknown_outcome_is_never_a_plain_failure(log):
    assert "may have taken effect" in log.results()[0]


def test_a_receipt_ends_the_doubt():
    log = (
        asked()
        .started()
        .failed("Timed out", unknown=True)
        .add("receipt.checked", "c1", outcome="not_applied")
    )
    assert "did not take effect" in log.results()[0]


def test_a_reused_id_gives_two_calls_and_two_results():
    log = Log().user().reply(call("s:1")).succeeded("one", "s:1").reply(call("s:1", arguments={"n": 2}))
    assert log.succeeded("two", "s:1").results() == ["one", "two"]
    assert [m["tool_call_id"] for m in log.transcript()["messages"] if m["role"] == "tool"] == ["s:1", "s:1"]


def test_two_calls_with_one_id_in_a_step_take_their_results_in_turn():
    log = Log("observed").user().reply(call(), call()).started().succeeded("one").started().succeeded("two")
    assert log.results() == ["one", "two"]


def test_results_follow_the_order_of_the_calls_and_not_of_their_ends():
    log = Log().user().reply(call("a"), call("b")).succeeded("second", "b").succeeded("first", "a")
    assert log.results() == ["first", "second"]


def test_a_message_between_a_call_and_its_result_goes_after_the_result():
    assert roles(asked().started().user("Hurry").succeeded("paid")) == ["user", "assistant", "tool", "user"]


def test_a_steps_first_response_stands_and_late_events_are_passed_over():
    log = Log().user().reply(content="first").add("model.responded", content="second")
    log.add("model.responded", envelope={"step": 1, "facts": {"ignored": True}}, content="ignored")
    log.add("message.added", envelope=LATE, role="user", content="late")
    assert [message["content"] for message in log.transcript()["messages"]] == ["Refund my order", "first"]


@pytest.mark.parametrize(("kind", "version"), [("future.kind", 1), ("message.added", 2)])
def test_a_run_with_an_event_of_a_newer_release_has_no_transcript(kind, version):
    with pytest.raises(Refused, match=f"{kind} event of a newer release: upgrade"):
        Log().user().add(kind, envelope={"version": version}, parts=[]).transcript()


def test_a_call_that_no_response_named_is_shown_once():
    log = Log().user().started(name="refund", arguments={}).succeeded("paid")
    assert log.results() == ["paid"]
    assert log.reply(call(), content="Paying").results() == ["paid"]
    assert roles(log) == ["user", "assistant", "tool"]


def test_missing_fields_are_fed_back_until_the_model_answers():
    log = Log().user()
    for field in ("total", "order_id"):
        log.add("model.failed", partial="{").classified(
            action="regenerate_with_schema", safe_message="Invalid output", fields=[field]
        )
    _, feedback = log.transcript()["messages"]
    assert (
        feedback["role"] == "user"
        and "order_id" in feedback["content"]
        and "total" not in feedback["content"]
    )
    assert roles(log.reply(content="{}")) == ["user", "assistant"]


def test_another_model_failure_adds_nothing():
    assert roles(Log().user().add("model.failed").classified(action="retry_read")) == ["user"]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        (0, ["Rules", "Second task"]),
        (1, ["Rules", "Second task", "Done"]),
        (2, ["Rules", "Second task", None, "paid", "Done"]),
        (3, ["Rules", "First task", "Hello", "Second task", None, "paid", "Done"]),
        (9, ["Rules", "First task", "Hello", "Second task", None, "paid", "Done"]),
    ],
)
def test_trimming_keeps_whole_steps_the_system_prompt_and_the_task(steps, kept):
    log = Log().system("Rules").user("First task").reply(content="Hello").user("Second task")
    log.reply(call()).succeeded("paid").reply(content="Done")
    assert [message["content"] for message in log.transcript(last_steps=steps)["messages"]] == kept
    for format in FORMATS:
        assert ("paid" in json.dumps(log.transcript(format, last_steps=steps))) == (steps >= 2)


@pytest.mark.parametrize("options", [{"format": "cohere"}, {"last_steps": -1}, {"last_steps": "2"}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(Refused, match="invalid_request"):
        build_transcript([], **options)


def test_an_erased_run_has_no_transcript():
    with pytest.raises(Refused, match="not_found: run r was erased"):
        build_transcript(Log().add("message.added", envelope={"erased": True}).events)
