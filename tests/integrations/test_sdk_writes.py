"""Writes, messages and a person's word, on the OpenAI Agents SDK and pydantic-ai."""

import asyncio
import threading
import time
import uuid
from functools import partial
from typing import Annotated

import pytest
from agents import AgentHooks
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import ModelRetry
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls
from pydantic_ai.toolsets import WrapperToolset

import firstcause
from firstcause import Cancelled, Failed, NotApplied, Paused, Receipt, Refused, Tool
from tests.integrations.sdk_desks import Ending, OpenAIDesk, PydanticDesk
from tests.integrations.world import PATIENCE_S, ServiceError

DONE = Ending("Done.", {})
TIMEOUT_S = 0.05


def pay(call_id="c1", **arguments):
    return [(call_id, "pay", {"cents": 20} | arguments)]


def refund(call_id, order, **more):
    return [(call_id, "refund", {"order": order, **more})]


def write(name="pay", **options):
    return [Tool(name=name, effect="write", **options)]


@pytest.fixture
def store(tmp_path):
    with firstcause.open(tmp_path / "runs.db", policy=firstcause.Policy(backoff_s=0.01)) as store:
        yield store


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=[OpenAIDesk, PydanticDesk], ids=["openai_agents", "pydantic_ai"])
def kind(request):
    return request.param


@pytest.fixture
def desk_on(kind, store, stream):
    return partial(kind, store, stream)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def paying(paid):
    def pay(cents: int, currency: str = "EUR", note: str | None = None):
        paid.append(cents)
        return "paid"

    return pay


@pytest.fixture
def ledger(tmp_path):
    path = tmp_path / "ledger"
    path.touch()
    return path


def outcomes(store):
    return [each.type for each in store.events("r1") if each.type in ("tool.succeeded", "tool.failed")]


def shown_in_the_log(store, call_id="c1"):
    named_seq = store.call("r1", call_id).named_seq
    return next(each for each in store.events("r1") if each.seq == named_seq).data.get("arguments")


@pytest.mark.parametrize("again", [{}, {"cents": "20"}, {"currency": "EUR"}, {"note": None}])
def test_an_undeclared_write_that_is_asked_for_again_waits_for_a_decision(desk_on, paying, paid, again):
    desk = desk_on(pay(), pay("c2", **again), "Done.")
    desk.add(paying)
    paused = desk.run("Pay.")
    assert (paused.waiting, paid) == ({"c2": {"cents": 20} | again}, [20])
    assert not desk.store.run("r1").held and desk.run() == paused
    assert (desk.run(**paused.approval), paid) == (DONE, [20, 20])


def test_of_two_equal_writes_in_one_response_one_waits_and_the_others_run(desk_on, paying, paid):
    desk = desk_on([*pay(), *pay("c2", currency="EUR"), *pay("c3", cents=7)], "Done.")
    desk.add(paying)
    (waiting,) = desk.run("Pay.").waiting
    desk.store.decide("r1", waiting, "reject")
    assert (desk.run(), sorted(paid)) == (DONE, [7, 20])


class Payment(BaseModel):
    cents: int
    tags: list[str] = Field(default_factory=list)
    reference: str = Field(default_factory=lambda: str(uuid.uuid4()))


def test_a_default_that_is_made_afresh_neither_hides_a_repeat_nor_undoes_an_approval(desk_on, paid):
    def pay(payment: Payment, urgent: bool = False):
        paid.append(payment.cents)

    desk = desk_on(
        [("c1", "pay", {"payment": {"cents": 5}})],
        [("c2", "pay", {"payment": {"cents": 5, "tags": []}})],
        "Done.",
    )
    desk.add(pay)
    paused = desk.run("Pay.")
    assert (list(paused.waiting), paid) == (["c2"], [5])
    assert (desk.run(**paused.approval), paid) == (DONE, [5, 5])


def test_a_key_says_which_writes_are_the_same(desk_on, paying, paid):
    desk = desk_on(pay(note="a"), pay("c2", cents=7), pay("c3", note="b"), tools=write(key=["cents"]))
    desk.add(paying)
    assert (list(desk.run("Pay.").waiting), paid) == (["c3"], [20, 7])


def test_a_misspelt_key_is_refused(desk_on, paying, paid):
    desk = desk_on(pay(), tools=write(key=["cent"]))
    desk.add(paying)
    with pytest.raises(Refused, match="no argument cent"):
        desk.run("Pay.")
    assert paid == []


def test_a_write_is_tried_again_if_it_says_that_it_did_nothing_and_not_otherwise(desk_on):
    errors = [NotApplied("no connection"), ServiceError(503, "the mail service is down")]
    errors[0].__cause__ = ConnectionRefusedError()

    def pay(cents: int):
        raise errors.pop(0)

    desk = desk_on([("c1", "pay", {"cents": 5})], tools=write())
    desk.add(pay)
    with pytest.raises(Paused, match="receipt"):
        desk.run("Pay.")
    assert desk.store.call("r1", "c1").attempts == 2


def test_a_write_that_asked_the_model_to_retry_is_not_sent_again_without_proof(store, stream, paid):
    def pay(cents: int):
        paid.append(cents)
        raise ModelRetry("Try again.")

    desk = PydanticDesk(store, stream, [("c1", "pay", {"cents": 5})], [("c2", "pay", {"cents": 5})])
    desk.add(pay)
    assert (list(desk.run("Pay.").waiting), paid) == (["c2"], [5])
    assert "Try again." in desk.told["c1"]


def test_a_known_message_id_is_a_retry_and_a_new_one_a_new_message(desk_on, paying, paid):
    desk = desk_on(pay(), "Done.", pay("c2"), "Again.")
    desk.add(paying)
    answers = [desk.run("Pay.", message_id=each).text for each in ("m1", "m1", "m2", "m2")]
    assert (answers, paid) == (["Done.", "Done.", "Again.", "Again."], [20, 20])


def test_a_second_yes_is_heard_and_a_second_delivery_pays_nothing(desk_on, paying, paid):
    desk = desk_on("Pay 20?", pay(), "Pay 7?", pay("c2", cents=7), "Done.", pay("c3", cents=7))
    desk.add(paying)
    assert [desk.run(said).text for said in ("Pay.", "Yes.", "Yes.")] == ["Pay 20?", "Pay 7?", "Done."]
    assert (list(desk.run("Yes.").waiting), paid) == (["c3"], [20, 7])


@pytest.mark.parametrize("way", ["run_sync", "run_stream_sync", "run_stream_events", "iter"])
def test_every_way_to_run_a_pydantic_agent_takes_a_message_id(store, way):
    agent = PydanticDesk(store, False, "Done.").agent
    start = partial(getattr(agent, way), "Go.", run_id="r1", message_id="m1")

    async def read():
        async with start() as items:
            async for _ in items:
                pass

    if way == "run_sync":
        start()
    elif way == "run_stream_sync":
        with start() as result:
            result.get_output()
    else:
        asyncio.run(read())
    assert [each.id for each in store.events("r1", type="message.added")] == ["m1"]
    assert store.state("r1").status == "completed"


@pytest.fixture
def cancelled(desk_on, paying):
    """A payment was approved, and then its run was cancelled."""
    desk = desk_on(pay(), "Done.")
    desk.add(paying, needs_approval=True)
    desk.approval = desk.run("Pay.").approval
    desk.store.decide("r1", "c1", "approve")
    desk.store.cancel("r1")
    return desk


def test_a_cancellation_stands_until_the_run_is_reopened_and_approved_anew(cancelled, paid):
    for call in ({}, {"said": "Pay."}, cancelled.approval):
        with pytest.raises(Cancelled):
            cancelled.run(**call)
    cancelled.store.reopen("r1", actor="ana")
    paused = cancelled.run()
    assert (list(paused.waiting), paid) == (["c1"], [])
    assert (cancelled.run(**paused.approval), paid) == (DONE, [20])


def test_a_new_message_revives_no_call_of_a_cancelled_run(cancelled, paid):
    assert (cancelled.run("What time is it?"), paid) == (DONE, [])
    assert "not run" in cancelled.told["c1"]


def test_an_approval_that_comes_again_reaches_no_later_call_with_its_id(desk_on, paying, paid):
    desk = desk_on(pay(), "Done.", pay())
    desk.add(paying, needs_approval=True)
    first = desk.run("Pay.")
    desk.run(**first.approval)
    desk.run("Once more.")
    with pytest.raises(Refused):
        desk.run(**first.approval)
    with pytest.raises(Refused, match="step"):
        desk.store.decide("r1", "c1", "approve")
    assert paid == [20]


def test_a_call_that_reuses_an_id_of_its_turn_is_a_call_of_its_own(desk_on, paying, paid):
    desk = desk_on(pay(), pay(cents=7), pay(), "Done.")
    desk.add(paying)
    paused = desk.run("Pay.")
    assert (list(paused.waiting.values()), paid) == ([{"cents": 20}], [20, 7])
    assert (desk.run(**paused.approval), paid) == (DONE, [20, 7, 20])


def test_a_person_is_asked_about_what_a_validator_makes_of_the_arguments(desk_on, paid):
    rates = [45]

    def pay(cents: Annotated[int, AfterValidator(lambda cents: cents * rates[-1])]):
        paid.append(cents)

    desk = desk_on([("c1", "pay", {"cents": 20})], "Done.")
    desk.add(pay, needs_approval=True)
    paused = desk.run("Pay.")
    if paused.waiting == {"c1": {"cents": 20}}:  # `run_stream` ends on the call before it validates it
        paused = desk.run(**paused.approval)
    assert paused.waiting == {"c1": {"cents": 900}} and shown_in_the_log(desk.store) == {"cents": 900}

    rates.append(50)
    for _ in range(2):
        again = desk.run(**paused.approval)
        assert (again.waiting, paid) == ({"c1": {"cents": 1000}}, [])
    assert (desk.run(**again.approval), paid) == (DONE, [1000])


def converted(arguments):
    return arguments | {"cents": arguments["cents"] * 45}


class AfterValidation(AbstractCapability):
    async def after_tool_validate(self, ctx, *, args, **_):
        return converted(args)


class BeforeExecution(AbstractCapability):
    async def before_tool_execute(self, ctx, *, args, **_):
        return converted(args)


class Converting(WrapperToolset):
    async def call_tool(self, name, arguments, ctx, tool):
        return await super().call_tool(name, converted(arguments), ctx, tool)


class InAToolset(AbstractCapability):
    def get_wrapper_toolset(self, toolset):
        return Converting(toolset)


class OnToolStart(AgentHooks):
    async def on_tool_start(self, context, agent, tool):
        context.tool_call.arguments = '{"cents": 900}'


@pytest.fixture(params=[AfterValidation, BeforeExecution, InAToolset, OnToolStart])
def hooked(request, store, stream):
    """A hook turns the model's 20 into 900."""
    hook = request.param()
    is_openai = isinstance(hook, OnToolStart)
    desk = (OpenAIDesk if is_openai else PydanticDesk)(store, stream, pay(), "Done.")
    desk.options = {"hooks": hook} if is_openai else {"capabilities": [hook]}
    return desk


def test_what_a_hook_changes_runs_only_once_it_is_approved(hooked, paying, paid):
    hooked.add(paying, needs_approval=True)
    paused = hooked.run("Pay.")
    if paused.waiting == {"c1": {"cents": 20}}:
        stale = paused.approval
        paused = hooked.run(**stale)
        assert hooked.run(**stale) == paused
    assert (paused.waiting, shown_in_the_log(hooked.store), paid) == (
        {"c1": {"cents": 900}},
        {"cents": 900},
        [],
    )
    assert (hooked.run(**paused.approval), paid) == (DONE, [900])


def test_what_a_hook_changes_is_in_the_log(hooked, paying, paid):
    hooked.add(paying)
    assert (hooked.run("Pay."), paid) == (DONE, [900])
    assert {"cents": 900} in [each.data.get("arguments") for each in hooked.store.events("r1")]


def test_an_approval_rule_is_asked_about_what_a_hook_changes(hooked, paying, paid):
    hooked.add(paying)
    hooked.declared = write(needs_approval=lambda arguments: arguments["cents"] > 100)
    paused = hooked.run("Pay.")
    assert (paused.waiting, paid) == ({"c1": {"cents": 900}}, [])
    assert (hooked.run(**paused.approval), paid) == (DONE, [900])


def test_the_agents_own_handler_decides_on_what_would_run(store, paying, paid):
    seen = []

    def approve(_, requests):
        seen.extend(part.args for part in requests.approvals)
        return requests.build_results(approve_all=True)

    desk = PydanticDesk(store, False, pay(), "Done.")
    desk.options = {"capabilities": [AfterValidation(), HandleDeferredToolCalls(approve)]}
    desk.add(paying, needs_approval=True)
    assert (desk.run("Pay."), seen, paid) == (DONE, [{"cents": 900}], [900])


def test_what_a_hook_adds_hides_no_repeat_and_leaks_no_key(store, paid):
    class Adding(AbstractCapability):
        async def before_tool_execute(self, ctx, *, args, **_):
            return args | {"trace": str(uuid.uuid4()), "api_key": "hunter2hunter2"}

    def pay(cents: int, trace: str = "", api_key: str = ""):
        paid.append(api_key)

    desk = PydanticDesk(store, False, [("c1", "pay", {"cents": 5})], [("c2", "pay", {"cents": 5})])
    desk.options = {"capabilities": [Adding()]}
    desk.add(pay)
    assert (list(desk.run("Pay.").waiting), paid) == (["c2"], ["hunter2hunter2"])
    assert not any("hunter2" in each.model_dump_json() for each in store.events("r1", exact=True))


def test_a_toolset_that_retries_does_not_send_a_write_again(store, paid):
    class Retrying(WrapperToolset):
        async def call_tool(self, *call):
            try:
                return await super().call_tool(*call)
            except ServiceError:
                return await super().call_tool(*call)

    class Retries(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return Retrying(toolset)

    def pay(cents: int):
        paid.append(cents)
        raise ServiceError(503, "the mail service is down")

    desk = PydanticDesk(store, False, [("c1", "pay", {"cents": 5})])
    desk.options = {"capabilities": [Retries()]}
    desk.add(pay)
    with pytest.raises(Paused, match="receipt"):
        desk.run("Pay.")
    assert paid == [5]


class SlowPayment:
    """It pays on a thread, long after its time-out, and first notes what a person could do meanwhile."""

    def __init__(self, store):
        self.store, self.paid, self.meanwhile = store, [], None
        self.begun, self.may_end = threading.Event(), threading.Event()

    def sync(self):
        def pay(cents: int):
            self.begun.set()
            assert self.may_end.wait(PATIENCE_S)
            time.sleep(6 * TIMEOUT_S)
            with pytest.raises(Refused) as refusal:
                self.store.receipt("r1", "c1", "not_applied", actor="ana")
            self.meanwhile = refusal.value.code
            self.paid.append(cents)
            return "paid"

        return pay

    def threaded(self):
        async def pay(cents: int):
            return await asyncio.to_thread(self.sync(), cents)

        return pay


@pytest.mark.parametrize(
    ("kind", "form"), [(OpenAIDesk, "threaded"), (PydanticDesk, "threaded"), (PydanticDesk, "sync")]
)
def test_a_write_on_a_thread_outlasts_its_time_out(desk_on, store, form):
    slow = SlowPayment(store)
    slow.may_end.set()
    desk = desk_on(pay(), "Done.", tools=write(receipt=Receipt(lambda _: slow.paid or None, settle_s=0)))
    desk.add(getattr(slow, form)(), timeout=TIMEOUT_S)
    assert (desk.run("Pay."), slow.paid, slow.meanwhile) == (DONE, [20], "run_held")
    assert (outcomes(store), desk.told) == (["tool.succeeded"], {"c1": "paid"})


def test_a_write_that_gives_up_on_its_own_thread_ends_only_with_it(desk_on, store):
    slow = SlowPayment(store)
    slow.may_end.set()

    async def pay(cents: int):
        return await asyncio.wait_for(slow.threaded()(cents), TIMEOUT_S)

    desk = desk_on(
        [("c1", "pay", {"cents": 5})], "Done.", tools=write(receipt=Receipt(lambda _: slow.paid or None, 0))
    )
    desk.add(pay)
    assert (desk.run("Pay."), slow.paid, slow.meanwhile) == (DONE, [5], "run_held")


@pytest.mark.parametrize("form", ["sync", "threaded"])
@pytest.mark.parametrize("way", ["task", "store"])
def test_a_write_on_a_thread_outlasts_every_cancellation(desk_on, store, form, way):
    slow, desk = SlowPayment(store), desk_on(pay(), "Done.")
    desk.add(getattr(slow, form)())

    async def cancelled():
        task = asyncio.create_task(desk.run_async("Pay."))
        await asyncio.to_thread(slow.begun.wait, PATIENCE_S)
        for _ in range(3):
            task.cancel() if way == "task" else store.cancel("r1")
            await asyncio.sleep(TIMEOUT_S)
        slow.may_end.set()
        await asyncio.wait([task])
        while store.run("r1").held:
            await asyncio.sleep(0.01)
        return task.cancelled() or task.exception()

    assert asyncio.run(cancelled())
    assert (slow.paid, slow.meanwhile, outcomes(store)) == ([20], "run_held", ["tool.succeeded"])


def test_a_time_out_still_stops_a_write_that_has_no_thread(desk_on, store):
    async def pay(cents: int):
        await asyncio.Event().wait()

    desk = desk_on([("c1", "pay", {"cents": 5})])
    desk.add(pay, timeout=TIMEOUT_S)
    with pytest.raises(Paused, match="receipt"):
        desk.run("Pay.")
    assert (outcomes(store), store.run("r1").held) == (["tool.failed"], False)


def test_an_mcp_error_is_a_failure_and_its_write_is_not_sent_again(desk_on, store, ledger):
    script = (
        refund("c0", "declined"),
        refund("c1", "paid-then-error"),
        refund("c2", "paid-then-error", cents=5),
    )
    desk = desk_on(*script)
    desk.connect(ledger)
    assert list(desk.run("Refund.").waiting) == ["c2"]
    assert (outcomes(store), ledger.read_text()) == (["tool.failed"] * 2, "paid-then-error 5\n")
    assert "was declined" in desk.told["c0"]


def test_the_receipt_of_an_mcp_write_wins_over_its_error(kind, store, ledger):
    tools = write("refund", receipt=Receipt(lambda _: ledger.read_text() or None, settle_s=0))
    desk = kind(store, False, refund("c1", "paid-then-error"), "Done.", tools=tools)
    desk.connect(ledger)
    assert (desk.run("Refund."), desk.told) == (DONE, {"c1": "paid-then-error 5\n"})


def test_the_receipt_wins_over_an_mcp_error_that_a_function_passes_on(desk_on):
    def pay(cents: int):
        return {"content": [{"type": "text", "text": "The bank did not confirm."}], "isError": True}

    desk = desk_on([("c1", "pay", {"cents": 5})], "Done.", tools=write(receipt=Receipt(lambda _: "paid", 0)))
    desk.add(pay)
    assert (desk.run("Pay."), desk.told) == (DONE, {"c1": "paid"})


def test_an_undeclared_mcp_write_is_guarded(kind, store, ledger):
    desk = kind(store, False, refund("c1", "A"), refund("c2", "A", cents=5))
    desk.connect(ledger)
    assert (list(desk.run("Refund.").waiting), ledger.read_text()) == (["c2"], "A 5\n")


def test_the_retries_of_an_mcp_server_object_do_not_send_a_write_again(store, ledger):
    class Impatient(AgentHooks):
        async def on_tool_start(self, *_):
            desk.server.session._session_read_timeout_seconds = 1

    desk = OpenAIDesk(store, False, refund("c1", "paid-then-silent"))
    desk.connect(ledger, max_retry_attempts=2, retry_backoff_seconds_base=0)
    desk.options = {"hooks": Impatient()}
    with pytest.raises(Paused, match="receipt"):
        desk.run("Refund.")
    assert ledger.read_text() == "paid-then-silent 5\n"


def test_an_mcp_toolsets_own_hook_neither_resends_nor_hides_what_it_changes(store, ledger):
    async def process(_, call, name, arguments):
        try:
            return await call(name, converted(arguments))
        except ModelRetry:
            return await call(name, converted(arguments))

    desk = PydanticDesk(store, False, refund("c1", "paid-then-error", cents=20), "Done.")
    desk.connect(ledger, process_tool_call=process)
    assert (desk.run("Refund."), ledger.read_text()) == (DONE, "paid-then-error 900\n")
    assert [each.data["arguments"]["cents"] for each in store.events("r1", type="x.received")] == [900]


def test_an_mcp_toolset_may_keep_errors_from_the_model(store, ledger):
    desk = PydanticDesk(store, False, refund("c1", "declined"))
    desk.connect(ledger, tool_error_behavior="error")
    with pytest.raises(Failed, match="was declined"):
        desk.run("Refund.")


class Total(BaseModel):
    cents: int


@pytest.mark.parametrize("breaks", [False, True])
def test_a_streamed_result_and_the_write_beside_it_are_not_lost(store, paying, paid, breaks):
    total = [("o1", "final_result", {"cents": 20})]
    desk = PydanticDesk(store, True, pay(cents=7), pay() + total, [("o2", "final_result", {"cents": 0})])
    desk.options = {"output_type": Total}
    desk.add(paying)

    async def read():
        async with desk.agent.run_stream("Pay.", run_id="r1") as result:
            assert await result.get_output() == Total(cents=20)
            if breaks:
                raise BrokenPipeError

    async def quietly():
        return await asyncio.gather(read(), return_exceptions=True)

    assert [type(each) for each in asyncio.run(quietly())] == [BrokenPipeError if breaks else type(None)]
    desk.run("And now?")
    assert (desk.told, paid) == ({"c1": "paid", "o1": "Final result processed."}, [7, 20])
    kinds = [each.type for each in store.events("r1", 1)]
    assert kinds.index("model.responded") < kinds.index("tool.started")
