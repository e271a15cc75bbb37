"""Imports files, run by run. A broken record is reported, and stops nothing."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import chain
from typing import Any

import zstandard

from firstcause.api.importers.collector import fewer_collections
from firstcause.api.importers.folders import files_in, open_file, size_of
from firstcause.api.importers.format import Format, Unreadable, effects_under
from firstcause.api.importers.formats import FORMAT_NAMES, FORMATS
from firstcause.api.importers.histories.readers import has_content, is_message
from firstcause.api.importers.outcomes import Broken, Imported, Outcome, Skipped, refusal
from firstcause.api.importers.reading import Unread, read_all
from firstcause.api.importers.records import NOT_A_RECORD, CountedBytes, CutShort, Value, values_in
from firstcause.api.importers.saving import Unsaved, save_all
from firstcause.eventstore import clock

__all__ = ["Broken", "Imported", "Skipped", "import_files"]

STDIN = "-"
_WHOLE = "whole file"
_END = "end of file"
_UNRECOGNISED = "no list of messages, and no other format that import reads"
_MOST_HELD_FAULTS = 1000
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")  # how gzip, Zstandard and zip begin

_Found = Unread | Unsaved | Outcome


def import_files(
    store: Any,
    paths: Iterable[str | os.PathLike[str]],
    on_progress: Callable[[int, int | None], None] | None = None,
) -> Iterator[Outcome]:
    """Stores the runs in file order, a few at a time as it is asked for more.

    A path may be a folder, or `-` for stdin.
    `on_progress` gets the bytes done and the bytes in all, which are None if a file is a pipe.
    """
    with (
        closing(read_all(store, _read_files(store, paths, on_progress))) as runs,
        closing(save_all(store, runs)) as outcomes,
    ):
        while True:
            with fewer_collections():
                outcome = next(outcomes, None)
            if outcome is None:
                return
            yield outcome


def _read_files(
    store: Any, paths: Iterable[str | os.PathLike[str]], on_progress: Callable[[int, int | None], None] | None
) -> Iterator[_Found]:
    named = [os.fspath(path) for path in paths]
    files: list[str] = []
    for path in named:
        found, faults = files_in(path) if path != STDIN and os.path.isdir(path) else ([path], {})
        files += found
        for folder, cause in faults.items():
            yield Broken(file=folder, position="whole folder", cause=f"cannot be read: {cause}")
    progress, found_in_folders = _Progress(files, on_progress), set(files) - set(named)
    for file in files:
        try:
            opened = nullcontext(sys.stdin.buffer) if file == STDIN else open_file(file)
        except OSError as error:
            yield Broken(file=file, position=_WHOLE, cause=f"cannot be read: {error.strerror}")
            continue
        with opened as stream:
            yield from _File(store, file, CountedBytes(stream), progress, file in found_in_folders).results()


class _Progress:
    def __init__(self, files: list[str], report: Callable[[int, int | None], None] | None) -> None:
        self.report = report
        self.done = 0
        sizes = [None if file == STDIN else size_of(file) for file in files]
        self.total = None if None in sizes else sum(filter(None, sizes))

    def advance(self, count: int) -> None:
        self.done += count
        if self.report:
            self.report(self.done, self.total)


class _File:
    def __init__(
        self, store: Any, name: str, source: CountedBytes, progress: _Progress, is_in_folder: bool
    ) -> None:
        self.store = store
        self.name = name
        self.source = source
        self.progress = progress
        self.is_in_folder = is_in_folder
        self.counted = 0
        self.messages: list[Value] = []  # a history that was saved with one message on each line
        self.gaps = 0  # what could not be read, and may have been one of those messages
        self.is_recognised = False
        self.formats = [format(effects_under(store.policy)) for format in FORMATS]

    def results(self) -> Iterator[_Found]:
        try:
            if self.name.endswith(".zst"):  # as Codex keeps its older sessions
                unpacker = zstandard.ZstdDecompressor()
                unpacked = unpacker.stream_reader(io.BufferedReader(self.source), read_across_frames=True)
                yield from self._once_recognised(self._outcomes(CountedBytes(unpacked)))
            elif self.source.head.startswith(_ARCHIVES):
                yield self._broken(_WHOLE, "the file is compressed: unpack it first")
            else:
                yield from self._once_recognised(self._outcomes(self.source))
        except zstandard.ZstdError:
            yield self._broken(f"near byte {self.source.count}", "not valid Zstandard data")
        self._reach(self.source.count)

    def _once_recognised(self, outcomes: Iterator[_Found]) -> Iterator[_Found]:
        """Holds faults back until the file proves to be of a known format. If it does not, they are one."""
        held: list[Broken] = []
        count = 0
        for outcome in outcomes:
            if self.is_recognised or not isinstance(outcome, Broken):
                outcomes = chain([outcome], outcomes)
                break
            count += 1
            if count <= _MOST_HELD_FAULTS:
                held.append(outcome)
        if not self.is_recognised:
            yield self._unknown(held)
            return
        yield from held
        if count > len(held):
            yield self._broken(f"after {held[-1].position}", f"{count - len(held):,} more broken records")
        yield from outcomes

    def _unknown(self, faults: list[Broken]) -> Broken | Skipped:
        if not faults:
            cause = "the file is empty"
            return Skipped(file=self.name, cause=cause) if self.is_in_folder else self._broken(_WHOLE, cause)
        first = faults[0]
        if self.is_in_folder and first.cause in (_UNRECOGNISED, NOT_A_RECORD):
            return Skipped(file=self.name, cause=first.cause)
        return self._broken(first.position, f"{first.cause}. Import reads {FORMAT_NAMES}")

    def _outcomes(self, text: CountedBytes) -> Iterator[_Found]:
        for found in values_in(text, is_one_record=lambda head: self._format_of(head) is not None):
            if isinstance(found, Value):
                yield from self._value(found)
            elif not (isinstance(found, CutShort) and any(each.is_reading_a_log for each in self.formats)):
                self.gaps += 1
                yield self._broken(found.position, found.cause)
            self._reach(self.source.count)
        if self.messages:
            yield from self._history()
        for format in self.formats:
            for run in format.finish():
                if isinstance(run, Unreadable):
                    yield refusal(self.name, _END, run)
                else:
                    yield Unsaved(run, self.name, _END, self._bytes_read(), clock.now())

    def _value(self, found: Value) -> Iterator[_Found]:
        line, value, item = found
        format = self._format_of(value)
        if item is not None:
            yield from self._record(format, value, f"line {line}, item {item}")
            return
        if format is None and is_message(value):
            self.messages.append(found)
            return
        if format or not isinstance(value, list) or not value:
            yield from self._record(format, value, f"line {line}")
            return
        # The array was read whole, so its bytes count as done in step with its items.
        start, size = self.counted, self.source.count - self.counted
        for number, record in enumerate(value, 1):
            yield from self._record(self._format_of(record), record, f"line {line}, item {number}")
            self._reach(start + size * number // len(value))

    def _history(self) -> Iterator[_Found]:
        first, last = self.messages[0].line, self.messages[-1].line
        position = f"line {first}" if first == last else f"lines {first}-{last}"
        history = [message.value for message in self.messages]
        if not any(map(has_content, history)):
            yield self._broken(position, _UNRECOGNISED)
        elif self.gaps:
            # A few lines of a file in another format may look like messages.
            self.is_recognised |= len(history) >= self.gaps
            yield self._broken(position, "these messages are one history, and a broken line may belong to it")
        else:
            yield from self._record(self._format_of(history), history, position)

    def _format_of(self, record: Any) -> Format | None:
        return next((format for format in self.formats if format.recognises(record)), None)

    def _record(self, format: Format | None, record: Any, position: str) -> Iterator[_Found]:
        if format is None:
            self.gaps += 1
            yield self._broken(position, _UNRECOGNISED)
            return
        self.is_recognised = True
        bytes_read = self._bytes_read()
        bytes_left = (self.progress.total or 0) - (bytes_read or 0)
        unread = Unread(format, record, self.name, position, bytes_read, clock.now(), bytes_left)
        yield from [unread] if format.has_records_that_stand_alone else unread.read()

    def _bytes_read(self) -> int | None:
        return None if self.progress.total is None else self.progress.done - self.counted + self.source.count

    def _broken(self, position: str, cause: str) -> Broken:
        return Broken(file=self.name, position=position, cause=cause)

    def _reach(self, count: int) -> None:
        self.progress.advance(count - self.counted)
        self.counted = count
