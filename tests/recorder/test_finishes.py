"""Only a reply that its provider calls complete runs tools or ends a run."""

# ruff: noqa: F811

from typing import get_args

import pytest
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason
from openai.types.chat.chat_completion import Choice
from openai.types.responses import ResponseStatus
from openai.types.responses.response import IncompleteDetails

from firstcause import Failed, Refused, Reply
from firstcause.projections.providers import finishes
from tests.recorder.test_models import Verdict, converse, server  # noqa: F401
from tests.support import cli
from tests.support.agents import Bank, Model, call, loop
from tests.support.finishes import CENTS, COMPACTION, DISGUISED, PATCH, UNFINISHED, assert_failed_by
from tests.support.providers import Turn, chat, messages, responses

each_way = pytest.mark.parametrize(("way", "mode"), [("whole", "sync"), ("stream", "async")])
CASES = UNFINISHED | DISGUISED


@each_way
@pytest.mark.parametrize(("api", "turn", "name", "category"), CASES.values(), ids=CASES)
def test_a_reply_that_is_not_complete_fails_by_its_name(quick, path, converse, turn, name, category):
    bank = Bank()
    with pytest.raises(Failed):
        converse(turn, turn, turn, tools=[bank.tool()])
    assert bank.attempts == []
    assert_failed_by(quick, name, category)
    assert next(quick.events("r", type="model.failed")).data["partial"]["content"] == "I will"
    assert name in cli.run("why", "r", "--db", path).out.lower()


@each_way
@pytest.mark.parametrize("api", ["openai"])
@pytest.mark.parametrize("finish", ["eos", "eos_token", "end_turn", "STOP", "COMPLETE", "stop_sequence"])
def test_the_good_reasons_of_compatible_servers_work(converse, finish):
    bank, native = Bank(), {"native_finish_reason": "a word of its own"}
    turns = Turn("", CENTS, finish=finish), Turn("Paid.", finish=finish, fields=native)
    assert (converse(*turns, tools=[bank.tool()]), len(bank.paid)) == ("Paid.", 1)


def test_every_reason_in_the_vendors_types_is_good_or_classified():
    reasons = {
        *get_args(BetaStopReason),
        *get_args(ResponseStatus),
        *get_args(Choice.model_fields["finish_reason"].annotation),
        *get_args(get_args(IncompleteDetails.model_fields["reason"].annotation)[0]),
        *FinishReason,
    }
    good = {reason for reason in reasons if finishes.is_complete(reason)}
    assert {reason.lower() for reason in good} == {
        "stop",
        "tool_calls",
        "function_call",
        "completed",
        "end_turn",
        "stop_sequence",
        "tool_use",
    }
    unknown = {reason for reason in reasons - good if not finishes.is_known_as_unfinished(reason)}
    assert unknown == {FinishReason.FINISH_REASON_UNSPECIFIED}


@pytest.mark.parametrize("status", ["queued", "in_progress"])
def test_a_background_response_is_not_asked_for_twice(quick, take, status):
    model = Model(responses(Turn(finish=status))[0])
    with pytest.raises(Failed, match=status):
        loop(take(), model)
    assert len(model.seen) == 1
    assert_failed_by(quick, status, "configuration")


@each_way
@pytest.mark.parametrize("api", ["anthropic"])
@pytest.mark.parametrize(
    "paused", [Turn(finish="compaction", items=[COMPACTION]), Turn("Hm", finish="pause_turn")]
)
def test_a_paused_reply_goes_back_whole_and_only_the_answer_meets_the_schema(server, converse, paused):
    answer = '{"approved": true, "reason": "fine"}'
    assert converse(paused, Turn(answer), output=Verdict) == answer
    assert server.requests[1]["messages"][1:] == [
        {"role": "assistant", "content": messages(paused)[0]["content"]}
    ]


def test_a_paused_reply_is_continued_by_the_next_worker_and_by_another_provider(take):
    with take() as run:
        run.model_requested()
        run.model_responded(messages(Turn(finish="compaction", items=[COMPACTION]))[0])
    model = Model()
    assert loop(take(), model) == "done"
    assert model.seen == [[{"role": "user", "content": "Pay."}]]


@pytest.mark.parametrize("output", [(), ("searching",)])
def test_a_run_does_not_complete_on_a_paused_reply(quick, take, output):
    with take() as run, pytest.raises(Failed, match="pause_turn"):
        run.ask(Model(Reply("searching", finish_reason="pause_turn")))
        run.complete(*output)
    assert quick.state("r").status == "failed"
    assert loop(take(), Model()) == "done"


def test_a_paused_reply_runs_no_call(take):
    bank = Bank()
    with pytest.raises(Failed, match="pause_turn"):
        loop(take(bank.tool()), Model(Reply(tool_calls=[call()], finish_reason="pause_turn")))
    assert bank.attempts == []


def test_what_was_said_before_a_failed_request_is_not_the_answer(take):
    model = Model(Reply("I will pay.", [call()]), Reply("I have p", finish_reason="length"))
    with take(Bank().tool()) as run:
        with pytest.raises(Failed):
            while run.run_tools():
                run.ask(model)
        with pytest.raises(Refused, match="no answer"):
            run.complete()
        assert run.complete("Sorry.") == "Sorry."


@pytest.mark.parametrize(
    ("response", "name"),
    [
        ({"error": {"code": 402, "message": "Add credits."}}, "402"),
        ({"error": "The model is loading."}, "loading"),
        ({"choices": [{"error": {"code": 502}}]}, "502"),
        ({"choices": [{"message": {"function_call": {"name": "pay"}}}]}, "function_call"),
        (Reply("I will", finish_reason=FinishReason.SAFETY), "safety"),
    ],
)
def test_a_failure_given_to_model_responded_is_recorded(quick, take, response, name):
    with take() as run, pytest.raises(Failed):
        run.model_requested()
        run.model_responded(response)
    assert name in str(next(quick.events("r", type="model.failed")).data["error"])


def test_a_last_chunk_does_not_undo_a_bad_reason(take):
    _, first, rest = chat(Turn("I will", finish="length"))
    with pytest.raises(Failed, match="length"):
        loop(take(), lambda **_: iter([*first, *rest, *chat(Turn())[2]]))


def test_calls_that_a_streams_last_event_does_not_repeat_still_run(take):
    _, first, (*items, last) = responses(Turn("I will", CENTS))
    chunks = [*first, *items, last | {"response": last["response"] | {"output": []}}]
    bank = Bank()
    assert (loop(take(bank.tool()), Model(iter(chunks))), len(bank.paid)) == ("done", 1)


def test_a_hosted_tools_call_is_no_failure_and_goes_back_with_its_output(take):
    hosted = [{"type": "clock_call", "call_id": "k"}, {"type": "clock_call_output", "call_id": "k"}]
    with take() as run:
        run.model_requested()
        run.model_responded(responses(Turn("Noon.", items=hosted))[0])
        assert run.transcript("openai-responses")["input"][-2:] == hosted


def test_an_item_that_the_caller_names_as_a_call_is_no_failure(take):
    with take() as run:
        run.model_requested()
        named = [call(PATCH["call_id"], "patch", path="a")]
        assert run.model_responded(responses(Turn(items=[PATCH]))[0], tool_calls=named).step == 0
