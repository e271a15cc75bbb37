"""Reads a file's JSON values one at a time: JSON Lines, an indented document, or several of those.

A record begins on a line that opens with a bracket. Such a line is read by itself, unless it leaves a value
unfinished. Then it begins a document, which ends where JSON could not go on.

Values are parsed by the standard library, which reads all that Python and JavaScript write. Streaming parsers
built on yajl refuse NaN, and turn half of a surrogate pair into a question mark.
"""

import io
import json
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from firstcause.api.importers.arrays import DECODER, ArrayReader
from firstcause.api.importers.text_lines import BLANK, Lines
from firstcause.api.importers.value_text import ValueText, is_too_dense
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused

IsOneRecord = Callable[[list[Any]], bool]

NOT_A_RECORD = "not a JSON record"
_STREAMED_FROM = 2**20
_UNPARSED = (ValueError, RecursionError, Refused)
_NOT_TEXT = "not UTF-8 text: save the file as UTF-8"
# Only a message, a part of one or a span has such a key.
_EVENT_KEYS = ("role", "call_id", "tool_call_id", "part_kind", "spanId", "spanID", "span_id")


class Value(NamedTuple):
    line: int
    value: Any
    item: int | None = None
    """Its number, if it is from a large array that begins on that line."""


class NotJson(NamedTuple):
    position: str
    cause: str


class TooLarge(NotJson):
    """Passed over unread, since reading it would take far more memory than any event may."""


class CutShort(NotJson):
    """The last line, which has no end. It may still be being written."""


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


def values_in(
    source: CountedBytes, *, all_events: bool = False, is_one_record: IsOneRecord | None = None
) -> Iterator[Value | NotJson]:
    """Holds one value in memory at a time, and goes on after a broken one.

    With `all_events` each object is an event or part of one. Otherwise it may be a record of any size.
    With `is_one_record`, a large array is read item by item, unless that says of its first items that the
    array itself is the record.
    """
    # A byte that is not text is kept as a surrogate, so that it breaks only its own record.
    text = io.TextIOWrapper(io.BufferedReader(source, 1 << 16), source.encoding, "surrogateescape")
    try:
        yield from _values(Lines(text), None if all_events else _EVENT_KEYS, is_one_record)
    except UnicodeError:
        yield NotJson(f"near byte {source.count}", f"not valid {source.encoding.upper()} text")


def _values(
    lines: Lines, event_keys: Collection[str] | None, is_one_record: IsOneRecord | None
) -> Iterator[Value | NotJson]:
    while start := lines.peek():
        if not _opens_a_value(start):
            yield from _read_other_text(lines)
            continue
        if is_one_record and _may_be_a_large_array(start):
            if (yield from _stream_array(lines, event_keys, is_one_record)):
                continue
            lines.peek()
        first = lines.number
        found = _read_record(lines, event_keys)
        if lines.was_cut and type(found[-1]) is NotJson and lines.number <= first + 1:
            found[-1] = CutShort(*found[-1])
        yield from found


def _may_be_a_large_array(start: str) -> bool:
    return start.lstrip(BLANK).startswith("[") and not start.endswith("]\n")


def _stream_array(
    lines: Lines, event_keys: Collection[str] | None, is_one_record: IsOneRecord
) -> Generator[Value | NotJson, None, bool]:
    """Yields the items of a large array of records. Of any other it reads nothing, and returns False."""
    first, indent, array = lines.number, _indent_of(lines.peek()), ArrayReader(lines, event_keys)
    items, head, is_large = array.items(), [], False
    with suppress(*_UNPARSED):  # reading it whole finds the same fault
        for item in items:
            head.append(item)
            if is_large := array.held > _STREAMED_FROM:
                break
    if not is_large or is_one_record([value for value, _ in head]):
        array.give_back()
        return False
    array.stream()
    number = 0
    try:
        for number, (value, text) in enumerate(chain(head, items), 1):
            is_text = _first_non_text(text) is None
            yield (
                Value(first, value, number) if is_text else NotJson(f"line {first}, item {number}", _NOT_TEXT)
            )
    except _UNPARSED as error:
        yield NotJson(f"line {first}, from item {number + 1} on", _cause_of(error))
        array.give_back()
        lines.peek()
        _take_rest_of_document(lines, None, lines.take(None), indent)
    else:
        array.give_back()
    return True


def _opens_a_value(line: str) -> bool:
    return line.lstrip(BLANK).startswith(("{", "["))


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def _read_other_text(lines: Lines) -> list[Value | NotJson]:
    """All the lines before the next record are one fault, unless they are blank."""
    first = last = 0
    while (start := lines.peek()) and not _opens_a_value(start):
        if lines.take(None):
            first, last = first or lines.number, lines.number
    if not first:
        return []
    return [NotJson(f"line {first}" if first == last else f"lines {first}-{last}", NOT_A_RECORD)]


def _read_record(lines: Lines, event_keys: Collection[str] | None) -> list[Value | NotJson]:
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
    _take_rest_of_document(lines, record, ending, indent)
    return _parse_document(record, first)


def _take_rest_of_document(lines: Lines, into: ValueText | None, ending: str, indent: int) -> None:
    while start := lines.peek():
        # Within one value, a bracket can open a line only after one of these. A line that is indented
        # further is a part of the document even if it breaks that rule, and is never read as a record.
        if ending not in ",:[" and _opens_a_value(start) and _indent_of(start) <= indent:
            break
        ending = lines.take(into) or ending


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
    return len(text.partition("\n")[0].strip(BLANK)) > 1 and "\n " not in text and "\n\t" not in text


def _parse(text: str, line: int) -> tuple[list[Value | NotJson], bool]:
    """The values of a text that starts at `line`, and whether more text could complete the last one."""
    if is_too_dense(text):
        return [TooLarge(f"line {line}", codec.too_many_containers().detail)], False
    text = text.rstrip(BLANK)
    found: list[Value | NotJson] = []
    start = end = 0
    while end < len(text):
        while text[end] in BLANK:
            end += 1
        line += text.count("\n", start, end)
        start = end
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = line + text.count("\n", start, error.pos)
            return [*found, NotJson(f"line {at}, column {error.colno}", _cause_of(error))], error.pos >= len(
                text
            )
        except _UNPARSED as error:
            return [*found, NotJson(f"line {line}", _cause_of(error))], False
        if (place := _first_non_text(text[start:end])) is None:
            found.append(Value(line, value))
        else:
            at = line + text.count("\n", start, start + place)
            found.append(NotJson(f"line {at}", _NOT_TEXT))
    return found, False


def _first_non_text(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _cause_of(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        said = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"not valid JSON: {'it ends too early' if error.pos >= len(error.doc) else said}"
    if isinstance(error, Refused):
        return error.detail
    is_nested = isinstance(error, RecursionError)
    return "the JSON is nested too deeply" if is_nested else "a number has more than 4,300 digits"
