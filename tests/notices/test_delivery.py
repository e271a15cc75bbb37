import base64
import logging
import os
import shutil
import subprocess
import sys
import threading

import pytest
from standardwebhooks import Webhook

import firstcause
from firstcause.api.notices import Notifier
from tests.notices.receivers import SECRET, URL_SECRET, failing, gist, until, waiting
from tests.support import cli
from tests.support.service import Service
from tests.support.story import decided, refusal


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "store.db")


def once(store, *urls, **options):
    return Notifier(store, urls, interval_s=0.01, **options).run(once=True)


def test_a_dead_receiver_holds_up_no_other_and_loses_nothing(store, new_hook):
    dead, well, answers = new_hook(), new_hook(), threading.Event()
    once(store, dead.url, well.url)
    dead.answer = lambda _: answers.wait(60) and 503
    with Notifier(store, [dead.url, well.url], interval_s=0.01):
        story = waiting(store, "answered meanwhile")
        until(lambda: dead.requests)
        failing(store, "fails")
        waiting(store, "waits")
        until(lambda: len(well.accepted) == 3)
        assert len(dead.requests) == 1
        answers.set()
    story.then(decided("reject"))
    dead.answer = lambda _: 200
    assert [report.delivered for report in once(store, dead.url, well.url)] == [2, 0]
    assert [each["id"] for each in dead.notices] == [each["id"] for each in well.notices[1:]]


def test_a_notice_is_sent_again_with_its_id_until_it_is_accepted(store, hook):
    waiting(store)
    hook.answer = lambda _: 200 if len(hook.requests) == 5 else 500
    with Notifier(store, hook.url, interval_s=0.01):
        until(lambda: hook.accepted)
    assert [request.headers["webhook-id"] for request in hook.requests] == [hook.notices[0]["id"]] * 5


def test_the_pauses_grow_while_nothing_gets_through(store, hook, caplog):
    waiting(store)
    hook.answer = lambda _: 500
    with Notifier(store, hook.url, interval_s=0.001):
        until(lambda: len(hook.requests) > 8)
    assert caplog.records[7].args[-1] >= 0.001 * 2**7


def test_a_receiver_may_ask_for_a_pause(store, hook, caplog):
    waiting(store)
    hook.answer, hook.headers = lambda _: 429, {"Retry-After": "300"}
    with Notifier(store, hook.url, interval_s=0.01):
        until(lambda: "in 300 s" in caplog.text)
    assert len(hook.requests) == 1


def test_notices_that_a_receiver_cannot_take_block_no_others_and_stay_owed(store, hook):
    for run_id in ("bad1", "bad2", "bad3", "bad4", "good"):
        waiting(store, run_id)
    hook.answer = lambda request: 400 if b"bad" in request.body else 200
    assert [once(store, hook.url)[0].problem for _ in range(2)] == ["it answered 400"] * 2
    assert gist(hook.notices) == [("call.waiting", "good")]
    hook.answer = lambda _: 200
    assert once(store, hook.url)[0].delivered == 4


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_a_redirect_is_not_followed(store, new_hook, scheme):
    hook, elsewhere = new_hook(), new_hook()
    hook.answer, hook.headers = lambda _: 307, {"Location": elsewhere.url}
    waiting(store)
    [report] = once(store, hook.url.replace("http", scheme))
    assert report.problem and hook.requests and not elsewhere.requests


def test_a_url_is_in_no_log_report_checkpoint_or_notice(store, hook, new_hook, caplog, tmp_path):
    caplog.set_level(1)
    broken = new_hook()
    broken.answer = lambda _: 500
    urls = [
        f"{scheme}://me:{URL_SECRET}@{each.address}/{URL_SECRET}"
        for each in (hook, broken)
        for scheme in ("http", "json")
    ]
    waiting(store)
    reports = once(store, *urls)
    assert [bool(report.problem) for report in reports] == [False, False, True, True]
    files = [path for path in (tmp_path / "state").rglob("*") if path.is_file()]
    seen = [
        caplog.text,
        reports,
        files,
        *(path.read_bytes() for path in files),
        *(r.body for r in hook.requests),
    ]
    assert "receiver 3" in caplog.text and files and URL_SECRET not in str(seen)
    logging.getLogger("httpx").info("the program's own request")
    assert "own request" in caplog.text


@pytest.mark.parametrize(
    "url", ["{}", "http:///{}", "https://[{}", "http://host:99999/{}", "nosuch://{}", "slack://{}"]
)
def test_a_bad_url_is_refused_by_its_number(store, hook, caplog, url):
    detail = refusal(Notifier, store, [hook.url, url.format(URL_SECRET)]).detail
    assert "receiver 2" in detail and URL_SECRET not in detail + caplog.text


@pytest.mark.parametrize("secret", ["", "whsec_", "correct-horse!"])
def test_no_webhook_goes_without_a_proper_key(store, hook, monkeypatch, secret):
    monkeypatch.setenv("FIRSTCAUSE_WEBHOOK_SECRET", secret)
    assert "FIRSTCAUSE_WEBHOOK_SECRET" in refusal(Notifier, store, hook.url).detail


def test_the_consoles_address_may_hold_no_password(store, hook):
    assert (
        URL_SECRET not in refusal(Notifier, store, hook.url, console=f"https://me:{URL_SECRET}@logs").detail
    )


def test_chat_names_its_extra_and_a_webhook_needs_none(store, hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "firstcause[notify]" in refusal(Notifier, store, f"json://{hook.address}").detail
    waiting(store)
    assert once(store, hook.url)[0].delivered == 1


def test_two_keys_both_sign(store, hook):
    new = base64.b64encode(b"n" * 32).decode()
    waiting(store)
    once(store, hook.url, secret=f"{SECRET} {new}")
    [request] = hook.accepted
    assert Webhook(new).verify(request.body, request.headers) == hook.notices[0]


def test_two_stores_share_a_folder_and_no_id(store, sqlite_store, hook):
    for each in (store, sqlite_store):
        waiting(each)
        once(each, hook.url)
    assert len({notice["id"] for notice in hook.notices}) == 2


def test_a_store_that_was_put_back_to_a_backup_is_followed_from_there(db, hook, tmp_path, caplog):
    with firstcause.open(db) as store:
        waiting(store, "early")
    shutil.copy(db, tmp_path / "backup.db")
    with firstcause.open(db) as store:
        failing(store)
        once(store, hook.url)
    with firstcause.open(tmp_path / "backup.db") as store:
        waiting(store, "late")
        once(store, hook.url)
    assert gist(hook.notices) == [("call.waiting", "early"), ("call.waiting", "late")]
    assert "begins anew" in caplog.text


def test_a_damaged_checkpoint_is_an_error_and_no_fresh_start(store, db, hook, tmp_path):
    waiting(store)
    once(store, hook.url)
    [checkpoint] = (tmp_path / "state").rglob("*.db")
    checkpoint.write_bytes(b"not a database " * 99)
    ran = cli.run("notify", hook.url, "--db", db)
    assert ran.status == 1 and "checkpoint of receiver 1" in ran.err


def test_a_revoked_token_ends_the_notifier(db, hook):
    with Service(db) as service:
        notifier = Notifier(service.open("auditor", name="notices"), hook.url)
        service.tokens.revoke("notices", None)
        assert refusal(notifier.run).code == "unauthorized"


def test_the_command_prints_what_it_sent_and_fails_while_some_is_owed(store, db, hook, monkeypatch):
    waiting(store)
    assert cli.run("notify", "--db", db).status == 2
    monkeypatch.setenv("FIRSTCAUSE_NOTIFY_URLS", hook.url)
    hook.answer, hook.headers = lambda _: 503, {"Retry-After": "300"}
    ran = cli.run("notify", "--db", db, "--once")
    assert (ran.status, ran.err) == (1, "firstcause: notices are still owed to receiver 1: it answered 503\n")
    hook.answer = lambda _: 200
    ran = cli.run("notify", "--db", db, "--once", "--json")
    assert (ran.status, ran.values) == (0, [{"receiver": "receiver 1", **hook.notices[0]}])


def test_a_second_notifier_stands_by_and_takes_over_after_a_kill(store, db, hook):
    once(store, hook.url)
    failing(store, "first")
    failing(store, "second")
    killed = threading.Event()
    hook.answer = lambda _: 200 if len(hook.requests) != 2 else killed.wait(60) and 503
    command = [sys.executable, "-m", "firstcause", "notify", hook.url, "--db", db]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL)]
    try:
        until(lambda: len(hook.requests) == 2)
        processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE))
        first, second = processes
        with second.stderr:
            assert second.stderr.readline() == b"Another notifier serves receiver 1." + os.linesep.encode()
            first.kill()
            killed.set()
            until(lambda: len(hook.accepted) == 2)
            second.terminate()
            assert second.wait(60) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert gist(hook.notices) == [("run.failed", "first"), ("run.failed", "second")]
    assert [each.headers["webhook-id"] for each in hook.requests[1:]] == [hook.notices[1]["id"]] * 2
