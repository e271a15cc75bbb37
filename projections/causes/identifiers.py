"""Tells the ids, keys and paths in a call's arguments from words, flags and quantities."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

MAX_IDENTIFIERS = 100
_MAX_LENGTH = 2048
_MAX_SENTENCE = 300


def _set_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NAME_PARTS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ID_NAMES = frozenset(["id", "uuid", "guid", "sku", "username"])
_KEY_NAMES = _ID_NAMES | {"key", "path", "file", "filename", "dir", "url", "uri", "ref", "number", "slug"}
_SETTING_NAMES = _set_of(
    """amount balance bytes cents charset color colour cost count currency date duration encoding format
    height lang language length limit locale max min model ms offset page price quantity seconds size time
    timeout timestamp timezone tokens total type unit version width year"""
)
_KNOWN_NAMES = _KEY_NAMES | _SETTING_NAMES
# What a model writes where it has no value.
_BLANKS = frozenset(["", "none", "null", "nil", "undefined", "unknown", "n/a"])
_COMMON_WORDS = _set_of(
    "all any auto current default false first last latest main me my new no primary self true yes"
)
_QUANTITY = re.compile(
    r"""[-+$€£]?\d[\d,]*(?:\.\d+)?(?:%|px|pt|em|[kmgt]i?b|ms|[smhdkp]|am|pm|st|nd|rd|th)?
    | \d{4}[-/]\d\d?(?:[-/]\d\d?)?(?:[T ][\d:.]+(?:Z|[-+][\d:]+)?)? | \d\d?[-/.]\d\d?[-/.]\d{2,4}
    | \d\d?:\d\d(?::\d\d)? | v?\d+(?:\.\d+){0,2} | \d+x\d+""",
    re.IGNORECASE | re.VERBOSE,
)
_STANDARD_NAME = re.compile(
    r"""(?i:utf-?\d+|sha-?\d+|md5|base64|mp[34]|ipv[46]|s3|(?:application|text|image|audio|video)/[\w.+-]+)
    | [a-z]{2}[-_][A-Z]{2} | \#(?=.*[a-fA-F])[0-9a-fA-F]{6}""",
    re.VERBOSE,
)
_PATH = re.compile(r"(?:~|\.{1,2})?/[^\n]+|[A-Za-z]:\\[^\n]+")
_JOINED = re.compile(r"\w[/\\@]\w|://|\w\.[A-Za-z]|[A-Z]-[A-Z]")
_WORDS = re.compile(r"""[^\s"'`,;()<>\[\]{}]+""")
_TOOL_NAME = re.compile(r"[\w.:/ -]{1,128}")
_WORD_PARTS = re.compile(r"[\w.@-]+")


def leaves(value: Any, longest: int = _MAX_LENGTH) -> Iterator[tuple[str, str]]:
    """Each string and whole number, as text, with the name of the argument that holds it."""
    stack = [("", value)]
    while stack:
        name, item = stack.pop()
        if isinstance(item, dict):
            stack.extend(reversed(item.items()))
        elif isinstance(item, list):
            stack.extend((name, member) for member in reversed(item))
        elif isinstance(item, str):
            if len(item) <= longest:
                yield name, item.strip()
        elif type(item) is int:
            yield name, str(item)


def identifiers(arguments: Any) -> dict[str, str]:
    """The first identifiers of a call, each with the name of its argument."""
    found = ((text, name) for name, text in leaves(arguments) if _is_identifier(name, text))
    return dict(islice(found, MAX_IDENTIFIERS))


def inner_tool(arguments: Any) -> str | None:
    """The tool that a router is asked to call. A lone `tool` may just as well be a hammer."""
    given = arguments if isinstance(arguments, dict) else {}
    passes_on = any(name in given for name in ("arguments", "args", "params", "parameters", "input"))
    names = (given.get("tool_name"), given.get("toolName"), given.get("tool") if passes_on else None)
    return next((name for name in names if isinstance(name, str) and _TOOL_NAME.fullmatch(name)), None)


def blank_ids(arguments: Any) -> dict[str, str]:
    """Ids that are empty or hold a stand-in. Any two match under the same name, and none matches a value."""
    found = (
        (f"\0{name}", name)
        for name, text in leaves(arguments)
        if text.lower() in _BLANKS and _last_word(name) in _ID_NAMES
    )
    return dict(islice(found, MAX_IDENTIFIERS))


def values_used(arguments: Any) -> set[str]:
    """Every value that a call uses: whole, or as a word of a URL, command or sentence (not a document)."""
    used: set[str] = set()
    for name, text in leaves(arguments):
        if text.isdigit() and _last_word(name) in _SETTING_NAMES:
            continue
        used.add(text)
        if len(text) <= _MAX_SENTENCE:
            used |= words(text)
    return used


def words(text: str) -> set[str]:
    return {word.rstrip(".:!?") for pattern in (_WORDS, _WORD_PARTS) for word in pattern.findall(text)}


def _last_word(name: str) -> str:
    parts = _NAME_PARTS.findall(name[-64:].replace("IDs", "Ids"))
    word: str = parts[-1].lower() if parts else ""
    return word[:-1] if word[:-1] in _KNOWN_NAMES and word.endswith("s") else word


def may_name_a_thing(name: str, text: str) -> bool:
    """False for a blank, a word such as `default`, and a setting such as an amount."""
    lowered = text.lower()
    return not (lowered in _BLANKS or lowered in _COMMON_WORDS or _last_word(name) in _SETTING_NAMES)


def _is_identifier(name: str, text: str) -> bool:
    if len(text) < 2 or not may_name_a_thing(name, text):
        return False
    kind = _last_word(name)
    if text.isdigit():
        return len(text) >= 4 if kind in _KEY_NAMES else len(text) >= 5 and not text.endswith("000")
    if _PATH.fullmatch(text):
        return any(map(str.isalnum, text))
    if len(text.split()) > 1:
        return False
    if kind in _ID_NAMES:
        return not text.lstrip("-").isdigit() and any(map(str.isalnum, text))
    if _QUANTITY.fullmatch(text) or _STANDARD_NAME.fullmatch(text):
        return False
    if kind in _KEY_NAMES:
        return not text.isalpha() or (text.isupper() and len(text) >= 5)
    return bool(_JOINED.search(text)) or (len(text) >= 3 and any(map(str.isdigit, text)))
