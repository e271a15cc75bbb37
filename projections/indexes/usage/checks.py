"""Finds where the index of usage disagrees with the log."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, func, select, tuple_

from firstcause.eventstore.feed import RUNS_AT_ONCE, Stretch
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes.usage import entries
from firstcause.projections.indexes.usage.labels import NO_LABELS, Family, all_runs
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.proof.views import Problem
from firstcause.projections.tables import charges, usage_counts, usage_labels
from firstcause.projections.usage.charges import Charge
from firstcause.projections.usage.totals import SUMS

_ADVICE = "not agree with the log: run firstcause rebuild"
_ROWS_AT_ONCE = 5000
_KEY = [usage_counts.c[name] for name in ("label_key", "span", "start", "label", "kind")]
_DESCRIBING = [column.name for column in usage_counts.c if column.name not in (*SUMS, "tenant")]


def check_runs(connection: Connection, tenant: str, consumed: Sequence[Stretch]) -> Iterator[Problem]:
    # A row that is there before its time is found once the index has reached the run.
    reached = [stretch for stretch in consumed if stretch.last_seq]
    keys = [stretch.run for stretch in reached]
    if not keys:
        return
    due = {entry.run: entry for entry in entries.read(connection, tenant, reached)}
    stored: defaultdict[RunKey, set[Charge]] = defaultdict(set)
    for charge in entries.stored_charges(connection, keys):
        stored[RunKey(charge.run_no, charge.run_id)].add(charge)
    family = Family(connection, tenant, [run.run_id for run in keys])
    family.load_runs_above()
    for run in keys:
        entry = due.get(run) or entries.Entry(run, True, None, NO_LABELS, [])
        if set(entry.charges) != stored[run] or not _has_right_labels(family, entry):
            detail = f"its entries in the index of usage do {_ADVICE}"
            yield Problem(kind="projection", run_id=run.run_id, detail=detail)


def _has_right_labels(family: Family, entry: entries.Entry) -> bool:
    run = entry.run
    if row := family.runs.get(run.run_id):
        return row == (run, entry.parent_id, entry.labels, family.due(run.run_id))
    return not (entry.labels or entry.parent_id)


def check_totals(connection: Connection, tenant: str) -> Iterator[Problem]:
    """Rows without a run, and sums that are not those of the charges."""
    stored = Counter(
        {
            table.name: connection.scalar(select(func.count()).where(table.c.tenant == tenant)) or 0
            for table in (charges, usage_labels)
        }
    )
    try:
        stored["checksum"] = _checksum(_stored_sums(connection, tenant))
        agrees = stored == _due(connection, tenant)
    except MALFORMED:  # a SQLite column may hold anything
        agrees = False
    if not agrees:
        yield Problem(kind="projection", detail=f"the totals of usage do {_ADVICE}")


def _due(connection: Connection, tenant: str) -> Counter[str]:
    due: Counter[str] = Counter()
    everything = all_runs(tenant)
    page = select(runs.c.run_no, runs.c.run_id).where(runs.c.tenant == tenant)
    page = page.order_by(runs.c.run_no).limit(RUNS_AT_ONCE)
    some = [RunKey(*row) for row in connection.execute(page)]
    while some:
        family = Family(connection, tenant, [run.run_id for run in some])
        postings = [
            entries.Posting(charge, everything | family.counted(charge.run_id))
            for charge in entries.stored_charges(connection, some)
        ]
        due[charges.name] += len(postings)
        due[usage_labels.name] += len(family.runs)
        due["checksum"] += _checksum(entries.rows_of(postings))
        some = [RunKey(*row) for row in connection.execute(page.where(runs.c.run_no > some[-1].run_no))]
    return due


def _stored_sums(
    connection: Connection, tenant: str
) -> Iterator[tuple[Mapping[str, Any], Mapping[str, int]]]:
    page = select(usage_counts).where(usage_counts.c.tenant == tenant).order_by(*_KEY).limit(_ROWS_AT_ONCE)
    rows = [row._asdict() for row in connection.execute(page)]
    while rows:
        yield from ((row, row) for row in rows)
        later = tuple_(*_KEY) > tuple(rows[-1][column.name] for column in _KEY)
        rows = [row._asdict() for row in connection.execute(page.where(later))]


def _checksum(rows: Iterable[tuple[Mapping[str, Any], Mapping[str, int]]]) -> int:
    """It is the same however the sums are split up, so neither side need be held in memory."""
    total = 0
    for columns, sums in rows:
        # As text, since -1 and -2 have one hash, and both are sizes.
        row = repr([columns[name] for name in _DESCRIBING])
        total += sum(hash(name + row) * _whole_number(sums[name]) for name in SUMS)
    return total


def _whole_number(value: object) -> int:
    if not isinstance(value, int):
        raise TypeError("a sum is a whole number")
    return value
