"""Imports files, run by run. A broken record is reported, and stops nothing."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from pydantic import Field

from firstcause.api.importers.format import Format, Importable, Unreadable
from firstcause.api.importers.formats import FORMATS
from firstcause.api.importers.histories.readers import is_message
from firstcause.api.importers.records import CountedBytes, NotJson, Value, values_in
from firstcause.eventstore.catalog import ERRORS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event, View

STDIN = "-"
_END = "end of file"
_UNRECOGNISED = "no list of messages, and no other format that import reads"


class Imported(View):
    run_id: str
    file: str
    position: str = Field(description="Where the record is, as in `line 3` or `line 1, item 12`.")
    events: int
    calls: int
    errors: int
    new: bool = Field(description="False if the store already held all of it.")


class Broken(View):
    file: str
    position: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, {self.position}: {self.cause}"


def import_files(
    store: Any,
    paths: Iterable[str | os.PathLike[str]],
    on_progress: Callable[[int, int | None], None] | None = None,
) -> Iterator[Imported | Broken]:
    """Stores each run as it is asked for the next, in file order. `-` is standard input.

    `on_progress` gets the bytes done and the bytes in all, which are None if a file is a pipe.
    """
    files = [os.fspath(path) for path in paths]
    progress = _Progress(files, on_progress)
    for file in files:
        try:
            opened = nullcontext(sys.stdin.buffer) if file == STDIN else open(file, "rb")  # noqa: SIM115
        except OSError as error:
            yield Broken(file=file, position="whole file", cause=f"cannot be read: {error.strerror}")
            continue
        with opened as stream:
            yield from _File(store, file, CountedBytes(stream), progress).results()


class _Progress:
    def __init__(self, files: list[str], report: Callable[[int, int | None], None] | None) -> None:
        self.report = report
        self.done = 0
        self.total: int | None = None
        if not any(file == STDIN or (os.path.exists(file) and not os.path.isfile(file)) for file in files):
            self.total = sum(os.path.getsize(file) for file in files if os.path.isfile(file))

    def advance(self, count: int) -> None:
        self.done += count
        if self.report:
            self.report(self.done, self.total)


class _File:
    def __init__(self, store: Any, name: str, source: CountedBytes, progress: _Progress) -> None:
        self.store = store
        self.name = name
        self.source = source
        self.progress = progress
        self.counted = 0
        self.messages: list[Value] = []  # a history that was saved with one message on each line
        self.has_gap = False  # something could not be read, and may have been one of those messages
        self.formats = [format(lambda tool: store.policy.effect_of(tool) or "write") for format in FORMATS]

    def results(self) -> Iterator[Imported | Broken]:
        empty = True
        for found in values_in(self.source):
            empty = False
            if isinstance(found, NotJson):
                self.has_gap = True
                yield self._broken(found.position, found.cause)
            else:
                yield from self._value(found)
            self._reach(self.source.count)
        if empty:
            yield self._broken("whole file", "the file is empty")
        if self.messages:
            yield from self._history()
        for format in self.formats:
            for run in format.finish():
                yield self._broken(_END, str(run)) if isinstance(run, Unreadable) else self._save(run, _END)
        self._reach(self.source.count)

    def _value(self, found: Value) -> Iterator[Imported | Broken]:
        line, value = found
        format = self._format_of(value)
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

    def _history(self) -> Iterator[Imported | Broken]:
        first, last = self.messages[0].line, self.messages[-1].line
        position = f"line {first}" if first == last else f"lines {first}-{last}"
        history = [message.value for message in self.messages]
        if self.has_gap:
            yield self._broken(position, "these messages are one history, and a broken line may belong to it")
        else:
            yield from self._record(self._format_of(history), history, position)

    def _format_of(self, record: Any) -> Format | None:
        return next((format for format in self.formats if format.recognises(record)), None)

    def _record(self, format: Format | None, record: Any, position: str) -> Iterator[Imported | Broken]:
        if format is None:
            self.has_gap = True
            yield self._broken(position, _UNRECOGNISED)
            return
        try:
            for run in format.read(record):
                yield self._save(run, position)
        except (Unreadable, Refused) as error:
            yield self._refused(position, error)
        except RecursionError:
            yield self._broken(position, "the JSON is nested too deeply")

    def _save(self, run: Importable, position: str) -> Imported | Broken:
        try:
            known = self._last_seq(run.run_id)
            counts = _count(run.save(self.store))
        except (Unreadable, Refused) as error:
            return self._refused(position, error)
        events, calls, errors, last_seq = counts
        return Imported(
            run_id=run.run_id,
            file=self.name,
            position=position,
            events=events,
            calls=calls,
            errors=errors,
            new=last_seq > known,
        )

    def _last_seq(self, run_id: str) -> int:
        try:
            return int(self.store.run(run_id).seq)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return 0

    def _refused(self, position: str, error: Unreadable | Refused) -> Broken:
        if isinstance(error, Refused) and error.code == "unauthorized":
            raise error  # no later record would fare better
        return self._broken(position, str(error))

    def _broken(self, position: str, cause: str) -> Broken:
        return Broken(file=self.name, position=position, cause=cause)

    def _reach(self, count: int) -> None:
        self.progress.advance(count - self.counted)
        self.counted = count


def _count(stored: Iterable[Event]) -> tuple[int, int, int, int]:
    """How many events, calls and errors there are, and the last `seq`."""
    events = errors = last_seq = 0
    calls: set[tuple[int | None, str | None]] = set()
    for event in stored:
        events += 1
        errors += event.type in ERRORS
        last_seq = max(last_seq, event.seq)
        if event.type == "tool.started":
            calls.add((event.step, event.tool_call_id))
        elif event.type == "model.responded" and not event.facts.get("ignored"):
            calls.update((event.step, call[0]) for call in event.facts.get("calls") or ())
    return events, len(calls), errors, last_seq
