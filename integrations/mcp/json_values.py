"""Reads JSON that a client or a server has sent, and that may have any shape."""

from typing import Any

Json = dict[str, Any]
MISSING: Any = object()


def object_in(value: Any, name: str) -> Json:
    """A member that should be an object. Anything else counts as an empty one."""
    member = value.get(name) if isinstance(value, dict) else None
    return member if isinstance(member, dict) else {}


def value_at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    first, dot, rest = path.partition(".")
    return value_at(value[first], rest) if dot and isinstance(value, dict) and first in value else MISSING


def is_among(value: Any, values: list[Any]) -> bool:
    """To Python, 1 equals True."""
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in values)
