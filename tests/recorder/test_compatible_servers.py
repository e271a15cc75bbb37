"""OpenAI's SDK against a server that answers as LiteLLM, OpenRouter, Mistral and others do."""

import asyncio
import json
import re

import pytest

from firstcause import AsyncStore, Tool
from tests.support.agents import Bank, call
from tests.support.clients import openai_client
from tests.support.provider_rules import check
from tests.support.providers import Turn, provider

SIGNED_ID = "call_7__thought__" + "c2ln" * 200


@pytest.fixture
def server():
    with provider() as serving, openai_client(serving.url) as serving.client:
        yield serving


@pytest.fixture
def streamed(quick, server):
    """Runs an agent whose first reply comes in these deltas. Returns what was paid, and the next request."""

    def work(*deltas, then="m", **params):
        paid = []

        def pay(cents: int):
            paid.append(cents)

        server.turns += [Turn(deltas=list(deltas), finish="tool_calls"), Turn("Done.")]
        with quick.start("r", tools=[Tool(pay)], message="Pay.") as run:
            run.ask(server.client.chat.completions.create, model="m", stream=True, **params)
            assert run.loop(server.client.chat.completions.create, model=then) == "Done."
        return sorted(paid), server.requests[1]["messages"]

    return work


def piece(arguments, name=None, **more):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}


PAYS = piece('{"cents": 5}', "pay", id="a", index=0)


@pytest.mark.parametrize("marks", [{}, {"id": ""}, {"index": 0}])
@pytest.mark.parametrize(
    "pieces",
    [
        [('{"cents": 1}', "pay"), ('{"cents": 2}', "pay")],
        [({"cents": 1}, "pay"), ({"cents": 2}, "pay")],
        [("", "pay"), ('{"cents"', None), (": 1}", None), ("", "pay"), ("{", None), ('"cents": 2}', None)],
        [('{"cents"', "pay"), (": 1}", "pay"), ('{"cents": 2}', "pay"), ("", "pay")],
    ],
)
def test_calls_with_no_id_stay_apart(streamed, marks, pieces):
    paid, sent = streamed(*(piece(*each, **marks) for each in pieces))
    assert paid == [1, 2] and len(check({"messages": sent}, "openai")) == 2


def test_an_object_inside_the_arguments_opens_no_call(streamed):
    _, sent = streamed(piece('{"cents": ', "pay"), piece('{"a": 1}'), piece("}"))
    assert [each["function"]["arguments"] for each in sent[1]["tool_calls"]] == ['{"cents": {"a": 1}}']


def test_openrouters_reasoning_goes_back_in_whole_blocks(streamed):
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "AB"]
    fragments = [text | {"text": "Pay "}, text | {"text": "five."}, text | {"signature": "S"}, *sealed]
    _, sent = streamed(*({"reasoning_details": [each]} for each in fragments), PAYS)
    assert sent[1]["reasoning_details"] == [text | {"text": "Pay five.", "signature": "S"}, *sealed]


def test_litellms_thinking_goes_back_in_whole_blocks(streamed):
    def thought(text, signature=""):
        return {"type": "thinking", "thinking": text, "signature": signature}

    fragments = [thought("Pay "), thought("five."), thought("", "S"), thought("Now."), thought("", "T")]
    _, sent = streamed(*({"thinking_blocks": [each]} for each in fragments), PAYS)
    assert sent[1]["thinking_blocks"] == [thought("Pay five.", "S"), thought("Now.", "T")]


@pytest.mark.parametrize(("then", "kinds"), [("magistral-small", ["thinking", "text"]), ("gpt-5", ["text"])])
def test_mistrals_thinking_is_not_taken_for_text(quick, streamed, then, kinds):
    said = []
    thinks = [{"type": "thinking", "thinking": [{"type": "text", "text": text}]} for text in ("So ", "pay.")]
    deltas = [*({"content": [each]} for each in thinks), {"content": "Pay"}, {"content": "ing."}, PAYS]
    _, sent = streamed(*deltas, then=then, on_text=said.append)
    assert "".join(said) == next(quick.events("r", type="model.responded")).data["content"] == "Paying."
    assert [part["type"] for part in sent[1]["content"]] == kinds


@pytest.mark.parametrize(("then", "sent_id"), [("gemini/gemini-3-pro", SIGNED_ID), ("gpt-5", "call_7")])
def test_an_id_that_carries_a_signature_survives(quick, streamed, then, sent_id):
    paid, sent = streamed(piece('{"cents": 5}', "pay", id=SIGNED_ID), then=then)
    assert (paid, sent[1]["tool_calls"][0]["id"], sent[2]["tool_call_id"]) == ([5], sent_id, sent_id)
    [made] = quick.transcript("r", format="gemini")["contents"][1]["parts"]
    assert made["thoughtSignature"] == "c2ln" * 200


def test_an_id_too_long_to_store_still_gets_its_result(streamed):
    paid, sent = streamed(piece('{"cents": 5}', "pay", id="x" * 999))
    assert paid == [5] and len(check({"messages": sent}, "openai")) == 1


@pytest.mark.parametrize("name", ["", None, "multi_tool_use.parallel"])
def test_a_name_that_the_model_made_up_does_not_poison_the_history(streamed, name):
    _, sent = streamed(piece("", name, id="a"))
    assert len(check({"messages": sent}, "openai")) == 1
    assert json.loads(sent[1]["tool_calls"][0]["function"]["arguments"]) == {}


@pytest.mark.parametrize("params", [{"model": "ministral-8b-latest"}, {"model": "m", "provider": "mistral"}])
def test_mistral_gets_a_history_by_its_own_rules(quick, server, params):
    server.turns.append(Turn("Done."))
    with quick.start("r", tools=[Bank().tool()], message="Pay.") as run:
        run.model_responded(
            tool_calls=[call("toolu_01AbCdEfGhIjKlMn"), call("Ab3dEf6h9", cents=6)],
            raw={"role": "assistant", "content": None, "annotations": [], "reasoning_content": "Hm."},
        )
        run.run_tools()
    with quick.resume("r", message="And hurry.") as run:
        run.ask(server.client.chat.completions.create, **params)
    sent = server.requests[0]["messages"]
    assert len(check({"messages": sent}, "openai")) == 2
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "tool", "assistant", "user"]
    assert re.fullmatch("[a-zA-Z0-9]{9}", sent[2]["tool_call_id"]) and sent[3]["tool_call_id"] == "Ab3dEf6h9"
    assert sent[1].keys() == {"role", "content", "tool_calls"}


def test_googles_own_server_gets_a_signature_on_another_providers_call(streamed):
    _, sent = streamed(PAYS, then="gemini-3-pro-preview")
    assert sent[1]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


def test_a_hosted_programs_call_is_answered_to_that_program(quick, server):
    caller = {"type": "program", "caller_id": "p1"}
    program = {"type": "program", "id": "p", "call_id": "p1", "code": "pay(5)", "fingerprint": "f"}
    made = {"type": "function_call", "call_id": "c1", "name": "pay", "arguments": '{"cents": 5}'}
    server.turns += [Turn(items=[program, made | {"caller": caller}]), Turn("Done.")]
    with quick.start(tools=[Bank().tool()], message="Pay.") as run:
        run.loop(server.client.responses.create, model="m")
    *_, kept, _, output = server.requests[1]["input"]
    assert (kept, output["caller"]) == (program, caller)


def test_a_credential_among_the_keywords_is_not_recorded(quick):
    secrets = dict.fromkeys(("api_key", "aws_secret_access_key", "azure_ad_token", "vertex_credentials"), "x")
    with quick.start("r", message="Hi.") as run:
        run.loop(lambda **request: request["api_key"], max_tokens=5, **secrets)
    assert next(quick.events("r", type="model.requested", exact=True)).data["params"] == {"max_tokens": 5}


class EitherWay:
    """Like LiteLLM's stream, it has both protocols, and passes each on to the stream that it wraps."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __iter__(self):
        return iter(self.wrapped)

    def __aiter__(self):
        return aiter(self.wrapped)


def completion(**_):
    return EitherWay(["Hel", "lo."])


async def acompletion(**_):
    async def chunks():
        for chunk in ("Hel", "lo."):
            yield chunk

    return EitherWay(chunks())


@pytest.mark.parametrize("create", [completion, acompletion, lambda **_: acompletion()])
def test_under_asyncio_a_stream_is_read_in_the_way_that_it_was_asked_for(quick, create):
    async def answer():
        async with AsyncStore(quick).start("r", message="Hello.") as run:
            return await run.loop(create)

    assert asyncio.run(answer()) == "Hello."
