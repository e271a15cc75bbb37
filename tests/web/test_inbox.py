from concurrent.futures import ThreadPoolExecutor

import pytest

from firstcause.api.web.links import run_url, url
from firstcause.recorder.store import Claim, LeaseTerms
from tests.support.console import KEY, timed_out, waiting
from tests.support.service import Service
from tests.support.story import called, calls, event, failed, receipt, run_started, said, started, succeeded


def told(runs, kind="decision.recorded"):
    return [each.data for each in runs.events("run", type=kind)]


def test_an_empty_inbox_says_what_would_be_in_it(person):
    page = person().get("/ui/inbox")
    assert "Nothing waits for you" in page.text and "something waits" not in page.text


@pytest.mark.parametrize("answer, result", [("approve", ""), ("reject", ""), ("supply", '{"paid": 5}')])
def test_a_decision_is_recorded_with_its_person_and_reason(person, runs, answer, result):
    runs.append("run", waiting())
    page = person().answer(answer, reason=" Checked\r\nit ", result=result)
    supplied = {"result": {"paid": 5}} if result else {}
    assert told(runs) == [
        {"decision": answer, "actor": "dana", "reason": "Checked\nit", "seen_seq": 3, **supplied}
    ]
    assert "Recorded. dana" in page.text and "Nothing waits for you" in page.text


def test_clicks_at_the_same_moment_decide_once_on_either_database(db, person):
    with Service(db) as service:
        service.local.append("run", waiting())
        approver = person(at=service, tenant="default")
        form = approver.get("/ui/inbox").form("call")
        with ThreadPoolExecutor(4) as pool:
            pages = list(pool.map(lambda _: approver.send(form, answer="approve"), range(4)))
        assert [page.status for page in pages] == [200] * 4
        assert "Already recorded, so nothing was changed" in approver.send(form, answer="approve").text
        assert len(told(service.local)) == 1


def test_a_click_after_anothers_decision_changes_nothing_and_keeps_the_reason_in_sight(person, runs):
    runs.append("run", waiting())
    late = person()
    form = late.get("/ui/inbox").form("call")
    runs.decide("run", "c1", "reject", actor="kim")
    page = late.send(form, answer="approve", reason="Looks right")
    assert page.status == 409 and "Nothing was changed." in page.text
    assert "wire was rejected" in page.text and "Looks right" in page.text
    assert [each["decision"] for each in told(runs)] == ["reject"]


def test_a_stale_click_cannot_approve_a_newer_call_with_the_same_id(person, runs):
    runs.append("run", waiting({"amount": 5}))
    approver = person()
    form = approver.get("/ui/inbox").form("call")
    approver.send(form, answer="approve")
    runs.append("run", [started(), succeeded(), called("wire", arguments={"amount": 5000})])
    approver.send(form, answer="approve")
    assert runs.run("run").status == "waiting" and len(told(runs)) == 1


def test_a_stale_click_cannot_approve_arguments_that_changed(person, runs):
    runs.append("run", [run_started(), said(), called("refund", arguments={"amount": 5})])
    runs.append("run", [event("approval.requested", call="c1")])
    approver = person()
    form = approver.get("/ui/inbox").form("call")
    runs.append("run", [failed(error={"phase": "arguments", "code": "bad_argument"})])
    runs.append("run", [event("approval.requested", call="c1", name="refund", arguments={"amount": 5000})])
    page = approver.send(form, answer="approve", reason="fine")
    assert page.status == 409 and '{"amount": 5000}' in page.text and told(runs) == []
    approver.send(page.form("call"), answer="approve")
    assert len(told(runs)) == 1


@pytest.mark.parametrize("answer, result", [("supply", "{paid}"), ("supply", ""), ("approve", "5"), ("", "")])
def test_a_mistyped_answer_is_explained_and_nothing_typed_is_lost(person, runs, answer, result):
    runs.append("run", waiting())
    page = person().answer(answer, result=result, reason="By phone")
    assert page.status == 422 and "Nothing was changed." in page.text
    assert ">By phone</textarea>" in page.source and f">{result}</textarea>" in page.source
    assert told(runs) == []


def test_a_form_past_the_limit_is_refused(person, runs):
    runs.append("run", waiting())
    assert person().answer("approve", reason="x" * 2**20).status == 413 and told(runs) == []


def test_a_receipt_settles_a_write_of_unknown_outcome_once(person, runs):
    runs.append("run", timed_out())
    approver = person()
    page = approver.get("/ui/inbox")
    assert runs.call("run", "c1").operation_id in page.text and page.answers == ["applied", "not_applied"]
    approver.send(page.form("call"), answer="applied", result='"re_1"', reason="In the ledger")
    assert approver.send(page.form("call"), answer="not_applied").status == 409
    assert told(runs, "receipt.checked") == [
        {"outcome": "applied", "attempt": 1, "result": "re_1", "actor": "dana", "reason": "In the ledger"}
    ]


def test_a_stale_receipt_does_not_settle_a_later_attempt(person, runs):
    runs.append("run", timed_out())
    approver = person()
    form = approver.get("/ui/inbox").form("call")
    approver.send(form, answer="not_applied")
    runs.append("run", [started(), failed("timeout")])
    page = approver.send(form, answer="not_applied")
    assert page.status == 409 and "attempt 2" in page.text and runs.call("run", "c1").outcome_unknown


def test_a_write_is_listed_only_once_its_worker_is_gone(person, runs):
    runs.begin("run", [run_started(), said(), called("refund")], LeaseTerms(worker="one", lease_s=600))
    runs.append("run", [started()], epoch=1)
    approver = person()
    page = approver.get("/ui/inbox")
    assert page.answers == [] and "something waits" not in page.text
    assert "one is working on step 0" in approver.get(run_url("run")).text
    runs.claim("run", Claim(worker="two", take_over=True))
    assert approver.get("/ui/inbox").answers == ["applied", "not_applied"]


@pytest.mark.parametrize("role", ["auditor", "writer"])
def test_only_those_who_may_decide_get_buttons_or_exact_arguments(person, runs, role):
    runs.append("run", waiting({"key": KEY}))
    form = person().get("/ui/inbox").form("call")
    someone = person(role)
    for address in ("/ui/inbox", run_url("run"), form["action"]):
        page = someone.get(address)
        assert page.answers == [] and KEY not in page.source and f"Your role, {role}, cannot" in page.text
    form["fields"] = page.form("signout")["fields"]
    for answer in ("approve", "reject", "supply"):
        assert someone.send(form, answer=answer).status == 403
    assert told(runs) == []


def test_an_auditor_cannot_record_a_receipt(person, runs):
    runs.append("run", timed_out())
    form, auditor = person().get("/ui/inbox").form("call"), person("auditor")
    page = auditor.get("/ui/inbox")
    assert auditor.send({**form, "fields": page.form("signout")["fields"]}, answer="applied").status == 403
    assert page.answers == [] and told(runs, "receipt.checked") == []


def test_another_tenant_can_neither_see_nor_decide_a_call(person, runs):
    runs.append("run", waiting())
    form, stranger = person().get("/ui/inbox").form("call"), person("admin", tenant="other")
    form["fields"] = stranger.get("/ui/").form("signout")["fields"]
    assert stranger.send(form, answer="approve").status == 404 and told(runs) == []
    for address in (
        run_url("run"),
        url("event", run="run", seq=2),
        url("pulse", id="run"),
        "/ui/search?q=run",
    ):
        assert stranger.get(address).status == 404
    assert "Pay the invoice" not in stranger.get("/ui/").text and stranger.get("/ui/inbox").answers == []


def test_an_observed_run_takes_no_decision(person, runs):
    runs.append("run", waiting())
    runs.append("seen", waiting(mode="observed"))
    approver = person()
    form = approver.get("/ui/inbox").form("call")
    form["action"] = form["action"].replace("run=run", "run=seen")
    assert approver.send(form, answer="approve").status == 409 and runs.run("seen").seq == 3


@pytest.mark.parametrize("role", ["approver", "admin"])
def test_arguments_are_exact_only_while_the_call_waits(person, runs, role):
    runs.append("run", waiting({"key": KEY}))
    someone = person(role)
    assert KEY in someone.get("/ui/inbox").text
    assert KEY not in someone.answer("approve").source
    runs.append("run", [started(), failed("timeout")])
    assert KEY not in someone.get("/ui/inbox").source + someone.get(run_url("run")).source


@pytest.mark.parametrize("hidden", "\u202e\u200b\u00a0\u2028\u3164\ufe0f\x7f\U000e0041")
def test_characters_that_draw_nothing_are_named_in_arguments(person, runs, hidden):
    runs.append("run", waiting({"to": f"é語{hidden}b"}))
    page = person().get("/ui/inbox")
    assert f"é語⟨U+{ord(hidden):04X}⟩b" in page.text and hidden not in page.source


@pytest.mark.parametrize(
    "text", ['{"amount": 5, "amount": 5000}', '{"amount": 0.10000000000000000001}', "{x"]
)
def test_arguments_that_parsing_would_change_are_shown_as_written(person, runs, text):
    runs.append("run", waiting(text))
    assert text in person().get("/ui/inbox").text


def test_long_arguments_can_be_approved_only_where_they_are_whole(person, runs):
    runs.append("run", waiting({"memo": "x " * 5000, "amount": "the tail"}))
    approver = person()
    inbox = approver.get("/ui/inbox")
    assert inbox.answers == [] and "the tail" not in inbox.text
    whole = approver.get(inbox.links("/ui/call")[0])
    assert "approve" in whole.answers and "the tail" in whole.text


def test_a_call_that_gave_up_can_be_decided_on_its_runs_page(person, runs):
    runs.append("run", [run_started(), said(), called("lookup"), started(), failed("denied")])
    approver = person()
    assert approver.get("/ui/inbox").answers == []
    page = approver.send(approver.get(run_url("run")).form("call"), answer="approve")
    assert page.url.path == "/ui/run" and "Recorded. dana approved lookup" in page.text


def test_the_inbox_is_paged_and_leaves_no_run_out(person, runs):
    for number in range(23):
        runs.append(f"run-{number}", waiting())
    runs.append("many", [run_started(), calls(*(("wire", f"c{n}", {"n": n}) for n in range(25)))])
    approver = person()
    first = approver.get("/ui/inbox")
    second = approver.get(first.next)
    assert [page.answers.count("approve") for page in (first, second)] == [20, 23]
    assert "More calls of many" in second.text and second.next is None


def test_a_write_that_took_effect_twice_stays_in_the_inbox_until_someone_has_seen_to_it(person, runs):
    twice = [started(), receipt("not_applied"), started(), succeeded(), succeeded(attempt=1)]
    runs.append("run", [run_started(), said(), called("refund"), *twice, event("run.completed")])
    approver = person()
    assert "took effect twice" in approver.get("/ui/inbox").text
    page = approver.answer("applied", reason="Took one back")
    assert "the repeat of refund was seen to by dana" in page.text and "Nothing waits for you" in page.text
