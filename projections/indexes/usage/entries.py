"""Works out what new events add to the index of usage, and keeps the sums in step with the charges."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from firstcause.eventstore import codec, scattered
from firstcause.eventstore.clock import DAY, MINUTE
from firstcause.eventstore.feed import RUNS_AT_ONCE, Stretch, runs_of
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record
from firstcause.eventstore.scattered import SeqRange
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes import counts
from firstcause.projections.indexes.usage import reading
from firstcause.projections.indexes.usage.labels import (
    NO_LABELS,
    Family,
    Labelled,
    Labels,
    all_runs,
    labels_of,
    to_row,
)
from firstcause.projections.run_index import LABELLING
from firstcause.projections.tables import charges, usage_counts, usage_labels
from firstcause.projections.usage.charges import Charge
from firstcause.projections.usage.totals import SUMS, Kind, lot_of

# Each divides the one before it. Listed prices change at midnight, or with the time of day on a half hour.
SPANS = (counts.WIDEST_SPAN, DAY, 30 * MINUTE, MINUTE)
CHARGES = select(*(charges.c[name] for name in Charge._fields))
_OF_RUNS = CHARGES.where(
    charges.c.run_id.in_(bindparam("ids", expanding=True)),
    charges.c.run_no.in_(bindparam("numbers", expanding=True)),
)
_RUNS = select(*runs.c["run_no", "agent", "parent_id"])
_KEY = ("label_key", "span", "start", "label", "kind")


class Entry(NamedTuple):
    """What one stretch of a run adds."""

    run: RunKey
    is_start: bool
    parent_id: str | None
    labels: Labels
    charges: list[Charge]


class Posting(NamedTuple):
    """A charge is added to the sums of these labels, or with a sign of -1, taken from them."""

    charge: Charge
    labels: Labels
    sign: int = 1


class Changes(NamedTuple):
    rows: list[Labelled]
    postings: list[Posting]


def read(connection: Connection, tenant: str, stretches: Sequence[Stretch]) -> list[Entry]:
    rows = {row.run_no: row for row in connection.execute(_RUNS.where(*runs_of(stretches)))}
    ranges = [SeqRange(*stretch) for stretch in stretches if stretch.run.run_no in rows]
    new_charges: defaultdict[RunKey, list[Charge]] = defaultdict(list)
    for request in reading.requests_in(connection, tenant, ranges):
        new_charges[request.run].append(request.charge(rows[request.run.run_no].agent))
    labelling = scattered.of_types_in(connection, ranges, LABELLING)
    return [
        Entry(
            run,
            first == 1,
            rows[run.run_no].parent_id,
            _labels_in(tenant, labelling[run.run_id]),
            new_charges[run],
        )
        for run, first, _ in ranges
    ]


def _labels_in(tenant: str, records: Iterable[Record]) -> Labels:
    given = ((reading.data_of(record) or {}).get("labels") for record in records)
    return NO_LABELS.union(*(labels_of(tenant, labels) for labels in given if isinstance(labels, dict)))


def changes_for(connection: Connection, tenant: str, entries: Sequence[Entry]) -> Changes:
    family = Family(connection, tenant, [entry.run.run_id for entry in entries])
    labelled = [entry for entry in entries if entry.labels or (entry.is_start and entry.parent_id)]
    for run, _, parent_id, labels, _ in labelled:
        row = family.runs.get(run.run_id) or Labelled(run, parent_id, NO_LABELS, NO_LABELS)
        family.runs[run.run_id] = row._replace(own=row.own | labels)
    begun = {entry.run for entry in entries if entry.is_start}
    changes = _relabel(connection, family, {entry.run.run_id for entry in labelled}, begun)
    everything = all_runs(tenant)
    for entry in entries:
        labels = everything | family.counted(entry.run.run_id)
        changes.postings.extend(Posting(charge, labels) for charge in entry.charges)
    return changes


def _relabel(connection: Connection, family: Family, run_ids: set[str], begun: set[RunKey]) -> Changes:
    """Moves the stored charges of these runs, and of those below, to the labels that they now have."""
    affected = family.with_runs_below(run_ids)
    family.load_runs_above()
    before = {run_id: family.counted(run_id) for run_id in affected}
    for run_id in affected:
        family.runs[run_id] = family.runs[run_id]._replace(counted=family.due(run_id))
    moved = {run_id for run_id in affected if family.counted(run_id) != before[run_id]}
    postings: list[Posting] = []
    for charge in stored_charges(connection, list({family.runs[run_id].run for run_id in moved} - begun)):
        old, new = before[charge.run_id], family.counted(charge.run_id)
        postings += (Posting(charge, old - new, -1), Posting(charge, new - old))
    return Changes([family.runs[run_id] for run_id in run_ids | moved], postings)


def stored_charges(connection: Connection, of_runs: Sequence[RunKey]) -> Iterator[Charge]:
    for start in range(0, len(of_runs), RUNS_AT_ONCE):
        numbers, ids = zip(*of_runs[start : start + RUNS_AT_ONCE], strict=True)
        yield from map(Charge._make, connection.execute(_OF_RUNS, {"ids": ids, "numbers": numbers}).all())


def save(connection: Connection, tenant: str, entries: Sequence[Entry]) -> None:
    _apply(connection, tenant, changes_for(connection, tenant, entries))
    if new := [{"tenant": tenant, **charge._asdict()} for entry in entries for charge in entry.charges]:
        connection.execute(counts.insert_into(connection.dialect.name, charges).on_conflict_do_nothing(), new)


def forget(connection: Connection, tenant: str, keys: Sequence[RunKey]) -> None:
    """Labels are content. The charges stay, and count from now on among those of runs without the labels."""
    family = Family(connection, tenant, [run.run_id for run in keys])
    family.runs = {run_id: row._replace(own=NO_LABELS) for run_id, row in family.runs.items()}
    _apply(connection, tenant, _relabel(connection, family, set(family.runs), set()))


def clear(connection: Connection, tenant: str) -> None:
    for table in (charges, usage_labels, usage_counts):
        connection.execute(table.delete().where(table.c.tenant == tenant))


def _apply(connection: Connection, tenant: str, changes: Changes) -> None:
    if changes.rows:
        rows = [to_row(tenant, row) for row in changes.rows]
        connection.execute(_replace_labels(connection.dialect.name), rows)
    counts.add(connection, usage_counts, tenant, _KEY, SUMS, list(rows_of(changes.postings)))


@cache
def _replace_labels(dialect: str) -> Any:
    insert = counts.insert_into(dialect, usage_labels)
    newer = {name: insert.excluded[name] for name in ("own", "counted")}
    return insert.on_conflict_do_update(index_elements=["run_id", "tenant"], set_=newer)


def rows_of(postings: Iterable[Posting]) -> Iterator[tuple[dict[str, Any], Counter[str]]]:
    """The columns of each row of sums that changes, and what is added to it."""
    added: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for charge, labels, sign in postings:
        kind, _, _, sums = lot_of(charge)
        amounts = [(name, sign * amount) for name, amount in sums.items() if amount]
        for key, digest, text in labels:
            for span in SPANS:
                total = added[key, digest, text, kind, span, charge.at // span * span]
                for name, amount in amounts:
                    total[name] += amount
    for (key, digest, text, kind, span, start), total in added.items():
        label = {
            "label_key": bytes.fromhex(key),
            "label": bytes.fromhex(digest),
            "label_text": codec.dumps(text),
        }
        yield {**label, "span": span, "start": start, "kind": _digest(kind), **kind._asdict()}, total


@lru_cache(maxsize=1024)
def _digest(kind: Kind) -> bytes:
    """Three names may be too long for a key of PostgreSQL's."""
    return hashlib.sha256(repr(tuple(kind)).encode()).digest()[:12]
