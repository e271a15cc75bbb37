"""Forks, in every framework."""

import pytest

from firstcause import Paused, Refused
from tests.integrations.test_with_a_worker import LOOKUP, REFUND, RESEARCH, open_desk  # noqa: F401
from tests.integrations.world import ANSWER, call, calls, says

pytestmark = pytest.mark.parametrize("backend", ["sqlite"])


@pytest.fixture
def new_desk(open_desk):  # noqa: F811
    return open_desk


def paid_once(new_desk, store):
    desk = new_desk(LOOKUP, REFUND, says(ANSWER))
    desk.send()
    desk.serve()
    store.decide("r1", "c1", "approve")
    assert desk.serve().output == ANSWER
    return desk


@pytest.mark.parametrize("step", [0, 1, 2])
def test_a_fork_goes_on_from_any_step_and_pays_nothing_again(new_desk, store, step):
    desk = paid_once(new_desk, store)
    sent = desk.world.shown
    store.fork("r1", step, "f")
    desk.serve()
    assert (store.wait("f", timeout=0).output, desk.paid) == (ANSWER, [500])
    assert desk.world.shown[len(sent) :] == sent[step:]


def test_another_refund_in_a_fork_waits_for_a_decision(new_desk, store):
    desk = new_desk(LOOKUP, REFUND, says(ANSWER), needs_approval=False)
    desk.invoke()
    desk.world.script[1] = calls(call("c2", "refund", order_id="A-1", amount_cents=300))
    store.fork("r1", 1, "f")
    with pytest.raises(Paused):
        desk.invoke(run_id="f")
    assert (store.call("f", "c2").earlier.tool_call_id, desk.paid) == ("c1", [500])
    store.decide("f", "c2", "approve")
    assert (desk.invoke(run_id="f"), desk.paid) == (ANSWER, [500, 300])
    with pytest.raises(Refused, match="the fork f"):
        desk.invoke(say="More.")


def test_a_sub_agent_of_a_fork_inherits_the_refund_of_the_sources_sub_agent(new_desk, store):
    options = {"child_script": [REFUND, says("Paid.")], "needs_approval": False, "research_effect": "read"}
    desk = new_desk(RESEARCH, says(ANSWER), **options)
    desk.invoke()
    store.fork("r1", 0, "f")
    assert (desk.invoke(run_id="f"), desk.paid) == (ANSWER, [500])
    [child] = store.runs(parent_id="f")
    assert store.call(child.run_id, "c1").inherited


def test_a_framework_that_would_ignore_a_new_system_prompt_says_so(new_desk, store):
    desk = paid_once(new_desk, store)
    if not desk.driver.__name__.endswith("phaseo"):
        with pytest.raises(Refused, match="own instructions"):
            store.fork("r1", 1, "f", system="Be brief.")
        return
    store.fork("r1", 1, "f", system="Be brief.")
    desk.serve()
    said = [each["content"] for each in store.transcript("f")["messages"] if each["role"] == "system"]
    assert (said, store.wait("f", timeout=0).output) == (["Be brief."], ANSWER)
