import json

import pytest

from firstcause.api import narration
from firstcause.api.narration.events import NEWER
from firstcause.eventstore.catalog import OWN_EVENTS, WRITER_EVENTS
from firstcause.recorder.store import LeaseTerms
from tests.support.cli import run
from tests.support.console import (
    bad_argument_then_504,
    lose_worker_during_a_write,
    three_refunds,
    timed_out,
    waiting,
)
from tests.support.story import (
    Story,
    answered,
    called,
    calls,
    event,
    failed,
    run_started,
    said,
    started,
    succeeded,
)


def listed(cli, *options):
    return [each["run_id"] for each in cli("runs", "--json", *options).values]


def test_json_is_the_model_that_python_gets(cli, story, store):
    story.then(called("lookup"), started(), failed("denied"))
    for command, results in [
        (["runs"], store.runs()),
        (["state", "run"], [store.state("run")]),
        (["state", "run", "--at-seq", 3], [store.state("run", 3)]),
        (["why", "run"], [store.causes("run")]),
        (["why"], store.first_causes()),
        (["show", "run"], store.events("run")),
        (["events", "--step", 0, "--tool-call", "c1"], store.events(step=0, tool_call_id="c1")),
        (["events", "--category", "permission", "--since", "1h"], store.events(category="permission")),
        (["events", "--run", "run", "--last", 2], story.events()[-2:]),
        (["events", "--limit", 2], story.events()[:2]),
    ]:
        assert cli(*command, "--json").values == [each.model_dump(mode="json") for each in results] != []


def test_events_and_tail_take_the_same_filters(cli, story):
    story.then(event("model.requested", provider="acme", model="m1"), called("wire"))
    assert cli("decide", "run", "c1", "reject", "--actor", "ana").status == 0
    for option, value, field in [
        ("--provider", "acme", "provider"),
        ("--model", "m1", "model"),
        ("--actor", "ana", "actor"),
        ("--tool-call", "c1", "tool_call_id"),
    ]:
        wanted = [each.seq for each in story.events() if getattr(each, field) == value]
        for command in (["events"], ["tail", "--no-follow"]):
            assert [each["seq"] for each in cli(*command, option, value, "--json").values] == wanted != []


@pytest.mark.parametrize("format", ["openai", "openai-responses", "anthropic", "gemini"])
def test_a_transcript_is_json_with_or_without_the_option(cli, story, store, format):
    story.then(called("lookup"), started(), succeeded())
    command = ["transcript", "run", "--format", format]
    assert (
        [json.loads(cli(*command).out)] == cli(*command, "--json").values == [store.transcript("run", format)]
    )


def test_runs_lists_those_that_wait_and_those_whose_worker_died(cli, store):
    Story(store, "done").then(run_started(labels={"team": "pay", "tier": 2}), said(), event("run.completed"))
    Story(store, "waits").then(run_started(), said(), called("wire"))
    Story(store, "unsure").then(run_started(), said(), called("refund"), started(), failed())
    store.begin("died", [run_started(), said()], LeaseTerms(worker="w1", lease_s=0.001))
    store.begin("alive", [run_started(), said()], LeaseTerms(worker="w2", lease_s=600))
    assert listed(cli, "--waiting") == listed(cli, "--status", "waiting") == ["waits"]
    assert listed(cli, "--abandoned") == ["died"]
    assert listed(cli, "--needs-person") == ["waits", "unsure"]
    assert listed(cli, "--label", "team=pay", "--label", "tier=2") == ["done"]
    assert listed(cli, "--newest", "-n", 2) == ["alive", "died"]
    assert listed(cli, "--until", "1h") == []
    rows = {line.split()[0]: line for line in cli("runs").out.splitlines()}
    assert "worker died" in rows["died"] and "1 call to decide" in rows["waits"]
    assert "write to settle" in rows["unsure"]


def test_show_is_a_timeline_by_step(cli, story):
    story.then(called("lookup", arguments={"id": ""}), started(), failed("bad_argument"), answered("Sorry."))
    assert cli("show", "run").out.splitlines()[3:14] == [
        "  #1  guarded run of support",
        "  #2  user: hello",
        "",
        "Step 0",
        '  #3  model calls lookup(id="")',
        "  #4  lookup started  [c1]",
        "  #5  lookup failed: bad_argument  [c1]",
        "      first cause · input → fix_argument",
        "",
        "Step 1",
        "  #7  model: Sorry.",
    ]


def test_the_end_of_a_long_run_is_shown_without_explaining_all_of_it(cli, story, store, monkeypatch):
    def note_below_the_error(*options):
        lines = cli("show", "run", "--last", 5, *options).out.splitlines()
        [place] = [number for number, line in enumerate(lines) if "lookup failed" in line]
        return lines[place + 1].strip()

    story.then(called("lookup", "c0", {"id": ""}), started("c0"), failed("bad_argument", "c0"))
    assert note_below_the_error() == "first cause · input → fix_argument"

    story.then(*[event("x.note")] * 200, called("lookup"), started(), failed("bad_argument"))
    error = story.events("tool.failed")[-1]
    monkeypatch.setattr(type(store), "causes", lambda *_: pytest.fail("it read the whole run"))
    assert note_below_the_error() == "input → fix_argument"
    store.reclassify("run", error.id, "permission")
    assert note_below_the_error() == note_below_the_error("--step", 1) == "permission → request_access"
    store.reclassify("run", error.id, "uncertain_result", action="query_receipt")
    assert note_below_the_error() == "uncertain_result → query_receipt"
    store.reclassify("run", error.id, "input")
    assert note_below_the_error() == "input"


def test_show_words_what_importers_note_and_leaves_out_minor_spans(cli, story):
    story.then(called("lookup"), event("x.decision", call="c1", decision="reject", actor="ana"))
    story.then(event("x.span", name="GET /health", role="other"), event("x.span", name="triage", role="step"))
    story.then(event("x.continued", run_id="part-2"), event("x.decision", decision=["a user's own"]))
    out = cli("show", "run").out
    assert "ana rejected " in out and "goes on in run part-2" in out
    assert "triage" in out and "GET /health" not in out
    assert "GET /health" in cli("show", "run", "--full").out


def test_show_shortens_content_unless_asked_for_all(cli, story):
    story.then(said("x" * 5000 + "END"))
    assert "END" not in cli("show", "run").out
    assert "x" * 5000 + "END" in cli("show", "run", "--full").out


def test_any_content_and_any_erased_event_has_a_summary(cli, story):
    odd = [None, [], [{"type": "text", "text": 7}], {"a": None}, "[" * 5000, "NaN", 2**80]
    for number, value in enumerate(odd):
        calls = [{"id": f"c{number}", "name": "lookup", "arguments": value}]
        story.then(said(value), event("model.responded", content=value, tool_calls=calls))
        story.then({"type": "x.note", "data": value})
    assert cli("show", "run").status == cli("events").status == 0
    for kind in [*WRITER_EVENTS, *OWN_EVENTS, "of.a.newer.release"]:
        erased = story.events()[0].model_copy(update={"type": kind, "data": {}, "facts": {}, "erased": True})
        note = f"[erased, {NEWER}]" if kind == "of.a.newer.release" else "[erased]"
        assert narration.summary(erased).endswith(note)


def test_why_puts_the_first_cause_on_top_with_evidence_below(cli, story, store):
    story.then(called("lookup", "c0", {"order": "B7"}), started("c0"), failed("timeout", "c0"))
    story.then(started("c0"), succeeded("c0"))
    story.then(
        called("lookup", arguments={"order": "ZX-9931"}), started(), failed("denied"), event("run.failed")
    )
    out = cli("why", "run").out
    assert out.splitlines()[2] == "first cause  #11 lookup failed at step 1"
    assert f"follows from #11: {store.causes('run').errors[-1].evidence}" in out
    assert "to do: get access" in out
    assert out.index("└─ #13 the run failed") < out.index("recovered  #5 lookup failed at step 0")


def test_why_says_when_there_is_no_error_or_all_were_recovered(cli, story):
    assert "this run has no error" in cli("why", "run").out
    assert cli("why").out == "No run has a first cause.\n"
    story.then(called("lookup"), started(), failed(), started(), succeeded())
    assert "No first cause: the run recovered" in cli("why", "run").out


def test_why_follows_the_chain_into_child_runs(cli, story, store):
    story.then(called("lookup"), started())
    for child, parent in [("child", "run"), ("grandchild", "child")]:
        above = {"run_id": parent, "step": 0, "tool_call_id": "c1"}
        Story(store, child).then(run_started(parent=above), called("lookup"), started())
    for run_id, message in [("grandchild", "the disk is full"), ("child", "it failed"), ("run", "it failed")]:
        Story(store, run_id).then(failed(error={"message": message}), event("run.failed"))
    out = cli("why", "run").out
    assert out.index("child run child → grandchild") < out.index("the disk is full")


@pytest.mark.parametrize("shape", ["chain", "repeats", "roots"])
def test_why_stays_short_with_thousands_of_errors(tmp_path, sqlite_store, shape):
    def error(n):
        cause = {"caused_by": f"e{n - 1}"} if n and shape == "chain" else {}
        call = "c" if shape == "repeats" else f"c{n}"
        return {**failed(f"code_{call}", call, id=f"e{n}", step=0), **cause}

    sqlite_store.append("run", [run_started(mode="observed"), *map(error, range(1500))])
    why = ["why", "run", "--db", tmp_path / "sqlite-store.db"]
    short, every = run(*why).out, run(*why, "--all").out
    assert len(short.splitlines()) < 70 and "why run --all" in short
    assert every.count(" a tool failed at step 0\n") == 1500
    assert max(map(len, every.splitlines())) < 200


def test_why_without_a_run_groups_first_causes(cli, store):
    for number, tool in enumerate(["refund", "lookup", "lookup"]):
        error = {"code": "bad_argument", "message": f"order {number}000 is unknown"}
        Story(store, f"r{number}").then(run_started(), called(tool), started(), failed(error=error))
    rows = [line.split()[:2] for line in cli("why").out.splitlines() if "is unknown" in line]
    assert rows == [["2", "lookup:"], ["1", "refund:"]]
    assert [group["examples"] for group in cli("why", "--tool", "refund", "--json").values] == [["r0"]]
    assert cli("why", "--until", "2020-01-01").out == "No first cause matches.\n"


def test_show_keeps_each_call_together(cli, store):
    store.append("run", three_refunds())
    lines = [line.strip() for line in cli("show", "run").out.splitlines()]
    assert [line for line in lines[7:19] if "→" not in line] == [
        "#3  model makes 3 calls",
        'refund(order="A-1")  [c1]',
        "#4    refund started  [c1]",
        "#10    refund failed: Declined (card_declined)  [c1]",
        'refund(order="A-2")  [c2]',
        "#5    refund started  [c2]",
        '#9    refund returned: {"status":"paid"}  [c2]',
        'refund(order="A-3")  [c3]',
        "#6    refund started  [c3]",
        "#7    refund failed: Gateway timeout (HTTP 504)  [c3]",
    ]
    assert 'refund(order="A-2")  [c2]' in cli("show", "run", "--last", 3).out
    store.append("wide", [run_started(), calls(*(("lookup", f"c{n}", {"n": n}) for n in range(90)))])
    assert cli("show", "wide").out.count("lookup(n=") == 90


def test_why_and_show_tell_of_a_write_in_doubt_and_of_one_that_lost_its_worker(cli, store):
    store.append("observed", bad_argument_then_504())
    out = cli("why", "observed").out
    assert out.index("refund (step 1, call c2): check with the service") < out.index("correct the arguments")
    assert "1 write may have taken effect" in cli("show", "observed").out
    lose_worker_during_a_write(store)
    store.receipt("run", "c1", "applied", actor="kim")
    for command in ("why", "show"):
        assert (
            "The worker one was lost during refund at step 0, before it had recorded a result. "
            "kim found that it had taken effect, so it was not sent again."
        ) in cli(command, "run").out
    assert listed(cli, "--with-first-cause") == ["observed"]


def test_a_cancelled_run_needs_a_person_only_for_a_write_in_doubt(cli, store):
    store.append("waits", waiting())
    store.append("halted", [run_started(), said(), event("run.halted", reason="steps")])
    store.append("unsure", timed_out())
    for run_id in ("waits", "halted", "unsure"):
        store.cancel(run_id)
    assert listed(cli, "--needs-person") == ["unsure"]
    store.reopen("waits")
    assert listed(cli, "--needs-person") == ["waits", "unsure"] and store.verify().ok
