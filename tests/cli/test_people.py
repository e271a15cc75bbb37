import functools
import getpass
import shlex

import pytest

from firstcause.recorder.store import LeaseTerms
from tests.support.cli import run
from tests.support.service import Service
from tests.support.story import Story, called, event, failed, receipt, run_started, said, started, succeeded


def printed(ran, word):
    """The printed command that holds this word, as the user would type it, on the test's store."""
    [words] = [
        shlex.split(line) for line in ran.out.splitlines() if "firstcause " in line and f" {word} " in line
    ]
    at = words.index("--db")
    return words[1:at] + words[at + 2 :]


def test_the_printed_command_approves_the_call_under_the_login_name(cli, story):
    story.then(called("wire", arguments={"to": "DE89", "amount": 120}))
    shown = cli("state", "run")
    assert 'wire(to="DE89", amount=120)' in shown.out
    assert cli(*printed(shown, "approve")).status == 0
    assert story.next == [("run_tool", "c1")]
    assert story.events("decision.recorded")[0].actor == getpass.getuser()
    assert cli("decide", "run", "c1", "approve").status == 0
    refused = cli("decide", "run", "c1", "reject")
    assert refused.status == 1 and "(not_pending)" in refused.err


def test_a_refusal_names_the_step_that_has_no_such_call(cli, story):
    story.then(called("wire"))
    for words in (("decide", "run", "c1", "approve"), ("withdraw", "run", "c1")):
        assert "has no call c1 in step 3" in cli(*words, "--step", "3").err


def test_a_printed_command_does_not_reach_a_later_call_with_the_same_id(cli, story):
    story.then(called("wire"))
    approve = printed(cli("why", "run"), "approve")
    cli(*approve)
    story.then(started(), succeeded(), called("wire", arguments={"order": "B2"}))
    cli(*approve)
    assert story.next == [("await_decision", "c1")]
    assert "steps 0 and 1 both have a call c1" in cli("decide", "run", "c1", "approve").err


def test_an_id_that_waits_in_two_steps_needs_its_step(cli, story):
    story.then(called("wire", step=0), called("wire", arguments={"order": "B2"}, step=1))
    assert "give its `step`" in cli("decide", "run", "c1", "approve").err
    assert cli("decide", "run", "c1", "reject", "--step", 1).status == 0
    assert cli("decide", "run", "c1", "approve", "--step", 0, "--json").values[0]["step"] == 0


def test_a_cancelled_run_offers_no_approval_but_the_command_that_reopens_it(cli, story):
    story.then(called("wire"))
    cli("decide", "run", "c1", "approve")
    cancelled = cli("cancel", "run")
    assert "approve --step" not in cancelled.out
    assert "approve --step" in cli(*printed(cancelled, "reopen")).out
    assert story.state.status == "waiting"


@pytest.mark.parametrize("command", ["state", "why"])
def test_a_failed_run_promises_no_worker_but_offers_the_command_that_reopens_it(cli, story, command):
    story.then(event("run.failed", error={"message": "out of cheese"}))
    shown = cli(command, "run")
    assert story.state.ready_at is None and "when a worker takes it" not in shown.out
    reopened = cli(*printed(shown, "reopen"))
    assert story.state.ready_at is not None and "when a worker takes it" in reopened.out


def test_why_names_a_write_that_took_effect_twice_and_how_to_close_that(cli, story):
    story.then(
        called("refund"), started(), receipt("not_applied"), started(), succeeded(), succeeded(attempt=1)
    )
    why = cli("why", "run")
    assert "refund took effect twice at step 0" in why.out
    assert "the repeat of refund was seen to" in cli(*printed(why, "applied")).out
    assert story.state.repeated_writes == []


@pytest.mark.parametrize(
    "typed, stored",
    [
        ('{"paid": 12345678901234567890123}', {"paid": 12345678901234567890123}),
        ("[ok] by hand", "[ok] by hand"),
        ("null", None),
        ("", ""),
    ],
)
def test_a_result_is_json_or_plain_text(cli, story, typed, stored):
    story.then(called("wire"))
    cli("decide", "run", "c1", "supply", "--result", typed, "--actor", "ana", "--reason", "phoned")
    [decision] = story.events("decision.recorded")
    assert decision.data == {"decision": "supply", "actor": "ana", "reason": "phoned", "result": stored}


@pytest.mark.parametrize("outcome, action", [("applied", "call_model"), ("not_applied", "retry_write")])
def test_the_printed_receipt_settles_a_write_of_unknown_outcome(cli, story, outcome, action):
    story.then(called("refund"), started(operation_id="op-7"), failed("timeout"))
    shown = cli("why", "run")
    assert "operation id op-7" in shown.out
    assert cli(*printed(shown, outcome)).status == 0
    assert story.next[0][0] == action
    assert cli("receipt", "run", "c1", "applied").status == 1


def test_no_receipt_is_offered_for_a_write_that_its_worker_is_still_making(cli, store):
    lease = store.begin("run", [run_started(), said()], LeaseTerms(worker="w1", lease_s=600))
    Story(store).then(called("refund"), started(), epoch=lease.epoch)
    shown = cli("state", "run").out
    assert "w1 holds the run" in shown and "firstcause receipt" not in shown
    assert "(run_held)" in cli("receipt", "run", "c1", "not_applied").err


def test_cancel_stops_the_run_and_its_children(cli, story, store):
    child = Story(store, "child").then(run_started(parent={"run_id": "run"}))
    assert "Run run: cancelled" in cli("cancel", "run", "--reason", "wrong customer").out
    assert (story.state.stop_reason, child.state.status) == ("wrong customer", "cancelled")


@pytest.mark.parametrize("name", ["oops", "5", "#5"])
def test_an_error_is_reclassified_by_its_id_or_number(cli, story, store, name):
    story.then(called("lookup"), started(), failed("odd", id="oops"))
    assert "has no error 4" in cli("reclassify", "run", "4", "input").err
    assert cli("reclassify", "run", name, "input", "--action", "fix_argument").status == 0
    [error] = store.causes("run").errors
    assert (error.category, error.action) == ("input", "fix_argument")


def test_a_call_is_decided_through_a_server_and_the_log_names_the_token(tmp_path, monkeypatch):
    with Service(str(tmp_path / "a.db")) as service:
        story = Story(service.local).then(run_started(), said(), called("wire"))
        cli = functools.partial(run, "--db", service.url)
        monkeypatch.setenv("FIRSTCAUSE_TOKEN", service.token("auditor", "default"))
        approve = printed(cli("why", "run"), "approve")
        assert "(forbidden)" in cli(*approve).err
        monkeypatch.setenv("FIRSTCAUSE_TOKEN", service.token("approver", "default", name="desk"))
        assert cli(*approve, "--actor", "ana").status == 0
        assert story.next == [("run_tool", "c1")]
        assert "via desk  ana approved wire" in cli("events", "--actor", "ana").out


def test_no_command_is_offered_that_cannot_work(cli, story):
    story.then(
        called("wire"), event("approval.requested", call="c1", reason="a person supplies this tool's result")
    )
    shown = cli("state", "run").out
    assert "c1 supply" in shown and "c1 approve" not in shown
    tools = [{"name": "wire", "needs_approval": True, "approval_timeout_s": 1e-6}]
    story.store.append("late", [run_started(tools=tools), called("wire")])
    shown = cli("state", "late").out
    assert "That time has passed" in shown and "firstcause decide" not in shown


def test_the_printed_command_approves_a_call_that_was_found_to_repeat_a_write(cli, story):
    same = {"compared_as": {"cents": 5}}
    story.then(called("pay", arguments={"cents": "5"}), started(**same), succeeded())
    story.then(called("pay", "c2", {"cents": 5.5}), event("approval.requested", call="c2"))
    cli(*printed(cli("state", "run"), "approve"))
    story.then(event("approval.requested", call="c2", **same))
    shown = cli("state", "run")
    assert "may repeat a write" in shown.out
    cli(*printed(shown, "approve"))
    assert story.store.call("run", "c2").decision == "approve"
