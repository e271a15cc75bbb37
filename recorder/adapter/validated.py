"""A call's arguments after a framework has validated them: to be approved and logged, and to be compared."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr

from firstcause.eventstore.codec import json_safe
from firstcause.recorder.adapter.arguments import is_a_reading_of

_ABSENT: Any = object()


class Validated(NamedTuple):
    arguments: Any
    """What was given, but with each value that a validator changed. Coercion and defaults are no change."""
    received: Any
    """What the function gets, without defaults: one that is made anew each time would hide a duplicate."""


def validated(given: Any, parsed: Any, schema: Any = None) -> Validated:
    """`schema` is the class from whose fields `parsed` was taken, if it is a dict of keywords."""
    if isinstance(parsed, RootModel):
        parsed = parsed.root
    elif isinstance(parsed, SecretStr | SecretBytes | Secret):
        # One that a validator looked up is not for the log.
        shown = str(parsed) if given is _ABSENT else given
        return Validated(shown, shown)
    if fields := _fields_of(schema or type(parsed)):
        return _by_field(given if isinstance(given, dict) else {}, parsed, fields)
    if isinstance(parsed, dict) and isinstance(given, dict):
        names = json_safe(dict.fromkeys(parsed))
        inner = {n: validated(given.get(n, _ABSENT), v) for n, v in zip(names, parsed.values(), strict=True)}
        return Validated(*({name: pair[side] for name, pair in inner.items()} for side in (0, 1)))
    if isinstance(parsed, list | tuple) and isinstance(given, list) and len(parsed) == len(given):
        pairs = [validated(*pair) for pair in zip(given, parsed, strict=True)]
        return Validated(*([pair[side] for pair in pairs] for side in (0, 1)))
    plain = json_safe(parsed)
    if isinstance(plain, dict) and "$object" in plain and given is not _ABSENT:
        return Validated(given, given)  # such as the row that an id was looked up as
    return Validated(given if given is not _ABSENT and is_a_reading_of(given, parsed) else plain, plain)


def own_copy(value: Any) -> Any:
    """For code that may change it. A connection, or the like, cannot be copied and is shared."""
    with suppress(Exception):
        return deepcopy(value)
    return {name: own_copy(each) for name, each in value.items()} if type(value) is dict else value


class _Field(NamedTuple):
    alias: str | None
    default: Any
    has_factory: bool


def _fields_of(kind: Any) -> dict[str, _Field]:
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


def _by_field(given: dict[str, Any], parsed: Any, fields: Mapping[str, _Field]) -> Validated:
    if not isinstance(parsed, dict):
        extra = getattr(parsed, "model_extra", None) or {}
        parsed = {name: getattr(parsed, name, None) for name in fields} | extra
    arguments, received = dict(given), {}
    for name, value in parsed.items():
        field = fields.get(name, _Field(None, _ABSENT, False))
        key = field.alias if field.alias and (field.alias in given or name not in given) else name
        is_default = value is field.default or (value == field.default) is True
        if key in given or not (is_default or field.has_factory):
            arguments[key], own = validated(given.get(key, _ABSENT), value)
            if not (is_default or (field.has_factory and own in ([], {}))):
                received[field.alias or name] = own
    return Validated(arguments, received)
