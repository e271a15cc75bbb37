"""Reads each format's messages into a conversation. Each keeps its `raw`, to be returned as it was sent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from firstcause.api.importers.format import Unreadable
from firstcause.api.importers.histories.conversation import Conversation, SentCall
from firstcause.api.importers.histories.failures import is_flagged
from firstcause.projections.providers.responses import call_id_in

_SPEAKERS = ("system", "developer", "user")


@contextmanager
def _at(number: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise Unreadable(f"message {number}: {error}") from None


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Unreadable(f"{what} is not an object")
    return value


def _add_message(message: dict[str, Any], conversation: Conversation, other_roles: str) -> None:
    if message.get("role") not in _SPEAKERS:
        raise Unreadable(f"its role is none of {', '.join(_SPEAKERS)}, {other_roles}")
    if "content" not in message:
        raise Unreadable("it has no content")
    conversation.add_message(message["role"], message["content"], message)


def _is_block(block: Any, kind: str) -> bool:
    return isinstance(block, dict) and block.get("type") == kind


def _read_chat(messages: list[Any], conversation: Conversation) -> None:
    for number, message in enumerate(messages, 1):
        with _at(number):
            role = _object(message, "it").get("role")
            if role == "assistant":
                conversation.add_reply(message, _chat_calls(message))
            elif role in ("tool", "function"):
                call_id = message.get("tool_call_id")
                conversation.add_result(call_id, message.get("content"), message, is_flagged(message))
            else:
                _add_message(message, conversation, "assistant, tool")


def _chat_calls(message: dict[str, Any]) -> list[SentCall]:
    made, content = message.get("tool_calls"), message.get("content")
    if made is not None and not isinstance(made, list):
        raise Unreadable("tool_calls is not a list")
    if made:
        return [_chat_call(_object(call, "a tool call")) for call in made]
    if message.get("function_call"):
        return [_chat_call({"function": message["function_call"]})]
    if isinstance(content, list) and any(_is_block(block, "tool_use") for block in content):
        raise Unreadable("it has Anthropic's tool_use blocks, in a history of OpenAI's messages")
    return []


def _chat_call(call: dict[str, Any]) -> SentCall:
    function = _object(call.get("custom") or call.get("function"), "a tool call's function")
    sent = SentCall(call.get("id"), function.get("name"), function.get("arguments", function.get("input")))
    match call:
        case {"extra_content": {"google": {"thought_signature": signature}}}:
            sent.signature = signature
    return sent


def _read_anthropic(messages: list[Any], conversation: Conversation) -> None:
    for number, message in enumerate(messages, 1):
        with _at(number):
            content = _object(message, "it").get("content")
            blocks = [_object(block, "a block") for block in content] if isinstance(content, list) else []
            results = [block for block in blocks if _is_block(block, "tool_result")]
            if message.get("role") == "assistant":
                uses = [block for block in blocks if _is_block(block, "tool_use")]
                conversation.add_reply(
                    message, [SentCall(u.get("id"), u.get("name"), u.get("input")) for u in uses]
                )
            elif results and message.get("role") == "user":
                # The first piece carries the message, and the others just their blocks.
                for block in results:
                    raw = {**message, "content": [block]} if block is results[0] else [block]
                    conversation.add_result(
                        block.get("tool_use_id"), block.get("content", ""), raw, is_flagged(block)
                    )
                if rest := [block for block in blocks if not _is_block(block, "tool_result")]:
                    conversation.add_message("user", rest, rest)
            else:
                _add_message(message, conversation, "assistant")


def _read_responses(items: list[Any], conversation: Conversation) -> None:
    # The items that the model wrote in a row are one reply.
    reply: list[dict[str, Any]] = []
    for number, item in enumerate(items, 1):
        with _at(number):
            by_model = _is_by_model(_object(item, "it"))
            if by_model:
                reply.append(item)
            if reply and (not by_model or number == len(items)):
                conversation.add_reply(
                    reply, [_item_call(each) for each in reply if call_id_in(each) is not None]
                )
                reply = []
            if by_model:
                continue
            if "role" in item or not isinstance(item.get("type"), str):
                _add_message(item, conversation, "assistant")
            else:
                flagged = is_flagged(item) or item.get("status") == "failed"
                conversation.add_result(
                    item.get("call_id") or item.get("id"), item.get("output"), item, flagged
                )


def _is_by_model(item: dict[str, Any]) -> bool:
    if "role" in item:
        return bool(item["role"] == "assistant")
    kind = item.get("type")
    return isinstance(kind, str) and not kind.endswith("_call_output")


def _item_call(item: dict[str, Any]) -> SentCall:
    kind = item["type"]
    name = item.get("name") if kind in ("function_call", "custom_tool_call") else kind.removesuffix("_call")
    arguments = next(
        (item[key] for key in ("arguments", "input", "action", "operation") if key in item), None
    )
    return SentCall(item.get("call_id"), name, arguments)


READERS: dict[str, Callable[[list[Any], Conversation], None]] = {
    "openai": _read_chat,
    "openai-responses": _read_responses,
    "anthropic": _read_anthropic,
}
