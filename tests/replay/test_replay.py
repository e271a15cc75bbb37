import asyncio
import json
import socket
import sqlite3
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from pydantic import BaseModel

import firstcause
from firstcause import Budget, Cancelled, NotApplied, Paused, Policy, Reply, Tool, Worker, replay
from tests.support import cli, clients
from tests.support.agents import Bank, Model, ServiceError, call, time_out
from tests.support.providers import Turn, provider
from tests.support.story import refusal, run_started

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"
SYSTEM = "You pay."


@pytest.fixture
def runs(tmp_path):
    with firstcause.open(tmp_path / "runs.db", policy=Policy(backoff_s=0.001)) as opened:
        yield opened


def never(**_):
    pytest.fail("the model was asked")


def looping(model, /, **params):
    return lambda run: run.loop(model, **{"model": "m1", **params})


def by_hand(model):
    def handler(run):
        while run.run_tools():
            run.ask(model, model="m1")

    return handler


def serve(store, handler, *messages, **options):
    worker = Worker(store)
    worker.add("shop", handler, **{"system": SYSTEM, **options})
    for message in messages:
        store.send("r", message, agent="shop")
    worker.run(until_idle=True)
    return worker


def paid(store, **declared):
    """A run that pays once."""
    bank = Bank()
    serve(store, looping(Model([call()])), "Pay.", tools=[bank.tool(**declared)])
    return bank


def assert_matches(store, tools=(), handler=None, **options):
    result = replay(store, "r", handler or looping(never), tools=tools, **options)
    assert result.matches, str(result)
    return result


def divergence(store, handler=None, **options):
    result = replay(store, "r", handler or looping(never), **options)
    assert not result
    return result.divergence


def test_a_chat_matches_from_any_store_and_its_export_and_nothing_is_run_or_stored(store, tmp_path):
    bank, heard = Bank(), []
    model = Model([call()], "Paid.", "You are welcome.")
    worker = serve(store, looping(model), "Pay.", "Thanks.", tools=[bank.tool()], on_event=heard.append)
    before = list(store.events()), len(heard)
    file = tmp_path / "run.jsonl"
    file.write_text("".join(store.export("r")))
    for source in (store, file):
        result = replay(source, "r", worker)
        assert (result.divergence, result.requests, result.attempts) == (None, 3, 1)
        assert result.output == result.recorded_output == "You are welcome."
    assert (list(store.events()), len(heard)) == before
    assert (len(bank.attempts), len(model.seen)) == (1, 3)


def test_every_kind_of_handler_matches(runs):
    async def awaiting(run):
        return await run.loop(never, model="m1")

    async def within_a_loop():
        store = firstcause.AsyncStore(runs)
        return [
            await firstcause.replay_async(store, "r", awaiting, tools=tools),
            replay(store, "r", awaiting, tools=tools),
        ]

    tools = [paid(runs).tool()]
    assert_matches(runs, tools, by_hand(never))
    assert_matches(runs, tools, awaiting)
    assert [each.output for each in asyncio.run(within_a_loop()) if each.matches] == ["done", "done"]


def test_each_change_to_a_request_is_named_with_both_sides(runs):
    def hinting(run):
        run.say(f"Use {KEY}")
        return run.loop(never, model="m1")

    bank = paid(runs)
    tools = [bank.tool()]
    found = [
        divergence(runs, tools=tools, system="You refuse."),
        divergence(runs, tools=[bank.tool(description="Pays.")]),
        divergence(runs),
        divergence(runs, looping(never, model="m2"), tools=tools),
        divergence(runs, looping(never, temperature=1), tools=tools),
        divergence(runs, hinting, tools=tools),
        divergence(runs, looping(never, last_steps=0), tools=tools),
        divergence(runs, tools=[bank.tool(max_result_chars=3)]),
    ]
    kinds = ["system", "tools", "tools", "model", "parameters", "history", "history", "history"]
    assert [(each.kind, each.step) for each in found] == list(zip(kinds, [0] * 6 + [1, 1], strict=True))
    assert (found[0].recorded, found[0].replayed) == (SYSTEM, "You refuse.")
    assert found[2].detail == "the tool pay is gone"
    assert (found[4].recorded, found[4].replayed) == (None, {"temperature": 1})
    assert found[5].replayed == {"role": "user", "content": "Use [redacted]"}


def test_a_long_difference_is_shown_where_it_begins(runs):
    serve(runs, looping(Model()), "Hi.", system="word " * 500 + "always")
    shown = str(divergence(runs, system="word " * 500 + "never"))
    assert ('always"' in shown, 'never"' in shown, len(shown) < 400) == (True, True, True)


def test_code_that_calls_or_ends_otherwise_diverges(runs):
    def paying_more(run):
        run.ask(never, model="m1")
        run.guard("c1", never, name="pay", arguments={"cents": 500})

    def with_another_output(run):
        by_hand(never)(run)
        return "other"

    def asking_again(run):
        by_hand(never)(run)
        run.ask(never, model="m1")

    def breaking(run):
        raise ValueError(f"no {KEY}")

    tools = [paid(runs).tool()]
    more = divergence(runs, paying_more, tools=tools)
    assert (more.kind, more.recorded["arguments"], more.replayed["arguments"]) == (
        "call",
        {"cents": 5},
        {"cents": 500},
    )
    assert (
        divergence(runs, lambda run: run.ask(never, model="m1"), tools=tools).detail
        == "pay is no longer called"
    )
    assert divergence(runs, with_another_output, tools=tools).replayed["output"] == "other"
    assert divergence(runs, asking_again, tools=tools).detail == "the code asks the model again"
    assert divergence(runs, breaking, tools=tools).replayed == {
        "raised": "ValueError",
        "message": "no [redacted]",
    }


@pytest.mark.parametrize(
    "decision",
    [
        {"decision": "approve"},
        {"decision": "approve", "arguments": {"cents": 3}},
        {"decision": "reject", "reason": "too much"},
        {"decision": "supply", "result": "by hand"},
        None,
    ],
)
def test_decisions_are_given_again_and_a_dropped_approval_diverges(runs, decision):
    bank, handler = Bank(), looping(Model([call()]))
    tools = [bank.tool(needs_approval=True, approval_timeout=timedelta(days=1))]
    serve(runs, handler, "Pay.", tools=tools)
    if decision:
        runs.decide("r", "c1", "approve", actor="bo")
        runs.withdraw("r", "c1")
        runs.decide("r", "c1", actor="ana", **decision)
        serve(runs, handler, tools=tools)
    attempts = len(bank.attempts)
    assert assert_matches(runs, tools).output == (decision and "done")
    assert replay(runs, "r", looping(Model([call("x")])), tools=tools, live=True).matches
    assert divergence(runs, tools=[bank.tool()]).kind == "approval"
    assert len(bank.attempts) == attempts


def test_a_new_approval_diverges(runs):
    found = divergence(runs, tools=[paid(runs).tool(needs_approval=True)])
    assert (found.kind, found.step, found.replayed["waits"]) == ("approval", 0, True)


def test_a_repeated_write_waits_as_it_did(runs):
    tools, handler = [Bank().tool()], looping(Model([call()], [call("c2")]))
    serve(runs, handler, "Pay.", tools=tools)
    runs.decide("r", "c2", "approve")
    serve(runs, handler, tools=tools)
    assert assert_matches(runs, tools).attempts == 2


def test_failures_retries_and_receipts_are_played_with_no_wait(runs, monkeypatch):
    not_applied = NotApplied()
    not_applied.__cause__ = ServiceError(503)
    bank = Bank(not_applied, time_out, ServiceError(402, "no funds"))
    model = Model(ServiceError(429), [call(cents="five")], [call("c2")], [call("c3", cents=6)])
    tools = [bank.tool(on_error="return-to-model")]
    serve(runs, looping(model), "Pay.", tools=tools)
    assert [each.data["outcome"] for each in runs.events("r", type="receipt.checked")][:1] == ["applied"]
    monkeypatch.setattr(firstcause.recorder.steps, "Wait", None)
    assert assert_matches(runs, tools, policy=Policy(backoff_s=30)).attempts == len(bank.attempts) == 3
    assert "receipt" in divergence(runs, tools=[bank.tool(receipt=None, on_error="return-to-model")]).detail
    assert divergence(runs, tools=[bank.tool()]).replayed["status"] == "failed"


def test_a_persons_receipt_and_a_failed_run_that_was_reopened(runs):
    tools = [Bank(time_out).tool(receipt=None)]
    handler = looping(Model([call()], ServiceError(401)))
    serve(runs, handler, "Pay.", tools=tools)
    runs.receipt("r", "c1", "applied", actor="ana")
    serve(runs, handler, tools=tools)
    assert runs.run("r").status == "failed"
    assert_matches(runs, tools)
    runs.reopen("r")
    serve(runs, handler, tools=tools)
    assert assert_matches(runs, tools).output == "done"


def test_a_write_that_a_crash_cut_off(runs):
    bank, model = Bank(), Model([call()])
    tools = [bank.tool()]
    with runs.start("r", tools=tools, message="Pay.") as run:
        run.ask(model, model="m1")
        [started] = run.append({"type": "tool.started", "tool_call_id": "c1"})
        bank.paid.append(started.facts["operation_id"])
    assert_matches(runs, tools)
    with runs.resume("r", tools=tools) as run:
        looping(model)(run)
    assert assert_matches(runs, tools).output == "done"


@pytest.mark.parametrize("stop", ["cancel", "interrupt"])
def test_a_cancellation_and_the_next_message(runs, stop):
    def wait():
        if stop == "cancel":
            runs.cancel("r")
        elif runs.run("r").epoch == 1:
            raise KeyboardInterrupt

    tools, handler = (
        [Tool(wait, effect="read"), Bank().tool()],
        looping(Model([call(name="wait"), call("c2")])),
    )
    with pytest.raises((Cancelled, KeyboardInterrupt)), runs.start("r", tools=tools, message="Pay.") as run:
        handler(run)
    with runs.resume("r", tools=tools, message="Never mind.") as run:
        handler(run)
    assert assert_matches(runs, tools).output == "done"


def test_a_budget_that_halted_the_run(runs):
    options = {"tools": [Bank().tool()], "budget": Budget(steps=1)}
    handler = looping(Model([call()]))
    serve(runs, handler, "Pay.", **options)
    runs.reopen("r")
    assert assert_matches(runs, None, serve(runs, handler, **options)).output == "done"


def test_parallel_calls(runs):
    tools = [Bank().tool()]
    serve(
        runs,
        looping(Model([call(f"c{n}", cents=n) for n in range(1, 6)]), parallel=True),
        "Pay.",
        tools=tools,
    )
    assert assert_matches(runs, tools, looping(never, parallel=True)).attempts == 5


def test_a_chat_by_hand_matches_with_or_without_its_own_messages(runs):
    def chatting(model):
        def handler(run):
            for text in ("One.", "Two."):
                run.say(text)
                by_hand(model)(run)

        return handler

    with runs.start("r", system=SYSTEM) as run:
        chatting(Model())(run)
    assert assert_matches(runs, handler=chatting(never)).requests == 2
    assert assert_matches(runs, handler=by_hand(never)).requests == 2


def test_an_output_schema_judges_the_recorded_answers(runs):
    class Total(BaseModel):
        cents: int

    got = []
    serve(runs, looping(Model("five", '{"cents": 5}'), output=Total), "How much?")
    assert_matches(runs, handler=lambda run: got.append(run.loop(never, model="m1", output=Total)))
    assert got == [Total(cents=5)]
    assert divergence(runs).replayed == {"status": "completed", "output": "five"}


def test_a_summary_comes_from_the_record(runs):
    tools = [Bank().tool()]
    too_long = Reply(error={"code": "context_length_exceeded"})
    model = Model([call()], [call("c2", cents=6)], too_long)
    serve(runs, looping(model, summarize=lambda history: "It paid."), "Pay.", tools=tools)
    assert len(list(runs.events("r", type="history.compacted"))) == 1
    assert_matches(runs, tools, looping(never, summarize=lambda history: never()))
    assert divergence(runs, tools=tools).kind == "ending"


def test_a_parent_and_its_child_are_replayed_each_by_itself(runs):
    bank, model = Bank(), Model([call()], "Paid.")
    inner = [bank.tool(needs_approval=True)]

    def research():
        with firstcause.current_call().child(message="Pay.", tools=inner) as child:
            return looping(model)(child)

    tools, handler = [Tool(research, effect="idempotent_write")], looping(Model([call(name="research")]))
    serve(runs, handler, "Go.", tools=tools)
    [child] = runs.runs(parent_id="r")
    runs.decide(child.run_id, "c1", "approve")
    serve(runs, handler, tools=tools)
    assert assert_matches(runs, tools).output == "done"
    assert replay(runs, child.run_id, looping(never), tools=inner).output == "Paid."
    assert len(bank.attempts) == 1


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_an_sdks_stream_is_answered_without_a_request(runs, sdk):
    tools, heard = [Bank().tool()], []
    with provider() as server:
        server.turns += [Turn(status=529), Turn(arguments='{"cents": 5}'), Turn("It is paid.")]
        if sdk == "openai":
            create, params = clients.openai_client(server.url).responses.create, {"stream": True}
        else:
            create, params = clients.anthropic_client(server.url).messages.stream, {"max_tokens": 9}
        worker = serve(runs, looping(create, on_text=heard.append, **params), "Pay.", tools=tools)
        heard.clear()
        assert_matches(runs, None, worker)
        assert (heard, len(server.requests)) == (["It is paid."], 3)
    assert divergence(runs, looping(create, **params), tools=tools, system="Other.").kind == "system"


def test_the_code_reaches_no_real_store_tool_or_network(store):
    bank = paid(store)
    before = list(store.events())

    def on_its_own_thread(run):
        def starting():
            with suppress(firstcause.Refused), run.store.start("other", tools=[bank.tool()]) as other:
                other.loop(Model([call()]))

        thread = threading.Thread(target=starting)
        thread.start()
        thread.join()

    async def labelling(run):
        await firstcause.AsyncStore(store).label("r", {"a": "b"})

    with socket.create_server(("127.0.0.1", 0)) as server:
        for handler, words in (
            (lambda run: store.label("r", {"a": "b"}), "use run.store"),
            (labelling, "use run.store"),
            (lambda run: store.start("other"), "use run.store"),
            (lambda run: run.tools["pay"].function(5, "op"), "cannot run a tool"),
            (lambda run: run.tools["pay"].receipt.find("op"), "cannot run a tool"),
            (lambda run: socket.create_connection(server.getsockname()), "cannot use the network"),
        ):
            assert words in divergence(store, handler, tools=[bank.tool()]).replayed["message"]
        socket.create_connection(server.getsockname()).close()
    assert "opens another run" in refusal(replay, store, "r", on_its_own_thread).detail
    assert "asks the model itself" in refusal(replay, store, "r", lambda run: run.model_requested()).detail
    assert (list(store.events()), len(bank.attempts)) == (before, 1)


def test_a_live_model_is_answered_from_the_record_until_it_makes_another_call(runs):
    def live(*answers, **params):
        model = Model(*answers)
        return replay(runs, "r", looping(model, **params), tools=tools, system="New.", live=True), model

    bank = Bank()
    tools = [bank.tool(), Tool(lambda: 7, name="look", effect="read")]
    serve(runs, looping(Model([call(name="look")], [call("c2")], "Paid.")), "Pay.", "Thanks.", tools=tools)
    result, model = live([call("a")], [call("b", "look")], [call("c", "look")], "Sent.", "Bye.")
    assert (result.matches, result.output, result.recorded_output) == (True, "Bye.", "done")
    assert (model.seen[0][0]["content"], [json.loads(each) for each in model.results]) == (
        "New.",
        [{"paid": 5}, 7, 7],
    )
    result, model = live([call(cents=500)])
    assert (result.divergence.recorded["arguments"], len(model.seen)) == ({"cents": 5}, 1)
    assert live([call()], [call("c2")])[0].divergence.step == 1
    assert live("No.")[0].divergence.detail == "the recorded write pay is not made"
    assert "MCP server" in refusal(live, tools=[{"type": "mcp", "server_label": "bank"}]).detail
    assert len(bank.attempts) == 1


def test_what_cannot_be_replayed_is_refused_with_the_cause(runs, tmp_path):
    def cause(source, run_id="r", handler=never):
        return refusal(replay, source, run_id, handler).detail

    serve(runs, looping(Model()), f"Use {KEY}")
    runs.observe("seen", [run_started(mode="observed")])
    file = tmp_path / "run.jsonl"
    file.write_text("".join(runs.export("r")).replace("done", "gone"))
    assert "is damaged" in cause(file)
    assert "no export that holds run other" in cause(file, "other")
    file.write_text("".join(runs.export("r", withhold_credentials=True)))
    assert "withholds" in cause(file)
    assert cause(runs, "other") == "there is no run other"
    assert "imported or traced" in cause(runs, "seen")
    assert "belongs to shop" in cause(runs, handler=Worker(runs))
    runs.erase("r", reason="asked")
    file.write_text("".join(runs.export("r")))
    assert cause(runs) == cause(file) == "run r was erased, so nothing is left to replay"


def test_the_command_exits_1_at_a_divergence(runs, tmp_path, monkeypatch):
    serve(runs, looping(Model()), "Hi.")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "replayed_shop.py").write_text(
        f"import firstcause\nstore = firstcause.open({runs.database.name!r})\n"
        "old, new = firstcause.Worker(store), firstcause.Worker(store)\n"
        f"old.add('shop', lambda run: run.loop(print, model='m1'), system={SYSTEM!r})\n"
        "new.add('shop', lambda run: run.loop(print, model='m1'))\n"
    )
    same, other = (cli.run("replay", "r", f"replayed_shop:{name}") for name in ("old", "new"))
    assert (same.status, same.out) == (0, "Matches: 1 request and 0 tool attempts\n")
    assert (other.status, other.out.splitlines()[0]) == (1, "Diverges at step 0: the system prompt differs")
    [shown] = cli.run("replay", "r", "replayed_shop:new", "--json").values
    assert (shown["matches"], shown["divergence"]["recorded"]) == (False, SYSTEM)


def test_a_fork_is_compared_with_the_tools_that_it_had_and_not_its_sources(runs):
    bank = Bank()
    before = [bank.tool(description="Pays."), Tool(lambda: 7, name="look", effect="read")]
    after = [bank.tool(description="Pays whole cents.")]
    runs.start("source", tools=before, system=SYSTEM, message="Pay.").loop(Model("No."), model="m1")
    runs.fork("source", before_step=0, new_id="r")
    for _ in range(2):
        runs.resume("r", tools=after).close()
    runs.resume("r", tools=after).loop(Model([call()]), model="m1")
    assert [len(each.data["tools"]) for each in runs.events("r", type="run.resumed")] == [1, 0, 0]
    assert_matches(runs, after)
    assert divergence(runs, looping(never), tools=before).kind == "tools"


@pytest.mark.parametrize("needs_approval", [False, True])
def test_a_fork_is_replayed_and_compared_with_its_inherited_writes(runs, needs_approval):
    def work(run_id, model, name):
        for _ in range(2):
            with (
                suppress(Paused),
                runs.start_or_resume(run_id, tools=tools, system=SYSTEM, message="Pay.") as run,
            ):
                run.loop(model, model=name)
            for due in runs.state(run_id).next:
                runs.decide(run_id, due.tool_call_id, "approve")

    bank, look = Bank(), call("c0", "look")
    tools = [bank.tool(needs_approval=needs_approval), Tool(lambda: 7, name="look", effect="read")]
    work("source", Model([look], [call()]), "old")
    runs.fork("source", before_step=1, new_id="r", system="Pay twice.")
    work("r", Model([call("c2")], [call("c3", cents=6)]), "m1")
    assert (len(bank.attempts), runs.run("r").status) == (2, "completed")
    assert assert_matches(runs, tools).attempts == 2
    assert divergence(runs, looping(never, model="old"), tools=tools).step == 1
    assert_matches(runs, tools, looping(Model([call("a")], [call("b", cents=6)])), live=True)
    diff = runs.diff("r", "source")
    assert [pair.relation for pair in diff.pairs] == ["same", "same", "only_run"]
    assert (diff.first_write.call.arguments, len(bank.attempts)) == ({"cents": 6}, 2)


def test_a_failure_is_told_from_another_by_its_class_or_else_its_code_and_reason(runs):
    def failing(error, **more):
        return lambda run: run.fail(error, **more)

    serve(runs, failing({"code": "fraud", "message": "at 9:00"}, stop_reason="checks"), "Pay.")
    assert_matches(runs, handler=failing({"code": "fraud", "message": "at 9:05"}, stop_reason="checks"))
    assert divergence(runs, failing({"code": "limit"}, stop_reason="checks")).replayed["code"] == "limit"
    assert divergence(runs, failing({"code": "fraud"})).recorded["stop_reason"] == "checks"
    assert divergence(runs, failing(KeyError())).replayed["exception"] == "builtins.KeyError"


def test_an_error_of_the_code_does_not_show_a_secret_argument_that_it_quotes(runs):
    def quoting(run):
        [asked] = run.ask(never, model="m1").tool_calls
        raise ValueError(f"{asked['arguments']['password']} is too short")

    tools = [Tool(lambda password: "ok", name="login", effect="read")]
    serve(runs, looping(Model([call(name="login", password="marmalade")])), "Log in.", tools=tools)
    result = replay(runs, "r", quoting, tools=tools)
    assert result.divergence.replayed["message"] == "[redacted] is too short"
    assert "marmalade" not in result.model_dump_json()


def test_a_run_that_nothing_has_worked_on_does_not_pass_for_a_match(runs):
    runs.send("r", "Pay.", agent="shop")
    assert "has done nothing yet" in refusal(replay, runs, "r", never).detail


def test_an_sqlite_that_is_too_old_for_a_replay_is_named(runs, monkeypatch):
    paid(runs)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 35, 5))
    assert "a replay needs 3.36" in refusal(replay, runs, "r", never).detail


def test_other_tasks_keep_their_store_tools_and_network_while_replays_run(runs):
    async def waiting(run):
        await began.wait()
        await worked.wait()
        return await run.loop(never, model="m1")

    async def working():
        await began.wait()
        try:
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname()).close()
            async with store.start("other", tools=tools, message="Pay.") as run:
                await run.loop(Model([call()]), model="m1")
        finally:
            worked.set()

    async def together():
        replays = [firstcause.replay_async(store, "r", waiting, tools=tools) for _ in range(2)]
        return await asyncio.wait_for(asyncio.gather(*replays, working()), 60)

    bank, began, worked = paid(runs), asyncio.Barrier(3), asyncio.Event()
    store, tools = firstcause.AsyncStore(runs), [bank.tool()]
    assert [each.matches for each in asyncio.run(together())[:2]] == [True, True]
    assert (len(bank.attempts), runs.run("other").status) == (2, "completed")


@pytest.mark.parametrize("role", ["auditor", "approver", "writer", "admin"])
def test_only_a_role_that_may_read_exact_content_replays_and_none_is_shown_a_secret(shared_service, role):
    def opened(name):
        return firstcause.open(shared_service.url, token=shared_service.token(name, f"replay-{role}"))

    tools = [Tool(lambda api_key: "ok", name="login", effect="read")]
    with opened("admin") as admin, opened(role) as store:
        serve(admin, looping(Model([call(name="login", api_key=KEY)])), "Log in.", tools=tools)
        assert store.diff("r", "r").pairs[0].call.arguments == {"api_key": "[redacted]"}
        if role in ("writer", "admin"):
            found = divergence(store, lambda run: run.ask(never, model="m1"), tools=tools)
            assert found.recorded["arguments"] == {"api_key": "[redacted]"}
        else:
            assert refusal(replay, store, "r", never).code == "forbidden"


def test_a_live_model_that_fails_otherwise_does_not_match_a_failed_run(runs):
    tools = [Bank(ServiceError(402)).tool(receipt=None)]
    serve(runs, looping(Model([call()])), "Pay.", tools=tools)
    assert runs.run("r").status == "failed"
    assert_matches(runs, tools, looping(Model([call()])), live=True)
    found = divergence(runs, looping(Model(Reply(error={"code": "invalid_api_key"}))), tools=tools, live=True)
    assert (found.kind, found.replayed["code"]) == ("ending", "invalid_api_key")
