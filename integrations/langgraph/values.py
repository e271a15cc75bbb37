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
from copy import deepcopy
from functools import lru_cache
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

Trie = dict[Any, Any]
"""From an entry to the trie of what may follow it. Under None: the id of the piece that ends here."""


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
        self._beginnings: dict[type, Trie] = {list: {}, dict: {}}
        self._ends: dict[str, Trie] = {}
        self._messages: dict[str, tuple[type, dict[str, Any], Any]] = {}

    def learn(self, pieces: dict[str, Any]) -> None:
        for name, piece in pieces.items():
            self.unsent.pop(name, None)
            if name not in self._pieces:
                self._index(name, piece)

    def stored(self) -> "Values":
        """A copy that knows the pieces which are in the log, for an event that may never get there."""
        copy = Values()
        copy.learn({name: piece for name, piece in self._pieces.items() if name not in self.unsent})
        return copy

    def _index(self, name: str, piece: dict[str, Any]) -> None:
        self._pieces[name] = piece
        if "more" not in piece:
            self._objects[codec.dumps(piece)] = name
            return
        node = self._ends[piece["after"]] if "after" in piece else self._beginnings[type(piece["more"])]
        for entry in _entries(piece["more"]):
            node = node.setdefault(codec.dumps(entry), {})
        node[None], self._ends[name] = name, node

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
        """Every checkpoint holds every message. Comparing one is far cheaper than encoding it again."""
        fields = vars(message) | (message.model_extra or {})
        known = self._messages.get(message_id)
        try:
            if known and known[:2] == (type(message), fields):
                return known[2]
        except ValueError:  # an array in it compares element by element
            pass
        encoded = self.encode(_taken_apart(message))
        self._messages[message_id] = (type(message), deepcopy(fields), encoded)
        return encoded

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
        entries, node = _entries(whole), self._beginnings[kind]
        known, name = 0, None
        for count, entry in enumerate(entries, 1):
            if (following := node.get(codec.dumps(entry))) is None:
                break
            node = following
            if None in node:
                known, name = count, node[None]
        if known < len(entries):
            name = self._add(({"after": name} if name else {}) | {"more": kind(entries[known:])})
        return {"$piece": name}

    def decode(self, tree: Any) -> Any:
        classes: set[tuple[str, ...]] = set()
        packed = _packed(self._opened(tree, classes))
        return _SERDE.with_msgpack_allowlist(classes).loads_typed(("msgpack", packed))

    def _opened(self, tree: Any, classes: set[tuple[str, ...]]) -> Any:
        match tree:
            case list():
                return [self._opened(item, classes) for item in tree]
            case {"$piece": name}:
                return self._opened(self._whole(name), classes)
            case {"$object": code, "of": described}:
                parts = self._opened([*described, tree["secret"]] if "secret" in tree else described, classes)
                if _is_data(parts):
                    classes.add(tuple(parts[:2]))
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

    def _key_in(self, key: str) -> Any:
        if not key.startswith("$:"):
            return key
        opened = self.decode(codec.loads(key[2:].encode()))
        return tuple(opened) if isinstance(opened, list) else opened

    def _whole(self, name: str) -> Any:
        if name not in self._pieces:
            raise Refused("not_found", f"a checkpoint names the piece {name}, which is not in the log")
        chain = [self._pieces[name]]
        if "more" not in chain[0]:
            return chain[0]
        while "after" in chain[-1]:
            chain.append(self._pieces[chain[-1]["after"]])
        return type(chain[0]["more"])(entry for piece in reversed(chain) for entry in _entries(piece["more"]))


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


def _is_data(parts: Any) -> bool:
    """The log may name any callable. Beyond LangGraph's safe list, only loaded data classes are built."""
    match parts:
        case [str(module), str(name), *_]:
            kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            return isinstance(kind, type) and (
                issubclass(kind, (BaseModel, enum.Enum, *_SECRETS))
                or dataclasses.is_dataclass(kind)
                or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
            )
    return False
