import json
from datetime import datetime, timedelta

import pytest

from firstcause.api.importers.files import import_files
from firstcause.api.notices import Notifier, reading
from firstcause.recorder.store import LeaseTerms
from tests.notices.receivers import failing, gist, until, waiting
from tests.support.console import Person
from tests.support.service import Service
from tests.support.story import (
    Story,
    answered,
    called,
    calls,
    decided,
    event,
    failed,
    receipt,
    run_started,
    said,
    started,
    succeeded,
)

KEY = "sk-ant-api03-" + "q7Zr2Lw9Vn4Tj6Hd" * 5


def writing(store, lease_s=60):
    store.begin("run", [run_started(), called("refund"), started()], LeaseTerms(lease_s=lease_s))
    return Story(store)


def test_a_first_start_tells_what_waits_now_and_no_history(store, news):
    failing(store, "failed-long-ago")
    waiting(store, "answered").then(decided("reject"))
    waiting(store, "waits")
    [notice] = news(console="https://logs.example/ui/")
    assert notice["type"] == "call.waiting"
    assert {name: value for name, value in notice["data"].items() if value not in (None, False)} == {
        "run_id": "waits",
        "agent": "support",
        "status": "waiting",
        "tool_call_id": "c1",
        "tool": "wire",
        "arguments": {"order": "A1"},
        "link": "https://logs.example/ui/call?run=waits&step=0&call=c1",
    }
    assert news() == []


def test_a_failure_is_told_with_its_first_cause_though_the_store_began_empty(store, news):
    assert news() == []
    failing(store)
    [notice] = news()
    details, cause = notice["data"], notice["data"]["first_cause"]
    assert (notice["type"], details["tool"], details["arguments"]) == (
        "run.failed",
        "lookup",
        {"order": "A1"},
    )
    assert (cause["title"], cause["category"]) == ("lookup failed at step 0", "permission")
    assert "another customer's" in cause["message"]
    assert news() == []


def test_a_failure_is_still_told_after_the_run_was_reopened(store, news):
    news()
    failing(store)
    store.reopen("run")
    [notice] = news()
    assert (notice["data"]["status"], notice["data"]["first_cause"]["tool"]) == ("running", "lookup")


def test_an_erased_run_gives_away_nothing(store, news):
    news()
    failing(store)
    store.erase("run", reason="asked to")
    [notice] = news()
    assert "A1" not in json.dumps(notice) and "customer" not in json.dumps(notice)


def test_observed_runs_are_told_of_only_on_request(store, news):
    news()
    failing(store, "imported", mode="observed")
    assert news() == []
    failing(store, "traced", mode="observed")
    assert gist(news(observed=True)) == [("run.failed", "traced")]


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_restored_run_asks_nothing_until_it_is_adopted(store, sqlite_store, news, tmp_path):
    news()
    waiting(sqlite_store)
    (tmp_path / "export.jsonl").write_text("".join(sqlite_store.export()))
    list(import_files(store, [tmp_path / "export.jsonl"]))
    assert news() == []
    store.adopt("run", reason="the original is gone")
    assert gist(news()) == [("call.waiting", "run")]


def test_what_was_answered_or_cancelled_in_time_is_not_announced(store, news):
    news()
    waiting(store, "answered").then(decided("approve"))
    waiting(store, "cancelled").then(event("run.cancelled"), event("run.failed"))
    assert news() == []


def test_nor_is_a_call_that_is_answered_while_the_one_before_it_is_sent(store, hook, news):
    story = Story(store).then(run_started(), calls(("wire", "c1", {"n": 1}), ("wire", "c2", {"n": 2})))
    hook.answer = lambda _: story.then(decided("reject", "c2")) and 200
    assert [notice["data"]["tool_call_id"] for notice in news()] == ["c1"]


def test_a_call_that_waits_again_gets_a_new_notice_and_only_then(store, news):
    story = waiting(store)
    [first] = news()
    story.then(event("approval.requested", call="c1", reason="large"), event("x.note"))
    assert news() == []
    story.then(decided("approve"), event("run.cancelled"), event("run.reopened"))
    [second] = news()
    assert second["type"] == "call.waiting" and second["id"] != first["id"]


def test_a_write_is_announced_only_once_its_worker_has_let_go(store, news, monkeypatch):
    monkeypatch.setattr(reading, "PATIENCE", timedelta(0))
    story = writing(store)
    assert news() == []
    store.release("run", 1)
    [notice] = news()
    assert notice["type"] == "write.unknown"
    assert notice["data"]["operation_id"] == store.call("run", "c1").operation_id
    story.then(receipt("not_applied", actor="ops"))
    assert news() == []


def test_or_has_died_which_no_event_marks(store, hook):
    writing(store)
    with Notifier(store, hook.url, interval_s=0.02):
        waiting(store, "later")
        until(lambda: hook.accepted)
        assert gist(hook.notices) == [("call.waiting", "later")]
        store.heartbeat("run", 1, lease_s=1)
        until(lambda: hook.accepted[1:])
    assert gist(hook.notices[1:]) == [("write.unknown", "run")]


def test_a_write_that_ends_well_is_never_announced(store, news):
    story = writing(store)
    assert news() == []
    story.then(succeeded(), epoch=1)
    store.release("run", 1)
    assert news() == []


@pytest.mark.parametrize("case", ["its worker looks for the receipt", "its writer takes no lease"])
def test_a_doubt_that_someone_may_be_seeing_to_is_announced_after_a_while(store, news, monkeypatch, case):
    if "receipt" in case:
        writing(store).then(failed(), epoch=1)
    else:
        Story(store).then(run_started(), called("refund"), started())
    assert news() == []
    monkeypatch.setattr(reading, "PATIENCE", timedelta(0))
    assert gist(news()) == [("write.unknown", "run")]


def test_a_withdrawn_approval_or_receipt_is_asked_for_again(store, news):
    waits = waiting(store, "waits")
    doubted = Story(store, "doubted").then(run_started(), called("refund"), started(), failed())
    before = news()
    waits.then(decided("approve"))
    doubted.then(receipt("not_applied", actor="ops"))
    for run_id in ("waits", "doubted"):
        store.withdraw(run_id, "c1", actor="ops")
    after = news()
    assert gist(before) == gist(after) == [("call.waiting", "waits"), ("write.unknown", "doubted")]
    assert len({notice["id"] for notice in before + after}) == 4


def test_a_call_is_announced_with_its_expiry_and_not_after_it(store, news):
    for run_id, timeout_s in (("expired", 0.001), ("waits", 3600)):
        tool = {"name": "wire", "effect": "write", "needs_approval": True, "approval_timeout_s": timeout_s}
        Story(store, run_id).then(run_started(tools=[tool]), called("wire"))
    [notice] = news()
    assert datetime.fromisoformat(notice["data"]["expires_at"]) == store.call("waits", "c1").expires_at


def test_each_halt_is_announced_unless_the_run_was_reopened_first(store, news):
    story = Story(store).then(run_started(), said(), event("run.halted", reason="tokens"))
    [notice] = news()
    assert (notice["type"], notice["data"]["reason"]) == ("run.halted", "its budget of tokens is spent")
    story.then(event("run.reopened"), event("run.halted", reason="tokens"), event("run.reopened"))
    assert news() == []
    story.then(event("run.halted", reason="crashes"))
    assert gist(news()) == [("run.halted", "run")]


def test_a_parked_run_is_announced_if_it_waits_for_a_person_and_nothing_else_says_so(store, news):
    def park(run_id, *events, wait_s=None):
        store.begin(run_id, [run_started(), said(), *events], LeaseTerms(lease_s=60))
        store.park(run_id, 1, wait_s)

    park("for a person", called("lookup"), started(), failed(error={"http_status": 401}))
    park("for a time", wait_s=60)
    park("for the user", answered())
    park("in doubt", called("refund"), started(), failed())
    park("for a receipt to settle", called("refund"), started(), failed(), wait_s=60)
    park("for its child")
    waiting(store, "its child", parent={"run_id": "for its child"})
    assert sorted(gist(news())) == [
        ("call.waiting", "its child"),
        ("run.parked", "for a person"),
        ("write.unknown", "in doubt"),
    ]


def test_a_first_cause_is_followed_into_a_child_run(store, news):
    news()
    parent = Story(store, "parent").then(run_started(), called("ping"), started())
    failing(store, "child", parent={"run_id": "parent", "step": 0, "tool_call_id": "c1"})
    parent.then(failed(error={"message": "the helper failed", "not_applied": True}), event("run.failed"))
    causes = {notice["data"]["run_id"]: notice["data"]["first_cause"] for notice in news()}
    assert causes["parent"] == causes["child"] and causes["parent"]["run_id"] == "child"


def test_a_write_that_took_effect_twice_is_announced(store, news):
    story = Story(store).then(run_started(), called("refund"), started(), failed(), receipt("not_applied"))
    story.then(started(), succeeded(attempt=2), succeeded(attempt=1))
    assert gist(news()) == [("write.repeated", "run")]


@pytest.mark.parametrize("written", [dict, json.dumps])
def test_arguments_are_masked_and_cut(store, hook, news, written):
    given = {"order": "A1", "password": "hunter2!", "note": "word " * 56 + KEY, "rows": list(range(9999))}
    waiting(store, arguments=written(given | {f"more{n}": "x" * 999 for n in range(200)}))
    [notice] = news()
    assert (notice["data"]["arguments"]["order"], notice["data"]["arguments_cut"]) == ("A1", True)
    body = hook.accepted[0].body.decode()
    assert "hunter2" not in body and "sk-ant" not in body and len(body) < 8000


def test_an_auditors_token_is_enough_and_the_links_open_the_console(hook, tmp_path):
    with Service(str(tmp_path / "served.db")) as service:
        notifier = Notifier(service.open("auditor"), hook.url, console=service.url)
        notifier.run(once=True)
        waiting(service.local, "a/b?c#d e")
        failing(service.local, "../failed")
        notifier.run(once=True)
        # The same store by another way is the same store.
        assert Notifier(service.local, hook.url).run(once=True)[0].delivered == 0
        person = Person(service.url)
        with person.http:
            person.sign_in(service.token("approver"))
            pages = [person.get(notice["data"]["link"]) for notice in hook.notices]
    assert [page.status for page in pages] == [200, 200]
    assert "wire" in pages[0].text and "lookup" in pages[1].text
