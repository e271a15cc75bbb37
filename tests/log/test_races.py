"""A cancellation and the worker's own failure reach the store in either order."""

import pytest

from tests.support.story import event, requested

BROKEN = {"exception": "builtins.RuntimeError"}
CANCELLED = {"exception": "asyncio.exceptions.CancelledError"}


def cancelled(reason="user"):
    return event("run.cancelled", id="stop", reason=reason)


def run_failed(error, id="end"):
    return event("run.failed", id=id, error=error, stop_reason="error")


def standing(run):
    assert run.store.verify().ok
    assert run.store.run("run").status == run.state.status
    return run.state.status, run.state.stop_reason, run.store.causes("run").first_cause


@pytest.mark.parametrize("reason", ["deadline", "The customer left"])
def test_a_cancellation_stands_when_the_run_then_fails(given, reason):
    run = given(cancelled(reason), run_failed(BROKEN), run_failed(BROKEN, "again"))
    assert standing(run) == ("cancelled", reason, "stop")
    assert [each.event_id for each in run.store.causes("run").errors] == ["stop", "end", "again"]


def test_a_cancellation_stands_when_the_run_has_just_failed(given):
    assert standing(given(run_failed(BROKEN), cancelled())) == ("cancelled", "user", "stop")


def test_a_resumed_run_can_fail_again(given):
    run = given(cancelled(), run_failed(BROKEN, "raced"))
    run.store.resume("run").close()
    assert standing(run) == ("running", None, None)
    assert standing(run.then(run_failed({"code": "denied"}))) == ("failed", "error", "end")


def test_an_observed_run_stays_cancelled_unless_it_fails_of_something_else(given):
    run = given(cancelled(), run_failed(CANCELLED, "echo"), mode="observed")
    assert standing(run) == ("cancelled", "user", "stop")
    status, reason, _ = standing(run.then(requested(), run_failed(BROKEN)))
    assert (status, reason) == ("failed", "error")
