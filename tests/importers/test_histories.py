import copy
import io
import json
import random
import sys

import pytest
import yaml

import firstcause
from firstcause.api.importers.files import Broken, Imported, import_files
from firstcause.projections.policy import Policy
from firstcause.projections.providers import FORMATS
from tests.support.provider_rules import check
from tests.support.service import Service


def function(id, arguments='{ "order" : "A1" }'):
    return {"id": id, "type": "function", "function": {"name": "refund", "arguments": arguments}}


def use(id):
    return {"type": "tool_use", "id": id, "name": "refund", "input": {"order": "A1"}}


ASK = {"role": "user", "content": "Refund my order"}
DONE = {"role": "assistant", "content": "Done"}
CHAT = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
    {**ASK, "name": "mia"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [function("a"), function("b", "{")],
        "refusal": None,
    },
    {"role": "tool", "tool_call_id": "b", "name": "refund", "content": "Error: bad JSON"},
    {"role": "tool", "tool_call_id": "a", "content": ""},
    DONE,
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        ASK,
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "musing", "signature": "c2ln"}, use("a"), use("b")],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "b", "content": "No such order", "is_error": True},
                {"type": "tool_result", "tool_use_id": "a"},
                {"type": "text", "text": "Hurry"},
            ],
            "index": 2,
        },
        {"role": "user", "content": "Please"},
        DONE,
    ],
}
RESPONSES = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Refund my order"}]},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "musing"},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "refund", "arguments": "{ }"},
    {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "select 1"},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "Error: no table"},
    {"type": "function_call_output", "call_id": "a", "output": "paid"},
    DONE,
]
SENT = {"openai": {"messages": CHAT}, "anthropic": ANTHROPIC, "openai-responses": {"input": RESPONSES}}


@pytest.fixture
def load(tmp_path):
    def load(store, *records):
        path = tmp_path / "runs.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return list(import_files(store, [path]))

    return load


@pytest.mark.parametrize("format", SENT)
def test_a_history_comes_back_as_it_was_sent_and_can_go_to_any_provider(store, load, format):
    [run] = load(store, SENT[format])
    assert (run.calls, run.errors, run.new) == (2, 1, True)
    assert store.transcript(run.run_id, format) == SENT[format]
    for other in set(FORMATS) - {format}:
        transcript = store.transcript(run.run_id, other)
        assert len(check(transcript, other)) == 2 and "musing" not in json.dumps(transcript)
    state = store.state(run.run_id)
    assert (state.mode, state.status) == ("observed", "completed")


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        [CHAT],
        [{"traj": CHAT}],
        {"request": {"body": {"messages": CHAT}}},
        {"examples": [ASK], "log": CHAT},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
    ],
)
def test_a_history_is_found_wherever_the_record_holds_it(sqlite_store, load, record):
    [run] = load(sqlite_store, record)
    assert sqlite_store.transcript(run.run_id) == {"messages": CHAT}


@pytest.mark.parametrize(
    "messages",
    [
        [
            ASK,
            {"role": "assistant", "function_call": function("")["function"]},
            {"role": "function", "content": "1"},
        ],
        *(
            [ASK, {"role": "assistant", "tool_calls": [function(id), function(id)]}]
            + [{"role": "tool", "tool_call_id": id, "content": text} for text in ("1", "Error")]
            for id in ("same", "", None, 7, "x" * 1000)
        ),
    ],
)
def test_calls_with_odd_ids_keep_their_own_results(sqlite_store, load, messages):
    [run] = load(sqlite_store, messages)
    assert sqlite_store.transcript(run.run_id) == {"messages": messages}
    results = check(sqlite_store.transcript(run.run_id, "anthropic"), "anthropic")
    assert results == [message["content"] for message in messages[2:]]


def test_a_broken_pairing_is_kept_in_the_log_and_mended_in_the_transcript(sqlite_store, load):
    stray = {"role": "tool", "tool_call_id": "z", "content": "stray"}
    [run] = load(sqlite_store, [ASK, stray, CHAT[2], ASK, CHAT[4]])
    empty, closed = check(sqlite_store.transcript(run.run_id), "openai")
    assert empty == "" and "interrupted" in closed
    assert [event.data["result"] for event in sqlite_store.events(run.run_id, tool_call_id="z")] == ["stray"]
    assert sqlite_store.state(run.run_id).status == "running"


def test_importing_again_adds_nothing_even_with_sorted_keys_or_another_policy(tmp_path, load):
    with firstcause.open(tmp_path / "runs.db") as store:
        [first] = load(store, ANTHROPIC)
    with firstcause.open(tmp_path / "runs.db", policy=Policy(tools={"refund": "read"})) as store:
        again = load(store, ANTHROPIC, json.loads(json.dumps(ANTHROPIC, sort_keys=True)))
        assert [(run.run_id, run.events, run.new) for run in again] == [
            (first.run_id, first.events, False)
        ] * 2
        assert len(list(store.events())) == first.events


def test_a_remote_store_imports_with_a_writers_token_and_not_with_an_auditors(tmp_path, load):
    with Service(tmp_path / "served.db") as service:
        [refused] = load(service.open("auditor"), CHAT)
        assert refused.cause.startswith("forbidden")
        writer = service.open("writer")
        first, again = load(writer, CHAT, CHAT)
        assert (first.calls, first.errors, first.new, again.new) == (2, 1, True, False)
        assert writer.transcript(first.run_id) == {"messages": CHAT}


def test_importing_again_does_not_bring_an_erased_run_back(sqlite_store, load):
    [run] = load(sqlite_store, CHAT)
    sqlite_store.erase(run.run_id, reason="asked to")
    [again] = load(sqlite_store, CHAT)
    assert not again.new
    with pytest.raises(firstcause.Refused, match="was erased"):
        sqlite_store.transcript(run.run_id)


def test_short_scalars_become_labels_but_credentials_do_not(sqlite_store, load):
    record = {
        "task_id": 3,
        "reward": 0.5,
        "info": {},
        "essay": "x" * 500,
        "api_key": "hunter2hunter2",
        "log": CHAT,
    }
    [run] = load(sqlite_store, record)
    [started] = sqlite_store.events(run.run_id, type="run.started", exact=True)
    assert started.data["labels"] == {"task_id": 3, "reward": 0.5, "firstcause.format": "openai"}


def test_a_credential_in_an_error_is_not_kept(sqlite_store, load):
    key = "sk-" + "a1B2" * 10
    [run] = load(sqlite_store, [*CHAT[:3], {**CHAT[3], "content": f"Error: {key} was revoked"}])
    assert not any(key in event.model_dump_json() for event in sqlite_store.events(run.run_id, exact=True))
    assert "was revoked" in sqlite_store.transcript(run.run_id)["messages"][3]["content"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ([*CHAT, 7], "message 7: it is not an object"),
        ([ASK, {"role": "robot", "content": ""}], "message 2: its role is none of"),
        ([ASK, {"role": "assistant", "tool_calls": "a"}], "message 2: tool_calls is not a list"),
        ([ASK, {"role": "assistant", "tool_calls": [{"function": {}}]}], "message 2: call 1 names no tool"),
        ([ASK, {"role": "tool", "content": "1"}], "message 2: a tool result names no call"),
        ([*CHAT, {"role": "user", "content": json.loads("[" * 300 + "]" * 300)}], "too_large"),
        ({"messages": []}, "no list of messages"),
    ],
)
def test_a_broken_record_is_named_leaves_nothing_and_stops_nothing(sqlite_store, load, record, cause):
    before, broken, after = load(sqlite_store, [ASK], record, [ASK, DONE])
    assert broken.file.endswith("runs.jsonl") and broken.position == "line 2" and cause in broken.cause
    assert {run.run_id for run in sqlite_store.runs()} == {before.run_id, after.run_id}


def test_an_item_of_an_array_is_named_by_its_number(sqlite_store, load):
    results = load(sqlite_store, [{"log": CHAT}, 3, {"log": [ASK]}])
    assert [(type(each), each.position) for each in results] == [
        (Imported, "line 1, item 1"),
        (Broken, "line 1, item 2"),
        (Imported, "line 1, item 3"),
    ]


def test_a_file_that_is_missing_or_empty_does_not_stop_the_next(sqlite_store, tmp_path, monkeypatch):
    (tmp_path / "empty").write_text("\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(CHAT).encode("utf-16"))))
    paths = [tmp_path / "missing", tmp_path, tmp_path / "empty", "-"]
    missing, folder, empty, piped = import_files(sqlite_store, paths)
    assert "cannot be read" in missing.cause and "cannot be read" in folder.cause and "empty" in empty.cause
    assert (piped.file, piped.calls) == ("-", 2)


def test_progress_moves_through_an_array_and_ends_at_the_total(sqlite_store, tmp_path):
    path = tmp_path / "runs.json"
    size = path.write_bytes(json.dumps([{"n": n, "log": CHAT} for n in range(4)]).encode())
    seen = []
    list(import_files(sqlite_store, [path, path], lambda done, total: seen.append((done, total))))
    assert seen == sorted(seen) and len(set(seen)) == 8 and seen[-1] == (2 * size, 2 * size)


def damaged(value, pick):
    """The value with one member, at any depth, removed or replaced."""
    value = holder = copy.deepcopy(value)
    while True:
        key = pick(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and pick(range(6))):
            break
        holder = holder[key]
    holder[key] = pick([None, "", "\0", "\ud800", 7, True, [], [[]], {}, {"type": []}, [{"type": {}}]])
    if not pick(range(4)):
        del holder[key]
    return value


@pytest.mark.parametrize("format", SENT)
def test_a_damaged_history_is_either_refused_or_gives_every_transcript(sqlite_store, load, format):
    pick = random.Random(1).choice
    results = load(sqlite_store, *(damaged(SENT[format], pick) for _ in range(150)))
    imported = [run for run in results if isinstance(run, Imported)]
    assert len(results) == 150 and 0 < len(imported) < 150
    for run in imported:
        assert all(sqlite_store.transcript(run.run_id, other) for other in FORMATS)


@pytest.mark.parametrize(
    ("pattern", "key", "counts"),
    [
        ("tau-airline/*.json", "traj", (200, 1164, 73)),
        ("agentrx-tau-retail/tau_dataset_*.json", "traj", (50, 389, 13)),
        ("livemcpbench/*.json", "messages", (60, 562, 71)),
    ],
)
def test_every_real_run_comes_back_as_it_was_sent(sqlite_store, shared, pattern, key, counts):
    paths = sorted((shared / "data").glob(pattern))
    runs = list(import_files(sqlite_store, paths))
    assert (len(runs), sum(run.calls for run in runs), sum(run.errors for run in runs)) == counts
    records = [record for path in paths for record in json.loads(path.read_bytes())]
    for run, record in zip(runs, records, strict=True):
        assert sqlite_store.transcript(run.run_id) == {"messages": record[key]}
        for format in FORMATS:
            assert len(check(sqlite_store.transcript(run.run_id, format), format)) == run.calls


@pytest.mark.parametrize(("name", "calls", "errors"), [("", 2, 0), ("_cascade", 4, 4), ("_race", 2, 0)])
def test_a_session_of_the_openai_agents_sdk_is_imported(sqlite_store, shared, name, calls, errors):
    path = shared / f"data/captures/openai_session_items{name}.json"
    [run] = import_files(sqlite_store, [path])
    items = json.loads(path.read_bytes())
    if name == "_race":
        del items[5]  # a second result for the one call
    assert (run.calls, run.errors) == (calls, errors)
    assert sqlite_store.transcript(run.run_id, "openai-responses") == {"input": items}


def test_requests_that_anthropic_accepted_come_back_as_they_were_sent(sqlite_store, shared, load):
    paths = (shared / "data/anthropic-wire-pydantic-ai").glob("*.yaml")
    bodies = [
        yaml.safe_load(path.read_bytes())["interactions"][1]["request"]["parsed_body"] for path in paths
    ]
    assert len(bodies) == 2
    for run, body in zip(load(sqlite_store, *bodies), bodies, strict=True):
        sent = {key: body[key] for key in ("system", "messages") if key in body}
        assert sqlite_store.transcript(run.run_id, "anthropic") == sent


@pytest.mark.parametrize("history", [CHAT, ANTHROPIC["messages"]])
def test_a_file_with_one_message_on_each_line_is_one_history(sqlite_store, tmp_path, history):
    lines = [json.dumps(message) for message in history]
    path = tmp_path / "chat.jsonl"
    path.write_text("\n".join([*lines[:2], lines[2][:20], *lines[3:]]))
    assert [type(result) for result in import_files(sqlite_store, [path])] == [Broken, Broken]
    assert list(sqlite_store.runs()) == []

    path.write_text("\n".join(lines))
    [run] = import_files(sqlite_store, [path])
    assert (run.position, run.calls, run.errors) == (f"lines 1-{len(lines)}", 2, 1)
    path.write_text(json.dumps(history))
    [again] = import_files(sqlite_store, [path])
    assert (again.run_id, again.new) == (run.run_id, False)
