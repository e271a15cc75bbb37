"""Values, times and durations as a page shows them."""

import json
import re
import unicodedata
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from firstcause.api import narration

CUT_AT = 3000
_OPEN_LENGTH, _OPEN_LINES = 480, 6

# Control codes, and the marks that would reorder the text around them.
_MISLEADING = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_PLAIN = re.compile(r"[^\n -~]")
# Unicode's default-ignorable letters and marks, and the empty Braille cell: `isprintable` passes them.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def _code_point(match: re.Match[str]) -> str:
    return f"⟨U+{ord(match[0]):04X}⟩"


def harmless(value: Any) -> Any:
    """Applied to all that a template prints, before it is escaped."""
    if value is None:
        return ""
    return _MISLEADING.sub(_code_point, value) if type(value) is str else value


def _draws(character: str) -> bool:
    return character.isprintable() and not _BLANK.match(character)


def with_json_escapes(text: str) -> str:
    """JSON text in which each character that draws nothing is written as its escape."""
    return _NOT_PLAIN.sub(lambda match: match[0] if _draws(match[0]) else json.dumps(match[0])[1:-1], text)


def exact(text: str) -> Markup:
    """For text that a person vouches for: each character that draws nothing is named."""

    def named(match: re.Match[str]) -> str:
        if _draws(match[0]):
            return match[0]
        name = unicodedata.name(match[0], "invisible character").lower()
        return f'<mark title="{name}">{_code_point(match)}</mark>'

    return Markup(_NOT_PLAIN.sub(named, str(escape(text))))


def readable(value: Any, one_line: int = 60) -> str:
    """Text as it is, and JSON indented unless it fits in `one_line` characters."""
    if isinstance(value, str) and isinstance(value := unpacked(value), str):
        return value
    compact = json.dumps(value, ensure_ascii=False)
    return compact if len(compact) <= one_line else json.dumps(value, ensure_ascii=False, indent=2)


def unpacked(text: str) -> Any:
    """JSON text as its value, but only if nothing is lost, such as a repeated key or a number's digits."""
    if not text.startswith(("{", "[")):
        return text
    try:
        value = json.loads(text)
        again = (json.dumps(value, ensure_ascii=False, separators=s) for s in ((", ", ": "), (",", ":")))
        return value if text in again else text
    except (ValueError, RecursionError):
        return text


def passages(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The texts of several lines in a value, such as a prompt or a stack, which JSON makes hard to read."""
    if isinstance(value, str) and "\n" in value.strip():
        yield path, value
    elif isinstance(value, dict | list):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            if name != "raw":
                yield from passages(member, f"{path}.{name}" if path else str(name))


class Excerpt(NamedTuple):
    label: str
    text: str
    left_out: int
    preview: str | None
    """Stands for a long text until it is opened."""
    prose: bool


def excerpt(label: str, value: Any, *, prose: bool = False) -> Excerpt:
    text = narration.brief(value, None) if prose else readable(value, one_line=320)
    shown = text[:CUT_AT]
    long = len(shown) > _OPEN_LENGTH * (1 + prose) or shown.count("\n") >= _OPEN_LINES * (1 + prose)
    return Excerpt(label, shown, len(text) - len(shown), narration.brief(shown, 220) if long else None, prose)


def clock(moment: datetime) -> str:
    return moment.isoformat(" ", "seconds")[:19]


def ago(moment: datetime) -> str:
    age = datetime.now(UTC) - moment
    if not timedelta(minutes=-1) < age < timedelta(days=7):
        return clock(moment)[:16]
    for seconds, unit in ((86_400, "day"), (3600, "hour"), (60, "minute")):
        if age.total_seconds() >= seconds:
            return f"{narration.counted(int(age.total_seconds() // seconds), unit)} ago"
    return "just now"


def duration(span: timedelta) -> str:
    seconds = span.total_seconds()
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min {rest} s"


def sentence(words: str) -> str:
    return words[:1].upper() + words[1:] + ("" if words.endswith(".") else ".")
