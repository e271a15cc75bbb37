"""What changed in a context object, as JSON, and how to make the same change to another.

Only data is kept. A live object, a field that its class hides and a credential are left out by name.
"""

import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, TypeAdapter

from firstcause.adapter import mask

Change = Any
"""A JSON scalar, or an object with a `type` and one of `value`, `items`, `fields` and `left_out`.

`in_place` says that the object stayed the same one, and then `fields` has only those that changed.
"""

ABSENT: Any = object()

_DEEPEST = 40
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SCALARS: dict[str, tuple[type, TypeAdapter[Any]]] = {
    kind.__name__: (kind, TypeAdapter(kind))
    for kind in (
        decimal.Decimal,
        datetime.datetime,
        datetime.date,
        datetime.time,
        datetime.timedelta,
        uuid.UUID,
        pathlib.Path,
    )
}
_MAPPINGS = (dict, Counter, OrderedDict)


class Snapshot:
    """A value as it is now, whatever is done to it later."""

    def __init__(self, value: Any, above: tuple[int, ...] = ()) -> None:
        self.value = value
        self.fields: dict[str, Snapshot] | None = None
        self.items: list[Snapshot] | None = None
        if type(value) in (str, int, float, bool) or id(value) in above or len(above) > _DEEPEST:
            return
        inside = (*above, id(value))
        if (fields := _fields_of(value, is_root=not above)) is not None:
            self.fields = {name: Snapshot(each, inside) for name, each in fields.items()}
        elif isinstance(value, dict):
            self.items = [Snapshot(pair, inside) for pair in list(value.items())]
        elif type(value) in _COLLECTIONS or _is_a_named_tuple(type(value)):
            self.items = [Snapshot(each, inside) for each in list(value)]

    def whole(self, name: str = "") -> Change:
        """`name` is the one that the value stands under, which may give it away as a credential."""
        value, kind = self.value, {"type": _name_of(type(self.value))}
        if self.fields is not None:
            return kind | {
                "fields": {key: each.whole(_below(name, key)) for key, each in self.fields.items()}
            }
        if self.items is not None:
            names = [
                _below(name, str(each.value[0])) if isinstance(value, dict) else name for each in self.items
            ]
            return kind | {"items": list(map(Snapshot.whole, self.items, names))}
        plain = _plain(value)
        shown = value.decode("latin-1") if type(value) is bytes else plain
        if plain is ABSENT or mask({name: shown}) != {name: shown}:
            return kind | {"left_out": True}
        return plain

    def since(self, before: "Snapshot | None", name: str = "") -> Change:
        """`ABSENT` if nothing changed."""
        if before is None:
            return self.whole(name)
        if self._equals(before):
            return ABSENT
        if self.value is not before.value:
            return self.whole(name)
        if self.fields is None or before.fields is None:
            return self.whole(name) | {"in_place": True}
        changes = {
            key: each.since(before.fields.get(key), _below(name, key)) for key, each in self.fields.items()
        }
        fields = {key: each for key, each in changes.items() if each is not ABSENT}
        return self._in_place(fields, before.fields.keys() - self.fields.keys())

    def where(self, changes: list[Change], name: str = "") -> Change:
        """What it holds now in the places that these changes touched."""
        if self.fields is None or not all(_is_partial(each) for each in changes):
            return self.whole(name)
        fields = {
            key: each.where(below, _below(name, key))
            for key, each in self.fields.items()
            if (below := [change["fields"][key] for change in changes if key in change["fields"]])
        }
        removed = {key for change in changes for key in change.get("removed", ())}
        return self._in_place(fields, removed - self.fields.keys())

    def _in_place(self, fields: dict[str, Change], removed: set[str]) -> Change:
        change = {"type": _name_of(type(self.value)), "in_place": True, "fields": fields}
        return change | ({"removed": sorted(removed)} if removed else {})

    def _equals(self, other: "Snapshot") -> bool:
        if type(self.value) is not type(other.value):
            return False
        if self.fields is not None and other.fields is not None:
            mine, theirs = self.fields, other.fields
            return mine.keys() == theirs.keys() and all(mine[key]._equals(theirs[key]) for key in mine)
        if self.items is not None and other.items is not None:
            return len(self.items) == len(other.items) and all(map(Snapshot._equals, self.items, other.items))
        if self.value is other.value:
            return True
        if isinstance(self.value, _Hidden):
            return self.value.value is other.value.value
        return _plain(self.value) is not ABSENT and bool(self.value == other.value)


class _Hidden:
    """Stands for a field that its class keeps out of reprs or dumps, which is usually a secret."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _is_partial(change: Change) -> bool:
    return isinstance(change, dict) and "fields" in change and "in_place" in change


def _below(name: str, key: str) -> str:
    """All that stands under a name such as `credentials` is a credential."""
    below = mask({name: {key: "x", "other": "x"}}).popitem()[1]
    return key if "x" in below.values() else name


def _name_of(kind: type) -> str:
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _is_a_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_a_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel | SimpleNamespace)


def _fields_of(value: Any, *, is_root: bool = False) -> dict[str, Any] | None:
    """The context itself may be of any class. Below it, an object of any other class is a live one."""
    if isinstance(value, dict) or (is_root and isinstance(value, Mapping)):
        entries = dict(value)
        return entries if all(type(key) is str for key in entries) else None
    if not (_is_a_record(type(value)) or (is_root and hasattr(value, "__dict__"))):
        return None
    fields, hidden = dict(getattr(value, "__dict__", {})), []
    if isinstance(value, BaseModel):
        fields |= value.model_extra or {}
        hidden = [name for name, field in type(value).model_fields.items() if field.exclude or not field.repr]
    elif dataclasses.is_dataclass(value):
        declared = [field for field in dataclasses.fields(value) if hasattr(value, field.name)]
        fields |= {field.name: getattr(value, field.name) for field in declared}
        hidden = [field.name for field in declared if not field.repr]
    return {name: _Hidden(each) if name in hidden else each for name, each in fields.items()}


def _plain(value: Any) -> Change:
    kind = type(value)
    if value is None or kind in (str, bool) or (kind is int and abs(value) < 2**63):
        return value
    if kind is float and math.isfinite(value):
        return value
    if kind in (int, float):
        return {"type": kind.__name__, "value": hex(value) if kind is int else str(value)}
    if kind is bytes:
        return {"type": "bytes", "value": value.hex()}
    if isinstance(value, enum.Enum) and value.name in type(value).__members__:
        return {"type": _name_of(kind), "value": value.name}
    for name, (scalar, adapter) in _SCALARS.items():
        if isinstance(value, scalar):
            return {"type": name, "value": adapter.dump_python(value, mode="json")}
    return ABSENT


class Restorer:
    """Makes logged changes again. It imports nothing, and builds only data."""

    def __init__(self) -> None:
        self.missing: set[str] = set()
        """The places that changed, and stay as they were given."""

    def restored(self, current: Any, change: Change, place: str = "context") -> Any:
        """`current` with the change made, or what takes its place. `ABSENT` if there is nothing to put."""
        if not isinstance(change, dict):
            return change
        if "left_out" not in change:
            if not _is_partial(change) and current is not ABSENT and Snapshot(current).whole() == change:
                return current
            build = self._record if "fields" in change else self._collection if "items" in change else None
            made = build(current, change, place) if build else self._scalar(change)
            if made is not ABSENT:
                return made
        self.missing.add(place)
        return current

    def _scalar(self, change: Change) -> Any:
        name, value = change["type"], change["value"]
        if name in _SCALARS:
            return _SCALARS[name][1].validate_python(value)
        if name in ("int", "float", "bytes"):
            return (
                int(value, 16) if name == "int" else float(value) if name == "float" else bytes.fromhex(value)
            )
        kind = self._classes.get(name)
        return kind.__members__.get(value, ABSENT) if isinstance(kind, enum.EnumMeta) else ABSENT

    def _collection(self, current: Any, change: Change, place: str) -> Any:
        old = list(
            current.items() if isinstance(current, dict) else current if type(current) in _COLLECTIONS else ()
        )
        made = (
            self.restored(old[number] if number < len(old) else ABSENT, each, f"{place}[{number}]")
            for number, each in enumerate(change["items"])
        )
        kind = self._classes.get(change["type"], object)
        if not (kind in _COLLECTIONS or issubclass(kind, dict) or _is_a_named_tuple(kind)):
            return ABSENT
        if issubclass(kind, tuple):  # its other items keep their places
            return tuple.__new__(kind, [None if each is ABSENT else each for each in made])
        items = [each for each in made if each is not ABSENT]
        if "in_place" not in change or _name_of(type(current)) != change["type"]:
            return kind(items) if kind in _COLLECTIONS else _mapping(kind, items)
        current.clear()
        if isinstance(current, list | deque):
            current.extend(items)
        else:
            current.update(dict(items) if isinstance(current, dict) else items)
        return current

    def _record(self, current: Any, change: Change, place: str) -> Any:
        is_there = _fields_of(current, is_root=place == "context") is not None
        record = current if is_there and "in_place" in change else self._blank(change["type"])
        if record is ABSENT:
            return ABSENT
        for name, each in change["fields"].items():
            old = _get(current, name) if is_there else ABSENT
            new = self.restored(old, each, f"{place}.{name}")
            if new is ABSENT and not isinstance(record, Mapping):
                new = getattr(record, name, None)
            if new is not ABSENT and (new is not old or record is not current):
                _put(record, name, new)
        for name in change.get("removed", ()):
            (record if isinstance(record, MutableMapping) else vars(record)).pop(name, None)
        return record

    def _blank(self, name: str) -> Any:
        """No constructor runs: it ran when the tool made the object."""
        kind = self._classes.get(name)
        if kind is None or issubclass(kind, dict):
            return ABSENT if kind is None else _mapping(kind, [])
        if issubclass(kind, BaseModel):
            return kind.model_construct()
        return kind.__new__(kind) if _is_a_record(kind) else ABSENT

    @cached_property
    def _classes(self) -> dict[str, type]:
        return {_name_of(kind): kind for kind in _subclasses()}


def _subclasses() -> Iterator[type]:
    """Also those of `__main__` and of functions. Of two with one name, the later one comes last."""
    seen, to_visit = set(), deque([object])
    while to_visit:
        for kind in type.__subclasses__(to_visit.popleft()):
            if id(kind) not in seen:
                seen.add(id(kind))
                to_visit.append(kind)
                if isinstance(getattr(kind, "__module__", None), str):
                    yield kind


def _mapping(kind: type, items: Iterable[Any]) -> Any:
    return kind(dict(items)) if kind in _MAPPINGS else dict(items)


def _get(record: Any, name: str) -> Any:
    return record.get(name, ABSENT) if isinstance(record, Mapping) else getattr(record, name, ABSENT)


def _put(record: Any, name: str, value: Any) -> None:
    if isinstance(record, MutableMapping):
        record[name] = value
    elif not isinstance(record, BaseModel):
        object.__setattr__(record, name, value)
    else:
        is_extra = name not in type(record).model_fields and record.model_extra is not None
        (record.model_extra if is_extra else vars(record))[name] = value  # type: ignore[index]
        record.model_fields_set.add(name)
