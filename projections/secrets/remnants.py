"""Finds what is left of a secret beside a mask, as `spike` is of `marlinspike` once `marlin` is hidden.

An error loses its secrets as they become known, and the rest of one may be too short to tell on its own.
"""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from firstcause.projections.secrets.credentials import Span
from firstcause.projections.secrets.fragments import letters_of
from firstcause.projections.secrets.redaction import MASK

_LONGEST = 64  # a longer rest is found as a fragment
_WORD = re.compile(r"""[^\s'"`,;:=/()\[\]{}<>]*(?<![.?\\])""")
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


class Remnants:
    def __init__(self, secrets: Collection[str]) -> None:
        self._forwards = "\0".join([*secrets, ""])
        self._backwards = "\0".join(["", *secrets])[::-1]
        self._secrets = secrets
        self._letters: str | None = None

    def cost(self, text: str) -> int:
        """About how many characters `find` searches."""
        return 8 * text.count(MASK) * len(self._forwards)

    def find(self, text: str) -> Iterator[Span]:
        """Each span includes the mask, so that one mask takes the place of both."""
        pieces, start = text.split(MASK), 0
        for before, after in pairwise(pieces):
            start += len(before)
            end = start + len(MASK)
            before, after = before[-_LONGEST:], after[:_LONGEST]
            word_before, word_after = _first_word(before[::-1])[::-1], _first_word(after)
            left = max(self._size_if_part(word_before), _size_of_end(before[::-1], self._backwards))
            right = max(self._size_if_part(word_after), _size_of_end(after, self._forwards))
            if left or right:
                yield start - left, end + right
            start = end

    def _size_if_part(self, word: str) -> int:
        """In any spelling."""
        if not (letters := letters_of(word)):
            return len(word) if word in self._forwards else 0
        self._letters = self._letters or "\0".join(map(letters_of, self._secrets))
        return len(word) if letters in self._letters or word in self._forwards else 0


def _first_word(text: str) -> str:
    word = _WORD.match(text)
    return word[0] if word else ""


def _size_of_end(text: str, secrets: str) -> int:
    """That of the longest end of a secret with which the text begins, unless it stops within a word."""
    longest = 0
    for size in range(1, len(text) + 1):
        if (part := text[:size]) not in secrets:
            break
        if f"{part}\0" in secrets and _LETTER_OR_DIGIT.search(part) and not text[size : size + 1].isalnum():
            longest = size
    return longest
