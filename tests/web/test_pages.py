import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from firstcause import Unavailable
from firstcause.api.importers.files import import_files
from firstcause.api.local.store import LocalStore
from firstcause.api.web.links import run_url, url
from firstcause.recorder.store import Claim, LeaseTerms
from tests.support.console import KEY, hostile_runs, timed_out, waiting
from tests.support.service import Service
from tests.support.story import (
    answered,
    called,
    event,
    failed,
    receipt,
    requested,
    run_started,
    said,
    started,
    succeeded,
)


def cascade(agent="refunds"):
    first = failed(id="first", error={"code": "bad_argument", "message": "order is empty", "stack": "STACK"})
    second = {**failed("denied", "c2"), "caused_by": "first", "request_id": "req_9"}
    begin = [run_started(agent=agent), said("Refund my kettle"), called("lookup"), started(), first]
    return [*begin, called("refund", "c2"), started("c2"), second, event("run.failed")]


def steps(count):
    for n in range(count):
        yield from (called("lookup", f"c{n}", {"n": n}), started(f"c{n}"), succeeded(f"c{n}"))


def listed(page):
    return [link.split("id=")[1] for link in page.links("/ui/run?") if "event=" not in link]


def at(second, told):
    return {**told, "at": datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=second)}


def test_the_timeline_names_the_token_behind_a_claimed_actor(person, runs):
    forged = event("x.decision", call="c1", decision="approve", actor="ceo")
    runs.append("run", [run_started(), called("wire"), forged, event("run.cancelled", actor="ceo")])
    text = person().get(run_url("run")).text
    assert "only reported, by agent" in text and "via agent" in text


def test_a_frameworks_bookkeeping_is_shown_only_when_asked_for(person, runs):
    kinds = ("x.langgraph.checkpoint", "x.phaseo.context", "x.langgraph.deleted")
    runs.append("run", [run_started(), *map(event, kinds)])
    someone = person()
    assert [kind for kind in kinds if kind in someone.get(run_url("run")).text] == ["x.langgraph.deleted"]
    assert all(kind in someone.get(url("run", id="run", all=1)).text for kind in kinds)


def test_empty_pages_say_how_to_fill_them(person):
    someone = person()
    assert "firstcause import FILE" in someone.get("/ui/").text
    assert "No run has a first cause" in someone.get("/ui/causes").text
    assert "No run matches these filters" in someone.get("/ui/?agent=none").text


def test_runs_are_listed_newest_first_with_their_task_and_first_cause(person, runs):
    runs.append("bad", cascade())
    runs.append("waits", waiting(agent="billing"))
    someone = person("auditor")
    page = someone.get("/ui/")
    assert listed(page) == ["waits", "bad"] and "Refund my kettle" in page.text
    assert run_url("bad", 5) in page.links() and "2runs 1with a first cause" in page.text
    for query in ("status=failed", "agent=refunds", "tool=lookup", "category=permission"):
        assert listed(someone.get(f"/ui/?{query}&within=1h")) == ["bad"]
    assert listed(someone.get("/ui/?until=2020-01-01T00:00")) == []
    bars = page.links("/ui/?since=")
    assert sorted(run for bar in bars for run in listed(someone.get(bar))) == ["bad", "waits"]


def test_the_list_of_runs_is_paged_and_keeps_its_filter(person, runs):
    for number in range(60):
        runs.append(f"r{number}", [run_started(agent="even" if number % 2 == 0 else "odd")])
    someone = person()
    first = someone.get("/ui/?agent=even")
    assert listed(first) + listed(someone.get(first.next)) == [f"r{n}" for n in range(58, -1, -2)]


def test_one_search_box_takes_a_run_a_request_or_a_call(person, runs):
    runs.append("bad", cascade())
    runs.append("waits", timed_out())
    someone = person()
    assert someone.get("/ui/search?q=+bad+").url.params["id"] == "bad"
    assert dict(someone.get("/ui/search?q=req_9").url.params) == {"id": "bad", "event": "9"}
    assert someone.get("/ui/search?q=c1").links("/ui/run") == [run_url("bad", 4), run_url("waits", 4)]
    for nothing in ("none", "%00", "x" * 300):
        page = someone.get(f"/ui/search?q={nothing}")
        assert page.status == 404 and "Nothing has that id" in page.text


@pytest.mark.parametrize("run_id", ["a/b/../c", "..", " a+b&c=%2F#? ", "two\nlines", "跑 🏃"])
def test_any_text_is_a_run_id(person, runs, run_id):
    runs.append(run_id, waiting())
    someone = person()
    page = someone.get(someone.get("/ui/").links("/ui/run")[0])
    someone.send(page.form("call"), answer="reject")
    assert runs.call(run_id, "c1").settled == "rejected"


def test_a_run_says_what_happened_its_first_cause_and_what_to_do(person, runs):
    runs.append("bad", cascade())
    text = person().get(run_url("bad")).text
    assert "What happened The run failed at step 1. It met 3 errors." in text
    assert "First cause lookup failed at step 0 order is empty 2 more errors followed from it." in text
    assert "What must happen next Correct the arguments" in text and "Follows from #5" in text


def test_an_unknown_outcome_comes_before_any_other_advice(person, runs):
    runs.append(
        "run", [*cascade()[:-2], {**failed("timeout", "c2"), "caused_by": "first"}, event("run.failed")]
    )
    assert "What must happen next Check with the service" in person().get(run_url("run")).text


def test_the_timeline_tells_durations_tokens_attempts_decisions_and_workers(person, runs):
    usage = {"input_tokens": 1200, "output_tokens": 30}
    turn = [at(0, requested(model="gpt-4o")), at(1.5, called("wire", usage=usage))]
    runs.begin("run", [run_started(), said(), *turn], LeaseTerms(worker="one"))
    runs.decide("run", "c1", "approve", actor="kim", reason="Within the limit")
    runs.append("run", [started()], epoch=1)
    runs.claim("run", Claim(worker="two", take_over=True))
    runs.append(
        "run", [receipt("not_applied"), at(10, started()), at(10.25, succeeded(result={"paid": 5}))], epoch=2
    )
    text = person().get(run_url("run")).text
    for words in (
        "Step 0 gpt-4o 1,230 tokens",
        "1,200 → 30 tokens 1.5 s",
        '{"order": "A1"}',
        "wire approved by kim",
        "Within the limit",
        "two took the run, at epoch 2",
        "wire did not take effect",
        "wire returned attempt 2 250 ms",
        '{"paid": 5}',
    ):
        assert words in text


def test_the_cause_tree_goes_on_in_child_runs(person, runs):
    runs.append("parent", [run_started(), said(), called("lookup"), started()])
    runs.append("child", [run_started(parent={"run_id": "parent", "tool_call_id": "c1"}), *cascade()[1:]])
    runs.append("parent", [failed(error={"message": "the helper failed"}), event("run.failed")])
    someone = person()
    page = someone.get(run_url("parent"))
    assert "It began in the child run child" in page.text and "order is empty" in page.text
    assert run_url("child", 5) in page.links() and len(page.ids) == len(set(page.ids))
    assert run_url("parent") in someone.get(run_url("child")).links()


def test_an_event_shows_the_state_after_it(person, runs):
    runs.append("run", waiting())
    runs.decide("run", "c1", "approve")
    someone = person()
    assert "Statuswaiting" in someone.get(url("event", run="run", seq=3)).text
    assert "Run the tool." in someone.get(url("event", run="run", seq=4)).text


def test_a_long_run_is_paged_and_each_event_has_a_link_that_lands(person, runs):
    runs.append("run", [run_started(), *steps(340), called("lookup", "last"), started("last")])
    runs.append("run", [failed("denied", "last"), event("run.failed")])
    someone = person()
    assert "Events 1–200 of 1,027" in someone.get(run_url("run")).text
    for seq in (1, 200, 201, 600, 1025, 1027):
        page = someone.get(run_url("run", seq))
        assert f"e{seq}" in page.ids and len(page.ids) < 400
    assert "Step 300" in someone.get(url("step", run="run", step=300)).text
    assert "First cause lookup failed at step 340" in page.text
    runs.claim("run", Claim())
    runs.append("run", [started("last"), succeeded("last")], epoch=1)
    page = someone.get(run_url("run"))
    assert "First cause None." in page.text and "e1030" in page.ids


def test_a_call_that_began_on_the_page_before_has_its_duration(person, runs):
    notes = [event("x.note") for _ in range(200)]
    runs.append("run", [run_started(), called("lookup"), at(0, started()), *notes, at(75, succeeded())])
    assert "lookup returned 1 min 15 s" in person().get(run_url("run", 204)).text


@pytest.mark.parametrize("result, shown", [([], "[]"), ("", '""'), (None, "null"), (0, "0")])
def test_an_empty_result_is_shown_as_what_it_is(person, runs, result, shown):
    runs.append("run", [run_started(), called("lookup"), started(), succeeded(result=result)])
    assert f"<pre>{shown}</pre>" in person().get(run_url("run")).source.replace("&#34;", '"')


def test_a_huge_value_is_cut_with_a_link_to_the_whole_event(person, runs):
    runs.append(
        "run", [run_started(), called("lookup"), started(), succeeded(result="word " * 50_000 + "END")]
    )
    someone = person()
    page = someone.get(run_url("run"))
    assert len(page.source) < 20_000 and "247,003 more characters" in page.text
    assert "END" in someone.get(page.links("/ui/event")[-1]).text


def test_a_long_cause_tree_is_paged(person, runs):
    runs.append("run", [run_started(), called("lookup"), *(failed(f"code{n}") for n in range(130))])
    someone = person()
    first = someone.get(someone.get(run_url("run")).links("/ui/tree")[0])
    assert len({*first.links("/ui/run?id=run&"), *someone.get(first.next).links("/ui/run?id=run&")}) == 130


def test_each_cause_leads_to_its_runs(person, runs):
    for name in ("a", "b"):
        runs.append(name, cascade(agent=name))
    runs.append("c", timed_out())
    someone = person()
    page = someone.get("/ui/causes")
    assert "2 runs order is empty" in page.text
    assert [listed(someone.get(link)) for link in page.links("/ui/cause?")] == [["b", "a"], ["c"]]
    assert listed(someone.get(someone.get("/ui/causes?agent=a").links("/ui/cause?")[0])) == ["a"]


def test_restricted_fields_are_shown_only_to_an_admin_who_asks_and_that_is_recorded(person, runs):
    runs.append("run", cascade())
    admin, approver, address = person("admin"), person(), url("event", run="run", seq=5)
    page, other = admin.get(address), approver.get(address)
    assert "STACK" not in page.source + other.source and "Show stack" not in other.text
    assert approver.send({**other.form("signout"), "action": address}).status == 403
    assert list(runs.events("run", type="restricted.read")) == []
    assert "STACK" in admin.send(page.form("event")).text
    assert [each.actor for each in runs.events("run", type="restricted.read")] == ["dana"]


def crawl(someone, limit=150):
    """Every page that links lead to, but for those that differ only in the event that they point at."""
    pending, seen = ["/ui/"], {"/ui/"}
    while pending and limit:
        page = someone.get(address := pending.pop(0))
        assert page.status == 200 or "javascript" in address, (address, page.text)
        yield page
        fresh = {link for link in page.links("/ui/") if "event=" not in link and "since=" not in link} - seen
        seen |= fresh
        pending += sorted(fresh)
        limit -= 1


def test_no_page_shows_a_credential_in_a_runs_content(person, runs):
    text = f"use {KEY}\nnow"
    begin = [
        run_started(labels={"key": KEY}),
        said(text),
        called("lookup", arguments={"q": KEY}, content=text),
        event("x.note", held=json.dumps({"secrets": {"db": KEY[10:]}})),
    ]
    rest = [
        started(),
        failed(error={"message": text}),
        started(),
        succeeded(result=text),
        event("x.note", k=KEY),
    ]
    runs.append("run", [*begin, *rest, answered(text), event("run.failed", stop_reason=text)])
    pages = list(crawl(person("admin")))
    assert len(pages) > 15 and not [page.url for page in pages if KEY[10:] in page.source]


def test_hostile_text_stays_text_on_every_page_of_either_database(db, person):
    with Service(db) as service:
        hostile_runs(service.local)
        pages = list(crawl(person("admin", at=service, tenant="default")))
    assert {"/ui/run", "/ui/event", "/ui/inbox", "/ui/cause"} <= {page.url.path for page in pages}
    for page in pages:
        assert [tag for tag, _ in page.elements if tag in ("img", "script")] == ["script", "img"]
        assert not [name for _, each in page.elements for name in each if name == "style" or name[:2] == "on"]
        assert set(page.links()) == {*page.links("/ui/"), *page.links("#")} and "\u202e" not in page.text


def test_an_erased_run_keeps_its_outline_and_first_cause(person, runs):
    runs.append("run", cascade())
    runs.erase("run", reason="asked")
    pages = list(crawl(person("admin")))
    assert not [page.url for page in pages if "kettle" in page.text or "order is empty" in page.text]
    text = next(page.text for page in pages if page.url.path == "/ui/run")
    assert "Its content has been erased." in text and "lookup failed at step 0" in text


@pytest.mark.parametrize("odd", [None, 5, "text", [1], {"decision": [], "run_id": 5, "actor": {}}])
def test_events_of_the_users_own_may_hold_anything(person, runs, odd):
    kinds = ("x.decision", "x.continued", "x.span", "x.failed")
    runs.append("run", [run_started(), said(odd), *({"type": kind, "data": odd} for kind in kinds)])
    assert len(list(crawl(person()))) > 8


@pytest.mark.parametrize(
    "bad", ["", "0", "-1", "²", "9" * 5000, "\x00", "0001-01-01T00:00+23:00", "9999-12-31"]
)
def test_a_bad_address_gets_a_page_that_says_so(person, runs, bad):
    runs.append("run", cascade())
    someone = person()
    good = {"id": "run", "run": "run", "seq": 1, "call": "c1", "step": 0}
    for page, names in {
        "": ("after", "since", "until", "within", "status", "agent"),
        "run": ("id", "event", "page", "told"),
        "event": ("seq",),
        "step": ("step",),
        "tree": ("page",),
        "call": ("step", "call"),
        "inbox": ("after", "told"),
        "causes": ("since", "tool"),
        "cause": ("id", "after"),
    }.items():
        for name in names:
            assert someone.get(url(page, **good | {name: bad})).status in (200, 400, 404), (page, name)


@pytest.mark.parametrize("error, status", [(Unavailable(KEY), 503), (RuntimeError(KEY), 500)])
def test_a_failure_gets_a_page_and_a_log_line_without_its_details(person, monkeypatch, caplog, error, status):
    def fail(*_, **__):
        raise error

    someone = person()
    monkeypatch.setattr(LocalStore, "run_page", fail)
    page = someone.get("/ui/")
    assert page.status == status and "Go to the runs" in page.text
    assert type(error).__name__ in caplog.text and KEY not in page.source + caplog.text


def test_real_imports_show_on_every_page(person, runs, shared):
    files = [
        *(shared / "data/otlp-agent-prism").glob("*.json"),
        *(shared / "data/captures").glob("*_cascade.*"),
    ]
    imported = {each.run_id for each in import_files(runs, files, lambda *_: None)}
    opened = {page.url.params.get("id") for page in crawl(person(), limit=70)}
    assert imported <= opened


def test_a_result_that_comes_pages_later_is_shown_with_its_arguments_on_both_pages(person, runs):
    first, second = (called("refund", name, {"order": f"of {name}"}) for name in ("one", "two"))
    runs.append("run", [run_started(mode="observed"), first, started("one"), second, started("two")])
    runs.append("run", [event("x.note") for _ in range(1200)])
    runs.append("run", [succeeded("two", "paid two"), succeeded("one", "paid one")])
    someone = person()
    for seq in (1, 1207):
        told = re.findall(r"(?:of|paid) (?:one|two)", someone.get(run_url("run", seq)).text)
        assert told == ["of one", "paid one", "of two", "paid two"]
