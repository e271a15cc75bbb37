"""Imports files, run by run. A broken record is reported, and stops nothing."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import zstandard
from pydantic import Field

from firstcause.api.importers.folders import files_in, open_file, size_of
from firstcause.api.importers.format import Format, IdTaken, Importable, NothingToImport, Unreadable
from firstcause.api.importers.formats import FORMAT_NAMES, FORMATS
from firstcause.api.importers.histories.readers import has_content, is_message
from firstcause.api.importers.records import NOT_A_RECORD, CountedBytes, CutShort, Value, values_in
from firstcause.eventstore.catalog import ERRORS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event, View

STDIN = "-"
_WHOLE = "whole file"
_END = "end of file"
_UNRECOGNISED = "no list of messages, and no other format that import reads"
_MOST_HELD_FAULTS = 1000
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")  # how gzip, Zstandard and zip begin


class Imported(View):
    run_id: str
    file: str
    position: str = Field(description="Where the record is, as in `line 3` or `line 1, item 12`.")
    events: int
    calls: int
    errors: int
    parent: str | None = Field(default=None, description="The run that started this one, as a sub-agent.")
    new: bool = Field(description="False if the store already held all of it.")


class Broken(View):
    file: str
    position: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, {self.position}: {self.cause}"


class Skipped(View):
    """A file in a folder that is of no format that import reads, or a session with nothing of its own."""

    file: str
    cause: str


Outcome = Imported | Broken | Skipped


def import_files(
    store: Any,
    paths: Iterable[str | os.PathLike[str]],
    on_progress: Callable[[int, int | None], None] | None = None,
) -> Iterator[Outcome]:
    """Stores each run as it is asked for the next, in file order. A path may be a folder, or `-` for stdin.

    `on_progress` gets the bytes done and the bytes in all, which are None if a file is a pipe.
    """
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
        self.formats = [format(lambda tool: store.policy.effect_of(tool) or "write") for format in FORMATS]

    def results(self) -> Iterator[Outcome]:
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

    def _once_recognised(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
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

    def _outcomes(self, text: CountedBytes) -> Iterator[Outcome]:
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
                yield self._refused(_END, run) if isinstance(run, Unreadable) else self._save(run, _END)

    def _value(self, found: Value) -> Iterator[Outcome]:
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

    def _history(self) -> Iterator[Outcome]:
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

    def _record(self, format: Format | None, record: Any, position: str) -> Iterator[Outcome]:
        if format is None:
            self.gaps += 1
            yield self._broken(position, _UNRECOGNISED)
            return
        self.is_recognised = True
        try:
            for run in format.read(record):
                yield self._save(run, position)
        except (Unreadable, Refused) as error:
            yield self._refused(position, error)
        except RecursionError:
            yield self._broken(position, "the JSON is nested too deeply")

    def _save(self, run: Importable, position: str) -> Outcome:
        try:
            known = self._last_seq(run.run_id)
            counts = _count(run.save(self.store))
        except IdTaken:
            return self._save(run, position)
        except (Unreadable, Refused) as error:
            return self._refused(position, error)
        events, calls, errors, last_seq, parent = counts
        return Imported(
            run_id=run.run_id,
            file=self.name,
            position=position,
            events=events,
            calls=calls,
            errors=errors,
            parent=parent,
            new=last_seq > known,
        )

    def _last_seq(self, run_id: str) -> int:
        try:
            return int(self.store.run(run_id).seq)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return 0

    def _refused(self, position: str, error: Unreadable | Refused) -> Broken | Skipped:
        if isinstance(error, NothingToImport):
            return Skipped(file=self.name, cause=str(error))
        if isinstance(error, Refused) and error.code == "unauthorized":
            raise error  # no later record would fare better
        return self._broken(position, str(error))

    def _broken(self, position: str, cause: str) -> Broken:
        return Broken(file=self.name, position=position, cause=cause)

    def _reach(self, count: int) -> None:
        self.progress.advance(count - self.counted)
        self.counted = count


def _count(stored: Iterable[Event]) -> tuple[int, int, int, int, str | None]:
    """How many events, calls and errors there are, the last `seq`, and the parent run."""
    events = errors = last_seq = 0
    parent = None
    calls: set[tuple[int | None, str | None]] = set()
    for event in stored:
        events += 1
        errors += event.type in ERRORS
        last_seq = max(last_seq, event.seq)
        if event.type == "run.started":
            parent = (event.facts.get("parent") or {}).get("run_id")
        elif event.type == "tool.started":
            calls.add((event.step, event.tool_call_id))
        elif event.type == "model.responded" and not event.facts.get("ignored"):
            calls.update((event.step, call[0]) for call in event.facts.get("calls") or ())
    return events, len(calls), errors, last_seq, parent
