"""What an auditor does with a run's page and the lists, in real Chromium and on both databases."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from firstcause.api.web.links import run_url, url
from tests.support.console import bad_argument_then_504, lose_worker_during_a_write, three_refunds
from tests.support.service import Service
from tests.support.story import called, calls, event, failed, receipt, run_started, said, started, succeeded

PHONE = {"width": 375, "height": 700}


@pytest.fixture
def service(db):
    with Service(db) as service:
        yield service


def expect_listed(page, *run_ids):
    expect(page.locator(".which a")).to_have_text(list(run_ids))


def press_filter(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()


def test_each_call_is_one_unit_in_whatever_order_its_outcomes_came(open_page, runs):
    runs.append("run", three_refunds())
    page = open_page(run_url("run"), viewport=PHONE)
    expect(page.locator(".call")).to_have_text(
        [
            re.compile(r"refund\s+failed.*call c1.*A-1.*Declined", re.DOTALL),
            re.compile(r"refund\s+succeeded.*call c2.*A-2.*paid", re.DOTALL),
            re.compile(r"refund\s+may have taken effect.*call c3.*A-3.*Gateway timeout", re.DOTALL),
        ]
    )
    assert ["paid" in text for text in page.locator(".call").all_inner_texts()] == [False, True, False]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    numbers = range(120)
    named = calls(*(("lookup", f"c{n}", {"order": f"B-{n}."}) for n in numbers))
    ends = [succeeded(f"c{n}", f"found {n}.") for n in reversed(numbers)]
    runs.append("wide", [run_started(), said(), named, *(started(f"c{n}") for n in numbers), *ends])
    for number, shown in ((1, numbers), (2, numbers[:43])):
        page.goto(url("run", id="wide", page=number))
        told = [re.findall(r"(?:B-|found )(\d+)\.", each) for each in page.locator(".call").all_inner_texts()]
        assert told == [[str(n)] * 2 for n in shown]


def test_the_verdict_tells_of_writes_first_and_in_plain_words(open_page, runs):
    runs.append("observed", bad_argument_then_504())
    page = open_page(run_url("observed"))
    happened, first_cause, to_do = (page.locator("#verdict section").nth(n) for n in range(3))
    expect(first_cause).to_contain_text("lookup failed at step 0")
    expect(happened).to_contain_text("The write refund of step 1, call c2, may have taken effect.")
    expect(to_do.locator(".headline")).to_contain_text("Check with the service whether it took effect")
    expect(to_do).to_contain_text("Then, for the first cause: correct the arguments")

    lose_worker_during_a_write(runs)
    page.goto(run_url("run"))
    expect(happened).to_contain_text("The worker one was lost during refund at step 0")
    expect(happened).to_contain_text("Nothing has settled it yet.")
    runs.append("run", [receipt("not_applied"), started(), succeeded(), event("run.completed")], epoch=2)
    expect(happened).to_contain_text(
        "Its receipt showed that it had not taken effect. It was sent again. That attempt succeeded."
    )
    expect(happened).not_to_contain_text("It met no error")

    runs.append("silent", [run_started(), event("run.failed")])
    page.goto(run_url("silent"))
    expect(first_cause).to_contain_text("the run failed, and recorded no error or reason")
    assert "no details" not in page.locator("main").inner_text()
    page.goto(url(agent="\x00"))
    expect(page.locator("main")).to_contain_text("Agent: it may not hold a NUL character.")


def test_a_live_run_opens_at_its_end_is_followed_for_ever_and_signals_what_is_new(open_page, runs):
    def grow_to(seq):
        runs.append("run", [said(f"line {n}") for n in range(runs.run("run").seq, seq)])

    runs.append("run", [run_started()])
    grow_to(150)
    page = open_page(run_url("run"))
    news = page.locator("#news a")
    expect(page.locator("#e150")).to_be_in_viewport()
    grow_to(850)
    expect(page.locator("#e850")).to_be_in_viewport()
    expect(news).to_be_hidden()
    assert page.locator(".entry").count() <= 600

    page.locator("#e500").scroll_into_view_if_needed()
    grow_to(853)
    expect(news).to_have_text("3 new events ↓")
    news.click()
    expect(page.locator("#e853")).to_be_in_viewport()
    expect(news).to_be_hidden()

    page.locator("#e500").scroll_into_view_if_needed()
    grow_to(1300)
    expect(news).to_have_text("447 new events ↓")
    expect(page.locator("#e500")).to_be_in_viewport()
    news.click()
    expect(page.locator("#e1300")).to_be_in_viewport()
    grow_to(1301)
    expect(page.locator("#e1301")).to_be_in_viewport()


def test_of_a_period_and_exact_times_the_one_chosen_last_applies(open_page, runs):
    then = datetime.now(UTC) - timedelta(days=9)
    runs.append("old", [{**run_started(mode="observed"), "at": then}])
    runs.append("new", [run_started()])
    page = open_page("/ui/")
    page.locator(".plot a").first.click()
    expect_listed(page, "old")
    page.locator("select[name=within]").select_option(label="Last 24 hours")
    press_filter(page)
    expect_listed(page, "new")
    page.locator(".filters summary").click()
    expect(page.get_by_label("Before (UTC)")).to_have_value("")
    page.get_by_label("Before (UTC)").fill(f"{then + timedelta(days=1):%Y-%m-%dT%H:%M}")
    press_filter(page)
    expect_listed(page, "old")


def test_scope_and_filters_hold_and_a_stray_space_is_forgiven(open_page, runs):
    for run_id, agent, parent in [
        ("top", "a", None),
        ("x", "a", "top"),
        ("y", "b", "top"),
        ("z", "c ", None),
    ]:
        runs.append(run_id, [run_started(agent=agent, parent=parent and {"run_id": parent})])
    page = open_page(url(parent_id="top"))
    page.get_by_label("Agent").fill("a ")
    press_filter(page)
    expect_listed(page, "x")
    page.locator(".which a").click()
    page.get_by_role("link", name="Details of event 1").click()
    page.locator(".crumbs").get_by_role("link", name="Runs").click()
    expect_listed(page, "x")
    page.get_by_role("link", name="Clear").click()
    expect_listed(page, "y", "x")
    page.goto(url(agent="c "))
    expect_listed(page, "z")


def test_runs_with_a_first_cause_are_listed_and_a_routed_tool_is_filtered_by_its_name(open_page, runs):
    for tool in ("fetch_page", "send_mail"):
        routed = called("lookup", arguments={"tool_name": tool})
        runs.append(tool, [run_started(), routed, started(), failed("denied")])
    runs.append("recovered", [run_started(), called("lookup"), started(), failed(), started(), succeeded()])
    page = open_page("/ui/")
    page.get_by_role("link", name="with a first cause", exact=True).click()
    expect_listed(page, "send_mail", "fetch_page")
    page.goto("/ui/causes")
    page.get_by_role("textbox", name="Tool").fill("send_mail ")
    press_filter(page)
    page.locator(".groups a").click()
    expect_listed(page, "send_mail")
