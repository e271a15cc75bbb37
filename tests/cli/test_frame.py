"""What holds for every command: options, exit statuses, errors and start-up."""

import os
import signal
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

import pytest

import firstcause
from firstcause.api.cli.options import moment
from firstcause.api.cli.registry import COMMANDS
from tests.support.cli import run
from tests.support.story import event, run_started

NAMES = [name for commands in COMMANDS.values() for name in commands]
PROGRAM = [sys.executable, "-m", "firstcause"]
ON_A_RUN = [
    ["show", "r"],
    ["state", "r"],
    ["why", "r"],
    ["transcript", "r"],
    ["events", "--run", "r"],
    ["decide", "r", "c1", "approve"],
    ["receipt", "r", "c1", "applied"],
    ["cancel", "r"],
    ["fork", "r"],
    ["reclassify", "r", "3", "input"],
    ["append", "r"],
]


def one_line(ran, status):
    assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1)
    return ran.err


@pytest.mark.parametrize("command", [*ON_A_RUN, ["runs"], ["why"], ["import", "absent.json"]], ids=" ".join)
def test_a_missing_store_is_named_and_not_created(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "there is no " in one_line(run(*command, stdin='{"type": "x.note"}'), 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.undistributed
def test_reading_an_empty_database_leaves_it_empty(cli):
    for _ in range(2):
        assert "there is no store" in one_line(cli("runs"), 1)
        assert "there is no store" in one_line(cli("send", "a-known-run", "Hello"), 1)
    assert cli("migrate").status == 0
    assert cli("runs").err == "No run matches.\n"


def test_a_missing_run_is_said_to_be_missing(cli, store):
    for command in ON_A_RUN:
        assert "(not_found)" in one_line(cli(*command, "--json", stdin='{"type": "x.note"}'), 1), command
    assert not list(store.runs())


@pytest.mark.parametrize(
    "arguments",
    [
        ["nonsense"],
        ["--db"],
        ["state"],
        ["runs", "--status", "asleep"],
        ["runs", "--since", "yesterday"],
        ["runs", "--since", "999999999w"],
        ["runs", "--label", "team"],
        ["events", "--last", "3"],
        ["why", "r", "--tool", "refund"],
        ["transcript", "r", "--format", "morse"],
        ["decide", "r", "c1", "maybe"],
        ["decide", "r", "c1", "supply"],
        ["decide", "r", "c1", "approve", "--result", "1"],
        ["decide", "r", "c1", "supply", "--result", "{paid: true}"],
    ],
    ids=" ".join,
)
def test_wrong_usage_is_one_line_and_status_2(arguments):
    assert "--help" in one_line(run(*arguments), 2)


def test_shared_options_work_before_and_after_the_command(db, monkeypatch):
    with firstcause.open(db, tenant="acme") as store:
        store.append("theirs", [run_started()])
    options = ["--db", db, "--json", "--tenant=acme"]
    assert run(*options, "runs").values == run("runs", *options).values != []
    assert run("runs", "--db", db, "--json").values == []
    monkeypatch.setenv("FIRSTCAUSE_DB", db)
    monkeypatch.setenv("FIRSTCAUSE_TENANT", "acme")
    assert [each["run_id"] for each in run("runs", "--json").values] == ["theirs"]


def test_a_wrong_policy_file_is_refused(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("nonsense = 1")
    assert "nonsense" in one_line(run("migrate", "--db", tmp_path / "a.db", "--policy", policy), 1)


def test_no_error_shows_the_database_password():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        for url in (f"postgresql://ops:hunter2@{address}/runs", f"mysql://ops:hunter2@{address}/runs"):
            assert "hunter2" not in one_line(run("runs", "--db", url), 1)
            assert "hunter2" not in one_line(run("runs", url), 2)


def test_a_file_that_is_no_store_is_named(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not a database\n" * 100)
    assert "notes.txt" in one_line(run("runs", "--db", notes), 1)


def test_times_are_dates_or_ages():
    assert moment("2026-12-31") == datetime(2026, 12, 31, tzinfo=UTC)
    assert moment("2026-12-31 10:00+01:00") == moment("2026-12-31t09:00z")
    assert abs(datetime.now(UTC) - moment("1.5h") - timedelta(minutes=90)) < timedelta(minutes=1)


def test_every_command_has_help_and_a_place_in_the_manual():
    listed = run("--help").out
    manual = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text(encoding="utf-8")
    for name in NAMES:
        assert f" {name.split()[0]} " in listed
        assert "--json" in run(*name.split(), "--help").out
        assert f"`{name}" in manual
    assert run("--version").out == f"firstcause {version('firstcause')}\n"


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("stop, status", [("close", 141), ("interrupt", 130)])
def test_a_closed_pipe_and_ctrl_c_are_quiet(tmp_path, stop, status):
    with firstcause.open(db := str(tmp_path / "a.db")) as store:
        store.append("r", [run_started(), *[event("x.note", text="long " * 2000)] * 100])
    with subprocess.Popen(
        [*PROGRAM, "events", "--json", "--db", db],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        if stop == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_state_starts_without_the_heavy_libraries(tmp_path):
    with firstcause.open(db := str(tmp_path / "a.db")) as store:
        store.append("r", [run_started()])
    program = "import sys; from firstcause.api.cli import main; main(); print(*sys.modules)"
    ran = subprocess.run(
        [sys.executable, "-c", program, "state", "r", "--db", db], capture_output=True, text=True
    )
    assert ran.stdout.startswith("Run r: running")
    assert not {"rich", "alembic", "fastapi", "httpx", "jsonschema", "jinja2", "psycopg"} & set(
        ran.stdout.split()
    )
