import datetime
import sys
from functools import partial
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from firstcause import Failed, Paused, Receipt, Refused, Tool
from tests.support.agents import Bank, Model, call, loop, types


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({}, "cents"),
        ({"cents": "5"}, "cents"),
        ({"cents": 5, "operation_id": "mine"}, "operation_id"),
        ('{"cents": 5', "not valid JSON"),
        ('{"cents": NaN}', "not valid JSON"),
        ("[5]", "JSON object"),
    ],
)
def test_wrong_arguments_go_back_to_the_model_and_wait_for_nobody(quick, arguments, told):
    bank, model = Bank(), Model([{"id": "c1", "name": "pay", "arguments": arguments}])
    loop(quick.start("r", tools=[bank.tool(needs_approval=True)]), model)
    assert told in model.results[0] and bank.attempts == []
    assert [event.data["error"]["phase"] for event in quick.events("r", type="tool.failed")] == ["arguments"]


def test_a_json_schema_names_every_wrong_field_and_no_value(quick):
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents", "to"]}
    model = Model([call(cents="a private value")])
    loop(quick.start("r", tools=[Bank().tool(schema=schema)]), model)
    assert "cents" in model.results[0] and "to: " in model.results[0] and "private" not in model.results[0]


def test_the_budget_for_fixing_arguments_survives_a_resume(quick, take):
    model = Model(*[[call(cents=f"wrong {n}")] for n in range(9)])
    with pytest.raises(Failed):
        for _ in range(9):
            with take(Bank().tool()) as run:
                run.run_tools()
                run.ask(model)
    assert (len(model.seen), quick.state("r").stop_reason) == (3, "invalid_arguments")


def test_a_success_renews_the_budget_and_one_step_spends_it_once(take):
    wrong = [call(f"c{n}", cents="x") for n in range(4)]
    bank = Bank()
    loop(take(bank.tool()), Model(wrong, wrong, [call(cents=1)], wrong, wrong, [call(cents=2)]))
    assert len(bank.paid) == 2


def test_tools_that_do_not_exist_share_one_budget(take):
    model = Model(*[[call(name=f"made_up_{n}")] for n in range(9)])
    with pytest.raises(Failed):
        loop(take(Bank().tool()), model)
    assert len(model.seen) == 3 and "The tools are: pay" in model.results[0]


@pytest.mark.parametrize("needs_approval", [False, True])
def test_two_calls_with_one_id_both_go_back_to_the_model(take, needs_approval):
    bank, model = Bank(), Model([call(cents=1), call(cents=2)])
    loop(take(bank.tool(needs_approval=needs_approval)), model)
    assert bank.attempts == [] and ["neither was run" in each for each in model.results] == [True, True]


def test_a_worker_that_lacks_a_declared_tool_does_not_blame_the_model(quick):
    with quick.start("r", tools=[Bank().tool()]) as run:
        run.ask(Model([call()]))
    with pytest.raises(Refused, match="no function for pay"):
        loop(quick.resume("r", tools=[Tool(name="other")]), Model())
    assert "tool.failed" not in types(quick) and not quick.run("r").held


class Address(BaseModel):
    city: str


def test_a_function_gets_its_arguments_as_the_types_that_it_declares(take):
    got = []

    async def ship(carrier, to: Address, on: datetime.date, json: Annotated[int, Field(gt=0)] = 1, **more):
        got.append((carrier, to, on, json, more))

    tool = Tool(partial(ship, "post"))
    loop(take(tool), Model([call(name="ship", to={"city": "Oslo"}, on="2026-01-02", note="n")]))
    assert got == [("post", Address(city="Oslo"), datetime.date(2026, 1, 2), 1, {"note": "n"})]
    assert tool.spec.schema_["required"] == ["to", "on"]


def test_a_default_that_is_a_pydantic_field_keeps_its_rules():
    def pay(cents: int = Field(gt=0, description="How much."), note: str = Field(default="none")):
        pass

    tool = Tool(pay)
    assert tool.spec.schema_["required"] == ["cents"]
    assert tool.keywords({"cents": 1}) == {"cents": 1, "note": "none"}
    with pytest.raises(Exception, match="greater than 0"):
        tool.keywords({"cents": 0})


def test_approval_can_depend_on_the_arguments_and_a_broken_rule_asks(take):
    bank = Bank()
    tool = bank.tool(needs_approval=lambda arguments: 100 / arguments["cents"] < 1)
    with pytest.raises(Paused) as paused:
        loop(take(tool), Model([call("small", cents=5), call("large", cents=500), call("zero", cents=0)]))
    assert (len(bank.paid), [each.tool_call_id for each in paused.value.calls]) == (1, ["large", "zero"])


def generator():
    yield


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Tool(lambda: 1), "name="),
        (lambda: Tool(generator), "generator"),
        (lambda: Tool(name="t", effect="wirte"), "effect"),
        (lambda: Tool(name="t", receipt=print), "settle_s"),
        (lambda: Tool(name="t", schema={"type": "thing"}), "JSON Schema"),
        (lambda: Receipt(print, -1), "settle_s"),
    ],
)
def test_a_wrong_declaration_is_refused_by_name(make, cause):
    with pytest.raises(Refused, match=cause):
        make()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_a_tool_with_a_schema_leaves_lazy_annotations_alone():
    def total(order: OnlyForTypeCheckers, operation_id: str) -> OnlyForTypeCheckers:  # noqa: F821
        return order, operation_id

    for function in (total, partial(total)):
        assert Tool(function, schema={"type": "object"}).call({"order": "A"}, "op") == ("A", "op")
    with pytest.raises(Refused, match="OnlyForTypeCheckers"):
        Tool(total)
