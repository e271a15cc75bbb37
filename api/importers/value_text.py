"""Gathers the text of one JSON value, and lets go of it once it holds an event that is far too large."""

import re
from collections.abc import Collection

from firstcause.eventstore import codec
from firstcause.projections.proof.lines import is_within_event_size

CHUNK = 2**20
# An event nearer to its limit is parsed, so that it is measured exactly and breaks only its own record.
_FAR_TOO_LARGE = 2 * codec.MAX_EVENT_BYTES
_TOKEN = re.compile(r'[{}]|"(?P<text>(?:[^"\\]++|\\.)*+)(?:"(?P<key>\s*+:)?|(?P<cut>\\?)\Z)', re.DOTALL)
_INDENT = re.compile(r"\n[ \t]{0,1000}")


def is_too_dense(text: str) -> bool:
    return codec.is_too_dense(text) and not is_within_event_size(text)


def holds_oversized_event(text: str, event_keys: Collection[str] | None) -> bool:
    gathered = ValueText(event_keys)
    for start in range(0, len(text) if len(text) > _FAR_TOO_LARGE else 0, CHUNK):
        gathered.add(text[start : start + CHUNK])
    return gathered.is_oversized


class ValueText:
    def __init__(self, event_keys: Collection[str] | None) -> None:
        """An object that has one of `event_keys` becomes one event. With None, every object does."""
        self.is_oversized = False
        self._event_keys = event_keys
        self._chunks: list[str] = []
        self._pieces: list[str] = []
        self._length = self._pieces_length = 0
        self._scanned_chunks = self._scanned_size = 0
        self._open_string = ""
        self._open_objects: list[tuple[int, bool]] = []
        """Where each began, and whether it is an event."""

    def add(self, piece: str) -> None:
        if self.is_oversized:
            return
        self._pieces.append(piece)
        self._pieces_length += len(piece)
        if self._pieces_length < CHUNK:
            return
        self._chunks.append("".join(self._pieces))
        self._length += self._pieces_length
        self._pieces, self._pieces_length = [], 0
        while self._length > _FAR_TOO_LARGE and self._scanned_chunks < len(self._chunks):
            self._scanned_chunks += 1
            if self._shows_oversized_event(self._chunks[self._scanned_chunks - 1]):
                self.is_oversized, self._chunks = True, []

    def take(self) -> str:
        """The whole text, which this then no longer holds."""
        parts, self._chunks, self._pieces = self._chunks + self._pieces, [], []
        return "".join(parts)

    def _shows_oversized_event(self, chunk: str) -> bool:
        """Counts in whole chunks, and without what only the file's spelling adds, so never too much."""
        before = self._scanned_size
        self._scanned_size += len(_INDENT.sub("", "\n" + chunk)) - 5 * chunk.count("\\u")
        chunk, self._open_string = self._open_string + chunk, ""
        objects = self._open_objects
        for token in _TOKEN.finditer(chunk):
            if token[0] == "{":
                objects.append((self._scanned_size, self._event_keys is None))
            elif token["cut"] is not None:
                self._open_string = '"' + token["cut"]
            elif token[0] == "}" and objects:
                start, is_event = objects.pop()
                if is_event and before - start > _FAR_TOO_LARGE:
                    return True
            elif token["key"] and objects and token["text"] in (self._event_keys or ()):
                objects[-1] = (objects[-1][0], True)
        return any(is_event and self._scanned_size - start > _FAR_TOO_LARGE for start, is_event in objects)
