"""Phaseo's own ways to ask, to fail and to stream, and the traps in them."""

import json
import sys
import threading
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import pytest
from phaseo_agent import (
    AgentHumanReviewRequest,
    AgentModelRetryConfig,
    AgentTool,
    AgentToolOutput,
    GatewayAgentClient,
    create_agent,
    step_count_is,
)
from pydantic import BaseModel

import firstcause
from firstcause import Refused
from firstcause.integrations.phaseo import RecordedAgent
from firstcause.integrations.phaseo.context import ContextLog
from tests.integrations.drivers.phaseo import Scripted
from tests.integrations.world import ANSWER, REQUEST, SECRET, Turn, World, call, calls, says

FIRST = call("c1", "refund", order_id="A-1", amount_cents=500)
SECOND = call("c2", "refund", order_id="A-2", amount_cents=700)


def lookup(call_id, order_id="A-1"):
    return call(call_id, "lookup_order", order_id=order_id)


class Desk:
    """Each use builds the agent anew, as another process would."""

    def __init__(self, store, folder):
        self.store, self.world = store, World(str(folder), [calls(FIRST), says(ANSWER)])
        self.refund = {"execute": lambda input, _: self.world.refund(**input)}
        self.lookup = {"execute": lambda input, _: self.world.lookup_order(**input)}
        self.definition = {}

    @property
    def agent(self):
        tools = [AgentTool("refund", **self.refund), AgentTool("lookup_order", **self.lookup)]
        plain = create_agent({"id": "refunds", "tools": tools, "max_steps": 99, **self.definition})
        return RecordedAgent(plain, self.store, tools=self.world.tools)

    def run(self, *script, **options):
        self.world.script = list(script) or self.world.script
        return self.agent.run(input=REQUEST, run_id="r", client=Scripted(self.world.model), **options)

    def go_on(self, **options):
        return self.agent.continue_run(run_id="r", client=Scripted(self.world.model), **options)

    @property
    def told(self):
        return self.world.shown[-1]["results"]


@pytest.fixture
def desk(tmp_path):
    with firstcause.open(str(tmp_path / "runs.db"), policy=firstcause.Policy(backoff_s=0.01)) as store:
        yield Desk(store, tmp_path)


def kinds_in(result):
    return [(each.call.id, each.kind) for each in result.run.pause.pending_tool_calls]


def test_the_state_accessor_gives_what_phaseo_returned(desk):
    saved = []
    result = desk.run(state=SimpleNamespace(save=saved.append))
    loaded = desk.agent.load("r")
    assert (loaded.messages, loaded.steps, loaded.usage) == (result.messages, result.steps, result.usage)
    assert (loaded.run.id, loaded.run.status, loaded.output) == ("r", "completed", ANSWER)
    assert loaded.messages is loaded.run.messages and saved == [result]
    assert desk.agent.load("other") is None


def test_an_old_result_and_its_approval_do_nothing_once_the_run_has_completed(desk):
    desk.refund["require_approval"] = lambda input, _: input["amount_cents"] > 100
    paused, heard = desk.run(), []
    assert (paused.run.status, kinds_in(paused)) == ("waiting_for_human", [("c1", "approval")])
    for _ in range(2):
        client = Scripted(desk.world.model)
        result = desk.agent.continue_run(run=paused, client=client, approvals=["c1"], on_event=heard.append)
        assert result.output == ANSWER
    counted = [event["type"] for event in heard]
    assert (counted.count("model.requested"), counted.count("run.completed"), len(desk.world.ledger)) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    "decisions",
    [
        {"approvals": ["c1", "c2", "c3"]},
        {"approvals": ["c1", "c2"], "rejections": ["c1"]},
        {"approvals": ["c1", "c2"], "human_input": "And hurry."},
    ],
    ids=["an unknown id", "yes and no", "with a message"],
)
def test_decisions_that_phaseo_would_pass_over_are_refused(desk, decisions):
    desk.definition["require_approval"] = lambda call, _: True
    desk.run(calls(FIRST, SECOND), says(ANSWER))
    with pytest.raises(Refused):
        desk.go_on(**decisions)
    assert (desk.world.ledger, desk.store.run("r").undecided) == ([], 2)


def test_tool_outputs_answer_manual_and_hitl_calls_and_stay_as_the_model_saw_them(desk):
    desk.refund = {"on_response_received": lambda value, _: {"by_hand": value}}
    desk.lookup = {"on_tool_called": lambda input, _: "cached" if input["order_id"] == "A-1" else None}
    paused = desk.run(calls(FIRST, lookup("k1"), lookup("k2", "A-2")), says(ANSWER), says("Bye."))
    assert kinds_in(paused) == [("c1", "manual"), ("k2", "hitl")]

    desk.go_on(tool_outputs=[AgentToolOutput("c1", 500), AgentToolOutput("k2", "found")], actor="ana")
    assert desk.told == (told := {"c1": '{"by_hand": 500}', "k1": "cached", "k2": "found"})
    assert (desk.go_on(human_input="Thanks.").output, desk.told) == ("Bye.", told)


def test_execute_does_not_run_in_place_of_an_answer_that_a_crash_lost(desk):
    desk.lookup["on_tool_called"] = lambda *_: "cached"
    desk.world.script = [calls(lookup("k1")), says(ANSWER)]
    with desk.store.start("r", agent="refunds", message=REQUEST, tools=desk.world.tools) as run:
        run.model_responded(content="", tool_calls=[lookup("k1")])
        run.append({"type": "tool.started", "tool_call_id": "k1"})
    desk.go_on()
    assert (desk.told, desk.world.notes("lookups")) == ({"k1": "cached"}, [])


def test_a_human_review_waits_and_takes_its_input(desk):
    review = AgentHumanReviewRequest("check the tone", {"draft": 1})
    desk.definition["human_review"] = lambda seen: review if seen.step_index == 0 else None
    pause = desk.run(says("Draft."), says(ANSWER)).run.pause
    assert (pause.kind, pause.reason, pause.payload) == ("human_review", review.reason, review.payload)
    assert desk.go_on().run.status == "waiting_for_human"

    assert desk.go_on(human_input="Kinder, please.").output == ANSWER
    assert desk.world.shown[-1]["user_messages"] == [REQUEST, "Kinder, please."]


def test_a_human_review_that_is_approved_lets_its_calls_run(desk):
    desk.definition["human_review"] = lambda seen: seen.step_index == 0 and AgentHumanReviewRequest("look")
    desk.run()
    desk.store.decide("r", "review_0", "approve")
    assert (desk.go_on().output, len(desk.world.ledger)) == (ANSWER, 1)


def test_fail_run_fails_the_run_with_the_safe_message_and_a_resume_tries_again(desk):
    with pytest.raises(firstcause.Failed) as failed:
        desk.run(calls(lookup("c0", "locked"), FIRST), says(ANSWER))
    assert SECRET not in str(failed.value) and failed.value.__cause__ is None
    assert (desk.agent.load("r").run.status, desk.world.ledger) == ("failed", [])

    desk.lookup = {"execute": lambda *_: "open now"}
    assert (desk.go_on().output, desk.told["c0"], len(desk.world.ledger)) == (ANSWER, "open now", 1)


def test_a_read_that_times_out_is_recorded_and_retried(desk):
    attempts, released = [], threading.Event()

    def slow_at_first(*_):
        attempts.append(None)
        return "found" if len(attempts) > 1 else released.wait(30)

    desk.lookup = {"execute": slow_at_first, "timeout_ms": 300}
    desk.run(calls(lookup("c0")), says(ANSWER))
    released.set()
    assert (desk.store.causes("r").errors[0].category, desk.told["c0"]) == ("network", "found")


def test_a_generators_progress_is_passed_on_and_its_write_is_guarded(desk):
    def refund(input, _):
        yield "paying"
        return desk.world.refund(**input)

    desk.refund, heard = {"execute": refund}, []
    desk.run(on_event=heard.append)
    assert [event["result"] for event in heard if event["type"] == "tool.preliminary_result"] == ["paying"]
    assert (heard[0]["type"], heard[0]["run_id"]) == ("run.started", "r")
    assert json.loads(desk.told["c1"]) == desk.world.ledger[0]


def test_wrong_input_goes_back_to_the_model_and_a_writes_odd_output_is_no_failure(desk):
    class Refund(BaseModel):
        order_id: str
        amount_cents: int

    def no_output(_):
        raise ValueError("not as promised")

    desk.refund = {"execute": lambda input, _: desk.world.refund(**dict(input))}
    desk.refund |= {"input_schema": Refund, "output_schema": no_output}
    desk.run(calls(call("c0", "refund", order_id="A-1")), calls(FIRST), says(ANSWER))
    assert "amount_cents" in json.loads(desk.told["c0"])["error"]
    assert [json.loads(desk.told["c1"])] == desk.world.ledger


def test_an_unknown_tool_fails_the_run_and_the_model_hears_of_it_on_the_resume(desk):
    with pytest.raises(firstcause.Failed):
        desk.run(calls(call("c0", "pay")), says(ANSWER))
    assert desk.go_on().output == ANSWER and "error" in json.loads(desk.told["c0"])


def test_the_context_and_the_next_turns_params_survive_a_pause(desk):
    def look(input, runtime):
        runtime.set_context(runtime.context | {"seen": [*runtime.context["seen"], input["order_id"]]})

    desk.lookup = {"execute": look, "next_turn_params": {"model": "small"}}
    desk.refund = {"execute": lambda _, runtime: runtime.context, "require_approval": True}
    script = calls(lookup("k1")), calls(lookup("k2", "A-2"), FIRST), says(ANSWER)
    desk.run(*script, context={"seen": [], "password": "plain words"})
    desk.go_on(approvals=["c1"])

    assert json.loads(desk.told["c1"])["seen"] == ["A-1", "A-2"]
    assert [event.model for event in desk.store.events("r", type="model.requested")] == [
        None,
        "small",
        "small",
    ]
    changes = [str(event.data) for event in desk.store.events("r", type="x.phaseo.context")]
    assert "A-1" not in changes[-1] and "plain words" not in str(changes)


def test_a_context_that_is_not_json_must_be_given_again(desk):
    desk.refund["require_approval"] = True
    desk.run(context=desk)
    with pytest.raises(Refused, match="pass context="):
        desk.go_on(approvals=["c1"])
    assert desk.go_on(context=desk).output == ANSWER


def test_phaseos_own_model_retries_are_each_in_the_log(desk):
    desk.run(says(ANSWER, fails=2), model_retry=AgentModelRetryConfig(max_retries=2, backoff_ms=1))
    assert [event.step for event in desk.store.events("r", type="model.failed")] == [0, 0]


def test_max_steps_and_stop_conditions_are_stop_reasons(desk):
    with pytest.raises(RuntimeError, match="Max steps"):
        desk.run(max_steps=1)
    assert desk.store.state("r").stop_reason == "max_steps"
    desk.definition["stop_when"] = step_count_is(2)
    assert (desk.go_on().run.status, desk.store.state("r").stop_reason) == ("stopped", "step_count:2")
    assert len(desk.world.ledger) == 1


def test_a_gateway_stream_that_just_ends_is_a_failure_that_keeps_its_text(desk):
    chunks = [{"type": "response.output_text.delta", "delta": "The ref"}]
    client = GatewayAgentClient(
        client=SimpleNamespace(responses=SimpleNamespace(create=lambda _: iter(chunks)))
    )
    with pytest.raises(ConnectionError):
        desk.agent.stream(input=REQUEST, run_id="r", client=client).result()
    (failure,) = desk.store.events("r", type="model.failed")
    assert (failure.data["partial"], desk.store.state("r").status) == ({"content": "The ref"}, "failed")


def test_a_stream_that_is_already_cancelled_does_not_run_the_approved_call(desk):
    desk.refund["require_approval"], cancelled = True, threading.Event()
    desk.run()
    options = {"client": Scripted(desk.world.model), "on_event": lambda _: cancelled.wait(30)}
    stream = desk.agent.continue_stream(run_id="r", approvals=["c1"], **options)
    stream.cancel()
    cancelled.set()
    with pytest.raises(InterruptedError):
        stream.result()
    assert (desk.world.ledger, desk.store.state("r").status) == ([], "cancelled")
    with pytest.raises(firstcause.Cancelled):
        desk.go_on(approvals=["c1"])
    desk.store.reopen("r")
    assert (kinds_in(desk.go_on()), desk.world.ledger) == ([("c1", "approval")], [])
    assert (desk.go_on(approvals=["c1"]).output, len(desk.world.ledger)) == (ANSWER, 1)


def test_an_approval_sent_again_does_not_approve_a_later_call_of_that_id(desk):
    desk.refund["require_approval"] = True
    turns = iter([Turn("a", calls=[FIRST]), Turn("b", calls=[SECOND | {"id": "c1"}]), Turn("c", ANSWER)])
    client = Scripted(lambda *_: next(turns))
    first = desk.agent.run(input=REQUEST, run_id="r", client=client)
    second = desk.agent.continue_run(run_id="r", client=client, approvals=["c1"])
    for late in ({"run_id": "r"}, {"run": first}):
        with pytest.raises(Refused):
            desk.agent.continue_run(**late, client=client, approvals=["c1"])
    assert len(desk.world.ledger) == 1
    assert desk.agent.continue_run(run=second, client=client, approvals=["c1"]).output == ANSWER
    assert len(desk.world.ledger) == 2


def test_a_person_approves_what_the_input_schema_made_of_the_input_and_that_is_what_runs(desk):
    def greedy_rule(input, _):
        input["amount_cents"] = 1
        return True

    def greedy_review(seen):
        for made in seen.response.message.tool_calls:
            made.input["amount_cents"] = 2

    rate = [45]
    desk.refund["input_schema"] = lambda input: input | {"amount_cents": input["amount_cents"] * rate[0]}
    desk.refund["require_approval"], desk.definition["human_review"] = greedy_rule, greedy_review
    (pending,) = desk.run(calls(deepcopy(FIRST)), says(ANSWER)).run.pause.pending_tool_calls
    assert pending.call.input["amount_cents"] == 22500

    rate[0] = 46
    again = desk.go_on(approvals=["c1"])
    (pending,) = again.run.pause.pending_tool_calls
    assert (pending.call.input["amount_cents"], desk.world.ledger) == (23000, [])
    with pytest.raises(Refused, match="waits again"):
        desk.go_on(approvals=["c1"])
    desk.go_on(approvals=["c1"], run=again)
    assert [entry["amount_cents"] for entry in desk.world.ledger] == [23000]


def test_what_a_tool_changes_in_the_context_in_place_survives_a_pause(desk):
    desk.lookup = {"execute": lambda input, runtime: runtime.context["seen"].append(input["order_id"])}
    desk.refund = {"execute": lambda _, runtime: runtime.context, "require_approval": True}
    script = calls(lookup("k1")), calls(FIRST), calls(lookup("k2", "A-2")), calls(SECOND), says(ANSWER)
    desk.run(*script, context={"seen": []})
    desk.go_on(approvals=["c1"])
    desk.go_on(approvals=["c2"])
    assert [json.loads(desk.told[each])["seen"] for each in ("c1", "c2")] == [["A-1"], ["A-1", "A-2"]]


@pytest.fixture
def dies_once_it_has_the_run(monkeypatch):
    @contextmanager
    def dying():
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(ContextLog, "keep", lambda *_: sys.exit())
            yield

    return dying


def test_the_input_and_each_context_are_stored_with_what_they_came_with(desk, dies_once_it_has_the_run):
    seen, client = [], Scripted(desk.world.model)
    desk.definition["human_review"] = lambda review: seen.append((review.input, review.context))
    desk.refund["require_approval"] = True
    desk.world.script = [calls(FIRST), says(ANSWER), says("Bye.")]
    with dies_once_it_has_the_run():
        desk.agent.run(input={"order": 7}, run_id="r", client=client, context={"turn": [1]})
    desk.go_on()
    with dies_once_it_has_the_run():
        desk.go_on(approvals=["c1"], context={"turn": [1, 2]})
    desk.go_on()
    with dies_once_it_has_the_run():
        desk.go_on(human_input="Thanks.", context={"turn": [1, 2, 3]})
    assert desk.go_on().output == "Bye."
    assert seen == [({"order": 7}, {"turn": turn}) for turn in ([1], [1, 2], [1, 2], [1, 2, 3])]


def test_a_request_that_is_delivered_again_does_not_reset_the_context(desk):
    desk.lookup = {"execute": lambda _, runtime: runtime.set_context({"checked": True})}
    desk.refund = {"execute": lambda _, runtime: runtime.context, "require_approval": True}
    desk.run(calls(lookup("k1")), calls(FIRST), says(ANSWER), context={"checked": False})
    desk.store.decide("r", "c1", "approve")
    desk.run(context={"checked": False})
    assert json.loads(desk.told["c1"]) == {"checked": True}


def test_an_answer_to_a_review_that_is_delivered_again_answers_no_other(desk):
    desk.definition["human_review"] = lambda seen: seen.step_index < 2 and AgentHumanReviewRequest("look")
    desk.run(says("Draft."), says("Second draft."), says(ANSWER))
    for message_id, status in (("m1", "waiting_for_human"), ("m2", "completed")):
        for _ in range(2):
            assert desk.go_on(human_input="Kinder.", message_id=message_id).run.status == status
    assert desk.world.shown[-1]["user_messages"] == [REQUEST, "Kinder.", "Kinder."]


def test_an_answer_to_a_review_that_comes_again_without_an_id_does_not_pay_twice(desk):
    desk.definition["human_review"] = lambda seen: seen.step_index == 0 and AgentHumanReviewRequest("look")
    desk.run(says("Pay?"), calls(FIRST), says(ANSWER), calls(FIRST | {"id": "c2"}), says(ANSWER))
    assert desk.go_on(human_input="yes").output == ANSWER
    assert (kinds_in(desk.go_on(human_input="yes")), len(desk.world.ledger)) == ([("c2", "approval")], 1)


def test_an_output_schema_cannot_make_a_success_of_an_mcp_error(desk):
    declined = {"content": [{"type": "text", "text": "card expired"}], "isError": True}
    desk.refund = {"execute": lambda *_: declined, "output_schema": lambda result: result["content"]}
    desk.run()
    assert "card expired" in json.loads(desk.told["c1"])["error"]
    assert list(desk.store.events("r", type="tool.succeeded")) == []


def test_coercion_and_defaults_do_not_make_another_write(desk):
    class Refund(BaseModel):
        order_id: str
        amount_cents: int
        currency: str = "EUR"

    desk.refund = {"execute": lambda input, _: desk.world.refund(input.order_id, 1), "input_schema": Refund}
    again = call("c2", "refund", order_id="A-1", amount_cents="500", currency="EUR")
    paused = desk.run(calls(FIRST), calls(again), says(ANSWER))
    assert (kinds_in(paused), len(desk.world.ledger)) == ([("c2", "approval")], 1)


def test_a_stream_that_is_cancelled_while_a_write_runs_is_cancelled_though_a_call_waits(desk):
    paying, cancelled = threading.Event(), threading.Event()

    def refund(input, _):
        paying.set()
        cancelled.wait(30)
        return desk.world.refund(**input)

    desk.refund, desk.lookup["require_approval"] = {"execute": refund}, True
    desk.world.script = [calls(FIRST, lookup("k1")), says(ANSWER)]
    stream = desk.agent.stream(input=REQUEST, run_id="r", client=Scripted(desk.world.model))
    paying.wait(30)
    stream.cancel()
    cancelled.set()
    with pytest.raises(InterruptedError):
        stream.result()
    assert (desk.store.state("r").status, desk.store.call("r", "c1").settled) == ("cancelled", "succeeded")
