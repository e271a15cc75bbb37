"""Anthropic's Messages: a system prompt, and turns that alternate, beginning with the user's."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from firstcause.projections.providers import finishes
from firstcause.projections.providers.calls import (
    CallIds,
    arguments_object,
    in_order_sent,
    with_accepted_name,
)
from firstcause.projections.providers.deltas import joined, merge, parsed_input
from firstcause.projections.providers.history import Call, Message, Reply
from firstcause.projections.providers.parts import (
    EMPTY_MESSAGE,
    IMAGE_TYPES,
    OPENING_MESSAGE,
    PDF,
    Part,
    Text,
    as_text,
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
    with_usual_fields,
)
from firstcause.projections.providers.raw import Block, renamed, with_calls, without_helper_fields
from firstcause.projections.providers.sent import (
    Fit,
    HistoryWriter,
    SentCall,
    SentHistory,
    SentResult,
    add_plain_message,
    in_message,
    is_flagged,
    require_object,
)

_MAX_ID_LENGTH = 256
_OUTPUT_TYPES = ("text", "thinking", "redacted_thinking", "container_upload", "mcp_tool_listing")
_OUTPUT_ENDINGS = ("tool_use", "tool_result")
_TELLING_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")


def _system(contents: list[Any]) -> str | list[Block]:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(content for content in contents if content.strip())
    parts = [part for content in contents for part in parts_of(content)]
    return _blocks([part if isinstance(part, Text) else Text(part.note) for part in parts])


def _content(message: Message) -> str | list[Block]:
    if isinstance(message.content, str) and message.content.strip():
        return message.content
    return _blocks(parts_of(message.content)) or EMPTY_MESSAGE


def _blocks(parts: list[Part]) -> list[Block]:
    return [block for block in map(_block, parts) if _is_sendable(block)]


def _block(part: Part) -> Block:
    if isinstance(part, Text):
        cached = {"cache_control": part.cache_control} if part.cache_control else {}
        return {"type": "text", "text": part.text, **cached}
    if part.format == "anthropic":
        return part.original
    kind = "image" if part.is_image else "document"
    if part.data and part.media_type in (*IMAGE_TYPES, PDF):
        return {"type": kind, "source": {"type": "base64", "media_type": part.media_type, "data": part.data}}
    if part.url and (part.is_image or part.media_type == PDF):
        return {"type": kind, "source": {"type": "url", "url": part.url}}
    return {"type": "text", "text": part.note}


def _is_sendable(block: Block) -> bool:
    """The API refuses blank text, and thinking that was cut off before its signature."""
    return _is_signed(block) and (block.get("type") != "text" or bool(str(block.get("text") or "").strip()))


def _is_signed(block: Block) -> bool:
    return block.get("type") != "thinking" or bool(block.get("signature"))


def _call_id_in(block: Block) -> str | None:
    return str(block.get("id") or "") if block.get("type") == "tool_use" else None


def _result(call: Call, call_id: str) -> Block:
    parts = parts_of_result(call.answer.content)
    content = (_blocks(parts) or "") if parts else as_text(call.answer.content)
    if not call.answer.is_error:
        return {"type": "tool_result", "tool_use_id": call_id, "content": content}
    return {"type": "tool_result", "tool_use_id": call_id, "content": content or "Error", "is_error": True}


def _as_blocks(content: Any) -> list[Block]:
    return list(content) if isinstance(content, list) else _blocks(parts_of(content))


class Turns(Rendering):
    """In an imported run, a piece that opened a message has that message as its `raw`, cut to its own
    blocks. A piece that went on in the same message has just the list of its blocks.
    """

    def __init__(self, outputs: Outputs, as_sent: bool, dialect: str | None) -> None:
        super().__init__(outputs, as_sent, dialect)
        self.system: list[Any] = []
        self.ids = CallIds(_MAX_ID_LENGTH, plain=True)
        self.grown: list[Block] = []  # a list of our own, which may grow in place

    def add(self, turn: Message | Reply) -> None:
        if isinstance(turn, Reply):
            self._add_step(turn)
        elif self.as_sent and turn.raw is not None:
            self._add_as_sent(turn.raw)
        elif turn.role == "system":
            self.system.append(turn.content)
        else:
            self._say("user", _content(turn))

    def fields(self, items: list[Block]) -> dict[str, Any]:
        prompt = self.system[0] if self.as_sent and len(self.system) == 1 else _system(self.system) or None
        return {"messages": items} if prompt is None else {"system": prompt, "messages": items}

    def _say(self, role: str, content: str | list[Block]) -> None:
        last = self.items[-1] if self.items else None
        if last is None and role == "assistant":
            self.items.append({"role": "user", "content": OPENING_MESSAGE})
        if last is None or last["role"] != role:
            self.items.append({"role": role, "content": content})
            return
        if last.get("content") is not self.grown:
            self.grown = last["content"] = _as_blocks(last.get("content"))
        self.grown += _as_blocks(content)

    def _add_as_sent(self, raw: Block | list[Block]) -> None:
        if isinstance(raw, list):
            self._say("user", raw)
        else:
            self.items.append(dict(raw))

    def _add_step(self, reply: Reply) -> None:
        sent = reply.raw if self.as_sent and isinstance(reply.raw, dict) else None
        if sent and not isinstance(sent.get("content"), list):
            self._add_as_sent(sent)
            return
        if sent:
            own = list(filter(_is_signed, sent["content"]))
        else:
            own = list(filter(_is_sendable, self.outputs.own_blocks(reply, "anthropic")))
            if (
                not any(block.get("type") == "text" for block in own)
                and (text := self.outputs.spoken(reply)).strip()
            ):
                if not own and not reply.calls:
                    self._say("assistant", text)
                    return
                first_call = next(
                    (n for n, block in enumerate(own) if _call_id_in(block) is not None), len(own)
                )
                own.insert(first_call, {"type": "text", "text": text})

        blocks, answered = self._with_ids(own, reply.calls)
        if sent and (blocks or not sent["content"]):
            self._add_as_sent({**sent, "content": blocks})
        elif blocks:
            self._say("assistant", blocks)
        for call, call_id in in_order_sent(answered) if sent else answered:
            raw = call.answer.raw if sent else None
            if raw is None:
                self._say("user", [_result(call, call_id)])
            elif isinstance(raw, list):
                self._say("user", [{**raw[0], "tool_use_id": call_id}])
            else:
                self._add_as_sent({**raw, "content": [{**raw["content"][0], "tool_use_id": call_id}]})

    def _with_ids(self, own: list[Block], calls: list[Call]) -> tuple[list[Block], list[tuple[Call, str]]]:
        blocks, answered = [], []
        for block, call in with_calls(own, calls, _call_id_in):
            if call is not None:
                call_id = self.ids.take(call.id)
                answered.append((call, call_id))
                block = with_accepted_name((block or {"type": "tool_use"}) | {"id": call_id}, call)
                if not isinstance(block.get("input"), dict):
                    block["input"] = arguments_object(call)
            assert block is not None
            blocks.append(block)
        return blocks, answered


class Events(Stream):
    def __init__(self) -> None:
        self._body: Block = {}
        self._blocks: dict[int, Block] = {}

    def add(self, chunk: Mapping[str, Any]) -> str:
        match chunk:
            case {"type": "message_start", "message": message}:
                self._body = dict(message)
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                return self._add_to(self._blocks[index], delta)
            case {"type": "message_delta", "delta": delta}:
                counted = {name: n for name, n in (chunk.get("usage") or {}).items() if n is not None}
                self._body |= {**delta, "usage": (self._body.get("usage") or {}) | counted}
                self.is_complete = bool(delta.get("stop_reason"))
        return ""

    @staticmethod
    def _add_to(block: Block, delta: Block) -> str:
        piece = {name: value for name, value in delta.items() if name != "type"}
        if delta.get("type") == "compaction_delta":  # it comes whole
            block |= piece | {"type": "compaction"}
            return ""
        merge(block, {"citations": [piece["citation"]]} if "citation" in piece else piece)
        return str(piece.get("text") or "")

    def response(self) -> Block | None:
        content = [_with_input(joined(block)) for block in self._blocks.values()]
        return self._body | {"type": "message", "content": content} if self._body else None


def _with_input(block: Block) -> Block:
    if text := block.pop("partial_json", None):
        block["input"] = parsed_input(text)
    return block


class Messages(Provider):
    format = "anthropic"
    sdk_modules = MappingProxyType({"anthropic.": "anthropic"})
    history_field = "messages"
    rendering = Turns
    chunk_types = ("message_", "content_block_")
    stream = Events

    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        return [renamed(tool, "parameters", "input_schema") for tool in tools]

    def read_reply(self, response: Mapping[str, Any]) -> ReplyFields | None:
        if response.get("type") != "message" or not isinstance(response.get("content"), list):
            return None
        blocks = [without_helper_fields(block) for block in response["content"]]
        said = "".join(block.get("text") or "" for block in blocks if block.get("type") == "text")
        calls, finish = logged_calls([self.call_in(block) for block in blocks]), response.get("stop_reason")
        reply: ReplyFields = {
            "content": said or None,
            "tool_calls": calls,
            "finish_reason": finish,
            "raw": blocks,
            "error": finishes.lost_call(finish, calls),
        }
        return with_usual_fields(reply, response)

    usage_names = frozenset(
        {
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "cache_creation",
            "iterations",
            "output_tokens_details",
        }
    )
    """Without these it reads like the Responses API's."""

    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        """A compaction that the provider made is billed too, and is listed apart."""
        iterations = usage.get("iterations")
        compactions = [
            each
            for each in (iterations if isinstance(iterations, list) else ())
            if isinstance(each, dict) and each.get("type") == "compaction"
        ]
        return Tokens(*map(sum, zip(*map(self._tokens_in, (usage, *compactions)), strict=True)))

    @staticmethod
    def _tokens_in(usage: Mapping[str, Any]) -> Tokens:
        counted = Tokens(
            tokens(usage, "input_tokens"),
            tokens(usage, "output_tokens"),
            tokens(usage, "cache_read_input_tokens"),
            tokens(usage, "cache_creation_input_tokens"),
            tokens(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            tokens(usage, "output_tokens_details", "thinking_tokens"),
        )
        return counted.with_cache_in_input(tokens(usage, "total_tokens"))

    def output_in(self, holder: Block) -> Any:
        is_message = holder.get("type") == "message" and isinstance(holder.get("content"), list)
        return holder["content"] if is_message else None

    def wrote(self, block: Block) -> bool:
        kind = str(block.get("type"))
        return (
            kind in _OUTPUT_TYPES
            or kind.endswith(_OUTPUT_ENDINGS)
            or (kind == "compaction" and "id" not in block)
        )

    def call_in(self, block: Block) -> SentCall | None:
        if block.get("type") != "tool_use":
            return None
        return SentCall(block.get("id"), block.get("name"), block.get("input"))

    def result_in(self, block: Block) -> SentResult | None:
        if block.get("type") != "tool_result":
            return None
        return SentResult(block.get("tool_use_id"), block.get("content", ""), is_flagged(block))

    def fit(self, history: SentHistory) -> Fit:
        """Its messages look like chat messages, so only their blocks and the system prompt tell."""
        has_prompt = isinstance(history.holder.get(self.system_field), str | list)
        has_blocks = any(
            part.get("type") in _TELLING_TYPES or "source" in part or "cache_control" in part
            for part in history.parts
        )
        return Fit.LIKELY if has_prompt or has_blocks else Fit.NONE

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
            # The first piece carries the message, and the others just their blocks.
            for place, (result, block) in enumerate(results):
                writer.add_result(result, [block] if place else {**message, "content": [block]})
            if rest := [block for block in blocks if block.get("type") != "tool_result"]:
                writer.add_message("user", rest, rest)
        else:
            add_plain_message(message, writer, "assistant")
