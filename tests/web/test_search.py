import pytest
from playwright.sync_api import expect

from firstcause.api.web import search
from firstcause.api.web.links import run_url, url
from firstcause.projections.indexes import consumer
from tests.support.story import called, run_started, said, started

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"


def links(someone, typed):
    return someone.get(url("search", q=typed)).links("/ui/run")


def test_words_are_found_newest_first_and_stay_text(person, runs):
    runs.append("old", [run_started(), said(f"<script>go()</script> order A-1 {KEY}")])
    runs.append("new", [run_started(), said("Refund A-1.")])
    someone = person("auditor")
    page = someone.get(url("search", q="a-1"))
    assert page.links("/ui/run") == [run_url("new", 2), run_url("old", 2)]
    assert "<script>go()</script> order A-1 [redacted]" in " ".join(page.text.split())
    assert someone.get(url("search", q=KEY)).status == 404
    assert person("admin", tenant="strangers").get(url("search", q="a-1")).status == 404


def test_an_id_of_any_kind_leads_to_its_place(person, runs):
    story = [
        run_started(),
        said(id="m/1"),
        called("lookup"),
        started(operation_id="op 7"),
        called("refund", "c2"),
    ]
    runs.append("first", story)
    someone = person()
    for typed, seq in [("m/1", "2"), ("op 7 ", "4"), ("c2", "5")]:
        assert dict(someone.get(url("search", q=typed)).url.params) == {"id": "first", "event": seq}


def test_the_start_of_an_id_or_a_label_lists_runs(person, runs, monkeypatch):
    monkeypatch.setattr(search, "RUNS_A_PAGE", 1)
    for run_id in ("chat_1", "chat_2", "chatter"):
        runs.append(run_id, run_started(labels={"key": KEY}))
    for run_id in ("chat_1", "chatter"):
        runs.label(run_id, {"tier": 2})
    someone = person()
    assert links(someone, "chat_") == [run_url("chat_1"), run_url("chat_2")]
    first = someone.get(url("search", q="tier=2"))
    [older] = first.links("/ui/search")
    assert [page.links("/ui/run")[0] for page in (first, someone.get(older))] == [
        run_url("chatter"),
        run_url("chat_1"),
    ]
    assert links(someone, "chat%") == links(someone, f"key={KEY}") == links(someone, "=3") == []


def test_a_run_named_after_an_order_hides_no_other_run_that_touched_it(person, runs):
    runs.append("A-1", run_started())
    runs.append("other", [run_started(), said("About A-1")])
    assert links(person(), "A-1") == [run_url("A-1"), run_url("other", 2)]


def test_hits_come_in_pages(person, runs):
    runs.append("long", [run_started(), *(said("word") for _ in range(30))])
    someone = person()
    first = someone.get(url("search", q="word"))
    second = someone.get(first.links("/ui/search")[-1])
    assert first.links("/ui/run") + second.links("/ui/run") == [
        run_url("long", seq) for seq in range(31, 1, -1)
    ]


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        (url("search", q="needle"), "<mark>needle</mark>"),
        (url(tool="refund"), run_url("long")),
        (url("causes"), "<h1>"),
        (url("usage"), "1 request"),
    ],
)
def test_a_long_catch_up_shows_progress_and_goes_on_by_itself(person, runs, monkeypatch, address, shown):
    monkeypatch.setattr(consumer, "EVENTS_AT_ONCE", 3)
    monkeypatch.setattr(consumer, "A_WHILE_S", 0)
    http = person().http
    runs.append("long", [run_started(), said(), said("needle"), called("refund")])
    page = http.get(address)
    while "refresh" in page.headers:
        assert "3 of 4 events" in page.text
        address = page.headers["refresh"].partition("url=")[2]
        page = http.get(address)
    assert address.endswith("wait=4") and shown in page.text and "wait=" not in page.text


def test_several_words_are_found_in_any_order_or_as_a_phrase(person, runs):
    runs.append("chat", [run_started(), said("refund it, please"), said("please refund")])
    someone = person()
    page = someone.get(url("search", q="please refund"))
    assert page.links("/ui/run") == [run_url("chat", 3), run_url("chat", 2)]
    assert someone.get(*page.links("/ui/search")).links("/ui/run") == [run_url("chat", 3)]


def test_a_run_with_a_full_page_of_its_own_id_hides_no_older_run(person, runs):
    runs.append("other", [run_started(), said("About A-1")])
    runs.append("A-1", [run_started(), *(said("A-1") for _ in range(search.HITS_A_PAGE))])
    assert person().get(url("search", q="A-1")).url.path == "/ui/search"


def test_in_a_browser_the_results_follow_the_progress_and_lead_to_the_event(open_page, runs, monkeypatch):
    monkeypatch.setattr(consumer, "EVENTS_AT_ONCE", 3)
    monkeypatch.setattr(consumer, "A_WHILE_S", 0)
    runs.append("chat", [run_started(), said(), said(), said("👍 <b>请给订单A-1退款</b>")])
    page = open_page("/ui/inbox")
    page.keyboard.type("/订单 a-1\n")
    expect(page.locator(".found mark")).to_have_text("订单A-1")
    expect(page.locator(".found p")).to_have_text("👍 <b>请给订单A-1退款</b>")
    page.get_by_role("link", name="chat").click()
    expect(page.locator("#e4")).to_be_in_viewport()
