"""Finds the parts of secrets in a text, such as the beginning that an error quotes before it cuts off.

Each place in the text is looked up in a set, so the time does not grow with the number of secrets.
"""

import html
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, count, islice
from urllib.parse import unquote

from firstcause.projections.secrets.credentials import Span

LENGTH = 6
"""Any text may hold a shorter part by chance."""

_SHORTEST_END = 4
_OMISSION = re.compile(r"\.\.\.++|…|\*\*++|•••++")
_WORD = re.compile(r"[\W_]*+([A-Z]?[a-z]{1,12}|[A-Z]{1,12})[\W_]*+")
# An escape, or else letters and digits.
_TOKEN = re.compile(
    r"(?:%(?:25)?[0-9a-fA-F]{2})++|(?:(?<!\\)\\++x[0-9a-fA-F]{2})++"
    r"|(?<!\\)\\++(?:u[0-9a-fA-F]{4}|[nrtbf])|&#?[a-zA-Z0-9]{2,8};|[^\W_]++"
)
# Escapes, the quoting of SQL and shells, and lines that were wrapped.
_MAY_DISGUISE = re.compile(r"""[%&\\+\n]|''|"{2}|'"'""")
_NO_LETTERS = re.compile(r"[\W_]+")


class Fragments:
    def __init__(self, secrets: Collection[str]) -> None:
        self._as_written = _parts(secrets)
        # Punctuation is what escapes change, so these parts are the same in any spelling.
        self._of_letters = _parts(chain(map(letters_of, secrets), (_NO_LETTERS.sub("", s) for s in secrets)))
        sizes = range(_SHORTEST_END, LENGTH + 1)
        self._beginnings = {secret[:size] for secret in secrets for size in sizes}
        self._ends = {secret[-size:] for secret in secrets for size in sizes}
        self._telling_words = {
            word
            for secret in secrets
            for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", secret)
            if 2 * len(word) >= len(secret)
        }

    @staticmethod
    def is_found_whole(secret: str) -> bool:
        """Whether `find` leaves nothing of the secret, however it is spelt."""
        return len(letters_of(secret)) >= LENGTH and (secret[0] + secret[-1]).isalnum()

    def find(self, text: str) -> Iterator[Span]:
        found = list(_stretches(text, self._as_written))
        if _MAY_DISGUISE.search(text):
            found += _in_text(text, _stretches(letters_of(text), self._of_letters))
        for start, end in found:
            start, end = start + text[start].isspace(), end - text[end - 1].isspace()
            # An error may use a word of a secret by chance, as "expired" is one of "expired-token-7".
            word = _WORD.fullmatch(text, start, end)
            if not word or word[1] in self._telling_words or _is_beside_an_omission(text, start, end):
                yield start, end
        for omission in _OMISSION.finditer(text):
            start, end = omission.span()
            for size in range(_SHORTEST_END, LENGTH + 1):
                if start >= size and text[start - size : start] in self._beginnings:
                    yield start - size, start
                if end + size <= len(text) and text[end : end + size] in self._ends:
                    yield end, end + size


def letters_of(text: str) -> str:
    """Its letters and digits, with escapes undone."""
    if "%" in text or "\\" in text or "&" in text:
        return "".join(map(_letters_of_token, _TOKEN.findall(text)))
    return _NO_LETTERS.sub("", text)


def _letters_of_token(token: str) -> str:
    if token[0] == "%":
        token = unquote(token.replace("%25", "%"))
    elif token[0] == "&":
        token = html.unescape(token)
    elif token[0] == "\\":
        kind, digits = token.lstrip("\\")[0], re.sub(r"\\+.", "", token)
        token = chr(int(digits, 16)) if kind == "u" else bytes.fromhex(digits).decode("latin-1")
        with suppress(UnicodeError):
            token = token.encode("latin-1").decode()
    else:
        return token
    return _NO_LETTERS.sub("", token)


def _windows(text: str) -> Iterator[str]:
    return map(text.__getitem__, map(slice, range(len(text) - LENGTH + 1), count(LENGTH)))


def _parts(texts: Iterable[str]) -> set[str]:
    return set(chain.from_iterable(map(_windows, texts)))


def _stretches(text: str, parts: set[str]) -> Iterator[Span]:
    """Those that the parts cover, in order."""
    start = end = 0
    for place in compress(count(), map(parts.__contains__, _windows(text))):
        if place >= end:
            if end:
                yield start, end
            start = place
        end = place + LENGTH
    if end:
        yield start, end


def _in_text(text: str, among_letters: Iterable[Span]) -> Iterator[Span]:
    places, done = _places_of_letters(text), 0
    for start, end in among_letters:
        first, last = next(islice(places, start - done, None)), next(islice(places, end - start - 2, None))
        yield first[0], last[1]
        done = end


def _places_of_letters(text: str) -> Iterator[Span]:
    """Where each character of `letters_of(text)` is written."""
    for token in _TOKEN.finditer(text):
        start, end = token.span()
        if token[0][0] in "%&\\":
            yield from [(start, end)] * len(_letters_of_token(token[0]))
        else:
            yield from zip(range(start, end), count(start + 1))


def _is_beside_an_omission(text: str, start: int, end: int) -> bool:
    return bool(_OMISSION.match(text, end, end + 3)) or text.endswith(("...", "…", "**", "•••"), 0, start)
