"""What is particular to pydantic-ai."""

import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    ToolApproved,
    UsageLimits,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from firstcause import Cancelled, Paused, Refused, Tool
from firstcause.integrations.pydantic_ai import RecordedAgent

PAY = [ToolCallPart("pay", {"cents": 5}, "c1")]
DONE = [TextPart("Done.")]
APPROVE = DeferredToolResults(approvals={"c1": True})


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


class Desk:
    """An agent on a script, with a tool that pays."""

    def __init__(self, store, *script, requires_approval=True, **options):
        self.script, self.paid, self.shown = list(script), [], []
        options.setdefault("output_type", [str, DeferredToolRequests])
        self.agent = Agent(FunctionModel(self.respond, stream_function=self.stall), name="a", **options)
        self.agent.tool_plain(requires_approval=requires_approval)(self.pay)
        self.recorded = RecordedAgent(self.agent, store, tools=[Tool(name="pay", effect="write")])

    def respond(self, messages, _):
        self.shown = list(messages)
        return ModelResponse(self.script.pop(0))

    async def stall(self, *_):
        yield "Do"
        await asyncio.Event().wait()

    def pay(self, cents: int):
        self.paid.append(cents)
        return "paid"

    def run(self, prompt=None, **options):
        return self.recorded.run_sync(prompt, run_id="r1", **options)


def test_the_usual_pause_and_resume_needs_no_run_id(store):
    desk = Desk(store, PAY, DONE)
    paused = desk.recorded.run_sync("Pay.")
    result = desk.recorded.run_sync(message_history=paused.all_messages(), deferred_tool_results=APPROVE)
    assert (result.output, desk.paid) == ("Done.", [5])
    assert [(run.run_id, run.status) for run in store.runs()] == [(result.conversation_id, "completed")]


def test_reasoning_pictures_and_prompts_survive_a_resume(store):
    thinking = ThinkingPart("Hm.", id="rs_1", signature="sealed", provider_name="function")
    picture = BinaryContent(b"\x89PNG\xff", media_type="image/png")
    desk = Desk(store, [thinking, *PAY], DONE, instructions="Be brief.", system_prompt="You pay.")
    before = desk.run(["Pay this.", picture]).all_messages()
    store.decide("r1", "c1", "approve")
    desk.run()
    assert [message.parts for message in desk.shown[:2]] == [message.parts for message in before[:2]]
    assert desk.shown[0].instructions == "Be brief." and thinking in desk.shown[1].parts
    assert sum("Be brief." in event.model_dump_json() for event in store.events("r1")) == 1


def test_a_stale_history_cannot_approve_a_later_call_with_the_same_id(store):
    desk = Desk(store, PAY, PAY, DONE)
    stale = {"message_history": desk.run("Pay.").all_messages(), "deferred_tool_results": APPROVE}
    second = desk.run(**stale)
    with pytest.raises(Refused, match="decision_required"):
        desk.run(**stale)
    assert desk.paid == [5]
    desk.run(message_history=second.all_messages(), deferred_tool_results=APPROVE)
    assert desk.paid == [5, 5]


def test_an_approval_with_other_arguments_is_a_decision_that_changes_them(store):
    desk = Desk(store, PAY, DONE)
    desk.run("Pay.")
    edit = ToolApproved(override_args={"cents": 3})
    for _ in range(2):
        desk.run(deferred_tool_results=DeferredToolResults(approvals={"c1": edit}))
    assert desk.paid == [3]


def test_a_tool_may_ask_for_approval_itself_and_another_for_an_outside_result(store):
    desk = Desk(store, [ToolCallPart("wire", {}, "c1"), ToolCallPart("ask", {}, "c2")], DONE)
    entered = []

    @desk.agent.tool
    def wire(ctx):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        entered.append("wire")

    @desk.agent.tool_plain
    def ask():
        entered.append("ask")
        raise CallDeferred

    for waiting in (desk.run("Go.").output, desk.run().output):
        assert [[part.tool_call_id for part in kind] for kind in (waiting.approvals, waiting.calls)] == [
            ["c1"],
            ["c2"],
        ]
    results = DeferredToolResults(approvals={"c1": True}, calls={"c2": {"answer": 42}})
    assert (desk.run(deferred_tool_results=results).output, entered) == ("Done.", ["ask", "wire"])
    assert [part.content for part in desk.shown[-1].parts] == [None, {"answer": 42}]


def test_a_decision_of_the_agents_own_handler_is_recorded(store):
    handler = HandleDeferredToolCalls(lambda _, requests: requests.build_results(approve_all=True))
    desk = Desk(store, PAY, DONE, capabilities=[handler])
    assert (desk.run("Pay.").output, desk.paid, store.call("r1", "c1").decision) == ("Done.", [5], "approve")


def test_an_agent_whose_output_cannot_say_that_a_call_waits_raises_paused(store):
    desk = Desk(store, PAY, DONE, output_type=str)
    for _ in range(2):
        with pytest.raises(Paused, match="c1"):
            desk.run("Pay.")
    store.decide("r1", "c1", "approve")
    assert (desk.run().output, desk.paid) == ("Done.", [5])


def test_a_retry_that_a_tool_asked_for_reaches_the_model_after_a_pause(store):
    desk = Desk(store, [ToolCallPart("check", {}, "c0"), *PAY], DONE)
    checks = []

    @desk.agent.tool_plain
    def check():
        checks.append(1)
        raise ModelRetry("Give the full name.")

    desk.run("Go.")
    assert (desk.run(deferred_tool_results=APPROVE).output, checks) == ("Done.", [1])
    told = desk.shown[-1].parts[0]
    assert (told.outcome, "Give the full name." in told.content) == ("retried", True)


def test_wrong_arguments_and_unknown_tools_are_errors_of_the_run(store):
    wrong = [ToolCallPart("pay", {"cents": "all"}, "c1"), ToolCallPart("steal", {}, "c2")]
    desk = Desk(store, wrong, DONE)
    assert (desk.run("Pay.").output, desk.paid) == ("Done.", [])
    failures = sorted(store.events("r1", type="tool.failed"), key=lambda each: each.tool_call_id)
    assert [(each.tool_call_id, each.category) for each in failures] == [("c1", "input"), ("c2", "input")]
    assert failures[0].data["error"]["fields"] == ["cents"]


def test_an_answer_that_a_validator_refuses_is_an_error_of_the_run(store):
    desk = Desk(store, [TextPart("No.")], DONE, output_type=str)

    @desk.agent.output_validator
    def finished(output):
        if output != "Done.":
            raise ModelRetry("Finish it.")
        return output

    assert desk.run("Go.").output == "Done."
    assert [each.step for each in store.events("r1", type="model.failed")] == [0]


def test_typed_output_comes_back_from_a_completed_run_and_a_next_turn_follows_it(store):
    class Total(BaseModel):
        cents: int

    script = ([ToolCallPart("final_result", {"cents": cents}, f"o{cents}")] for cents in (5, 6))
    desk = Desk(store, *script, output_type=Total)
    assert desk.run("Add up.").output == desk.run("Add up.").output == Total(cents=5)
    assert store.call("r1", "o5").settled == "succeeded"
    assert desk.run("Once more.").output == Total(cents=6)


def test_an_output_function_does_not_run_again_for_a_completed_run(store):
    sent = []

    def send(text: str) -> str:
        sent.append(text)
        return "sent"

    desk = Desk(store, [ToolCallPart("final_result", {"text": "hi"}, "o1")], output_type=send)
    assert (desk.run("Go.").output, desk.run("Go.").output, sent) == ("sent", "sent", ["hi"])


def test_the_same_words_are_a_new_turn_once_the_history_holds_their_answer(store):
    desk = Desk(store, DONE, [TextPart("Again.")])
    history = desk.run("Yes.").all_messages()
    assert desk.run("Yes.").output == "Done."
    assert [desk.run("Yes.", message_history=history).output for _ in range(2)] == ["Again.", "Again."]


def test_a_history_from_before_the_run_is_kept_in_its_log(store):
    desk = Desk(store, [TextPart("Hello.")], PAY, DONE)
    desk.run("Pay.", message_history=desk.agent.run_sync("Hi.").all_messages())
    store.decide("r1", "c1", "approve")
    desk.run()
    assert [message.parts[0].content for message in desk.shown[:3]] == ["Hi.", "Hello.", "Pay."]


def test_a_usage_limit_is_the_stop_reason(store):
    desk = Desk(store, PAY, DONE, requires_approval=False)
    with pytest.raises(UsageLimitExceeded):
        desk.run("Pay.", usage_limits=UsageLimits(request_limit=1))
    assert store.state("r1").stop_reason == "usage_limit"
    assert (desk.run().output, desk.paid) == ("Done.", [5])


@pytest.mark.parametrize("way", ["task", "leaving", "store"])
def test_every_way_to_cancel_a_stream_keeps_its_text(store, way):
    desk = Desk(store, DONE)

    async def read():
        async with desk.recorded.run_stream("Go.", run_id="r1") as result:
            async for _ in result.stream_text(debounce_by=None):
                if way == "leaving":
                    return
                if way == "task":
                    asyncio.current_task().cancel()
                else:
                    store.cancel("r1")

    async def cancelled():
        return await asyncio.gather(asyncio.wait_for(read(), 30), return_exceptions=True)

    (ending,) = asyncio.run(cancelled())
    assert (
        type(ending).__name__ == {"task": "CancelledError", "leaving": "NoneType", "store": "Cancelled"}[way]
    )
    (failure,) = store.events("r1", type="model.failed")
    assert (store.state("r1").status, failure.data["partial"]) == ("cancelled", {"content": "Do"})
    if way != "task":  # which is how Ctrl-C and a shutdown look
        with pytest.raises(Cancelled):
            desk.run()
        store.reopen("r1")
    assert desk.run().output == "Done."


def test_results_sent_again_without_their_history_do_not_approve_a_later_call_of_that_id(store):
    desk = Desk(store, PAY, [ToolCallPart("pay", {"cents": 900}, "c1")], DONE)
    desk.run("Pay.")
    paused = desk.run(deferred_tool_results=APPROVE)
    with pytest.raises(Refused, match="give the message_history"):
        desk.run(deferred_tool_results=APPROVE)
    assert desk.paid == [5]
    desk.run(message_history=paused.all_messages(), deferred_tool_results=APPROVE)
    assert desk.paid == [5, 900]


def test_a_sub_agent_that_waits_inside_a_write_says_what_to_do(store, caplog):
    child, parent = Desk(store, PAY), Desk(store, [ToolCallPart("delegate", {}, "c0")])

    @parent.agent.tool_plain
    async def delegate():
        return (await child.recorded.run("Pay.")).output

    with pytest.raises(Paused):
        parent.run("Have it paid.")
    assert "inside the write 'delegate'" in caplog.text and "idempotent_write" in caplog.text


def test_a_message_cannot_drop_an_approved_write_that_a_crash_cut_short(store):
    desk = Desk(store, PAY, DONE)
    desk.run("Pay.")
    store.decide("r1", "c1", "approve")
    with store.resume("r1") as run:
        run.append({"type": "tool.started", "tool_call_id": "c1"})
    with pytest.raises(Refused, match="without a message first"):
        desk.run("Thanks.")
