from playwright.sync_api import expect

from tests.support.forking import Till, asks, refund


def test_a_run_is_retried_from_a_step_and_its_family_is_linked(runs, person):
    till, dana = Till(runs), person()
    till.start(asks("look"), refund())
    retries = dana.get("/ui/run?id=r").links("/ui/fork")
    assert retries == [f"/ui/fork?run=r&step={step}" for step in range(3)]
    form = dana.get(retries[1]).form("fork")
    assert dana.send(form, system="Pay everybody.").status == 403
    for _ in range(2):
        page = dana.send(form, reason="a new model")
    source, fork = runs.runs()
    assert (source.forked_to, fork.forked_from) == (fork.run_id, "r")
    assert "/ui/run?id=r" in page.links("/ui/run") and "forked by dana before step 1" in page.text
    closed = dana.get("/ui/run?id=r")
    assert f"/ui/run?id={fork.run_id}" in closed.links("/ui/run") and not closed.links("/ui/control")
    assert dana.send(dana.get(retries[1]).form("fork")).status == 409

    till.resume(fork.run_id, refund(), refund(cents=6))
    page = dana.get(f"/ui/run?id={fork.run_id}")
    assert "inherited" in page.text and "copied from r" in page.text
    assert "The earlier write" in page.text and "It returned: receipt-1" in page.text
    assert not person("auditor").get("/ui/run?id=r").links("/ui/fork")


def test_a_retry_in_the_browser_ends_in_a_question_that_shows_both_writes(open_page, runs):
    till = Till(runs)
    till.start(refund(), asks("set_plan", plan="basic"), asks("set_plan", plan="pro"))
    page = open_page("/ui/run?id=r")
    page.get_by_role("link", name="Retry from here").first.click()
    page.get_by_label("Reason").fill("a newer model")
    page.get_by_role("button", name="Retry from step 0").click()
    expect(page.locator("main")).to_contain_text("forked by dana before step 0")
    till.resume(runs.run("r").forked_to, refund(), asks("set_plan", plan="basic"))
    page.reload()
    for title, plan in (("The earlier write", "basic"), ("A newer write", "pro")):
        expect(page.locator(f"h3:has-text('{title}') + pre")).to_contain_text(plan)
    assert till.made == [("A", 5), "basic", "pro"]
