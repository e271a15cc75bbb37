"""The index of usage: one row for each model request, and their sums by label and by span of time."""

from firstcause.projections.indexes.index import Index
from firstcause.projections.indexes.usage import checks, entries

INDEX = Index(
    name="usage",
    read=entries.read,
    save=entries.save,
    forget=entries.forget,
    clear=entries.clear,
    check_runs=checks.check_runs,
    check_totals=checks.check_totals,
)
