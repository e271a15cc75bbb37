"""OpenAI's Chat Completions messages."""

from typing import Any

from firstcause.projections.providers.calls import CallIds, arguments_text, in_order_sent, plain_name
from firstcause.projections.providers.history import Call, Message, Rendering, Reply
from firstcause.projections.providers.parts import PDF, Part, Text, parts_of, split_result, text_of
from firstcause.projections.providers.raw import Block, own_blocks, spoken, with_calls

_MAX_ID_LENGTH = 40
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


class ChatMessages(Rendering):
    def add(self, turn: Message | Reply) -> None:
        if self.imported_from == "openai" and isinstance(turn.raw, dict):
            self.items += [turn.raw] if isinstance(turn, Message) else _step_as_sent(turn)
        elif isinstance(turn, Message):
            self.items.append({"role": turn.role, "content": _content(turn)})
        else:
            self.items += _step(turn)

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


def _step(reply: Reply) -> list[Block]:
    own = own_blocks(reply, "openai")
    message: Block = dict(own[0]) if own else {"role": "assistant", "content": spoken(reply) or None}
    made = message.pop("tool_calls", None)
    made = [block for block in made if isinstance(block, dict)] if isinstance(made, list) else []
    if not reply.calls:
        if not (message.get("content") or message.get("refusal") or message.get("audio")):
            message["content"] = spoken(reply)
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
