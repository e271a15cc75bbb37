"""The index of first causes: one row for each run, and their counts by minute, hour, day and month."""

from firstcause.projections.indexes.first_causes import checks, entries
from firstcause.projections.indexes.index import Index

INDEX = Index(
    name="first_causes",
    read=entries.read,
    save=entries.save,
    forget=entries.forget,
    clear=entries.clear,
    check_runs=checks.check_runs,
    check_totals=checks.check_totals,
)
