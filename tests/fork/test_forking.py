"""What a fork's history holds, what becomes of its source, and that nothing counts twice."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import firstcause
from firstcause import Budget, Failed, Refused, Worker
from firstcause.adapter import Adapter, Invocation, take_run
from firstcause.api.local import forks
from tests.support.agents import Model, ServiceError
from tests.support.forking import Till, asks, refund


@pytest.fixture
def till(store):
    return Till(store)


def refusal(act, *args, **keywords):
    with pytest.raises(Refused) as caught:
        act(*args, **keywords)
    return caught.value


def test_the_model_is_sent_at_each_step_what_it_was_sent_then(till, store):
    till.start(asks("look"), refund(), "Paid.")
    sent = till.model.seen
    with store.resume("r", message="Mail me.") as run:
        run.compact("It was paid.", keep_steps=1)
    till.resume("r", asks("mail", text="Paid."))
    for step, messages in enumerate([*sent, *till.model.seen]):
        fork = store.fork("r", before_step=step)
        assert store.transcript(fork.run_id)["messages"] == messages
        assert [(due.action, due.step) for due in store.state(fork.run_id).next] == [("call_model", step)]
    assert "steps 0 to 4" in refusal(store.fork, "r", 5).detail
    assert store.verify().ok


def test_a_new_system_prompt_takes_the_place_of_the_old_also_in_a_fork_of_the_fork(till, store):
    till.start(*(asks("look") for _ in range(12)))
    store.fork("r", 11, "f", system="Be brief.")
    till.resume("f")
    store.fork("f", 0, "g")
    for messages in (
        till.model.seen[0],
        store.transcript("f", last_steps=1)["messages"],
        store.transcript("g")["messages"],
    ):
        assert messages[0] == {"role": "system", "content": "Be brief."}
        assert "Be kind." not in str(messages)


@pytest.mark.parametrize("begun_by", ["the integration", "send"])
def test_an_integration_of_any_name_refuses_a_prompt_unless_it_sends_the_logs(store, begun_by):
    for run_id, has_own in (("own", True), ("logs", False)):
        adapter = Adapter(store)
        if not has_own:
            adapter.sends_own_instructions = False
        if begun_by == "send":
            store.send(run_id, "Hello.", agent="tiny", message_id="m1")
        take_run(adapter, run_id, Invocation(agent="tiny", message="Hello.", message_id="m1")).let_go()
    assert "own instructions" in refusal(store.fork, "own", system="Be brief.").detail
    assert store.fork("logs", system="Be brief.").forked_from == "logs"


def test_the_source_is_closed_for_good_and_each_refusal_names_the_fork(store):
    till = Till(store, refund={"needs_approval": True})
    waiting = till.start(refund(), agent="till")
    store.fork("r", 0, "f")
    child = {"type": "run.started", "data": {"parent": {"run_id": "r"}}}
    for refused in (
        refusal(store.resume, "r"),
        refusal(store.start_or_resume, "r", message="Hello.", message_id="m2"),
        refusal(store.reopen, "r"),
        refusal(store.cancel, "r"),
        refusal(store.send, "r", "Hello."),
        refusal(
            store.append, "r", [{"type": "message.added", "data": {"role": "user", "content": "Hello."}}]
        ),
        refusal(store.append, "r", [{"type": "model.requested"}]),
        refusal(store.append, "child", [child]),
        refusal(till.approve, "r", waiting),
    ):
        assert (refused.code, refused.data["forked_to"]) == ("not_resumable", "f")
    state = store.state("r")
    assert (state.status, state.stop_reason, state.next, state.needs_person) == (
        "cancelled",
        "forked",
        [],
        False,
    )
    assert [run.run_id for run in store.runs(ready=True)] == ["f"]
    assert list(store.runs(needs_person=True)) == []


def test_what_cannot_be_forked_is_refused_and_stays_as_it_was(till, store):
    till.below = [[]]
    till.start(asks("delegate", task="Look."))
    [child] = store.runs(parent_id="r")
    store.observe("seen", [{"type": "run.started", "data": {"mode": "observed"}}])
    store.append("proxy", [{"type": "run.started", "data": {"for_workers": False}}])
    till.start(run_id="gone")
    store.erase("gone", reason="asked")
    before = [(run.run_id, run.seq) for run in store.runs()]
    assert "no conversation" in refusal(store.fork, "proxy").detail
    assert "fork r" in refusal(store.fork, child.run_id).detail
    assert [refusal(store.fork, name).code for name in ("seen", "gone")] == ["not_resumable"] * 2
    assert refusal(store.fork, "none").code == "not_found"
    assert refusal(store.fork, "r", new_id="seen").code == "id_conflict"
    assert {refusal(store.fork, "r", step).code for step in (-1, 9, "1", True)} == {"invalid_request"}
    assert [(run.run_id, run.seq) for run in store.runs()] == before
    with store.resume(child.run_id, message="More."):
        assert refusal(store.fork, "r").code == "run_held"


def test_a_request_that_is_sent_again_finds_its_fork(till, store):
    till.start(refund())
    fork = store.fork("r", 0, "f")
    with store.resume("f"):
        assert store.fork("r", 0, "f") == fork
        assert refusal(store.fork, "r", 1, "f").code == "id_conflict"
        assert refusal(store.fork, "r", 0, "g").code == "run_held"


def test_forks_that_race_have_one_winner(till, store, db):
    till.start(refund())

    def fork(_):
        with firstcause.open(db) as own:
            try:
                return own.fork("r", 0).run_id
            except Refused as refused:
                return refused.data["forked_to"]

    with ThreadPoolExecutor(4) as threads:
        [winner] = set(threads.map(fork, range(4)))
    assert [run.run_id for run in store.runs()] == ["r", winner]


def test_a_crash_in_the_middle_leaves_no_fork_and_the_source_open(till, store, monkeypatch, backend):
    if backend == "http":
        pytest.skip("the crash is in this process")
    till.start(*(asks("look") for _ in range(60)), refund())
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(forks, "_close", lambda *_: 1 / 0)
        store.fork("r", 60, "f")
    assert [(run.run_id, run.forked_to) for run in store.runs()] == [("r", None)]
    store.fork("r", 60, "f")
    assert (till.resume("f", refund()), len(till.made), store.verify().ok) == ("done", 1, True)


def test_a_worker_takes_the_fork_and_answers_the_messages_that_still_waited(till, store):
    worker, model = Worker(store), Model(refund(), "Paid.", refund(), "Paid at last.", "Goodbye.")
    worker.agent("till", tools=till.tools, system="Be kind.")(lambda run: run.loop(model))
    store.send("r", "Refund A.", agent="till")
    worker.run(until_idle=True)
    store.send("r", "Thanks.")
    store.fork("r", 0, "f")
    worker.run(until_idle=True)
    assert (store.wait("f", timeout=0).output, till.made) == ("Goodbye.", [("A", 5)])
    assert [each["content"] for each in model.seen[-1] if each["role"] == "user"] == ["Refund A.", "Thanks."]
    assert store.wait("r", timeout=0).output == "Paid."


def test_a_fork_has_the_labels_the_limits_and_the_newest_guards_of_its_source(till, store):
    deadline = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    till.start(asks("look"), labels={"team": "a"}, budget=Budget(steps=2), deadline=deadline)
    store.label("r", {"order": "A"})
    store.resume("r", tools=Till(store, refund={"needs_approval": True}).tools, message="More.").close()
    store.fork("r", 1, "f")
    state = store.state("f")
    assert (state.budget.steps, state.deadline, state.usage.total_tokens) == (2, deadline, 0)
    assert [run.run_id for run in store.runs(labels={"team": "a", "order": "A"})] == ["r", "f"]
    assert till.resume("f", asks("look"), refund()).action == "await_decision"


def test_nothing_that_was_copied_or_inherited_counts_twice(till, store):
    with pytest.raises(Failed):
        till.start(asks("mail", text="zebra"), refund(), ServiceError(401))
    till.resume("r", refund("B"))

    def counts():
        return (
            [len(list(store.events(type=kind))) for kind in ("tool.started", "tool.succeeded", "run.failed")],
            len(list(store.events(tool="mail"))),
            len(list(store.export(format="csv", type="tool.succeeded"))),
            sum(event.type == "tool.succeeded" for event in store.events()),
            sum(
                event.type == "tool.succeeded"
                for event in store.events(since=datetime(2020, 1, 1, tzinfo=UTC))
            ),
            sum(event.type == "run.failed" for event in store.tail(follow=False)),
            [(hit.run_id, hit.seq) for text in ("zebra", "receipt-3") for hit in store.search(text)],
            [run.run_id for run in store.runs(tool="mail")],
            [run.run_id for run in store.runs(category=store.causes("r").errors[0].category)],
            [(group.runs, group.recovered_runs) for group in store.first_causes()],
        )

    before, [used] = counts(), store.usage()
    store.fork("r", 2, "f")
    assert store.usage() == [used]
    till.resume("f", refund("B"))
    assert counts() == before
    assert (store.usage()[0].input_tokens, store.run_usage("f").total.input_tokens) == (
        used.input_tokens + 10,
        10,
    )
    assert (store.causes("f").errors, store.run("f").errors) == ([], 0)
    assert [run.run_id for run in store.runs(tool="refund")] == ["r", "f"]
    store.rebuild()
    assert (counts(), store.verify().ok) == (before, True)


def test_a_fork_verifies_and_inherits_alone_in_another_store(sqlite_store, tmp_path):
    Till(sqlite_store).start(asks("look"), refund())
    sqlite_store.fork("r", 1, "f", system="Be brief.")
    export = tmp_path / "fork.jsonl"
    export.write_text("".join(sqlite_store.export("f")))
    assert firstcause.verify_export(export).ok
    with firstcause.open(tmp_path / "other.db") as other:
        other.restore(export.read_text().splitlines())
        assert refusal(other.fork, "f").code == "not_resumable"
        other.adopt("f", reason="moved")
        till = Till(other)
        assert (till.resume("f", refund()), till.made, other.verify().ok) == ("done", [], True)


def test_erasing_a_run_reaches_its_forks_or_erases_nothing(till, store):
    till.below = [[refund("zebra")]]
    till.start(asks("delegate", task="Pay."), message="I am a zebra.")
    store.fork("r", 1, "f")
    assert "its fork f has a copy" in refusal(store.erase, "r", reason="asked").detail
    till.resume("f")
    store.fork("r", 0, "g")
    till.resume("g")
    for held, named in (("g", "r"), ("r", "g")):
        store.hold(held, reason="a case")
        assert refusal(store.erase, named, reason="asked").data["why"] == "legal_hold"
        store.hold(held, reason="closed", lift=True)
    assert len(store.erase("r", reason="asked").erased) == 4
    assert ("zebra" in "".join(store.export()), store.verify().ok) == (False, True)


def test_erasing_a_fork_leaves_its_source_which_cannot_be_forked_blindly(till, store):
    till.start(asks("look"))
    store.fork("r", 0, "f")
    till.resume("f", refund())
    assert [run.run_id for run in store.erase("f", reason="asked").erased] == ["f"]
    assert store.transcript("r")["messages"][1]["content"] == "Refund A."
    assert "could repeat its writes" in refusal(store.fork, "r", 0).detail


def test_a_run_is_not_erased_for_its_age_while_its_fork_is_young(till, store):
    till.start()
    store.fork("r", 0, "f")
    then = datetime.now(UTC)
    till.resume("f")
    assert store.erase(before=then, reason="old").erased == []
    assert len(store.erase(before=datetime.now(UTC), reason="old").erased) == 2


def test_an_async_store_forks(till, db):
    till.start(asks("look"))

    async def fork():
        async with await firstcause.open_async(db) as store:
            return await store.fork("r", new_id="f")

    assert asyncio.run(fork()).model_dump() == {"run_id": "f", "forked_from": "r", "before_step": 1}


def test_children_that_start_at_once_and_wake_their_parent_do_not_deadlock(till, store):
    asked = asks("delegate", task="Pay.")
    [call] = asked.tool_calls
    till.declared = {"delegate": {"needs_approval": True}}
    till.start(asked)
    parent = {"run_id": "r", "step": 0, "tool_call_id": call["id"]}
    opening = [
        {"type": "run.started", "data": {"parent": parent}},
        {"type": "message.added", "data": {"role": "user", "content": "Pay."}},
    ]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: store.append(f"child-{number}", opening), range(8)))
    assert [run.seq for run in store.runs(parent_id="r")] == [2] * 8
