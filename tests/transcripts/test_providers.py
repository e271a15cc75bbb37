import base64
import json

import pytest
import yaml
from google.genai import types

from firstcause.projections.providers import FORMATS
from tests.transcripts.logs import Log, call

SIGNATURE = "c2ln" * 1000
PIXELS = base64.b64encode(b"\x89PNG\xfb\xff").decode()
DATA_URL = f"data:image/png;base64,{PIXELS}"
FUNCTION = {"name": "refund", "arguments": '{"order": "A1"}'}
RAW = {
    "anthropic": [
        {"type": "thinking", "thinking": "musing", "signature": SIGNATURE},
        {"type": "redacted_thinking", "data": SIGNATURE},
        {"type": "text", "text": "Paying"},
        {"type": "tool_use", "id": "c1", "name": "refund", "input": {"order": "A1"}},
    ],
    "openai-responses": [
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": "musing"}],
            "encrypted_content": SIGNATURE,
        },
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": "Paying", "annotations": []}],
        },
        {"type": "function_call", "id": "fc_1", "call_id": "c1", **FUNCTION},
    ],
    "bedrock": [
        {"reasoningContent": {"reasoningText": {"text": "musing", "signature": SIGNATURE}}},
        {"reasoningContent": {"redactedContent": SIGNATURE}},
        {"text": "Paying"},
        {"toolUse": {"toolUseId": "c1", "name": "refund", "input": {"order": "A1"}}},
    ],
    "gemini": [
        {"text": "musing", "thought": True},
        {"text": "Paying"},
        {"functionCall": {"name": "refund", "args": {"order": "A1"}}, "thoughtSignature": SIGNATURE},
    ],
    "openai": {
        "role": "assistant",
        "content": "Paying",
        "reasoning_content": "musing",
        "reasoning_details": [{"signature": SIGNATURE}],
        "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}],
    },
}
IMAGES = {
    "openai": {"type": "image_url", "image_url": {"url": DATA_URL}},
    "openai-responses": {"type": "input_image", "image_url": DATA_URL, "detail": "auto"},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}},
    "bedrock": {"image": {"format": "png", "source": {"bytes": PIXELS}}},
    "gemini": {"inlineData": {"mimeType": "image/png", "data": PIXELS}},
}
PDF_URL = f"data:application/pdf;base64,{PIXELS}"
PDFS = {
    "openai": {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}},
    "openai-responses": {"type": "input_file", "filename": "document.pdf", "file_data": PDF_URL},
    "anthropic": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PIXELS},
    },
    "bedrock": {"document": {"format": "pdf", "source": {"bytes": PIXELS}, "name": "document"}},
    "gemini": {"inlineData": {"mimeType": "application/pdf", "data": PIXELS}},
}


def turn(log, format, index):
    transcript = log.transcript(format)
    item = (transcript.get("messages") or transcript.get("input") or transcript["contents"])[index]
    return item.get("parts") or item["content"]


@pytest.mark.parametrize("maker", FORMATS)
@pytest.mark.parametrize("taker", FORMATS)
@pytest.mark.parametrize("content", ["Paying", None])
def test_reasoning_goes_back_to_its_maker_and_to_no_other(maker, taker, content):
    log = Log().user().reply(call(), content=content, raw=RAW[maker]).succeeded("paid")
    sent = json.dumps(log.transcript(taker))
    assert sent.count("Paying") == 1
    if maker == taker:
        assert json.dumps(RAW[maker])[1:-1] in sent
    else:
        assert "musing" not in sent and SIGNATURE not in sent


@pytest.mark.parametrize("format", FORMATS)
def test_thinking_that_was_cut_off_is_never_sent(format):
    unsigned = [{"type": "thinking", "thinking": "musing", "signature": ""}]
    log = (
        Log().user().add("model.failed", partial=RAW["anthropic"]).reply(raw=unsigned).reply(content=unsigned)
    )
    log.reply(raw=RAW["openai-responses"][:1])
    assert "musing" not in json.dumps(log.transcript(format))


def test_blocks_that_hold_only_the_reasoning_are_completed():
    log = Log().user().reply(call(), content="Paying", raw=RAW["anthropic"][:2])
    assert turn(log, "anthropic", 1) == RAW["anthropic"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_block_whose_call_the_log_does_not_name_is_left_out(format):
    assert "refund" not in json.dumps(Log().user("Hi").reply(raw=RAW[format]).transcript(format))


def test_a_signature_recorded_as_bytes_reaches_gemini_as_the_same_bytes():
    log = Log().user().reply(call(thought_signature=b"\x00\xff"))
    assert types.Part.model_validate(turn(log, "gemini", 1)[0]).thought_signature == b"\x00\xff"


def test_a_content_object_of_the_gemini_sdk_comes_back_equal():
    made = types.FunctionCall(name="refund", args={"order_id": None})
    content = types.Content(
        role="model", parts=[types.Part(function_call=made, thought_signature=b"\xfb\xff")]
    )
    sent = Log().user().reply(call(), raw=content).transcript("gemini")["contents"][1]
    assert types.Content.model_validate(sent) == content


def test_only_the_first_of_another_providers_calls_gets_geminis_placeholder():
    parts = turn(Log().user().reply(call("a"), call("b")), "gemini", 1)
    assert [part.get("thoughtSignature") for part in parts] == ["skip_thought_signature_validator", None]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"n": 18446744073709551617}', {"n": 2**64 + 1}),
        ('{"n": NaN}', {"n": "NaN"}),
        ("", {}),
        ("null", {}),
        ([1], {"value": [1]}),
        ('{"order": ', {"invalid_json": '{"order": '}),
    ],
)
def test_arguments_become_an_object_where_the_provider_needs_one(arguments, expected):
    log = Log().user().reply(call(arguments=arguments))
    assert turn(log, "anthropic", 1)[0]["input"] == expected
    assert turn(log, "gemini", 1)[0]["functionCall"]["args"] == expected


def test_system_messages_go_where_the_provider_takes_them():
    log = Log().system("One").user().reply(content="Hello").system("Two")
    assert log.transcript("anthropic")["system"] == "One\n\nTwo"
    assert log.transcript("gemini")["systemInstruction"] == {"parts": [{"text": "One"}, {"text": "Two"}]}
    assert log.transcript("openai")["messages"][-1] == {"role": "system", "content": "Two"}
    assert set(Log().user().transcript("anthropic")) == {"messages"}


@pytest.mark.parametrize("maker", FORMATS)
@pytest.mark.parametrize("taker", FORMATS)
@pytest.mark.parametrize("forms", [IMAGES, PDFS])
def test_an_attachment_moves_between_providers(maker, taker, forms):
    beside = [{"text": "(see the attached document)"}] if taker == "bedrock" and forms is PDFS else []
    assert turn(Log().user([forms[maker]]), taker, 0) == [*beside, forms[taker]]


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_in_a_result_reaches_the_model_as_an_image(format):
    screenshot = [
        {"type": "text", "text": "Here"},
        {"type": "image", "data": PIXELS, "mimeType": "image/png"},
    ]
    sent = json.dumps(Log().user().reply(call()).succeeded(screenshot).transcript(format))
    assert json.dumps(IMAGES[format]) in sent and "Here" in sent


def test_an_attachment_that_cannot_move_leaves_a_note():
    log = Log().user([{"type": "file", "file": {"file_id": "file-1", "filename": "bill.pdf"}}])
    assert turn(log, "anthropic", 0) == [
        {"type": "text", "text": "[An attachment is left out here: application/pdf, bill.pdf]"}
    ]


def test_a_text_document_moves_as_text():
    log = Log().user(
        [{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Hé"}}]
    )
    assert turn(log, "openai", 0) == [{"type": "text", "text": "Hé"}]


@pytest.mark.parametrize("rows", [[{"type": "text", "text": "a", "id": 7}], [{"text": "a"}], ["a", "b"], []])
def test_rows_that_look_like_parts_stay_data(rows):
    assert json.loads(turn(Log().user().reply(call()).succeeded(rows), "openai", 2)) == rows


@pytest.mark.parametrize("name", ["test_anthropic_tool_with_thinking", "test_multiple_parallel_tool_calls"])
def test_the_transcript_is_the_request_that_anthropic_accepted(shared, name):
    recording = yaml.safe_load(
        (shared / "data/anthropic-wire-pydantic-ai" / f"{name}.yaml").read_text("utf-8")
    )
    first, second = recording["interactions"]
    blocks, accepted = first["response"]["parsed_body"]["content"], second["request"]["parsed_body"]
    log = Log().system(accepted.get("system", "")).user(accepted["messages"][0]["content"])
    log.reply(*[call(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"], raw=blocks)
    for result in reversed(accepted["messages"][2]["content"]):
        assert result.pop("is_error") is False
        log.succeeded(result["content"], result["tool_use_id"])
    assert log.transcript("anthropic") == {
        key: accepted[key] for key in ("system", "messages") if key in accepted
    }
