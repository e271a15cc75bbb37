"""Takes the secrets of a call's arguments out of an error that quotes them, under no name at all."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from html.entities import codepoint2name
from typing import Any
from urllib.parse import unquote

from firstcause.projections.secrets.credentials import REDACTED, looks_generated
from firstcause.projections.secrets.redaction import credentials_in, redact

# The note of a trace's span repeats the span's error.
MAY_ECHO = {
    "tool.failed": ("error", "seen", "raw"),
    "model.failed": ("error",),
    "run.failed": ("error", "stop_reason"),
    "x.span": ("error",),
}
# Classification goes by these, and the writer's own code gave them.
_NEVER_QUOTE = ("phase", "exception", "exception_bases", "provider")
_NESTED_ERRORS = ("causes", "members", "context")
_SHORTEST = 3
# A shorter secret counts only as a word of its own, since it may be part of any other.
_UNMISTAKABLE = 6
# The error is searched once for each, and the pattern of a longer one would take long to compile.
_MOST = 1000
_LONGEST = 1024
_CONTROLS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_BACKSLASH = r"(?:\\|%(?:25)?5[cC])"


def secrets_of(arguments: Any) -> list[str]:
    """What a view would mask in a call's arguments, and the parts of it that are sent on their own."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    found: list[str] = []
    for whole in dict.fromkeys(credentials_in(text)):
        # The token of "Bearer …", one cookie of several, a line of a private key.
        parts = filter(looks_generated, re.split(r"[\s;,=]+", whole))
        found += (whole.strip(), unquote(whole).strip(), *parts)
    return [each for each in dict.fromkeys(found) if len(each) >= _SHORTEST and REDACTED not in each][:_MOST]


def error_without_echoes(kind: str, data: dict[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    """A copy of the data of an event whose type is in `MAY_ECHO`."""
    clean = dict(data)
    for name in data.keys() & set(MAY_ECHO[kind]):
        is_signal = name == "error" and kind != "x.span" and isinstance(data[name], dict)
        clean[name] = (_signal if is_signal else without_echoes)(data[name], secrets)
    return clean


def _signal(signal: dict[str, Any] | None, secrets: Collection[str]) -> dict[str, Any] | None:
    """Value by value, so that the names of its fields stay whatever the secrets are."""
    if signal is None:
        return None
    clean = dict(signal)
    for name, value in signal.items():
        if name in _NESTED_ERRORS and value:
            clean[name] = [_signal(each, secrets) for each in value]
        elif name not in _NEVER_QUOTE:
            clean[name] = without_echoes(value, secrets)
    return clean


def without_echoes(value: Any, secrets: Iterable[str]) -> Any:
    """The value itself if it quotes none of them, and else a copy without them and other credentials."""
    text = json.dumps(value, ensure_ascii=False)
    pieces = (piece for secret in secrets for piece in _pieces(secret))
    # No spelling changes a letter or a digit. Bytes are base64 in this text.
    likely = [piece for piece in pieces if _longest_word(piece) in text or '"$bytes"' in text]
    if not likely:
        return value
    clean = redact(value, also=[re.compile(_spellings(piece)) for piece in likely])
    return value if clean == redact(value) else clean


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
    if len(secret) >= _UNMISTAKABLE:
        return pattern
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
