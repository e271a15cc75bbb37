"""Reads the JSON that lies in a text, and writes changed values back without touching anything else.

Errors print data as Python does, and streams and size limits cut it off, so both are read too.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, compress, count
from operator import ne
from typing import Any

STRING = r""""(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?"""
_CONSTANT = "true|false|null|True|False|None|NaN|Infinity"
_WORD = rf"(?:-?\d[\d.eE+-]*+|{_CONSTANT})"
# A string begins a stretch only if it begins the text, or holds JSON that its escapes would disguise.
_STRETCH = re.compile(
    r"""(?:[\[{]|"(?:(?<=\A")|(?=[\[{][^"\\\n]*+\\))(?:[^"\\\n]++|\\.)*+"?"""
    r"""|'(?=[\[{][^'\\\n]*+\\)(?:[^'\\\n]++|\\.)*+'?)"""
    rf"(?:[\s,:\[\]{{}}()\d.+-]++|{STRING}|(?<=\d)[eE]|b(?=')|{_CONSTANT})*+",
    re.ASCII,
)
_STRINGS = re.compile(f"({STRING})")
_SCALARS = re.compile(rf"({STRING}|{_WORD})", re.ASCII)
_TOKEN = re.compile(rf"[\[\]{{}}()]|{STRING}|{_WORD}", re.ASCII)
_NAME_BEFORE = re.compile(r"""(?:["']: ?|=)\Z""")
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def stretches(text: str) -> Iterator[re.Match[str]]:
    """Each stretch of the text that consists of brackets and values alone."""
    return _STRETCH.finditer(text)


def name_before(stretch: re.Match[str]) -> str:
    """As in `secrets={…}`, or in an object whose beginning is not part of the stretch."""
    before = stretch.string[max(0, stretch.start() - 70) : stretch.start()]
    if not (sign := _NAME_BEFORE.search(before, len(before) - 3)):
        return ""
    before = before[: sign.start()]
    return before[len(before.rstrip(_NAME_CHARACTERS)) :]


def most_values(stretch: str) -> int:
    """About how many values and keys it has, without reading it."""
    return sum(map(stretch.count, ",:[{(")) + (stretch.count('"') + stretch.count("'")) // 4


def read(stretch: str) -> list[Any]:
    """Its values, with every string and word of the stretch in its order."""
    with suppress(ValueError, RecursionError):
        return [_DECODER.decode(stretch)]
    items: list[Any] = []
    around: list[tuple[str, list[Any]]] = []
    # What was cut off is closed at the end.
    for token in chain(_TOKEN.findall(stretch), iter(lambda: "]" if around else "", "")):
        if token in "[{(":
            around.append((token, items))
            items = []
        elif token not in "]})":
            items.append(_scalar(token))
        elif around:
            inner, (bracket, items) = items, around.pop()
            items.append(_braces(inner) if bracket == "{" else inner)
    return items


def rewritten(stretch: str, values: list[Any], changed: list[Any]) -> str:
    """The stretch with each string or word that differs in `changed` put in its place."""
    before, after = (json.dumps(each, ensure_ascii=False) for each in (values, changed))
    # Numbers are many and seldom change, so they are counted only if one has become a string.
    for pattern in (_STRINGS, _SCALARS):
        parts, old, new = pattern.split(stretch), pattern.findall(before), pattern.findall(after)
        if len(old) == len(new) == len(parts) // 2:
            break
    else:  # one value took the place of several
        return after[1:-1] + stretch[len(stretch.rstrip()) :]
    for place in compress(count(), map(ne, old, new)):
        was, now = parts[2 * place + 1], new[place]
        if was[0] == "'":
            now = "'" + now[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
        parts[2 * place + 1] = now
    return "".join(parts)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeps every value of a repeated key. Punctuation changes nothing of what a name says."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        fields = {}
        for place, (key, value) in enumerate(pairs):
            fields[key + f"{place:b}".translate(_AS_PUNCTUATION) if key in fields else key] = value
    return fields


_AS_PUNCTUATION = str.maketrans("01", "'`")
_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _braces(items: list[Any]) -> Any:
    keys = items[::2]
    if not all(isinstance(key, str) for key in keys):
        return items
    fields = _object(list(zip(keys, items[1::2], strict=False)))
    # Cut off after a key, or a set.
    return [fields, items[-1]] if len(items) % 2 else fields


def _scalar(token: str) -> Any:
    if token[0] not in "\"'":
        return int(token) if token.isdigit() and len(token) < 100 else None
    inside = token[1:].removesuffix(token[0])
    return _ESCAPE.sub(_unescaped, inside) if "\\" in inside else inside


def _unescaped(escape: re.Match[str]) -> str:
    return _CONTROLS.get(escape[3], escape[3]) or chr(int(escape[1] or escape[2], 16))
