"""The text of an event that a search looks in, and the piece of it that a hit shows."""

import re
from collections.abc import Iterator
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.catalog import OWN_EVENTS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import Record, content_of
from firstcause.projections.secrets.redaction import mask

# The others repeat these, as `raw` and `context` do, or are the same in every run, as tools' schemas are.
_FIELDS = (
    "content",
    "tool_calls",
    "arguments",
    "result",
    "error",
    "seen",
    "partial",
    "summary",
    "output",
    "reason",
    "stop_reason",
    "labels",
)
_LOOKS_LIKE_JSON = re.compile(r'\A\s*"|[{\[]\s*\\*"')
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)(?:"|\\?\Z)', re.DOTALL)
_LOOKS_LIKE_PYTHON = re.compile(r"""[^"]*?[{\[(=]'""")
_PYTHONS_ESCAPE = re.compile(r"\\([\\nrt])")
_DEEPEST_JSON = 4
_SHORTEST_ATTACHMENT = 400
_ATTACHMENT = re.compile(rf"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{{{_SHORTEST_ATTACHMENT},}}")
_WHITESPACE = re.compile(r"\s+")
_BEFORE, _LONGEST_MATCH, _AFTER = 60, 300, 100


def text_of(record: Record) -> str:
    """Masked as in every view. A damaged event has none: it holds up no other, and `verify` names it."""
    if record.type in OWN_EVENTS:
        return ""
    try:
        data, _ = content_of(record)
    except Refused:
        return ""
    if record.type.startswith("x.") or not isinstance(data, dict):
        parts = [_flat(mask(data))]
    else:
        parts = list(_fields(mask({name: data[name] for name in _FIELDS if data.get(name) is not None})))
    return _without_attachments("\n".join(filter(None, parts)))


def snippet_of(text: str, start: int, end: int) -> tuple[str, tuple[int, int]]:
    """One line around this part of the text, and where the part stands in it."""
    end = min(end, start + _LONGEST_MATCH)
    before = "…" * (start > _BEFORE) + text[max(start - _BEFORE, 0) : start].lstrip()
    after = text[end : end + _AFTER].rstrip() + "…" * (end + _AFTER < len(text))
    before, found, after = (_WHITESPACE.sub(" ", part) for part in (before, text[start:end], after))
    return before + found + after, (len(before), len(before) + len(found))


def _without_attachments(text: str) -> str:
    # An attachment covers at least one of these pieces whole. Looking for a space is many times quicker.
    half = _SHORTEST_ATTACHMENT // 2
    if all(" " in text[start : start + half] for start in range(0, len(text) - half + 1, half)):
        return text
    return _ATTACHMENT.sub("…", text)


def _fields(data: dict[str, Any]) -> Iterator[str]:
    for name, value in data.items():
        if name == "tool_calls" and isinstance(value, list):
            calls = (call for call in value if isinstance(call, dict))
            yield from (f"{call.get('name')}({_flat(call.get('arguments'))})" for call in calls)
        elif name == "error" and isinstance(value, dict):
            yield _flat([each for field, each in value.items() if field != "exception_bases"])
        else:
            yield _flat(value)


def _flat(value: Any) -> str:
    """Keys count too, since an id may be one."""
    if isinstance(value, str):
        return _unescaped(value)
    if isinstance(value, dict):
        if value.keys() == {"type", "text"} and str(value["type"]).endswith("text"):
            return _flat(value["text"])
        return ", ".join(f"{key}: {_flat(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(filter(None, map(_flat, value)))
    return "" if value is None else codec.dumps(value).decode()


def _unescaped(text: str, depth: int = 0) -> str:
    r"""JSON within a string may spell a word as \u9000\u6b3e, or put \n right before it, as a repr may."""
    if "\\" not in text or depth == _DEEPEST_JSON:
        return text
    if _LOOKS_LIKE_PYTHON.match(text):
        text = mask(_PYTHONS_ESCAPE.sub(lambda escape: "\\" if escape[1] == "\\" else " ", text))
    if not _LOOKS_LIKE_JSON.search(text):
        return text

    def spelt_out(literal: re.Match[str]) -> str:
        if "\\" not in literal[1]:
            return literal[0]
        try:
            value = codec.json_safe(codec.parse(f'"{literal[1]}"'))
        except (ValueError, Refused):
            return literal[0]
        # An escape may have hidden a credential's shape.
        return f'"{_unescaped(mask(value), depth + 1)}"'

    return _JSON_STRING.sub(spelt_out, text)
