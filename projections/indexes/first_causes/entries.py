"""Works out each run's entry in the index of first causes, and keeps the counts in step with the entries."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Table, select

from firstcause.eventstore.clock import DAY, HOUR, MINUTE, to_micros
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.feed import Stretch, runs_of
from firstcause.eventstore.log import RunKey, read_run
from firstcause.eventstore.records import Record, read_event, to_event
from firstcause.eventstore.scattered import of_runs
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections.causes.analysis import Tree
from firstcause.projections.causes.fingerprint import fingerprint, masked
from firstcause.projections.indexes import counts
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.tables import cause_counts, first_causes, run_counts

# Each divides the one before it.
SPANS = (counts.WIDEST_SPAN, DAY, HOUR, MINUTE)


class Entry(NamedTuple):
    """A run's first cause or, if `recovered`, the first error of a run that has none. No content."""

    run_no: int
    run_id: str
    agent: str
    started_at: int
    fingerprint: str | None = None
    tool: str | None = None
    provider: str | None = None
    category: str | None = None
    action: str | None = None
    recovered: bool = False
    error_seq: int = 0
    named_seq: int | None = None
    seen_at: int = 0


class Change(NamedTuple):
    """What the tables hold of a run, and what they should."""

    old: Entry | None
    new: Entry | None


_RUNS = select(*runs.c["run_no", "run_id", "seq", "errors", "agent", "started_at"])
ENTRIES = select(*(first_causes.c[name] for name in Entry._fields))


def read(connection: Connection, tenant: str, stretches: Sequence[Stretch]) -> list[Entry]:
    """An entry is made from the whole run, so a run that goes on after its stretch is left to a later one."""
    last_seqs = {stretch.run.run_no: stretch.last_seq for stretch in stretches}
    rows = connection.execute(_RUNS.where(*runs_of(stretches))).all()
    return [_entry_of(connection, run) for run in rows if run.seq <= last_seqs[run.run_no]]


def _entry_of(connection: Connection, run: Row[Any]) -> Entry:
    """From the run's own events alone, so that a child run's appends never touch its parent's row."""
    entry = Entry(run.run_no, run.run_id, run.agent or "", run.started_at)
    if not run.errors:
        return entry
    try:
        tree = Tree([_event(record) for record in read_run(connection, RunKey(run.run_no, run.run_id))])
    except MALFORMED:  # a damaged envelope, which `verify` names
        return entry
    first = tree.first_cause
    failure = first or next((failure for failure in tree.failures if failure.cause is None), None)
    if failure is None:
        return entry
    event, call = failure.event, failure.call
    arguments = call.arguments if call else None
    message = masked(failure.message, arguments)
    return entry._replace(
        fingerprint=fingerprint(event.tool, event.provider, failure.category, message, arguments),
        tool=event.tool,
        provider=event.provider,
        category=failure.category,
        action=failure.action,
        recovered=first is None,
        error_seq=event.seq,
        named_seq=call.named_seq if call else None,
        seen_at=to_micros(event.at),
    )


def _event(record: Record) -> Event:
    try:
        return read_event(record)
    except Refused:
        # One damaged body must not hold up every run after it in the feed. `verify` names it.
        return to_event(record, {}, erased=True)


def changes_for(connection: Connection, entries: Sequence[Entry]) -> list[Change]:
    stored = {
        row.run_no: Entry(*row) for row in connection.execute(ENTRIES.where(*_of(first_causes, entries)))
    }
    changes = (Change(stored.get(entry.run_no), entry) for entry in entries)
    return [change for change in changes if change.old != change.new]


def save(connection: Connection, tenant: str, entries: Sequence[Entry]) -> None:
    changes = changes_for(connection, entries)
    if not changes:
        return
    changed = [change.new for change in changes if change.new]
    connection.execute(first_causes.delete().where(*_of(first_causes, changed)))
    connection.execute(first_causes.insert(), [{"tenant": tenant, **entry._asdict()} for entry in changed])
    _count(connection, tenant, changes)


def forget(connection: Connection, tenant: str, keys: Sequence[RunKey]) -> None:
    """A fingerprint could confirm a guess. A run gets a new entry when its `run.erased` is consumed."""
    dropped = first_causes.delete().where(
        *of_runs(first_causes, keys), first_causes.c.fingerprint.is_not(None)
    )
    rows = connection.execute(dropped.returning(*ENTRIES.selected_columns)).all()
    _count(connection, tenant, [Change(Entry(*row), None) for row in rows])


def clear(connection: Connection, tenant: str) -> None:
    for table in (first_causes, cause_counts, run_counts):
        connection.execute(table.delete().where(table.c.tenant == tenant))


def signed(changes: Sequence[Change]) -> list[tuple[int, Entry]]:
    return [(sign, entry) for old, new in changes for sign, entry in ((-1, old), (1, new)) if entry]


def _of(table: Table, entries: Sequence[Entry]) -> list[Any]:
    return of_runs(table, [RunKey(entry.run_no, entry.run_id) for entry in entries])


def _count(connection: Connection, tenant: str, changes: Sequence[Change]) -> None:
    by_cause: dict[tuple[Any, ...], Counter[str]] = {}
    by_start: dict[tuple[Any, ...], Counter[str]] = {}
    described: dict[str, dict[str, Any]] = {}
    for sign, entry in signed(changes):
        for span in SPANS:
            started = by_start.setdefault((span, entry.started_at // span * span, entry.agent), Counter())
            started["runs"] += sign
            if entry.fingerprint:
                key = (span, entry.seen_at // span * span, entry.agent, entry.fingerprint)
                by_cause.setdefault(key, Counter())["recovered_runs" if entry.recovered else "runs"] += sign
                started["with_first_cause"] += 0 if entry.recovered else sign
        if entry.fingerprint:
            described[entry.fingerprint] = {n: getattr(entry, n) for n in ("tool", "provider", "category")}

    key_names = ("span", "start", "agent")
    rows = [(dict(zip(key_names, key, strict=True)), added) for key, added in by_start.items()]
    counts.add(connection, run_counts, tenant, key_names, ("runs", "with_first_cause"), rows)
    cause_names = (*key_names, "fingerprint")
    rows = [
        ({**dict(zip(cause_names, key, strict=True)), **described[key[-1]]}, added)
        for key, added in by_cause.items()
    ]
    counts.add(connection, cause_counts, tenant, cause_names, ("runs", "recovered_runs"), rows)
