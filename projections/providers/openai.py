"""OpenAI's Chat Completions, which many other servers speak too."""

from collections.abc import Mapping
from typing import Any

from firstcause.projections.providers import finishes
from firstcause.projections.providers.calls import CallIds, arguments_text, in_order_sent, plain_name
from firstcause.projections.providers.deltas import joined, merge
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
from firstcause.projections.providers.raw import Block, with_calls, without_helper_fields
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

_MAX_ID_LENGTH = 40
_RESULT_ROLES = ("tool", "function")
_ROLES = (*SPEAKERS, "assistant", *_RESULT_ROLES)
_ATTACHMENT_TYPES = ("image_url", "input_audio", "file")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


class ChatMessages(Rendering):
    def add(self, turn: Message | Reply) -> None:
        if self.as_sent and isinstance(turn.raw, dict):
            self.items += [turn.raw] if isinstance(turn, Message) else _step_as_sent(turn)
        elif isinstance(turn, Message):
            self.items.append({"role": turn.role, "content": _content(turn)})
        else:
            self.items += _step(turn, self.outputs)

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
    ids = CallIds(_MAX_ID_LENGTH)
    message["tool_calls"] = []
    step = [message]
    attached: list[Part] = []
    for block, call in with_calls(made, reply.calls, lambda block: str(block.get("id") or "")):
        assert call is not None
        if block is None:
            function = {"name": plain_name(call), "arguments": arguments_text(call)}
            block = {"id": call.id, "type": "function", "function": function}
        call_id = ids.take(call.id)
        message["tool_calls"].append(block if block.get("id") == call_id else {**block, "id": call_id})
        text, attachments = split_result(call.answer.content)
        step.append({"role": "tool", "tool_call_id": call_id, "content": text})
        if attachments:
            attached += [Text(f"Attached to the result of {call_id}:"), *attachments]
    if attached:
        step.append({"role": "user", "content": [_part(part) for part in attached]})
    return step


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
        self._calls: dict[tuple[Any, Any], Block] = {}  # by index and id
        self._last_call: Any = None
        self._finish: str | None = None

    def add(self, chunk: Mapping[str, Any]) -> str:
        self._body |= {name: chunk[name] for name in ("id", "model", "usage") if chunk.get(name)}
        choice: Block = next((each for each in chunk["choices"] or () if not each.get("index")), {})
        delta = dict(choice.get("delta") or {})
        for call in delta.pop("tool_calls", None) or ():
            self._add_to_call(call)
        merge(self._message, delta)
        # A last chunk that only brings the usage may say `stop`, whatever came before.
        self._finish = finishes.worst_of(self._finish, reason_in_choice(choice))
        if choice.get("error"):
            self._body["error"] = choice["error"]
        self.is_complete = self._finish is not None or "error" in self._body
        return str(delta.get("content") or "")

    def _add_to_call(self, call: Block) -> None:
        known = self._calls.get(self._last_call, {})
        # Some compatible servers give no index, or the same one to every call.
        index = call.get("index")
        if call.get("id") and (call["id"] != known.get("id") or index != self._last_call[0]):
            self._last_call = (index, call["id"])
        elif self._last_call is None or index != self._last_call[0]:
            self._last_call = next((key for key in reversed(self._calls) if key[0] == index), (index, None))
        piece = {name: value for name, value in call.items() if name != "index"}
        merge(self._calls.setdefault(self._last_call, {}), piece)

    def response(self) -> Block:
        calls = [joined(call) for call in self._calls.values()]
        message = joined(self._message) | ({"tool_calls": calls} if calls else {})
        return self._body | {"choices": [{"message": message, "finish_reason": self._finish}]}


class ChatCompletions(Provider):
    format = vendor = "openai"
    sdk_module = "openai."
    history_field = "messages"
    rendering = ChatMessages
    stream = Chunks

    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        return [{"type": "function", "function": tool} for tool in tools]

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
            "content": message.get("content") or message.get("refusal"),
            "tool_calls": calls,
            "finish_reason": finish,
            "raw": {"role": "assistant"} | message,
            "error": error,
        }
        return with_usual_fields(reply, response)

    usage_names = frozenset({"prompt_tokens", "completion_tokens", "prompt_tokens_details"})

    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        read = tokens(usage, "prompt_tokens")
        # Some compatible servers count reasoning in the total alone.
        rest = tokens(usage, "total_tokens") - read if read else 0
        return Tokens(
            read,
            max(tokens(usage, "completion_tokens"), rest),
            tokens(usage, "prompt_tokens_details", "cached_tokens"),
            tokens(usage, "prompt_tokens_details", "cache_write_tokens"),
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
        return SentCall(block.get("id"), made.get("name"), arguments)

    def result_in(self, block: Block) -> SentResult | None:
        if block.get("role") not in _RESULT_ROLES:
            return None
        return SentResult(block.get("tool_call_id"), block.get("content"), is_flagged(block))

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
