"""The transcript reads a call's attempts from content, and the state from envelopes. They must not differ."""

from itertools import product

import pytest

from tests.support.story import called, failed, receipt, run_started, said, started

REPORTS = {
    "starts again": started(),
    "times out": failed("timeout"),
    "is denied": failed("denied"),
    "the first times out": failed("timeout", attempt=1),
    "was not applied": receipt("not_applied"),
}


@pytest.mark.parametrize("tool", ["refund", "set_address"])
def test_the_model_hears_of_a_doubt_exactly_when_the_state_has_one(sqlite_store, tool):
    differing = []
    for names in (names for length in range(4) for names in product(REPORTS, repeat=length)):
        run_id, reports = f"run: {', '.join(names)}.", [REPORTS[name] for name in names]
        # Observed, so that no order of events is refused.
        sqlite_store.append(run_id, [run_started(mode="observed"), said(), called(tool), started(), *reports])
        told = sqlite_store.transcript(run_id)["messages"][-1]["content"]
        if ("may have taken effect" in told) != bool(sqlite_store.call(run_id, "c1").unsettled_attempt):
            differing.append((names, told))
    assert differing == []
