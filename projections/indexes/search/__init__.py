"""The index of words: for each event, digests of the words in its masked text, and of its ids.

The index only names the events that may match. A hit is made from the event itself, masked as it is read.
"""

from firstcause.projections.indexes.index import Index
from firstcause.projections.indexes.search import entries, in_sqlite

INDEX = Index(
    name="search",
    read=entries.read,
    save=entries.save,
    forget=entries.forget,
    clear=entries.clear,
    check_runs=entries.check_runs,
    check_totals=entries.check_totals,
    scrub=in_sqlite.refill,
)
