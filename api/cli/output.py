"""The one way to print. What passes through it can neither steer a terminal nor forge a line."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TextIO

from pydantic import BaseModel

from firstcause.eventstore import codec

Style = Literal["plain", "bold", "dim", "good", "warn", "bad", "name"]

# Controls, line separators, marks of direction, invisible characters, and halves of surrogate pairs.
_UNSAFE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff\ufff9-\ufffb"
    "\U000e0000-\U000e007f]"
)
_NOT_ASCII = re.compile(r"[^\x00-\x7e]")
_IN_ASCII = str.maketrans({"…": "...", "·": "-", "→": "->", "─": "-", "│": "|", "├": "+", "└": "`"})
_ROWS_MEASURED = 200
UNENCODABLE = "firstcause.unencodable"


class Span(NamedTuple):
    text: str
    style: Style = "plain"


Part = str | Span


def visible(text: str) -> str:
    """The text with each character that could steer a terminal written as its escape."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def clock_time(moment: datetime) -> str:
    """In the form that --since and --until take."""
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


class Output:
    """Plain lines for a pipe or a file: never wrapped or coloured, so that each can be found with grep."""

    is_terminal = False
    redraws = False
    """Whether progress replaces itself, or takes a new line each time."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        # JSON is UTF-8, and any other encoding agrees with that only in ASCII.
        is_utf8 = codecs.lookup(stream.encoding or "ascii").name == "utf-8"
        self._escaped_in_json = _UNSAFE if is_utf8 else _NOT_ASCII
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=UNENCODABLE)

    def json(self, value: Any, *, indented: bool = False) -> None:
        """A model or a JSON-safe value, on one line unless `indented`. Escaping changes no value."""
        plain = value.model_dump(mode="json") if isinstance(value, BaseModel) else value
        text = json.dumps(plain, ensure_ascii=False, indent=2) if indented else codec.dumps(plain).decode()
        for line in text.split("\n"):
            self.stream.write(self._escaped_in_json.sub(_json_escape, line) + "\n")

    def show_progress(self, text: str, share: float | None) -> None:
        """`share` runs from 0 to 1, and is None where the end is not known."""
        self.line(text)

    def clear_progress(self) -> None:
        """Lines cannot be taken back."""

    def line(self, *parts: Part) -> None:
        """One line, never cut."""
        self.stream.write("".join(self._shown(part).text for part in parts).rstrip(" ") + "\n")

    def wrapped(self, lead: Sequence[Part], text: Part, hang: str | None = None) -> None:
        """`lead`, then text that a terminal wraps under itself, or after `hang`."""
        self.line(*lead, text)

    def fields(self, rows: Iterable[tuple[str, Part | None]], indent: str = "") -> None:
        """Names and their values, aligned. A row without a value is left out."""
        given = [(name, value) for name, value in rows if value]
        longest = max((len(name) for name, _ in given), default=0)
        for name, value in given:
            self.wrapped([indent, Span(name.ljust(longest + 2), "dim")], value)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> int:
        """Prints rows as they come, and returns how many. No cell is cut; the last column may wrap."""
        # Rich's Table would wait for the last row, and cut ids to fit the screen.
        from rich.cells import cell_len

        count, widths = 0, [0] * (len(headings) - 1)
        cells = ([self._shown(cell) for cell in row] for row in rows)
        while batch := list(itertools.islice(cells, _ROWS_MEASURED)):
            top = [] if count else [[Span(heading.upper(), "dim") for heading in headings]]
            widths = [
                max(width, *(cell_len(row[i].text) for row in top + batch)) for i, width in enumerate(widths)
            ]
            for *row, last in top + batch:
                padded = [
                    Span(text + " " * (width + 2 - cell_len(text)), style)
                    for (text, style), width in zip(row, widths, strict=True)
                ]
                self.wrapped(padded, last)
            count += len(batch)
        return count

    def flush(self) -> None:
        self.stream.flush()

    def _shown(self, part: Part) -> Span:
        text, style = Span(part) if isinstance(part, str) else part
        return Span(visible(text), style)


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """For characters that a stream's encoding lacks: our own symbols in ASCII, any other as its escape."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end].translate(_IN_ASCII)
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(UNENCODABLE, _spell_out)


def _json_escape(found: re.Match[str]) -> str:
    units = found[0].encode("utf-16-be", "surrogatepass")
    return "".join(f"\\u{units[at : at + 2].hex()}" for at in range(0, len(units), 2))
