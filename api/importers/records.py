"""Reads a file's JSON values one at a time: JSON Lines, an indented document, or several of those."""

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
    lines = io.TextIOWrapper(io.BufferedReader(source, 1 << 16), source.encoding, "surrogateescape")
    try:
        yield from _values(lines, None if all_events else _EVENT_KEYS)
    except UnicodeError:
        yield NotJson(f"near byte {source.count}", f"not valid {source.encoding.upper()} text")


def _values(stream: TextIO, event_keys: Collection[str] | None) -> Iterator[Value | NotJson]:
    document: ValueText | None = None  # a value that is still open
    first = last = indent = 0  # the lines that the document, or a stretch of other text, spans
    ending = ""
    for number, start in enumerate(iter(lambda: stream.readline(CHUNK), ""), 1):
        opens = start.lstrip(_BLANK).startswith(("{", "["))
        depth = len(start) - len(start.lstrip(" \t"))
        # Within one value, a bracket can open a line only after one of these.
        if document and not (opens and depth <= indent and ending not in ",:["):
            ending = _read_line(start, stream, document) or ending
            continue
        if not opens:
            if _read_line(start, stream, None):
                first, last = first or number, number
            continue
        yield from _close(document, first, last)
        document, first, indent = ValueText(event_keys), number, depth
        ending = _read_line(start, stream, document)
        if not document.is_oversized:
            line = document.take()
            found, unfinished = _parse(line, number)
            if unfinished:
                document = ValueText(event_keys)
                document.add(line)
            else:
                document, first, line = None, 0, ""
                yield from found
    yield from _close(document, first, last)


def _read_line(piece: str, stream: TextIO, into: ValueText | None) -> str:
    """Reads the line that begins with this piece. Returns its last character that is not blank."""
    ending = ""
    while piece:
        if into:
            into.add(piece)
        ending = piece.rstrip(_BLANK)[-1:] or ending
        piece = "" if piece[-1] == "\n" else stream.readline(CHUNK)
    return ending


def _close(document: ValueText | None, first: int, last: int) -> Iterator[Value | NotJson]:
    if not document:
        if first:
            yield NotJson(f"line {first}" if first == last else f"lines {first}-{last}", "not a JSON record")
        return
    if document.is_oversized:
        yield TooLarge(f"line {first}", codec.too_large().detail)
        return
    text = document.take()
    found, _ = _parse(text, first)
    if type(found[0]) is NotJson and _is_cut_line(text):
        # JSON Lines after all: a record that was cut short took in the lines after it.
        for number, line in enumerate(text.split("\n"), first):
            yield from _parse(line, number)[0]
    else:
        yield from found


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
