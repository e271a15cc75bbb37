"""The life of a decision in the console, what a card shows to judge it by, and stopping a run."""

import json
import time
from datetime import timedelta

import pytest

import firstcause
from firstcause.api.web.links import run_url, url
from firstcause.recorder.store import Claim
from tests.support.console import KEY, timed_out, waiting
from tests.support.service import Service
from tests.support.story import (
    answered,
    called,
    decided,
    event,
    failed,
    run_started,
    said,
    started,
    succeeded,
)

CALL = url("call", run="run", step=0, call="c1")
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}


def wire(**more):
    return [{"name": "wire", "needs_approval": True, **more}]


def test_an_answer_leads_to_a_page_that_names_it_and_has_nothing_to_click_twice(person, runs):
    for run_id in ("run", "next"):
        runs.append(run_id, waiting({"to": run_id}, agent="pay"))
    approver = person()
    inbox = approver.get(url("inbox", agent="pay"))
    page = approver.send(inbox.form("call"), answer="supply", result="1")
    assert page.answers == [] and 'Runrun Arguments{"to": "run"}' in page.text
    assert "The tool will not run" in inbox.text and "The tool will not run" in page.text
    [back] = page.links("/ui/inbox?agent=pay#")
    assert back.split("#")[1] in approver.get(back).ids


def test_changed_arguments_are_checked_shown_beside_the_models_and_withdrawn(person, runs):
    runs.append("run", waiting({"amount": 50}, tools=wire(schema=SCHEMA)))
    approver = person()
    form = approver.get(CALL).form("call")
    for answer, typed, problem in (
        ("edit", '{"amount": "5"}', "cannot take these arguments: amount"),
        ("edit", "{amount}", "not valid JSON"),
        ("edit", '{"amount": 5, "key": "\\u005bredacted]"}', "stands for a masked value"),
        ("approve", '{"amount": 5}', "You have changed the arguments"),
    ):
        page = approver.send(form, answer=answer, arguments=typed)
        assert page.status == 422 and problem in page.text and typed in page.text
    assert runs.run("run").seq == 3
    page = approver.send(form, answer="edit", arguments='{"amount": 5}')
    assert 'Changed to{"amount": 5}' in page.text and 'The model\'s{"amount": 50}' in page.text
    assert approver.send(form, answer="edit", arguments='{"amount": 6}').status == 409
    assert "Withdraw…" in approver.get(run_url("run")).text
    withdrawal = approver.get(page.links("/ui/call")[0]).form("call")
    assert "dana withdrew the approval" in approver.send(withdrawal, answer="withdraw").text
    assert "Already recorded" in approver.send(withdrawal, answer="withdraw").text
    form = approver.get(CALL).form("call")
    approver.send(form, answer="approve", arguments=json.dumps({"amount": 50}, indent=2))
    assert (runs.call("run", "c1").decision, runs.call("run", "c1").edited) == ("approve", False)


def test_a_receipt_that_sends_a_write_again_says_so_and_can_be_withdrawn_until_then(person, runs):
    runs.append("run", timed_out())
    approver = person()
    form = approver.get(CALL).form("call")
    page = approver.send(form, answer="not_applied")
    assert "The write will be sent again" in page.text
    assert "Already recorded" in approver.send(form, answer="not_applied").text
    assert "cannot take effect twice" not in approver.get(run_url("run")).text
    approver.send(approver.get(page.links("/ui/call")[0]).form("call"), answer="withdraw")
    assert runs.call("run", "c1").outcome_unknown
    approver.answer("not_applied")
    withdrawal = approver.get(CALL).form("call")
    runs.append("run", [started()])
    assert "too late to withdraw" in approver.send(withdrawal, answer="withdraw").text


def test_an_expiry_is_shown_and_then_takes_the_buttons_away(person, runs):
    runs.append("later", waiting(tools=wire(approval_timeout_s=3600)))
    runs.append("run", waiting(tools=wire(approval_timeout_s=0.001)))
    time.sleep(0.01)
    page = person().get("/ui/inbox")
    assert "It expires at" in page.text and "The time for a decision ran out" in page.text
    assert page.answers.count("approve") == 1 and "run=later" in page.form("call")["action"]


def test_a_tool_that_only_a_person_answers_has_no_approve(person, runs):
    with runs.start("run", tools=[firstcause.Tool(name="ask_user")], message="Hello") as run:
        call = {"id": "c1", "type": "function", "function": {"name": "ask_user", "arguments": "{}"}}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        with pytest.raises(firstcause.Paused):
            run.loop(
                lambda **_: {"choices": [{"message": message, "finish_reason": "tool_calls"}]}, model="m"
            )
    approver = person()
    page = approver.get("/ui/inbox")
    assert page.answers == ["supply", "reject"]
    assert approver.send(page.form("call"), answer="approve").status == 422


def test_a_card_shows_the_users_words_and_where_each_value_came_from(person, runs):
    arguments = {"order": "A-1", "amount": 1200.5, "fee": 1, "to": {"iban": "DE89"}, "memo": "one\ntwo"}
    looked_up = [called("lookup", "c0"), started("c0"), succeeded("c0", "Total $1,200.50, account DE891")]
    runs.append("run", [run_started(), said("Refund A-1."), *looked_up, called("wire", arguments=arguments)])
    runs.send("run", f"Stop! {KEY}")
    approver = person()
    page = approver.get("/ui/inbox")
    assert "Refund A-1. #2 Since then: Stop!" in page.text and KEY not in page.source
    assert "order A-1 in the user's message, #2 amount 1200.5 in the result of lookup, #5" in page.text
    assert "fee 1 appears nowhere in the run to.iban DE89 appears nowhere in the run" in page.text
    assert "one\ntwo" in page.source
    assert "1 message in the queue Stop!" in approver.get(run_url("run")).text


def test_the_inbox_is_counted_filtered_and_ordered_by_the_wait(person, runs):
    runs.append("old", [run_started(agent="a"), said()])
    runs.append("first", waiting(agent="b"))
    runs.append("doubt", timed_out())
    runs.append("old", [called("wire")])
    runs.send("first", "Any news?")
    approver = person()

    def listed(**filters):
        actions = [form["action"] for form in approver.get(url("inbox", **filters)).forms]
        return [each.split("run=")[1].split("&")[0] for each in actions if "/call" in each]

    assert "2 calls to decide, 1 run with a write to look up." in approver.get("/ui/inbox").text
    assert listed() == ["first", "doubt", "old"] and listed(agent="a") == ["old"]
    assert listed(tool="wire") == listed(needs="decision") == ["first", "old"]
    assert listed(needs="receipt") == ["doubt"] and approver.get(url("inbox", after="x")).status == 400


def test_a_page_of_the_inbox_keeps_its_place_as_calls_are_answered_on_either_database(db, person):
    with Service(db) as service:
        for number in range(22):
            service.local.append(f"run-{number}", waiting())
        approver = person(at=service, tenant="default")
        later = approver.get("/ui/inbox").next
        service.local.decide("run-19", "c1", "reject")
        service.local.cancel("run-20")
        page = approver.get(later)
        assert "20 calls to decide" in page.text and page.answers.count("approve") == 1
        assert "run=run-21" in page.form("call")["action"]


def test_a_cancelled_run_asks_nothing_and_says_who_stopped_it(person, runs):
    runs.append("run", waiting())
    approver = person()
    stale = approver.get(CALL).form("call")
    form = approver.get(approver.get(run_url("run")).links("/ui/control")[0]).form("control")
    auditor = person("auditor")
    as_auditor = {**form, "fields": auditor.get("/ui/").form("signout")["fields"]}
    assert auditor.send(as_auditor, answer="cancel").status == 403
    approver.send(form, answer="cancel", reason="It loops")
    assert "Already recorded" in approver.send(form, answer="cancel").text
    for page in (approver.get(run_url("run")), approver.get(CALL), approver.send(stale, answer="approve")):
        assert page.answers == [] and "cancelled by dana: It loops" in page.text
    inbox = approver.get("/ui/inbox").text
    assert "Nothing waits for you" in inbox and "something waits" not in inbox
    approver.send(approver.get(url("control", run="run")).form("control"), answer="reopen")
    assert "approve" in approver.get("/ui/inbox").answers
    runs.append("doubt", [*timed_out(), event("run.cancelled", actor="kim")])
    assert "applied" in approver.get("/ui/inbox").answers


def test_a_halted_run_says_why_and_is_reopened_with_a_new_budget(person, runs):
    start = run_started(budget={"steps": 1, "tokens": 900})
    runs.append("run", [start, said(), answered(), event("run.halted", reason="steps")])
    approver = person()
    inbox = approver.get("/ui/inbox")
    for page in (inbox, approver.get(run_url("run"))):
        assert "its budget of steps is spent" in page.text and page.answers == ["reopen", "cancel"]
    assert approver.send(inbox.form("control"), answer="reopen", steps="many").status == 422
    approver.send(inbox.form("control"), answer="reopen", steps="5")
    assert (runs.state("run").halted, runs.state("run").budget) == (
        None,
        firstcause.Budget(steps=5, tokens=900),
    )


def test_a_run_that_failed_on_a_denied_call_has_its_form(person, runs):
    call = called("lookup", arguments={"key": KEY})
    runs.append("run", [run_started(), said(), call, started(), failed("denied"), event("run.failed")])
    approver = person()
    page = approver.get(run_url("run"))
    assert "approve" in page.answers and KEY in page.text
    assert "it must be reopened first" in approver.send(page.form("call"), answer="approve").text


def test_a_run_says_when_no_worker_has_come_and_is_listed_as_ready(person, runs, monkeypatch):
    runs.send("ready", "Hello", agent="support")
    runs.append("stopped", [run_started(), said(), event("run.cancelled", reason="interrupt")])
    someone = person()
    assert "It is ready for a worker" in someone.get(run_url("ready")).text
    monkeypatch.setattr("firstcause.api.web.run._A_WORKER_COMES_WITHIN", timedelta())
    assert "no worker has come" in someone.get(run_url("ready")).text
    assert someone.get(url(status="ready")).links("/ui/run") == [run_url("ready")]
    assert set(someone.get(url(status="interrupted")).links("/ui/run")) >= {run_url("stopped")}
    runs.park("ready", runs.claim("ready", Claim(worker="one")).epoch, 3600)
    assert "It is parked until" in someone.get(run_url("ready")).text


def test_a_notices_link_and_a_tab_of_an_earlier_session_lead_to_the_call(person, runs, service, tenant):
    runs.append("run", waiting())
    someone = person(None)
    old = someone.sign_in(service.token("approver", tenant, name="dana"), at=CALL)
    someone.send(old.form("signout"))
    someone.sign_in(service.token("approver", tenant, name="kim"))
    page = someone.send(old.form("call"), OWN_PAGE, answer="approve", reason="Checked")
    assert "You have signed in as kim" in page.text and ">Checked</textarea>" in page.source
    assert runs.run("run").seq == 3
    assert "kim approved wire" in someone.send(page.form("call"), answer="approve").text
    assert someone.send(old.form("signout"), OWN_PAGE).url.path == "/ui/signin"


def paid_once(arguments):
    paid = [decided("approve"), started(), succeeded()]
    return [*waiting({"amount": 5}), *paid, called("wire", "c2", arguments)]


def test_a_card_warns_of_a_write_that_has_succeeded_before_and_cannot_be_selected(person, runs):
    runs.append("again", paid_once({"amount": 5}))
    runs.append("other", paid_once({"amount": 6}))
    page = person().get("/ui/inbox")
    assert page.text.count("may repeat a write. The same write has already succeeded, as call c1") == 1
    assert page.text.index("may repeat") < page.text.index("Select, to decide")
    assert page.text.count("Select, to decide") == 1


def test_changed_arguments_that_repeat_a_write_say_so_before_they_are_approved_again(person, runs):
    runs.append("run", paid_once({"amount": 6}))
    approver = person()
    page = approver.send(approver.get("/ui/inbox").form("call"), answer="edit", arguments='{"amount": 5}')
    assert "will not run yet: the same write has already succeeded" in page.text
    assert "Approving may repeat a write" in approver.get(page.links("/ui/call")[0]).text


@pytest.mark.parametrize("answer", [{"answer": "approve"}, {"answer": "edit", "arguments": '{"n": 1}'}])
def test_an_approval_is_refused_until_the_users_newest_message_has_been_shown(person, runs, answer):
    runs.append("run", waiting())
    approver = person()
    form = approver.get("/ui/inbox").form("call")
    runs.send("run", "Stop, wrong account!")
    page = approver.send(form, **answer)
    assert page.status == 409 and "Since then: Stop, wrong account!" in page.text
    assert runs.call("run", "c1").decision is None
    approver.send(page.form("call"), **answer)
    assert runs.call("run", "c1").decision == "approve"
