"""google-genai and botocore against a scripted server, and a run that moves between all the providers."""

import asyncio
import base64
import functools
import itertools
import json
from contextlib import ExitStack, closing

import pytest
from google.genai import types as genai
from mcp.types import CallToolResult, ImageContent, ResourceLink, TextContent

from firstcause import Cancelled, Failed, Tool
from tests.support import clients
from tests.support.agents import Bank, call
from tests.support.provider_rules import check
from tests.support.providers import CONVERSE_REASONING, SIGNED_BYTES, Turn, provider

PAYS = Turn("I will pay.", '{"cents": 5}')
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
FORMATS = ("openai", "openai-responses", "anthropic", "gemini", "bedrock")
each_way = pytest.mark.parametrize(
    ("api", "way", "mode"),
    list(itertools.product(("gemini", "bedrock"), ("whole", "stream"), ("sync", "async"))),
)


@pytest.fixture
def server():
    with provider() as serving:
        yield serving


@pytest.fixture
def asks(server):
    """The method of this format's SDK, with its model."""
    with ExitStack() as stack:

        def method(format):
            name = format.partition("-")[0]
            client = stack.enter_context(closing(getattr(clients, f"{name}_client")(server.url)))
            if format == "bedrock":
                return functools.partial(client.converse, modelId=CLAUDE)
            if format == "gemini":
                return functools.partial(client.models.generate_content, model="m")
            if format == "anthropic":
                return functools.partial(client.messages.create, model="m", max_tokens=9)
            resource = client.chat.completions if format == "openai" else client.responses
            return functools.partial(resource.create, model="m")

        yield method


@pytest.fixture
def converse(quick, server, api, way, mode):
    def work(*turns, tools=(), **params):
        server.turns += turns
        client = getattr(clients, f"{api}_client")(server.url)
        if api == "bedrock":
            create = client.converse_stream if way == "stream" else client.converse
            params["modelId"] = CLAUDE
        else:
            models = client.aio.models if mode == "async" else client.models
            create = models.generate_content_stream if way == "stream" else models.generate_content
            params["model"] = "m"
        run = quick.start("r", tools=tools, system="Be brief.", message="Pay.")

        async def on_asyncio():
            try:
                return await run.aio.loop(create, **params)
            finally:
                if api == "gemini":
                    await client.aio.aclose()

        with closing(client), run:
            return asyncio.run(on_asyncio()) if mode == "async" else run.loop(create, **params)

    return work


def history_in(request):
    names = ("system", "systemInstruction", "messages", "input", "contents")
    return {name: request[name] for name in names if name in request}


@each_way
def test_a_turn_is_recorded_and_goes_back_to_its_provider_untouched(quick, server, converse, api, way):
    bank, said = Bank(), []
    turns = Turn(status=503), PAYS, Turn("Paid.")
    assert converse(*turns, tools=[bank.tool()], on_text=said.append) == "Paid."
    first = next(quick.events("r", type="model.responded"))
    named = ("aws", CLAUDE, "req_2") if api == "bedrock" else ("google", "m-2026", "g1")
    assert (first.provider, first.model, first.request_id) == named
    assert (first.data["content"], len(bank.paid), quick.state("r").usage.total_tokens) == (PAYS.text, 1, 36)
    assert "".join(said) == ("" if way == "whole" else "I will pay.Paid.")

    sent = server.requests[-1]
    assert len(check(history_in(sent), api)) == 1 and "Be brief." in str(history_in(sent))
    assert "cents" in str(sent.get("tools") or sent["toolConfig"])
    if api == "bedrock":
        assert sent["messages"][1]["content"][:3] == [*CONVERSE_REASONING, {"text": PAYS.text}]
    else:
        assert sent["contents"][1]["parts"][-1]["thoughtSignature"] == SIGNED_BYTES


@each_way
def test_a_reply_that_was_cut_off_runs_no_call_and_is_counted(quick, converse):
    bank = Bank()
    with pytest.raises(Failed) as failed:
        converse(Turn("I will", '{"cents": 5}', cut_off=True), tools=[bank.tool()])
    assert (bank.attempts, failed.value.classification.category) == ([], "output")
    assert quick.state("r").usage.total_tokens == 18


@pytest.mark.parametrize("mode", ["sync"])
@pytest.mark.parametrize(("api", "way"), [("gemini", "whole"), ("gemini", "stream"), ("bedrock", "whole")])
def test_a_gateways_page_with_status_200_is_asked_for_again(quick, converse):
    assert converse(Turn(page_as="text/html"), Turn("Whole.")) == "Whole."
    assert [event.category for event in quick.events("r", type="model.failed")] == ["unavailable"]


@pytest.mark.parametrize("way", ["stream"])
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("api", ["gemini", "bedrock"])
def test_a_stream_that_ends_early_or_with_an_error_is_asked_for_again(quick, converse):
    assert converse(Turn("Half", then="end"), Turn("Part", then="error"), Turn("Whole.")) == "Whole."
    assert [e.data["partial"]["content"] for e in quick.events("r", type="model.failed")] == ["Half", "Part"]


@pytest.mark.parametrize("way", ["stream"])
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("api", ["gemini", "bedrock"])
def test_a_cancellation_closes_a_silent_stream(quick, server, converse):
    with pytest.raises(Cancelled):
        converse(Turn("So far", then="hang"), on_text=lambda text: text == "far" and quick.cancel("r"))
    assert server.hung_up.wait(30)


def test_a_cancellation_closes_a_stream_that_a_generator_hides(quick, server, asks):
    def create(**request):
        yield from asks("openai")(stream=True, **request)

    server.turns.append(Turn("So far", then="hang"))
    with pytest.raises(Cancelled), quick.start("r", message="Go.") as run:
        run.ask(create, on_text=lambda text: text == "far" and quick.cancel("r"))
    assert server.hung_up.wait(30)


def google(status, name, message):
    return "gemini", Turn(
        status=status, error={"error": {"code": status, "status": name, "message": message}}
    )


def aws(status, name, message):
    error = {"__type": f"{name}Exception", "message": message}
    return "bedrock", Turn(status=status, error=error, then="error")


@pytest.mark.parametrize(("way", "mode"), [("stream", "sync")])
@pytest.mark.parametrize(
    ("api", "turn", "category", "action"),
    [
        (*google(429, "RESOURCE_EXHAUSTED", "Resource has been exhausted."), "rate_limit", "retry_read"),
        (
            *google(400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
            "permission",
            "request_access",
        ),
        (
            *google(
                400,
                "INVALID_ARGUMENT",
                "The input token count (9) exceeds the maximum number of tokens allowed (8).",
            ),
            "context_length",
            "reduce_context",
        ),
        (*aws(429, "Throttling", "Too many tokens, please wait."), "rate_limit", "retry_read"),
        (*aws(200, "Throttling", "Too many tokens, please wait."), "rate_limit", "retry_read"),
        (*aws(429, "ModelNotReady", "The model is not ready."), None, "retry_read"),
        (*aws(408, "ModelTimeout", "Model has timed out."), None, "retry_read"),
        (*aws(424, "ModelError", "The system encountered an unexpected error."), None, "retry_read"),
        (*aws(200, "ModelStreamError", "Try your request again."), None, "retry_read"),
        (*aws(200, "InternalServer", "Try your request again."), None, "retry_read"),
        (*aws(403, "AccessDenied", "You don't have access to the model."), "permission", "request_access"),
        (
            *aws(400, "Validation", "Input is too long for requested model."),
            "context_length",
            "reduce_context",
        ),
        (
            *aws(200, "Validation", "Input is too long for requested model."),
            "context_length",
            "reduce_context",
        ),
    ],
)
def test_an_error_is_classified(quick, converse, turn, category, action):
    if action == "retry_read":
        assert converse(turn, Turn("Done.")) == "Done."
    else:
        with pytest.raises(Failed):
            converse(turn)
    verdict = next(quick.events("r", type="error.classified")).data
    assert (verdict["category"], verdict["action"]) == (category or verdict["category"], action)


@pytest.mark.parametrize("first", FORMATS)
def test_a_run_moves_from_each_provider_to_every_other(quick, server, asks, first):
    with quick.start("r", tools=[Bank().tool()], system="Be brief.", message="Pay.") as run:
        for step, format in enumerate([first, *(other for other in FORMATS if other != first)]):
            server.turns.append(Turn("I will pay.", json.dumps({"cents": step})))
            run.ask(asks(format))
            assert len(check(history_in(server.requests[-1]), format)) == step
            assert "Let me see" not in str(server.requests[-1])
            run.run_tools()


@pytest.mark.parametrize("format", FORMATS)
def test_an_mcp_results_image_reaches_the_model_as_an_image(quick, server, asks, format):
    pixels = base64.b64encode(b"PNG pixels").decode()
    link = ResourceLink(type="resource_link", name="page", uri="https://example.com/page")
    image = ImageContent(type="image", data=pixels, mime_type="image/png")
    result = CallToolResult(content=[TextContent(type="text", text="Here it is"), image, link])
    server.turns.append(Turn("I see."))
    with quick.start(tools=[Tool(lambda: result, name="look", effect="read")], message="Look.") as run:
        run.model_responded(tool_calls=[call(name="look")])
        run.run_tools()
        run.ask(asks(format))
    sent = json.dumps(server.requests[0])
    # Inside text, the quotation mark after it would be escaped.
    assert sent.count(pixels) == sent.count(f'{pixels}"') == 1
    assert "Here it is" in sent and "example.com/page" in sent


SEARCH = {"name": "search", "description": "Theirs"}
SCHEMA = {"type": "object", "properties": {}}


def declared(format, tool):
    """The keywords with which a caller gives this tool itself."""
    match format:
        case "openai":
            return {"tools": [{"type": "function", "function": tool}]}
        case "openai-responses":
            return {"tools": [{"type": "function", **tool}]}
        case "anthropic":
            return {"tools": [tool | {"input_schema": SCHEMA}]}
        case "gemini":
            return {"config": genai.GenerateContentConfig(tools=[genai.Tool(function_declarations=[tool])])}
    return {"toolConfig": {"tools": [{"toolSpec": tool | {"inputSchema": {"json": SCHEMA}}}]}}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["search", "pay"])
def test_a_callers_tools_are_added_to_the_runs(quick, server, asks, format, name):
    server.turns.append(Turn("Done."))
    with quick.start(tools=[Bank().tool()], message="Go.") as run:
        run.loop(asks(format), **declared(format, SEARCH | {"name": name}))
    sent = json.dumps(server.requests[0])
    assert (sent.count('"name": "pay"'), sent.count("Theirs")) == (1, 1)


def test_geminis_config_is_kept_without_its_headers_and_the_sdk_runs_no_function(quick, server, asks):
    paid = []

    def pay(cents: int):
        paid.append(cents)

    config = {"temperature": 0.5, "tools": [pay], "http_options": {"headers": {"x-team": "hunter2"}}}
    server.turns.append(PAYS)
    with quick.start("r", message="Pay.") as run:
        assert run.ask(asks("gemini"), config=config).tool_calls
    assert (paid, server.requests[0]["generationConfig"]["temperature"]) == ([], 0.5)
    recorded = next(quick.events("r", type="model.requested", exact=True)).data["params"]
    assert recorded["config"]["temperature"] == 0.5 and "hunter2" not in str(recorded)


@pytest.mark.parametrize(
    ("model", "has_reasoning", "has_status"),
    [
        (CLAUDE, True, True),
        ("arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc", True, True),
        ("us.amazon.nova-pro-v1:0", False, True),
        ("us.writer.palmyra-x4-v1:0", False, False),
    ],
)
def test_bedrock_gets_only_what_its_model_takes(quick, server, asks, model, has_reasoning, has_status):
    server.turns += [Turn("I will pay.", '{"cents": "five"}'), Turn("I cannot.")]
    with quick.start(tools=[Bank().tool()], message="Pay.") as run:
        run.ask(asks("bedrock"))
        run.loop(asks("bedrock"), modelId=model)
    sent = str(server.requests[1])
    assert ("reasoningContent" in sent, "'status'" in sent) == (has_reasoning, has_status)


def test_bedrock_gets_a_tool_with_any_history_that_has_calls(quick, server, asks):
    server.turns += [PAYS, Turn("Paid.")]
    with quick.start("r", message="Pay.") as run:
        run.ask(asks("bedrock"))
        run.add_tools(Bank().tool())
        run.run_tools()
    quick.resume("r").loop(asks("bedrock"))
    first, second = server.requests
    assert "toolConfig" not in first and second["toolConfig"]["tools"][0]["toolSpec"]["name"] == "no_tool"


@pytest.mark.parametrize(
    ("model", "message", "turns"),
    [
        (CLAUDE, "And then?", 3),
        (CLAUDE, [{"document": {"format": "pdf", "name": "bill", "source": {"bytes": "UERG"}}}], 5),
        ("us.amazon.nova-pro-v1:0", "And then?", 3),
        ("us.meta.llama4-maverick-17b-instruct-v1:0", "And then?", 5),
    ],
)
def test_a_result_has_a_turn_of_its_own_where_bedrock_needs_that(quick, server, asks, model, message, turns):
    server.turns.append(Turn("Done."))
    with quick.start("r", tools=[Bank().tool()], message="Pay.") as run:
        run.model_responded(tool_calls=[call(cents=5)])
        run.run_tools()
        run.say(message)
        run.ask(asks("bedrock"), modelId=model)
    sent = history_in(server.requests[0])
    assert (len(check(sent, "bedrock")), len(sent["messages"])) == (1, turns)


def test_claude_behind_a_gateway_gets_plain_ids_that_no_two_steps_share(quick, server, asks):
    server.turns.append(Turn("Done."))
    with quick.start(tools=[Bank().tool()], message="Pay.") as run:
        for cents in (1, 2):
            run.model_responded(tool_calls=[call("functions.pay:0", cents=cents)])
            run.run_tools()
        run.ask(asks("openai"), model="anthropic/claude-sonnet-4-5")
    ids = [
        each.get("tool_call_id") or each["tool_calls"][0]["id"] for each in server.requests[0]["messages"][1:]
    ]
    assert ids == ["functions_pay_0"] * 2 + ["functions_pay_0_2"] * 2


def test_mistral_gets_no_empty_reply(quick, server, asks):
    server.turns += [Turn(""), Turn("Done.")]
    with quick.start(message="Go.") as run:
        run.ask(asks("openai"))
        run.say("Well?")
        run.ask(asks("openai"), model="mistral-large-latest")
    assert [each["content"] for each in server.requests[1]["messages"]] == ["Go.", "(empty message)", "Well?"]


def test_a_call_whose_pieces_each_have_an_id_runs_once_with_all_its_arguments(quick, server, asks):
    pieces = [{"name": "pay", "arguments": ""}, {"arguments": '{"cents"'}, {"arguments": ": 5}"}]
    deltas = [
        {"tool_calls": [{"index": 0, "id": f"c{n}", "function": each}]} for n, each in enumerate(pieces)
    ]
    server.turns.append(Turn(deltas=deltas, finish="tool_calls"))
    with quick.start(tools=[Bank().tool()], message="Pay.") as run:
        reply = run.ask(asks("openai"), stream=True)
    assert reply.tool_calls == [{"id": "c0", "name": "pay", "arguments": '{"cents": 5}'}]
