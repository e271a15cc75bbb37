"""Every index across runs. Erasure, `verify` and `rebuild` reach those that are listed here."""

from typing import Any

from firstcause.projections.indexes import first_causes, requested_calls, search, usage
from firstcause.projections.indexes.index import Index

INDEXES: list[Index[Any]] = [
    first_causes.INDEX,
    requested_calls.INDEX,
    search.INDEX,
    usage.INDEX,
]
