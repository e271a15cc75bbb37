"""The transcript, the causes and the state tell the same of a call."""

from itertools import product

import pytest

import firstcause
from firstcause.recorder.replica import Replica
from tests.support.story import called, decided, failed, receipt, run_started, said, started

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


def told(store):
    """Of the newest call, by the store and by a worker that has followed the run event by event."""
    replica = Replica("run")
    for event in store.events("run", exact=True):
        replica.add(event)
        followed = replica.transcript.fields("openai")
    assert followed == store.transcript("run")
    return followed["messages"][-1]["content"]


def test_a_doubt_that_a_person_raises_reaches_the_model_and_the_causes(sqlite_store):
    store = sqlite_store
    store.append("run", [run_started(), said(), called("refund"), started(), failed("denied", id="error")])
    assert "may have taken effect" not in told(store)
    store.reclassify("run", "error", "uncertain_result", action="query_receipt", actor="ops")
    store.reclassify("run", "error", "network", action="retry_write", actor="ops")
    assert store.state("run").next[0].action == store.causes("run").errors[0].action == "query_receipt"
    assert "may have taken effect" in told(store)
    store.append("run", [receipt("not_applied")])
    assert "may have taken effect" not in told(store)


def test_an_interrupted_tool_that_is_a_read_by_policy_can_be_made_again(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('[tools]\nsearch = "read"\n')
    with firstcause.open(str(tmp_path / "store.db"), policy=policy) as store:
        store.append("run", [run_started(), said(), called("search"), started()])
        assert store.state("run").next[0].action == "retry_read"
        assert "can be made again" in told(store)


def test_a_call_whose_approval_a_cancellation_took_away_awaits_a_decision_again(sqlite_store):
    sqlite_store.append("run", [run_started(), said(), called("wire"), decided("approve")])
    assert "before this call started" in told(sqlite_store)
    sqlite_store.cancel("run")
    assert "awaiting a decision" in told(sqlite_store)
