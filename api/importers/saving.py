"""Stores the runs that were read, each whole or not at all, and reports each once it is durable."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from firstcause.api.importers.format import IdTaken, Importable, Standalone, Unreadable
from firstcause.api.importers.outcomes import TOO_DEEP, Broken, Imported, Outcome, refusal
from firstcause.eventstore.catalog import ERRORS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import Record
from firstcause.eventstore.stored import Event

if TYPE_CHECKING:
    from firstcause.api.local.new_runs import NewRun, NewRuns

# Two groups are in memory at a time, and other writers of a SQLite file wait while one is written.
_GROUP_EVENTS = 4000
_GROUP_BYTES = 2**22


class Counts(NamedTuple):
    events: int
    calls: int
    errors: int
    parent: str | None
    last_seq: int


class Judged(NamedTuple):
    """A run that is ready to be written, if the store lacks it."""

    new_run: "NewRun"
    counts: Counts
    read_again: Callable[[], Importable]

    @property
    def run_id(self) -> str:
        return str(self.new_run.run_row["run_id"])

    @property
    def size(self) -> int:
        return self.counts.events


class Unsaved(NamedTuple):
    run: Importable | Judged
    file: str
    position: str
    bytes_read: int | None
    """Of all files so far. None if one is a pipe, whose next record may be long in coming."""
    found_at: int
    """Its events' `recorded_at`, so that runs are listed in the files' order whoever judges them."""


class _Group(NamedTuple):
    """Runs that follow each other, of which the new ones share a transaction."""

    members: list[Unsaved]
    runs: list[Standalone | Judged]


def save_all(store: Any, found: Iterable[Unsaved | Outcome]) -> Generator[Outcome, None, None]:
    """In the order given. The database writes one group while the next is read, but never during a yield."""
    with ThreadPoolExecutor(1, "firstcause-import") as writer:
        being_written: Iterable[Outcome] = ()
        for each in _in_groups(found) if hasattr(store, "new_runs") else found:
            if isinstance(each, _Group):
                new_runs = worked_out(store, each.runs, [member.found_at for member in each.members])
                yield from being_written
                being_written = _once_written(store, each, writer.submit(new_runs.commit))
            else:
                yield from being_written
                yield _save(store, each) if isinstance(each, Unsaved) else each
        yield from being_written


def _in_groups(found: Iterable[Unsaved | Outcome]) -> Iterator[_Group | Unsaved | Outcome]:
    group, events = _Group([], []), 0
    for each in found:
        if isinstance(each, Unsaved) and isinstance(each.run, Standalone | Judged) and each.bytes_read:
            group.members.append(each)
            group.runs.append(each.run)
            events += each.run.size
            if (
                events >= _GROUP_EVENTS
                or each.bytes_read - (group.members[0].bytes_read or 0) >= _GROUP_BYTES
            ):
                yield group
                group, events = _Group([], []), 0
            continue
        if group.members:
            yield group
            group, events = _Group([], []), 0
        yield each
    if group.members:
        yield group


def worked_out(store: Any, runs: Sequence[Standalone | Judged], times: Sequence[int] = ()) -> "NewRuns":
    """Those of the runs that a local store lacks, ready to be committed. Of two with one id, the first."""
    by_id: dict[str, tuple[Standalone | Judged, int | None]] = {}
    for place, run in enumerate(runs):
        by_id.setdefault(run.run_id, (run, times[place] if times else None))
    new_runs: NewRuns = store.new_runs(by_id)
    for run_id, (run, now) in by_id.items():
        if new_runs.is_stored(run_id):
            continue
        if isinstance(run, Judged):
            new_runs.add_judged(run_id, run.new_run)
        else:
            with suppress(Unreadable, Refused, RecursionError):  # saving it alone meets that again
                new_runs.add(run_id, run.as_new(), now)
    return new_runs


def _once_written(store: Any, group: _Group, writing: Future[dict[str, list[Record]]]) -> Iterator[Outcome]:
    stored = writing.result()
    for each, run in zip(group.members, group.runs, strict=True):
        records = stored.pop(run.run_id, None)
        if records is None:
            yield _save(store, each)
        elif isinstance(run, Judged):
            yield _imported(each, run.counts, known=0)
        else:
            run.after_new(store, records)
            yield _imported(each, counts_of(records), known=0)


def _save(store: Any, unsaved: Unsaved) -> Outcome:
    if isinstance(unsaved.run, Judged):
        return _save(store, unsaved._replace(run=unsaved.run.read_again()))
    try:
        known = _last_seq(store, unsaved.run.run_id)
        return _imported(unsaved, counts_of(unsaved.run.save(store)), known)
    except IdTaken:
        return _save(store, unsaved)
    except (Unreadable, Refused) as error:
        return refusal(unsaved.file, unsaved.position, error)
    except RecursionError:
        return Broken(file=unsaved.file, position=unsaved.position, cause=TOO_DEEP)


def _last_seq(store: Any, run_id: str) -> int:
    try:
        return int(store.run(run_id).seq)
    except Refused as refused:
        if refused.code != "not_found":
            raise
        return 0


def counts_of(stored: Iterable[Event | Record]) -> Counts:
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
    return Counts(events, len(calls), errors, parent, last_seq)


def _imported(unsaved: Unsaved, counts: Counts, known: int) -> Imported:
    """`known` is the run's last `seq` before it was saved."""
    return Imported(
        run_id=unsaved.run.run_id,
        file=unsaved.file,
        position=unsaved.position,
        events=counts.events,
        calls=counts.calls,
        errors=counts.errors,
        parent=counts.parent,
        new=counts.last_seq > known,
    )
