"""A file's text, line by line."""

from typing import TextIO

from firstcause.api.importers import value_text
from firstcause.api.importers.value_text import ValueText

BLANK = " \t\r\n\ufeff"  # files joined by `cat` have a byte order mark at each seam


class Lines:
    """A long line is passed on in chunks, and never held whole."""

    def __init__(self, text: TextIO) -> None:
        self.number = 0
        """Of the line that was last looked at."""
        self.was_cut = False
        """The text ended within the line that was last taken."""
        self._text = text
        self._start = ""
        self._put_back = ""
        self._put_back_at = 0

    def peek(self) -> str:
        """How the next line begins. Empty at the end of the text."""
        if not self._start:
            self._start = self._next_piece()
            self.number += 1
        return self._start

    def take(self, into: ValueText | None) -> str:
        """Reads the line that was looked at. Returns its last character that is not blank."""
        piece, self._start, ending = self._start, "", ""
        while piece:
            if into:
                into.add(piece)
            ending = piece.rstrip(BLANK)[-1:] or ending
            self.was_cut = piece[-1] != "\n"
            piece = self._next_piece() if self.was_cut else ""
        return ending

    def read(self, size: int) -> str:
        """Some more text, regardless of lines. `put_back` must follow before lines are read again."""
        start, self._start = self._start, ""
        return start or self._from_put_back(self._put_back_at + size) or self._text.read(size)

    def put_back(self, text: str, line: int) -> None:
        """`text` is read again, as the beginning of this line."""
        rest = self._put_back[self._put_back_at :] or self._text.readline(value_text.CHUNK)
        self._put_back, self._put_back_at, self.number = text + rest, 0, line - 1

    def _next_piece(self) -> str:
        if not self._put_back:
            return self._text.readline(value_text.CHUNK)
        limit = self._put_back_at + value_text.CHUNK
        return self._from_put_back(self._put_back.find("\n", self._put_back_at, limit) + 1 or limit)

    def _from_put_back(self, end: int) -> str:
        piece = self._put_back[self._put_back_at : end]
        self._put_back, self._put_back_at = (self._put_back, end) if end < len(self._put_back) else ("", 0)
        return piece
