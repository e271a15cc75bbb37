"""A call's arguments as its function receives them, after the framework's validation and hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter

from firstcause.eventstore.codec import json_safe
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.defaults import without_defaults
from firstcause.recorder.schemas import Mismatch, arguments_in

_ABSENT: Any = object()

_Unhooked = Callable[[], tuple[Any, Any]]
"""A value as validation alone makes it. Twice, to find a default that is made afresh, such as a timestamp."""


@dataclasses.dataclass(frozen=True)
class Received:
    shown: Any
    """For the log and for a person: the model's arguments, but for the values that something changed.

    Coercion and defaults are no change.
    """
    compared: dict[str, Any] | None
    """To tell the same write: as coerced, and without defaults. None unless the arguments are an object."""
    schema: Mapping[str, Any] | None = None


def received(
    given: Any,
    values: Any,
    *,
    kind: Any = None,
    schema: Mapping[str, Any] | None = None,
    without_hooks: Callable[[], Any] | None = None,
) -> Received:
    """`given` is what the model wrote, once parsed, and `values` is what the function is about to get.

    Defaults are known from the classes in `values`, and from `kind` if they are the keywords of that class.
    Where hooks may change them, `without_hooks` validates `given` anew, and `schema` is its JSON Schema.
    """

    @cache
    def unhooked() -> tuple[Any, Any]:
        assert without_hooks
        try:
            return without_hooks(), without_hooks()
        except Exception:  # only a hook made them valid
            return {}, {}

    shown, compared = _read("", given, values, unhooked if without_hooks else None, kind)
    if not isinstance(compared, dict):
        return Received(shown, None, schema)
    return Received(shown, compared if schema is None else without_defaults(compared, schema), schema)


def as_object(arguments: Any) -> dict[str, Any]:
    """Of an object or its JSON text. Empty for anything else."""
    try:
        return arguments_in(arguments)
    except Mismatch:
        return {}


def own_copy(value: Any) -> Any:
    """For code that may change it. A connection, or the like, cannot be copied and is shared."""
    with suppress(Exception):
        return deepcopy(value)
    return {name: own_copy(each) for name, each in value.items()} if type(value) is dict else value


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a model, a data class or a mapping, by the names that the model uses."""
    if (attributes := _attributes_of(value)) is None:
        return None
    declared = _declared_by(type(value))
    return {declared.get(name, _UNDECLARED).alias or name: each for name, each in attributes.items()}


class _Field(NamedTuple):
    alias: str | None
    default: Any
    has_factory: bool

    def is_default(self, value: Any) -> bool:
        return value is self.default or (value == self.default) is True


_UNDECLARED = _Field(None, _ABSENT, False)


def _read(name: str, given: Any, value: Any, unhooked: _Unhooked | None, kind: Any = None) -> tuple[Any, Any]:
    """What to show of one value, and what to compare."""
    if isinstance(value, RootModel):
        value = value.root
    # Where no hook can have replaced it, what cannot be shown is known by what the model wrote.
    if not unhooked and isinstance(value, SecretStr | SecretBytes | Secret):
        shown = str(value) if given is _ABSENT else given
        return shown, shown
    if isinstance(given, list) and isinstance(value, list | tuple) and len(given) == len(value):
        items = [_read(name, each, value[at], _below(unhooked, at)) for at, each in enumerate(given)]
        return [shown for shown, _ in items], [compared for _, compared in items]
    declared, attributes = _declared_by(kind or type(value)), _attributes_of(value)
    if attributes is not None and (isinstance(given, dict) or (declared and not unhooked)):
        return _read_fields(given if isinstance(given, dict) else {}, attributes, declared, unhooked)
    plain = json_safe(value)
    if given is not _ABSENT and isinstance(plain, dict) and "$object" in plain and not unhooked:
        return given, given  # such as the row that an id was looked up as
    if given is not _ABSENT and _is_a_reading_of(given, value):
        return given, json_safe(value.normalize()) if isinstance(value, Decimal) else plain
    changed = _without_credentials(name, plain)
    return changed, changed


def _read_fields(
    given: dict[str, Any], values: dict[str, Any], declared: dict[str, _Field], unhooked: _Unhooked | None
) -> tuple[Any, Any]:
    shown, compared = {}, {}
    for attribute, value in values.items():
        field = declared.get(attribute, _UNDECLARED)
        name = field.alias or attribute
        key = attribute if attribute in given and name not in given else name
        if key in given:
            shown[key], own = _read(key, given[key], value, _below(unhooked, name))
            if unhooked or not (field.is_default(value) or (field.has_factory and own in ([], {}))):
                compared[name] = own
        elif unhooked:
            found = (_part(each, name) for each in unhooked())
            default, again = (each if each is _ABSENT else json_safe(each) for each in found)
            if default == again and default is not _ABSENT:
                compared[name] = _without_credentials(name, default)
            if default == again and default != json_safe(value):
                shown[key] = _without_credentials(key, json_safe(value))
        elif not (field.is_default(value) or field.has_factory):
            shown[key], compared[name] = _read(key, _ABSENT, value, None)

    def is_ignored(key: str) -> bool:
        """What validation ignores was never the function's to get, so its absence is no change."""
        return (given[key] is None or _part(unhooked()[0], key) is _ABSENT) if unhooked else bool(declared)

    return {key: each for key, each in given.items() if key in shown or is_ignored(key)} | shown, compared


def _below(unhooked: _Unhooked | None, key: str | int) -> _Unhooked | None:
    if unhooked is None:
        return None
    return lambda: (_part(unhooked()[0], key), _part(unhooked()[1], key))


def _part(value: Any, key: str | int) -> Any:
    value = value.root if isinstance(value, RootModel) else value
    if isinstance(key, int):
        return value[key] if isinstance(value, list | tuple) and key < len(value) else _ABSENT
    return (fields_of(value) or {}).get(key, _ABSENT)


def _attributes_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(zip(json_safe(dict.fromkeys(value)), value.values(), strict=True))
    declared = _declared_by(type(value))
    if not (declared or isinstance(value, BaseModel)):
        return None
    return {name: getattr(value, name, None) for name in declared} | (
        getattr(value, "model_extra", None) or {}
    )


def _declared_by(kind: Any) -> dict[str, _Field]:
    """The fields of a data class, or of a model of pydantic 1 or 2."""
    if not isinstance(kind, type):
        return {}
    if dataclasses.is_dataclass(kind):
        return {
            each.name: _Field(None, each.default, each.default_factory is not dataclasses.MISSING)
            for each in dataclasses.fields(kind)
        }
    known = kind.model_fields if issubclass(kind, BaseModel) else getattr(kind, "__fields__", {})
    return {
        name: _Field(_alias_of(each), each.default, each.default_factory is not None)
        for name, each in known.items()
    }


def _alias_of(field: Any) -> str | None:
    for_input = getattr(field, "validation_alias", None)
    return for_input if isinstance(for_input, str) else field.alias


@lru_cache(maxsize=256)
def _validator_of(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _is_a_reading_of(given: Any, value: Any) -> bool:
    """As 5 is of "5", and a date of its text."""
    try:
        kind: type = type(value)
        return bool(given == json_safe(value) or _validator_of(kind).validate_python(given) == value)
    except Exception:
        return False


def _without_credentials(name: str, plain: Any) -> Any:
    """A hook may add a key that the model is never to see."""
    return mask({name: plain}).popitem()[1]
