"""Text from a run stays text, and credentials stay out of the audit views."""

import re
import shlex
import unicodedata

import pytest

from firstcause.api.cli.context import Cli
from tests.support.story import Story, called, event, failed, run_started, said, started, succeeded

HOSTILE = "\x1b]0;x\x07\x1b[2J\x9b31m\u202e\u2066\u2028\x85\r\nFORGED [bold]é界[/red]"
KEY = "sk-proj-" + "Ab3dE6gH9jK2mN5pQ8sT1vW4" * 2


def views(run_id):
    on_the_run = [[name, run_id] for name in ("show", "state", "why")]
    return [["runs"], ["why"], ["events"], ["show", run_id, "--full"], *on_the_run]


@pytest.fixture
def hostile(store):
    tools = [{"name": HOSTILE, "effect": "write"}]
    return Story(store, HOSTILE).then(
        run_started(agent=HOSTILE, tools=tools),
        said(HOSTILE),
        called(HOSTILE, HOSTILE, {HOSTILE: HOSTILE}),
        started(HOSTILE, operation_id=HOSTILE),
        failed(call=HOSTILE, error={"code": HOSTILE, "message": HOSTILE, "stack": HOSTILE}),
        event("x." + HOSTILE, note=HOSTILE),
        event("run.cancelled", reason=HOSTILE, actor=HOSTILE),
    )


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["readable", "json"])
def test_a_run_cannot_steer_the_terminal_or_forge_a_line(cli, hostile, options):
    others = [
        ["transcript", HOSTILE],
        ["events", "--exact", "--restricted"],
        ["state", HOSTILE + "?"],
        ["runs", HOSTILE],
        ["receipt", HOSTILE, HOSTILE, "applied", "--result", HOSTILE],
    ]
    for command in views(HOSTILE) + others:
        ran = cli(*command, *options)
        text = ran.out + ran.err
        assert "FORGED [bold]" in text, command
        assert not {unicodedata.category(c) for c in text.replace("\n", "")} & {"Cc", "Cf", "Zl"}, command
        assert not re.search(r"^\s*FORGED", text, re.MULTILINE), command


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_escaping_changes_no_json_value(cli, story, encoding):
    data = {"text": HOSTILE + "😀\U000e0041\x00\x7f", "big": 2**80 + 1}
    story.then({"type": "x.note", "data": data})
    assert cli("events", "--type", "x.note", "--json", encoding=encoding).values[0]["data"] == data


def test_a_narrow_ascii_terminal_gets_whole_ids_and_only_our_colours(cli, hostile, store, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    Story(store, long_id := "run-" + "0123456789" * 9).then(
        run_started(), called("lookup"), started(), failed()
    )
    for command in views(long_id) + views(HOSTILE)[3:]:
        ran = cli(*command, columns=30, encoding="ascii")
        assert "\x1b[0m" in ran.out
        assert "\x1b" not in re.sub(r"\x1b\[[\d;]+m", "", ran.out)
        assert long_id in ran.out or HOSTILE in command


@pytest.mark.parametrize("columns", [1, 40, 200])
def test_a_terminal_reads_no_markup_or_emoji_and_loses_no_word(cli, story, monkeypatch, columns):
    monkeypatch.setenv("NO_COLOR", "1")
    story.then(said("[bold]a[/red] :smile: [link=https://example.com]b[/link] 界界界 \\[c]  " + "d" * 60))
    shown = cli("show", "run", "--full", columns=columns).out
    assert "[bold]a[/red]" in shown
    assert shown.split() == cli("show", "run", "--full").out.split()


def test_a_terminal_wraps_long_text_and_a_pipe_does_not(cli, story, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    story.then(said(words := " ".join(["word"] * 30)))
    assert words in cli("show", "run").out
    wrapped = cli("show", "run", columns=50).out
    assert wrapped.count("word") == 30
    assert max(map(len, wrapped.splitlines())) <= 50


def test_audit_views_mask_credentials_and_the_exact_ones_do_not(cli, story):
    story.then(
        said(f"my key is {KEY}"), called("lookup", arguments={"key": KEY}), started(), succeeded(result=KEY)
    )
    story.then(called("wire", "c2", f'{{"key": "{KEY}"}}'))
    writes = [["decide", "run", "c2", "supply", "--result", KEY], ["append", "run"]]
    for command in views("run") + writes:
        for options in ([], ["--json"]):
            ran = cli(*command, *options, stdin=f'{{"type": "x.note", "data": "{KEY}"}}')
            assert ran.status == 0 and KEY[8:20] not in ran.out, command
    for command in (["transcript", "run"], ["events", "--exact"], ["show", "run", "--exact"]):
        assert KEY in cli(*command).out


def test_stack_and_body_show_only_when_asked_for(cli, story):
    story.then(
        called("lookup"), started(), failed(error={"stack": "in frame_one", "body": {"page": "body_one"}})
    )
    for command in [*views("run"), ["events", "--exact"], ["transcript", "run"]]:
        assert "_one" not in cli(*command).out + cli(*command, "--json").out
    assert not story.events("restricted.read")
    shown = cli("events", "--restricted").out
    assert "frame_one" in shown and "body_one" in shown
    assert story.events("restricted.read")


def test_a_printed_command_keeps_an_id_one_argument():
    typed = Cli(db="my runs.db").command("decide", ids=["$(reboot); x", "--db=other", "approve"])
    assert shlex.split(typed)[1:] == [
        "decide",
        "--db",
        "my runs.db",
        "--",
        "$(reboot); x",
        "--db=other",
        "approve",
    ]


@pytest.mark.parametrize("url", ["postgresql://ops:hunter2@db/runs", "postgresql://db/runs?password=hunter2"])
def test_a_printed_command_leaves_out_the_password(url):
    assert Cli(db=url).command("runs") == "firstcause runs --db URL"
