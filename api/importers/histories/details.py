"""What programs save beside a message or a response: its time, model, usage and how it ended."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter, ValidationError

from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.projections.drafts import present
from firstcause.projections.providers.provider import tokens

_TIMES = ("timestamp", "created_at", "createdAt", "created", "createTime", "create_time")
_MODELS = ("model_name", "model", "modelId", "model_id", "modelVersion", "model_version")
_USAGES = ("usage_metadata", "usageMetadata", "usage", "totalUsage", "token_usage", "tokenUsage")
_FINISHES = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_HOLDERS = ("response_metadata", "metadata", "response", "raw_data")
_VERCEL_USAGE = frozenset({"promptTokens", "cachedInputTokens", "inputTokenDetails", "reasoningTokens"})
# A small number is an offset or a counter, and no time.
_EARLIEST = datetime(2010, 1, 1, tzinfo=UTC)
_LATEST = datetime(9000, 1, 1, tzinfo=UTC)
_COUNT = TypeAdapter(int)
_MOMENT = TypeAdapter(datetime)


def as_name(value: Any) -> str | None:
    is_name = isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()
    return value if is_name else None


def time_in(saved: Any) -> datetime | None:
    """ISO 8601, or seconds or milliseconds since 1970. A time with no zone is taken for UTC."""
    for value in _values(_places(saved), _TIMES):
        with suppress(ValidationError):
            moment = _MOMENT.validate_python(value)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
            if _EARLIEST < moment < _LATEST:
                return moment
    return None


def reply_details(saved: Any) -> dict[str, Any]:
    """The `model`, `usage` and `finish_reason` of a `model.responded`, as far as they are given."""
    places = _places(saved)
    usage = next((_with_counts(each) for each in _values(places, _USAGES) if isinstance(each, dict)), None)
    return present(
        model=next(filter(as_name, _values(places, _MODELS)), None),
        usage=usage if usage is None or _VERCEL_USAGE.isdisjoint(usage) else _from_vercel(usage),
        finish_reason=next(filter(as_name, _values(places, _FINISHES)), None),
    )


def _places(saved: Any) -> list[dict[str, Any]]:
    if not isinstance(saved, dict):
        return []
    places = [saved, *(saved[key] for key in _HOLDERS if isinstance(saved.get(key), dict))]
    match saved:
        case {"choices": [dict(first), *_]} | {"candidates": [dict(first), *_]}:
            places.append(first)
    return places


def _values(places: list[dict[str, Any]], keys: tuple[str, ...]) -> list[Any]:
    return [place[key] for place in places for key in keys if place.get(key)]


def _with_counts(usage: dict[str, Any]) -> dict[str, Any]:
    """pandas and Protocol Buffers save a whole number as `100.0` or as `"100"`."""
    counts = dict(usage)
    for name, value in usage.items():
        if isinstance(value, dict):
            counts[name] = _with_counts(value)
        elif isinstance(value, float | str):
            with suppress(ValidationError):
                counts[name] = _COUNT.validate_python(value)
    return counts


def _from_vercel(usage: dict[str, Any]) -> dict[str, Any]:
    """The AI SDK has renamed its counts twice, and spells some as Bedrock does, with another meaning."""
    read = tokens(usage, "inputTokenDetails", "cacheReadTokens") or tokens(usage, "cachedInputTokens")
    reasoning = tokens(usage, "outputTokenDetails", "reasoningTokens") or tokens(usage, "reasoningTokens")
    given = tokens(usage, "inputTokens") or tokens(usage, "promptTokens")
    return present(
        # Version 5 passes on Anthropic's count, which leaves the cache out.
        input_tokens=given + read if read > given else given,
        output_tokens=tokens(usage, "outputTokens") or tokens(usage, "completionTokens"),
        cache_read_tokens=read or None,
        cache_write_tokens=tokens(usage, "inputTokenDetails", "cacheWriteTokens") or None,
        output_tokens_details={"reasoning_tokens": reasoning} if reasoning else None,
    )
