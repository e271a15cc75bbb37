"""OpenAI's Chat Completions, which many other servers speak too."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

from firstcause.projections.providers import chat_servers, finishes
from firstcause.projections.providers.calls import CallIds, arguments_text, in_order_sent, with_accepted_name
from firstcause.projections.providers.chat_servers import MAX_ID_LENGTH
from firstcause.projections.providers.deltas import joined, merge, parsed_input
from firstcause.projections.providers.history import Call, Message, Reply
from firstcause.projections.providers.parts import PDF, Part, Text, parts_of, split_result, text_of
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
from firstcause.projections.providers.raw import Block, said_in, with_calls, without_helper_fields
from firstcause.projections.providers.sent import (
    SPEAKERS,
    BrokenHistory,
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

_RESULT_ROLES = ("tool", "function")
_ROLES = (*SPEAKERS, "assistant", *_RESULT_ROLES)
_ATTACHMENT_TYPES = ("image_url", "input_audio", "file")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


class ChatMessages(Rendering):
    def add(self, turn: Message | Reply) -> None:
        for message in self._messages_of(turn):
            self.items += self._translator.translate(message) if self._translator else [message]

    def _messages_of(self, turn: Message | Reply) -> list[Block]:
        if self.as_sent and isinstance(turn.raw, dict):
            return [turn.raw] if isinstance(turn, Message) else _step_as_sent(turn)
        if isinstance(turn, Message):
            return [{"role": turn.role, "content": _content(turn)}]
        return _step(turn, self.outputs)

    @cached_property
    def _translator(self) -> chat_servers.Translator | None:
        return chat_servers.Translator(self.dialect) if self.dialect else None

    def fields(self, items: list[Block]) -> dict[str, Any]:
        return {"messages": items}


def _content(message: Message) -> str | list[Block]:
    if isinstance(message.content, list) and message.role == "user":
        return [_part(part) for part in parts_of(message.content)] or ""
    return text_of(message.content)


def _part(part: Part) -> Block:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.format == "openai":
        return part.original
    if part.is_image and part.address:
        return {"type": "image_url", "image_url": {"url": part.address}}
    if part.media_type == PDF and part.data:
        return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": part.address}}
    if part.media_type in _AUDIO_FORMATS and part.data:
        audio = {"data": part.data, "format": _AUDIO_FORMATS[part.media_type]}
        return {"type": "input_audio", "input_audio": audio}
    return {"type": "text", "text": part.note}


def _step(reply: Reply, outputs: Outputs) -> list[Block]:
    own = outputs.own_blocks(reply, "openai")
    message: Block = dict(own[0]) if own else {"role": "assistant", "content": outputs.spoken(reply) or None}
    made = message.pop("tool_calls", None)
    made = [block for block in made if isinstance(block, dict)] if isinstance(made, list) else []
    if not reply.calls:
        if not (message.get("content") or message.get("refusal") or message.get("audio")):
            message["content"] = outputs.spoken(reply)
        # Another provider's blocks, such as a compaction, may leave nothing to say.
        return [message] if own or message["content"] or not reply.raw else []

    # A result is matched within its own step, so another step may use the same id.
    ids = CallIds(MAX_ID_LENGTH)
    message["tool_calls"] = []
    step = [message]
    attached: list[Part] = []
    for block, call in with_calls(made, reply.calls, lambda block: str(block.get("id") or "")):
        assert call is not None
        call_id = ids.take(call.id)
        if block and str(block.get("id")).startswith(call.id + chat_servers.SIGNATURE_IN_ID):
            call_id += block["id"].removeprefix(call.id)
        message["tool_calls"].append(_sendable(block or {}, call, call_id))
        text, attachments = split_result(call.answer.content)
        step.append({"role": "tool", "tool_call_id": call_id, "content": text})
        if attachments:
            attached += [Text(f"Attached to the result of {call_id[:MAX_ID_LENGTH]}:"), *attachments]
    if attached:
        step.append({"role": "user", "content": [_part(part) for part in attached]})
    return step


def _sendable(block: Block, call: Call, call_id: str) -> Block:
    """Some servers leave fields out of a call that they require when it comes back."""
    kind = "custom" if block.get("custom") else "function"
    made = with_accepted_name(block[kind] if isinstance(block.get(kind), dict) else {}, call)
    if kind == "function" and not (made.get("arguments") and isinstance(made["arguments"], str)):
        made = made | {"arguments": arguments_text(call)}
    return block | {"id": call_id, "type": kind, kind: made}


def _step_as_sent(reply: Reply) -> list[Block]:
    made = reply.raw.get("tool_calls")
    if not made:
        return [reply.raw, *(call.answer.raw or _closed_function(call) for call in reply.calls)]
    answered = [(call, block.get("id") or call.id) for call, block in zip(reply.calls, made, strict=False)]
    return [reply.raw] + [
        call.answer.raw or {"role": "tool", "tool_call_id": call_id, "content": text_of(call.answer.content)}
        for call, call_id in in_order_sent(answered)
    ]


def _closed_function(call: Call) -> Block:
    """The answer to a `function_call`, which came before `tool_calls` and has no id."""
    return {"role": "function", "name": call.name, "content": text_of(call.answer.content)}


def reason_in_choice(choice: Mapping[str, Any]) -> Any:
    """OpenRouter has the native reason in the choice, and LiteLLM among the choice's own fields."""
    mapped = choice.get("finish_reason")
    if native := (choice.get("provider_specific_fields") or {}).get("native_finish_reason"):
        # LiteLLM says `stop` for any that it does not know.
        return finishes.unmapped(finishes.worst_of(mapped, native), native)
    return finishes.unmapped(mapped, choice.get("native_finish_reason"))


class Chunks(Stream):
    def __init__(self) -> None:
        self._body: Block = {}
        self._message: Block = {"role": "assistant"}
        self._content: list[Any] = []
        self._calls: list[tuple[Any, Block]] = []  # each with its index
        self._finish: str | None = None

    def add(self, chunk: Mapping[str, Any]) -> str:
        self._body |= {name: chunk[name] for name in ("id", "model", "usage") if chunk.get(name)}
        choice: Block = next((each for each in chunk["choices"] or () if not each.get("index")), {})
        delta = dict(choice.get("delta") or {})
        for call in delta.pop("tool_calls", None) or ():
            self._add_to_call(call)
        content = delta.pop("content", None)
        if content is not None:
            self._content += content if isinstance(content, list) else [content]
        merge(self._message, delta)
        # A last chunk that only brings the usage may say `stop`, whatever came before.
        self._finish = finishes.worst_of(self._finish, reason_in_choice(choice))
        if choice.get("error"):
            self._body["error"] = choice["error"]
        self.is_complete = self._finish is not None or "error" in self._body
        return _said(content)

    def _add_to_call(self, piece: Block) -> None:
        index = piece.get("index")
        # Some compatible servers give no index, or the same one to every call.
        same = (call for at, call in reversed(self._calls) if at == index)
        call = next((each for each in same if _may_continue(each, piece)), None)
        if call is None or _opens_another(call, piece):
            named = {"function": {"name": call["function"].get("name")}} if call else {}
            self._calls.append((index, call := named))
        known = ("index", "id") if call.get("id") else ("index",)
        merge(call, {name: value for name, value in piece.items() if name not in known})

    def response(self) -> Block:
        message = chat_servers.with_whole_reasoning(joined(self._message))
        message["content"] = _whole_content(self._content)
        if self._calls:
            message["tool_calls"] = [joined(call) for _, call in self._calls]
        return self._body | {"choices": [{"message": message, "finish_reason": self._finish}]}


def _may_continue(call: Block, piece: Block) -> bool:
    """Some servers give each piece an id of its own. Arguments with no name begin no call."""
    made = piece.get("function") or {}
    is_only_arguments = bool(made.get("arguments")) and not made.get("name")
    if not piece.get("id") or piece["id"] == call.get("id"):
        return True
    return is_only_arguments and piece.get("index") is not None


def _opens_another(call: Block, piece: Block) -> bool:
    """Calls that have no id are told apart by their names, or by one object of arguments after another."""
    known, new = call.get("function"), piece.get("function")
    if call.get("id") or not (known and new):
        return False
    if known.get("name") and new.get("name") and known["name"] != new["name"]:
        return True
    arguments = new.get("arguments")
    if not (isinstance(arguments, dict) or str(arguments).lstrip().startswith("{")):
        return False
    earlier = joined(known.get("arguments"))
    return isinstance(parsed_input(earlier) if isinstance(earlier, str) else earlier, dict)


def _whole_content(pieces: list[Any]) -> Any:
    """Mistral sends parts while it reasons, and text after that."""
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(pieces) if pieces else None
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in pieces if each]
    return chat_servers.whole_blocks(parts)


def _said(content: Any) -> str:
    return said_in({"text": content})


class ChatCompletions(Provider):
    format = "openai"
    sdk_modules = MappingProxyType({"openai.": "openai", "litellm.": None})
    history_field = "messages"
    rendering = ChatMessages
    stream = Chunks

    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        return [{"type": "function", "function": tool} for tool in tools]

    def names_in(self, tool: Block) -> list[Any]:
        return [(tool.get("function") or tool.get("custom") or {}).get("name")]

    def dialect_of(self, model: str, vendor: str | None) -> str | None:
        return chat_servers.dialect_of(model, vendor)

    def sdk_keywords(self, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """A stream has no usage unless it is asked for."""
        is_streamed = request.get("stream") or method == "stream"
        return {"stream_options": {"include_usage": True}} | request if is_streamed else request

    def is_chunk(self, chunk: Mapping[str, Any]) -> bool:
        return "choices" in chunk

    def read_reply(self, response: Mapping[str, Any]) -> ReplyFields | None:
        choices = response.get("choices")
        if not (choices and isinstance(choices, (list, tuple))):
            return None
        choice = choices[0]
        message = without_helper_fields(choice.get("message") or {})
        calls = []
        if message.get("tool_calls"):
            message["tool_calls"] = [_as_accepted(call) for call in message["tool_calls"]]
            calls = logged_calls([self.call_in(call) for call in message["tool_calls"]])
        finish = reason_in_choice(choice)
        error = finishes.lost_call(finish, calls)
        if choice.get("error"):
            error = finishes.reported(choice["error"])
        elif not calls and (message.get("function_call") or {}).get("name"):  # it has no id to answer
            error = finishes.unsupported("function_call")
        reply: ReplyFields = {
            "content": _said(message.get("content")) or message.get("refusal"),
            "tool_calls": calls,
            "finish_reason": finish,
            "raw": {"role": "assistant"} | message,
            "error": error,
        }
        return with_usual_fields(reply, response)

    usage_names = frozenset({"prompt_tokens", "completion_tokens", "prompt_tokens_details"})

    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        """With the names that DeepSeek and LiteLLM have for the cache."""
        read, written = tokens(usage, "prompt_tokens"), tokens(usage, "completion_tokens")
        details = usage.get("prompt_tokens_details")
        # Some compatible servers count reasoning in the total alone.
        rest = tokens(usage, "total_tokens") - read if read else 0
        return Tokens(
            read,
            max(written, rest),
            tokens(details, "cached_tokens") or tokens(usage, "prompt_cache_hit_tokens"),
            tokens(details, "cache_write_tokens") or tokens(details, "cache_creation_tokens"),
            tokens(details, "cache_creation_token_details", "ephemeral_1h_input_tokens"),
            tokens(usage, "completion_tokens_details", "reasoning_tokens") or max(rest - written, 0),
        )

    def output_in(self, holder: Block) -> Any:
        match holder:
            case {"choices": [{"message": message}, *_]}:
                return message
            case {"role": "assistant"} if not (holder.get("parts") or holder.get("output")):
                # Blocks in a message that has no `tool_calls` may be another provider's.
                has_blocks = isinstance(holder.get("content"), list) and "tool_calls" not in holder
                return holder["content"] if has_blocks else holder
        return None

    def call_in(self, block: Block) -> SentCall | None:
        made = block.get("custom") or block.get("function")
        if not isinstance(made, dict):
            return None
        arguments = made.get("arguments", made.get("input"))
        match block:
            case {"extra_content": {"google": {"thought_signature": signature}}}:
                return SentCall(block.get("id"), made.get("name"), arguments, signature)
            case {"id": str(signed)} if chat_servers.SIGNATURE_IN_ID in signed:
                call_id, _, signature = signed.partition(chat_servers.SIGNATURE_IN_ID)
                return SentCall(call_id, made.get("name"), arguments, signature)
        return SentCall(block.get("id"), made.get("name"), arguments)

    def result_in(self, block: Block) -> SentResult | None:
        if block.get("role") not in _RESULT_ROLES:
            return None
        call_id = block.get("tool_call_id")
        if isinstance(call_id, str):
            call_id = chat_servers.without_signature(call_id)
        return SentResult(call_id, block.get("content"), is_flagged(block))

    def is_message(self, item: Block) -> bool:
        return item.get("role") in _ROLES and "parts" not in item and "messages" not in item

    def fit(self, history: SentHistory) -> Fit:
        """A history of plain text fits every format, and is taken for this one."""
        if any(
            message.get("role") in _RESULT_ROLES or message.get("tool_calls") or message.get("function_call")
            for message in history.objects
        ):
            return Fit.CERTAIN
        return Fit.LIKELY if any(p.get("type") in _ATTACHMENT_TYPES for p in history.parts) else Fit.POSSIBLE

    def read_history(self, messages: list[Any], writer: HistoryWriter) -> None:
        for number, message in enumerate(messages, 1):
            with in_message(number):
                if require_object(message, "it").get("role") == "assistant":
                    writer.add_reply(message, [self._saved_call(call) for call in _saved_calls(message)])
                elif result := self.result_in(message):
                    writer.add_result(result, message)
                else:
                    add_plain_message(message, writer, "assistant, tool")

    def _saved_call(self, block: Any) -> SentCall:
        call = self.call_in(require_object(block, "a tool call"))
        if call is None:
            raise BrokenHistory("a tool call's function is not an object")
        return call


def _as_accepted(call: Block) -> Block:
    kind = "custom" if call.get("custom") else "function"
    return {**call, kind: without_helper_fields(call.get(kind) or {})}


def _saved_calls(message: Block) -> list[Any]:
    made, content = message.get("tool_calls"), message.get("content")
    if made is not None and not isinstance(made, list):
        raise BrokenHistory("tool_calls is not a list")
    if made:
        return made
    if message.get("function_call"):
        return [{"function": message["function_call"]}]
    blocks = content if isinstance(content, list) else ()
    if any(isinstance(block, dict) and block.get("type") == "tool_use" for block in blocks):
        raise BrokenHistory("it has Anthropic's tool_use blocks, in a history of OpenAI's messages")
    return []
