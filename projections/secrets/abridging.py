"""Leaves the plain runs out of a long stretch of JSON, so that only the rest is read value by value.

Values that hold no credential's name and disguise nothing are secret only by what their text shows, which is
searched anyway, or because of the name that they stand under. Two stand-ins take the place of each run.
They look like a secret, so any such name changes them, and the whole stretch must then be read after all.
"""

import re
from collections.abc import Callable
from functools import cache

from firstcause.projections.secrets import literals
from firstcause.projections.secrets.credentials import kind_of_name, lowered, name_endings, shape_marks

STAND_IN = "q7Zr2Lw9Vn4Tj6Hd"
# Any string with the first mark must be read. One with the second must be if it has escapes, which can hide
# where a shape begins or ends.
_MARK, _SHAPE = "\0", "\1"
_SHORTEST_RUN = 64
# A larger or deeper value is entered instead, so one that has a mark at its end is not scanned often.
_MOST_PARTS = 200
_DEEPEST = 4
# Records repeat their keys, so the first few show those that only look like a credential's name.
_SAMPLE = 4096
_MOST_HARMLESS_KEYS = 4
_KEY = re.compile(r"""["'][\w-]{1,64}\\{0,7}["']:""", re.ASCII)
# As in a reply's log probabilities. `mask` leaves a token that does not look random.
_A_MODELS_TOKEN = re.compile(r'"token":(?= ?"(?: |[^"\\]{0,5}"|[A-Z]?[a-z]{1,14}"))')
_DISGUISE = re.compile(r"""\\(?![\\/"'nrt]|u(?!00[0-7]))""")


class Abridged:
    def __init__(self, stretch: str, spend: Callable[[int], None], *, strict: bool) -> None:
        """`spend` is told of each part that has to be looked at on its own."""
        self._runs: list[str] = []
        parts: list[str] = []
        done = 0
        for match in _scanner().finditer(_marked(stretch, strict)):
            spend(1)
            start, end = match.span()
            if match.lastgroup and end - start >= _SHORTEST_RUN:
                sign = ":" if match.lastgroup == "fields" else ","
                parts += (stretch[done:start], f'"{STAND_IN}"{sign}"{STAND_IN}",')
                self._runs.append(stretch[start:end])
                done = end
        self.text = "".join(parts) + stretch[done:]

    def restored(self, clean: str) -> str | None:
        """The text with its runs put back, or None if a stand-in has changed."""
        parts = re.split(f'"{STAND_IN}"[:,]"{STAND_IN}",', clean)
        if len(parts) != len(self._runs) + 1:
            return None
        return "".join(part + run for part, run in zip(parts, [*self._runs, ""], strict=True))


def _marked(stretch: str, strict: bool) -> str:
    """In lower case and of the same length, with a mark in each string that must be read."""
    keys = dict.fromkeys(_KEY.findall(stretch, 0, _SAMPLE))
    for key in [key for key in keys if _only_looks_like_a_name(key)][:_MOST_HARMLESS_KEYS]:
        stretch = stretch.replace(key, re.sub(r"\w", "_", key))
    lower = lowered(stretch if strict else _A_MODELS_TOKEN.sub('"_____":', stretch))
    for stem, ending in name_endings():
        if stem in lower:
            lower = ending.sub(_MARK * len(stem), lower)
    if "\\" in lower:
        for word in shape_marks(lower):
            lower = lower.replace(word, _SHAPE + word[1:])
        lower = _DISGUISE.sub(_MARK, lower)
    return lower.replace("$bytes", _MARK + "bytes")


def _only_looks_like_a_name(key: str) -> bool:
    """Such as `"key":` or `"input_tokens":`."""
    name = key.strip("\"'\\:")
    return any(ending.search(name.lower()) for _, ending in name_endings()) and kind_of_name(name) is None


@cache
def _scanner() -> re.Pattern[str]:
    """Matches a run, or else the string or word that begins none."""
    string = "|".join(
        rf"{quote}(?:[^{quote}\\\n{_MARK}]*+{quote}"
        rf"|(?:[^{quote}\\\n{_MARK}{_SHAPE}]++|\\[^\n{_MARK}{_SHAPE}])*+{quote})"
        for quote in "\"'"
    )
    word, flat = r"[\w.+-]++", r"""[^"'\[\]{}()]*+"""
    nested = "(?!)"
    for _ in range(_DEEPEST):
        nested = rf"[\[{{(]{flat}(?:(?:{string}|{nested}){flat}){{0,{_MOST_PARTS}}}+[\]}})]"
    item = rf"(?>{nested}|{string}|{word})(?:,\s*+|\n\s*+)"
    # What "value" holds is secret if a field beside it says so.
    field = rf"(?!.value.:)(?:{string}):\s*+{item}"
    # Items go in twos, since a list of headers has a name at every second place.
    return re.compile(
        rf"(?P<fields>(?:{field})++)|(?P<items>(?:{item}{item})++)|{literals.STRING}|{word}|[\[{{(]", re.ASCII
    )
