"""What each provider documents of a request's history, checked with its SDK's types and by rule."""

import base64
import json
import re
from collections.abc import Iterator
from functools import cache

from pydantic import TypeAdapter

PLAIN = re.compile(r"[a-zA-Z0-9_-]+")


@cache
def _sdk_type(format):
    if format == "openai":
        from openai.types.chat import ChatCompletionMessageParam as Item
    elif format == "openai-responses":
        from openai.types.responses import ResponseInputItemParam as Item
    elif format == "anthropic":
        from anthropic.types import MessageParam as Item
    else:
        from google.genai.types import Content as Item
    return TypeAdapter(list[Item])


def _exhaust(value):
    """The SDKs declare lists as Iterable, which pydantic checks only as it is read."""
    if isinstance(value, dict | list | Iterator):
        for item in value.values() if isinstance(value, dict) else value:
            _exhaust(item)


def _as_base64(data):
    """As boto3 sends bytes."""
    return base64.b64encode(data).decode()


def check(transcript, format):
    """Asserts that the provider would take the transcript. Returns each call's result, in order."""
    items = transcript[{"openai-responses": "input", "gemini": "contents"}.get(format, "messages")]
    if format == "bedrock":
        return _bedrock(json.loads(json.dumps(transcript, allow_nan=False, default=_as_base64)))
    _exhaust(_sdk_type(format).validate_python(json.loads(json.dumps(items, allow_nan=False))))
    return {"openai": _chat, "openai-responses": _responses, "anthropic": _anthropic, "gemini": _gemini}[
        format
    ](items)


def _chat(messages):
    results, waiting = [], []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] in waiting
            waiting.remove(message["tool_call_id"])
            results.append(message["content"])
            continue
        assert not waiting
        assert message.get("tool_calls") != []
        calls = message.get("tool_calls") or []
        waiting = [call["id"] for call in calls]
        assert len(set(waiting)) == len(waiting) and all(len(each) <= 40 for each in waiting)
        assert all(PLAIN.fullmatch(call["function"]["name"]) for call in calls)
        assert calls or message["content"] not in (None, [])
    assert not waiting
    return results


def _responses(items):
    results, waiting, used = [], [], set()
    for item, following in zip(items, [*items[1:], {}], strict=False):
        kind = item.get("type")
        if kind == "function_call":
            assert item["call_id"] not in used and len(item["call_id"]) <= 64
            used.add(item["call_id"])
            waiting.append(item["call_id"])
        elif kind == "function_call_output":
            waiting.remove(item["call_id"])
            results.append(item["output"])
        elif kind == "reasoning":
            assert following.get("type") in ("reasoning", "message", "function_call")
        elif item["role"] != "assistant":
            assert not waiting
    assert not waiting
    return results


def _anthropic(messages):
    results, waiting, used = [], [], set()
    for number, message in enumerate(messages):
        assert message["role"] == ("user", "assistant")[number % 2]
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        assert blocks
        answers = [block for block in blocks if block["type"] == "tool_result"]
        assert blocks[: len(answers)] == answers
        assert sorted(block["tool_use_id"] for block in answers) == sorted(waiting)
        assert all(block["content"] for block in answers if block.get("is_error"))
        results += [block["content"] for block in answers]
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            assert PLAIN.fullmatch(call_id) and call_id not in used
            used.add(call_id)
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        assert all(block["signature"] for block in blocks if block["type"] == "thinking")
    assert not waiting
    return results


@cache
def _converse_request():
    from botocore.session import Session

    return Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def _bedrock(request):
    from botocore.validate import validate_parameters

    validate_parameters({"modelId": "m", **request}, _converse_request())
    results, waiting, used = [], [], []
    for number, message in enumerate(request["messages"]):
        assert message["role"] == ("user", "assistant")[number % 2]
        blocks = message["content"]
        answers = [block["toolResult"] for block in blocks if "toolResult" in block]
        assert blocks and all("toolResult" in block for block in blocks[: len(answers)])
        assert sorted(answer["toolUseId"] for answer in answers) == sorted(waiting)
        for answer in answers:
            first, *others = answer["content"]
            results.append(answer["content"] if others else first.get("text"))
        calls = [block["toolUse"] for block in blocks if "toolUse" in block]
        waiting = [call["toolUseId"] for call in calls]
        used += waiting
        assert all(PLAIN.fullmatch(name) and len(name) <= 64 for name in waiting + [c["name"] for c in calls])
        assert all(isinstance(call["input"], dict) for call in calls)
        assert all(block["text"].strip() for block in blocks if "text" in block)
    assert not waiting and len(set(used)) == len(used)
    return results


def _gemini(contents):
    results, waiting, before = [], [], None
    for content in contents:
        parts = content["parts"]
        assert parts and all(part.get("text") != "" or "thoughtSignature" in part for part in parts)
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        assert [(answer["name"], answer.get("id")) for answer in answers] == waiting
        assert len(answers) in (0, len(parts))
        results += [next(iter(answer["response"].values())) for answer in answers]
        calls = [part for part in parts if "functionCall" in part]
        assert not calls or calls[0]["thoughtSignature"]
        waiting = [(call["functionCall"]["name"], call["functionCall"].get("id")) for call in calls]
        turn = "results" if answers else content["role"]
        assert turn != before and (before or turn == "user")
        before = turn
    assert not waiting
    return results
