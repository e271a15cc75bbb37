"""The console in real Chromium."""

import pytest
from playwright.sync_api import expect

import firstcause
from firstcause.api.access.tokens import Tokens
from firstcause.api.web.links import run_url, url
from tests.support.console import HOSTILE, hostile_runs, waiting
from tests.support.service import serving
from tests.support.story import called, calls, event, run_started, said, started, succeeded
from tests.web.conftest import PATIENCE_MS


def test_hostile_text_is_only_text_and_fits_a_phone(open_page, runs):
    failed = hostile_runs(runs)
    runs.append("w" * 256, waiting({"k" * 300: "v" * 3000}, agent="a" * 256))
    page = open_page("/ui/", name=HOSTILE, viewport={"width": 375, "height": 700})
    [group, *_] = runs.first_causes()
    for address in (
        "/ui/",
        url(agent=HOSTILE),
        "/ui/inbox",
        "/ui/causes",
        url("cause", id=group.fingerprint),
        url("search", q=HOSTILE),
        url("run", id=failed, all=1),
        run_url(f"waits {HOSTILE}"),
        run_url("w" * 256),
        url("tree", id=failed),
        url("event", run=failed, seq=6),
        run_url(HOSTILE),
    ):
        page.goto(address)
        assert "<script>alert(1)</script>" in page.locator("main").inner_text() or "www" in address, address
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 375, address
    assert page.evaluate("document.cookie") == ""


def test_the_policy_stops_a_script_that_did_get_into_a_page(browser, service):
    page = browser.new_page()
    page.goto(f"{service.url}/ui/signin")
    with page.expect_console_message(
        lambda line: "Content Security Policy" in line.text, timeout=PATIENCE_MS
    ):
        page.evaluate(
            "document.body.append(Object.assign(document.createElement('script'), {text: 'ran=1'}))"
        )
    assert page.evaluate("window.ran") is None
    page.close()


def test_a_call_is_found_and_approved_by_keyboard(open_page, runs):
    runs.append("a/b", waiting())
    page = open_page("/ui/")
    page.keyboard.press("Tab")
    expect(page.get_by_text("Skip to content")).to_be_focused()
    assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    page.keyboard.type("/a/b\n")
    page.get_by_label("Reason").focus()
    page.keyboard.type("and/or\nmore")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".notice")).to_contain_text("dana approved wire")
    assert [each.data["reason"] for each in runs.events("a/b", type="decision.recorded")] == ["and/or\nmore"]


def test_it_works_without_javascript(open_page, runs):
    runs.append("run", waiting())
    page = open_page("/ui/inbox", java_script_enabled=False)
    page.get_by_text("Supply a result instead").click()
    page.get_by_label("Result, as JSON").fill('{"paid": true}')
    page.get_by_role("button", name="Supply this result").click()
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    assert runs.call("run", "c1").settled == "supplied"


def test_it_follows_the_colour_scheme(open_page):
    page = open_page("/ui/")

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])")

    assert brightness("light") > 200 and brightness("dark") < 50


def test_following_keeps_the_readers_place_and_grows_past_the_page(open_page, runs):
    runs.append("run", [run_started(), *(said(f"line {n}\n" * 30) for n in range(195))])
    page = open_page(run_url("run"))
    expect(page.get_by_role("status")).to_have_text("Following")
    page.locator("#e100 summary").click()
    top = page.locator("#e100").bounding_box()["y"]
    runs.append(
        "run", [called("lookup"), started(), succeeded(), *(said() for _ in range(9)), called("wire")]
    )
    expect(page.locator("#e209")).to_be_attached()
    expect(page.locator("#verdict")).to_contain_text("waits for a decision")
    assert page.locator("#e100").bounding_box()["y"] == pytest.approx(top, abs=1)
    expect(page.locator("#e100 pre")).to_be_visible()
    expect(page.locator("#e100 summary")).to_be_focused()
    followed = page.locator(".entry").evaluate_all("all => all.map(each => each.id)")
    page.goto(url("run", id="run", page=1, grow=1))
    assert page.locator(".entry").evaluate_all("all => all.map(each => each.id)") == followed


def test_following_keeps_a_half_typed_reason_and_never_swaps_a_question(open_page, runs, service):
    runs.append("run", [run_started(), said(), calls(("wire", "c1", {"n": 1}), ("wire", "c2", {"n": 2}))])
    page = open_page(run_url("run"), name="typist")
    first, second = page.locator(".ask").all()
    second.get_by_label("Reason").press_sequentially("half a rea")
    runs.decide("run", "c1", "reject", actor="kim")
    runs.append("run", [event("x.note")])
    expect(page.locator("#e5")).to_be_attached()
    expect(first.get_by_role("button", name="Approve")).to_be_disabled()
    page.keyboard.type("son")
    second.get_by_role("button", name="Approve").click()
    expect(page.locator(".notice")).to_contain_text("typist approved wire: half a reason")
    assert runs.call("run", "c2").decision == "approve"
    service.tokens.revoke("typist")
    expect(page.locator("#following")).to_contain_text("Signed out")


def test_an_inbox_is_worked_in_place_behind_serve_on_either_database(browser, db, tmp_path):
    with firstcause.open(db) as store, serving(db, tmp_path / "log") as server:
        for number in range(5):
            store.append(f"run-{number}", waiting({"amount": number + 1}))
        token = Tokens(store.database).create("approver", "default", name="dana")[0]
        page = browser.new_page(base_url=server.url)
        page.goto("/ui/inbox")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        cards = [page.locator(".ask").nth(number) for number in range(5)]
        cards[1].get_by_label("Reason").fill("Its own")

        def places():
            return page.locator(".ask").evaluate_all("all => all.map(each => each.offsetTop)")

        before, approve = places(), cards[0].get_by_role("button", name="Approve")
        approve.hover()
        box = approve.bounding_box()
        approve.click()
        expect(cards[0]).to_contain_text("dana approved wire")
        page.mouse.click(box["x"] + box["width"] - 5, box["y"] + 5)
        assert places() == before
        expect(cards[0].locator(".outcome")).to_contain_text('run-0 Arguments{"amount": 1}')

        page.goto("/ui/inbox")
        store.decide("run-3", "c1", "approve", actor="kim")
        for card in cards[:3]:
            card.get_by_label("Select").check()
        page.get_by_label("Why, for the selected").fill("Shared")
        page.get_by_role("button", name="Reject selected").click()
        expect(page.locator("output")).to_have_text("2 of 3 done")
        expect(cards[2]).to_contain_text("answered first by kim")
        decided = [(e.run_id, e.actor, e.data.get("reason")) for e in store.events(type="decision.recorded")]
        assert decided == [
            ("run-0", "dana", None),
            ("run-1", "dana", "Its own"),
            ("run-2", "dana", "Shared"),
            ("run-3", "kim", None),
        ]
        page.set_viewport_size({"width": 375, "height": 700})
        expect(page.locator(".who b")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        page.close()


def test_a_reason_that_was_typed_before_the_script_came_is_kept(open_page, runs):
    runs.append("run", waiting({"amount": 1}))
    page, held = open_page("/ui/inbox"), []
    page.route("**/answers.js", lambda route: held.append(route), times=1)
    with page.expect_request("**/answers.js"):
        page.reload(wait_until="commit")
    page.get_by_label("Reason").fill("Early")
    held[0].continue_()
    page.wait_for_load_state()
    page.goto("/ui/inbox")
    expect(page.get_by_label("Reason")).to_have_value("Early")


def test_an_observed_run_without_an_end_is_followed_only_once_it_grows(open_page, runs):
    runs.append("run", [run_started(mode="observed"), said()])
    page = open_page(run_url("run"))
    expect(page.locator("#head .pill")).to_have_text("no end recorded")
    expect(page.locator("#following")).to_have_text("")
    runs.append("run", said())
    expect(page.locator("#following")).to_have_text("Following")
