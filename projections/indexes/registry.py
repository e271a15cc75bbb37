"""Every index across runs. Erasure, `verify` and `rebuild` reach those that are listed here."""

from typing import Any

from firstcause.projections.indexes import first_causes, requested_calls, search, usage
from firstcause.projections.indexes.index import Index
from firstcause.projections.run.views import RunQuery

INDEXES: list[Index[Any]] = [
    first_causes.INDEX,
    requested_calls.INDEX,
    search.INDEX,
    usage.INDEX,
]


def read_by_filters(query: RunQuery) -> list[Index[Any]]:
    """Those that a list of runs with these filters has to bring up to date."""
    needs: list[tuple[Any, Index[Any]]] = [
        (query.tool, requested_calls.INDEX),
        (query.with_first_cause, first_causes.INDEX),
    ]
    return [index for is_needed, index in needs if is_needed]
