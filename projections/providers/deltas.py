"""Adds up the pieces in which a stream sends an object."""

import json
from collections.abc import Mapping
from typing import Any

# Every other text field of a delta is a piece to add to those before it.
_SENT_WHOLE = ("id", "role", "type", "name", "format", "toolUseId", "status")


class _Pieces(list[str]):
    """Joined once at the end, since adding to a string each time is quadratic."""


def joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {name: joined(item) for name, item in value.items()}
    return [joined(item) for item in value] if isinstance(value, list) else value


def parsed_input(text: str) -> Any:
    """A call's arguments that came in pieces. Those that do not parse stay text, which no schema accepts."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def merge(into: dict[str, Any], delta: Mapping[str, Any]) -> None:
    for name, value in delta.items():
        known = into.get(name)
        if isinstance(value, str) and name not in _SENT_WHOLE:
            if not isinstance(known, _Pieces):
                known = into[name] = _Pieces([known] if isinstance(known, str) else [])
            known.append(value)
        elif isinstance(value, bytes) and isinstance(known, bytes):
            into[name] = known + value
        elif isinstance(value, dict):
            into[name] = known if isinstance(known, dict) else {}
            merge(into[name], value)
        elif isinstance(value, list) and isinstance(known, list):
            known.extend(value)
        elif value or known is None:
            into[name] = list(value) if isinstance(value, list) else value
