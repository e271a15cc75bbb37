"""The index of usage: one row for each model request, and their sums by label and by span of time.

It stores tokens and no prices, so that correcting a price corrects the past. Requests are summed apart by
their tier of size, and each sum is priced when it is asked for.
"""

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
