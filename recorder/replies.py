"""Reads the providers' own responses, by their shape, so that no SDK has to be imported."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pydantic import BaseModel

from firstcause.eventstore.errors import Refused
from firstcause.recorder import finishes

# The SDKs' helpers add these to a block, and the APIs refuse them.
_ADDED_BY_HELPERS = ("parsed", "parsed_arguments", "parsed_output")


@dataclass
class Reply:
    """One model turn, whoever made it. A scripted model or a framework can build one itself."""

    content: Any = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has `id`, `name` and `arguments`: an object, or the JSON text that the model wrote."""
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    raw: Any = field(default=None, repr=False)
    provider: str | None = None
    model: str | None = None
    request_id: str | None = None
    output: Any = None
    """The content as the `output` schema of `ask` read it."""
    step: int | None = None
    error: dict[str, Any] | None = None
    """An error signal, if the reply failed in a way that its finish reason does not tell."""

    @property
    def data(self) -> dict[str, Any]:
        stored = ("content", "tool_calls", "finish_reason", "usage", "raw", "provider", "model")
        return {name: value for name in stored if (value := getattr(self, name)) not in (None, [])}

    @property
    def is_to_be_continued(self) -> bool:
        """The provider paused the turn, and goes on once it is sent this reply back."""
        return finishes.is_to_be_continued(self.finish_reason) and not self.tool_calls

    @property
    def failure(self) -> dict[str, Any] | None:
        """Why it cannot be used. Arguments that were cut off may still parse, and mean something else."""
        if self.error:
            return self.error
        if not (finishes.is_complete(self.finish_reason) or self.is_to_be_continued):
            return finishes.unfinished(self.finish_reason)
        return finishes.failure_in_items(self.raw, [call.get("id") for call in self.tool_calls])


class ProviderError(Exception):
    """An error that came inside a stream of status 200."""

    def __init__(self, error: Mapping[str, Any]) -> None:
        super().__init__(error.get("message") or "the provider reported an error")
        self.code = error.get("code") or error.get("type")


def as_dict(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    return value


def response_of(stream: Any) -> Any:
    """The HTTP response under an SDK's stream. OpenAI's helpers keep it under a private name."""
    return getattr(stream, "response", None) or stream._response


def is_whole(response: Any) -> bool:
    return isinstance(response, Reply | Mapping | BaseModel | str)


def reply_of(response: Any) -> Reply:
    """From a chat completion, a Responses response, an Anthropic message, text, or a `Reply`'s fields."""
    if isinstance(response, Reply):
        return Reply(**vars(response))
    match body := as_dict(response):
        case str():
            return Reply(body)
        case {"choices": [choice, *_]}:
            reply = _of_chat(choice)
        case {"output": list(items)}:
            reply = _of_items(items, body)
        case {"type": "message", "content": list(blocks)}:
            reply = _of_blocks(blocks, body)
        case {"error": error} if error:
            reply = Reply()
        case {} if body and body.keys() <= {each.name for each in fields(Reply)}:
            return Reply(**body)
        case _:
            raise Refused(
                "invalid_request", f"not a model's response: {type(response).__name__}; give a Reply"
            )
    if body.get("error"):
        reply.error = finishes.reported(body["error"])
    reply.usage, reply.model = body.get("usage"), body.get("model") or None
    reply.request_id = getattr(response, "_request_id", None) or body.get("id") or None
    return reply


def _own(block: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in block.items() if name not in _ADDED_BY_HELPERS}


def _of_chat(choice: Mapping[str, Any]) -> Reply:
    message = _own(choice.get("message") or {})
    calls = []
    if message.get("tool_calls"):
        message["tool_calls"] = list(message["tool_calls"])
    for number, call in enumerate(message.get("tool_calls") or ()):
        kind = "custom" if call.get("custom") else "function"
        made = _own(call.get(kind) or {})
        message["tool_calls"][number] = {**call, kind: made}
        calls.append(
            _call(number, call.get("id"), made.get("name"), made.get("arguments", made.get("input")))
        )
    content = message.get("content") or message.get("refusal")
    reply = Reply(content, calls, finishes.reason_in_choice(choice), raw={"role": "assistant"} | message)
    if choice.get("error"):
        reply.error = finishes.reported(choice["error"])
    elif not calls and (message.get("function_call") or {}).get("name"):  # it has no id to answer
        reply.error = finishes.unsupported("function_call")
    else:
        reply.error = _lost_call(reply)
    return reply


def _of_items(items: list[Any], body: Mapping[str, Any]) -> Reply:
    raw, said = [_own(item) for item in items], []
    calls: list[dict[str, Any]] = []
    for item in raw:
        if item.get("type") == "message":
            item["content"] = [_own(part) for part in item.get("content") or ()]
            said += [part.get("text") or part.get("refusal") or "" for part in item["content"]]
        elif item.get("type") in finishes.CALL_ITEMS:
            arguments = item.get("arguments", item.get("input"))
            calls.append(_call(len(calls), item.get("call_id"), item.get("name"), arguments))
    finish = finishes.reason_in_response(body)
    if body.get("end_turn") is False and finishes.is_complete(finish) and not calls:
        finish = finishes.PAUSED
    return Reply("".join(said) or None, calls, finish, raw=raw)


def _of_blocks(blocks: list[Any], body: Mapping[str, Any]) -> Reply:
    raw = [_own(block) for block in blocks]
    said = "".join(block.get("text") or "" for block in raw if block.get("type") == "text")
    uses = [block for block in raw if block.get("type") == "tool_use"]
    calls = [
        _call(number, use.get("id"), use.get("name"), use.get("input")) for number, use in enumerate(uses)
    ]
    reply = Reply(said or None, calls, body.get("stop_reason"), raw=raw)
    reply.error = _lost_call(reply)
    return reply


def _lost_call(reply: Reply) -> dict[str, Any] | None:
    """The text that announces a call is no answer, if the server could not parse the call itself."""
    is_lost = finishes.promises_calls(reply.finish_reason) and not reply.tool_calls
    return finishes.LOST_CALL if is_lost else None


def _call(number: int, call_id: str | None, name: str | None, arguments: Any) -> dict[str, Any]:
    """Some compatible servers leave the id out."""
    return {"id": call_id or f"call_{number}", "name": name or "unnamed", "arguments": arguments}
