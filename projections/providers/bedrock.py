"""Amazon Bedrock's Converse. It is rendered with base64, as its REST API has it. Its SDK takes bytes."""

import base64
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from firstcause.projections.providers import finishes
from firstcause.projections.providers.calls import CallIds, arguments_object, in_order_sent, plain_name
from firstcause.projections.providers.deltas import joined, merge, parsed_input
from firstcause.projections.providers.history import Call, Message, Reply
from firstcause.projections.providers.parts import (
    AFTER_RESULTS,
    BEDROCK_FORMATS,
    EMPTY_MESSAGE,
    OPENING_MESSAGE,
    Attachment,
    Part,
    Text,
    as_text,
    base64_of,
    parts_of,
    parts_of_result,
)
from firstcause.projections.providers.provider import (
    Outputs,
    Provider,
    Rendering,
    ReplyFields,
    Stream,
    Tokens,
    logged_calls,
    tokens,
)
from firstcause.projections.providers.raw import Block, said_in, with_calls
from firstcause.projections.providers.sent import (
    Fit,
    HistoryWriter,
    SentCall,
    SentHistory,
    SentResult,
    add_plain_message,
    in_message,
    require_object,
)

_EMPTY_RESULT = "(empty result)"
_ATTACHED_BELOW = "(see the attachment below)"
_DOCUMENT_FOLLOWS = "(see the attached document)"
_NO_TOOL = {
    "name": "no_tool",
    "description": "No tool is available. Do not call this.",
    "parameters": {"type": "object", "properties": {}},
}
_MAX_ID_LENGTH = 64
_MAX_DOCUMENT_NAME_LENGTH = 180
_OUTPUT_KEYS = frozenset({"toolUse", "toolResult", "reasoningContent", "citationsContent", "image"})
_BLOCK_KEYS = _OUTPUT_KEYS | {"text", "document", "video", "audio", "guardContent", "cachePoint"}
_EVENTS = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop", "metadata"}
)
_BYTES_KEYS = ("bytes", "redactedContent")
_USERS_OWN_KEYS = ("input", "json")
_FORMATS = {media_type: name for name, media_type in BEDROCK_FORMATS.items()}
_NOT_IN_A_DOCUMENTS_NAME = re.compile(r"[^a-zA-Z0-9()\[\]-]+")


def _with_bytes_as(spelt: Callable[[Any], Any], value: Any) -> Any:
    """A copy in which each field of bytes has gone through `spelt`."""
    if isinstance(value, list):
        return [_with_bytes_as(spelt, item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = dict(value)
    for name, item in value.items():
        if name in _BYTES_KEYS:
            copy[name] = spelt(item)
        elif name not in _USERS_OWN_KEYS:
            copy[name] = _with_bytes_as(spelt, item)
    return copy


def _as_json(value: Any) -> Any:
    return _with_bytes_as(base64_of, value)


def _is_sendable(block: Block) -> bool:
    """The API refuses blank text, and reasoning that has no signature."""
    match block:
        case {"text": text}:
            return bool(str(text or "").strip())
        case {"reasoningContent": {"reasoningText": dict(reasoning)}}:
            return bool(reasoning.get("signature"))
    return bool(block)


def _call_in(block: Block) -> SentCall | None:
    """The provider answers a `server_tool_use` itself."""
    match block:
        case {"toolUse": dict(call)} if call.get("type") != "server_tool_use":
            return SentCall(call.get("toolUseId"), call.get("name"), call.get("input"))
    return None


def _call_id_in(block: Block) -> str | None:
    call = _call_in(block)
    return str(call.id or "") if call else None


class Turns(Rendering):
    """They alternate, beginning with the user's. In an imported run, a result's `raw` is its block."""

    def __init__(self, outputs: Outputs, as_sent: bool, dialect: str | None) -> None:
        super().__init__(outputs, as_sent, dialect)
        self._ids = CallIds(_MAX_ID_LENGTH, plain=True)
        self._document_names: set[str] = set()
        self._system: list[Block] = []

    def add(self, turn: Message | Reply) -> None:
        if isinstance(turn, Reply):
            self._add_step(turn)
        elif turn.role == "user":
            blocks = self._blocks(parts_of(turn.content)) or [{"text": EMPTY_MESSAGE}]
            # The API takes no document without text beside it.
            if any("document" in block for block in blocks) and not any("text" in block for block in blocks):
                blocks.insert(0, {"text": _DOCUMENT_FOLLOWS})
            self._say("user", blocks)
        else:
            self._system += self._blocks([_for_system(part) for part in parts_of(turn.content)])

    def fields(self, items: list[Block]) -> dict[str, Any]:
        return ({"system": self._system} if self._system else {}) | {"messages": items}

    def _say(self, role: str, blocks: list[Block]) -> None:
        if not blocks:
            return
        if not self.items and role == "assistant":
            self.items.append({"role": "user", "content": [{"text": OPENING_MESSAGE}]})
        if self.items and self.items[-1]["role"] == role:
            self.items[-1]["content"] += blocks
        else:
            self.items.append({"role": role, "content": blocks})

    def _blocks(self, parts: list[Part]) -> list[Block]:
        return list(filter(_is_sendable, map(self._block, parts)))

    def _block(self, part: Part) -> Block:
        if isinstance(part, Text):
            return {"text": part.text}
        block: Block = _as_json(part.original) if part.format == "bedrock" else _attached(part)
        if "document" in block:
            block["document"]["name"] = self._document_name(block["document"].get("name"))
        return block

    def _document_name(self, wanted: Any) -> str:
        """No two documents of a request may have the same."""
        plain = _NOT_IN_A_DOCUMENTS_NAME.sub(" ", str(wanted or ""))[:_MAX_DOCUMENT_NAME_LENGTH].strip()
        name = plain or "document"
        while name in self._document_names:
            name += f" ({len(self._document_names) + 1})"
        self._document_names.add(name)
        return name

    def _add_step(self, reply: Reply) -> None:
        own = list(filter(_is_sendable, _as_json(self.outputs.own_blocks(reply, "bedrock"))))
        if not any(map(said_in, own)) and (text := self.outputs.spoken(reply)).strip():
            own.insert(sum("reasoningContent" in block for block in own), {"text": text})
        blocks, answered = [], []
        for block, call in with_calls(own, reply.calls, _call_id_in):
            if call is not None:
                call_id = self._ids.take(call.id)
                answered.append((call, call_id))
                made = {"toolUseId": call_id, "name": plain_name(call), "input": arguments_object(call)}
                if block and isinstance(block["toolUse"].get("input"), dict):
                    made["input"] = block["toolUse"]["input"]
                block = {"toolUse": made}
            assert block is not None
            blocks.append(block)
        self._say("assistant", blocks)
        in_order = in_order_sent(answered) if self.as_sent else answered
        self._say("user", [{"toolResult": self._result(call, call_id)} for call, call_id in in_order])

    def _result(self, call: Call, call_id: str) -> Block:
        match call.answer.raw:
            case {"toolResult": dict(sent)} if self.as_sent:
                return {**_as_json(sent), "toolUseId": call_id}
        parts = parts_of_result(call.answer.content) or [Text(as_text(call.answer.content))]
        result = {"toolUseId": call_id, "content": self._blocks(parts) or [{"text": _EMPTY_RESULT}]}
        return result | {"status": "error"} if call.answer.is_error else result


def _for_system(part: Part) -> Part:
    if isinstance(part, Text) or part.original.keys() & {"cachePoint", "guardContent"}:
        return part
    return Text(part.note)


def _attached(part: Attachment) -> Block:
    name = _FORMATS.get(part.media_type)
    if not (name and part.data) or part.media_type.startswith("text/"):
        return {"text": part.note}
    body = {"format": name, "source": {"bytes": part.data}}
    if part.is_image:
        return {"image": body}
    return {"document": body | {"name": (part.name or "").removesuffix(f".{name}")}}


class Events(Stream):
    """Text and reasoning begin with their first piece. The usage comes after `messageStop`."""

    def __init__(self) -> None:
        self._body: Block = {}
        self._blocks: dict[Any, Block] = {}

    def add(self, chunk: Mapping[str, Any]) -> str:
        match chunk:
            case {"contentBlockStart": {"start": start} as event}:
                merge(self._blocks.setdefault(event.get("contentBlockIndex"), {}), start)
            case {"contentBlockDelta": {"delta": delta} as event}:
                merge(self._blocks.setdefault(event.get("contentBlockIndex"), {}), _mergeable(delta))
                return str(delta.get("text") or "")
            case {"messageStop": stop}:
                self._body |= stop
                self.is_complete = bool(stop.get("stopReason"))
            case {"metadata": metadata}:
                self._body |= metadata
        return ""

    def response(self) -> Block:
        content = [_gathered(joined(block)) for block in self._blocks.values()]
        return self._body | {"output": {"message": {"role": "assistant", "content": content}}}


def _mergeable(delta: Block) -> Block:
    match delta:
        case {"citation": citation}:
            return {"citations": [citation]}
        case {"toolResult": content}:
            return {"toolResult": {"content": content}}
    return delta


def _gathered(block: Block) -> Block:
    """The block as a whole response has it."""
    match block:
        case {"toolUse": call}:
            return {"toolUse": call | {"input": parsed_input(call.get("input") or "{}")}}
        case {"reasoningContent": reasoning} if "redactedContent" not in reasoning:
            return {"reasoningContent": {"reasoningText": {"text": ""} | reasoning}}
        case {"citations": citations}:
            return {
                "citationsContent": {"content": [{"text": block.get("text", "")}], "citations": citations}
            }
    return block


class Converse(Provider):
    format = "bedrock"
    sdk_modules = MappingProxyType({"botocore.client": "aws", "aiobotocore.client": "aws"})
    sdk_method = "converse"
    model_field = "modelId"
    history_field = "messages"
    rendering = Turns
    stream = Events

    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        return [{"toolSpec": _specification(**tool)} for tool in tools]

    def tools_in(self, params: Mapping[str, Any]) -> list[Any]:
        return super().tools_in(params) + super().tools_in(params.get("toolConfig") or {})

    def names_in(self, tool: Block) -> list[Any]:
        return [tool.get("toolSpec", {}).get("name")]

    def request(self, fields: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
        """The API takes no history with calls unless the request declares a tool."""
        request = {name: value for name, value in self.with_bytes(fields).items() if name != "tools"}
        if not tools and any("toolUse" in block for each in fields["messages"] for block in each["content"]):
            tools = self.tool_schemas([_NO_TOOL])
        if tools:
            request["toolConfig"] = (fields.get("toolConfig") or {}) | {"tools": tools}
        return request

    def dialect_of(self, model: str, vendor: str | None) -> str | None:
        """Anthropic's is the usual one: the ARN of a profile or a deployment does not tell the maker."""
        name = model.rpartition("/")[2]
        if "." not in name or "anthropic." in name:
            return None
        return "nova" if "amazon.nova" in name else "other"

    def in_dialect(self, dialect: str | None, request: dict[str, Any]) -> dict[str, Any]:
        messages = request["messages"]
        if dialect is None:
            return request | {"messages": _results_apart(messages, ("text", "image"))}
        is_nova = dialect == "nova"
        messages = [_for_other_makers(each, takes_status=is_nova) for each in messages]
        if not is_nova:
            messages = _results_apart(list(map(_attachments_after_results, messages)), ())
        return request | {"messages": messages}

    def with_bytes(self, transcript: dict[str, Any]) -> dict[str, Any]:
        return transcript | {"messages": _with_bytes_as(_decoded, transcript["messages"])}

    def with_base64(self, transcript: dict[str, Any]) -> dict[str, Any]:
        return transcript | {"messages": _as_json(transcript["messages"])}

    def stream_in(self, response: Mapping[str, Any]) -> tuple[Any, str | None] | None:
        return (response["stream"], _request_id_in(response)) if "stream" in response else None

    def is_chunk(self, chunk: Mapping[str, Any]) -> bool:
        return len(chunk) == 1 and not _EVENTS.isdisjoint(chunk)

    def read_reply(self, response: Mapping[str, Any]) -> ReplyFields | None:
        content = self.output_in(dict(response))
        if content is None:
            return None
        blocks, finish = _as_json(content), response.get("stopReason")
        calls = logged_calls([self.call_in(block) for block in blocks])
        return {
            "content": "".join(map(said_in, blocks)) or None,
            "tool_calls": calls,
            "finish_reason": finish,
            "raw": blocks,
            "usage": response.get("usage"),
            "request_id": _request_id_in(response),
            "error": finishes.lost_call(finish, calls),
        }

    usage_names = frozenset({"inputTokens", "outputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"})

    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        details = usage.get("cacheDetails")
        for_an_hour = sum(
            tokens(each, "inputTokens")
            for each in (details if isinstance(details, list) else ())
            if isinstance(each, dict) and each.get("ttl") == "1h"
        )
        counted = Tokens(
            tokens(usage, "inputTokens"),
            tokens(usage, "outputTokens"),
            tokens(usage, "cacheReadInputTokens"),
            tokens(usage, "cacheWriteInputTokens"),
            for_an_hour,
        )
        return counted.with_cache_in_input(tokens(usage, "totalTokens"))

    def output_in(self, holder: Block) -> Any:
        match holder:
            case {"output": {"message": {"content": list(blocks)}}}:
                return blocks
        return None

    def wrote(self, block: Block) -> bool:
        """A list of nothing but text is taken for Gemini's, which looks the same."""
        return "type" not in block and not _OUTPUT_KEYS.isdisjoint(block)

    def call_in(self, block: Block) -> SentCall | None:
        return _call_in(block)

    def result_in(self, block: Block) -> SentResult | None:
        match block:
            case {"toolResult": dict(result)}:
                content = _result_content(result.get("content"))
                return SentResult(result.get("toolUseId"), content, result.get("status") == "error")
        return None

    def is_message(self, item: Block) -> bool:
        content = item.get("content")
        return "role" in item and isinstance(content, list) and any(map(_is_block, content))

    def fit(self, history: SentHistory) -> Fit:
        """Its blocks have no `type`, unlike the parts of a chat message."""
        is_all_blocks = history.parts and all(map(_is_block, history.parts))
        return Fit.CERTAIN if is_all_blocks or any(map(self.wrote, history.parts)) else Fit.NONE

    def read_history(self, messages: list[Any], writer: HistoryWriter) -> None:
        for number, message in enumerate(messages, 1):
            with in_message(number):
                self._read_message(require_object(message, "it"), writer)

    def _read_message(self, message: Block, writer: HistoryWriter) -> None:
        content = message.get("content")
        blocks = [require_object(block, "a block") for block in content] if isinstance(content, list) else []
        results = [(result, block) for block in blocks if (result := self.result_in(block))]
        if message.get("role") == "assistant":
            writer.add_reply(message, list(filter(None, map(self.call_in, blocks))))
        elif results and message.get("role") == "user":
            for result, block in results:
                writer.add_result(result, block)
            if rest := [block for block in blocks if block.keys().isdisjoint(("toolResult", "cachePoint"))]:
                writer.add_message("user", rest, None)
        else:
            add_plain_message(message, writer, "assistant")


def _decoded(data: str | None) -> bytes:
    """What is no base64 stays as it was written, so that the rest of the history can still be read."""
    try:
        return base64.b64decode(f"{data or ''}==")
    except ValueError:
        return str(data).encode()


def _request_id_in(response: Mapping[str, Any]) -> Any:
    return response.get("ResponseMetadata", {}).get("RequestId")


def _for_other_makers(message: Block, takes_status: bool) -> Block:
    """Only Claude takes reasoning back, and only Claude and Nova take a result's status."""
    blocks: list[Block] = []
    for block in message["content"]:
        if "toolResult" in block and not takes_status:
            blocks.append({"toolResult": {k: v for k, v in block["toolResult"].items() if k != "status"}})
        elif "reasoningContent" not in block:
            blocks.append(block)
    return message | {"content": blocks or [{"text": EMPTY_MESSAGE}]}


def _attachments_after_results(message: Block) -> Block:
    """Pixtral, Qwen and Kimi take an image in a user's message, and refuse one in a result."""
    blocks: list[Block] = []
    attached: list[Block] = []
    for block in message["content"]:
        content = block.get("toolResult", {}).get("content", ())
        if files := [each for each in content if not each.keys().isdisjoint(("image", "document"))]:
            rest = [each for each in content if each not in files] or [{"text": _ATTACHED_BELOW}]
            block = {"toolResult": block["toolResult"] | {"content": rest}}
            attached += [{"text": f"Attached to the result of {block['toolResult']['toolUseId']}:"}, *files]
        blocks.append(block)
    return message | {"content": blocks + attached}


def _results_apart(messages: list[Block], may_stay: tuple[str, ...]) -> list[Block]:
    """Most models refuse a turn that has other blocks beside its results, except of the kinds given."""
    taken: list[Block] = []
    for message in messages:
        results = [block for block in message["content"] if "toolResult" in block]
        rest = [block for block in message["content"] if "toolResult" not in block]
        if results and any(block.keys().isdisjoint((*may_stay, "cachePoint")) for block in rest):
            between = {"role": "assistant", "content": [{"text": AFTER_RESULTS}]}
            taken += [message | {"content": results}, between, message | {"content": rest}]
        else:
            taken.append(message)
    return taken


def _specification(name: str, parameters: Block, description: str = "") -> Block:
    described = {"description": description} if description else {}
    return {"name": name, **described, "inputSchema": {"json": parameters}}


def _is_block(block: Any) -> bool:
    return isinstance(block, dict) and "type" not in block and not _BLOCK_KEYS.isdisjoint(block)


def _result_content(content: Any) -> Any:
    """What the tool returned, in a form that any provider can be given."""
    match content:
        case [{"text": value}] | [{"json": value}]:
            return value
        case list():
            return [_result_part(block) for block in content]
    return content


def _result_part(block: Any) -> Any:
    match block:
        case {"text": value} | {"json": value}:
            return {"type": "text", "text": as_text(value)}
    return block
