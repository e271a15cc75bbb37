import functools
import os

import pytest

from tests.support import cli as command_line
from tests.support.refunds import finished
from tests.support.story import run_started, said
from tests.support.tampering import delete_run, set_content, sql


@pytest.fixture
def cli(filled_sqlite):
    return functools.partial(command_line.run, "--db", filled_sqlite.database.path)


def test_verify_names_the_first_bad_event_and_exits_with_1(cli, filled_sqlite, tmp_path):
    seal = tmp_path / "seal.json"
    seal.write_text(cli("seal").out)
    assert (
        cli("verify", "--seal", seal).out == "OK: 3 runs with 66 events verified, and they match the seal.\n"
    )
    delete_run(filled_sqlite, "first")
    assert (cli("verify").status, cli("verify", "--seal", seal).status) == (0, 1)
    sql(filled_sqlite, "UPDATE events SET actor = 'eve' WHERE run_id = 'second' AND seq > 3")
    ran = cli("verify")
    assert ran.status == 1 and "run second, seq 4: " in ran.out
    [result] = cli("verify", "--json").values
    assert (result["ok"], result["problems"][0]["seq"]) == (False, 4)


def test_an_export_is_checked_with_no_store_then_imported_and_adopted(
    cli, filled_sqlite, tmp_path, monkeypatch
):
    filled_sqlite.append("long", [said("Zoë 😀")])
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    text = cli("export", encoding="latin-1").out.encode("latin-1")
    assert command_line.run("verify", "-", stdin=text).status == 0 and os.listdir() == []
    assert command_line.run("verify", "-", stdin=text.replace("Zoë".encode(), b"Zoe")).status == 1
    imported = command_line.run("import", "-", "--json", stdin=text)
    assert (imported.status, [run["run_id"] for run in imported.values]) == (0, ["first", "second", "long"])
    assert "is adopted" in command_line.run("adopt", "long", "--reason", "moved").out
    assert "needs no adoption" in command_line.run("adopt", "long", "--reason", "moved").out


def test_an_export_to_a_file_replaces_it_only_when_whole(cli, filled_sqlite, tmp_path):
    path = tmp_path / "out" / "export.jsonl"
    path.parent.mkdir()
    assert cli("export", "--label", "customer=Ada", "-o", path).status == 0
    whole = path.read_text()
    assert whole == "".join(filled_sqlite.export("first"))
    set_content(filled_sqlite, "second", 2, b"\x09")
    assert cli("export", "-o", path).status == 1
    assert (path.read_text(), os.listdir(path.parent)) == (whole, [path.name])
    assert cli("export", "-o", filled_sqlite.database.path).status == 2


def test_erase_asks_first(cli, filled_sqlite):
    for answer in ("", "\n", "n\n"):
        ran = cli("erase", "first", "--reason", "asked", stdin=answer)
        assert ran.status == 1 and "Would erase 1 run" in ran.err and "--yes" in ran.err
    assert "first" in cli("erase", "--label", "customer=Ada", "--dry-run").out
    assert not filled_sqlite.run("first").erased
    assert cli("erase", "first", "--reason", "asked", stdin="y\n").out.startswith(
        "Erased 1 run with 9 events."
    )
    [result] = cli("erase", "--older-than", "0s", "--reason", "retention", "--yes", "--json").values
    assert [[run["run_id"] for run in result[part]] for part in ("erased", "spared")] == [
        ["second"],
        ["long"],
    ]


def test_a_sweep_fails_over_an_unfinished_damaged_run_once_it_has_erased_the_others(cli, filled_sqlite):
    sql(filled_sqlite, "DELETE FROM events WHERE run_id = 'second' AND seq > 2")
    sql(filled_sqlite, "UPDATE runs SET needs_person = TRUE WHERE run_id = 'second'")
    done = cli("erase", "--older-than", "0s", "--reason", "retention", "--yes")
    assert done.status == 1 and "second  it cannot be read" in done.out
    assert filled_sqlite.run("first").erased


def test_erase_fails_where_a_named_run_is_spared_in_whole_or_part(cli, filled_sqlite):
    filled_sqlite.append("child", finished(parent={"run_id": "first"}))
    assert "is under a legal hold" in cli("hold", "child", "--reason", "case 12").out
    for run_id, words in (("long", "still running"), ("child", "legal hold"), ("first", "legal hold")):
        ran = cli("erase", run_id, "--reason", "asked", "--yes")
        assert ran.status == 1 and words in ran.out + ran.err
    cli("hold", "child", "--lift", "--reason", "closed")
    assert cli("erase", "first", "--reason", "asked", "--yes").status == 0


@pytest.mark.parametrize(
    "words",
    [
        "erase --reason x --yes",
        "erase first --yes",
        "erase first --label a=b --reason x --yes",
        "erase --label a=1 --label a=2 --reason x --yes",
        "erase --older-than 30 --reason x --yes",
        "export --format xml",
        "export first --status failed",
    ],
)
def test_wrong_usage_exits_with_2(cli, words):
    ran = cli(*words.split())
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)


def test_rebuild_reports_what_it_mended_and_what_it_could_not(cli, filled_sqlite):
    sql(filled_sqlite, "DELETE FROM snapshots")
    assert cli("rebuild").out == "Rebuilt 3 runs, of which 1 needed it.\n"
    filled_sqlite.append("\x1b[2J", [run_started()])
    set_content(filled_sqlite, "\x1b[2J", 1, b"\x09")
    ran = cli("rebuild")
    assert ran.status == 1 and "run \\x1b[2J, seq 1" in ran.out


@pytest.mark.parametrize("command", ["verify", "seal", "export", "rebuild"])
def test_a_missing_store_is_not_taken_for_an_empty_one(tmp_path, command):
    assert command_line.run(command, "--db", tmp_path / "typo.db").status == 1
    assert os.listdir(tmp_path) == []
