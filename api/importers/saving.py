"""Stores the runs that were read, each whole or not at all, and reports each once it is durable."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from firstcause.api.importers.format import IdTaken, Importable, ObservedRun, Unreadable
from firstcause.api.importers.outcomes import TOO_DEEP, Broken, Imported, Outcome, refusal
from firstcause.eventstore.catalog import ERRORS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event

# A group is held in memory, and other writers of a SQLite file wait for it.
_GROUP_EVENTS = 1000
_GROUP_BYTES = 2**20


class Unsaved(NamedTuple):
    run: Importable
    file: str
    position: str
    bytes_read: int | None
    """Of all files so far. None if one is a pipe, whose next record may be long in coming."""


def save_all(store: Any, found: Iterable[Unsaved | Outcome]) -> Iterator[Outcome]:
    """In the order given. On a local store, small runs that follow each other share a transaction."""
    group: list[Unsaved] = []
    runs: dict[str, list[dict[str, Any]]] = {}
    can_group = hasattr(store, "observe_new")
    for each in found:
        if can_group and isinstance(each, Unsaved) and isinstance(each.run, ObservedRun) and each.bytes_read:
            group.append(each)
            runs.setdefault(each.run.run_id, each.run.events)
            size = each.bytes_read - (group[0].bytes_read or 0)
            if sum(map(len, runs.values())) >= _GROUP_EVENTS or size >= _GROUP_BYTES:
                yield from _save_group(store, group, runs)
                group, runs = [], {}
        else:
            yield from _save_group(store, group, runs)
            group, runs = [], {}
            yield _save(store, each) if isinstance(each, Unsaved) else each
    yield from _save_group(store, group, runs)


def _save_group(store: Any, group: list[Unsaved], runs: dict[str, list[dict[str, Any]]]) -> Iterator[Outcome]:
    stored = store.observe_new(runs) if group else {}
    for each in group:
        events = stored.pop(each.run.run_id, None)
        yield _imported(each, events, known=0) if events else _save(store, each)


def _save(store: Any, unsaved: Unsaved) -> Outcome:
    try:
        known = _last_seq(store, unsaved.run.run_id)
        return _imported(unsaved, unsaved.run.save(store), known)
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


def _imported(unsaved: Unsaved, stored: Iterable[Event], known: int) -> Imported:
    """`known` is the run's last `seq` before it was saved."""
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
    return Imported(
        run_id=unsaved.run.run_id,
        file=unsaved.file,
        position=unsaved.position,
        events=events,
        calls=len(calls),
        errors=errors,
        parent=parent,
        new=last_seq > known,
    )
