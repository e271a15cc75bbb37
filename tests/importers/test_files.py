import gzip
import io
import json
import tracemalloc

import pytest
import zstandard

from firstcause.api.importers import arrays, records
from firstcause.api.importers.files import import_files
from firstcause.api.importers.format import ObservedRun
from firstcause.api.importers.records import CountedBytes, Value, values_in
from firstcause.api.importers.saving import Unsaved, save_all
from firstcause.eventstore import clock
from tests.support.cli import run

ITEMS = [{"n": 2**70, "text": 'é"\\\ud83d' * 9}, [True, None], -1.5e300, float("inf"), "]", 12345, {}] * 5


def history(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(params=[1, 7, 64])
def small_reads(request, monkeypatch):
    monkeypatch.setattr(records, "_STREAMED_FROM", 100)
    monkeypatch.setattr(arrays, "_LEAST_READ", request.param)
    monkeypatch.setattr(arrays, "_USUAL_READ", request.param)


def read(text):
    source = CountedBytes(io.BytesIO(text.encode(errors="surrogateescape")))
    found = values_in(source, is_one_record=lambda head: False)
    return [tuple(each) if isinstance(each, Value) else each.position for each in found]


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_large_array_gives_each_item_and_then_what_follows(small_reads, indent):
    text = json.dumps(ITEMS, indent=indent)
    after = text.count("\n") + 4
    assert read(f"[\n1]\n{text} [2] \n[3]") == [
        (1, [1], None),
        *((3, item, number) for number, item in enumerate(ITEMS, 1)),
        (after - 1, [2], None),
        (after, [3], None),
    ]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_fault_in_a_large_array_is_one_fault(small_reads, indent):
    text = json.dumps([{"n": n} for n in range(40)], indent=indent) + ' \n{"next": 1}'
    *items, fault, following = read(text.replace("30", "3 0"))
    assert (len(items), fault, following[1]) == (30, "line 1, from item 31 on", {"next": 1})
    assert read(text[: text.index("30")])[-1] == "line 1, from item 31 on"
    found = read(text.replace("30", '"\udce9"'))
    assert (len(found), found[30]) == (41, "line 1, item 31")


def test_a_large_array_is_not_held_in_memory():
    text = json.dumps([{"text": "x" * 10_000}] * 3000).encode()
    source = CountedBytes(io.BytesIO(text))
    tracemalloc.start()
    try:
        assert sum(1 for _ in values_in(source, is_one_record=lambda head: False)) == 3000
        assert tracemalloc.get_traced_memory()[1] < len(text) / 4
    finally:
        tracemalloc.stop()


def test_a_large_array_of_messages_is_one_run_and_one_of_histories_is_many(
    small_reads, sqlite_store, tmp_path
):
    (tmp_path / "a.json").write_text(json.dumps(history("hi") * 9, indent=1))
    (tmp_path / "b.json").write_text(json.dumps([history(str(n)) for n in range(9)]))
    one, *many = import_files(sqlite_store, [tmp_path])
    assert one.events == 10
    assert [each.position for each in many] == [f"line 1, item {n}" for n in range(1, 10)]


@pytest.mark.parametrize(
    "content",
    [
        b'{"level": "info"}\n' * 1500,
        b'{"level": "info"}\n' * 9 + b'{"role": "user", "content": "hi"}\n',
        json.dumps([{"id": n} for n in range(50)]).encode(),
        b"id,name\n1,a\n",
        b"[10:00] started\n[10:01] stopped\n",
    ],
    ids=["lines", "lines with one message", "array", "table", "log"],
)
def test_a_file_of_an_unknown_format_gets_one_line_and_stores_nothing(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    result = run("import", path, "--db", tmp_path / "a.db")
    [line] = result.err.splitlines()
    assert result.status == 1 and "Import reads Claude Code" in line
    assert run("runs", "--json", "--db", tmp_path / "a.db").values == []


def test_zstandard_is_unpacked_and_any_other_compressed_file_is_named_as_that(sqlite_store, tmp_path):
    text = json.dumps(history("hi")).encode()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text))
    (tmp_path / "b.jsonl.zst").write_bytes(zstandard.compress(text))
    (tmp_path / "c.jsonl.zst").write_bytes(text)
    gzipped, unpacked, damaged = import_files(sqlite_store, [tmp_path])
    assert "compressed" in gzipped.cause and "Zstandard" in damaged.cause
    assert unpacked.events == 2


def test_only_the_first_faults_of_a_file_are_printed(tmp_path):
    (path := tmp_path / "file").write_text("{}\n" * 300 + json.dumps(history("hi")))
    result = run("import", path, "--db", tmp_path / "a.db")
    assert result.err.splitlines()[5:] == ["firstcause: and 295 more broken records"]
    assert "Imported 1 run" in result.out and "Left out 300 broken records" in result.out


@pytest.mark.parametrize("type_of_second", ["model.responded", "run.started"])
def test_a_run_that_is_refused_leaves_nothing_and_takes_no_other_with_it(store, type_of_second):
    def run(run_id, *types):
        start = {"id": "start", "type": "run.started", "data": {"mode": "observed"}}
        events = [start, *({"type": type} for type in types)]
        return Unsaved(ObservedRun(run_id, events), "f", run_id, 1, clock.now())

    store.observe("known", run("known").run.events)
    given = [run("z"), run("invalid", "nonsense"), run("m", type_of_second), run("known"), run("a"), run("z")]
    outcomes = [(each.position, getattr(each, "new", "broken")) for each in save_all(store, given)]
    is_sound = type_of_second != "run.started"
    assert outcomes == [
        ("z", True),
        ("invalid", "broken"),
        ("m", is_sound or "broken"),
        ("known", False),
        ("a", True),
        ("z", False),
    ]
    assert [each.run_id for each in store.runs()] == ["known", "z", *["m"] * is_sound, "a"]
    assert store.verify().ok
