"""A charge is what one model request used. It is read from the event that tells how the request ended."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from firstcause.eventstore.records import COPIED
from firstcause.eventstore.stored import Event
from firstcause.projections.providers import count_usage
from firstcause.projections.providers.provider import Tokens, tokens

REPLIES = ("model.responded", "model.failed")
CHARGED_TYPES = (*REPLIES, "history.compacted")
COUNTS = ("input", "output", "cache_read", "cache_write", "cache_write_1h", "reasoning")
"""The fields of `Tokens`, in the order in which they are stored."""
# Version 0.1.0 kept these of a span as they came, though some instrumentations leave the parts out.
_OF_A_SPAN = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cached_tokens": "cache_read",
    "reasoning_tokens": "reasoning",
}


class Charge(NamedTuple):
    """No content. A name that is not known is empty."""

    run_no: int
    run_id: str
    seq: int
    at: int
    agent: str
    provider: str
    model: str
    failed: int
    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    reasoning: int
    cost: int
    """What a budget in dollars was charged for it, or 0."""


def needs_recount(facts: Mapping[str, Any]) -> bool:
    """Version 0.1.0 left out cached, thinking and cut-off tokens, and its facts are hashed."""
    return "cached" not in facts


def noted_counts(facts: Mapping[str, Any]) -> list[int]:
    usage, written = (_padded(facts.get(name), 2) for name in ("usage", "cache_written"))
    return _safe([*usage, facts.get("cached"), *written, facts.get("reasoning")])


def kept_recounts(erasure_facts: Mapping[str, Any]) -> dict[int, list[int]]:
    """By seq, from the facts of `run.erased`."""
    kept = erasure_facts["data"].get("recounts")
    rows = (_padded(each, 1 + len(COUNTS)) for each in (kept if isinstance(kept, list) else ()))
    return {seq: _safe(counts) for seq, *counts in rows if isinstance(seq, int)}


def recounted(event_type: str, data: Mapping[str, Any]) -> list[int] | None:
    """From the content of one of the `REPLIES`. None if that holds no usage."""
    reply = data.get("partial") if event_type == "model.failed" else data
    usage = reply.get("usage") if isinstance(reply, dict) else None
    used = count_usage(usage)
    if isinstance(usage, dict) and usage.keys() <= _OF_A_SPAN.keys():
        used = Tokens(
            **{count: tokens(usage, name) for name, count in _OF_A_SPAN.items()}
        ).with_parts_in_wholes()
    return [getattr(used, name) for name in COUNTS] if any(used) else None


def counts_in(event: Event) -> list[int]:
    """As far as the event alone tells. Once it is erased, only its run knows what 0.1.0 left out."""
    if COPIED in event.facts:
        return []
    if event.type in REPLIES and needs_recount(event.facts):
        return [] if event.erased else recounted(event.type, event.data) or noted_counts(event.facts)
    return noted_counts(event.facts)


def _padded(numbers: Any, length: int) -> list[Any]:
    return [*(numbers if isinstance(numbers, list) else ()), *[0] * length][:length]


def _safe(numbers: list[Any]) -> list[int]:
    """A restored run's facts are another writer's, and one bad number must not hold up the whole index."""
    named = dict(zip(COUNTS, numbers, strict=True))
    return [tokens(named, name) for name in COUNTS]
