"""When two calls are the same write, and which operation id each gets."""

from contextlib import nullcontext
from datetime import datetime

import pytest
from pydantic import BaseModel, SecretStr

import firstcause
from firstcause import NotApplied, Paused, Refused, Tool
from tests.support.agents import Bank, Model, ServiceError, call, loop


class Card(BaseModel):
    last4: str
    kind: str = "visa"


def payments(take, *written, **declared):
    """What the function got, of calls that the model makes one after another."""
    paid = []

    def refund(
        order: str,
        currency: str | None = "usd",
        note: str | None = None,
        card: Card | None = None,
        at: datetime | None = None,
        pin: SecretStr | None = None,
        fields: dict | None = None,
    ):
        paid.append(order)

    model = Model(*([call(f"c{n}", "refund", **arguments)] for n, arguments in enumerate(written)))
    try:
        loop(take(Tool(refund, **declared)), model)
    except Paused as paused:
        assert [each.action for each in paused.calls] == ["await_decision"]
    return len(paid)


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"currency": "usd"}),
        ({"note": None}, {}),
        ({"currency": "usd"}, {"note": None}),
        ({"card": {"last4": "1"}}, {"card": {"last4": "1", "kind": "visa"}}),
        ({"at": "2027-01-01T10:00:00Z"}, {"at": "2027-01-01T10:00:00+00:00"}),
    ],
)
def test_arguments_that_the_function_receives_alike_are_the_same_write(take, first, second):
    assert payments(take, {"order": "A"} | first, {"order": "A"} | second) == 1


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"currency": None}),
        ({}, {"note": "again"}),
        ({"pin": "1234"}, {"pin": "5678"}),
        ({"fields": {}}, {"fields": {"name": None}}),
    ],
)
def test_arguments_that_it_receives_otherwise_are_another(take, first, second):
    assert payments(take, {"order": "A"} | first, {"order": "A"} | second) == 2


def test_a_key_makes_a_reworded_write_the_same(take):
    written = [{"order": "A", "note": "late"}, {"order": "B"}, {"order": "A", "note": "came late"}]
    assert payments(take, *written, key=["order"]) == 2


@pytest.mark.parametrize("key, words", [(["ordre"], "no argument ordre"), ([], "key"), ("order", "key")])
def test_a_key_that_names_no_argument_is_refused(key, words):
    with pytest.raises(Refused, match=words):
        Tool(lambda order: None, name="refund", key=key)


def guarded_twice(run, first, second, **more):
    sent = []
    for number, arguments in enumerate((first, second)):
        run.guard(f"c{number}", sent.append, name="refund", arguments=arguments, **more)
    return len(sent)


def test_a_tool_that_nobody_declared_has_the_same_guard(take):
    with take() as run, pytest.raises(Paused):
        guarded_twice(run, {"order": "A"}, {"order": "A", "note": None})


def test_a_framework_says_what_the_function_receives(take):
    with take() as run, pytest.raises(Paused):
        guarded_twice(run, {"cents": 5}, {"cents": "5"}, received={"cents": 5})


@pytest.mark.parametrize("declared", [{"effect": "read"}, {"repeatable": True}])
def test_a_tool_that_is_added_later_may_repeat_if_it_is_declared_so(take, declared):
    with take() as run:
        run.add_tools(Tool(name="refund", **declared))
        assert guarded_twice(run, {"order": "A"}, {"order": "A"}) == 2


def asking(name, *values):
    return Model(*([call(f"c{n}", name, cents=value)] for n, value in enumerate(values)))


@pytest.mark.parametrize("name, declared", [("set_limit", None), ("setPlan", None), ("cap", "overwrite")])
def test_setting_a_value_back_is_a_new_write(take, name, declared):
    bank = Bank()
    loop(take(bank.tool(name=name, effect="idempotent_write", writes=declared)), asking(name, 1, 2, 1, 1))
    assert [bank.attempts.index(each) for each in bank.attempts] == [0, 1, 2, 2]


BASIC = ("set_plan", {"customer": "c1", "plan": "basic"})
PRO = ("set_plan", {"customer": "c1", "plan": "pro"})
ANOTHERS = ("set_plan", {"customer": "c2", "plan": "basic"})
NOTE = ("note", {"customer": "c1", "plan": "pro"})


@pytest.mark.parametrize(
    ("calls", "is_new"),
    [
        ([BASIC, PRO, BASIC], True),
        ([BASIC, PRO, ANOTHERS, NOTE, BASIC], True),
        ([BASIC, ANOTHERS, BASIC], False),
        ([BASIC, ("set_plan", {"customer": "c2", "plan": "pro"}), BASIC], False),
        ([BASIC, NOTE, BASIC], False),
        ([BASIC, ("set_tier", PRO[1]), BASIC], False),
        ([PRO, BASIC, NOTE, BASIC], False),
        ([BASIC, PRO, BASIC, NOTE, BASIC], False),
        ([("set_plan", {"plan_id": each, "name": "Basic"}) for each in ("p1", "p2", "p1")], False),
        ([("set_limit", {each: 5}) for each in ("daily_limit", "monthly_limit", "daily_limit")], False),
        (
            [("set_address", {"email_address": f"{n}@a.test", "address": f"{n} Elm St"}) for n in (1, 2, 1)],
            False,
        ),
    ],
)
@pytest.mark.parametrize("by_a_model", [False, True])
def test_a_value_is_set_back_unasked_only_if_the_same_thing_had_another(
    quick, take, calls, is_new, by_a_model
):
    tools = [Tool(lambda **_: "ok", name=name, effect="idempotent_write") for name in dict(calls)]
    named = [{"id": f"c{n}", "name": name, "arguments": given} for n, (name, given) in enumerate(calls)]
    with nullcontext() if is_new else pytest.raises(Paused), take(*tools) as run:
        if by_a_model:
            run.loop(Model(*([each] for each in named)))
        else:
            for each in named:
                run.guard(each["id"], lambda _: "ok", name=each["name"], arguments=each["arguments"])
    ids = [event.data["operation_id"] for event in quick.events("r", type="tool.started")]
    assert len(ids) == len(set(ids)) == len(calls) - (not is_new)


def test_a_write_that_did_nothing_has_overwritten_nothing(take):
    bank = Bank(None, NotApplied("no such limit"))
    tool = bank.tool(name="set_limit", effect="idempotent_write", on_error="return-to-model")
    with pytest.raises(Paused):
        loop(take(tool), asking("set_limit", 1, 2, 1))
    assert len(bank.paid) == 1


MAY_ADD = ["pay", "settle", "update_balance", "updateLimit", "change_stock", "set_reminder", "set_up_plan"]


@pytest.mark.parametrize("name, declared", [*((name, None) for name in MAY_ADD), ("set_limit", "add")])
@pytest.mark.parametrize("decision, writes", [("approve", 3), ("reject", 2)])
def test_of_any_other_tool_a_person_says_whether_it_is_meant_again(
    quick, take, name, declared, decision, writes
):
    bank, model = Bank(), asking(name, 1, 2, 1)
    tool = bank.tool(name=name, effect="idempotent_write", writes=declared)
    with pytest.raises(Paused):
        loop(take(tool), model)
    quick.decide("r", "c2", decision)
    loop(take(tool), model)
    assert len(bank.attempts) == len(set(bank.attempts)) == writes


@pytest.mark.parametrize("error, ids", [(ServiceError(402), 2), (TimeoutError(), 1)], ids=repr)
def test_in_the_next_turn_a_declined_charge_gets_a_new_id_and_one_in_doubt_its_own(quick, error, ids):
    bank = Bank(*[error] * (1 if ids == 2 else 3))
    tools = [bank.tool(effect="idempotent_write", receipt=None, on_error="return-to-model")]
    loop(quick.start("r", tools=tools, message="Pay."), Model([call()]))
    loop(quick.resume("r", tools=tools, message="Try again."), Model([call()]))
    assert (len(set(bank.attempts)), len(bank.paid)) == (ids, 1)


@pytest.mark.parametrize("cents, ids", [(5, 1), (6, 2)])
def test_a_restored_run_gives_an_old_id_to_the_same_arguments_only(quick, tmp_path, cents, ids):
    bank = Bank()
    loop(quick.start("r", tools=[bank.tool()], message="Hello."), Model())
    with firstcause.open(tmp_path / "restored.db") as restored:
        restored.restore(list(quick.export("r", restricted=True)))
        for store, amount in ((quick, 5), (restored, cents)):
            loop(store.resume("r", tools=[bank.tool()], message="Pay."), Model([call(cents=amount)]))
    assert len(set(bank.attempts)) == ids
