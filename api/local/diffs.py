"""Comparing two runs."""

from firstcause.api.local.base import LocalBase
from firstcause.projections.diff.calls import calls_and_messages
from firstcause.projections.diff.comparison import diff_of
from firstcause.projections.diff.essence import Turns
from firstcause.projections.diff.views import Diff
from firstcause.projections.drafts import check_name


def diff(store: LocalBase, run_id: str, other_id: str) -> Diff:
    def turns_of(name: str) -> Turns:
        store.run(name)  # a query of events takes a missing run for an empty one
        return calls_and_messages(store.events(name, exact=True), store.policy)

    check_name("other_id", other_id)
    return diff_of(run_id, turns_of(run_id), other_id, turns_of(other_id))
