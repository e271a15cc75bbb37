"""pydantic-ai's messages, into the log one at a time and back out as a history."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any
from uuid import uuid4

from pydantic import TypeAdapter
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)

from firstcause import Refused, Reply
from firstcause.adapter import RunLog, finishes

REQUESTS = "x.pydantic_ai.requests"
"""What a model request adds to the history: all that follows the last response."""
CLOSING = "x.pydantic_ai.closing"
"""The results of a turn's last calls, which the model is sent only with the next turn."""


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dumped(messages: Sequence[ModelMessage]) -> list[dict[str, Any]]:
    saved: list[dict[str, Any]] = ModelMessagesTypeAdapter.dump_python(list(messages), mode="json")
    return saved


def _loaded(saved: list[Any]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(json.dumps(saved))


def content_of(prompt: Any) -> Any:
    return (
        prompt
        if prompt is None
        else dumped([ModelRequest([UserPromptPart(prompt)])])[0]["parts"][0]["content"]
    )


def _prompt_of(contents: list[Any]) -> Any:
    pieces = [piece for each in contents for piece in (each if isinstance(each, list) else [each])]
    part = {"part_kind": "user-prompt", "content": contents[0] if len(contents) == 1 else pieces}
    (said,) = _loaded([{"kind": "request", "parts": [part]}])[0].parts
    assert isinstance(said, UserPromptPart)
    return said.content


def trailing_requests(messages: Sequence[ModelMessage]) -> list[ModelRequest]:
    found: list[ModelRequest] = []
    for message in reversed(messages):
        if not isinstance(message, ModelRequest):
            break
        found.append(message)
    return found[::-1]


def requests_event(requests: list[ModelRequest]) -> dict[str, Any]:
    """`instructions: true` stands for the newest system message, which would else be in every request."""
    saved = dumped(requests)
    if saved and saved[-1].get("instructions"):
        saved[-1]["instructions"] = True
    return {"id": uuid4().hex, "type": REQUESTS, "data": {"messages": saved}}


def history_in(log: RunLog) -> tuple[list[ModelMessage], Any]:
    """The history, and the user's prompt if the model has not been sent it yet."""
    saved, instructions = list(log.earlier), None
    unsent: list[Any] = []
    closing: list[Any] = []
    for event in log.events:
        data = event.data
        if event.type == "message.added" and data["role"] == "user":
            unsent.append(data["content"])
        elif event.type == "message.added":
            instructions = data["content"]
        elif event.type == REQUESTS:
            while saved and saved[-1]["kind"] == "request":  # a request that failed, sent again
                saved.pop()
            saved += [
                each | {"instructions": instructions} if each.get("instructions") is True else each
                for each in data["messages"]
            ]
            unsent, closing = [], []
        elif event.type == CLOSING:
            closing = data["messages"]
        elif event.type == "model.responded" and not event.facts.get("ignored"):
            if not (isinstance(data.get("raw"), dict) and data["raw"].get("kind") == "response"):
                raise Refused("not_resumable", f"run {event.run_id} was not recorded from this framework")
            saved.append(data["raw"])
    history = _loaded(saved + closing if unsent else saved)
    if not unsent:
        if log.replies and isinstance(history[-1], ModelResponse):
            for part in history[-1].tool_calls:
                edit = log.edited_arguments(part.tool_call_id, log.replies[-1].step)
                part.args = part.args if edit is None else edit
        return history, None
    if log.replies and isinstance(history[-1], ModelResponse) and (calls := log.replies[-1].calls):
        results = [
            ToolReturnPart(each.name, each.answer.content, each.id, outcome=_OUTCOMES[each.answer.is_error])
            for each in calls
        ]
        history.append(ModelRequest(results))
    return history, _prompt_of(unsent)


_OUTCOMES: dict[bool, Any] = {False: "success", True: "failed"}


def reply_to(response: ModelResponse) -> Reply:
    (raw,) = dumped([response])
    return Reply(
        content=response.text,
        tool_calls=[
            {"id": call.tool_call_id, "name": call.tool_name, "arguments": call.args}
            for call in response.tool_calls
        ],
        finish_reason=_finish_reason_of(response),
        usage={name: count for name, count in raw["usage"].items() if count},
        raw=raw,
        provider=response.provider_name or None,
        model=response.model_name or None,
        request_id=response.provider_response_id,
    )


def response_in(reply: Reply) -> ModelResponse:
    if not (isinstance(reply.raw, dict) and reply.raw.get("kind") == "response"):
        raise Refused("not_resumable", "the run was not recorded from this framework")
    (response,) = _loaded([reply.raw])
    assert isinstance(response, ModelResponse)
    return response


def _finish_reason_of(response: ModelResponse) -> str | None:
    """pydantic-ai's own word is missing for a reason that it does not know, and vague for others."""
    if response.state == "suspended":
        return finishes.PAUSED
    native = (response.provider_details or {}).get("finish_reason")
    if native == "schema_enforcement_failed" and not response.parts:
        return None  # pydantic-ai has dropped its parts and asks again, which is logged as the failure
    return finishes.unmapped(response.finish_reason, native) or (
        "tool_call" if response.tool_calls else "stop"
    )


def as_recorded(result: Any) -> Any:
    """A `ToolReturn` is kept whole only if it has more than its value."""
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    try:
        saved = _adapter(ToolReturn).dump_python(whole, mode="json", fallback=str, warnings=False)
    except ValueError:  # the store keeps what it can of a write's result
        return result
    return saved if whole.content or whole.metadata or whole.tools else saved["return_value"]


def as_returned(recorded: Any) -> Any:
    match recorded:
        case {"kind": "tool-return", "return_value": _}:
            return _adapter(ToolReturn).validate_json(json.dumps(recorded))
    return _adapter(ToolReturn).validate_json(json.dumps({"return_value": recorded})).return_value
