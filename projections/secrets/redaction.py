"""Takes credentials out of what is stored (`redact`) and out of what is shown (`mask`)."""

import base64
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from firstcause.eventstore.codec import bytes_of
from firstcause.projections.secrets import literals
from firstcause.projections.secrets.abridging import STAND_IN, Abridged
from firstcause.projections.secrets.credentials import (
    REDACTED,
    Name,
    Span,
    find,
    has_stem,
    kind_of_name,
    looks_generated,
    looks_random,
)

__all__ = ["REDACTED", "credentials_in", "mask", "redact", "redact_text"]

Finder = Callable[[str], Iterable[Span]]
MASK = "\0" * len(REDACTED)
"""How a finder is shown what is already hidden."""

# Under these keys of a JSON Schema, "password" names a field's description and not its value.
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
# What may be read beside a credential: {"auth": {"type": "oauth2", "token": …}}.
_LABELS = ("type", "kind", "scheme", "method", "name", "id", "description", "scope", "user", "username")
_SHORTEST = len("pwd=x")
# Each level of JSON within a string is read once more, so what lies deeper is hidden unread.
_DEEPEST = 8
# With more credentials than this, a text is searched again only if a word touches one of them.
_MANY = 1000
_BARED = re.compile(re.escape(REDACTED) + r"[\w-]")
_LISTS = (list, tuple)
_WORTH_ABRIDGING = 4096
# Work is counted in values of JSON that are read. A text that would take more is hidden whole.
_FREE_WORK = 60_000
_CHARACTERS_PER_WORK = 16
_WORK_OF_A_STRETCH = 2
_WORK_OF_A_READING = 12


def redact_text(text: str) -> str:
    """The text with each credential replaced by `[redacted]`."""
    return _Cleaner(strict=True).text(text)


def redact(value: Any, also: Finder | None = None) -> Any:
    """A copy of a JSON value without its credentials, for an error or a request's parameters.

    `also` finds further secrets, which are known from elsewhere.
    """
    return _Cleaner(strict=True, also=also).walk(value)


def mask(value: Any) -> Any:
    """The same for a view of messages and results, where `token` and `auth` are often everyday words."""
    return _Cleaner(strict=False).walk(value)


def credentials_in(value: Any) -> list[str]:
    """What `mask` hides. JSON is read however long that takes, since its secrets are wanted one by one."""
    cleaner = _Cleaner(strict=False, free_work=math.inf)
    cleaner.walk(value)
    return [each for each in cleaner.removed if each != STAND_IN]


class _TooMuchToRead(Exception):
    pass


class _Cleaner:
    __slots__ = ("also", "depth", "free_work", "removed", "seen", "strict", "work_left")

    def __init__(self, *, strict: bool, also: Finder | None = None, free_work: float = _FREE_WORK) -> None:
        self.free_work = self.work_left = free_work
        self.strict = strict
        self.also = also
        self.depth = 0
        self.removed: list[str] = []
        self.seen: dict[str, str] = {}

    def text(self, text: str) -> str:
        if len(text) < _SHORTEST and not (self.also and text):
            return text
        if (clean := self.seen.get(text)) is None:
            holds_json = ("{" in text or "[" in text or text[0] == '"') and _needs_reading(text)
            clean = self.seen[text] = self._prose(self._json_within(text) if holds_json else text)
        return clean

    def _prose(self, text: str) -> str:
        # Taking one credential out can bare the edge of its neighbour.
        for again in range(4):
            spans = find(text, strict=self.strict)
            if self.also and not again:
                # The secret "act" is not quoted by "[redacted]".
                spans += self.also(text.replace(REDACTED, MASK))
            if not spans:
                break
            parts: list[str] = []
            done = 0
            for start, end in sorted(spans):
                self.removed.append(text[start:end])
                if start > done or not parts:
                    parts += (text[done:start], REDACTED)
                if end > done:
                    done = end
            before, text = text, "".join(parts) + text[done:]
            if text == before or (len(spans) > _MANY and not _BARED.search(text)):
                break
        return text

    def _spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise _TooMuchToRead

    def _json_within(self, text: str) -> str:
        if self.depth:
            return self._stretches(text)
        self.work_left = self.free_work + len(text) // _CHARACTERS_PER_WORK
        try:
            return self._stretches(text)
        except _TooMuchToRead:
            return REDACTED

    def _stretches(self, text: str) -> str:
        parts: list[str] = []
        done = 0
        known: dict[tuple[str, str], str] = {}
        for match in literals.stretches(text):
            stretch = match[0]
            if '"' not in stretch and "'" not in stretch:
                continue
            self._spend(_WORK_OF_A_STRETCH)
            name = literals.name_before(match)
            if (clean := known.get((name, stretch))) is None:
                wanted = kind_of_name(name) or _needs_reading(stretch)
                clean = known[name, stretch] = self._stretch(name, stretch) if wanted else stretch
            if clean != stretch:
                parts += (text[done : match.start()], clean)
                done = match.end()
        return "".join(parts) + text[done:]

    def _stretch(self, name: str, stretch: str) -> str:
        if self.depth == _DEEPEST:
            return REDACTED
        # A secret that is known from elsewhere may be in any string, under any escapes.
        if len(stretch) >= _WORTH_ABRIDGING and not self.also and STAND_IN not in stretch:
            abridged = Abridged(stretch, self._spend, strict=self.strict)
            if (clean := abridged.restored(self._read(name, abridged.text))) is not None:
                return clean
        return self._read(name, stretch)

    def _read(self, name: str, stretch: str) -> str:
        self._spend(_WORK_OF_A_READING + literals.most_values(stretch))
        self.depth += 1
        try:
            values = literals.read(stretch)
            clean = [self._under(name, value) for value in values[:1]] + self._list(values[1:], "")
            return stretch if clean == values else literals.rewritten(stretch, values, clean)
        except RecursionError:
            return REDACTED
        finally:
            self.depth -= 1

    def walk(self, value: Any, parent: str = "") -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return self._dict(value, parent)
        return self._list(value, parent) if isinstance(value, _LISTS) else value

    def _list(self, items: Sequence[Any], parent: str) -> list[Any]:
        if parent and "header" in parent.lower() and all(isinstance(item, str) for item in items):
            # name, value, name, …
            return [self._under(items[i - 1] if i % 2 else "", item) for i, item in enumerate(items)]
        copy: list[Any] = []
        before = None
        for item in items:
            if isinstance(item, str):  # ["mysql", "--password", …]
                if isinstance(before, str) and before[:2] == "--" and item[:1] != "-":
                    copy.append(self._under(before, item))
                else:
                    copy.append(self.text(item))
            elif isinstance(item, dict):
                copy.append(self._dict(item, parent))
            elif not isinstance(item, _LISTS):
                copy.append(item)
            elif len(item) == 2 and self._names_a_pair(item[0]):
                copy.append([item[0], self._under(item[0], item[1])])
            else:
                copy.append(self._list(item, parent))
            before = item
        return copy

    def _names_a_pair(self, name: Any) -> bool:
        if not isinstance(name, str) or (kind := kind_of_name(name[-64:])) is None:
            return False
        return (self.strict or kind is Name.HEADER or "-" in name) and self.text(name) == name

    def _dict(self, value: dict[Any, Any], parent: str) -> dict[Any, Any]:
        if self.strict and "$bytes" in value and (raw := bytes_of(value)) is not None:
            text = raw.decode("latin-1")
            clean = self.text(text)
            if clean == text:
                return value
            return {"$bytes": base64.b64encode(clean.encode("latin-1", "backslashreplace")).decode()}
        copy: dict[Any, Any] = {}
        for key, item in value.items():
            name = key if isinstance(key, str) else ""
            if (len(name) > 15 or self.also) and (clean := self.text(name)) != name:
                key = clean if clean not in copy and clean not in value else f"{clean} {len(copy)}"
            if name in ("value", "Value"):  # {"name": "Authorization", "value": …}
                label = value.get("name") or value.get("key") or value.get("Name") or value.get("Key")
                name = label if isinstance(label, str) else name
            if parent in _SCHEMA_MAPS and isinstance(item, dict):
                copy[key] = self._dict(item, "")
            elif kind := kind_of_name(name[-64:]):
                copy[key] = self._hidden(item, kind)
            else:
                copy[key] = self.walk(item, name)
        return copy

    def _under(self, name: str, value: Any) -> Any:
        kind = kind_of_name(name[-64:])
        return self.walk(value, name) if kind is None else self._hidden(value, kind)

    def _hidden(self, value: Any, kind: Name) -> Any:
        """What stands under a credential's name. Its structure is kept."""
        if kind is Name.OPAQUE or (kind is Name.WEAK and not self.strict):
            if isinstance(value, list | tuple):  # "auth": [user, password]
                return [self._hidden(item, Name.OPAQUE) for item in value]
            looks_secret = looks_generated if kind is Name.OPAQUE else looks_random
            return self._remove(value) if isinstance(value, str) and looks_secret(value) else self.walk(value)
        if isinstance(value, dict):
            if (raw := bytes_of(value)) is not None:
                return self._remove(raw.decode("latin-1"))
            return {
                key: item if key in _LABELS else self._hidden(item, kind)
                for key, item in self._dict(value, "").items()
            }
        if isinstance(value, list | tuple):
            return [self._hidden(item, kind) for item in value]
        if isinstance(value, str):
            return self._remove(value) if value else value
        return self._remove(str(value)) if type(value) is int and kind is Name.PASSWORD else value

    def _remove(self, credential: str) -> str:
        self.removed.append(credential)
        return REDACTED


def _needs_reading(text: str) -> bool:
    """Without a credential's name, an escape or bytes, JSON holds only what its text shows."""
    return "\\" in text or has_stem(text) or "$bytes" in text
