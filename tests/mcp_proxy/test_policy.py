import pytest
from mcp import MCPError

from firstcause import Policy
from firstcause.integrations.mcp.calls import Call
from firstcause.integrations.mcp.rules import Rules
from tests.mcp_proxy.rig import RECEIPT, in_a_loop, proxied, refund
from tests.support.cli import run


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[mcp.shop.tools.refund]\nneeds_aproval = true", "refund.needs_aproval: not a known setting"),
        ("[mcp.shop.refund]\nneeds_approval = true", "mcp.shop.refund: not a known setting"),
        ("[mcp.tools.refund]\nneeds_approval = true", "mcp.tools.refund: not a known setting"),
        ("[mcp.shpo.tools.refund]\nneeds_approval = true", "nothing for shop"),
        ('[mcp.shop.tools.refund]\nneeds_approval = "no"', "valid boolean"),
        ('[mcp.shop.tools.refund]\nneeds_approval_if = {argument = "cents"}', "needs one of above"),
        ('[mcp.shop.tools.refund]\nkey = "order"', "valid list"),
        ('[mcp.shop.tools.refund]\neffect = "read"\nkey = ["order"]', "its effect is read"),
        ('[mcp.shop.tools.refund]\nreceipt = {tool = "was_paid"}', "settle_s"),
        ('[mcp.shop.tools.refund]\nwrites = "set"', "'add' or 'overwrite'"),
        ("[mcp.shop]\nrepeat_window_s = 0", "greater than 0"),
    ],
)
def test_a_mistyped_policy_is_refused_at_the_start(tmp_path, text, cause):
    (policy := tmp_path / "policy.toml").write_text(text)
    ran = run("mcp", "--name", "shop", "--db", tmp_path / "runs.db", "--policy", policy, "--", "true")
    assert (ran.status, ran.out) == (1, "")
    assert cause in ran.err


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ({"refnud": {"needs_approval": True}}, "refnud: the server lists no such tool"),
        ({"refund": {"undone_by": ["cancle"]}}, "undone_by: the server lists no tool cancle"),
        ({"refund": {"key": ["ordre"]}}, "refund has no argument ordre"),
        ({"refund": {"needs_approval_if": {"argument": "cent", "above": 1}}}, "no argument cent"),
        ({"refund": {"receipt": RECEIPT | {"tool": "set_price"}}}, "set_price is not a read"),
        ({"refund": {"receipt": RECEIPT | {"arguments": {"id": "$operation_id"}}}}, "no argument id"),
    ],
)
@in_a_loop
async def test_a_name_that_the_server_does_not_know_stops_every_call(sqlite_store, shop, tools, cause):
    async with proxied(sqlite_store, shop, tools=tools) as client:
        with pytest.raises(MCPError, match=cause):
            await refund(client)
    assert shop.paid == []


@pytest.mark.parametrize(
    ("condition", "free", "asked"),
    [
        ({"above": 100}, [100, -1, 0.5], [101, "101", "1", None, True, [1], float("nan")]),
        ({"below": 0}, [0, 7], [-1]),
        ({"one_of": ["prod"]}, ["test"], ["prod", ["prod"], None]),
        ({"not_one_of": [1, "a"]}, [1, 1.0, "a"], [True, "1", 2]),
    ],
)
def test_a_value_that_a_condition_cannot_clear_needs_approval(condition, free, asked):
    policy = Policy(mcp={"shop": {"tools": {"t": {"needs_approval_if": {"argument": "a.b", **condition}}}}})
    tool = Rules(policy, "shop").tool("t", {})
    assert [each for each in free + asked if Call(tool, {"a": {"b": each}}).approval_reason] == asked
    assert Call(tool, {}).approval_reason


def test_a_credential_does_not_make_two_writes_differ():
    tool = Rules(Policy(), "shop").tool("login", {})
    one, other, bob = (
        Call(tool, {"user": user, "password": password}).compared
        for user, password in (("ana", "hunter2"), ("ana", "letmein"), ("bob", "hunter2"))
    )
    assert one == other != bob


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "either"),
        (["--url", "ftp://127.0.0.1"], "http://"),
        (["--url", "http://127.0.0.1:1", "--header", "Authorization: $NOT_SET"], "NOT_SET"),
        (["--listen", "0", "--", "true"], "FIRSTCAUSE_MCP_TOKEN"),
        (["--", "no-such-program"], "no program no-such-program"),
    ],
)
def test_wrong_usage_is_named(options, cause, tmp_path):
    ran = run("mcp", "--name", "shop", "--db", tmp_path / "runs.db", *options)
    assert (ran.status != 0, ran.out, cause in ran.err) == (True, "", True)
