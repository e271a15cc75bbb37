from playwright.sync_api import expect

from firstcause.api.web.links import run_url, url
from tests.diff.test_diff import KEY, record
from tests.support.console import HOSTILE


def test_two_runs_are_compared_side_by_side_from_a_runs_page(open_page, runs):
    reads = [("lookup", {"order": f"A-{n}"}) for n in range(8)]
    record(runs, "bad", *reads, ("refund", {"cents": 900, HOSTILE: HOSTILE, "key": KEY}))
    record(runs, "good", *reads, ("refund", {"cents": 500, HOSTILE: HOSTILE, "key": KEY}))
    page = open_page(run_url("bad"), viewport={"width": 375, "height": 700})
    page.get_by_role("link", name="Compare it with a run that went well").click()
    page.get_by_role("link", name="good").click()
    expect(page.locator(".diff .changed dd")).to_have_text(["900", "500"])
    expect(page.get_by_role("link", name="6 more calls alike")).to_be_visible()
    assert page.locator("main img, main script").count() == 0
    assert KEY not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_long_diff_has_pages_and_a_wrong_id_is_asked_again(person, runs):
    record(runs, "a", *[("lookup", {"n": n}) for n in range(110)], ("refund", {"cents": 5}))
    record(runs, "b")
    auditor = person("auditor")
    first = auditor.get(url("diff", run="a", other="b"))
    assert "/ui/diff?run=a&other=b&page=2#p110" in first.links()
    assert "p110" in auditor.get(first.next).ids
    missing = auditor.get(url("diff", run="a", other="c"))
    assert (missing.status, "There is no run c." in missing.text) == (404, True)
