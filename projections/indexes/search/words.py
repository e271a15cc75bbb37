"""Cuts text into words. Neither database does, so that both find the same, whatever their locale.

What is stored follows from these rules. A change to them needs a migration that empties the index.
"""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator

# These scripts put no space between words, or as Korean does, none before a word's endings. Each of their
# characters, with its marks, counts as a word.
_UNSPACED = (
    "\u0e01-\u0e4f\u0e81-\u0ecf\u0edc-\u0edf"  # Thai and Lao, without their digits
    "\u1000-\u103f\u1050-\u108f\u1780-\u17df"  # Myanmar and Khmer
    "\u1100-\u11ff"  # Hangul, once it is decomposed
    "\u3005-\u3007\u3040-\u312f\u31a0-\u31ff"  # kana and Bopomofo
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
)
_EMOJI = "\u2600-\u27bf\U0001f300-\U0001faff"
_HANGUL_AFTER_THE_FIRST_CONSONANT = "\u1160-\u11ff"
# One of these between two words makes them parts of one identifier, as in A-1 or mia@example.com.
_JOINERS = frozenset("-_.@/:+")

_ASCII_WORD = re.compile("([a-z0-9]+)")
# Such as W2378156 or PaymentDeclined. A random id, with digits among its letters, is none.
_COMPOUND = re.compile(
    "(?<![A-Za-z0-9])(?=[A-Za-z]*(?:[a-z][A-Z]|[A-Z]{2}[a-z]|[0-9]))[A-Za-z]+[0-9]*(?![A-Za-z0-9])"
)
_PART = re.compile("[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])|[0-9]{3,}")
_SEPARATORS_TO_SPACES = bytes(
    code if code > 127 or chr(code).isalnum() or chr(code) in _JOINERS else ord(" ") for code in range(256)
)
_STANDS_ALONE = re.compile(f"[{_UNSPACED}{_EMOJI}]")
_ANY_GAP = rf"(?:[^\w{_EMOJI}]|_)*+"
# Each would decompose into letters, and become part of the word beside it.
_SIGNS = re.compile("[\u2116\u2120\u2122]")
_IGNORED = re.compile(
    "[\u0300-\u036f"  # the accents of Latin, Greek and Cyrillic, which capitals often drop
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670"  # optional in Hebrew and Arabic
    "\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff\U000e0100-\U000e01ef]"  # invisible
)
_DASHES = re.compile("[\u2010-\u2013\u2212]")
_DOTLESS_I = "\u0131"
_CHARACTERS_AT_ONCE = 2**18
_CHARACTERS_MEASURED = 2**10
_CONTEXT = 4


def fold(text: str) -> str:
    """Without case, accents and differences of width. Each character folds to the same length anywhere."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", _SIGNS.sub(" ", text))
    caseless = unicodedata.normalize("NFKD", decomposed.casefold())
    return _DASHES.sub("-", _IGNORED.sub("", caseless)).replace(_DOTLESS_I, "i")


def chunks_of(text: str) -> Iterator[set[bytes]]:
    """The stretches, in UTF-8, that no term reaches across. A long text's come a few at a time."""
    spaced, start = text.encode(errors="replace").translate(_SEPARATORS_TO_SPACES) + b" ", 0
    while (end := spaced.find(b" ", start + _CHARACTERS_AT_ONCE)) != -1:
        yield set(spaced[start:end].split())
        start = end
    yield set(spaced[start:].split())


def terms_in(text: str) -> set[str]:
    """Its words, their parts, and each two that are joined, so that A-1 is as rare as the identifier."""
    word = text.rstrip(".:")
    if word.isascii() and (word.isdigit() or (word.isalpha() and word[1:].islower())):  # as most are
        return {word.lower()}
    terms = {part[0].lower() for part in _parts_of_words(text)}
    for piece in _pieces(fold(text)):
        words, gaps = _split(piece)
        terms.update(words)
        neighbours = zip(words, gaps, words[1:], strict=False)
        terms.update(left + gap + right for left, gap, right in neighbours if _joins(left, gap, right))
    return terms


class Phrase:
    """What somebody typed: words that must follow each other, with anything but a word between them."""

    def __init__(self, text: str) -> None:
        self._words, gaps = _split(fold(text))
        self.terms: set[str] = set()
        """Those that every match has. None, if the text has no word."""
        pattern, in_a_pair = list(map(re.escape, self._words[:1])), set()
        for left, gap, right in zip(self._words, gaps, self._words[1:], strict=False):
            is_joined = _joins(left, gap, right)
            pattern += (re.escape(gap) if is_joined else _ANY_GAP, re.escape(right))
            if is_joined:
                self.terms.add(left + gap + right)
                in_a_pair |= {left, right}
        self.terms |= set(self._words) - in_a_pair
        self._roughly = re.compile("".join(pattern))

    def find(self, text: str) -> tuple[int, int] | None:
        """Where the first match starts and ends. One word alone may also be a part of another."""
        folded, at = fold(text), 0
        while self._words and (found := self._roughly.search(folded, at)):
            start, end = found.span()
            around = _word_in(folded).finditer(folded, max(start - _CONTEXT, 0), end + 1)
            if [word[0] for word in around if start <= word.start() and word.end() <= end] == self._words:
                return _unfolded(text, start), max(_unfolded(text, end), _unfolded(text, end - 1) + 1)
            at = start + 1
        parts = _parts_of_words(text) if len(self._words) == 1 else ()
        return next((part.span() for part in parts if part[0].lower() == self._words[0]), None)


class Words:
    """What somebody typed, as phrases that spaces set apart. All must be there, in any order."""

    def __init__(self, text: str) -> None:
        self._whole = Phrase(text)
        self._phrases = [phrase for phrase in map(Phrase, dict.fromkeys(text.split())) if phrase.terms]
        self.terms = {term for phrase in self._phrases for term in phrase.terms}

    def find(self, text: str) -> tuple[int, int] | None:
        """The place of the whole, as it was typed, or else of the longest match among its phrases."""
        if (whole := self._whole.find(text)) or not self._phrases:
            return whole
        places = []
        for phrase in self._phrases:
            if (place := phrase.find(text)) is None:
                return None
            places.append(place)
        return max(places, key=lambda place: place[1] - place[0])


def _parts_of_words(text: str) -> Iterator[re.Match[str]]:
    for compound in _COMPOUND.finditer(text):
        yield from _PART.finditer(text, *compound.span())


def _split(folded: str) -> tuple[list[str], list[str]]:
    """The words, and what stands after each."""
    parts = _word_in(folded).split(folded)
    return parts[1::2], parts[2::2]


def _joins(left: str, gap: str, right: str) -> bool:
    return gap in _JOINERS if gap else bool(_STANDS_ALONE.match(left) and _STANDS_ALONE.match(right))


def _word_in(folded: str) -> re.Pattern[str]:
    return _ASCII_WORD if folded.isascii() else _word_of_any_script()


@functools.cache
def _word_of_any_script() -> re.Pattern[str]:
    # To `re` a mark is no part of a word, and most vowels of the Indian scripts are marks.
    marks = [code for code in range(0x300, 0x1F000) if unicodedata.category(chr(code))[0] == "M"]
    ranges = _HANGUL_AFTER_THE_FIRST_CONSONANT
    for _, run in itertools.groupby(enumerate(marks), lambda pair: pair[1] - pair[0]):
        codes = [code for _, code in run]
        ranges += f"{chr(codes[0])}-{chr(codes[-1])}"
    mark, letter = rf"(?:(?![\x00-\x7f])[{ranges}])", rf"[^\W_{_UNSPACED}{_EMOJI}]"
    return re.compile(rf"({letter}++(?:{mark}++{letter}*+)*+|(?:\w(?<!_)|[{_EMOJI}]){mark}*+)")


def _pieces(folded: str) -> Iterator[str]:
    """So that a long text is never held as single words. Each piece begins with the last word of another."""
    word, start = _word_in(folded), 0
    while len(next_two := list(itertools.islice(word.finditer(folded, start + _CHARACTERS_AT_ONCE), 2))) == 2:
        yield folded[start : next_two[1].end()]
        start = next_two[1].start()
    yield folded[start:]


def _unfolded(text: str, offset: int) -> int:
    """The place of the character that this place in the folded text comes from."""
    if text.isascii():
        return offset
    for start in range(0, len(text), _CHARACTERS_MEASURED):
        piece = text[start : start + _CHARACTERS_MEASURED]
        if offset < (length := len(fold(piece))):
            ends = list(itertools.accumulate(len(fold(character)) for character in piece))
            return start + bisect.bisect_right(ends, offset)
        offset -= length
    return len(text)
