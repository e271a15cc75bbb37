"""Appends that arrive together share a commit, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import firstcause
from firstcause.api.local.appends import Append
from firstcause.api.local.new_runs import start_together
from firstcause.projections.drafts import draft_all
from tests.support.story import event, run_started, said, started


def test_each_of_many_appends_at_once_gets_its_own_answer(service_on_each):
    client = service_on_each.http("writer")
    for run in "abcd":
        service_on_each.local.append(run, run_started())

    def send(number):
        sent = started("unnamed") if number % 10 == 0 else said(number)
        return client.post(f"/v1/runs/{'abcd'[number % 4]}/events", json={"events": [sent]}).json()

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(send, range(120)))
    stored = {each.data["content"]: each for each in service_on_each.local.events(type="message.added")}
    assert len(stored) == 108
    for number, answer in enumerate(answers):
        if number % 10 == 0:
            assert answer["code"] == "invalid_event"
        else:
            assert answer == [stored[number].model_dump(mode="json")]
    assert service_on_each.local.verify().problems == []


def test_a_commit_whose_success_was_not_reported_is_not_made_twice(service, monkeypatch):
    service.local.append("run", run_started())
    try_commit = service.local.database.try_commit
    monkeypatch.setattr(service.local.database, "try_commit", lambda commits: not try_commit(commits))
    reply = service.http().post("/v1/runs/run/events", json={"events": [event("x.no_id")]})
    assert [each["seq"] for each in reply.json()] == [2] and service.local.state("run").seq == 2


def test_a_busy_faulty_or_moved_run_is_left_to_its_own_caller(db):
    def note(change):
        return change.append(draft_all(event("x.note")))

    with firstcause.open(db) as store, firstcause.open(db) as other:
        for run in ("a", "faulty", "b"):
            store.append(run, run_started())
        changes = [("a", note), ("a", note), ("faulty", lambda _: 1 / 0), ("b", note)]
        results = store.writer.try_together([(store.author, *each) for each in changes])
        assert [stored and stored[0].seq for stored in results] == [2, None, None, 2]
        other.append("b", said())
        results = store.writer.try_together([(store.author, run, note) for run in "ab"])
        assert [stored and stored[0].seq for stored in results] == [3, None]
        assert [run.seq for run in store.runs()] == [3, 1, 3]


def starting(store, run_id, *events, expected_seq=None):
    return Append(store.writer, store.author, run_id, draft_all(events), expected_seq, None)


def test_runs_that_begin_together_are_stored_as_if_alone(db):
    opening = [run_started(labels={"order": 7}), *map(said, range(80))]
    with firstcause.open(db) as store, firstcause.open(db, tenant="other") as other:
        store.append("alone", opening)
        starts = [starting(each, "together", *opening) for each in (store, other)]
        for each, stored in zip((store, other), start_together(store, starts), strict=True):
            assert stored == list(each.events("together", exact=True))
        assert store.writer.try_together([(store.author, "together", starting(store, "x", said()).make)])[0]
        store.append("alone", said())
        apart = {"run_id", "started_at", "updated_at", "ready_at", "hash"}
        alone, together = (run.model_dump(exclude=apart) for run in store.runs(labels={"order": 7}))
        assert alone == together and len(list(store.runs(ready=True))) == 2
        assert store.verify().ok and other.verify().ok


def test_a_start_that_is_known_doubled_or_wrong_is_left_to_its_own_caller(db):
    with firstcause.open(db) as store:
        store.append("known", run_started())
        starts = [
            starting(store, "known", run_started(), said()),
            starting(store, "twice", run_started()),
            starting(store, "twice", run_started(), said()),
            starting(store, "refused", run_started(), run_started()),
            starting(store, "late", run_started(), expected_seq=1),
            starting(store, "child", run_started(parent={"run_id": "known"})),
        ]
        assert [stored and len(stored) for stored in start_together(store, starts)] == [None, 1, *[None] * 4]
        assert [(run.run_id, run.seq) for run in store.runs()] == [("known", 1), ("twice", 1)]


def test_a_start_whose_success_was_not_reported_is_not_made_twice(service, monkeypatch):
    def lose_the_reply(connection):
        monkeypatch.undo()
        service.local.database._commit(connection)
        raise firstcause.Unavailable("the connection was cut")

    client = service.http()
    monkeypatch.setattr(service.local.database, "_commit", lose_the_reply)
    reply = client.post("/v1/runs/run/events", json={"events": [{"type": "run.started"}, {"type": "x.a"}]})
    assert [each["seq"] for each in reply.json()] == [1, 2] and service.local.state("run").seq == 2
