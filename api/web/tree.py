"""A run's errors as the rows of its cause tree, child runs included."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from firstcause.api import narration
from firstcause.api.local.store import LocalStore
from firstcause.projections.causes.views import Causes, ExplainedError
from firstcause.projections.run.views import RunSummary

_DEEPEST_INDENT = 4
_LONG_RUN = 1000
_REMEMBERED_S = 120


class Node(NamedTuple):
    run_id: str
    error: ExplainedError
    depth: int
    label: str
    """Of a root: its part in the run."""
    follows: int | None
    path: list[str]
    """Of an origin: the child runs that lead down to it."""


@dataclass(frozen=True)
class _Version:
    """Of a run's log. `period` makes it age, since a child run can change the causes too."""

    database: object
    tenant: str
    run_id: str
    seq: int
    period: float
    store: LocalStore = field(compare=False)


def causes_of(store: LocalStore, run: RunSummary) -> Causes:
    """Explaining reads the whole run, which is too much to do again for each page of a long one."""
    if run.seq < _LONG_RUN:
        return store.causes(run.run_id)
    period = time.monotonic() // _REMEMBERED_S
    return _remembered(_Version(store.database, store.tenant, run.run_id, run.seq, period, store))


@lru_cache(maxsize=16)
def _remembered(version: _Version) -> Causes:
    return version.store.causes(version.run_id)


def nodes(store: LocalStore, causes: Causes) -> Iterator[Node]:
    """Lazy, since each origin costs a reading of its child run."""
    tree = narration.cause_tree(causes)
    for root in filter(None, (tree.first, *tree.others)):
        label = "recovered" if root.error.recovered else "separate error"
        if root.error.origin:
            path, origin = narration.trace_origin(causes.run_id, root.error.origin, store.causes, store.run)
        else:
            path, origin = [], None
        own = _branch(causes.run_id, root, "first cause" if root is tree.first else label, 0, [])
        yield next(own)
        if origin:
            yield from _branch(path[-1], origin, "origin", 1, path)
        yield from own


def _branch(run_id: str, root: narration.Branch, label: str, indent: int, path: list[str]) -> Iterator[Node]:
    seqs: dict[str | None, int] = {}
    for error, depth, _ in narration.rows(root):
        seqs[error.event_id] = error.seq
        shown = min(depth + indent, _DEEPEST_INDENT)
        yield Node(
            run_id, error, shown, "" if depth else label, seqs.get(error.caused_by), [] if depth else path
        )
