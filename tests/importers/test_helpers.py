"""Helper processes are only a short cut, so an import gives the same with them, without, or if they die."""

import json
import os

import pytest

import firstcause
from firstcause.api.importers import helpers, reading
from firstcause.api.importers.files import Imported, import_files
from firstcause.api.importers.histories.runs import Histories
from tests.support.imports import imported, saved

POLICY = firstcause.Policy(tools={"look": "read"})
KEYED = ("tool.started", "error.classified")  # their operation ids differ from store to store


@pytest.fixture
def started(monkeypatch):
    """Each import has two helpers from its first record on. The list has those that were started."""
    made = []

    class Waited(helpers.Helper):
        def __init__(self, warm_up):
            super().__init__(warm_up)
            self.jobs = []
            assert self._starting.result() == []
            made.append(self)

        def submit(self, function):
            job = super().submit(function)
            getattr(self, "jobs", []).append(job)
            return job

    monkeypatch.setattr(reading, "Helper", Waited)
    monkeypatch.setattr(reading, "spare_cores", lambda: 2)
    monkeypatch.setattr(reading, "_BYTES_WORTH_A_HELPER", 0)
    monkeypatch.setattr(reading, "_BATCH_RECORDS", 3)
    return made


def history(number, steps=1, result="found"):
    messages = [{"role": "user", "content": f"task {number}"}]
    for step in range(steps):
        function = {"name": "look", "arguments": json.dumps({"page": step, "password": "hunter2x9"})}
        messages += [
            {
                "role": "assistant",
                "tool_calls": [{"id": f"c{step}", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": f"c{step}", "content": result},
        ]
    return {"number": number, "messages": [*messages, {"role": "assistant", "content": "done"}]}


def mixed(folder):
    records = [history(number) for number in range(40)]
    records[2] = history(2, steps=70)
    records[4] = history(4, result="Error: hunter2x9 is wrong \ud83d")
    records[7] = records[20] = records[1]
    records[8] = {"messages": [{"role": "tool", "content": "of no call"}]}
    records[10] = {"trials": [history(100), history(101)]}
    records[30] = {"nothing": "known"}
    return saved(folder, *records)


def contents(store):
    fields = {"seq", "type", "step", "tool_call_id", "tool", "category"}
    return [
        (
            run.model_dump(exclude={"started_at", "updated_at", "hash"}),
            [(e.model_dump(include=fields), e.type in KEYED or e.data) for e in store.events(run.run_id)],
        )
        for run in store.runs()
    ]


def test_an_import_gives_the_same_with_helpers(db, tmp_path, request):
    path = mixed(tmp_path)
    with firstcause.open(tmp_path / "alone.db", policy=POLICY) as alone:
        outcomes, expected = list(import_files(alone, [path])), contents(alone)
        again = list(import_files(alone, [path]))
    started = request.getfixturevalue("started")
    with firstcause.open(db, policy=POLICY) as store:
        assert list(import_files(store, [path])) == outcomes
        assert all(helper.jobs[-1].result() for helper in started[:1]) and len(started) == 2
        assert contents(store) == expected
        assert [run.run_id for run in store.runs(labels={"number": 2})] == [outcomes[2].run_id]
        assert store.verify().ok
        assert list(import_files(store, [path])) == again
    assert sum(isinstance(each, Imported) and each.new for each in outcomes) == 37


def test_what_a_killed_helper_had_is_imported_all_the_same(sqlite_store, tmp_path, started):
    def kill_them(done, total):
        for helper in started if done > total / 4 else ():
            helper._process.kill()

    path = saved(tmp_path, *(history(number, result="x" * 9000) for number in range(90)))
    outcomes = list(import_files(sqlite_store, [path], kill_them))
    assert [(each.position, each.new) for each in outcomes] == [(f"line {n + 1}", True) for n in range(90)]
    assert any(not helper.is_running for helper in started)
    assert sqlite_store.verify().ok


def test_runs_are_listed_in_the_files_order_when_an_import_is_finished_later(sqlite_store, tmp_path, started):
    records = [history(number) for number in range(30)]
    imported(sqlite_store, saved(tmp_path, *records[:4]))
    run_ids = imported(sqlite_store, saved(tmp_path, *records))
    assert [run.run_id for run in sqlite_store.runs()] == run_ids


def test_runs_are_listed_in_the_files_order_around_one_that_is_saved_alone(sqlite_store, tmp_path, started):
    records = [history(number) for number in range(30)]
    records[4] = [{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Hi"}]}]
    run_ids = imported(sqlite_store, saved(tmp_path, *records))
    assert [run.run_id for run in sqlite_store.runs()] == run_ids


def test_few_long_histories_are_held_at_a_time(sqlite_store, tmp_path, started, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 1)
    monkeypatch.setattr(reading, "_BYTES_AHEAD", 1)
    found = []

    def records():
        for number in range(12):
            found.append(number)
            yield reading.Unread(Histories(lambda _: "read"), history(number), "f", "", number * 10, 1, 0)

    assert max(len(found) - done for done, _ in enumerate(reading.read_all(sqlite_store, records()))) == 2


def test_no_helper_outlives_an_import_that_is_left_early(sqlite_store, tmp_path, started):
    outcomes = import_files(sqlite_store, [mixed(tmp_path)])
    next(outcomes)
    outcomes.close()
    assert len(started) == 2
    for helper in started:
        with pytest.raises(ProcessLookupError):
            os.kill(helper._process.pid, 0)


def test_an_import_goes_on_alone_where_no_process_can_be_started(
    sqlite_store, tmp_path, started, monkeypatch
):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    assert len(imported(sqlite_store, saved(tmp_path, *map(history, range(9))))) == 9
    assert started == []
