"""Finds the fields of an HTML form and of a multipart body, where a value does not follow its name."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from firstcause.projections.secrets.credential_shapes import QUOTE

MARKS = ("<input", "form-data")
_MOST_ATTRIBUTES = 40
_ATTRIBUTE = re.compile(
    r"""\s{1,200}+([\w:-]{1,40}+)(?: ?= ?(?:\\{0,7}"((?:[^"\\]++|\\++(?!"))*+)\\*+"?"""
    r"""|\\{0,7}'((?:[^'\\]++|\\++(?!'))*+)\\*+'?|([^\s<>]++)))?"""
)
# Their values are the page's own words.
_BUTTONS = ("submit", "button", "reset", "checkbox", "radio")
# As it is, or as JSON and Python print it.
_BREAK = r"(?:\r?\n|(?:\\{1,4}r)?\\{1,4}n)"
_PART = re.compile(
    rf"form-data; ?name=(?:{QUOTE})?([\w.\[\]-]{{1,64}}+)"
    rf"(?:(?!{_BREAK}{{2}}|form-data).){{0,300}}+{_BREAK}{{2}}"
    rf"((?:[^\r\n\\]++|(?!{_BREAK}--).)*+)",
    re.DOTALL,
)


class Field(NamedTuple):
    name: str
    start: int
    end: int


def fields_in(text: str, lower: str) -> Iterator[Field]:
    """Each field's name, and where its value lies. `lower` is the text in lower case."""
    position = 0
    while (position := lower.find("<input", position)) >= 0:
        attributes, position = _attributes(text, position + len("<input"))
        said = {name: text[start:end] for name, (start, end) in attributes.items()}
        kind = said.get("type", "").lower()
        if "value" in attributes and kind not in _BUTTONS:
            name = kind if kind == "password" else said.get("name") or said.get("id", "")
            yield Field(name, *attributes["value"])
    for part in _PART.finditer(lower) if "form-data" in lower else ():
        yield Field(text[part.start(1) : part.end(1)], *part.span(2))


def _attributes(text: str, position: int) -> tuple[dict[str, tuple[int, int]], int]:
    """Where the value of each lies, and where the last ends."""
    found = {}
    for _ in range(_MOST_ATTRIBUTES):
        if not (attribute := _ATTRIBUTE.match(text, position)):
            break
        position = attribute.end()
        if attribute.lastindex and attribute.lastindex > 1:
            found[attribute[1].lower()] = attribute.span(attribute.lastindex)
    return found, position
