"""People and user code that act in the middle of a step."""

import functools
import time
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

import firstcause
from firstcause import Cancelled, Failed, Paused, Reply, Tool
from tests.support.agents import Bank, Model, ServiceError, call, eventually, loop
from tests.support.remote import backend, db  # noqa: F401


def intercept_appends(monkeypatch, store, append):
    """No commit is shared meanwhile, so each comes through `append`."""
    monkeypatch.setattr(store, "append", append)
    monkeypatch.setattr(store, "try_appends", lambda requests: [None] * len(requests))


def say(store, text):
    store.append("r", {"type": "message.added", "data": {"role": "user", "content": text}})


def test_a_reply_that_comes_after_a_cancellation_and_a_new_message_pays_nothing(quick):
    bank = Bank()
    run = quick.start("r", tools=[bank.tool()], message="Pay.")
    run.model_requested()
    quick.cancel("r", actor="ana")
    say(quick, "No, do not pay.")
    run.model_responded(tool_calls=[call()])
    run.close()
    assert quick.start_or_resume("r", tools=[bank.tool()]).loop(Model("I will not.")) == "I will not."
    assert bank.paid == []


def test_a_message_that_comes_while_the_model_answers_follows_that_answer(quick, take):
    seen = []

    def model(messages, **_):
        seen.append([message["content"] for message in messages])
        if len(seen) == 1:
            say(quick, "And again?")
        return f"Answer {len(seen)}"

    assert loop(take(), model) == "Answer 2"
    assert seen[1] == ["Pay.", "Answer 1", "And again?"]
    assert quick.transcript("r", last_steps=1)["messages"] == quick.transcript("r")["messages"][2:]


def test_an_approval_rule_cannot_change_what_runs_or_what_is_logged(quick, take):
    def mail(to: list[str]):
        return to

    model = Model([call(name="mail", to=["a", "b"])])
    loop(take(Tool(mail, needs_approval=lambda arguments: arguments["to"].pop() == "boss")), model)
    [response, _] = quick.events("r", type="model.responded")
    assert (response.data["tool_calls"][0]["arguments"], model.results) == ({"to": ["a", "b"]}, ['["a","b"]'])


def test_a_write_does_not_begin_if_the_run_was_cancelled_while_its_start_was_resent(quick, take, monkeypatch):
    bank, append = Bank(), quick.append

    def losing_the_answer(run_id, batch, *more):
        stored = append(run_id, batch, *more)
        if stored[-1].type == "tool.started":
            monkeypatch.undo()
            quick.cancel("r", actor="ana")
            raise firstcause.Unavailable("the answer was lost")
        return stored

    intercept_appends(monkeypatch, quick, losing_the_answer)
    with pytest.raises(Cancelled):
        loop(take(bank.tool()), Model([call()]))
    assert (bank.paid, quick.call("r", "c1").outcome_unknown) == ([], False)


def never_iterated():
    yield "paid"


def failed_elsewhere():
    future = Future()
    future.set_exception(ValueError("declined"))
    return future


@pytest.mark.parametrize(
    "gives", [never_iterated, failed_elsewhere, lambda: {"isError": True, "structuredContent": {"code": 1}}]
)
def test_work_that_failed_or_never_ran_is_no_success(quick, gives):
    tool = Tool(lambda: gives(), name="look", effect="read", on_error="return-to-model")
    quick.start("r", tools=[tool], message="Look.").loop(Model([call(name="look")]))
    assert {event.type for event in quick.events("r", tool_call_id="c1")} & {
        "tool.failed",
        "tool.succeeded",
    } == {"tool.failed"}


@pytest.mark.parametrize("quoted_by", ["child", "model"])
def test_a_secret_argument_is_in_no_later_error(quick, quoted_by):
    def login(password: str):
        if quoted_by == "child":
            with firstcause.current_call().child(message="Go."):
                raise ValueError(f"cannot log in with {password} now")

    model = Model([call(name="login", password="hunter2xyz")], ValueError("bad request near hunter2xyz"))
    with pytest.raises((Paused, Failed)):
        quick.start("r", tools=[Tool(login, effect="idempotent_write")], message="Go.").loop(model)
    errors = [str(event.data) for event in quick.events(exact=True) if event.category]
    assert any("[redacted]" in error for error in errors) and not any("hunter2" in error for error in errors)


class Family:
    """A parent that has paused because its child's payment needs approval."""

    def __init__(self, store, **options):
        self.bank = Bank()
        self.tools = [self.bank.tool(needs_approval=True)]

        def delegate():
            with firstcause.current_call().child(message="Pay.", tools=self.tools) as child:
                return child.loop(Model([call()]))

        parent = store.start("r", tools=[Tool(delegate, effect="idempotent_write")], message="Go.", **options)
        with pytest.raises(Paused) as paused:
            parent.loop(lambda **_: Reply(tool_calls=[call(name="delegate")]))
        self.child_id = paused.value.run_id
        self.take_child = functools.partial(store.start_or_resume, self.child_id, tools=self.tools)
        store.decide(self.child_id, "c1", "approve", actor="ana")


def test_an_appended_cancellation_reaches_a_child(store):
    family = Family(store)
    store.append("r", {"type": "run.cancelled", "data": {"reason": "user", "actor": "ana"}})
    assert store.state(family.child_id).cancellation == "with_parent"
    with pytest.raises(Cancelled):
        family.take_child()


@pytest.mark.parametrize("taken", ["before", "after"])
def test_a_child_that_is_taken_by_its_own_id_keeps_its_parents_deadline(quick, taken):
    family = Family(quick)
    deadline = datetime.now(UTC) + timedelta(seconds=1)
    quick.resume("r", deadline=deadline).close()
    with pytest.raises(Cancelled):
        child = family.take_child() if taken == "before" else None
        time.sleep((deadline - datetime.now(UTC)).total_seconds())
        (child or family.take_child()).loop(Model())
    eventually(lambda: not quick.run(family.child_id).held)
    assert (family.bank.paid, quick.state(family.child_id).cancellation) == ([], "with_parent")

    quick.reopen("r", actor="ana")
    quick.decide(family.child_id, "c1", "approve", actor="ana", reason="after all")
    assert (family.take_child().loop(Model()), len(family.bank.paid)) == ("done", 1)


def test_ctrl_c_just_before_its_commit_loses_no_result(quick, take, monkeypatch):
    append = quick.append

    def interrupted(run_id, batch, *more):
        if batch[0]["type"] == "tool.succeeded":
            monkeypatch.undo()
            raise KeyboardInterrupt
        return append(run_id, batch, *more)

    intercept_appends(monkeypatch, quick, interrupted)
    with pytest.raises(KeyboardInterrupt):
        loop(take(Bank().tool()), Model([call()]))
    assert quick.call("r", "c1").settled == "succeeded"


def test_a_client_that_changes_the_tools_schemas_changes_no_later_request(quick):
    model, seen = Model([call()]), []

    def careless(messages, tools):
        seen.append(str(tools))
        tools[0]["function"]["parameters"].clear()
        return model(messages)

    quick.start("r", tools=[Bank().tool()], message="Pay.").loop(careless)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("declined", [False, True])
def test_an_idempotent_write_that_a_message_overtook_lends_its_id_to_no_later_call(quick, declined):
    bank = Bank(*[ServiceError(402)] * declined)
    tools = [bank.tool(effect="idempotent_write", on_error="return-to-model")]
    with quick.start("r", tools=tools, message="Pay.") as run:
        run.ask(Model([call()]))
    with suppress(Paused):
        quick.resume("r", tools=tools, message="Once more.").loop(Model([call("c2")]))
    if not declined:
        assert len(bank.attempts) == 1
        quick.decide("r", "c2", "approve")
        quick.resume("r", tools=tools).loop(Model())
    assert len(set(bank.attempts)) == 2


def test_a_refusal_whose_receipt_was_never_asked_is_told_as_a_doubt(quick):
    failure = {"type": "tool.failed", "tool_call_id": "c1", "data": {"error": {"http_status": 402}}}
    with quick.start("r", tools=[Bank().tool()], message="Pay.") as run:
        run.ask(Model([call()]))
        run.append([{"type": "tool.started", "tool_call_id": "c1"}, failure])
    quick.cancel("r", actor="ana")
    say(quick, "Did it work?")
    assert "may have taken effect" in quick.transcript("r")["messages"][2]["content"]


def test_a_deadline_voids_an_approval_that_was_given_to_a_cancelled_run(quick):
    deadline = datetime.now(UTC) + timedelta(seconds=1)
    with pytest.raises(Paused):
        tools = [Bank().tool(needs_approval=True)]
        quick.start("r", tools=tools, message="Pay.", deadline=deadline).loop(Model([call()]))
    quick.cancel("r", actor="ana")
    quick.decide("r", "c1", "approve", actor="ana")
    time.sleep((deadline - datetime.now(UTC)).total_seconds())
    quick.reopen("r", actor="ana")
    assert quick.run("r").undecided == 1
