"""What the importer asks of a file format.

A file is a series of records: its JSON values, or the items of one that is an array. An array is first
offered whole, for the formats in which the array itself is the record.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from firstcause.eventstore.records import Record
from firstcause.eventstore.signals import Effect
from firstcause.eventstore.stored import Event
from firstcause.projections.policy import Policy

EffectOf = Callable[[str], Effect]

_IN_ORDER = json.JSONEncoder(sort_keys=True, check_circular=False)


class Unreadable(ValueError):
    """The record is of this format but broken. The message names the cause, and none of the content."""


class NothingToImport(Unreadable):
    """The file is sound, and holds no run of its own."""


class IdTaken(Exception):
    """Another run has its id, so it has taken a new one, under which it is to be saved."""


class Importable(Protocol):
    """One run, complete, that knows how it is stored."""

    @property
    def run_id(self) -> str: ...

    def save(self, store: Any) -> Iterable[Event]:
        """Stores all of the run or none of it. Returns its stored events, those known before included."""


class Standalone(ABC):
    """A run that needs nothing from the store as long as it is new, so that many can be stored at once."""

    run_id: str

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many events it has."""

    @abstractmethod
    def as_new(self) -> list[dict[str, Any]]:
        """The events that `save` would store if there were no such run. There may be none."""

    def after_new(self, store: Any, stored: list[Record]) -> None:  # noqa: B027
        """What else `save` would do, once those events are stored."""


@dataclass
class ObservedRun(Standalone):
    """Events with ids that follow from the record, so that storing them again adds nothing."""

    run_id: str
    events: list[dict[str, Any]]

    @property
    def size(self) -> int:
        return len(self.events)

    def as_new(self) -> list[dict[str, Any]]:
        return self.events

    def save(self, store: Any) -> Iterable[Event]:
        stored: list[Event] = store.observe(self.run_id, self.events)
        return stored


class Format(ABC):
    """The reader of one format. Each file gets its own, so it may gather a run from several records."""

    is_reading_a_log = False
    """The file is one to which a running program adds lines, so its last line may be unfinished."""

    has_records_that_stand_alone = False
    """`read` remembers nothing, so a record may be read later, twice, or in another process."""

    def __init__(self, effect_of: EffectOf) -> None:
        self.effect_of = effect_of

    @abstractmethod
    def recognises(self, record: Any) -> bool:
        """Whether this JSON value, of any type, is meant to be of this format. Never raises."""

    @abstractmethod
    def read(self, record: Any) -> Iterable[Importable]:
        """The runs that this record completes. Raises `Unreadable`, and the next record is still read."""

    def finish(self) -> Iterable[Importable | Unreadable]:
        """At the end of the file: the runs still being gathered, or for each broken one, why."""
        return ()


def effects_under(policy: Policy) -> EffectOf:
    return lambda tool: policy.effect_of(tool) or "write"


def digest_of(value: Any) -> str:
    """The same however a file spells, spaces or orders the JSON. It is stored, so it may never change."""
    return hashlib.sha256(_IN_ORDER.encode(value).encode()).hexdigest()[:16]


def run_id_of(prefix: str, record: Any) -> str:
    """An id for a record that has none."""
    return f"{prefix}-{digest_of(record)}"
