import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import firstcause
from tests.support.cli import run


def test_the_demo_keeps_out_of_the_users_store_and_its_commands_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIRSTCAUSE_DB", "real.db")
    for _ in range(2):
        ran = run("demo", encoding="ascii")
        assert (ran.status, ran.err) == (0, "")
        assert "first cause  #" in ran.out and "worker died" in ran.out and "holds 1 refund\n" in ran.out
        commands = [
            shlex.split(line)[1:] for line in ran.out.splitlines() if line.startswith("  firstcause ")
        ]
        assert [run(*command).status for command in commands] == [0] * 5
        assert "--step" in commands[-1]
    assert {file.name.partition(".")[0] for file in tmp_path.iterdir()} == {"firstcause-demo"}


@pytest.mark.parametrize(
    "program", [[Path(sys.executable).with_name("firstcause")], [sys.executable, "-m", "firstcause"]]
)
def test_a_printed_command_works_as_typed_where_the_program_is_not_on_the_path(program, tmp_path):
    def typed(command):
        bare = {"cwd": tmp_path, "env": {"PATH": str(tmp_path)}}
        return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True, **bare).stdout

    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "Hello there"}]')
    show = typed([*program, "import", "chat.json"]).splitlines()[-1]
    assert "Hello there" in typed(shlex.split(show))


def test_the_demo_kills_a_worker_and_pays_once(db):
    ran = run("demo", "--db", db, "--tenant", "acme", "--json")
    causes, waiting, killed, resumed, ledger, _ = ran.values
    assert [(error["tool"], error["link"]) for error in causes["errors"]] == [
        ("get_order", None),
        ("get_payment", "bad_value"),
        (None, "declared"),
    ]
    assert causes["first_cause"] == causes["errors"][0]["event_id"]
    assert [state["next"][0]["action"] for state in (waiting, killed)] == ["await_decision", "query_receipt"]
    assert resumed["status"] == "completed"
    assert [paid["operation_id"] for paid in ledger["ledger"]] == [killed["next"][0]["operation_id"]]
    with firstcause.open(db, tenant="acme") as store:
        refund = [event.type for event in store.events("killed-worker", tool="refund")]
    assert refund[-2:] == ["tool.started", "receipt.checked"]
