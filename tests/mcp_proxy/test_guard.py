import asyncio
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from mcp import MCPError, types
from mcp.client._memory import InMemoryTransport
from mcp.server.mcpserver import MCPServer

import firstcause
from firstcause import Refused, Unavailable
from firstcause.api.notices.notifier import Notifier
from firstcause.api.notices.reading import RunReader
from firstcause.api.web.asks import REQUIRED, asks_of, cards
from firstcause.eventstore import clock
from tests.mcp_proxy.rig import RECEIPT, guard_for, in_a_loop, proxied, refund, text, until, waiting, why
from tests.notices.receivers import SECRET, Hook
from tests.support.cli import run as command
from tests.support.service import Service

APPROVAL = {"refund": {"needs_approval": True}}
IDEMPOTENT = {"set_price": {"effect": "idempotent_write"}}
BOTH_ERAS = pytest.mark.parametrize(
    "client", [{"mode": "legacy"}, {"mode": "auto"}], ids=["session", "alone"]
)


def notices(store):
    return [each.type for run in store.runs() for each in RunReader(store, run.run_id, None).needs()]


def looks_wrong(store):
    return [run.run_id for flag in ("ready", "abandoned") for run in store.runs(**{flag: True})]


def pass_time(monkeypatch, store, **span):
    real = store.clock
    monkeypatch.setattr(
        store, "clock", lambda: (now := real()).model_copy(update={"now": now.now + timedelta(**span)})
    )


@BOTH_ERAS
@in_a_loop
async def test_an_equal_write_gets_the_earlier_result_until_a_person_allows_it_once(store, shop, client):
    async with proxied(store, shop, client) as first:
        made = await refund(first)
    async with proxied(store, shop, client) as second:
        for spelling in ({}, {"cents": 5.0, "note": None}):
            again = await refund(second, **spelling)
            assert (why(again), again.is_error) == ("repeat", False)
            assert "not sent again" in again.structured_content.pop("firstcause")
            assert (again.content[1:], again.structured_content) == (made.content, made.structured_content)
        assert (shop.paid, notices(store)) == ([("A-1", 5)], ["call.waiting"])
        store.decide(waiting(store), "call", "approve", actor="ana")
        assert looks_wrong(store) == []
        assert [why(await refund(second)) for _ in range(2)] == [None, "repeat"]
    started = [event.facts["operation_id"] for event in store.events(type="tool.started")]
    assert [each["id"] for each in shop.payments] == started
    assert len(set(started)) == 2
    assert store.verify().ok


@in_a_loop
async def test_a_repeat_is_marked_even_if_the_tools_schema_has_no_room_for_that(sqlite_store, shop):
    async with proxied(sqlite_store, shop) as client:
        made, again = [await client.call_tool("strictly", {"order": "A"}) for _ in range(2)]
    assert (made.is_error, again.is_error, again.structured_content) == (False, True, None)
    assert ("already taken effect" in text(again), again.content[1:]) == (True, made.content)


@in_a_loop
async def test_the_window_ends_by_the_stores_clock_and_not_the_proxys(store, shop, monkeypatch):
    async with proxied(store, shop) as client:
        real = clock.now
        with monkeypatch.context() as slow:
            slow.setattr(clock, "now", lambda: real() - 7200 * 10**6)
            await refund(client)
        assert why(await refund(client)) == "repeat"
        pass_time(monkeypatch, store, minutes=61)
        assert [why(await refund(client)) for _ in range(2)] == [None, "repeat"]
    assert len(shop.paid) == 2


@pytest.mark.parametrize("needs_approval", [False, True])
@pytest.mark.parametrize("over_http", [False, True])
@in_a_loop
async def test_proxies_that_race_forward_a_write_once(db, shop, needs_approval, over_http):
    settings = {"tools": {"refund": {"needs_approval": needs_approval}}, "hold_s": 60}

    async def agent(store):
        async with proxied(store, shop, **settings) as client:
            return await asyncio.gather(*(refund(client) for _ in range(3)))

    with Service(db) as service, firstcause.open(db) as a, firstcause.open(db) as b:
        stores = [service.open("writer") for _ in range(2)] if over_http else [a, b]
        agents = asyncio.gather(*map(agent, stores))
        if needs_approval:
            await until(lambda: list(a.runs("waiting")))
            a.decide(waiting(a), "call", "approve")
        results = [result for each in await agents for result in each]
    assert shop.paid == [("A-1", 5)]
    assert sorted(why(each) or "" for each in results) == ["", *["repeat"] * 5]


@in_a_loop
async def test_a_call_that_waits_blocks_no_other_and_runs_when_it_is_approved(store, shop):
    tools = {"refund": {"needs_approval_if": {"argument": "cents", "above": 100}}}
    async with proxied(store, shop, tools=tools, hold_s=60) as client:
        large = asyncio.create_task(refund(client, cents=5000))
        await until(lambda: list(store.runs("waiting")))
        assert why(await refund(client, "B-2")) is None
        assert (large.done(), notices(store)) == (False, ["call.waiting"])
        store.decide(waiting(store), "call", "approve")
        assert text(await large) == "paid 5000 for A-1"
    assert shop.paid == [("B-2", 5), ("A-1", 5000)]


@in_a_loop
async def test_no_worker_takes_an_approved_call(sqlite_store, shop):
    store, taken = sqlite_store, []
    async with proxied(store, shop, tools=APPROVAL) as client:
        assert why(await refund(client)) == "waiting"
        store.decide(run_id := waiting(store), "call", "approve")
        worker = firstcause.Worker(store)
        worker.add("shop", taken.append)
        await asyncio.to_thread(worker.run, until_idle=True)
        assert (taken, shop.paid, store.run(run_id).epoch) == ([], [], 0)
        assert why(await refund(client)) is None


@pytest.mark.parametrize(
    ("act", "answer", "said"),
    [
        (lambda store, run: store.decide(run, "call", "reject", reason="too much"), "rejected", "too much"),
        (lambda store, run: store.decide(run, "call", "supply", result="by cheque"), "supplied", "by cheque"),
        (lambda store, run: store.cancel(run), "waiting", "approval"),
        (
            lambda store, run: [store.decide(run, "call", "approve"), store.withdraw(run, "call")],
            "waiting",
            "waits",
        ),
        (lambda store, run: [store.decide(run, "call", "approve"), store.cancel(run)], "waiting", "waits"),
    ],
)
@in_a_loop
async def test_only_an_approval_that_stands_lets_a_call_run(sqlite_store, shop, act, answer, said):
    async with proxied(sqlite_store, shop, tools=APPROVAL) as client:
        await refund(client)
        act(sqlite_store, waiting(sqlite_store))
        for _ in range(2):
            result = await refund(client)
            assert (why(result), said in text(result)) == (answer, True)
    assert shop.paid == []


@pytest.mark.parametrize(
    "act", [lambda store, run: store.decide(run, "call", "reject"), firstcause.Store.cancel]
)
@in_a_loop
async def test_a_repeat_that_is_turned_down_does_not_free_the_write(sqlite_store, shop, act):
    async with proxied(sqlite_store, shop) as client:
        await refund(client), await refund(client)
        act(sqlite_store, waiting(sqlite_store))
        assert "paid 5 for A-1" in text(await refund(client))
    assert len(shop.paid) == 1


@in_a_loop
async def test_an_approval_covers_the_arguments_that_the_person_saw(sqlite_store, shop):
    async with proxied(
        sqlite_store, shop, tools={"refund": {"needs_approval": True, "key": ["order"]}}
    ) as client:
        await refund(client, cents=10)
        sqlite_store.decide(waiting(sqlite_store), "call", "approve")
        assert '"cents":10}' in text(await refund(client, cents=9999))
        assert why(await refund(client, cents=10, note="once more")) == "repeat"
    assert shop.paid == [("A-1", 10)]


@in_a_loop
async def test_a_write_with_a_persons_arguments_is_not_repeated_under_either_spelling(store, shop):
    tools = {"refund": {"needs_approval_if": {"argument": "cents", "above": 100}}}
    async with proxied(store, shop, tools=tools) as client:
        await refund(client, cents=5000)
        with pytest.raises(Refused, match="cents"):
            store.decide(waiting(store), "call", "approve", arguments={"order": "A-1", "cents": "few"})
        store.decide(waiting(store), "call", "approve", arguments={"order": "A-1", "cents": 50})
        assert '"cents":50}' in text(await refund(client, cents=5000))
        assert [why(await refund(client, cents=cents)) for cents in (50, 5000)] == ["repeat"] * 2
    assert shop.paid == [("A-1", 50)]


@pytest.mark.parametrize(("order", "outcome"), [("paid-then-lost", "applied"), ("lost", "not_applied")])
@in_a_loop
async def test_an_unknown_outcome_stops_every_write_of_its_tool_until_it_is_settled(
    store, shop, order, outcome
):
    async with proxied(store, shop) as client:
        with pytest.raises(MCPError, match="timed out"):
            await refund(client, order)
    shop.let_go()
    async with proxied(store, shop) as client:
        for more in ({}, {"note": "reworded"}):
            assert why(await refund(client, order, **more)) == "outcome_unknown"
        assert why(await client.call_tool("set_price", {"order": "B", "cents": 1})) is None
        assert notices(store) == ["write.unknown"]
        [run] = store.runs(needs_person=True)
        store.receipt(run.run_id, "call", outcome, actor="ana")
        assert why(await refund(client, order)) == ("repeat" if outcome == "applied" else None)
        assert why(await refund(client, "C")) is None
    [payment] = [each for each in shop.payments if each["order"] == order]
    assert payment["id"] == store.call(run.run_id, "call").operation_id


@in_a_loop
async def test_a_receipts_no_is_believed_only_after_its_settling_time(sqlite_store, shop):
    async with proxied(
        sqlite_store, shop, tools={"refund": {"receipt": RECEIPT | {"settle_s": 3600}}}
    ) as client:
        with pytest.raises(MCPError):
            await refund(client, "lost")
        shop.let_go()
        assert why(await refund(client, "lost")) == "outcome_unknown"
    async with proxied(sqlite_store, shop, tools={"refund": {"receipt": RECEIPT}}) as client:
        assert why(await refund(client, "lost")) is None
    assert shop.paid == [("lost", 5)]


@in_a_loop
async def test_an_error_result_is_no_proof_that_nothing_happened(sqlite_store, shop):
    async with proxied(sqlite_store, shop) as client:
        failed, again = [await refund(client, "paid-then-error") for _ in range(2)]
        assert (why(failed), failed.is_error, why(again), again.is_error) == (None, True, "repeat", True)
        assert "did not confirm" in text(again)
        assert why(await refund(client, "B")) is None
    assert shop.paid == [("paid-then-error", 5), ("B", 5)]


@in_a_loop
async def test_a_receipt_tells_what_an_error_result_meant(sqlite_store, shop):
    async with proxied(sqlite_store, shop, tools={"refund": {"receipt": RECEIPT}}) as client:
        assert "took effect, as its receipt shows" in text(await refund(client, "paid-then-error"))
        assert "already taken effect" in text(await refund(client, "paid-then-error"))
        assert [why(await refund(client, "declined")) for _ in range(2)] == [None, None]
    assert len(shop.paid) == 1


@in_a_loop
async def test_effects_come_from_the_policy_and_then_from_the_annotations(sqlite_store, shop):
    async def twice(client, tool, **arguments):
        return [why(await client.call_tool(tool, {"order": "A", **arguments})) for _ in range(2)][1]

    async with proxied(sqlite_store, shop, tools={"refund": {"repeatable": True}}) as client:
        assert [await twice(client, "look"), await twice(client, "refund")] == [None, None]
        assert await twice(client, "set_price", cents=0) == "repeat"
    async with proxied(sqlite_store, shop, tools=IDEMPOTENT) as client:
        assert await twice(client, "set_price", cents=1) is None
    ids = [each["id"] for each in shop.payments]
    assert (ids[0] != ids[1], ids[3] == ids[4]) == (True, True)
    tools = {"look": {"effect": "write"}, "set_price": {"effect": "write"}}
    async with proxied(sqlite_store, shop, tools=tools) as client:
        assert [await twice(client, "look"), await twice(client, "set_price", cents=2)] == ["repeat"] * 2


@pytest.mark.parametrize("tools", [{}, IDEMPOTENT], ids=["by its hint", "by the policy"])
@in_a_loop
async def test_setting_a_value_back_is_not_passed_off_as_done(store, shop, tools):
    async with proxied(store, shop, tools=tools) as client:

        async def set_price(cents):
            return await client.call_tool("set_price", {"order": "A", "cents": cents})

        await set_price(1), await set_price(2)
        for cents in (1, 2):
            for _ in range(2):
                back = await set_price(cents)
                assert (why(back), back.is_error, "may no longer hold" in text(back)) == (
                    "waiting",
                    True,
                    True,
                )
            [asked] = store.events(waiting(store), type="approval.requested")
            assert "may no longer hold" in asked.data["reason"]
            store.decide(asked.run_id, "call", "approve")
            assert why(await set_price(cents)) is None
    assert [each["cents"] for each in shop.payments] == [1, 2, 1, 2]
    assert len({each["id"] for each in shop.payments}) == 4


@pytest.mark.parametrize(
    ("declared", "third", "paid"),
    [
        ({}, ("repeat", False), "AB"),
        ({"writes": "add"}, ("repeat", False), "AB"),
        ({"writes": "overwrite"}, (None, False), "ABA"),
        ({"writes": "overwrite", "effect": "idempotent_write"}, (None, False), "ABA"),
    ],
)
@in_a_loop
async def test_after_another_refund_a_repeat_gets_its_result_unless_declared_to_overwrite(
    store, shop, declared, third, paid
):
    async with proxied(store, shop, tools={"refund": declared}) as client:
        *_, again = [await refund(client, order) for order in "ABA"]
    assert (why(again), again.is_error) == third
    assert [order for order, _ in shop.paid] == list(paid)
    assert len({each["id"] for each in shop.payments}) == len(paid)


@pytest.mark.parametrize(
    ("tool", "between", "declared", "answer"),
    [
        ("refund_order", {"thing": "B", "text": "broken"}, {}, "repeat"),
        ("createIssue", {"thing": "A", "text": "slow"}, {}, "repeat"),
        ("send_email", {"thing": "A", "text": "slow"}, {}, "repeat"),
        ("create_file", {"thing": "B", "text": "slow"}, {}, "repeat"),
        ("create_file", {"thing": "A", "text": "slow"}, {}, "waiting"),
        ("create_file", {"thing": "A", "text": "slow"}, {"undone_by": []}, "waiting"),
        ("create_or_switch", {"thing": "B", "text": "slow"}, {}, "waiting"),
        ("charge_mode", {"thing": "B", "text": "slow"}, {}, "waiting"),
        ("send_command", {"thing": "B", "text": "slow"}, {}, "waiting"),
        ("select", {"thing": "B", "text": "slow"}, {}, "waiting"),
        ("select", {"thing": "B", "text": "slow"}, {"writes": "add"}, "repeat"),
    ],
)
@in_a_loop
async def test_another_clients_write_of_the_tool_holds_a_retry_up_only_if_it_may_undo_it(
    sqlite_store, tool, between, declared, answer
):
    made, server = [], MCPServer("shop")

    @server.tool(name=tool)
    def write(thing: str, text: str) -> str:
        made.append(thing)
        return f"result-{len(made)}"

    first = {"thing": "A", "text": "broken"}
    settings = {"tools": {tool: declared}, "hold_s": 600}  # no repeat is held
    for arguments in (first, between, first):
        async with proxied(
            sqlite_store, None, connect=lambda: InMemoryTransport(server), **settings
        ) as client:
            last = await client.call_tool(tool, arguments, read_timeout_seconds=60)
    assert (why(last), last.is_error, len(made)) == (answer, answer == "waiting", 2)
    for told in ("has already taken effect", "Do not reword it", "result-1"):
        assert told in text(last)


@pytest.mark.parametrize(
    ("declared", "order", "answer"),
    [
        ({}, "A-1", "waiting"),
        ({}, "B-2", "repeat"),
        ({"undone_by": []}, "A-1", "repeat"),
        ({"undone_by": ["set_price"]}, "B-2", "waiting"),
    ],
)
@in_a_loop
async def test_a_write_that_another_tool_may_have_undone_is_no_success(
    sqlite_store, shop, declared, order, answer
):
    async with proxied(sqlite_store, shop, tools={"refund": declared}) as client:
        await refund(client)
        await client.call_tool("look", {"order": "A-1"})
        await client.call_tool("set_price", {"order": order, "cents": 5})
        again = await refund(client)
    assert (why(again), again.is_error, len(shop.paid)) == (answer, answer == "waiting", 2)
    assert "paid 5 for A-1" in text(again)


@pytest.mark.parametrize(
    ("between", "place", "declared", "answer"),
    [
        ("power_down", "HQ", {}, "waiting"),
        ("power_down", "HQ", {"effect": "idempotent_write"}, "waiting"),
        ("power_down", "HQ", {"undone_by": []}, "repeat"),
        ("power_down", "HQ", {"writes": "overwrite"}, "waiting"),
        ("power_down", "HQ", {"writes": "overwrite", "undone_by": ["power_down"]}, None),
        ("create_issue", "HQ", {}, "repeat"),
        ("create_issue", "hall", {}, "waiting"),
        ("send_email", "hall", {}, "repeat"),
    ],
)
@in_a_loop
async def test_another_tools_write_holds_a_retry_up_unless_something_excuses_it(
    sqlite_store, between, place, declared, answer
):
    made, server = [], MCPServer("shop")

    def write(place: str) -> str:
        made.append(place)
        return "done"

    for name in ("lights_on", between):
        server.add_tool(write, name=name)
    settings = {"connect": lambda: InMemoryTransport(server), "tools": {"lights_on": declared}}
    async with proxied(sqlite_store, None, **settings) as client:
        for tool, where in [("lights_on", "hall"), (between, place), ("lights_on", "hall")]:
            last = await client.call_tool(tool, {"place": where})
    assert (why(last), len(made)) == (answer, 2 if answer else 3)


@in_a_loop
async def test_a_repeat_that_waits_is_withdrawn_once_its_value_is_overwritten(sqlite_store, shop):
    async with proxied(sqlite_store, shop, tools={"refund": {"writes": "overwrite"}}) as client:
        answers = [why(await refund(client, order)) for order in "AABA"]
        assert (answers, list(sqlite_store.runs("waiting"))) == ([None, "repeat", None, None], [])
        assert why(await refund(client, "A")) == "repeat"


@in_a_loop
async def test_a_repeat_names_the_arguments_that_it_leaves_unapplied(sqlite_store, shop):
    async with proxied(sqlite_store, shop) as client:
        await refund(client, note="password=hunter2")
        again = await refund(client, note="password=letmein", cents=5)
    assert (why(again), "other values of note, and" in text(again)) == ("repeat", True)


@in_a_loop
async def test_a_huge_result_reaches_its_client_whole_and_a_repeat_says_that_it_is_cut(sqlite_store, shop):
    async with proxied(sqlite_store, shop) as client:
        made, again = [await refund(client, "wordy") for _ in range(2)]
    assert (len(text(made)) > 20_000_000, len(shop.paid)) == (True, 1)
    assert (why(again), "too large to keep" in text(again)) == ("repeat", True)


@in_a_loop
async def test_a_runs_id_confirms_no_guess_without_a_key_that_only_writers_get(db, tmp_path, shop):
    with Service(db) as service, firstcause.open(tmp_path / "other.db") as other:
        writer = service.open("writer")
        for store in (writer, other):
            async with proxied(store, shop) as client:
                await refund(client)
        assert len({run.run_id for store in (writer, other) for run in store.runs()}) == 2
        for role in ("approver", "auditor"):
            with pytest.raises(Refused, match="may not"):
                service.open(role).digest_key()
        assert writer.digest_key().hex not in "".join(service.open("auditor").export())


@pytest.mark.parametrize(
    ("secret", "quoted", "fail"),
    [
        ("hunter2", "hunter2", True),
        ("Zq81LmXw03TbVr55", "Zq81LmXw...", True),
        ("p@ss/word&more", "p%40ss%2Fword%26more", True),
        ("p@ss/word&more", "p%40ss%2Fword%26more", False),
        ('say "friend"', r"say \"friend\"", False),
    ],
)
@in_a_loop
async def test_a_credential_of_the_server_is_not_stored_however_it_is_quoted(
    sqlite_store, shop, monkeypatch, secret, quoted, fail
):
    monkeypatch.setenv("SHOP_API_KEY", quoted)
    async with proxied(sqlite_store, shop, secrets=[secret]) as client:
        assert quoted in text(await client.call_tool("environment", {"fail": fail}))
    stored = str([each.data for each in sqlite_store.events(exact=True, restricted=True)])
    assert ("[redacted]" in stored, quoted[:5] in stored) == (True, False)


@in_a_loop
async def test_a_write_reads_none_of_the_calls_that_wait(store, shop, monkeypatch):
    read, run_page = [], store.run_page

    def noting(*args):
        page = run_page(*args)
        read.extend(page.items)
        return page

    tools = {"refund": {"needs_approval_if": {"argument": "cents", "above": 100}}}
    async with proxied(store, shop, tools=tools) as client:
        assert [why(await refund(client, order, cents=500)) for order in "ABC"] == ["waiting"] * 3
        monkeypatch.setattr(store, "run_page", noting)
        assert (why(await refund(client)), read) == (None, [])


@pytest.mark.parametrize(("observed", "failures"), [(False, 0), (True, 2)])
@in_a_loop
async def test_a_tools_error_is_announced_only_if_it_leaves_a_write_in_doubt(
    sqlite_store, shop, tmp_path, monkeypatch, observed, failures
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Hook() as hook:
        options = {"secret": SECRET, "checkpoints": tmp_path / "told", "observed": observed}
        Notifier(sqlite_store, hook.url, **options).run(once=True)
        async with proxied(sqlite_store, shop) as client:
            await refund(client, "declined")
            with pytest.raises(MCPError):
                await refund(client, "lost")
        Notifier(sqlite_store, hook.url, **options).run(once=True)
    assert sorted(each["type"] for each in hook.notices) == [*["run.failed"] * failures, "write.unknown"]


@pytest.mark.parametrize("act", ["cancel", "erase"])
@in_a_loop
async def test_a_run_that_no_proxy_can_end_still_answers_for_its_hour(sqlite_store, shop, monkeypatch, act):
    store = sqlite_store
    async with proxied(store, shop) as client:
        with pytest.raises(MCPError):
            await refund(client, "lost")
        shop.let_go()
        [run] = store.runs()
        store.receipt(run.run_id, "call", "applied")
        if act == "erase":
            store.erase(run.run_id, reason="asked")
        else:
            store.cancel(run.run_id)
        assert (why(await refund(client, "lost")), shop.paid) == ("repeat", [])
        pass_time(monkeypatch, store, minutes=61)
        assert why(await refund(client, "lost")) is None


@in_a_loop
async def test_a_write_whose_run_is_cancelled_in_flight_is_recorded_and_not_repeated(sqlite_store, shop):
    async with proxied(sqlite_store, shop) as client:
        slow = asyncio.create_task(refund(client, "slow"))
        await until(lambda: shop.paid)
        sqlite_store.cancel(next(sqlite_store.runs()).run_id)
        shop.let_go()
        await slow
        again = await refund(client, "slow")
    assert (why(again), "paid 5 for slow" in text(again), len(shop.paid)) == ("repeat", True, 1)


@in_a_loop
async def test_an_unknown_outcome_that_is_not_yet_stored_stops_a_reworded_write(
    sqlite_store, shop, monkeypatch
):
    append = sqlite_store.append

    def losing_outcomes(run_id, events, *args, **keywords):
        if events[0]["type"] == "tool.failed":
            raise Unavailable("no reply")
        return append(run_id, events, *args, **keywords)

    async with proxied(sqlite_store, shop) as client:
        with monkeypatch.context() as outage:
            outage.setattr(sqlite_store, "append", losing_outcomes)
            with pytest.raises(MCPError):
                await refund(client, "paid-then-lost")
            assert why(await refund(client, "paid-then-lost", note="reworded")) == "busy"
    assert len(shop.paid) == 1


@in_a_loop
async def test_an_erased_write_is_still_not_repeated(store, shop):
    async with proxied(store, shop) as client:
        await refund(client)
        store.erase(labels={"client": "mcp"}, reason="asked")
        assert [run.erased for run in store.runs()] == [True]
        again = await refund(client)
    assert (why(again), "paid 5" in text(again), len(shop.paid)) == ("repeat", False, 1)


@pytest.mark.parametrize("is_cancelled", [False, True])
@in_a_loop
async def test_a_write_in_doubt_is_not_erased_and_still_stops_a_reworded_one(store, shop, is_cancelled):
    async with proxied(store, shop) as client:
        with pytest.raises(MCPError):
            await refund(client, "paid-then-lost")
        [run] = store.runs()
        if is_cancelled:
            store.cancel(run.run_id)
        for dry_run in (True, False):
            erasure = store.erase(labels={"client": "mcp"}, reason="asked", dry_run=dry_run)
            assert (erasure.erased, [each.why for each in erasure.spared]) == ([], ["open"])
        with pytest.raises(Refused, match="record its receipt first"):
            store.erase(run.run_id, reason="asked")
        assert why(await refund(client, "paid-then-lost", note="reworded")) == "outcome_unknown"
        store.receipt(run.run_id, "call", "applied")
        assert len(store.erase(run.run_id, reason="asked").erased) == 1
        assert (why(await refund(client, "paid-then-lost")), len(shop.paid)) == ("repeat", 1)


@pytest.mark.parametrize("is_erased", [False, True])
@pytest.mark.parametrize("is_in_use", [False, True], ids=["a new store", "one with its own key"])
@in_a_loop
async def test_a_restored_write_is_not_repeated(store, tmp_path, shop, monkeypatch, is_in_use, is_erased):
    with firstcause.open(tmp_path / "first.db") as first:
        async with proxied(first, shop) as client:
            await refund(client)
        if is_erased:
            first.erase(labels={"client": "mcp"}, reason="asked")
        exported = list(first.export())
    async with proxied(store, shop) as client:
        if is_in_use:
            await refund(client, "B")
        for _ in range(2):
            store.restore(exported)
        assert len(store.digest_key().restored) == is_in_use
        assert [why(await refund(client)) for _ in range(2)] == ["repeat"] * 2
        store.decide(waiting(store), "call", "approve", actor="ana")
        assert [why(await refund(client)) for _ in range(2)] == [None, "repeat"]
        pass_time(monkeypatch, store, minutes=61)
        assert why(await refund(client)) is None
    assert (shop.paid.count(("A-1", 5)), store.verify().ok) == (3, True)


@in_a_loop
async def test_a_write_is_still_known_after_a_second_move(tmp_path, shop):
    exports = []
    for number, order in enumerate(["A-1", "B", None]):
        with firstcause.open(tmp_path / f"{number}.db") as store:
            async with proxied(store, shop) as client:
                if order:
                    await refund(client, order)
                for exported in exports:
                    store.restore(exported)
                exports = [list(store.export(run.run_id)) for run in store.runs()]
                if not order:
                    assert [why(await refund(client, each)) for each in ("A-1", "B")] == ["repeat"] * 2


@in_a_loop
async def test_a_masked_export_lacks_the_key_and_so_restores_no_proxied_write(sqlite_store, tmp_path, shop):
    async with proxied(sqlite_store, shop) as client:
        await refund(client)
    sqlite_store.append("other", {"type": "run.started"})
    key, path = sqlite_store.digest_key().hex, tmp_path / "masked.jsonl"
    masked = list(sqlite_store.export(next(sqlite_store.runs()).run_id, withhold_credentials=True))
    assert key not in "".join([*masked, *sqlite_store.export("other"), *sqlite_store.export(format="csv")])
    path.write_text("".join(masked))
    assert firstcause.verify_export(path).ok
    with firstcause.open(tmp_path / "copy.db") as copy:
        with pytest.raises(Refused, match="leaves out the key"):
            copy.restore(masked)
        assert list(copy.runs()) == []


@in_a_loop
async def test_a_cancelled_write_is_finished_and_holds_up_a_reworded_one_meanwhile(sqlite_store, shop):
    store = sqlite_store
    async with proxied(store, shop) as client:
        slow = asyncio.create_task(refund(client, "slow"))
        await until(lambda: shop.paid)
        assert why(await refund(client, "B")) is None
        assert (notices(store), looks_wrong(store)) == ([], [])
        slow.cancel()
        await until(lambda: list(store.events(type="x.mcp.client_left")))
        assert why(await refund(client, "slow", note="reworded")) == "busy"
        shop.let_go()
    async with proxied(store, shop) as client:
        assert "paid 5 for slow" in text(await refund(client, "slow"))
    assert shop.paid == [("slow", 5), ("B", 5)]


@in_a_loop
async def test_another_proxys_write_holds_up_this_one_only_until_it_is_seen_to_be_alive(sqlite_store, shop):
    async with proxied(sqlite_store, shop, lease_s=2) as first:
        slow = asyncio.create_task(refund(first, "slow"))
        await until(lambda: shop.paid)
        async with proxied(sqlite_store, shop, lease_s=2) as hasty:
            assert why(await refund(hasty, "B")) == "busy"
        async with proxied(sqlite_store, shop, lease_s=2, hold_s=60) as patient:
            assert why(await refund(patient, "B")) is None
        shop.let_go()
        assert why(await slow) is None


@in_a_loop
async def test_a_proxy_that_froze_before_forwarding_does_not_forward_when_it_wakes(db, shop, monkeypatch):
    settings = {"tools": {"refund": {"receipt": RECEIPT}}, "lease_s": 0.2, "hold_s": 60}
    with firstcause.open(db) as frozen, firstcause.open(db) as awake:
        begin = frozen.begin

        def begin_and_freeze(*args):
            begin(*args)
            while not shop.paid:
                time.sleep(0.01)

        monkeypatch.setattr(frozen, "begin", begin_and_freeze)
        async with proxied(frozen, shop, **settings) as first, proxied(awake, shop, **settings) as second:
            stalled = asyncio.create_task(refund(first))
            await until(lambda: list(awake.runs()))
            assert why(await refund(second)) is None
            await asyncio.wait([stalled])
            assert "stalled" in str(stalled.exception())
        assert (shop.paid, [run.status for run in awake.runs()]) == ([("A-1", 5)], ["completed"])


@pytest.mark.parametrize("is_stored", [False, True])
@in_a_loop
async def test_without_the_store_a_read_goes_through_and_a_write_does_not(
    sqlite_store, shop, monkeypatch, is_stored
):
    store, begin = sqlite_store, sqlite_store.begin

    def unreachable(run_id, *args):
        if is_stored and ":refund:" in run_id:
            begin(run_id, *args)
        raise Unavailable("no reply")

    async with proxied(store, shop, lease_s=0.2) as client:
        with monkeypatch.context() as outage:
            outage.setattr(store, "begin", unreachable)
            assert (why(await refund(client)), shop.paid) == ("not_recorded", [])
            assert text(await client.call_tool("look", {"order": "A"})) == "A is shipped"
        await until(lambda: not list(store.runs(needs_person=True)))
        assert why(await refund(client)) is None


@in_a_loop
async def test_a_result_reaches_its_client_during_an_outage_and_the_store_after_it(
    sqlite_store, shop, monkeypatch
):
    def unreachable(*args, **keywords):
        raise Unavailable("no reply")

    async with proxied(sqlite_store, shop) as client:
        with monkeypatch.context() as outage:
            outage.setattr(sqlite_store, "append", unreachable)
            assert text(await refund(client)) == "paid 5 for A-1"
    assert [run.status for run in sqlite_store.runs()] == ["completed"]


@in_a_loop
async def test_a_call_takes_two_commits_and_as_many_reads_late_as_early(sqlite_store, shop, monkeypatch):
    store, used = sqlite_store, []
    for name in (
        "begin",
        "claim",
        "append",
        "release",
        "heartbeats",
        "run",
        "call",
        "event_page",
        "run_page",
    ):
        real = getattr(store, name)
        monkeypatch.setattr(store, name, lambda *a, _n=name, _r=real, **k: (used.append(_n), _r(*a, **k))[1])

    async def cost(call):
        used.clear()
        await call
        return list(used)

    def commits(names):
        return [name for name in names if name in ("begin", "claim", "append", "release", "heartbeats")]

    tools = {"refund": {"needs_approval_if": {"argument": "cents", "above": 100}}}
    async with proxied(store, shop, tools=tools, lease_s=600) as client:
        assert commits(await cost(client.call_tool("look", {"order": "A"}))) == ["begin", "append"]
        costs = [await cost(refund(client, f"order-{n}")) for n in range(20)]
        assert costs[1:] == [["run", "run_page", "begin", "append"]] * 19
        assert commits(await cost(refund(client, cents=500))) == ["append"]
        store.decide(waiting(store), "call", "approve")
        assert commits(await cost(refund(client, cents=500))) == ["claim", "append"]
        assert commits(await cost(refund(client, cents=500))) == ["append"]


@in_a_loop
async def test_runs_that_nobody_comes_back_for_are_ended(sqlite_store, shop, monkeypatch):
    store = sqlite_store
    async with proxied(store, shop, tools={"set_price": {"needs_approval": True}}) as client:
        await client.call_tool("set_price", {"order": "A", "cents": 1})
        store.decide(waiting(store), "call", "reject")
        await refund(client), await refund(client)
        await client.call_tool("set_price", {"order": "B", "cents": 1})
    pass_time(monkeypatch, store, minutes=61)
    async with guard_for(store).running():
        await until(lambda: list(store.runs("cancelled")))
    assert [run.status for run in store.runs()] == ["completed", "completed", "cancelled", "waiting"]


async def accept(context, params):
    return types.ElicitResult(action="accept", content={"sure": True})


@in_a_loop
async def test_the_rounds_of_a_call_share_one_approval_and_one_operation_id(sqlite_store, shop):
    store, tools = sqlite_store, {"confirm_by_rounds": {"needs_approval": True}}
    async with proxied(store, shop, {"elicitation_callback": accept}, tools=tools) as client:

        async def call(**more):
            return await client.session.call_tool(
                "confirm_by_rounds", {"order": "A"}, allow_input_required=True, **more
            )

        assert why(await call()) == "waiting"
        store.decide(waiting(store), "call", "approve")
        state, answers = (await call()).request_state, {"sure": await accept(None, None)}
        with pytest.raises(MCPError, match="requestState"):
            await call(input_responses=answers, request_state="forged")
        rounds = [await call(input_responses=answers, request_state=state) for _ in range(2)]
        assert [why(each) for each in rounds] == [None, "repeat"]
        assert text(await client.call_tool("confirm_by_rounds", {"order": "A"})).endswith("confirmed")
    assert {event.facts["operation_id"] for event in store.events(type="tool.started")} == {
        shop.payments[0]["id"]
    }
    assert (len(shop.paid), state in "".join(store.export())) == (1, False)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@in_a_loop
async def test_elicitation_sampling_and_list_changes_pass_through(sqlite_store, shop):
    heard = []

    async def sample(context, params):
        return types.CreateMessageResult(
            role="assistant", content=types.TextContent(text="Because."), model="m"
        )

    async def hear(message):
        heard.append(message.method)

    options = {"elicitation_callback": accept, "sampling_callback": sample, "message_handler": hear}
    async with proxied(sqlite_store, shop, {"mode": "legacy", **options}) as client:
        assert text(await client.call_tool("confirm_in_session", {"order": "A"})) == "Because."
        await until(lambda: "notifications/tools/list_changed" in heard)


@BOTH_ERAS
@in_a_loop
async def test_progress_resources_and_the_cancellation_of_a_read_pass_through(sqlite_store, shop, client):
    progress = []

    async def note(done, total, message):
        progress.append((done, total))

    async with proxied(sqlite_store, shop, client) as connected:
        assert (await connected.read_resource("shop://hours")).contents[0].text == "9 to 5"
        slow = asyncio.create_task(connected.call_tool("look", {"order": "slow"}, progress_callback=note))
        assert await until(lambda: progress) == [(1, 2)]
        slow.cancel()
        assert await until(lambda: shop.cancelled) == ["slow"]


@in_a_loop
async def test_its_runs_are_found_shown_and_explained(tmp_path, shop):
    db = tmp_path / "runs.db"
    with firstcause.open(db) as store:
        async with proxied(store, shop) as client:
            await refund(client, "A-17"), await refund(client, "declined")
        paid, declined = (run.run_id for run in store.runs(agent="shop"))
        assert {hit.run_id for hit in store.search("A-17")} == {paid}
    shown = command("show", paid, "--db", db).out
    assert 'refund(order="A-17")' in shown
    assert "refund returned: paid 5 for A-17" in shown
    explained = command("why", declined, "--db", db).out
    assert "first cause" in explained
    assert "the refund was declined" in explained


@in_a_loop
async def test_a_call_that_waits_is_in_the_inbox(sqlite_store, shop):
    async with proxied(sqlite_store, shop, tools=APPROVAL) as client:
        await refund(client, "A-17")
    caller = SimpleNamespace(store=sqlite_store, may=lambda permission: True)
    with asks_of(caller, waiting(sqlite_store)) as (connection, asks):
        [card] = cards(connection, sqlite_store.tenant, list(asks.open(REQUIRED)))
    assert (card.kind, "A-17" in card.arguments) == ("decision", True)
    assert card.why == "the policy asks for approval of this tool"
