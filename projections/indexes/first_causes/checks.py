"""Finds where the index of causes disagrees with the log."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Select, Table, bindparam, exists, func, literal_column, select, true

from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes import counts
from firstcause.projections.indexes.first_causes.entries import SPANS, read
from firstcause.projections.proof.views import PROBLEMS_NAMED, Problem
from firstcause.projections.tables import cause_counts, first_causes, run_counts

_ADVICE = "does not agree with the log: run firstcause rebuild"


# Compared in the database, since a SQLite column may hold what cannot be read.
_HAS_ENTRY = select(first_causes.c.run_no).where(
    first_causes.c.run_id == bindparam("run_id"),
    first_causes.c.run_no == bindparam("run_no"),
    *(column.is_not_distinct_from(bindparam(column.name)) for column in first_causes.c),
)


def check_runs(connection: Connection, tenant: str, consumed: Sequence[Stretch]) -> Iterator[Problem]:
    # `read` leaves out a run with newer events. Its entry is replaced before any query reads it.
    for entry in read(connection, tenant, consumed):
        if not connection.execute(_HAS_ENTRY, {"tenant": tenant, **entry._asdict()}).first():
            detail = f"its entry in the index of causes {_ADVICE}"
            yield Problem(kind="projection", run_id=entry.run_id, detail=detail)


def check_totals(connection: Connection, tenant: str) -> Iterator[Problem]:
    """Entries without a run, and counts that are not those of the entries."""
    strays = select(first_causes.c.run_id).where(*_strays(tenant)).limit(PROBLEMS_NAMED)
    for run_id in connection.scalars(strays).all():
        detail = "it is in the index of causes, and not in the store: run firstcause rebuild"
        yield Problem(kind="projection", run_id=str(run_id), detail=detail)
    for table, span, due in _due_counts(tenant):
        stored = select(*(table.c[column.name] for column in due.selected_columns))
        stored = stored.where(table.c.tenant == tenant, table.c.span == span)
        for differing in (due.except_(stored), stored.except_(due)):
            if connection.execute(select(true()).select_from(differing.subquery()).limit(1)).first():
                yield Problem(kind="projection", detail=f"the count of runs and first causes {_ADVICE}")
                return


def _strays(tenant: str) -> list[Any]:
    same_run = (runs.c[name] == first_causes.c[name] for name in ("run_id", "run_no", "tenant"))
    return [first_causes.c.tenant == tenant, ~exists().where(*same_run)]


def _due_counts(tenant: str) -> Iterator[tuple[Table, int, Select[Any]]]:
    """The rows that each table of counts should hold, span by span."""
    entry = first_causes.c
    failed = entry.fingerprint.is_not(None)
    for span in SPANS:
        yield (
            run_counts,
            span,
            _by_span(tenant, span, "started_at").add_columns(
                func.count().label("runs"),
                func.count().filter(failed, ~entry.recovered).label("with_first_cause"),
            ),
        )
        by_cause = _by_span(tenant, span, "seen_at").where(failed).group_by(entry.fingerprint)
        yield (
            cause_counts,
            span,
            by_cause.add_columns(
                entry.fingerprint,
                *(func.min(entry[name]).label(name) for name in ("tool", "provider", "category")),
                func.count().filter(~entry.recovered).label("runs"),
                func.count().filter(entry.recovered).label("recovered_runs"),
            ),
        )


def _by_span(tenant: str, span: int, moment: str) -> Select[Any]:
    entry = first_causes.c
    width, start = literal_column(str(span), entry[moment].type), counts.start_of(entry[moment], span)
    keys = select(entry.tenant, width.label("span"), start.label("start"), entry.agent)
    return keys.where(entry.tenant == tenant).group_by(entry.tenant, start, entry.agent)
