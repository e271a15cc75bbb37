"""In every framework, a tool's error loses the secret that it quotes from the call's arguments."""

import pytest

from tests.integrations.world import ANSWER, call, calls, says

PASSWORD = "Tr0ub4dor-A1x9"


@pytest.fixture
def backend():
    return "sqlite"


@pytest.mark.parametrize("errors_to_model", [False, True])
def test_a_secret_argument_is_in_no_view_of_its_error(open_shop, db, store, errors_to_model):
    lookup = call("c1", "lookup_order", order_id=f"https://ann:{PASSWORD}@shop.example/A-1")
    shop = open_shop(db, calls(lookup), says(ANSWER), errors_to_model=errors_to_model)
    outcome = shop.work()
    [failure] = store.events("r1", type="tool.failed")
    assert failure.data["error"]["message"] == "nobody signs in with [redacted]"
    shown = [outcome, shop.world.shown, store.causes("r1"), *store.events("r1", restricted=True)]
    assert [each for each in shown if PASSWORD in str(each)] == []
