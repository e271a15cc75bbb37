"""A call's arguments as its function receives them, after the framework's validation and hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter

from firstcause.eventstore.codec import json_safe
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.defaults import without_defaults
from firstcause.recorder.schemas import Mismatch, arguments_in


@dataclasses.dataclass(frozen=True)
class Received:
    shown: dict[str, Any]
    """For the log and for a person: the model's arguments, but for the values that something changed."""
    compared: dict[str, Any]
    """To tell the same write: as coerced, and without what differs at every call."""
    schema: Mapping[str, Any]


def received(given: Any, values: Any, validate: Callable[[], Any], schema: Mapping[str, Any]) -> Received:
    """`given` is the model's. `validate` gives the `values` that would follow from it without any hook."""

    @cache
    def unhooked() -> tuple[Any, Any]:
        """Twice, to find the defaults that are made afresh, such as a timestamp."""
        try:
            return validate(), validate()
        except Exception:  # only a hook made them valid
            return {}, {}

    shown, compared = _read("", as_object(given), values, unhooked)
    return Received(shown, without_defaults(compared, schema), schema)


def as_object(arguments: Any) -> dict[str, Any]:
    try:
        return arguments_in(arguments)
    except Mismatch:
        return {}


def _read(name: str, given: Any, value: Any, unhooked: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """What to show of one value, and what to compare."""

    def below(key: Any) -> Callable[[], tuple[Any, Any]]:
        return lambda: (_part(unhooked()[0], key), _part(unhooked()[1], key))

    if isinstance(given, list) and isinstance(value, list | tuple) and len(given) == len(value):
        items = [_read(name, each, value[place], below(place)) for place, each in enumerate(given)]
        return [shown for shown, _ in items], [compared for _, compared in items]
    if not isinstance(given, dict) or (fields := fields_of(value)) is None:
        if is_a_reading_of(given, value):
            return given, json_safe(value.normalize() if isinstance(value, Decimal) else value)
        changed = _without_credentials(name, value)
        return changed, changed
    # What validation ignores was never the function's to get.
    shown = {
        key: each
        for key, each in given.items()
        if key in fields or each is None or _part(unhooked()[0], key) is _ABSENT
    }
    compared = {}
    for key, each in fields.items():
        if key in given:
            shown[key], compared[key] = _read(key, given[key], each, below(key))
            continue
        default, again = (found if found is _ABSENT else json_safe(found) for found in below(key)())
        if default == again and default is not _ABSENT:
            compared[key] = _without_credentials(key, default)
        if default == again and default != json_safe(each):
            shown[key] = _without_credentials(key, each)
    return shown, compared


_ABSENT: Any = object()


def _part(value: Any, key: str | int) -> Any:
    if isinstance(key, int):
        return value[key] if isinstance(value, list | tuple) and key < len(value) else _ABSENT
    return (fields_of(value) or {}).get(key, _ABSENT)


def fields_of(value: Any) -> dict[str, Any] | None:
    """By the names that the model uses."""
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        return {(name in declared and declared[name].alias) or name: each for name, each in value}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {str(json_safe(key)): each for key, each in value.items()} if isinstance(value, Mapping) else None


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def is_a_reading_of(given: Any, value: Any) -> bool:
    """As 5 is of "5", and a date of its text."""
    try:
        kind: type = type(value)
        return bool(given == json_safe(value) or _adapter(kind).validate_python(given) == value)
    except Exception:
        return False


def _without_credentials(name: str, value: Any) -> Any:
    """A hook may add a key that the model is never to see."""
    return mask({name: json_safe(value)}).popitem()[1]
