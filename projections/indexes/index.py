"""What an index across runs gives the consumer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import Connection

from firstcause.eventstore.database import Database
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.log import RunKey
from firstcause.projections.proof.views import Problem

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Index(Generic[Entry]):
    """Each function but `scrub` takes a connection and a tenant. Those that write have the tenant's lock."""

    name: str
    """Names its checkpoint."""

    read: Callable[[Connection, str, Sequence[Stretch]], list[Entry]]
    """Works out the entries for new events, given one stretch for each run. It writes nothing and holds no
    lock, so the slow work belongs here. Its result may be thrown away."""

    save: Callable[[Connection, str, Sequence[Entry]], None]
    """Stores entries in the transaction that moves the checkpoint, so each event is counted once."""

    forget: Callable[[Connection, str, Sequence[RunKey]], None]
    """Removes all that came from some runs' content, in the transaction that erases them."""

    clear: Callable[[Connection, str], None]
    """Removes all of the tenant's rows, for a rebuild."""

    check_runs: Callable[[Connection, str, Sequence[Stretch]], Iterator[Problem]]
    """Compares runs' entries with their logs. Each stretch is all that the index has consumed of its run."""

    check_totals: Callable[[Connection, str], Iterator[Problem]]
    """Finds the faults that no one run shows."""

    scrub: Callable[[Database], None] | None = None
    """On SQLite, drops all tenants' traces of removed rows, which rewriting the file would keep."""
