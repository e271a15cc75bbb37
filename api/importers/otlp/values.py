"""Attribute values, which any program may have written, as the types that events need."""

import json
import re
from typing import Any

import pydantic_core

from firstcause.api.importers.format import digest_of
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import MAX_NAME_LENGTH

_LIST_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')


def decoded(value: Any) -> Any:
    """The object or array that a text holds as JSON. Any other value, and JSON cut short, stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return codec.parse_safe(value)
        except (ValueError, Refused):
            return value
    return value


def is_cut_list(value: Any) -> bool:
    """Whether it is a JSON list of objects that an SDK's limit on an attribute's length cut short."""
    if not (isinstance(value, str) and _LIST_OF_OBJECTS.match(value)):
        return False
    try:
        pydantic_core.from_json(value.encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def before_the_cut(text: str) -> Any:
    """The values of such a list that are whole. A number at the end may not be."""
    try:
        whole = text.rstrip("0123456789.+-").encode(errors="replace")
        return codec.json_safe(pydantic_core.from_json(whole, allow_partial=True))
    except (ValueError, Refused):
        return []


def as_object(value: Any) -> dict[str, Any]:
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[dict[str, Any]]:
    value = decoded(value)
    return [item for item in map(decoded, value) if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str | None:
    if value is None or value == "":
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode("utf-8", "backslashreplace").decode()


def as_name(value: Any) -> str | None:
    """Fit for an indexed column. Names that differ only past the limit stay different."""
    text = as_text(value) if isinstance(value, str | int) else None
    if text is None:
        return None
    text = text.replace("\x00", "\\x00")
    return text if len(text) <= MAX_NAME_LENGTH else f"{text[: MAX_NAME_LENGTH - 17]}~{digest(text)}"


def as_count(value: Any) -> int | None:
    text = str(value).removesuffix(".0") if isinstance(value, str | int | float) else ""
    return int(text) if text.isdecimal() and len(text) < 16 else None


def digest(*values: Any) -> str:
    return digest_of(values)


def indexed(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The objects of a flattened list: `prefix.0.role` and `prefix.1.role` give two, each with `role`."""
    items: dict[int, dict[str, Any]] = {}
    start = f"{prefix}."
    for key, value in attributes.items():
        if key.startswith(start):
            index, _, rest = key[len(start) :].partition(".")
            if (position := as_count(index)) is not None:
                items.setdefault(position, {})[rest] = value
    return [items[position] for position in sorted(items)]
