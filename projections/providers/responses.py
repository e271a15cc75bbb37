"""OpenAI's Responses input items."""

from typing import Any

from firstcause.projections.providers.calls import CallIds, arguments_text, in_order_sent, plain_name
from firstcause.projections.providers.history import Call, Message, Rendering, Reply
from firstcause.projections.providers.parts import (
    PDF,
    Part,
    Text,
    as_text,
    parts_of,
    parts_of_result,
    text_of,
)
from firstcause.projections.providers.raw import Block, own_blocks, spoken, with_calls

_FORMAT = "openai-responses"
_MAX_ID_LENGTH = 64
_ANSWERED_BY_TEXT = ("function_call", "custom_tool_call")


def call_id_in(item: Block) -> str | None:
    """The id of a call that the client answers. The provider's own tools have no `call_id`."""
    kind = item.get("type")
    if kind in _ANSWERED_BY_TEXT or (
        isinstance(kind, str) and kind.endswith("_call") and item.get("call_id")
    ):
        return str(item.get("call_id") or "")
    return None


class InputItems(Rendering):
    def __init__(self, imported_from: str | None = None) -> None:
        super().__init__(imported_from)
        self._ids = CallIds(_MAX_ID_LENGTH)

    def add(self, turn: Message | Reply) -> None:
        as_sent = self.imported_from == _FORMAT
        if isinstance(turn, Reply):
            self.items += _step(turn, self._ids, as_sent and isinstance(turn.raw, list))
        elif as_sent and turn.raw is not None:
            self.items.append(turn.raw)
        else:
            self.items.append({"role": turn.role, "content": _content(turn)})

    def fields(self, items: list[Block]) -> dict[str, Any]:
        return {"input": items}


def _content(message: Message) -> str | list[Block]:
    if isinstance(message.content, list):
        return [_part(part) for part in parts_of(message.content)] or ""
    return text_of(message.content)


def _part(part: Part) -> Block:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.format == _FORMAT:
        return part.original
    if part.is_image and part.address:
        return {"type": "input_image", "image_url": part.address, "detail": "auto"}
    if part.media_type == PDF and part.data:
        return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": part.address}
    if part.media_type == PDF and part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_text", "text": part.note}


def _step(reply: Reply, ids: CallIds, as_sent: bool) -> list[Block]:
    own = reply.raw if as_sent else own_blocks(reply, _FORMAT)
    items: list[Block] = []
    outputs: dict[Call, Block] = {}
    answered: list[tuple[Call, str]] = []
    unsaid = "" if as_sent or any("role" in item for item in own) else spoken(reply)
    # A hosted tool's call comes with its output, and both go back as they are.
    hosted = {item.get("call_id") for item in own if str(item.get("type")).endswith("_output")} - {None}
    paired = with_calls(own, reply.calls, lambda it: None if it.get("call_id") in hosted else call_id_in(it))
    for item, call in paired:
        if call is None:
            assert item is not None
            items.append(item)
            continue
        if unsaid:
            items.append({"role": "assistant", "content": unsaid})
            unsaid = ""
        sent = call.answer.raw if as_sent else None
        if item is None or not (sent or item["type"] in _ANSWERED_BY_TEXT):
            item = {"type": "function_call", "name": plain_name(call), "arguments": arguments_text(call)}
        call_id = (as_sent and item.get("call_id")) or ids.take(call.id)
        items.append(item if item.get("call_id") == call_id else {**item, "call_id": call_id})
        outputs[call] = sent or {
            "type": f"{item['type']}_output",
            "call_id": call_id,
            "output": _output(call),
        }
        answered.append((call, call_id))
    if not as_sent:
        # The API refuses reasoning without the item that followed it, as in a reply that was cut off.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
    if unsaid:
        items.append({"role": "assistant", "content": unsaid})
    return items + [outputs[call] for call, _ in (in_order_sent(answered) if as_sent else answered)]


def _output(call: Call) -> str | list[Block]:
    parts = parts_of_result(call.answer.content)
    return [_part(part) for part in parts] if parts else as_text(call.answer.content)
