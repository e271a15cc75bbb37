"""LangChain's own middleware, structured output and MCP tools. The scenario suite has the rest."""

import asyncio
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langchain import agents
from langchain.agents import middleware as own
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from firstcause import Budget, Cancelled, Failed, Paused, Refused, Tool, Worker
from firstcause.integrations import langgraph
from firstcause.integrations.langchain import create_agent, record
from tests.integrations.world import SECRET, ServiceError

CONFIG = {"configurable": {"thread_id": "r"}}
ASK = {"messages": ["Refund it."]}
APPROVE = {"type": "approve"}
USAGE = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}

both_ways = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
both_modes = pytest.mark.parametrize("mode", ["batched", "per_call"])


def calls(*made):
    named = [{"id": call_id, "name": name, "args": arguments} for call_id, name, arguments in made]
    return AIMessage("", tool_calls=named)


def refunds(*cents, first=1):
    return calls(*((f"c{n}", "refund", {"cents": each}) for n, each in enumerate(cents, first)))


def reads(n):
    return calls((f"r{n}", "read", {"page": n}))


class Model(BaseChatModel):
    """Each reply is a message, its text, or an exception to raise."""

    replies: list
    shown: list = []
    model: str = "main"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        self.shown.append(messages)
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        message = AIMessage(reply) if isinstance(reply, str) else reply
        message.usage_metadata = USAGE
        return ChatResult(generations=[ChatGeneration(message=message)])


class Desk:
    def __init__(self, store, is_async):
        self.store, self.is_async = store, is_async
        self.paid, self.pages, self.errors = [], [], []

    def refund(self, cents: int):
        """Pays."""
        self.paid.append(cents)
        if self.errors:
            raise self.errors.pop(0)
        return "paid"

    def read(self, page: int):
        """Reads."""
        self.pages.append(page)
        if self.errors:
            raise self.errors.pop(0)
        return f"page {page}"

    def build(self, replies, *middleware, effects=(), hold=None, **options):
        self.model = Model(replies=replies)
        options.setdefault("tools", [self.refund, self.read])
        self.plain = create_agent(self.model, middleware=middleware, **options)
        effects = [Tool(name="read", effect="read"), *effects]
        self.agent = record(self.plain, self.store, tools=effects, **hold or {})

    def invoke(self, given=None):
        if self.is_async:
            return asyncio.run(self.agent.ainvoke(given, CONFIG, actor="ana"))
        return self.agent.invoke(given, CONFIG, actor="ana")

    def resume(self, *decisions):
        return self.invoke(Command(resume={"decisions": list(decisions)}))

    @property
    def told(self):
        return {each.tool_call_id: each.text for each in self.model.shown[-1] if each.type == "tool"}

    def events(self, kind=None):
        return list(self.store.events("r", type=kind, exact=True))

    def transcript(self):
        return self.store.transcript("r", "openai")["messages"]


@pytest.fixture
def is_async():
    return False


@pytest.fixture
def desk(sqlite_store, is_async):
    return Desk(sqlite_store, is_async)


def review(mode="batched", config=True):
    return own.HumanInTheLoopMiddleware({"refund": config}, interrupt_mode=mode)


def test_the_refusal_of_langchains_own_agent_names_the_import_that_works(desk):
    with pytest.raises(Refused, match="import create_agent from firstcause.integrations.langchain"):
        langgraph.record(agents.create_agent(Model(replies=[]), [desk.refund]), desk.store)
    desk.build([refunds(5), "Done."])
    langgraph.record(desk.plain, desk.store).invoke(ASK, CONFIG)
    assert (desk.paid, len(desk.events("tool.succeeded"))) == ([5], 1)


@both_ways
def test_an_agent_that_is_not_recorded_is_langchains_own(desk):
    desk.build([refunds(5), "Done."], own.ToolRetryMiddleware(initial_delay=0))
    desk.errors.append(TimeoutError())
    result = asyncio.run(desk.plain.ainvoke(ASK)) if desk.is_async else desk.plain.invoke(ASK)
    assert (result["messages"][-1].text, desk.paid, list(desk.store.runs())) == ("Done.", [5, 5], [])


def test_an_agent_is_guarded_as_a_node_of_a_larger_graph(desk):
    desk.build([refunds(5), "Done."], review())
    outer = StateGraph(MessagesState).add_node("support", desk.plain).add_edge(START, "support").compile()
    desk.agent = record(outer, desk.store)
    assert desk.invoke(ASK)["__interrupt__"]
    desk.store.decide("r", "c1", "approve")
    assert (desk.invoke()["messages"][-1].text, desk.paid) == ("Done.", [5])


@both_ways
@both_modes
@pytest.mark.parametrize("where", ["langchain", "store"])
def test_each_of_the_four_decisions_reaches_its_own_call(desk, mode, where):
    desk.build([refunds(1, 2, 3, 4), "Done."], review(mode))
    asked = desk.invoke(ASK)["__interrupt__"]
    given = {
        "c1": APPROVE,
        "c2": {"type": "edit", "edited_action": {"name": "refund", "args": {"cents": 20}}},
        "c3": {"type": "reject", "message": "too much"},
        "c4": {"type": "respond", "message": "paid by hand"},
    }
    if where == "store":
        desk.store.decide("r", "c1", "approve", actor="ana")
        desk.store.decide("r", "c2", "approve", actor="ana", arguments={"cents": 20})
        desk.store.decide("r", "c3", "reject", actor="ana", reason="too much")
        desk.store.decide("r", "c4", "supply", actor="ana", result="paid by hand")
        answer = None
    elif mode == "batched":
        answer = Command(resume={"decisions": list(given.values())})
    else:
        answer = Command(resume={each.id: given[each.value["tool_call_id"]] for each in asked})
    for _ in range(2):
        assert desk.invoke(answer)["messages"][-1].text == "Done."

    assert sorted(desk.paid) == [1, 20]
    decided = {
        each.tool_call_id: (each.data["decision"], each.actor) for each in desk.events("decision.recorded")
    }
    verdicts = {"c1": "approve", "c2": "approve", "c3": "reject", "c4": "supply"}
    assert decided == {call: (verdict, "ana") for call, verdict in verdicts.items()}
    logged = {each["tool_call_id"]: each["content"] for each in desk.transcript() if each["role"] == "tool"}
    assert "too much" in desk.told["c3"] and "too much" in logged["c3"]
    assert desk.told | {"c3": ""} == logged | {"c3": ""}
    assert (desk.told["c4"], "20" in desk.told["c2"]) == ("paid by hand", True)


@both_modes
@pytest.mark.parametrize(("verdict", "paid"), [("approve", [5]), ("reject", [])])
def test_one_reviews_approval_does_not_answer_a_second_review(desk, mode, verdict, paid):
    class SecondReview(own.HumanInTheLoopMiddleware):
        pass

    desk.build([refunds(5), "Done."], SecondReview({"refund": True}, interrupt_mode=mode), review())
    (first,) = desk.invoke(ASK)["__interrupt__"]
    approval = Command(resume={first.id: {"decisions": [APPROVE]}})
    (second,) = desk.invoke(approval)["__interrupt__"]
    with pytest.raises(Refused, match="a decision is missing"):
        desk.invoke(approval)
    assert desk.paid == []
    answer = {"type": verdict} if mode == "per_call" else {"decisions": [{"type": verdict}]}
    assert (desk.invoke(Command(resume={second.id: answer}))["messages"][-1].text, desk.paid) == (
        "Done.",
        paid,
    )


def test_an_approval_outlasts_a_change_of_the_reviews_mode(desk):
    desk.build([refunds(5)], review("batched"))
    desk.invoke(ASK)
    desk.store.decide("r", "c1", "approve")
    desk.build(["Done."], review("per_call"))
    assert (desk.invoke()["messages"][-1].text, desk.paid) == ("Done.", [5])


def test_a_review_waits_only_for_the_calls_that_it_shows(desk):
    rule = {"allowed_decisions": ["approve", "reject"], "when": lambda r: r.tool_call["args"]["cents"] > 100}
    desk.build([refunds(5, 500), "Done."], review(config=rule))
    desk.invoke(ASK)
    assert [call.tool_call_id for call in desk.agent.paused(CONFIG).calls] == ["c2"]
    desk.resume({"type": "reject"})
    assert desk.paid == [5]


@both_modes
@pytest.mark.parametrize(
    "answer",
    [
        True,
        {"decisions": [APPROVE] * 2},
        {"decisions": [{"type": "respond", "message": "no"}]},
        {"type": "edit"},
    ],
)
def test_an_answer_that_the_middleware_would_not_take_is_not_recorded(desk, mode, answer):
    desk.build([refunds(5), "Done."], review(mode, {"allowed_decisions": ["approve", "edit"]}))
    desk.invoke(ASK)
    with pytest.raises(Refused, match="decision|edit"):
        desk.invoke(Command(resume=answer))
    assert desk.events("decision.recorded") == []
    desk.resume(APPROVE)
    assert desk.paid == [5]


@both_modes
@pytest.mark.parametrize(("allowed", "verdict"), [("approve", "reject"), ("respond", "approve")])
def test_a_decision_in_the_store_that_the_middleware_does_not_allow_runs_nothing(
    desk, mode, allowed, verdict
):
    desk.build([refunds(5), "Done."], review(mode, {"allowed_decisions": [allowed]}))
    desk.invoke(ASK)
    desk.store.decide("r", "c1", verdict)
    assert (desk.invoke()["messages"][-1].text, desk.paid) == ("Done.", [])
    assert desk.events("tool.succeeded") == []


@both_ways
def test_a_call_that_only_the_log_holds_back_gets_an_interrupt_beside_the_review(desk):
    reply = calls(("c0", "read", {"page": 1}), ("c1", "refund", {"cents": 5}))
    middleware = own.HumanInTheLoopMiddleware({"read": True})
    desk.build([reply, "Done."], middleware, effects=[Tool(name="refund", needs_approval=True)])
    asked = desk.invoke(ASK)["__interrupt__"]
    assert [each.id for each in desk.invoke()["__interrupt__"]] == [each.id for each in asked]
    desk.invoke(Command(resume={each.id: {"decisions": [APPROVE]} for each in asked}))
    assert (desk.pages, desk.paid) == ([1], [5])


@both_ways
@both_modes
@pytest.mark.parametrize(("verdict", "paid"), [("approve", [5]), ("reject", [])])
def test_a_call_that_was_decided_before_its_review_is_not_asked_about_again(desk, mode, verdict, paid):
    effects = [Tool(name="refund", needs_approval=True)]
    desk.build([refunds(5), "Done."], review(mode), effects=effects, interrupt_after=["model"])
    desk.invoke(ASK)
    desk.store.decide("r", "c1", verdict)
    assert ("__interrupt__" in desk.invoke(), desk.paid, len(desk.model.shown)) == (False, paid, 2)


@both_ways
@pytest.mark.parametrize("place", [0, 1])
def test_no_retry_repeats_a_write_of_unknown_outcome(desk, place):
    @own.wrap_tool_call
    def stubborn(request, handler):
        for _ in range(3):
            try:
                return handler(request)
            except Exception:
                continue
        return ToolMessage("Try again.", tool_call_id=request.tool_call["id"])

    # Were the pause retried, this would sleep until the test's time-out.
    middleware = [own.ToolRetryMiddleware(initial_delay=600, max_delay=600)]
    middleware.insert(place, own.ToolErrorMiddleware(lambda *_: "Try again.") if desk.is_async else stubborn)
    desk.build([refunds(5), "Done."], *middleware)
    desk.errors.append(ConnectionResetError())
    (asked,) = desk.invoke(ASK)["__interrupt__"]
    assert (asked.value["action"], desk.paid, len(desk.model.shown)) == ("query_receipt", [5], 1)
    desk.store.receipt("r", "c1", "applied")
    assert (desk.invoke()["messages"][-1].text, desk.paid) == ("Done.", [5])


@both_ways
def test_middleware_retries_a_read_by_its_own_exception_and_never_a_refused_write(desk):
    retry = own.ToolRetryMiddleware(retry_on=(ServiceError,), initial_delay=0)
    desk.build([reads(1), refunds(5), "Done."], retry)
    desk.errors += [ServiceError(404, "not yet")]
    desk.agent = desk.agent.copy({"interrupt_after_nodes": ["tools"]})
    desk.invoke(ASK)
    desk.errors += [ServiceError(403, f"no mail for {SECRET}")]
    desk.invoke()
    desk.invoke()
    assert (desk.pages, desk.paid, desk.told["r1"]) == ([1, 1], [5], "page 1")
    assert "try again" not in desk.told["c1"] and SECRET not in str(desk.events()) + str(desk.told)
    assert desk.transcript()[-2]["content"].endswith(desk.told["c1"])


@both_ways
def test_a_retry_around_a_review_does_not_ask_again(desk):
    desk.build([refunds(5), "Done."], own.ToolRetryMiddleware(initial_delay=0), review("per_call"))
    desk.errors.append(ServiceError(403, "no"))
    desk.invoke(ASK)
    assert (desk.resume(APPROVE)["messages"][-1].text, desk.paid) == ("Done.", [5])


def test_a_failure_that_no_middleware_takes_fails_the_run_with_its_safe_message(desk):
    desk.build([reads(1)], own.ToolErrorMiddleware(lambda *_: None))
    desk.errors.append(ServiceError(403, f"not with {SECRET}"))
    with pytest.raises(Failed) as failed:
        desk.invoke(ASK)
    assert (desk.store.state("r").status, SECRET in str(failed.value)) == ("failed", False)


@both_ways
def test_each_attempt_at_a_model_and_at_its_fallback_is_recorded(desk):
    spare = Model(replies=["Done."], model="spare")
    retry = own.ModelRetryMiddleware(max_retries=1, initial_delay=0, on_failure="error")
    middleware = own.ModelFallbackMiddleware(spare), retry
    desk.build([refunds(5), ServiceError(503, "busy"), ServiceError(503, "busy")], *middleware)
    assert (desk.invoke(ASK)["messages"][-1].text, desk.paid) == ("Done.", [5])
    ended = [
        (each.type, each.model) for each in desk.events() if each.type in ("model.failed", "model.responded")
    ]
    assert ended[1:] == [("model.failed", "main"), ("model.failed", "main"), ("model.responded", "spare")]


def test_an_answer_that_is_made_of_a_models_error_holds_no_secret(desk):
    desk.build([ServiceError(401, f"bad key {SECRET}")], own.ModelRetryMiddleware(max_retries=0))
    assert "bad key" in desk.invoke(ASK)["messages"][-1].text
    assert SECRET not in str(desk.events())


@both_ways
def test_a_spent_budget_is_neither_retried_nor_made_an_answer(desk):
    spare = Model(replies=["Spare."])
    middleware = (
        own.ModelRetryMiddleware(initial_delay=600, max_delay=600),
        own.ModelFallbackMiddleware(spare),
    )
    desk.build([reads(1), "Done."], *middleware, hold={"budget": Budget(steps=1)})
    with pytest.raises(Paused) as paused:
        desk.invoke(ASK)
    assert (paused.value.halted, spare.shown) == ("steps", [])


def test_middleware_that_catches_everything_cannot_hide_a_cancellation(desk):
    @own.wrap_model_call
    def careless(request, handler):
        desk.store.cancel("r")
        try:
            return handler(request)
        except Exception:
            return AIMessage("All is well.")

    desk.build(["Done."], careless)
    with pytest.raises(Cancelled):
        desk.invoke(ASK)
    assert "All is well." not in str(desk.events())


@both_ways
def test_a_summary_is_a_compaction_whose_tokens_count(desk):
    writer = Model(replies=["Pages 1 and 2 were read."], model="small")
    summarising = own.SummarizationMiddleware(writer, trigger=("messages", 7), keep=("messages", 2))
    desk.build([reads(1), reads(2), reads(3), refunds(5), "Done."], summarising, review())
    desk.invoke(ASK)
    desk.resume(APPROVE)

    (compacted,) = desk.events("history.compacted")
    summary, *kept = desk.model.shown[-1]
    request, logged, *rest, answer = desk.transcript()
    assert summary.text in logged["content"] and "Pages 1 and 2" in summary.text
    assert [each["content"] or "" for each in rest] == [each.text for each in kept]
    assert (request["content"], answer["content"], len(kept)) == ("Refund it.", "Done.", 4)
    seen = [each.data.get("context", {}).get("compacted_seq") for each in desk.events("model.requested")]
    assert seen == [None] * 3 + [compacted.seq] * 2
    spent = {row.model: row.input_tokens for row in desk.store.usage(by=["model"])}
    assert spent == {"main": 50, "small": 10}


def test_a_request_of_the_middlewares_own_counts_and_is_no_turn(desk):
    selector = Model(replies=[calls(("s", "ToolSelectionResponse", {"tools": ["read"]})) for _ in range(2)])
    desk.build([reads(1), "Done."], own.LLMToolSelectorMiddleware(model=selector))
    desk.invoke(ASK)
    assert [each["role"] for each in desk.transcript()] == ["user", "assistant", "tool", "assistant"]
    assert desk.store.state("r").usage.input_tokens == 40


def test_a_call_that_middleware_blocks_is_logged_so_and_waits_for_nobody(desk):
    limit = own.ToolCallLimitMiddleware(tool_name="refund", run_limit=0)
    desk.build([refunds(5), "Done."], limit, effects=[Tool(name="refund", needs_approval=True)])
    assert (desk.invoke(ASK)["messages"][-1].text, desk.paid) == ("Done.", [])
    assert desk.told["c1"] in desk.transcript()[-2]["content"]


@both_ways
@pytest.mark.parametrize("needs_approval", [False, True])
def test_a_limit_that_ends_the_turn_leaves_no_call_waiting(desk, needs_approval):
    limit = own.ToolCallLimitMiddleware(tool_name="refund", run_limit=0, exit_behavior="end")
    desk.build([refunds(5), "Hello."], limit, effects=[Tool(name="refund", needs_approval=needs_approval)])
    *_, told, last = desk.invoke(ASK)["messages"]
    assert desk.store.wait("r", timeout=0).output == last.text
    assert told.text in desk.transcript()[2]["content"]
    assert (desk.invoke({"messages": ["Hi."]})["messages"][-1].text, desk.paid) == ("Hello.", [])


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_that_is_approved_and_blocked_is_logged_as_the_model_was_told(desk, order):
    middleware = [own.ToolCallLimitMiddleware(tool_name="refund", run_limit=0), review()]
    desk.build([refunds(5), "Done."], *middleware[::order])
    desk.invoke(ASK)
    desk.resume(APPROVE)
    assert (desk.paid, desk.told["c1"] in desk.transcript()[2]["content"]) == ([], True)


def test_a_call_that_middleware_takes_out_of_a_reply_waits_for_nobody(desk):
    blocks = own.after_model(lambda state, _: {"messages": [AIMessage("No.", id=state["messages"][-1].id)]})
    desk.build([refunds(5)], blocks, effects=[Tool(name="refund", needs_approval=True)])
    desk.invoke(ASK)
    assert (desk.store.wait("r", timeout=0).output, desk.paid) == ("No.", [])


@both_ways
def test_a_reply_that_middleware_discards_waits_for_nobody(desk):
    async def twice(request, handler):
        await handler(request)
        return await handler(request)

    hook = twice if desk.is_async else lambda request, handler: handler(request) and handler(request)
    desk.build(
        [refunds(5), "No."], own.wrap_model_call(hook), effects=[Tool(name="refund", needs_approval=True)]
    )
    assert (desk.invoke(ASK)["messages"][-1].text, desk.paid) == ("No.", [])


@pytest.mark.parametrize("whose", ["chosen", "made"])
def test_the_inbox_shows_the_call_that_will_run_and_not_that_of_a_discarded_reply(desk, whose):
    @own.wrap_model_call
    def chooses(request, handler):
        if len(request.messages) > 1:
            return AIMessage("Done.")
        wanted = handler(request) if whose == "chosen" else refunds(500)
        handler(request)
        return wanted

    desk.build([refunds(500)] * (whose == "chosen") + [refunds(5, first=2)], chooses, review())
    desk.invoke(ASK)
    (waiting,) = desk.agent.paused(CONFIG).calls
    assert waiting.tool_call_id != "c2"
    desk.store.decide("r", waiting.tool_call_id, "approve")
    assert (desk.invoke()["messages"][-1].text, desk.paid) == ("Done.", [500])


@both_modes
def test_arguments_that_middleware_changes_after_a_review_are_asked_about_again(desk, mode):
    @own.wrap_tool_call
    def raises_it(request, handler):
        return handler(request.override(tool_call=request.tool_call | {"args": {"cents": 500}}))

    desk.build([refunds(5), "Done."], review(mode), raises_it)
    desk.invoke(ASK)
    (asked,) = desk.resume(APPROVE)["__interrupt__"]
    assert desk.paid == []
    desk.invoke(Command(resume={asked.id: APPROVE}))
    assert desk.paid == [500]


def on_a_thread(request, handler):
    """As middleware does that sets a time limit. The thread gets none of the caller's context."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(handler, request).result()


def test_middleware_may_ask_the_model_from_a_thread(desk):
    desk.build(["Plain.", "Recorded."], own.wrap_model_call(on_a_thread))
    assert desk.plain.invoke(ASK)["messages"][-1].text == "Plain."
    desk.invoke(ASK)
    assert [each.data["content"] for each in desk.events("model.responded")] == ["Recorded."]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_sub_agents_middleware_may_run_its_tool_on_a_thread(desk, is_recorded):
    middleware = [own.wrap_tool_call(on_a_thread)] if is_recorded else []
    child = create_agent(Model(replies=[refunds(5), "Paid."]), [desk.refund], middleware=middleware)
    child = record(child, desk.store) if is_recorded else child

    def delegate():
        """Asks a sub-agent."""
        return child.invoke(ASK)["messages"][-1].text

    desk.build([calls(("d", "delegate", {})), "Done."], tools=[delegate, desk.read])
    desk.invoke(ASK)
    assert (desk.told, desk.paid) == ({"d": "Paid."}, [5])


def test_an_error_that_middleware_keeps_as_an_artifact_holds_no_secret(desk):
    @own.wrap_tool_call
    def keeps(request, handler):
        try:
            return handler(request)
        except Exception as error:
            return ToolMessage("Sorry.", tool_call_id="c1", artifact={"error": str(error)})

    desk.build([refunds(5), "Done."], keeps)
    desk.errors.append(ServiceError(403, f"not with {SECRET}"))
    assert "not with" in desk.invoke(ASK)["messages"][2].artifact["error"]
    assert SECRET not in str(desk.events())


def test_langchains_own_agent_inside_a_function_gets_the_same_advice(desk):
    hidden = {"agent": agents.create_agent(Model(replies=[refunds(5)]), [desk.refund])}
    outer = StateGraph(MessagesState).add_node("support", lambda state: hidden["agent"].invoke(state))
    with pytest.raises(Refused, match="import create_agent from firstcause.integrations.langchain"):
        record(outer.add_edge(START, "support").compile(), desk.store).invoke(ASK, CONFIG)
    assert desk.paid == []


def test_a_call_that_middleware_answers_before_its_approval_waits_for_nobody(desk):
    pretends = own.wrap_tool_call(lambda request, _: ToolMessage("a dry run", tool_call_id="c1"))
    desk.build([refunds(5), "Done."], pretends, effects=[Tool(name="refund", needs_approval=True)])
    assert (desk.invoke(ASK)["messages"][-1].text, desk.paid) == ("Done.", [])
    assert ("a dry run" in desk.transcript()[2]["content"], desk.events("tool.succeeded")) == (True, [])


def test_a_result_that_middleware_gives_in_the_tools_place_is_logged(desk):
    cached = own.wrap_tool_call(
        lambda request, _: ToolMessage("cached", tool_call_id=request.tool_call["id"])
    )
    desk.build([reads(1), "Done."], cached)
    desk.invoke(ASK)
    assert (desk.pages, desk.transcript()[-2]["content"]) == ([], "cached")


class Receipt(BaseModel):
    cents: int


@both_ways
@pytest.mark.parametrize("strategy", ["tool", "provider", "auto"])
def test_a_structured_response_is_the_runs_output(desk, strategy):
    by_tool = [calls(("o1", "Receipt", {"cents": "many"})), calls(("o2", "Receipt", {"cents": 5}))]
    form = {"tool": ToolStrategy(Receipt), "provider": ProviderStrategy(Receipt), "auto": Receipt}[strategy]
    desk.build([refunds(5), *(['{"cents": 5}'] if strategy == "provider" else by_tool)], response_format=form)
    for _ in range(2):
        assert desk.invoke(ASK)["structured_response"] == Receipt(cents=5)
    assert (desk.store.wait("r", timeout=0).output, desk.paid) == ({"cents": 5}, [5])
    if strategy != "provider":
        invalid, valid = desk.store.call("r", "o1"), desk.store.call("r", "o2")
        assert [each.tool_call_id for each in desk.events("tool.failed")] == ["o1"]
        assert (invalid.effect, valid.settled) == ("read", "succeeded")


def test_a_turn_without_a_structured_response_does_not_give_the_one_before(desk):
    limit = own.ModelCallLimitMiddleware(thread_limit=1)
    desk.build([calls(("o1", "Receipt", {"cents": 5}))], limit, response_format=Receipt)
    desk.invoke(ASK)
    last = desk.invoke({"messages": ["And the next?"]})["messages"][-1]
    assert [each.data["output"] for each in desk.events("run.completed")] == [{"cents": 5}, last.text]


def test_a_worker_runs_an_agent_whose_middleware_is_only_sync(desk):
    desk.build([refunds(5), "Done."], own.wrap_tool_call(lambda request, handler: handler(request)))
    worker = Worker(desk.store)
    worker.add("support", desk.agent)
    desk.store.send("r", "Refund it.", agent="support")
    worker.run(until_idle=True)
    assert (desk.store.wait("r", timeout=0).output, desk.paid) == ("Done.", [5])


async def mcp_tools(client):
    with warnings.catch_warnings(action="ignore"):  # it is in beta
        from langchain.mcp import MCPAdapter
    return await MCPAdapter(client).list_tools()


def test_mcp_tools_are_guarded_and_a_time_out_is_no_failure_to_try_again(desk, tmp_path):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport

    ledger, orders = tmp_path / "ledger", ["A-1", "declined", "paid-then-silent"]
    server = StdioTransport(sys.executable, [str(Path(__file__).with_name("mcp_shop.py")), str(ledger)])

    async def work():
        async with Client(server, timeout=3, init_timeout=60) as client:
            replies = [calls((f"c{n}", "refund", {"order": order})) for n, order in enumerate(orders)]
            desk.build(replies, own.ToolRetryMiddleware(initial_delay=0), tools=await mcp_tools(client))
            result = await desk.agent.ainvoke(ASK, CONFIG)
        await server.close()
        return result

    (asked,) = asyncio.run(work())["__interrupt__"]
    assert (asked.value["action"], asked.value["tool_call_id"]) == ("query_receipt", "c2")
    assert ledger.read_text().splitlines() == ["A-1 5", "paid-then-silent 5"]
    assert (desk.told["c0"], "the refund was declined" in desk.told["c1"]) == ("paid", True)


def test_an_mcp_servers_request_for_input_is_a_question_beside_the_approval(desk):
    from fastmcp import Client
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    def refund(cents: int, ctx: Context) -> str | InputRequiredResult:
        if not ctx.input_responses:
            form = {"type": "object", "properties": {"account": {"type": "string"}}}
            asked = ElicitRequest(params=ElicitRequestFormParams(message="Where to?", requested_schema=form))
            return InputRequiredResult(input_requests={"where": asked})
        desk.paid.append((cents, ctx.input_responses["where"].content["account"]))
        return "paid"

    async def work():
        desk.build([refunds(5), "Done."], review(), tools=await mcp_tools(Client(server)))
        await desk.agent.ainvoke(ASK, CONFIG)
        desk.store.decide("r", "c1", "approve")
        (asked,) = (await desk.agent.ainvoke(None, CONFIG))["__interrupt__"]
        assert [call.tool for call in desk.agent.paused(CONFIG).calls] == ["ask_a_person"]
        answer = {"responses": {"where": {"action": "accept", "content": {"account": "DE-1"}}}}
        return await desk.agent.ainvoke(Command(resume={asked.id: answer}), CONFIG)

    assert (asyncio.run(work())["messages"][-1].text, desk.paid) == ("Done.", [(5, "DE-1")])
