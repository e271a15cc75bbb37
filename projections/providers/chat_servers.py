"""Where other servers of Chat Completions differ from OpenAI's, in what they stream and what they take."""

import hashlib
import re
from collections.abc import Callable
from itertools import repeat

from firstcause.projections.providers.calls import PLACEHOLDER_SIGNATURE, CallIds
from firstcause.projections.providers.deltas import joined, merge
from firstcause.projections.providers.parts import AFTER_RESULTS, EMPTY_MESSAGE
from firstcause.projections.providers.raw import Block

SIGNATURE_IN_ID = "__thought__"
"""LiteLLM puts this and Gemini's signature after a call's id."""
MAX_ID_LENGTH = 40

_BY_MISTRAL = re.compile(r"(mi[sx]|minis|magis|codes|devs|pix|vox)tral", re.IGNORECASE)
_BY_OPENAI_OR_ANTHROPIC = re.compile(r"gpt|claude|\bo\d", re.IGNORECASE)
_ON_GOOGLES_OWN_SERVER = re.compile(r"(models/)?gemini-")
_CLAUDES_ID = re.compile(rf"(?!.*{SIGNATURE_IN_ID})[a-zA-Z0-9_-]{{1,{MAX_ID_LENGTH}}}")
_MISTRALS_ID = re.compile(r"[a-zA-Z0-9]{9}")
_MISTRALS_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "name", "prefix")
# OpenRouter's and LiteLLM's lists of reasoning, and the kinds of block in them that come in fragments.
_REASONING_FIELDS = ("reasoning_details", "thinking_blocks")
_FRAGMENTED_TYPES = ("reasoning.text", "reasoning.summary", "thinking", "text")


def with_whole_reasoning(message: Block) -> Block:
    """A signature is valid only for the whole text of its block."""
    whole: Block = {
        name: whole_blocks(message[name]) for name in _REASONING_FIELDS if isinstance(message.get(name), list)
    }
    if isinstance(more := message.get("provider_specific_fields"), dict):
        whole["provider_specific_fields"] = with_whole_reasoning(more)
    return message | whole


def whole_blocks(fragments: list[Block]) -> list[Block]:
    blocks: list[Block] = []
    is_open = False
    for fragment in fragments:
        if not (is_open and _continues(blocks[-1], fragment)):
            blocks.append({})
        merge(blocks[-1], fragment)
        is_open = fragment.get("type") in _FRAGMENTED_TYPES and not fragment.get("signature")
    return [joined(block) for block in blocks]


def _continues(block: Block, fragment: Block) -> bool:
    return all(
        block.get(name) is None or fragment.get(name) in (None, block[name])
        for name in ("type", "index", "id")
    )


def messages_for(model: str, vendor: str | None, messages: list[Block]) -> list[Block]:
    """The messages as this model's server takes them, whichever server wrote them."""
    if vendor == "mistral" or _BY_MISTRAL.search(model):
        return _for_mistral(messages)
    if _ON_GOOGLES_OWN_SERVER.match(model):
        return [_signed(_without_thinking(message)) for message in messages]
    if not _BY_OPENAI_OR_ANTHROPIC.search(model):
        return messages
    # This runs at every step and mostly finds nothing to change, so it looks without a loop of its own.
    ids = list(filter(None, map(dict.get, messages, repeat("tool_call_id"))))
    if SIGNATURE_IN_ID in " ".join(ids) or list in map(type, map(dict.get, messages, repeat("content"))):
        messages = [_with_ids(_without_thinking(message), without_signature) for message in messages]
    if "claude" not in model.lower() or (len(set(ids)) == len(ids) and all(map(_CLAUDES_ID.fullmatch, ids))):
        return messages
    return _for_claude(messages)


def _for_claude(messages: list[Block]) -> list[Block]:
    """A gateway passes the ids on, and Anthropic takes only plain ones that no other step has."""
    ids = CallIds(MAX_ID_LENGTH, plain=True)
    newest: dict[str, str] = {}
    taken = []
    for message in messages:
        newest.update({call["id"]: ids.take(call["id"]) for call in message.get("tool_calls") or ()})
        taken.append(_with_ids(message, newest.__getitem__))
    return taken


def _for_mistral(messages: list[Block]) -> list[Block]:
    """It refuses an unknown field, an empty reply, and a user's message straight after a result."""
    taken: list[Block] = []
    for message in messages:
        if message["role"] in ("user", "system") and taken and taken[-1]["role"] == "tool":
            taken.append({"role": "assistant", "content": AFTER_RESULTS})
        kept = {name: message[name] for name in _MISTRALS_FIELDS if name in message}
        if calls := kept.get("tool_calls"):
            kept["tool_calls"] = [
                {name: call[name] for name in ("id", "type", "function") if name in call} for call in calls
            ]
        elif kept["role"] == "assistant" and not kept.get("content"):
            kept["content"] = EMPTY_MESSAGE
        taken.append(_with_ids(kept, _nine_characters))
    return taken


def _nine_characters(call_id: str) -> str:
    return call_id if _MISTRALS_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def without_signature(call_id: str) -> str:
    return call_id.partition(SIGNATURE_IN_ID)[0]


def _with_ids(message: Block, changed: Callable[[str], str]) -> Block:
    if "tool_call_id" in message:
        return message | {"tool_call_id": changed(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": changed(call["id"])} for call in calls]}
    return message


def _without_thinking(message: Block) -> Block:
    """Mistral has its reasoning among the parts of the content."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, list):
        return message
    return message | {"content": [part for part in content if part.get("type") != "thinking"] or ""}


def _signed(message: Block) -> Block:
    first, *others = message.get("tool_calls") or [None]
    if first is None or "extra_content" in first or SIGNATURE_IN_ID in first["id"]:
        return message
    placeholder = {"extra_content": {"google": {"thought_signature": PLACEHOLDER_SIGNATURE}}}
    return message | {"tool_calls": [first | placeholder, *others]}
