"""Storing many new runs at once is only a short cut, so it gives what storing each alone gives."""

import gc
import json

import pytest

from firstcause.api.importers import saving
from firstcause.api.importers.files import import_files
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from tests.support.imports import imported, saved
from tests.support.traces import as_export, lookups, send

AWKWARD = "a\tb\\N\n\\.\r'é"


def events_of(calls):
    start = {"mode": "observed", "agent": AWKWARD, "labels": {"order": 7}}
    events = [
        {"type": "run.started", "data": start},
        {"type": "run.labelled", "data": {"labels": {"order": 7}}},
    ]
    for step in range(calls):
        call = {"step": step, "tool_call_id": AWKWARD}
        named = {"id": AWKWARD, "name": "look", "arguments": {"page": step}}
        events += [
            {"type": "model.responded", "step": step, "data": {"content": "so " * 99, "tool_calls": [named]}},
            {"type": "tool.started", **call},
            {"type": "tool.failed", **call, "data": {"error": {"message": "no", "stack": "line 1"}}},
        ]
    return [{"id": f"e{n}", "at": "2026-01-01T00:00:00Z", **event} for n, event in enumerate(events)]


def told(store, run_id):
    """Less what differs between two runs: the times of storing, the keyed digests and the store's own ids."""
    fields = {"seq", "type", "step", "tool_call_id", "caused_by", "at", "tool", "category", "late"}
    events = [
        (
            event.model_dump(include=fields),
            sorted(event.facts),
            event.type in ("tool.started", "error.classified") or event.data,
        )
        for event in store.events(run_id, exact=True)
    ]
    return events, store.run(run_id).model_dump(exclude={"run_id", "updated_at", "hash"})


@pytest.mark.parametrize("calls", [0, 70])
def test_a_run_is_stored_as_observe_stores_it(store, calls):
    store.observe("alone", events_of(calls))
    new_runs = store.new_runs(["alone", "together"])
    assert (new_runs.is_stored("alone"), new_runs.is_stored("together")) == (True, False)
    new_runs.add("together", events_of(calls))
    assert list(new_runs.commit()) == ["together"]
    assert told(store, "together") == told(store, "alone")
    assert {run.run_id for run in store.runs(labels={"order": 7})} == {"alone", "together"}
    assert {each.run_id for each in store.tail(follow=False)} == {"alone", "together"}
    assert store.verify().ok


def test_a_run_that_another_writer_begins_meanwhile_is_left_to_it(store):
    new_runs = store.new_runs(["raced", "free"])
    for run_id in ("raced", "free"):
        new_runs.add(run_id, events_of(1))
    store.append("raced", {"type": "run.started"})
    assert list(new_runs.commit()) == ["free"]
    assert (store.run("raced").mode, store.run("raced").seq) == ("guarded", 1)
    assert store.verify().ok


def test_a_guarded_run_or_a_type_that_the_writer_may_not_append_is_not_stored(sqlite_store):
    def check_types(types):
        if "tool.failed" in types:
            raise Refused("forbidden", "no")

    new_runs = sqlite_store.new_runs(["guarded", "forbidden", "allowed"], check_types)
    new_runs.add("guarded", [{"type": "run.started"}])
    new_runs.add("forbidden", events_of(1))
    new_runs.add("allowed", events_of(0))
    assert list(new_runs.commit()) == [run.run_id for run in sqlite_store.runs()] == ["allowed"]


def test_each_run_is_durable_when_it_is_reported_and_the_collector_is_as_it_was(store, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_GROUP_EVENTS", 4)
    texts = ["a", "b", "c", "a", "c", "d", "e"]
    path = saved(tmp_path, *([{"role": "user", "content": text}] for text in texts))
    threshold, news = gc.get_threshold(), []
    for outcome in import_files(store, [path]):
        assert (store.run(outcome.run_id).seq, gc.get_threshold()) == (outcome.events, threshold)
        news.append(outcome.new)
    assert news == [True, True, True, False, False, True, True]


def test_traces_that_are_interleaved_in_a_file_are_each_whole(sqlite_store, tmp_path):
    first, second = lookups(2, size=600_000), lookups(2)
    spans = [span for pair in zip(first.spans, second.spans, strict=True) for span in pair]
    run_ids = imported(sqlite_store, saved(tmp_path, *(as_export([span]) for span in spans)))
    assert run_ids == [first.run_id, second.run_id]
    for run_id in run_ids:
        assert len(list(sqlite_store.events(run_id, type="tool.succeeded"))) == 2
        assert sqlite_store.run(run_id).status == "completed"


def test_one_request_may_begin_some_runs_and_end_others(store):
    old, new = lookups(), lookups()
    send(store, old.spans[:2])
    assert not send(store, [*new.spans, *old.spans[2:]]).error_message
    assert [each.type for each in store.events(old.run_id)] == [
        each.type for each in store.events(new.run_id)
    ]
    assert store.run(old.run_id).status == "completed"


@pytest.mark.parametrize(
    "text",
    [
        '{"a": [1, 2.0, -0, 1e-400, 0.1, null, "é\\u0000"], "b": 1, "a": {}}',
        "[NaN, 1e999]",
        '["\\ud83d", "\ud83d"]',
        f"[{2**64}, {-(2**63) - 1}]",
        "[1,]",
        *("[" * depth + "]" * depth for depth in range(codec.MAX_DEPTH - 1, codec.MAX_DEPTH + 3)),
        '{"a":' * 300 + "1" + "}" * 300,
    ],
    ids=lambda text: str(len(text)),
)
def test_parsing_without_a_copy_gives_what_the_copy_would(text):
    def outcome(read):
        try:
            return json.dumps(read(text))
        except (ValueError, Refused) as error:
            return type(error)

    assert outcome(codec.parse_safe) == outcome(lambda text: codec.json_safe(codec.parse(text)))
