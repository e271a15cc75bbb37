"""Tells by their shape which provider made a reply's own blocks, and matches them with its calls."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from firstcause.projections.providers.history import Call, Reply
from firstcause.projections.providers.parts import text_of

Block = dict[str, Any]

_RESPONSES_TYPES = ("message", "reasoning", "program", "program_output", "tool_search_output")
_RESPONSES_ENDINGS = ("_call", "_call_output", "_list_tools", "_approval_request")
_ANTHROPIC_TYPES = ("text", "thinking", "redacted_thinking", "container_upload", "mcp_tool_listing")
_ANTHROPIC_ENDINGS = ("tool_use", "tool_result")
_GEMINI_KEYS = {
    "text",
    "functionCall",
    "function_call",
    "thoughtSignature",
    "thought_signature",
    "inlineData",
    "inline_data",
    "executableCode",
    "executable_code",
}


def own_blocks(reply: Reply, format: str) -> list[Block]:
    """The reply's blocks if that format's provider made them. A chat message counts as one block."""
    made_by, blocks = _recognise(_raw_of(reply))
    return blocks if made_by == format else []


def spoken(reply: Reply) -> str:
    """What the model said aloud: no reasoning and no calls."""
    if isinstance(reply.content, str):
        return reply.content
    made_by, blocks = _recognise(_raw_of(reply) if reply.content is None else reply.content)
    if made_by is None:
        return text_of(reply.content, "")
    return "".join(map(_said_in, blocks))


def _raw_of(reply: Reply) -> Any:
    # A writer may have put the provider's blocks in `content`.
    return reply.content if reply.raw is None and isinstance(reply.content, list) else reply.raw


def _said_in(block: Any) -> str:
    if not isinstance(block, dict) or block.get("thought") or block.get("type") == "reasoning":
        return ""
    said = block.get("text") or block.get("refusal") or ("role" in block and block.get("content"))
    if isinstance(said, list):
        return "".join(map(_said_in, said))
    return said if isinstance(said, str) else ""


def _recognise(raw: Any) -> tuple[str | None, list[Block]]:
    if isinstance(raw, dict):
        match raw:
            case {"choices": [{"message": inner}, *_]} | {"candidates": [{"content": inner}, *_]}:
                return _recognise(inner)
            case (
                {"parts": list(inner)} | {"output": list(inner)} | {"type": "message", "content": list(inner)}
            ):
                return _recognise(inner)
            case {"role": "assistant", "content": list(inner)} if "tool_calls" not in raw:
                return _recognise(inner)
            case {"role": "assistant"}:
                return "openai", [raw]
    elif isinstance(raw, list) and all(isinstance(block, dict) for block in raw):
        for block in raw:
            kind = block.get("type")
            if not isinstance(kind, str):
                if block.get("role") == "assistant":
                    return "openai-responses", raw
                if not _GEMINI_KEYS.isdisjoint(block):
                    return "gemini", raw
            elif kind in _ANTHROPIC_TYPES or kind.endswith(_ANTHROPIC_ENDINGS):
                return "anthropic", raw
            elif kind in _RESPONSES_TYPES or kind.endswith(_RESPONSES_ENDINGS):
                return "openai-responses", raw
            elif kind == "compaction":  # both have one, and only an item of Responses has an id
                return "openai-responses" if "id" in block else "anthropic", raw
    return None, []


def with_calls(
    blocks: list[Block], calls: list[Call], call_id_in: Callable[[Block], str | None]
) -> list[tuple[Block | None, Call | None]]:
    """Each block with the call that it makes, if any, and then the calls that have no block.

    `call_id_in` gives None for a block that is no call, and "" for a call without an id. A block whose call
    the log does not name is dropped: nothing could answer it.
    """
    if not blocks:
        return [(None, call) for call in calls]
    ids = [call_id_in(block) for block in blocks]
    made = [call_id for call_id in ids if call_id is not None]
    by_position = len(made) == len(calls) and sorted(made) != sorted(call.id for call in calls)
    waiting: dict[str, deque[Call]] = defaultdict(deque)
    for call in calls:
        waiting["" if by_position else call.id].append(call)
    paired: list[tuple[Block | None, Call | None]] = []
    for block, call_id in zip(blocks, ids, strict=True):
        if call_id is None:
            paired.append((block, None))
        elif queue := waiting["" if by_position else call_id]:
            paired.append((block, queue.popleft()))
    return paired + [(None, call) for queue in waiting.values() for call in queue]
