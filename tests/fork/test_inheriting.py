"""What a fork does about the writes that earlier runs of its family have made."""

from contextlib import suppress

import pytest

import firstcause
from firstcause import Failed, Paused, Policy, Refused, Reply, Tool
from firstcause.api.local import inheriting
from tests.support import tampering
from tests.support.agents import Model, ServiceError
from tests.support.forking import Till, asks, refund
from tests.support.story import called, refusal, run_started, said, started, succeeded


@pytest.fixture
def till(store):
    return Till(store)


def test_an_equal_write_gets_the_recorded_result_and_does_not_run(till, store):
    till.start(asks("look"), refund())
    fork = store.fork("r", before_step=1)
    again = refund()
    assert till.resume(fork.run_id, again) == "done"
    assert (till.made, till.model.results) == ([("A", 5)], ["looked", "receipt-1"])
    call = store.call(fork.run_id, again.tool_calls[0]["id"])
    assert (call.settled, call.attempts, call.inherited.run_id, call.inherited.step) == (
        "succeeded",
        0,
        "r",
        1,
    )
    assert store.verify().ok


@pytest.mark.parametrize(
    ("declared", "first", "second"),
    [
        ({}, {}, {"currency": "EUR"}),
        ({}, {"currency": "EUR"}, {}),
        ({"needs_approval": lambda arguments: "currency" in arguments}, {}, {"currency": "EUR"}),
        ({"key": ["order"]}, {}, {"cents": 7}),
        ({"effect": "idempotent_write"}, {}, {}),
    ],
)
def test_equal_means_what_it_means_within_a_run(store, declared, first, second):
    till = Till(store, refund=declared)
    till.start(refund(**first))
    store.fork("r", 0, "f")
    assert (till.resume("f", refund(**second)), till.made) == ("done", [("A", 5)])


def test_a_write_that_is_equal_only_as_its_function_gets_it_is_answered_as_it_starts(till, store):
    till.start(refund())
    store.fork("r", 0, "f")
    with store.resume("f") as run:
        received = {"order": "A", "cents": 5}
        result = run.guard("own", till.refund, name="refund", arguments={"order": "a"}, received=received)
        assert (result, till.made) == ("receipt-1", [("A", 5)])
    assert store.transcript("f")["messages"][-1]["content"] == "receipt-1"


def test_the_known_writes_are_not_read_again_for_each_call_that_inherits(sqlite_store, monkeypatch):
    store, made, reads = sqlite_store, [], []

    def pay_all(run):
        for order in range(12):
            run.guard(f"c{order}", made.append, name="pay", arguments={"order": order})

    with store.start("r", tools=[Tool(name="pay", writes="add")], message="Go.") as run:
        pay_all(run)
    store.fork("r", 0, "f")
    read = inheriting.Inheritance
    monkeypatch.setattr(inheriting, "Inheritance", lambda fork_id: reads.append(fork_id) or read(fork_id))
    with store.resume("f") as run:
        pay_all(run)
    assert len(made) == len(list(store.events("f", type="write.inherited"))) == 12
    assert 1 <= len(reads) <= 2


def test_another_write_of_that_tool_waits_for_a_person_and_names_the_earlier_one(till, store):
    till.start(refund())
    store.fork("r", 0, "f")
    waiting = till.resume("f", asks("mail", text="Hello."), refund(cents=6))
    assert (waiting.earlier.run_id, waiting.earlier.why, till.made) == ("r", "other", [("A", 5), "Hello."])
    assert "run r" in waiting.repeats
    [known] = store.events("f", type="write.known")
    assert (known.seq, known.data["arguments"]) == (waiting.earlier.seq, {"order": "A", "cents": 5})
    till.approve("f", waiting)
    assert (till.resume("f"), till.made[2:], len(set(till.operation_ids))) == ("done", [("A", 6)], 3)


def test_a_write_before_the_fork_point_holds_up_no_other_and_is_not_made_again(till, store):
    till.start(refund(), asks("look"))
    store.fork("r", 1, "f")
    assert till.resume("f", refund(), refund("B")) == "done"
    assert (till.made, till.model.results) == ([("A", 5), ("B", 5)], ["receipt-1", "receipt-1", "receipt-2"])


def test_a_write_of_an_earlier_turn_may_be_meant_anew_so_a_person_is_asked_once(till, store):
    till.start(refund())
    till.resume("r", asks("look"), message="Once more.")
    store.fork("r", 2, "f")
    waiting = till.resume("f", refund())
    assert waiting.earlier.why == "same"
    till.approve("f", waiting)
    till.resume("f")
    assert (till.resume("f", refund(), message="And again."), len(till.made)) == ("done", 3)


def test_a_tool_is_free_again_in_the_turn_after_the_model_has_heard_of_all_its_writes(till, store):
    till.start(refund(), refund("B"))
    store.fork("r", 0, "f")
    till.resume("f", refund())
    waiting = till.resume("f", refund("B", 6), message="Now B.")
    store.decide("f", waiting.tool_call_id, "reject")
    till.resume("f", refund("B"))
    assert till.resume("f", refund("C"), message="Now C.") == "done"
    assert till.made == [("A", 5), ("B", 5), ("C", 5)]


def test_each_write_of_a_repeatable_tool_answers_one_call(store):
    till = Till(store, refund={"repeatable": True})
    till.start(refund(), refund())
    store.fork("r", 0, "f")
    waiting = till.resume("f", refund(), refund(), refund())
    assert (till.model.results, waiting.earlier.why, len(till.made)) == (
        ["receipt-1", "receipt-2"],
        "other",
        2,
    )


def plans(*names):
    return [asks("set_plan", plan=name) for name in names]


def shown(store, waiting):
    known = {each.seq: each for each in store.events(waiting.earlier.fork_id, type="write.known")}
    return [known[seq].data["arguments"]["plan"] for seq in waiting.earlier.known_seqs]


@pytest.mark.parametrize("effect", ["write", "idempotent_write"])
def test_a_value_that_was_set_again_since_waits_for_a_person_who_sees_both_writes(store, effect):
    till = Till(store, set_plan={"effect": effect})
    till.start(*plans("basic", "pro"))
    store.fork("r", 0, "f")
    waiting = till.resume("f", *plans("basic"))
    assert (waiting.earlier.why, shown(store, waiting)) == ("overtaken", ["basic", "pro"])
    till.approve("f", waiting)
    waiting = till.resume("f", *plans("pro"))
    assert (waiting.earlier.why, till.made) == ("overtaken", ["basic", "pro", "basic"])
    till.approve("f", waiting)
    assert (till.resume("f"), till.made[-1], len(set(till.operation_ids))) == ("done", "pro", 4)


def test_the_value_that_was_set_last_is_inherited(till, store):
    till.start(*plans("basic", "pro", "basic"))
    store.fork("r", 0, "f")
    assert (till.resume("f", *plans("basic")), till.model.results) == ("done", ["receipt-3"])
    assert len(till.made) == 3


def test_a_value_is_also_overtaken_by_a_write_that_the_history_shows(till, store):
    till.start(*plans("basic"))
    store.fork("r", 0, "f")
    till.approve("f", till.resume("f", *plans("pro")))
    till.resume("f")
    store.fork("f", 1, "g")
    assert shown(store, till.resume("g", *plans("basic"))) == ["basic", "pro"]


def gives_the_first_of_two(store, name, tools, later=None):
    """Whether a fork inherits a write after which its source made another."""
    made = []

    def write(run, call_id, tool, value):
        return run.guard(call_id, made.append, name=tool, arguments={"value": value})

    with store.start("r", tools=tools, message="Go.") as run:
        write(run, "c1", name, "A")
        write(run, "c2", later or name, "B")
    store.fork("r", 0, "f")
    with suppress(Paused), store.resume("f", tools=tools) as run:
        write(run, "c3", name, "A")
    call = store.call("f", "c3")
    assert len(made) == 2
    assert call.inherited or call.earlier.why == "overtaken"
    return bool(call.inherited)


@pytest.mark.parametrize("name", ["move_to", "choose_seat", "tarif_wechseln", "update_stock"])
@pytest.mark.parametrize("writes", [None, "overwrite", "add"])
def test_whatever_its_name_an_older_write_is_inherited_only_if_writes_add_up(sqlite_store, name, writes):
    tools = [Tool(name=name, writes=writes)]
    assert gives_the_first_of_two(sqlite_store, name, tools) == (writes == "add")


@pytest.mark.parametrize("undone_by", [None, ["cancel"], ["other"], []])
def test_a_write_that_another_tool_has_undone_is_not_inherited(store, undone_by):
    tools = [Tool(name="book", writes="add", undone_by=undone_by)]
    assert gives_the_first_of_two(store, "book", tools, later="cancel") == (undone_by in (["other"], []))


@pytest.mark.parametrize(
    ("older", "newer", "is_inherited"),
    [
        ("lights_on", "power_down", False),
        ("create_issue", "archive_project", False),
        ("charge_mode", "power_down", False),
        ("refund", "power_down", True),
        ("create_payment", "power_down", True),
        ("send_email", "power_down", True),
        ("charge_card", "void_transaction", False),
    ],
)
def test_only_a_payment_or_a_message_outlasts_an_unknown_write(sqlite_store, older, newer, is_inherited):
    assert gives_the_first_of_two(sqlite_store, older, [], later=newer) == is_inherited


def test_a_policy_can_declare_that_nothing_undoes_a_write(tmp_path):
    with firstcause.open(tmp_path / "runs.db", policy=Policy(undone_by={"*": []})) as store:
        assert gives_the_first_of_two(store, "book", [], later="cancel")


def book(run, call_id):
    arguments = {"seat": "window", "currency": "EUR", "api_key": "k-123456789"}
    return run.guard(call_id, lambda _: "Booked as BK-17, or QXZRTP.", name="book", arguments=arguments)


@pytest.mark.parametrize("by_the_fork", [False, True])
@pytest.mark.parametrize(
    ("tool", "arguments", "may_undo"),
    [
        ("stornieren", {"booking": "BK-17"}, True),
        ("stornieren", {"codes": ["QXZRTP"]}, True),
        ("give_up", {"seat": "window"}, True),
        ("http", {"method": "DELETE", "path": "/bookings/BK-17"}, True),
        ("shell", {"command": "bookings rm BK-17"}, True),
        ("start_over", {}, True),
        ("cancelTrip", {"trip": "one that a read has found"}, True),
        ("update_email", {"booking": "BK-17"}, True),
        ("send_email", {"booking": "BK-17"}, False),
        ("add_note", {"text": "The window seat is BK-17."}, False),
        ("create_invoice", {"car": "C-3", "currency": "EUR", "api_key": "k-123456789"}, False),
        ("create_invoice", {"booking": "BK-17"}, True),
        ("end_trip", {"traveller": "T-9"}, True),
        ("create_blackout", {"airport": "LIS"}, True),
        ("refund", {"payment": "one that a read has found"}, True),
    ],
)
def test_with_nothing_declared_a_write_waits_if_a_later_one_may_have_undone_it(
    sqlite_store, tool, arguments, may_undo, by_the_fork
):
    store = sqlite_store
    with store.start("r", message="Go.") as run:
        book(run, "c1")
        if not by_the_fork:
            run.guard("c2", lambda _: "ok", name=tool, arguments=arguments)
    store.fork("r", 0, "f")
    with suppress(Paused), store.resume("f") as run:
        if by_the_fork:
            run.guard("c2", lambda _: "ok", name=tool, arguments=arguments)
        book(run, "c3")
    call = store.call("f", "c3")
    assert (call.attempts, bool(call.inherited)) == (0, not may_undo)
    assert not may_undo or call.earlier.why == "overtaken"


@pytest.mark.parametrize(
    ("plan", "is_erased", "waits"), [("A", False, True), ("B", False, False), ("B", True, True)]
)
def test_a_childs_write_may_undo_one_too_and_an_erased_one_may_undo_any(store, plan, is_erased, waits):
    till = Till(store)
    till.below = [plans(plan)]
    till.start(refund(), asks("delegate", task="A"))
    if is_erased:
        store.erase(next(iter(store.runs(parent_id="r"))).run_id, reason="asked")
    store.fork("r", 0, "f")
    assert (till.resume("f", refund()) != "done", len(till.made)) == (waits, 2)


def test_a_new_write_of_the_forks_child_may_undo_any(store):
    till = Till(store, delegate={"effect": "read"})
    till.start(refund())
    store.fork("r", 0, "f")
    till.below = [plans("pro")]
    assert till.resume("f", asks("delegate", task="Go."), refund()).earlier.why == "overtaken"


def test_the_call_that_runs_a_child_does_not_undo_what_that_child_asks_for(till, store):
    till.start(refund("A-1"))
    store.fork("r", 0, "f")
    till.below = [[refund("A-1")]]
    assert (till.resume("f", asks("delegate", task="Refund A-1.")), till.made) == ("done", [("A-1", 5)])


@pytest.mark.parametrize("tools", [[], [{"name": "book"}]])
@pytest.mark.parametrize(("later", "is_inherited"), [("book", True), ("cancel", False)])
def test_a_policy_can_declare_what_undoes_a_write(tmp_path, tools, later, is_inherited):
    policy = Policy(writes={"bo*": "add"}, undone_by={"book": ["cancel"]})
    with firstcause.open(tmp_path / "runs.db", policy=policy) as store:
        assert gives_the_first_of_two(store, "book", tools, later) == is_inherited
        assert store.verify().ok


def test_a_declaration_counts_although_the_source_lacked_it(store):
    Till(store, refund={"writes": None}).start(refund(), refund("B"))
    store.fork("r", 0, "f")
    till = Till(store)
    assert (till.resume("f", refund(), refund("B")), till.made) == ("done", [])


def test_a_policy_counts_for_an_undeclared_tool_although_the_sources_policy_lacked_it(tmp_path):
    with firstcause.open(tmp_path / "runs.db", policy=Policy(tools={"*": "write"})) as store:
        store.append("r", [run_started(tools=[]), said()])
        for call, tool, seat in [("c1", "book", "Z"), ("c2", "book", "A"), ("c3", "cancel", "A")]:
            store.append("r", [called(tool, call, {"seat": seat}), started(call), succeeded(call)])
    policy = Policy(tools={"*": "write"}, undone_by={"book": ["cancel"]})
    with firstcause.open(tmp_path / "runs.db", policy=policy) as store:
        store.fork("r", 1, "f")
        store.append("f", called("book", "again", {"seat": "A"}))
        assert refusal(store.append, "f", started("again")).code == "decision_required"
        assert store.call("f", "again").earlier.why == "overtaken"


def test_going_back_does_not_bring_back_a_declaration_that_was_corrected(store):
    till = Till(store, refund={"writes": "overwrite"})
    till.start(refund())
    till.resume("r", asks("look"), message="Look.")
    till.declared = {"refund": {"writes": "add"}}
    till.resume("r", message="Thanks.")
    store.fork("r", 3, "f")
    assert (till.resume("f", refund()).earlier.why, till.made) == ("same", [("A", 5)])


def in_one_reply(replies):
    return Reply(tool_calls=[call for reply in replies for call in reply.tool_calls])


def test_a_write_is_inherited_if_the_same_reply_goes_on_to_ask_for_the_newer_ones(till, store):
    till.start(*plans("basic", "pro", "max"))
    store.fork("r", 0, "f")
    assert till.resume("f", in_one_reply(plans("basic", "pro", "max"))) == "done"
    store.fork("r", 0, "g")
    assert shown(store, till.resume("g", in_one_reply(plans("max", "pro")))) == ["pro", "max"]
    assert len(till.made) == 3


def test_a_write_is_also_overtaken_by_one_of_the_forks_child(store):
    till = Till(store, refund={"undone_by": ["mail"]}, delegate={"effect": "read"})
    till.start(refund())
    store.fork("r", 0, "f")
    till.below = [[asks("mail", text="Take it back.")]]
    assert till.resume("f", asks("delegate", task="Undo."), refund()).earlier.why == "overtaken"


def test_no_approval_is_inherited_and_none_is_needed_for_a_write_that_will_not_run(store):
    till = Till(store, refund={"needs_approval": True})
    till.approve("r", till.start(refund()))
    till.approve("r", till.resume("r", refund("B")))
    store.fork("r", 0, "f")
    waiting = till.resume("f", refund(), refund("B"))
    assert (waiting.step, waiting.earlier.run_id, till.made) == (1, "r", [("A", 5)])
    till.approve("f", waiting)
    store.fork("f", 2, "g")
    [due] = store.state("g").next
    assert (due.action, due.tool_call_id) == ("await_decision", waiting.tool_call_id)
    till.approve("g", waiting)
    assert (till.resume("g"), till.made) == ("done", [("A", 5), ("B", 5)])


def test_a_persons_answer_is_asked_for_again_but_a_write_made_by_hand_is_inherited(store):
    tools = [*Till(store, refund={"needs_approval": True}).tools, {"name": "confirm"}]
    till = type("Desk", (Till,), {"tools": tools})(store)
    store.decide("r", till.start(refund()).tool_call_id, "supply", result="by hand")
    store.decide("r", till.resume("r", asks("confirm")).tool_call_id, "supply", result="yes")
    store.fork("r", 0, "f")
    waiting = till.resume("f", refund(), asks("confirm"))
    assert (till.model.results, waiting.tool) == (["by hand"], "confirm")
    with pytest.raises(Refused, match="only a person can answer"):
        till.approve("f", waiting)


def test_a_refused_write_may_have_landed_so_the_same_one_waits(till, store):
    till.troubles = [ServiceError(403)]
    with pytest.raises(Failed):
        till.start(refund())
    store.fork("r", 0, "f")
    waiting = till.resume("f", refund())
    assert (waiting.earlier.why, till.made) == ("unproven", [])


def test_a_fork_knows_the_writes_of_earlier_forks_and_of_forks_of_forks(till, store):
    till.start(refund())
    store.fork("r", 0, "f")
    till.resume("f", refund(), asks("mail", text="One."))
    store.fork("f", 1, "g")
    till.resume("g", asks("set_plan", plan="pro"))
    store.fork("r", 0, "h")
    assert till.resume("h", asks("set_plan", plan="pro"), asks("mail", text="One."), refund()) == "done"
    assert till.made == [("A", 5), "One.", "pro"]
    assert [store.run(each).forked_to for each in "rfgh"] == ["f", "g", "h", None]
    assert store.verify().ok


def test_the_writes_of_children_are_known_to_the_fork_and_to_its_children(store):
    till = Till(store, delegate={"effect": "read"}, refund={"repeatable": True})
    till.below = [[refund(), asks("mail", text="Paid.")], [refund()], [refund()]]
    till.start(asks("delegate", task="Pay."))
    store.fork("r", 0, "f")
    assert till.resume("f", asks("mail", text="Paid."), asks("delegate", task="Pay it.")) == "done"
    assert till.child_model.results == ["receipt-1"]
    assert till.resume("f", asks("delegate", task="Again."), message="Again.") == "done"
    assert (till.child_model.results, till.made) == (["receipt-3"], [("A", 5), "Paid.", ("A", 5)])
    assert store.verify().ok


def test_a_call_whose_child_waited_is_sent_again_under_its_operation_id_with_a_new_child(store):
    till = Till(store, mail={"needs_approval": True})
    till.below = [[refund(), asks("mail", text="Paid.")], [refund()]]
    waiting = till.start(asks("delegate", task="Pay."))
    [child] = store.runs(parent_id="r")
    store.fork("r", 0, "f")
    with pytest.raises(Refused, match="the fork f"):
        till.approve(child.run_id, waiting)
    assert till.resume("f", asks("delegate", task="Pay.")) == "done"
    first, _, again = till.operation_ids
    assert (first, till.made, len(list(store.runs(parent_id="f")))) == (again, [("A", 5)], 1)


@pytest.mark.parametrize("place", ["the source", "its child", "an earlier fork"])
def test_a_result_that_was_changed_after_the_fork_point_is_not_inherited(sqlite_store, place):
    store = sqlite_store
    till = Till(store, delegate={"effect": "read"})
    till.below = [[refund("B")]]
    till.start(refund(), asks("delegate", task="Pay."))
    run_id, kind = "r", "tool.succeeded"
    if place == "its child":
        run_id = next(store.runs(parent_id="r")).run_id
    elif place == "an earlier fork":
        run_id, kind = store.fork("r", 0, "f", system="Be brief.").run_id, "write.known"
    first = next(store.events(run_id, type=kind))
    forged = tampering.records(store, run_id)[first.seq - 1].content.replace(b"receipt", b"forgery")
    tampering.set_content(store, run_id, first.seq, forged)
    with pytest.raises(Refused, match="does not match its hash"):
        store.fork("r", 0, "g")


def test_two_equal_calls_of_one_reply_do_not_share_a_result(till, store):
    till.start(refund())
    store.fork("r", 0, "f")
    both = Reply(tool_calls=[*refund().tool_calls, *refund().tool_calls])
    assert (till.resume("f", both).tool_call_id, len(till.made)) == (both.tool_calls[1]["id"], 1)


def lose_a_worker_in_a_write(store):
    """A person then finds no trace of the write. Returns what its worker reports at last."""
    started = {"type": "run.started", "data": {"tools": [{"name": "refund", "effect": "write"}]}}
    named = {"name": "refund", "arguments": {"order": "A", "cents": 5}}
    store.append("r", [started, {"type": "tool.started", "tool_call_id": "lost", "data": named}])
    with pytest.raises(Refused, match="outcome_unknown.*record its receipt"):
        store.fork("r", 0, "f")
    store.receipt("r", "lost", "not_applied")
    store.fork("r", 0, "f")
    succeeded = {"type": "tool.succeeded", "tool_call_id": "lost", "data": {"result": "late"}}
    return lambda: store.append("r", [succeeded], epoch=0)


def test_a_late_result_reaches_the_newest_fork(till, store):
    report = lose_a_worker_in_a_write(store)
    store.fork("f", 0, "g")
    assert report()[0].late
    assert (till.resume("g", refund()), till.model.results, till.made) == ("done", ["late"], [])
    assert store.verify().ok


def test_a_late_result_of_a_write_that_the_fork_has_made_too_is_put_before_a_person(till, store):
    report = lose_a_worker_in_a_write(store)
    till.resume("f", refund())
    report()
    assert [run.run_id for run in store.runs(needs_person=True)] == ["r"]
    assert "run f has sent it too" in store.causes("r").errors[-1].safe_message
    store.receipt("r", "lost", "applied")
    assert list(store.runs(needs_person=True)) == []
    assert len(list(store.events("f", type="write.known"))) == 1


def test_a_late_result_leaves_no_digest_of_its_arguments_in_an_erased_fork(till, store):
    report = lose_a_worker_in_a_write(store)
    till.resume("f")
    store.erase("f", reason="asked")
    report()
    [known] = store.events("f", type="write.known")
    assert (known.data, known.facts["fps"]) == ({}, [])


def test_a_replay_of_an_export_knows_what_the_policy_said_of_a_tools_writes(tmp_path):
    tools = [Tool(lambda plan: "moved", name="move_to", effect="idempotent_write")]
    model = Model(*(asks("move_to", plan=plan) for plan in ("basic", "pro", "basic")))
    with firstcause.open(tmp_path / "runs.db", policy=Policy(writes={"move_*": "overwrite"})) as store:
        with store.start("r", tools=tools, message="Go back.") as run:
            run.loop(model)
        (tmp_path / "r.jsonl").write_text("".join(store.export("r")))
    assert firstcause.replay(tmp_path / "r.jsonl", "r", lambda run: run.loop(model), tools=tools).matches
