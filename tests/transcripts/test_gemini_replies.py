"""Gemini's responses, as google-genai makes them of what the API sends."""

import json

import httpx
import pytest
from google import genai
from google.genai import types

import firstcause
from firstcause.recorder.replies import reply_of
from firstcause.recorder.streams import Gathered

USAGE = {"promptTokenCount": 11, "candidatesTokenCount": 7}
SIGNATURE = "c2lnbmVk"
PARTS = [
    {"text": "Which order?", "thought": True},
    {"text": "Let me look."},
    {
        "functionCall": {"name": "find", "args": {"order_id": "A", "note": None}},
        "thoughtSignature": SIGNATURE,
    },
    {"functionCall": {"name": "find", "args": {"order_id": "B"}}},
]


def response(parts, reason=None, **fields):
    candidate = {"content": {"role": "model", "parts": parts}} | ({"finishReason": reason} if reason else {})
    return {"candidates": [candidate], "modelVersion": "gemini-3", "responseId": "r1", **fields}


WHOLE = response(PARTS, "STOP", usageMetadata=USAGE)
CHUNKS = [
    response([{"text": "Which ", "thought": True}], usageMetadata={"promptTokenCount": 11}),
    response([{"text": "order?", "thought": True}, {"text": "Let me "}]),
    response([{"text": "look."}, PARTS[2]]),
    response([PARTS[3], {"text": ""}], "STOP"),
    {"usageMetadata": USAGE},
]


def streamed(chunks):
    """The chunks as the SDK reads them from server-sent events."""
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    http = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, text=body)))
    with genai.Client(api_key="none", vertexai=False, http_options={"httpx_client": http}) as client:
        gathered = Gathered()
        for chunk in client.models.generate_content_stream(model="gemini-3", contents="Hello"):
            gathered.add(chunk)
    return gathered


def test_every_spelling_and_a_stream_give_the_same_reply():
    reply = reply_of(WHOLE)
    assert (reply.content, reply.raw, reply.usage, reply.failure) == ("Let me look.", PARTS, USAGE, None)
    assert (reply.model, reply.request_id, reply.finish_reason) == ("gemini-3", "r1", "STOP")
    assert reply.tool_calls == [
        {"id": "call_0", "name": "find", "arguments": {"order_id": "A", "note": None}},
        {"id": "call_1", "name": "find", "arguments": {"order_id": "B"}},
    ]
    of_sdk = types.GenerateContentResponse.model_validate(WHOLE)
    assert reply_of(of_sdk) == reply_of(of_sdk.model_dump(mode="json")) == reply
    gathered = streamed(CHUNKS)
    assert (gathered.is_complete, gathered.text, gathered.reply()) == (True, "Let me look.", reply)


def test_signed_text_is_joined_to_no_other_part():
    parts = [{"text": "a"}, {"text": "", "thoughtSignature": SIGNATURE}, {"text": "b"}]
    assert streamed([response([part]) for part in parts]).reply().raw == parts


def test_a_stream_that_stops_before_its_reason_is_not_complete():
    gathered = streamed(CHUNKS[:3])
    assert not gathered.is_complete and gathered.reply().content == "Let me look."


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (response(PARTS, "MAX_TOKENS"), "MAX_TOKENS"),
        (response(PARTS), "FINISH_REASON_UNSPECIFIED"),
        ({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "MALFORMED_FUNCTION_CALL"),
        ({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, "PROHIBITED_CONTENT"),
        (response([{"functionCall": {"name": "find", "willContinue": True}}], "STOP"), "unsupported_item"),
    ],
)
def test_a_reply_that_is_not_whole_cannot_be_used(body, reason):
    of_sdk = types.GenerateContentResponse.model_validate(body)
    for reply in (reply_of(of_sdk), reply_of(of_sdk.model_dump()), streamed([body]).reply()):
        assert reply.failure["finish_reason"] == reason


def test_a_run_sends_the_parts_back_with_their_signature_and_counts_their_tokens(tmp_path):
    answers, requests = [WHOLE, response([{"text": "Both shipped."}], "STOP", usageMetadata=USAGE)], []

    def generate(**request):
        requests.append([types.Content.model_validate(content) for content in request["contents"]])
        return types.GenerateContentResponse.model_validate(answers[len(requests) - 1])

    find = firstcause.Tool(lambda order_id, note=None: order_id, name="find", effect="read")
    with firstcause.open(tmp_path / "store.db") as store:
        with store.start("run", tools=[find], message="Where are my orders?") as run:
            assert run.loop(generate, format="gemini") == "Both shipped."
        usage = store.state("run").usage
    _, step, results = requests[1]
    assert step == types.Content.model_validate({"role": "model", "parts": PARTS})
    assert [part.function_response.response for part in results.parts] == [{"output": "A"}, {"output": "B"}]
    assert (usage.input_tokens, usage.output_tokens) == (22, 14)


def test_what_the_hosted_search_found_is_kept_and_not_sent_back(sqlite_store):
    found = {"groundingMetadata": {"groundingChunks": [{"web": {"uri": "https://shop.example/A"}}]}}
    whole = response([{"text": "It is sold out."}], "STOP")
    whole["candidates"][0] |= found
    assert streamed([whole]).reply().raw == [{"text": "It is sold out."}, found]
    sqlite_store.start("r", message="Is A in stock?").loop(lambda **_: whole, format="gemini")
    [stored] = sqlite_store.events("r", type="model.responded")
    assert stored.data["raw"] == [{"text": "It is sold out."}, found]
    assert sqlite_store.transcript("r", "gemini")["contents"][-1]["parts"] == [{"text": "It is sold out."}]
