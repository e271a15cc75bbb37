"""Compactions and cut results: the model is sent less, and the log keeps everything."""

import asyncio

import pytest

import firstcause
from firstcause import Failed, Paused, Refused, Reply, Tool
from firstcause.adapter import RunLog
from firstcause.api.narration.events import summary as narrated
from firstcause.projections.providers import FORMATS
from firstcause.projections.transcripts import build_transcript
from tests.support.agents import Bank, Model, ServiceError, call, loop, time_out, types
from tests.support.provider_rules import check

LOOK = Tool(lambda n: f"page {n}", name="look", effect="read")


def looks(count):
    return [[call(f"c{n}", "look", n=n)] for n in range(count)]


def work(run, model, steps):
    for _ in range(steps):
        run.ask(model)
        run.run_tools()


def said(messages):
    """The last line of each message, or the id of its call."""
    return [
        each["content"].splitlines()[-1] if each.get("content") else each["tool_calls"][0]["id"]
        for each in messages
    ]


def too_long():
    error = ServiceError(400)
    error.code = "context_length_exceeded"
    return error


def seen_by_the_log(store):
    events = list(store.events("r", exact=True))
    requests = [each.seq for each in events if each.type == "model.requested"]
    return [build_transcript(events[:seq])["messages"] for seq in requests]


def test_a_summary_stands_in_for_the_earlier_steps_also_after_a_resume(quick, take):
    model = Model(*looks(4))
    with take(LOOK, system="Rules.") as run:
        work(run, model, 3)
        stored = run.compact("Two pages.", keep_steps=1)
        work(run, model, 1)
    expected = ["Rules.", "Pay.", "Two pages.", "c2", "page 2", "c3", "page 3"]
    assert said(quick.transcript("r")["messages"]) == expected
    assert said(quick.transcript("r", last_steps=1)["messages"]) == [*expected[:3], *expected[-2:]]
    assert loop(take(LOOK), model) == "done"
    assert said(model.seen[-1]) == expected
    assert seen_by_the_log(quick) == model.seen
    assert list(quick.events("r", type="model.requested"))[-1].data["context"] == {
        "compacted_seq": stored.seq
    }
    assert narrated(stored) == "a summary replaces steps 0 to 1 for the model: Two pages."
    assert len(RunLog.read(quick, "r").replies) == 5


def test_a_new_request_comes_after_the_summary_of_one_that_was_answered(quick):
    with quick.start("r", message="A long paste.") as run:
        run.ask(Model("Read."))
        run.say("And now?")
        run.compact("A paste was read.")
        assert said(run.transcript()["messages"]) == ["A paste was read.", "And now?"]


def test_a_compaction_that_replaces_nothing_changes_nothing(quick):
    with quick.start("r", tools=[LOOK], message="Go.") as run:
        work(run, Model(*looks(1)), 1)
        run.compact("Nothing.", keep_steps=5)
        assert said(run.transcript()["messages"]) == ["Go.", "c0", "page 0"]


@pytest.mark.parametrize(
    ("tool", "told"),
    [
        (lambda: Bank().tool(needs_approval=True), "awaiting a decision"),
        (lambda: Bank(time_out).tool(receipt=None), "may have taken effect"),
    ],
)
def test_an_open_call_is_never_summarised_away(quick, tool, told):
    with pytest.raises(Paused):
        loop(quick.start("r", tools=[LOOK, tool()], message="Go."), Model(*looks(1), [call()]))
    quick.append("r", [{"type": "history.compacted", "data": {"summary": "All done."}}])
    for format in FORMATS:
        [result] = check(quick.transcript("r", format), format)
        assert told in str(result)


@pytest.mark.parametrize("while_summarising", [False, True])
def test_a_write_that_turns_out_to_have_happened_comes_back_into_view(quick, while_summarising):
    tools = [LOOK, Bank(ServiceError(400)).tool(receipt=None, on_error="return-to-model")]
    model = Model([call("p")], *looks(1))
    with quick.start("r", tools=tools, message="Go.") as run:
        work(run, model, 2)
        if not while_summarising:
            run.compact("The payment failed.")
        found = {"outcome": "applied", "result": "paid"}
        run.append({"type": "receipt.checked", "tool_call_id": "p", "data": found})
        if while_summarising:
            run.compact("The payment failed.")
        expected = ["Go.", "The payment failed.", "p", "paid"]
        assert said(run.transcript()["messages"]) == expected
        run.ask(model)
    assert said(model.seen[-1]) == expected


def test_a_write_that_was_summarised_is_still_not_repeated(quick):
    bank = Bank()
    model = Model([call("a")], [call("b")])
    with pytest.raises(Paused), quick.start("r", tools=[bank.tool()], message="Go.") as run:
        work(run, model, 1)
        run.compact("Nothing has happened.")
        work(run, model, 1)
    assert len(bank.paid) == 1


@pytest.mark.parametrize(("summary", "keep_steps"), [(" ", 0), (None, 0), ("Fine.", -1), ("Fine.", True)])
def test_a_wrong_compaction_is_refused(quick, summary, keep_steps):
    with quick.start("r") as run, pytest.raises(Refused, match="summary|keep_steps"):
        run.compact(summary, keep_steps=keep_steps)


def test_a_summary_is_masked_and_erased_like_any_content(quick):
    secret = "sk-ant-api03-" + "aB3" * 30
    with quick.start("r", tools=[LOOK], message="Go.") as run:
        work(run, Model(*looks(1)), 1)
        run.compact(f"The key is {secret}")
        run.complete("done", stop_reason="stop")
    assert secret not in str(list(quick.events("r")))
    quick.erase("r", actor="ana", reason="asked")
    [erased] = quick.events("r", type="history.compacted", exact=True)
    assert (erased.data, erased.facts, quick.verify().ok) == ({}, {"from_step": 1}, True)


def test_a_result_is_cut_by_the_limit_of_its_own_time(quick, take):
    def page(**limit):
        return Tool(lambda n: "x" * 100, name="look", effect="read", **limit)

    model = Model(*looks(3))
    for limit in ({"max_result_chars": 10}, {"max_result_chars": 20}, {}):
        with take(page(**limit)) as run:
            work(run, model, 1)
    loop(take(page(max_result_chars=5)), model)
    cut = [f"{'x' * n}\n[The result is cut off here, after {n} of its 100 characters.]" for n in (10, 20)]
    assert model.results == [*cut, "x" * 100]
    assert seen_by_the_log(quick) == model.seen
    results = list(quick.events("r", type="tool.succeeded"))
    assert [each.data["result"] for each in results] == ["x" * 100] * 3
    assert narrated(results[0]).endswith("[the model is sent 10 characters]")
    assert {answer.content for answer in RunLog.read(quick, "r").answers.values()} == {"x" * 100}


IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}


@pytest.mark.parametrize("result", [{"rows": ["x" * 99]}, [*[{"type": "text", "text": "x" * 15}] * 3, IMAGE]])
@pytest.mark.parametrize("by", ["tool", "person"])
def test_any_result_is_cut_in_a_form_that_each_provider_takes(quick, result, by):
    tool = Tool(lambda n: result, name="look", max_result_chars=20, needs_approval=by == "person")
    try:
        loop(quick.start("r", tools=[tool], message="Go."), Model(*looks(1)))
    except Paused:
        quick.decide("r", "c0", "supply", result=result)
    for format in FORMATS:
        transcript = quick.transcript("r", format)
        check(transcript, format)
        assert "cut off here, after 20 of" in str(transcript)
        assert str(transcript).count("xxxxx") <= 4
        image = "b'hi'" if format == "bedrock" else "aGk="
        assert (image in str(transcript)) == isinstance(result, list)


def test_a_limit_that_could_not_hold_is_refused(quick):
    limited = Tool(name="look", max_result_chars=5)
    with pytest.raises(Refused, match="max_result_chars"):
        Tool(name="look", max_result_chars=0)
    with pytest.raises(Refused, match="max_result_chars"):
        firstcause.adapter.Adapter(quick, tools=[limited]).declare({"look": {}})
    with quick.start("a") as run, pytest.raises(Refused, match="max_result_chars"):
        run.add_tools(limited)
    with quick.start("b", tools=[limited]) as run, pytest.raises(Refused, match="max_result_chars"):
        run.guard("c", lambda _: "whole", name="look")


class Narrow:
    """Looks at ten pages, and takes a history with only so many of them."""

    def __init__(self, most):
        self.most, self.pages, self.seen = most, 0, []

    def __call__(self, messages, **_):
        self.seen.append(messages)
        if sum(each["role"] == "tool" for each in messages) > self.most:
            raise too_long()
        self.pages += 1
        return Reply(tool_calls=looks(self.pages)[-1]) if self.pages <= 10 else "done"


@pytest.mark.parametrize("is_async", [False, True])
def test_the_loop_gets_past_an_overflow(quick, is_async):
    given, model = [], Narrow(4)

    def summarize(history):
        given.append(said(history["messages"]))
        return f"summary {len(given)}"

    async def later(history):
        return summarize(history)

    with quick.start("r", tools=[LOOK], message="Go.") as run:
        if is_async:
            assert asyncio.run(run.aio.loop(model, summarize=later)) == "done"
        else:
            assert run.loop(model, summarize=summarize) == "done"
    assert given == [
        ["Go.", "c0", "page 0", "c1", "page 1", "c2", "page 2"],
        ["Go.", "summary 1", "c3", "page 3", "c4", "page 4", "c5", "page 5"],
    ]
    assert seen_by_the_log(quick) == model.seen
    assert all(error.recovered for error in quick.causes("r").errors)


def test_the_loop_keeps_fewer_steps_each_time_and_then_fails(quick):
    model = Model(*looks(9), *[too_long() for _ in range(20)])
    with pytest.raises(Failed), quick.start("r", tools=[LOOK], message="Go.") as run:
        run.loop(model, summarize=lambda _: "So far.")
    assert [each.data["keep_steps"] for each in quick.events("r", type="history.compacted")] == [4, 2, 1, 0]
    assert quick.state("r").status == "failed"


@pytest.mark.parametrize(
    ("answer", "options"),
    [(too_long(), {}), (Reply("So", finish_reason="length"), {"summarize": lambda _: "So far."})],
)
def test_the_loop_compacts_only_an_overflow_and_only_if_it_can(quick, answer, options):
    with pytest.raises(Failed), quick.start("r", tools=[LOOK], message="Go.") as run:
        run.loop(Model(*looks(2), answer), **options)
    assert "history.compacted" not in types(quick)


def test_workers_that_die_while_summarising_do_no_harm(quick):
    def die(_):
        raise SystemExit

    model = Narrow(4)
    for _ in range(4):
        with pytest.raises(SystemExit):
            quick.start_or_resume("r", tools=[LOOK], message="Go.").loop(model, summarize=die)
    assert quick.resume("r", tools=[LOOK]).loop(model, summarize=lambda _: "So far.") == "done"
    assert types(quick).count("tool.succeeded") == 10
