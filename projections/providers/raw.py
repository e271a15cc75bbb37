"""A reply's own blocks, as its provider wrote them: what they say, and which calls they make."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

from firstcause.projections.providers.history import Call

Block = dict[str, Any]

# The SDKs' helpers add these to a block, and the APIs refuse them.
_ADDED_BY_HELPERS = ("parsed", "parsed_arguments", "parsed_output")


def without_helper_fields(block: Mapping[str, Any]) -> Block:
    return {name: value for name, value in block.items() if name not in _ADDED_BY_HELPERS}


def renamed(block: Block, old: str, new: str) -> Block:
    return {new if name == old else name: value for name, value in block.items()}


def said_in(block: Any) -> str:
    if not isinstance(block, dict) or block.get("thought") or block.get("type") == "reasoning":
        return ""
    if isinstance(cited := block.get("citationsContent"), dict):
        return said_in({"text": cited.get("content")})
    said = block.get("text") or block.get("refusal") or ("role" in block and block.get("content"))
    if isinstance(said, list):
        return "".join(map(said_in, said))
    return said if isinstance(said, str) else ""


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
