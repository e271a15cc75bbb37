"""Budgets, and the limits that `run.loop` has without one."""

import itertools

import pytest

import firstcause
from firstcause import Budget, Paused, Refused, Reply, Tool
from firstcause.recorder import loop as looping
from tests.support.agents import Model, ServiceError, call, loop, types
from tests.support.remote import backend, db  # noqa: F401

LOOK = Tool(lambda n: n, name="look", effect="read")


class Endless:
    def __init__(self, tool="look", **usage):
        self.asked, self._tool, self._usage = 0, tool, usage or None

    def __call__(self, **_):
        self.asked += 1
        return Reply(tool_calls=[call(f"c{self.asked}", self._tool, n=self.asked)], usage=self._usage)


def halt_of(work):
    with pytest.raises(Paused) as paused:
        work()
    return paused.value.halted


@pytest.mark.parametrize(
    ("budget", "reason"),
    [(Budget(steps=3), "steps"), (Budget(tokens=2500), "tokens"), (Budget(usd=0.008), "usd")],
)
def test_a_spent_budget_halts_the_run_until_it_is_reopened(quick, take, budget, reason):
    model = Endless(input_tokens=900, output_tokens=100)  # $0.00325 on this model

    def work():
        loop(take(LOOK, budget=budget), model, model="gpt-4o")

    assert (halt_of(work), halt_of(work), model.asked) == (reason, reason, 3)
    assert halt_of(lambda: quick.resume("r", budget=Budget(steps=100))) == reason
    run = quick.run("r")
    assert (run.status, run.needs_person, run.held, types(quick)[-2:]) == (
        "waiting",
        True,
        False,
        ["tool.succeeded", "run.halted"],
    )
    assert "budget" in quick.causes("r").errors[0].safe_message

    quick.reopen("r", actor="ana")
    assert (halt_of(work), model.asked) == (reason, 6 if reason == "steps" else 5)
    quick.reopen("r", budget=Budget(steps=8))
    assert (halt_of(work), model.asked, quick.verify().ok) == ("steps", 8, True)


def test_an_answer_within_the_last_step_completes_the_run(take):
    assert loop(take(LOOK, budget=Budget(steps=2)), Model([call(name="look", n=1)])) == "done"


def test_a_cost_that_is_not_known_is_not_taken_for_zero(take):
    model = Endless(input_tokens=900)
    halted = halt_of(lambda: loop(take(LOOK, budget=Budget(usd=5)), model, model="home-made"))
    assert (halted, model.asked) == ("unknown_price", 1)


def test_a_budget_binds_a_writer_that_has_no_recorder(store):
    step = [{"type": "model.requested"}, {"type": "model.responded", "data": {"content": "Hm."}}]
    store.append("r", [{"type": "run.started", "data": {"budget": {"steps": 1}}}, *step])
    with pytest.raises(Refused, match="budget of steps"):
        store.append("r", step)
    assert store.state("r").halted == "steps"


def test_a_budget_covers_child_runs(store):
    inner = Endless()

    def delegate(n: int):
        with firstcause.current_call().child(message="Look.", tools=[LOOK]) as child:
            return child.loop(inner)

    def work():
        tools = [Tool(delegate, effect="idempotent_write")]
        store.start_or_resume("r", tools=tools, message="Go.", budget=Budget(steps=4)).loop(
            Endless("delegate")
        )

    assert (halt_of(work), inner.asked, store.state("r").halted) == ("steps", 3, "steps")
    store.reopen("r", budget=Budget(steps=6))
    assert (halt_of(work), inner.asked) == ("steps", 5)


def test_a_turn_pauses_at_its_limit_of_steps_unless_a_budget_replaces_that(quick, monkeypatch):
    assert looping.MOST_STEPS_A_TURN == 200
    monkeypatch.setattr(looping, "MOST_STEPS_A_TURN", 4)
    model = Endless()

    def work(run_id="r", **options):
        quick.start_or_resume(run_id, tools=[LOOK], message="Go.", **options).loop(model)

    assert (halt_of(work), halt_of(work), model.asked) == ("turn_steps", "turn_steps", 4)
    quick.reopen("r")
    assert (halt_of(work), model.asked) == ("turn_steps", 8)
    assert (halt_of(lambda: work("s", budget=Budget(steps=6))), model.asked) == ("steps", 14)


def test_a_call_that_fails_five_times_in_the_same_way_pauses_the_run(quick):
    tried, numbers = [], itertools.count()

    def find(order: str):
        tried.append(order)
        raise ServiceError(404)

    run = quick.start("r", tools=[Tool(find, effect="read", on_error="return-to-model")], message="Go.")
    halted = halt_of(
        lambda: run.loop(lambda **_: Reply(tool_calls=[call(f"c{next(numbers)}", "find", order="A")]))
    )
    assert (halted, len(tried)) == ("repeated_failure", 5)
