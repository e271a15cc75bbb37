"""The real SDKs, against a scripted server."""

import asyncio
import functools
import itertools
import subprocess
import sys

import anthropic
import openai
import pytest
from pydantic import BaseModel

from firstcause import Cancelled, Failed, Reply
from firstcause.recorder.streams import Gathered
from tests.support.agents import Bank, Model, ServiceError, call, loop, types
from tests.support.clients import no_certificates
from tests.support.provider_rules import check
from tests.support.providers import GATEWAYS_PAGE, REASONING, THOUGHT, Turn, provider

APIS = ("openai", "openai-responses", "anthropic")
PAYS = Turn("I will pay.", '{"cents": 5}')


def cases(*ways):
    return pytest.mark.parametrize(
        ("api", "way", "mode"), list(itertools.product(APIS, ways, ("sync", "async")))
    )


@pytest.fixture
def server():
    with provider() as serving:
        yield serving


@pytest.fixture
def converse(quick, server, api, way, mode):
    def work(*turns, tools=(), wrap=lambda create: create, **params):
        server.turns += turns
        sdk, prefix = anthropic if api == "anthropic" else openai, "Async" if mode == "async" else ""
        http = getattr(sdk, f"Default{prefix}HttpxClient")(verify=no_certificates(), trust_env=False)
        kind = getattr(sdk, prefix + ("Anthropic" if api == "anthropic" else "OpenAI"))
        client = kind(base_url=server.url, api_key="none", max_retries=0, http_client=http)
        if api == "anthropic":
            resource, params["max_tokens"] = client.messages, 100
        else:
            resource = client.chat.completions if api == "openai" else client.responses
        create = getattr(resource, {"helper": "stream", "parse": "parse"}.get(way, "create"))
        create = wrap(create)
        params |= {"model": "m"} | ({"stream": True} if way == "stream" else {})
        run = quick.start_or_resume("r", tools=tools, system="Be brief.", message="Pay.")

        async def on_asyncio():
            async with client, run.aio as held:
                while await held.run_tools():
                    await held.ask(create, **params)
                return await held.complete()

        if mode == "async":
            return asyncio.run(on_asyncio())
        with client:
            return loop(run, create, **params)

    return work


@cases("whole", "stream", "helper")
def test_a_turn_is_recorded_and_goes_back_to_its_provider_untouched(quick, server, converse, api, way):
    bank, said = Bank(), []
    assert (
        converse(Turn(status=503), PAYS, Turn("Paid."), tools=[bank.tool()], on_text=said.append) == "Paid."
    )
    first = next(quick.events("r", type="model.responded"))
    assert (first.step, first.request_id, first.provider, first.model) == (
        0,
        "req_2",
        api.split("-")[0],
        "m-2026",
    )
    assert first.data["finish_reason"] in ("tool_calls", "completed", "tool_use")
    assert (first.data["content"], len(bank.paid), quick.state("r").usage.total_tokens) == (PAYS.text, 1, 36)
    assert [event.request_id for event in quick.events("r", type="model.failed")] == ["req_1"]
    assert "".join(said) == ("" if way == "whole" else "I will pay.Paid.")

    sent = server.requests[-1]
    check({name: sent[name] for name in ("system", "messages", "input") if name in sent}, api)
    assert "cents" in str(sent["tools"]) and "operation_id" not in str(sent["tools"])
    assert "parsed" not in str(sent) and '{"paid":5}' in str(sent)
    if api == "anthropic":
        assert sent["messages"][1]["content"][0] == THOUGHT
    elif api == "openai-responses":
        assert sent["input"][2] == REASONING


@cases("whole", "stream")
def test_a_response_that_was_cut_off_runs_no_call_even_if_its_arguments_parse(quick, converse):
    bank = Bank()
    with pytest.raises(Failed) as failed:
        converse(Turn("I will", '{"cents": 5}', cut_off=True), tools=[bank.tool()])
    assert (bank.attempts, failed.value.classification.category) == ([], "output")
    assert types(quick)[-2:] == ["model.failed", "run.failed"]


@cases("stream")
def test_a_stream_that_ends_early_or_with_an_error_is_asked_for_again(quick, converse):
    assert converse(Turn("Half", then="end"), Turn("Part", then="error"), Turn("Whole.")) == "Whole."
    assert [event.data["partial"]["content"] for event in quick.events("r", type="model.failed")] == [
        "Half",
        "Part",
    ]


@cases("whole", "parse", "stream")
def test_a_gateways_page_with_status_200_is_no_answer_and_no_fault_of_the_models(quick, converse, way):
    assert converse(Turn(page_as="text/html"), Turn(page_as="application/json"), Turn("Whole.")) == "Whole."
    verdicts = [event.data for event in quick.events("r", type="error.classified")]
    expected = ("network" if way == "stream" else "unavailable", "retry_read", "environment")
    assert [(each["category"], each["action"], each["location"]) for each in verdicts] == [expected] * 2
    assert "node-7" not in str(list(quick.events("r")))


@cases("whole", "stream")
def test_a_web_page_that_the_model_wrote_is_the_answer(converse):
    assert converse(Turn("<!DOCTYPE html><html>Hello</html>")) == "<!DOCTYPE html><html>Hello</html>"


def text_in(response):
    if isinstance(response, anthropic.types.Message):
        return response.content[-1].text
    return response.output_text if hasattr(response, "output") else response.choices[0].message.content


def wrapping(mode, returns, has_its_name):
    """A function of the user's around an SDK's method."""

    def wrap(create):
        def model(**keywords):
            return returns(create(**keywords))

        async def async_model(**keywords):
            return returns(await create(**keywords))

        function = async_model if mode == "async" else model
        return functools.wraps(create)(function) if has_its_name else function

    return wrap


@cases("whole")
@pytest.mark.parametrize("has_its_name", [False, True])
@pytest.mark.parametrize("returns", [lambda response: response, text_in], ids=["response", "text"])
def test_through_a_wrapper_a_gateways_page_is_no_answer_and_the_same_page_by_the_model_is(
    quick, converse, api, mode, returns, has_its_name
):
    wrap = wrapping(mode, returns, has_its_name)
    assert converse(Turn(page_as="text/html"), Turn(GATEWAYS_PAGE), wrap=wrap, format=api) == GATEWAYS_PAGE
    assert [event.data["category"] for event in quick.events("r", type="error.classified")] == ["unavailable"]
    assert len(list(quick.events("r", type="model.responded"))) == 1


@cases("whole")
@pytest.mark.parametrize(
    "edit", [str.strip, lambda text: text[29:], str.lower], ids=["strip", "cut", "lower"]
)
def test_a_gateways_page_is_no_answer_after_a_wrapper_has_edited_it(quick, converse, api, mode, edit):
    def tidied(response):
        return edit(response if isinstance(response, str) else text_in(response))

    wrap = wrapping(mode, tidied, has_its_name=False)
    assert converse(Turn(page_as="text/html"), Turn(GATEWAYS_PAGE), wrap=wrap, format=api) == tidied(
        GATEWAYS_PAGE
    )
    assert [event.data["category"] for event in quick.events("r", type="error.classified")] == ["unavailable"]


@pytest.mark.parametrize(("api", "way", "mode"), [("openai", "whole", "sync")])
@pytest.mark.parametrize("asks_again", [False, True])
def test_a_wrapper_that_deals_with_a_gateways_page_itself_gives_the_answer(quick, converse, asks_again):
    def wrap(create):
        def model(**keywords):
            assert isinstance(create(**keywords), str)
            return text_in(create(**keywords)) if asks_again else "Please try later."

        return model

    answer = converse(Turn(page_as="text/html"), Turn(GATEWAYS_PAGE), wrap=wrap)
    assert answer == (GATEWAYS_PAGE if asks_again else "Please try later.")
    assert list(quick.events("r", type="model.failed")) == []


IMPORTS_LATE = """
import sys, firstcause

def model(**keywords):
    import openai
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=sys.argv[1], api_key="none", max_retries=0, http_client=http)
    return client.chat.completions.create(model="m", **keywords)

with firstcause.open(sys.argv[2]) as store, store.start("r", message="Greet me.") as run:
    assert "openai" not in sys.modules
    print(run.loop(model))
"""


def test_a_gateways_page_is_no_answer_if_the_function_has_only_now_imported_its_sdk(server, tmp_path):
    server.turns += [Turn(page_as="text/html"), Turn("Hello")]
    command = [sys.executable, "-c", IMPORTS_LATE, server.url, tmp_path / "runs.db"]
    assert subprocess.check_output(command, text=True, timeout=120) == "Hello\n"


def test_a_web_page_that_a_function_of_ones_own_returns_is_the_answer(quick):
    with quick.start("r", message="Write a page.") as run:
        assert run.loop(lambda **_: "<html>Hello</html>") == "<html>Hello</html>"


@cases("stream", "helper")
def test_a_cancellation_stops_a_silent_stream_and_keeps_what_came(quick, server, converse):
    with pytest.raises(Cancelled):
        converse(Turn("So far", then="hang"), on_text=lambda text: text == "far" and quick.cancel("r"))
    assert [event.data["partial"]["content"] for event in quick.events("r", type="model.failed")] == [
        "So far"
    ]
    assert server.hung_up.wait(30)
    quick.reopen("r")
    assert converse(Turn("Whole.")) == "Whole."


class Verdict(BaseModel):
    approved: bool
    reason: str


def test_an_answer_that_fails_its_schema_is_asked_for_again_with_the_missing_fields(take):
    model = Model('{"approved": true}', '{"approved": true, "reason": "fine"}')
    with take() as run:
        assert run.ask(model, output=Verdict).output == Verdict(approved=True, reason="fine")
    assert "reason" in model.seen[1][-1]["content"]


def test_retries_of_a_model_are_bounded_and_keep_their_step(quick, take):
    with pytest.raises(Failed) as failed:
        loop(take(), Model(*[ServiceError(503)] * 9))
    assert [event.step for event in quick.events("r", type="model.requested")] == [0, 0, 0]
    assert (quick.state("r").stop_reason, failed.value.__context__) == ("model_failed", None)


def test_a_history_that_is_too_long_can_be_asked_with_again_in_part(quick, take):
    too_long = ServiceError(400)
    too_long.code = "context_length_exceeded"
    model = Model([call(cents=1)], [call(cents=2)], too_long)
    with take(Bank().tool()) as run:
        with pytest.raises(Failed):
            while run.run_tools():
                run.ask(model)
        run.ask(model, last_steps=1)
    assert model.results == ['{"paid":2}']
    assert list(quick.events("r", type="model.requested"))[-1].data["context"]["ranges"][0][0] == 8


def test_a_turn_that_the_provider_paused_goes_on(take):
    assert loop(take(), Model(Reply("searching", finish_reason="pause_turn"))) == "done"


@pytest.mark.parametrize("indexes", [(0, 1, 0, 1), (0, 0, 0, 0), (None,) * 4])
def test_streamed_calls_are_told_apart_by_index_or_else_by_id(indexes):
    heads = [{"id": id, "function": {"name": "pay", "arguments": '{"n":'}} for id in "ab"]
    tails = [{"function": {"arguments": f"{n}}}"}} for n in (1, 2)]
    pieces = heads + tails if indexes[1] else [heads[0], tails[0], heads[1], tails[1]]
    gathered = Gathered()
    for index, piece in zip(indexes, pieces, strict=True):
        gathered.add({"choices": [{"delta": {"tool_calls": [piece | {"index": index}]}}]})
    assert [(each["id"], each["arguments"]) for each in gathered.reply().tool_calls] == [
        ("a", '{"n":1}'),
        ("b", '{"n":2}'),
    ]
