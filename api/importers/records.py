"""Reads a file's JSON values one at a time: JSON Lines, an indented document, or several of those.

A record begins on a line that opens with a bracket. Such a line is read by itself, unless it leaves a value
unfinished. Then it begins a document, which ends where JSON could not go on.

Values are parsed by the standard library, which reads all that Python and JavaScript write. Streaming parsers
built on yajl refuse NaN, and turn half of a surrogate pair into a question mark.
"""

import io
import json
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple, TextIO

from firstcause.api.importers.value_text import CHUNK, ValueText
from firstcause.eventstore import codec
from firstcause.projections.proof.lines import is_within_event_size

_DECODER = json.JSONDecoder()
_BLANK = " \t\r\n\ufeff"  # files joined by `cat` have a byte order mark at each seam
# Only a message, a part of one or a span has such a key.
_EVENT_KEYS = ("role", "call_id", "tool_call_id", "part_kind", "spanId", "spanID", "span_id")


class Value(NamedTuple):
    line: int
    value: Any


class NotJson(NamedTuple):
    position: str
    cause: str


class TooLarge(NotJson):
    """Passed over unread, since reading it would take far more memory than any event may."""


class CountedBytes(io.RawIOBase):
    """A stream that knows how far it has been read, which a pipe cannot tell."""

    def __init__(self, stream: BinaryIO) -> None:
        self.head = stream.read(4)
        # JSON opens with ASCII, so its first four bytes fix the encoding (RFC 4627, section 3).
        self.encoding = json.detect_encoding(self.head)
        self.stream = stream
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self.head = self.head or self.stream.read(len(buffer)), b""
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def values_in(source: CountedBytes, *, all_events: bool = False) -> Iterator[Value | NotJson]:
    """Holds one value in memory at a time, and goes on after a broken one.

    With `all_events` each object is an event or part of one. Otherwise it may be a record of any size.
    """
    # A byte that is not text is kept as a surrogate, so that it breaks only its own record.
    text = io.TextIOWrapper(io.BufferedReader(source, 1 << 16), source.encoding, "surrogateescape")
    try:
        yield from _values(_Lines(text), None if all_events else _EVENT_KEYS)
    except UnicodeError:
        yield NotJson(f"near byte {source.count}", f"not valid {source.encoding.upper()} text")


class _Lines:
    """The lines of a text. A long one is passed on in chunks, and never held whole."""

    def __init__(self, text: TextIO) -> None:
        self.number = 0
        """Of the line that was last looked at."""
        self._text = text
        self._start = ""

    def peek(self) -> str:
        """How the next line begins. Empty at the end of the text."""
        if not self._start:
            self._start = self._text.readline(CHUNK)
            self.number += 1
        return self._start

    def take(self, into: ValueText | None) -> str:
        """Reads the line that was looked at. Returns its last character that is not blank."""
        piece, self._start, ending = self._start, "", ""
        while piece:
            if into:
                into.add(piece)
            ending = piece.rstrip(_BLANK)[-1:] or ending
            piece = "" if piece[-1] == "\n" else self._text.readline(CHUNK)
        return ending


def _values(lines: _Lines, event_keys: Collection[str] | None) -> Iterator[Value | NotJson]:
    while start := lines.peek():
        yield from _read_record(lines, event_keys) if _opens_a_value(start) else _read_other_text(lines)


def _opens_a_value(line: str) -> bool:
    return line.lstrip(_BLANK).startswith(("{", "["))


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def _read_other_text(lines: _Lines) -> list[Value | NotJson]:
    """All the lines before the next record are one fault, unless they are blank."""
    first = last = 0
    while (start := lines.peek()) and not _opens_a_value(start):
        if lines.take(None):
            first, last = first or lines.number, lines.number
    if not first:
        return []
    return [NotJson(f"line {first}" if first == last else f"lines {first}-{last}", "not a JSON record")]


def _read_record(lines: _Lines, event_keys: Collection[str] | None) -> list[Value | NotJson]:
    first, indent, record = lines.number, _indent_of(lines.peek()), ValueText(event_keys)
    ending = lines.take(record)
    if not record.is_oversized:
        line = record.take()
        found, unfinished = _parse(line, first)
        if not unfinished:
            return found
        record = ValueText(event_keys)
        record.add(line)
        del line  # the record lets go of its text if that proves too large
    while start := lines.peek():
        # Within one value, a bracket can open a line only after one of these. A line that is indented
        # further is a part of the document even if it breaks that rule, and is never read as a record.
        if ending not in ",:[" and _opens_a_value(start) and _indent_of(start) <= indent:
            break
        ending = lines.take(record) or ending
    return _parse_document(record, first)


def _parse_document(document: ValueText, first: int) -> list[Value | NotJson]:
    if document.is_oversized:
        return [TooLarge(f"line {first}", codec.too_large().detail)]
    text = document.take()
    found, _ = _parse(text, first)
    if type(found[0]) is NotJson and _is_cut_line(text):
        # JSON Lines after all: a record that was cut short took in the lines after it.
        return [
            each for number, line in enumerate(text.split("\n"), first) for each in _parse(line, number)[0]
        ]
    return found


def _is_cut_line(text: str) -> bool:
    return len(text.partition("\n")[0].strip(_BLANK)) > 1 and "\n " not in text and "\n\t" not in text


def _parse(text: str, line: int) -> tuple[list[Value | NotJson], bool]:
    """The values of a text that starts at `line`, and whether more text could complete the last one."""
    if codec.is_too_dense(text) and not is_within_event_size(text):
        return [TooLarge(f"line {line}", codec.too_many_containers().detail)], False
    text = text.rstrip(_BLANK)
    found: list[Value | NotJson] = []
    start = end = 0
    while end < len(text):
        while text[end] in _BLANK:
            end += 1
        line += text.count("\n", start, end)
        start = end
        try:
            value, end = _DECODER.raw_decode(text, start)
            text[start:end].encode()
        except json.JSONDecodeError as error:
            unfinished = error.pos >= len(text)
            at = line + text.count("\n", start, error.pos)
            cause = (
                "it ends too early" if unfinished else error.msg.removesuffix(" at").removesuffix(" starting")
            )
            return [
                *found,
                NotJson(f"line {at}, column {error.colno}", f"not valid JSON: {cause}"),
            ], unfinished
        except UnicodeEncodeError as error:
            at = line + text.count("\n", start, start + error.start)
            found.append(NotJson(f"line {at}", "not UTF-8 text: save the file as UTF-8"))
        except RecursionError:
            return [*found, NotJson(f"line {line}", "the JSON is nested too deeply")], False
        except ValueError:
            return [*found, NotJson(f"line {line}", "a number has more than 4,300 digits")], False
        else:
            found.append(Value(line, value))
    return found, False
