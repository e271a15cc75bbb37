"""What a model was sent and what it answered, in each of the ways that spans spell it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import as_name, as_object, as_objects, as_text, decoded, indexed
from firstcause.projections import providers
from firstcause.projections.providers.sent import SentCall, SentResult

_ROLES = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: Any


@dataclass(frozen=True)
class Message:
    role: str
    content: Any = None
    calls: list[Call] = field(default_factory=list)
    answers: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None


def history_of(span: Span) -> list[Message]:
    attributes = _with_event_attributes(span)
    request = as_object(attributes.get("gcp.vertex.agent.llm_request"))
    instructions = attributes.get("gen_ai.system_instructions")
    history = (
        _messages(attributes.get("gen_ai.input.messages"), "user")
        or _flattened(attributes, "llm.input_messages", "user")
        or _flattened(attributes, "gen_ai.prompt", "user")
        or _messages(attributes.get("gen_ai.prompt"), "user")
        or _from_events(span)
        or _messages(request.get("contents"), "user")
    )
    if not history and (prompt := span.first("llm.prompts.0.prompt.text", "llm.prompts")):
        history = list(_message({"content": prompt}, "user"))
    if any(message.role == "system" for message in history) and not instructions:
        return history
    instructions = instructions or as_object(request.get("config")).get("system_instruction")
    parts = as_objects(instructions) or as_objects(as_object(instructions).get("parts"))
    system = _message({"content": parts or instructions}, "system") if instructions else ()
    return [*(message for message in system if message not in history), *history]


def answer_of(span: Span) -> Message | None:
    """The first choice, or None if the span does not hold the model's answer."""
    attributes = _with_event_attributes(span)
    response = as_object(attributes.get("gcp.vertex.agent.llm_response"))
    choices = [
        {**fields, **as_object(fields.get("message"))}
        for name, fields in _message_events(span)
        if name == "gen_ai.choice"
    ]
    answers = (
        _messages(attributes.get("gen_ai.output.messages"), "assistant")
        or _flattened(attributes, "llm.output_messages", "assistant")
        or _flattened(attributes, "gen_ai.completion", "assistant")
        or _messages(attributes.get("gen_ai.completion"), "assistant")
        or _messages(choices, "assistant")
        or _messages([response.get("content")], "assistant")
        or _messages(span.first("llm.choices.0.completion.text"), "assistant")
    )
    return next((answer for answer in answers if answer.role != "tool"), None)


def _with_event_attributes(span: Span) -> dict[str, Any]:
    """Some releases of the conventions put the content attributes on an event of the span."""
    carriers = (
        "gen_ai.content.prompt",
        "gen_ai.content.completion",
        "gen_ai.client.inference.operation.details",
    )
    carried = {k: v for event in span.events if event.name in carriers for k, v in event.attributes.items()}
    return carried | span.attributes


def _message_events(span: Span) -> Iterator[tuple[Any, dict[str, Any]]]:
    for event in span.events:
        yield event.name, event.attributes | as_object(event.attributes.get("gen_ai.event.content"))
    for fields in as_objects(span.attributes.get("events")):
        yield str(fields.get("event.name")), fields


def _from_events(span: Span) -> list[Message]:
    return [
        message
        for name, fields in _message_events(span)
        if name in _MESSAGE_EVENTS
        for message in _message(fields, _MESSAGE_EVENTS[name])
    ]


def _messages(value: Any, role: str) -> list[Message]:
    value = decoded(value)
    if isinstance(value, str):
        # A plain prompt, or JSON that the SDK's limit on an attribute's length cut short.
        return [Message(role, value)] if value else []
    items = as_objects([value] if isinstance(value, dict) else value)
    return [message for item in items for message in _message(item, role)]


def _flattened(attributes: dict[str, Any], prefix: str, role: str) -> list[Message]:
    messages: list[Message] = []
    for item in indexed(attributes, prefix):
        fields = _without(item, "message.")
        fields["tool_calls"] = [
            _without(_without(call, "tool_call."), "function.") for call in indexed(fields, "tool_calls")
        ]
        parts = [_without(part, "message_content.") for part in indexed(fields, "contents")]
        messages += _message(fields | ({"parts": parts} if parts else {}), role)
    return messages


def _without(fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in fields.items()}


def _message(fields: dict[str, Any], default_role: str) -> Iterator[Message]:
    """One message, preceded by a message for each tool result among its parts."""
    role = _ROLES.get(str(fields.get("role") or default_role).lower(), "user")
    content = fields.get("content")
    parts = as_objects(fields.get("parts")) or (_parts_in(content) if role != "tool" else [])
    calls = [_call(_listed_call(call)) for call in as_objects(fields.get("tool_calls"))]
    shown: list[dict[str, Any]] = []
    thoughts, results = [], []
    for part in parts:
        match part:
            case {"type": "tool_call"}:
                calls.append(_call(_conventional_call(part)))
            case {"type": "tool_call_response"}:
                results.append(_result(_conventional_result(part)))
            case _ if call := providers.call_in(part):
                calls.append(_call(call))
            case _ if result := providers.result_in(part):
                results.append(_result(result))
            case {"type": "reasoning" | "thinking"} | {"thought": True}:
                thoughts.append(as_text(_first(part, "content", "thinking", "text")) or "")
            case {"type": "text"} | {"text": str()}:
                shown.append({"type": "text", "text": as_text(_first(part, "text", "content")) or ""})
            case {"image.image.url": url} | {"type": "uri", "modality": "image", "uri": url}:
                shown.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                shown.append(part)
    yield from results
    if parts:
        content = shown
        if all(part.get("type") == "text" for part in shown):
            content = "\n".join(part["text"] for part in shown if part["text"]) or None
    if results and not (shown or calls):
        return
    yield Message(
        role,
        content,
        calls,
        answers=as_name(_first(fields, "tool_call_id", "id")) if role == "tool" else None,
        reasoning="\n".join(thoughts) or None,
        finish_reason=as_name(fields.get("finish_reason")),
    )


def _parts_in(content: Any) -> list[dict[str, Any]]:
    """Content that is a list of typed parts. A user's own JSON stays text."""
    parts = as_objects(content)
    kinds = ("text", "image_url", "tool_use", "tool_result", "thinking")
    typed = any(part.get("type") in kinds for part in parts)
    return parts if typed or isinstance(content, list) else []


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _listed_call(fields: dict[str, Any]) -> SentCall:
    """An item of `tool_calls`: a provider's own, or one whose function was flattened or written as JSON."""
    return providers.call_in(fields) or _conventional_call(as_object(fields.get("function")) | fields)


def _conventional_call(fields: dict[str, Any]) -> SentCall:
    return SentCall(fields.get("id"), fields.get("name"), _first(fields, "arguments", "args", "input"))


def _conventional_result(fields: dict[str, Any]) -> SentResult:
    return SentResult(_first(fields, "id", "tool_use_id"), _first(fields, "response", "result", "content"))


def _call(sent: SentCall) -> Call:
    return Call(as_name(sent.id), as_name(sent.name) or "unknown", decoded(sent.arguments))


def _result(sent: SentResult) -> Message:
    return Message("tool", sent.content, answers=as_name(sent.call_id))
