"""A graph's values as plain JSON, which masking can read, and in which nothing large is written twice.

LangGraph's serializer says how each object is opened apart and rebuilt. Its binary form is never stored.
An object, and the beginning of a long list or dict, is a *piece*: stored once, and then named by its id.
"""

import base64
import dataclasses
import enum
import math
import secrets
import sys
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import EXT_CONSTRUCTOR_POS_ARGS, EXT_PYDANTIC_V2, JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel, SecretBytes, SecretStr

from firstcause import Refused
from firstcause.adapter import codec, mask, redact, redact_text

_SERDE = JsonPlusSerializer(pickle_fallback=False, allowed_msgpack_modules=None)
_SHORTEST_SHARED: dict[type, int] = {list: 8, dict: 24}
_PACKABLE = range(-(2**63), 2**64)
_SECRETS = (SecretStr, SecretBytes)

_ROOTS: dict[type, int] = {list: -1, dict: -2}
_contents_of = attrgetter("__class__", "__dict__", "__pydantic_extra__")
"""All that a message holds."""

Classes = set[tuple[str, str]]
"""The modules and names of the classes that a value would be built from."""


class _Messages(NamedTuple):
    """A list of messages, as it was when it was last encoded."""

    contents: list[Any]
    piece: str


class _Object(NamedTuple):
    """One of msgpack's extension values, opened."""

    code: int
    parts: Any


def _unpacked(packed: bytes) -> Any:
    return ormsgpack.unpackb(
        packed, ext_hook=lambda code, data: _Object(code, _unpacked(data)), option=ormsgpack.OPT_NON_STR_KEYS
    )


def _packed(value: Any) -> bytes:
    return ormsgpack.packb(value, option=ormsgpack.OPT_NON_STR_KEYS)


class Values:
    """The pieces of one thread. Not thread-safe."""

    def __init__(self) -> None:
        self.unsent: dict[str, Any] = {}
        self._pieces: dict[str, Any] = {}
        self._objects: dict[bytes, str] = {}
        # A trie of the lists and dicts that are pieces. It is flat, so that a copy is cheap.
        self._following: dict[tuple[int, bytes], int] = {}
        self._piece_at: dict[int, str] = {}
        self._end_of: dict[str, int] = {}
        # Every checkpoint holds every message. These spare doing the same work for each again.
        self._messages: dict[str, tuple[Any, Any]] = {}
        self._lists: dict[str, _Messages] = {}
        self._packed: dict[str, tuple[Any, Classes]] = {}
        self._built: dict[Any, Any] = {}

    def learn(self, pieces: dict[str, Any]) -> None:
        for name, piece in pieces.items():
            self.unsent.pop(name, None)
            if name not in self._pieces:
                self._index(name, piece)

    def stored(self) -> "Values":
        """A copy that knows the pieces which are in the log, for an event that may never get there."""
        copy = Values()
        if self.unsent:
            copy.learn({name: piece for name, piece in self._pieces.items() if name not in self.unsent})
            return copy
        copy._pieces, copy._objects = self._pieces.copy(), self._objects.copy()
        copy._following, copy._piece_at = self._following.copy(), self._piece_at.copy()
        copy._end_of = self._end_of.copy()
        return copy

    def _index(self, name: str, piece: dict[str, Any]) -> None:
        self._pieces[name] = piece
        if "more" not in piece:
            self._objects[codec.dumps(piece)] = name
            return
        node = self._end_of[piece["after"]] if "after" in piece else _ROOTS[type(piece["more"])]
        for entry in _entries(piece["more"]):
            node = self._following.setdefault((node, codec.dumps(entry)), len(self._following))
        self._piece_at[node], self._end_of[name] = name, node

    def _add(self, piece: dict[str, Any]) -> str:
        # Not a digest, which would let a reader of the masked log test guesses at a secret.
        name = secrets.token_hex(6)
        self._index(name, piece)
        self.unsent[name] = piece
        return name

    def encode(self, value: Any, share: bool = True) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str) or (kind is int and value in _PACKABLE):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is list and share and (name := self._message_list(value)):
            return {"$piece": name}
        if kind in (list, tuple):
            return self._shared([self.encode(item, share) for item in value], share)
        if kind is dict:
            entries = {
                self._key(key): self.encode(item, share and not _names_a_secret(key))
                for key, item in value.items()
            }
            return self._shared(entries, share)
        if isinstance(value, bytes | bytearray):
            return _bytes(value)
        if isinstance(value, BaseException):
            return redact_text(repr(value))
        if isinstance(value, BaseMessage) and value.id and share:
            return self._message(value.id, value)
        if kind is Send and value.timeout is None:  # it may carry the whole state, which is mostly known
            value = _Object(EXT_CONSTRUCTOR_POS_ARGS, [Send.__module__, "Send", [value.node, value.arg]])
        elif kind is not _Object:
            return self.encode(_taken_apart(value), share)
        return self._object(value, share)

    def _key(self, key: Any) -> str:
        if type(key) is str and not key.startswith("$"):
            return key
        return "$:" + codec.dumps(self.encode(key, share=False)).decode()

    def _message(self, message_id: str, message: BaseMessage) -> Any:
        """Comparing a message is far cheaper than encoding it again."""
        contents, known = _contents_of(message), self._messages.get(message_id)
        with suppress(ValueError):  # an array in it compares element by element
            if known and known[0] == contents:
                return known[1]
        encoded = self.encode(_taken_apart(message))
        self._messages[message_id] = (deepcopy(contents), encoded)
        return encoded

    def _message_list(self, items: list[Any]) -> str | None:
        """The piece for a long list of messages with ids. If it has only grown, only its end is encoded."""
        if len(items) < _SHORTEST_SHARED[list] or not (isinstance(items[0], BaseMessage) and items[0].id):
            return None
        contents, after, known = [], None, self._lists.get(items[0].id)
        with suppress(AttributeError, ValueError):  # not a message, or one with an array
            if known and list(map(_contents_of, items[: len(known.contents)])) == known.contents:
                contents, after = list(known.contents), known.piece
        entries = []
        for each in items[len(contents) :]:
            if not (isinstance(each, BaseMessage) and each.id):
                return None
            entries.append(self._message(each.id, each))
            contents.append(self._messages[each.id][0])
        name = self._piece_for(list, entries, after)
        self._lists[items[0].id] = _Messages(contents, name)
        return name

    def _object(self, value: _Object, share: bool) -> Any:
        code, parts = value
        if isinstance(parts, list) and parts[1:2] in ([kind.__name__] for kind in _SECRETS):
            return {"$object": code, "of": parts[:2], "secret": self.encode(parts[2], share=False)}
        if code == EXT_PYDANTIC_V2 and parts[1] == ToolMessage.__name__ and parts[2]["status"] == "error":
            parts[2]["content"] = redact(parts[2]["content"])  # LangGraph's own node puts the exception here
        piece = {"$object": code, "of": self.encode(parts, share)}
        if code != EXT_PYDANTIC_V2 or not share:
            return piece
        return {"$piece": self._objects.get(codec.dumps(piece)) or self._add(piece)}

    def _shared(self, whole: Any, share: bool) -> Any:
        kind = type(whole)
        if not share or len(whole) < _SHORTEST_SHARED[kind]:
            return whole
        return {"$piece": self._piece_for(kind, _entries(whole), None)}

    def _piece_for(self, kind: type, entries: list[Any], after: str | None) -> str:
        """For the piece `after`, followed by these entries."""
        node, known, name = self._end_of[after] if after else _ROOTS[kind], 0, after
        for count, entry in enumerate(entries, 1):
            if (following := self._following.get((node, codec.dumps(entry)))) is None:
                break
            node = following
            if node in self._piece_at:
                known, name = count, self._piece_at[node]
        if name and known == len(entries):
            return name
        return self._add(({"after": name} if name else {}) | {"more": kind(entries[known:])})

    def decode(self, tree: Any) -> Any:
        classes: Classes = set()
        packed = _packed(self._opened(tree, classes))
        allowed = {each for each in classes if _is_data(*each)}
        return _SERDE.with_msgpack_allowlist(allowed).loads_typed(("msgpack", packed))

    def view(self, channel: dict[str, Any]) -> dict[str, Any]:
        """`decode` for a reader that changes nothing: an object in a list is built once, and then shared."""
        return {self._key_in(key): self._viewed(tree) for key, tree in channel.items()}

    def _viewed(self, tree: Any) -> Any:
        whole = self._whole(tree["$piece"]) if isinstance(tree, dict) and "$piece" in tree else None
        if not isinstance(whole, list):
            return self.decode(tree)
        names = [each.get("$piece") if type(each) is dict else None for each in whole]
        if not all(names):
            return self.decode(tree)
        if new := [name for name in names if name not in self._built]:
            self._built.update(zip(new, self.decode([{"$piece": name} for name in new]), strict=True))
        return [self._built[name] for name in names]

    def _opened(self, tree: Any, classes: Classes) -> Any:
        match tree:
            case list():
                return [self._opened(item, classes) for item in tree]
            case {"$piece": name}:
                return self._opened_piece(name, classes)
            case {"$object": code, "of": described}:
                parts = self._opened([*described, tree["secret"]] if "secret" in tree else described, classes)
                match parts:
                    case [str(module), str(kind), *_]:
                        classes.add((module, kind))
                return ormsgpack.Ext(code, _packed(parts))
            case {"$float": text}:
                return float(text)
            case {"$text": text}:
                return text.encode()
            case {"$bytes": text}:
                return base64.b64decode(text)
            case dict():
                return {self._key_in(key): self._opened(item, classes) for key, item in tree.items()}
        return tree

    def _opened_piece(self, name: str, classes: Classes) -> Any:
        if (known := self._packed.get(name)) is None:
            whole, own = self._whole(name), Classes()
            known = self._opened(whole, own), own
            if "more" not in self._pieces[name]:
                self._packed[name] = known
        classes |= known[1]
        return known[0]

    def _key_in(self, key: str) -> Any:
        if not key.startswith("$:"):
            return key
        opened = self.decode(codec.loads(key[2:].encode()))
        return tuple(opened) if isinstance(opened, list) else opened

    def _whole(self, name: str) -> Any:
        if name not in self._pieces:
            raise Refused("not_found", f"a checkpoint names the piece {name}, which is not in the log")
        piece = self._pieces[name]
        if "more" not in piece:
            return piece
        parts = [piece["more"]]
        while "after" in piece:
            piece = self._pieces[piece["after"]]
            parts.append(piece["more"])
        if isinstance(piece["more"], list):
            return list(chain.from_iterable(reversed(parts)))
        return {key: entry for part in reversed(parts) for key, entry in part.items()}


def _taken_apart(value: Any) -> Any:
    return _unpacked(_SERDE.dumps_typed(value)[1])


def _entries(whole: Any) -> list[Any]:
    return list(whole.items()) if isinstance(whole, dict) else whole


def _bytes(value: bytes | bytearray) -> dict[str, str]:
    try:
        return {"$text": value.decode()}
    except UnicodeDecodeError:
        return {"$bytes": base64.b64encode(value).decode()}


@lru_cache(maxsize=4096)
def _names_a_secret(key: Any) -> bool:
    """Masking hides what is under such a name, so none of it may move into a piece."""
    return isinstance(key, str) and mask({key: ["text"]}) != {key: ["text"]}


def _is_data(module: str, name: str) -> bool:
    """The log may name any callable. Beyond LangGraph's safe list, only loaded data classes are built."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return isinstance(kind, type) and (
        issubclass(kind, (BaseModel, enum.Enum, *_SECRETS))
        or dataclasses.is_dataclass(kind)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )
