"""Finds known secrets in a text, however the text spells them."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from html.entities import codepoint2name

from firstcause.projections.secrets.credentials import Span
from firstcause.projections.secrets.fragments import LENGTH, Fragments
from firstcause.projections.secrets.remnants import Remnants

# The text is searched once for each pattern, and that of a longer secret would take long to compile.
_MOST_PATTERNS = 1000
_LONGEST = 1024
_MOST_SEARCHED = 10**9
# Of all the secrets together. Their parts take some 200 bytes for each.
_MOST_CHARACTERS = 250_000
_CONTROLS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_BACKSLASH = r"(?:\\|%(?:25)?5[cC])"


class Quotations:
    """Finds the secrets in the texts of one error. Where that would take long, all of a text counts."""

    def __init__(self, secrets: Collection[str], *, remnants: bool = False) -> None:
        """`remnants` is for a text that was masked before these secrets were known."""
        self._is_too_much = sum(map(len, secrets)) > _MOST_CHARACTERS
        secrets = () if self._is_too_much else secrets
        self._fragments = Fragments(secrets)
        self._remnants = Remnants(secrets) if remnants else None
        pieces = [piece for secret in secrets for piece in _pieces(secret)]
        if len(pieces) > _MOST_PATTERNS:
            pieces = [piece for piece in pieces if not self._fragments.is_found_whole(piece)]
        self._is_too_much |= len(pieces) > _MOST_PATTERNS
        self._pieces = [(_longest_word(piece), piece) for piece in pieces]
        self._pattern = cache(lambda piece: re.compile(_spellings(piece)))
        self._left_to_search = _MOST_SEARCHED

    def __call__(self, text: str) -> Iterator[Span]:
        # A search costs as much as a few dozen characters, however short the text is.
        self._left_to_search -= len(self._pieces) * (len(text) + 50)
        self._left_to_search -= self._remnants.cost(text) if self._remnants else 0
        if self._is_too_much or self._left_to_search < 0:
            yield 0, len(text)
            return
        for word, piece in self._pieces:
            if word in text:  # no spelling changes a letter or a digit
                yield from (match.span() for match in self._pattern(piece).finditer(text))
        yield from self._fragments.find(text)
        if self._remnants:
            yield from self._remnants.find(text)


def _pieces(secret: str) -> Iterator[str]:
    for start in range(0, len(secret), _LONGEST):
        yield secret[max(0, min(start, len(secret) - _LONGEST)) :][:_LONGEST]


def _longest_word(secret: str) -> str:
    return max(re.split(r"[^A-Za-z0-9]+", secret), key=len)


def _spellings(secret: str) -> str:
    """Each piece is matched once and for all, so that no secret makes the search backtrack."""
    pieces = []
    for backslashes, run, character in re.findall(r"(?s)(\\*)(([^\\])\3*|\Z)", secret):
        before = f"{_BACKSLASH}{{1,{8 * len(backslashes)}}}" if backslashes else ""
        if not run or (run.isascii() and run.isalnum()):
            pieces.append(f"(?>{before}{run})" if before else run)
        else:
            pieces.append(f"(?>{before}(?:{_escaped(character)}){{1,{len(run)}}})")
    pattern = f"(?:{re.escape(secret)}|{''.join(pieces)})"
    if len(secret) >= LENGTH:
        return pattern
    # It counts only as a word of its own, since it may be part of any other.
    return rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{{2}})){pattern}(?![A-Za-z0-9])"


def _escaped(character: str) -> str:
    """As it is, or as a URL, JSON, Python, HTML, SQL or a shell writes it."""
    code, utf8 = ord(character), character.encode(errors="surrogatepass")
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    some, perhaps = f"{_BACKSLASH}{{1,8}}", f"{_BACKSLASH}{{0,7}}"
    encoded = [
        "".join(f"{perhaps}%(?:25)?{byte:02x}" for byte in utf8),
        "".join(f"{some}x{byte:02x}" for byte in utf8),
        "".join(f"{some}u{unit}" for unit in utf16),
        f"&(?:#0?{code}|#x{code:x}|{codepoint2name.get(code, 'apos')});",
    ]
    others = {
        " ": [r"\+"],
        "'": [perhaps.join("'\"'\"'"), f"'{some}''", "''"],
        '"': ['""'],
        **{control: [some + letter] for control, letter in _CONTROLS.items()},
    }.get(character, [re.escape(utf8.decode("latin-1"))])  # as bytes are read
    return "|".join([f"(?i:{'|'.join(encoded)})", *others, perhaps + re.escape(character)])
