"""A run's errors as trees. A chain may be as deep as the run is long, so nothing here recurses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from firstcause.projections.causes.views import Causes, ErrorRef, ExplainedError
from firstcause.projections.run.views import RunSummary


@dataclass(eq=False, repr=False)
class Branch:
    error: ExplainedError
    followers: list["Branch"] = field(default_factory=list)


class CauseTree(NamedTuple):
    first: Branch | None
    others: list[Branch]
    """The other roots, those that were not recovered first."""


class Row(NamedTuple):
    error: ExplainedError
    depth: int
    last: bool
    """No later error follows from the same one."""


class Origin(NamedTuple):
    runs: list[str]
    """The child run, its child, and so on down to the run where the chain begins."""
    branch: Branch | None
    """The error that it begins with, and what followed in that run."""


def cause_tree(causes: Causes) -> CauseTree:
    """Repeats of one error stand side by side under it, so that retries do not deepen the tree."""
    branches = {error.event_id: Branch(error) for error in causes.errors}
    repeated: dict[str, str] = {}
    roots = []
    for error in causes.errors:
        if (cause := error.caused_by) is None:
            roots.append(branches[error.event_id])
            continue
        if error.link == "repeat":
            cause = repeated[error.event_id] = repeated.get(cause, cause)
        branches[cause].followers.append(branches[error.event_id])
    first = branches.get(causes.first_cause or "")
    others = [root for root in roots if root is not first]
    return CauseTree(first, sorted(others, key=lambda root: root.error.recovered))


def rows(root: Branch) -> Iterator[Row]:
    """The root, then each error below the one that it follows from."""
    pending = [(root, 0, True)]
    while pending:
        branch, depth, last = pending.pop()
        yield Row(branch.error, depth, last)
        pending += [(each, depth + 1, not at) for at, each in enumerate(reversed(branch.followers))]


def trace_origin(
    run_id: str, origin: ErrorRef, causes_of: Callable[[str], Causes], run_of: Callable[[str], RunSummary]
) -> Origin:
    """Follows an error of `run_id` down its child runs. Takes a store's `causes` and `run`."""
    runs = {origin.run_id: None}
    parent = run_of(origin.run_id).parent
    while parent and parent.run_id != run_id and parent.run_id not in runs:
        runs[parent.run_id] = None
        parent = run_of(parent.run_id).parent
    tree = cause_tree(causes_of(origin.run_id))
    roots = (root for root in (tree.first, *tree.others) if root and root.error.event_id == origin.event_id)
    return Origin(list(reversed(runs)), next(roots, None))
