"""What a model was sent and what it answered, in each of the ways that spans spell it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any

from firstcause.api.importers.otlp.payloads import reply_in, request_items_in
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import (
    as_count,
    as_name,
    as_object,
    as_objects,
    as_text,
    before_the_cut,
    decoded,
    indexed,
    is_cut_list,
)
from firstcause.projections import providers
from firstcause.projections.providers.sent import SentCall, SentResult, is_flagged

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
# Anthropic and OpenAI give the calls that they run themselves ids or names of their own.
_HOSTED_ID = re.compile(r"(?:srvtoolu|mcptoolu)_|(?:ws|fs|ci|ig|mcp)_[0-9a-f]{20}")
_HOSTED_PARTS = ("_tool_use", "_tool_result", "_call", "server_tool_call_response")
_GOOGLE = ("google", "gemini", "vertex_ai", "gcp.gemini", "gcp.gen_ai", "gcp.vertex_ai")
_HOSTED_NAMES = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: Any
    is_hosted: bool = False


@dataclass(frozen=True)
class Message:
    role: str
    content: Any = None
    calls: list[Call] = field(default_factory=list)
    answers: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    tool: str | None = None  # whose result it is, for a provider that gives calls no ids
    has_failed: bool = False
    raw: Any = None


def history_of(span: Span) -> list[Message]:
    attributes = _with_event_attributes(span)
    request = as_object(attributes.get("gcp.vertex.agent.llm_request"))
    instructions = attributes.get("gen_ai.system_instructions")
    # Where attributes were dropped, a message that has lost its role may be anybody's.
    unnamed = None if span.dropped_attributes else "user"
    history = _in_turns(
        _messages(attributes.get("gen_ai.input.messages"), "user")
        or _messages(attributes.get("ai.prompt.messages"), "user")
        or (span.dropped_attributes and _sent(span))
        or _flattened(attributes, "llm.input_messages", unnamed)
        or _flattened(attributes, "gen_ai.prompt", unnamed)
        or _messages(attributes.get("gen_ai.prompt"), "user")
        or _from_events(span)
        or _messages(request.get("contents"), "user")
    )
    if not history and (prompt := span.first("llm.prompts.0.prompt.text", "llm.prompts")):
        history = list(_message({"content": prompt}, "user"))
    if span.dropped_attributes and not any(message.role == "system" for message in history):
        history = [
            m for m in _flattened(attributes, "llm.input_messages", None) if m.role == "system"
        ] + history
    if any(message.role == "system" for message in history) and not instructions:
        return history
    instructions = instructions or as_object(request.get("config")).get("system_instruction")
    if is_cut_list(instructions):
        instructions = None
    parts = as_objects(instructions) or as_objects(as_object(instructions).get("parts"))
    system = _message({"content": parts or instructions}, "system") if instructions else ()
    return [*(message for message in system if message not in history), *history]


def _sent(span: Span) -> list[Message]:
    """Calls and results are items without a role in the Responses API, where other APIs have parts."""
    items = request_items_in(span)
    messages = [
        {"role": "assistant", "parts": [item]} if "type" in item and "role" not in item else item
        for item in items
    ]
    return _messages(messages, "user")


def results_of(span: Span, history: list[Message]) -> dict[int, Message]:
    """The tools' results since the model last spoke, each by a number that no other message has."""
    since_answer = list(takewhile(lambda each: each.role != "assistant", reversed(history)))[::-1]
    listed = {n: m for n, m in enumerate(since_answer, len(history) - len(since_answer)) if m.role == "tool"}
    sent = [
        m for m in takewhile(lambda each: each.role != "assistant", reversed(_sent(span))) if m.role == "tool"
    ]
    if sent and len(sent) >= len(listed):
        return dict(enumerate(reversed(sent), len(history)))
    if span.first("gen_ai.provider.name", "gen_ai.system", "llm.provider") in _GOOGLE:
        return {n: _as_gemini_reads(message) for n, message in listed.items()}
    return listed


def _as_gemini_reads(result: Message) -> Message:
    """Gemini's results are objects, whose keys tell an output from an error."""
    response = as_object(result.content)
    read = providers.result_in({"functionResponse": {"response": response}}) if response else None
    return (
        replace(result, content=read.content, has_failed=result.has_failed or read.is_flagged)
        if read
        else result
    )


def whole_answer_of(span: Span, answer: Message | None) -> Message | None:
    """The answer as the recorder would have it, if the span has the provider's own reply."""
    reply = reply_in(span)
    if not (reply and (reply.get("content") or reply.get("tool_calls"))):
        return answer
    calls = [_call(_conventional_call(call)) for call in reply.get("tool_calls") or ()]
    finish_reason = as_name(reply.get("finish_reason"))
    return Message(
        "assistant", reply.get("content"), calls, finish_reason=finish_reason, raw=reply.get("raw")
    )


def answer_of(span: Span) -> Message | None:
    """The first choice, as the next request will repeat it. None if the span's messages do not hold it."""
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
        or _messages(choices[:1], "assistant")
        or _vercel_answer(span)
        or _messages([response.get("content")], "assistant")
        or _messages(span.first("llm.choices.0.completion.text"), "assistant")
    )
    answers = [answer for answer in answers if answer.role != "tool"]
    if not answers:
        return None
    return answers[0] if _are_choices(span, answers) else _joined(answers)


def _are_choices(span: Span, answers: list[Message]) -> bool:
    """Or else they are the items of one answer, which the Responses API sends one by one."""
    asked = as_object(span.first("llm.invocation_parameters"))
    counts = (span.first("gen_ai.request.choice.count"), asked.get("n"), asked.get("candidate_count"))
    return any((as_count(count) or 0) > 1 for count in counts) or all(each.finish_reason for each in answers)


def _in_turns(messages: Iterable[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        items = list(group)
        turns += [_joined(items)] if role == "assistant" else items
    return turns


def _joined(items: list[Message]) -> Message:
    said = [item.content for item in items if item.content is not None]
    if all(isinstance(each, str) for each in said):
        content: Any = "\n".join(said) if said else None
    else:
        lists = (
            each if isinstance(each, list) else [{"type": "text", "text": as_text(each)}] for each in said
        )
        content = said[0] if len(said) == 1 else [part for parts in lists for part in parts]
    return Message(
        items[0].role,
        content,
        [call for item in items for call in item.calls],
        reasoning="\n".join(item.reasoning for item in items if item.reasoning) or None,
        finish_reason=items[-1].finish_reason,
    )


def _vercel_answer(span: Span) -> list[Message]:
    text, thought = span.first("ai.response.text", "ai.response.object"), span.first("ai.response.reasoning")
    parts = [{**call, "type": "tool-call"} for call in _objects(span.first("ai.response.toolCalls"))]
    parts += [{"type": kind, "text": said} for kind, said in (("text", text), ("reasoning", thought)) if said]
    return list(_message({"parts": parts}, "assistant")) if parts else []


def _objects(value: Any) -> list[dict[str, Any]]:
    return as_objects(before_the_cut(value) if is_cut_list(value) else value)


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
    value = before_the_cut(value) if is_cut_list(value) else decoded(value)
    if isinstance(value, str):
        return [Message(role, value)] if value else []
    items = as_objects([value] if isinstance(value, dict) else value)
    return [message for item in items for message in _message(item, role)]


def _flattened(attributes: dict[str, Any], prefix: str, role: str | None) -> list[Message]:
    """A message that names no role has `role`, or is left out if that is None."""
    messages: list[Message] = []
    for item in indexed(attributes, prefix):
        fields = _without(item, "message.")
        parts = [_without(part, "message_content.") for part in indexed(fields, "contents")]
        # Anthropic's calls are in both lists.
        calls = indexed(fields, "tool_calls") or [part for part in parts if part.get("type") == "tool_use"]
        if "function_call_name" in fields:
            calls = [
                {
                    "name": fields["function_call_name"],
                    "arguments": fields.get("function_call_arguments_json"),
                }
            ]
        fields["tool_calls"] = [_without(_without(call, "tool_call."), "function.") for call in calls]
        parts = [part for part in parts if part.get("type") != "tool_use"]
        if speaker := fields.get("role") or ("tool" if "tool_call_id" in fields else role):
            messages += _message(fields | ({"parts": parts} if parts else {}), speaker)
    return messages


def _without(fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in fields.items()}


def _message(fields: dict[str, Any], default_role: str) -> Iterator[Message]:
    """One message, preceded by a message for each tool result among its parts."""
    role = _ROLES.get(str(fields.get("role") or default_role).lower(), "user")
    content = fields.get("content")
    parts = as_objects(fields.get("parts")) or _parts_in(content, role)
    calls = [_call(_listed_call(call)) for call in as_objects(fields.get("tool_calls"))]
    shown: list[dict[str, Any]] = []
    thoughts, results = [], []
    for part in parts:
        match part:
            case {"type": "tool_call" | "tool-call" | "server_tool_call"}:
                is_hosted = part["type"] == "server_tool_call" or True in (
                    part.get("providerExecuted"),
                    part.get("builtin"),
                )
                calls.append(_call(_conventional_call(part), is_hosted=is_hosted))
            case {"type": "tool_call_response" | "tool-result"}:
                results.append(_result(_conventional_result(part), part))
            case _ if call := providers.call_in(part):
                calls.append(_call(call))
            case _ if result := providers.result_in(part):
                results.append(_result(result, part))
            case {"type": str(kind)} if role == "assistant" and kind.endswith(_HOSTED_PARTS):
                pass
            case {"type": "reasoning" | "thinking"} | {"thought": True} | {"reasoningContent": _}:
                thoughts.append(as_text(_first(part, "content", "thinking", "text")) or "")
            case {"type": "text"} | {"text": str()}:
                shown.append({"type": "text", "text": as_text(_first(part, "text", "content")) or ""})
            case {"image.image.url": url} | {"type": "uri", "modality": "image", "uri": url}:
                shown.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                shown.append(part)
    # A call that is answered within its own message was run by the provider.
    hosted = {call.id for call in calls if call.id} & {result.answers for result in results}
    calls = [replace(call, is_hosted=True) if call.id in hosted else call for call in calls]
    yield from (result for result in results if result.answers not in hosted)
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
        tool=as_name(fields.get("name")) if role == "tool" else None,
    )


def _parts_in(content: Any, role: str) -> list[dict[str, Any]]:
    """Content that is a list of typed parts. A user's own JSON stays text, and a tool's stays its result."""
    parts = as_objects(content)
    if role == "tool":
        return [part for part in parts if part.get("type") == "tool-result"]
    kinds = ("text", "image_url", "tool_use", "tool_result", "thinking")
    typed = any(part.get("type") in kinds for part in parts)
    return parts if typed or isinstance(content, list) else []


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _listed_call(fields: dict[str, Any]) -> SentCall:
    """An item of `tool_calls`: a provider's own, or one whose function was flattened or written as JSON."""
    return providers.call_in(fields) or _conventional_call(as_object(fields.get("function")) | fields)


def _conventional_call(fields: dict[str, Any]) -> SentCall:
    call_id, name = _first(fields, "id", "toolCallId"), _first(fields, "name", "toolName")
    return SentCall(call_id, name, _first(fields, "arguments", "args", "input"))


def _conventional_result(fields: dict[str, Any]) -> SentResult:
    call_id = _first(fields, "id", "tool_use_id", "toolCallId")
    match fields:
        case {"output": {"type": str(kind)} as output}:  # of the Vercel AI SDK
            has_failed = kind.startswith("error") or kind == "execution-denied"
            return SentResult(call_id, _first(output, "value", "reason"), has_failed)
    return SentResult(call_id, _first(fields, "response", "result", "content"), is_flagged(fields))


def _call(sent: SentCall, *, is_hosted: bool = False) -> Call:
    call_id, name = as_name(sent.id), as_name(sent.name) or "unknown"
    is_hosted = is_hosted or name in _HOSTED_NAMES or bool(_HOSTED_ID.match(call_id or ""))
    return Call(call_id, name, decoded(sent.arguments), is_hosted)


def _result(sent: SentResult, part: dict[str, Any]) -> Message:
    tool = (as_object(_first(part, "functionResponse", "function_response")) or part).get("name")
    return Message(
        "tool", sent.content, answers=as_name(sent.call_id), tool=as_name(tool), has_failed=sent.is_flagged
    )
