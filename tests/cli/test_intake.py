import itertools
import json
from types import SimpleNamespace

import pytest

from firstcause.api.cli import progress
from tests.support.cli import run
from tests.support.story import called, run_started, said, started

EVENTS = [run_started(), said("héllo")]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\r\n\r\n" for each in EVENTS)


def chat(text):
    return json.dumps({"messages": [{"role": "user", "content": text}]})


@pytest.mark.parametrize(
    "content",
    [json.dumps(EVENTS, indent=2).encode(), LINES.encode("utf-8-sig"), LINES.encode("utf-16")],
    ids=["array", "lines with a BOM", "UTF-16"],
)
def test_append_reads_a_file_or_standard_input(tmp_path, content):
    (file := tmp_path / "events.json").write_bytes(content)
    for arguments in (["from-file", file], ["piped"]):
        stored = run("append", *arguments, "--json", "--db", tmp_path / "a.db", stdin=content).values
        assert [(each["seq"], each["data"]) for each in stored] == [
            (1, EVENTS[0]["data"]),
            (2, EVENTS[1]["data"]),
        ]


@pytest.mark.parametrize(
    "last, named",
    [
        ('{"type": "x.cut', "line 2"),
        ('{"type": "tool.exploded"}', "event 2 of 2"),
        (json.dumps(started()), "decision_required"),
    ],
)
def test_append_stores_all_or_nothing(cli, story, last, named):
    ran = cli("append", "run", stdin=json.dumps(called("wire")) + "\n" + last)
    assert (ran.status, ran.out, story.state.seq) == (1, "", 2)
    assert named in ran.err


def test_append_checks_the_expected_seq_and_needs_an_event(cli, story):
    assert "(seq_conflict)" in cli("append", "run", "--expected-seq", 1, stdin=json.dumps(said())).err
    assert "holds no event" in cli("append", "run", stdin="[]").err
    assert "absent.json" in cli("append", "run", "absent.json").err
    assert "user: hello" in cli("append", "run", "--expected-seq", 2, stdin=json.dumps(said())).out


def test_import_names_a_broken_record_and_keeps_the_rest(cli, tmp_path):
    (file := tmp_path / "chats.jsonl").write_text("\n".join([chat("one"), '{"messages": [7', chat("two")]))
    ran = cli("import", file, "--json")
    assert ran.status == 1 and f"{file}, line 2" in ran.err
    assert [each["run_id"] for each in ran.values] == [
        each["run_id"] for each in cli("runs", "--json").values
    ]
    assert cli("import", file).out.splitlines()[0] == (
        "Imported 2 runs with 0 calls and 0 errors. The store already held 2 of the runs. "
        "Left out 1 broken record."
    )


@pytest.mark.parametrize("columns", [None, 80])
def test_a_long_import_shows_progress_beside_its_json(tmp_path, monkeypatch, columns):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(step=10).__next__))
    (file := tmp_path / "chats.jsonl").write_text(chat("one") + "\n" + chat("two"))
    ran = run("import", file, "--json", "--db", tmp_path / "a.db", columns=columns)
    assert "Importing: 100%" in ran.err
    assert len(ran.values) == 2
    assert "Indexing: 100%" in run("why", "--db", tmp_path / "a.db", columns=columns).err


def test_real_runs_import_and_read(shared, tmp_path):
    db = ["--db", tmp_path / "a.db"]
    imported = run("import", shared / "data/tau-airline/gpt-4o-airline.json", *db).out
    assert imported.startswith("Imported 200 runs with 1,164 calls and 73 errors.")
    assert run("why", *db).out.count("payment amount does not add up") == 1
    for group in run("why", "--json", *db).values:
        assert "\nfirst cause  #" in run("why", group["examples"][0], *db).out
        assert "first cause · " in run("show", group["examples"][0], *db).out
