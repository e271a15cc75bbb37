"""Where other servers of Chat Completions differ from OpenAI's, in what they stream and what they take."""

import hashlib
import re
from collections.abc import Callable

from firstcause.projections.providers.calls import PLACEHOLDER_SIGNATURE, CallIds
from firstcause.projections.providers.deltas import joined, merge
from firstcause.projections.providers.parts import AFTER_RESULTS, EMPTY_MESSAGE
from firstcause.projections.providers.raw import Block

SIGNATURE_IN_ID = "__thought__"
"""LiteLLM puts this and Gemini's signature after a call's id."""
MAX_ID_LENGTH = 40

_BY_MISTRAL = re.compile(r"(mi[sx]|minis|magis|codes|devs|pix|vox)tral", re.IGNORECASE)
_BY_OPENAI = re.compile(r"gpt|\bo\d", re.IGNORECASE)
_ON_GOOGLES_OWN_SERVER = re.compile(r"(models/)?gemini-")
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


def dialect_of(model: str, vendor: str | None) -> str | None:
    if vendor == "mistral" or _BY_MISTRAL.search(model):
        return "mistral"
    if _ON_GOOGLES_OWN_SERVER.match(model):
        return "gemini"
    if "claude" in model.lower():
        return "claude"
    return "openai" if _BY_OPENAI.search(model) else None


class Translator:
    """Gives one history's messages in turn as a dialect's servers take them, whichever server wrote them."""

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self._previous_role = None
        self._claudes_ids = CallIds(MAX_ID_LENGTH, plain=True)
        self._newest_ids: dict[str, str] = {}

    def translate(self, message: Block) -> list[Block]:
        if self._dialect == "mistral":
            return self._for_mistral(message)
        message = _without_thinking(message)
        if self._dialect == "gemini":
            return [_signed(message)]
        message = _with_ids(message, without_signature)
        return [self._for_claude(message) if self._dialect == "claude" else message]

    def _for_claude(self, message: Block) -> Block:
        """A gateway passes the ids on, and Anthropic takes only plain ones that no other step has."""
        for call in message.get("tool_calls") or ():
            self._newest_ids[call["id"]] = self._claudes_ids.take(call["id"])
        return _with_ids(message, self._newest_ids.__getitem__)

    def _for_mistral(self, message: Block) -> list[Block]:
        """It refuses an unknown field, an empty reply, and a user's message straight after a result."""
        needs_reply = message["role"] in ("user", "system") and self._previous_role == "tool"
        self._previous_role = message["role"]
        kept = {name: message[name] for name in _MISTRALS_FIELDS if name in message}
        if calls := kept.get("tool_calls"):
            kept["tool_calls"] = [
                {name: call[name] for name in ("id", "type", "function") if name in call} for call in calls
            ]
        elif kept["role"] == "assistant" and not kept.get("content"):
            kept["content"] = EMPTY_MESSAGE
        before = [{"role": "assistant", "content": AFTER_RESULTS}] if needs_reply else []
        return [*before, _with_ids(kept, _nine_characters)]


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
