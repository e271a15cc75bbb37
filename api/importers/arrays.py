"""Reads the items of a JSON array one at a time."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from firstcause.api.importers.text_lines import BLANK, Lines
from firstcause.api.importers.value_text import holds_oversized_event, is_too_dense
from firstcause.eventstore import codec

DECODER = json.JSONDecoder()
_NOT_BLANK = re.compile(f"[^{BLANK}]")
_LEAST_READ, _USUAL_READ = 2**12, 2**18
# A number, a literal or an escape that ends this near to the end of the text may go on after it.
_LONGEST_TOKEN = 16


class ArrayReader:
    """Keeps the text that it has read, so that it can give all of it back, until `stream` is called."""

    def __init__(self, lines: Lines, event_keys: Collection[str] | None) -> None:
        self._lines = lines
        self._event_keys = event_keys
        self._text = ""
        self._line = lines.number  # on which the text begins
        self._at = 0
        self._is_streaming = False

    @property
    def held(self) -> int:
        return self._at

    def stream(self) -> None:
        self._is_streaming = True

    def give_back(self) -> None:
        """The text that is not yet read as items, or all of it if it was not streamed."""
        if self._is_streaming:
            self._drop_read_text()
        self._lines.put_back(self._text, self._line)

    def items(self) -> Iterator[tuple[Any, str]]:
        """Each with its text. Raises what the decoder raises, and `Refused` for an item that is too large."""
        self._pass("[")
        if self._next_character() == "]":
            self._pass("]")
            return
        yield self._item()
        while self._pass(",]") == ",":
            yield self._item()

    def _item(self) -> tuple[Any, str]:
        self._next_character()
        while True:
            length = len(self._text)
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > length - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if not (may_go_on and self._read_more()):
                    raise
            else:
                if end <= length - _LONGEST_TOKEN or not self._read_more():
                    start, self._at = self._at, end
                    return value, self._text[start:end]

    def _pass(self, expected: str) -> str:
        found = self._next_character()
        if not found or found not in expected:
            raise json.JSONDecodeError("Expecting ',' delimiter", self._text, self._at)
        self._at += 1
        return found

    def _next_character(self) -> str:
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long item is parsed only a few times."""
        usual = _USUAL_READ if self._is_streaming else _LEAST_READ
        more = self._lines.read(max(usual, len(self._text) - self._at * self._is_streaming))
        if not more:
            return False
        if self._is_streaming:
            self._drop_read_text()
        self._text += more
        if holds_oversized_event(self._text, self._event_keys):
            raise codec.too_large()
        if is_too_dense(self._text):
            raise codec.too_many_containers()
        return True

    def _drop_read_text(self) -> None:
        self._line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :], 0
