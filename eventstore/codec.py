"""The one place where values become JSON bytes and back."""

import base64
import dataclasses
import datetime
import decimal
import enum
import gc
import json
import math
import pathlib
import re
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any

import orjson
from pydantic import BaseModel

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Frozen

MAX_EVENT_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 200
MAX_CONTAINERS = 1_000_000
"""Arrays and objects in an event. Each takes two bytes of JSON or more, and up to 200 bytes of memory."""

# A text of many events may hold more. Lists of messages or spans take more characters than this for each.
_CONTAINERS_IN_ANY_TEXT = 1_200_000
_CHARACTERS_PER_CONTAINER = 20
_CONTAINERS_COPIED_UNMEASURED = 100_000
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

# Python refuses to print or parse a decimal integer of more than 4,300 digits.
_MAX_INTEGER_BITS = 14_000
# orjson reads an integer past 64 bits as a float, so a text that may hold one goes to the standard library.
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def dumps(value: Any) -> bytes:
    """Compact UTF-8 JSON of a value that is already JSON-safe. Keys keep their order."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode()


def loads(text: bytes) -> Any:
    """Reads what `dumps` wrote, exactly."""
    if _may_hold_a_long_number(text):
        return json.loads(text)
    return orjson.loads(text)


def parse(text: bytes | str, *, any_density: bool = False) -> Any:
    """Reads JSON from outside, which may hold NaN, lone surrogates or long integers. Raises ValueError."""
    if len(text) > _CONTAINERS_IN_ANY_TEXT and not any_density:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "surrogatepass")
        if is_too_dense(text):
            raise too_many_containers()
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep() from None


def parse_safe(text: str) -> Any:
    """`json_safe(parse(text))`, and for most texts without the copy: orjson reads nothing that is unsafe."""
    if len(text) <= _CONTAINERS_IN_ANY_TEXT:
        try:
            encoded = text.encode()
            if not _may_hold_a_long_number(encoded) and _is_shallow(value := orjson.loads(encoded)):
                return value
        except ValueError:
            pass
    return json_safe(parse(text))


def _may_hold_a_long_number(text: bytes) -> bool:
    return _LONG_NUMBER in text.translate(_DIGITS_AS_ZERO)


def _is_shallow(parsed: Any) -> bool:
    level, depth = [parsed], 0
    while level and depth < MAX_DEPTH:
        # The items of all the lists and dicts of one level, in one call.
        level, depth = gc.get_referents(*level), depth + 1
    return not level


def most_containers(length: int) -> int:
    """How many arrays and objects a text of this length may hold. This bounds the memory of parsing it."""
    return max(_CONTAINERS_IN_ANY_TEXT, length // _CHARACTERS_PER_CONTAINER)


def is_too_dense(text: str) -> bool:
    if len(text) <= _CONTAINERS_IN_ANY_TEXT:
        return False
    excess = text.count("[") + text.count("{") - most_containers(len(text))
    for string in _STRING.finditer(text):
        if excess <= 0:
            break
        excess -= text.count("[", *string.span()) + text.count("{", *string.span())
    return excess > 0


def canonical(value: Any) -> bytes:
    """The same bytes for values that mean the same: keys sorted, and 2.0 written as 2."""
    return dumps(_in_order(value))


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if type(item := value[key]) is str else _in_order(item) for key in sorted(value)}
    if isinstance(value, list):
        return [item if type(item) is str else _in_order(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def json_safe(value: Any) -> Any:
    """A copy of any value that JSON can hold, in the form that docs/reference/storage.md lists.

    Refuses only what is past a limit, and stops as soon as that is certain.
    """
    copier = _Copier(_CONTAINERS_COPIED_UNMEASURED)
    try:
        return copier.copy(value, 0)
    except Refused:
        if copier.containers_left >= 0:
            raise
    _Measurer(MAX_CONTAINERS).copy(value, 0)
    return _Copier(MAX_CONTAINERS).copy(value, 0)


def bytes_of(value: Any) -> bytes | None:
    """The bytes that `json_safe` stored as this value, or None if it stands for something else."""
    if not (isinstance(value, dict) and len(value) == 1 and isinstance(value.get("$bytes"), str)):
        return None
    try:
        return base64.b64decode(value["$bytes"], validate=True)
    except ValueError:
        return None


def is_plain_text(value: str) -> bool:
    """Whether a text column of either database can hold it."""
    return "\x00" not in value and (value.isascii() or _text(value) == value)


def too_large() -> Refused:
    return Refused("too_large", f"an event may hold at most {MAX_EVENT_BYTES // 2**20} MiB of JSON")


def too_many_containers() -> Refused:
    return Refused("too_large", f"an event may hold at most {MAX_CONTAINERS:,} arrays and objects")


def _too_deep() -> Refused:
    return Refused("too_large", f"an event may be nested to a depth of at most {MAX_DEPTH}")


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        return value.encode("utf-8", "backslashreplace").decode()
    return value


class _Copier:
    __slots__ = ("ancestors", "containers_left", "room")

    def __init__(self, most_containers: int) -> None:
        self.room = MAX_EVENT_BYTES
        self.containers_left = most_containers
        self.ancestors: set[int] = set()

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is dict or kind is list:
            return self._copy_container(value, id(value), depth)
        # Each value takes at least this much JSON, so the count never refuses what would fit.
        self.room -= len(value) + 2 if kind is str else 2
        if self.room < 0:
            raise too_large()
        if kind is str:
            return value if value.isascii() else _text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            if (bits := value.bit_length()) > 64:
                self.room -= bits // 4 - 2
            return value if bits <= _MAX_INTEGER_BITS else hex(value)
        if kind is float:
            return value if math.isfinite(value) else json.dumps(value)
        if id(value) in self.ancestors:
            return {"$cycle": True}
        plain = _plain(value)
        if type(plain) is dict or type(plain) is list:
            return self._copy_container(plain, id(value), depth)
        return self.copy(plain, depth)

    def _copy_container(self, value: Any, identity: int, depth: int) -> Any:
        if identity in self.ancestors:
            return {"$cycle": True}
        # Depth 0 is the event's `data`, so that a result itself may be 200 deep.
        if depth > MAX_DEPTH:
            raise _too_deep()
        if len(value) * 2 > self.room:
            raise too_large()
        self.containers_left -= 1
        if self.containers_left < 0:
            raise too_many_containers()
        self.ancestors.add(identity)
        depth, size = depth + 1, 2
        copied: Any
        if type(value) is list:
            copied = [self.copy(item, depth) for item in value]
        else:
            copied = {}
            for key, item in value.items():
                if type(key) is not str or not key.isascii() or key in copied:
                    key = self._name_for(key, copied, depth)
                else:
                    size += len(key) + 2
                # Most values are such text. Its copy takes no memory, so it can be counted afterwards.
                kind = type(item)
                if kind is str and item.isascii():
                    size += len(item) + 2
                    copied[key] = item
                elif kind is dict or kind is list:
                    copied[key] = self._copy_container(item, id(item), depth)
                elif item is None:
                    size += 2
                    copied[key] = None
                else:
                    copied[key] = self.copy(item, depth)
        self.ancestors.discard(identity)
        self.room -= size
        if self.room < 0:
            raise too_large()
        return copied

    def _name_for(self, key: Any, taken: dict[str, Any], depth: int) -> str:
        name = self.copy(key, depth)
        name = name if type(name) is str else dumps(name).decode()
        while name in taken:  # 1 and "1" are two keys in Python
            name += "'"
        return name


class _Measurer(_Copier):
    """Refuses what a copy would, without the memory of one."""

    def _copy_container(self, value: Any, identity: int, depth: int) -> Any:
        super()._copy_container(value, identity, depth)
        # The stand-ins differ, since they may be an object's keys.
        return self.containers_left


def _plain(value: Any) -> Any:
    """One level of a value, as built-in types."""
    try:
        match value:
            case enum.Enum():
                return value.name if isinstance(value.value, enum.Enum) else _plain_member(value.value)
            case str():
                return str.__str__(value)
            case int():
                return int(value)
            case float():
                return float(value)
            case bytes() | bytearray() | memoryview():
                if len(value) > MAX_EVENT_BYTES:
                    raise too_large()
                return {"$bytes": base64.b64encode(value).decode()}
            case Frozen():
                fields = type(value).model_fields.items()
                return {
                    f.alias or name: getattr(value, name)
                    for name, f in fields
                    if name in value.model_fields_set
                }
            case BaseModel():
                return _plain_member(value.model_dump())
            case Mapping():
                return dict(value)
            case list() | tuple() | deque():
                return list(value)
            case set() | frozenset():
                return sorted(value, key=repr)
            case datetime.date() | datetime.time():
                return value.isoformat()
            case decimal.Decimal() | uuid.UUID() | pathlib.PurePath() | datetime.timedelta():
                return str(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            # A field hidden from repr is usually a secret.
            return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
        # Without its address an object reads the same on a resend.
        shown = _ADDRESS.sub("", repr(value))
    except Refused:
        raise
    except Exception:  # the object's own code failed, and its result must still be kept
        shown = None
    return {"$object": f"{type(value).__module__}.{type(value).__qualname__}", "repr": shown}


def _plain_member(value: Any) -> Any:
    return value if value is None or type(value) in (bool, dict, list) else _plain(value)
