"""Counts the queries and the instructions of each page, which unlike time are the same on any machine."""

from string import ascii_lowercase

from sqlalchemy import event as engine_events

from firstcause.api.web.links import run_url, url
from tests.support.console import timed_out, waiting
from tests.support.service import Service
from tests.support.story import called, calls, event, failed, run_started, said, started, succeeded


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


def add_busy_runs(store, numbers, calls_a_run):
    """Each has a snapshot, and closed calls that the events after it make the state look up."""
    for n in numbers:
        paid = [
            each
            for k in range(11)
            for each in (called("refund", f"p{k}", {"k": k}), started(f"p{k}"), succeeded(f"p{k}"))
        ]
        store.append(f"waits{n}", [run_started(), said(), *paid])
        asked = calls(
            *(("wire", f"w{k}", {"n": k}) for k in range(calls_a_run)), ("refund", "again", {"k": 0})
        )
        store.append(f"waits{n}", [asked])
        store.send(f"waits{n}", "And one more thing")
        store.append(f"doubt{n}", [*timed_out(), event("run.cancelled")])
        store.append(f"halted{n}", [run_started(), said(), event("run.halted", reason="steps")])
        for copy in range(4):
            error = failed(error={"message": f"service {ascii_lowercase[n] * 3} is down"})
            store.append(f"failed{n}.{copy}", [run_started(), said(), called("lookup"), started(), error])


def test_a_page_makes_as_many_queries_for_many_rows_as_for_few_on_either_database(db, person):
    with Service(db) as service:
        sent = []

        def queries(tenant, runs, calls_a_run):
            store = service.local.acting_as(tenant, "agent")
            add_busy_runs(store, range(runs), calls_a_run)
            for _ in range(runs):
                store.decide("waits0", "w0", "approve", actor="kim")
                store.withdraw("waits0", "w0", actor="kim")
            someone, counts = person(at=service, tenant=tenant), {}
            group = next(each for each in store.first_causes() if each.tool == "lookup")
            for name, address in {
                "runs": "/ui/",
                "runs with a first cause": url(with_first_cause=1),
                "inbox": "/ui/inbox",
                "a run": run_url("waits0"),
                "a call": url("call", run="waits0", step=11, call="w0"),
                "causes": "/ui/causes",
                "a cause": url("cause", id=group.fingerprint),
            }.items():
                someone.get(address)
                sent.clear()
                assert someone.get(address).status == 200
                counts[name] = len(sent)
            return counts

        engine_events.listen(
            service.local.database.engine, "before_cursor_execute", lambda *_: sent.append(1)
        )
        few, many = queries("few", 2, 1), queries("many", 5, 2)
    assert few == many and min(few.values()) > 0
