"""What programs save beside a message or a response: its time, model, usage and how it ended."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter, ValidationError

from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.projections.drafts import present

_TIMES = ("timestamp", "created_at", "createdAt", "created", "createTime", "create_time")
_MODELS = ("model_name", "model", "modelId", "model_id", "modelVersion", "model_version")
_USAGES = ("usage_metadata", "usageMetadata", "usage", "totalUsage", "token_usage", "tokenUsage")
_FINISHES = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_HOLDERS = ("response_metadata", "metadata", "response", "raw_data")
_WAYS_IN = (*_HOLDERS, "choices", "candidates")
_WAYS_TO_A_TIME = frozenset((*_TIMES, *_WAYS_IN))
_WAYS_TO_A_DETAIL = frozenset((*_MODELS, *_USAGES, *_FINISHES, *_WAYS_IN))
# A small number is an offset or a counter, and no time.
_EARLIEST = datetime(2010, 1, 1, tzinfo=UTC)
_LATEST = datetime(9000, 1, 1, tzinfo=UTC)
_MOMENT = TypeAdapter(datetime)


def as_name(value: Any) -> str | None:
    is_name = isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()
    return value if is_name else None


def time_in(saved: Any) -> datetime | None:
    """ISO 8601, or seconds or milliseconds since 1970. A time with no zone is taken for UTC."""
    if not isinstance(saved, dict) or _WAYS_TO_A_TIME.isdisjoint(saved):
        return None
    for value in _values(_places(saved), _TIMES):
        with suppress(ValidationError):
            moment = _MOMENT.validate_python(value)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
            if _EARLIEST < moment < _LATEST:
                return moment
    return None


def reply_details(saved: Any) -> dict[str, Any]:
    """The `model`, `usage` and `finish_reason` of a `model.responded`, as far as they are given."""
    if not isinstance(saved, dict) or _WAYS_TO_A_DETAIL.isdisjoint(saved):
        return {}
    places = _places(saved)
    return present(
        model=next(filter(as_name, _values(places, _MODELS)), None),
        usage=next((each for each in _values(places, _USAGES) if isinstance(each, dict)), None),
        finish_reason=next(filter(as_name, _values(places, _FINISHES)), None),
    )


def _places(saved: dict[str, Any]) -> list[dict[str, Any]]:
    places = [saved, *(saved[key] for key in _HOLDERS if isinstance(saved.get(key), dict))]
    match saved:
        case {"choices": [dict(first), *_]} | {"candidates": [dict(first), *_]}:
            places.append(first)
    return places


def _values(places: list[dict[str, Any]], keys: tuple[str, ...]) -> list[Any]:
    return [place[key] for place in places for key in keys if place.get(key)]
