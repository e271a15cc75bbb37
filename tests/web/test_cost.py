"""Counts SQLite's instructions for each page, which unlike time is the same on any machine."""

from sqlalchemy import event as engine_events

from firstcause.api.web.links import run_url, url
from tests.support.console import waiting
from tests.support.service import Service
from tests.support.story import called, event, failed, run_started, said, started


def add_runs(store, numbers):
    for n in numbers:
        error = {**failed("denied", f"c{n}"), "request_id": f"req{n}"}
        story = [run_started(agent="a"), said(), called("lookup", f"c{n}"), started(f"c{n}"), error]
        store.append(f"r{n}", [*story, event("run.failed")])


def test_no_page_works_harder_in_a_store_of_ten_times_the_runs(tmp_path, person):
    with Service(str(tmp_path / "runs.db")) as service:
        store, ticks = service.local, []
        store.append("waits", waiting())
        add_runs(store, range(60))
        someone = person(at=service, tenant="default")
        addresses = [
            *(f"/ui/?{query}" for query in ("", "status=failed", "agent=a", "tool=lookup", "within=30d")),
            *(url("search", q=each) for each in ("r7", "req7", "c7", "none")),
            "/ui/inbox",
            "/ui/causes",
            url("cause", id=store.first_causes()[0].fingerprint),
            run_url("r7"),
            url("event", run="r7", seq=5),
        ]

        @engine_events.listens_for(store.database.engine, "checkout")
        def count(connection, *_):
            connection.set_progress_handler(lambda: ticks.append(1), 20)

        def work(address):
            ticks.clear()
            someone.get(address)
            return len(ticks)

        def work_of_each():
            for address in addresses:  # the first visit brings the page's indexes up to date
                someone.get(address)
            return {address: work(address) for address in addresses}

        small = work_of_each()
        add_runs(store, range(60, 600))
        assert min(small.values()) > 0
        large = work_of_each()
    assert {a: (small[a], large[a]) for a in addresses if large[a] > 1.3 * small[a] + 10} == {}
