"""What is secret in a call's arguments stays out of the errors that quote it."""

import html
import json
import logging
import shlex
import subprocess
import traceback
from contextlib import suppress
from urllib.parse import quote, quote_plus

import pytest

import firstcause
from firstcause import Reply, Tool
from firstcause.projections.secrets.echoes import secrets_of, without_echoes
from tests.support import traces
from tests.support.imports import imported, saved
from tests.support.remote import backend, db, shared_service  # noqa: F401
from tests.support.story import called, event, failed, refusal, run_started, said, started, succeeded

SECRET = "Tr0ub4dor-A1x9"
LOGIN = {"user": "bob", "password": SECRET}
AWKWARD = 'Xq7 it\'s "Lm2"/a\\b&c<d>+é😀\nZk9'
LONG = "+".join(map(str, range(900)))
SPELLINGS = {
    "plain": str,
    "repr": repr,
    "bytes": lambda text: repr(text.encode()),
    "JSON": json.dumps,
    "JSON twice": lambda text: json.dumps(json.dumps(text)),
    "JSON of PHP and Go": lambda text: json.dumps(text).replace("/", "\\/").replace("&", "\\u0026"),
    "repr in JSON": lambda text: json.dumps(repr(text)),
    "path": quote,
    "form": quote_plus,
    "URL twice": lambda text: quote(quote(text, safe="")),
    "JSON in a URL": lambda text: quote(json.dumps(text)),
    "HTML": html.escape,
    "shell": shlex.quote,
    "SQL": lambda text: text.replace("'", "''"),
}


def outside_the_arguments(store, run_id):
    """All that is stored but for the events that name calls, and all that is shown."""
    stored = store.events(run_id, exact=True, restricted=True)
    kept = [each for each in stored if each.type not in ("model.responded", "tool.started")]
    return str([kept, list(store.events(run_id)), store.causes(run_id), store.first_causes()])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_is_found_however_it_is_written(spelling):
    text = f"no entry for {SPELLINGS[spelling](AWKWARD)} today"
    clean = without_echoes(text, secrets_of({"password": AWKWARD}))
    assert clean.startswith("no entry for ") and clean.endswith(" today")
    assert [part for part in ("Xq7", "Lm2", "Zk9") if part in clean] == []


@pytest.mark.parametrize(
    ("arguments", "quoted"),
    [
        (json.dumps({"auth": ["bob", "Zq81LmXw03TbVr55"]}), "Zq81LmXw03TbVr55"),
        ({"headers": {"Authorization": "Custom Zq81LmXw03TbVr55"}}, "Zq81LmXw03TbVr55"),
        ({"headers": {"Cookie": "theme=dark; sid=Zq81LmXw03TbVr55"}}, "Zq81LmXw03TbVr55"),
        ({"url": "postgres://ann:p%40ssw0rd@db/shop"}, "p@ssw0rd"),
        ({"argv": ["curl", "-u", "ann:hunter2"]}, "hunter2"),
        ({"passcode": 4711}, "4711"),
        ({"private_key": LONG}, LONG),
        ({"password": "\\/" * 40 + "''%25\\"}, "\\/" * 40 + "''%25\\"),
    ],
    ids=range(8),
)
def test_whatever_is_masked_in_arguments_counts(arguments, quoted):
    assert without_echoes(f"bob: {quoted} is wrong", secrets_of(arguments)) == "bob: [redacted] is wrong"


def test_a_short_secret_goes_only_as_a_word_and_other_values_stay():
    secrets = secrets_of({"user": "bob", "password": "act"})
    assert without_echoes("bob's act is not exact", secrets) == "bob's [redacted] is not exact"
    untouched = "[redacted] is not exact"
    assert without_echoes(untouched, secrets) == untouched


def test_a_secret_that_is_a_credentials_name_hides_no_other_credential():
    error = {"text": "password=hunter2", "password": "hunter2"}
    assert "hunter2" not in str(without_echoes(error, ["password"]))


def test_the_recorder_shows_it_nowhere(store, caplog):
    def login(user: str, password: str):
        try:
            raise subprocess.CalledProcessError(1, ["ldapsearch", "-D", user, "-w", password])
        except subprocess.CalledProcessError as error:
            raise RuntimeError(f"{'x' * 390} {password}") from error

    heard = []
    caplog.set_level(logging.DEBUG, "firstcause")
    options = {"tools": [Tool(login, effect="read")], "message": "Log in", "on_event": heard.append}
    with pytest.raises(firstcause.Failed) as raised, store.start("run", **options) as run:
        run.ask(lambda **_: Reply(tool_calls=[{"id": "c1", "name": "login", "arguments": LOGIN}]))
        run.run_tools()
    shown = [
        outside_the_arguments(store, "run"),
        heard,
        caplog.text,
        traceback.format_exception(raised.value),
    ]
    assert SECRET[:5] not in str(shown)
    assert "'-w', '[redacted]'" in shown[0]
    assert SECRET in str(store.transcript("run"))


ERROR = {
    "http_status": 503,
    "code": f"bad {SECRET}",
    "message": f"cannot bind with {SECRET}",
    "fields": [SECRET],
    "headers": {"x-request-id": SECRET},
    "stack": f"bind({SECRET!r})",
    "body": {SECRET: [f"?p={SECRET}"]},
    "causes": [{"message": SECRET, "members": [{"stack": SECRET}]}],
    "context": [{"body": SECRET.encode()}],
}


@pytest.mark.parametrize("together", [True, False], ids=["in one batch", "one by one"])
def test_every_part_of_an_appended_error_loses_it_and_a_resend_adds_nothing(db, store, together):  # noqa: F811
    failures = [
        failed(id="f", error=ERROR, seen=SECRET, raw={"text": SECRET}),
        event("run.failed", id="end", error=ERROR, stop_reason=f"{SECRET} is wrong"),
    ]
    events = [run_started(), called("lookup", arguments=json.dumps(LOGIN)), started(), *failures]
    for batch in [events] if together else events:
        with firstcause.open(db) as writer:
            writer.append("run", batch)
    assert SECRET not in outside_the_arguments(store, "run")
    [failure] = store.events("run", type="tool.failed", restricted=True)
    assert (failure.category, failure.data["error"]["message"]) == (
        "unavailable",
        "cannot bind with [redacted]",
    )
    assert failure.data["error"]["stack"]["context.0.body"] == {"$bytes": "W3JlZGFjdGVkXQ=="}

    store.append("run", called("lookup", arguments={"password": "another-1"}))
    seq = store.run("run").seq
    assert [each.id for each in store.append("run", failures)][::2] == ["f", "end"]
    assert store.run("run").seq == seq
    assert refusal(store.append, "run", failed(id="f", error={"message": "other"})).code == "id_conflict"
    assert store.verify().ok


def test_a_runs_failure_loses_the_secrets_of_its_cause_and_of_recent_calls(store):
    store.append("run", [run_started(mode="observed"), called("lookup", arguments=LOGIN), failed(id="f")])
    store.append("run", [said() for _ in range(100)])
    store.append("run", [started("c2", name="lookup", arguments={"api_key": "k-4711-x"}), succeeded("c2")])
    error = {"message": f"{SECRET} and k-4711-x"}
    store.append("run", event("run.failed", error=error) | {"caused_by": "f"})
    [end] = store.events("run", type="run.failed", exact=True)
    assert end.data["error"] == {"message": "[redacted] and [redacted]"}


def test_an_imported_history_loses_it_and_imports_once(sqlite_store, tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "login", "arguments": json.dumps(LOGIN)}}
    messages = [
        {"role": "user", "content": "Log in"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": f"Error: cannot bind with {SECRET}"},
    ]
    path = saved(tmp_path, {"messages": messages})
    [run_id] = imported(sqlite_store, path)
    assert imported(sqlite_store, path) == [run_id]
    shown = outside_the_arguments(sqlite_store, run_id)
    assert SECRET not in shown and "cannot bind with [redacted]" in shown


@pytest.mark.parametrize("together", [True, False], ids=["in one request", "span by span"])
def test_a_trace_loses_it_and_keeps_its_cause(sqlite_store, together):
    tracing = traces.Tracing()
    with suppress(RuntimeError), tracing.agent():
        tracing.turn([traces.says("user", "Log in")], traces.calls("c1", **LOGIN))
        with tracing.tool("c1", arguments=LOGIN), tracing.span("bind"):
            raise RuntimeError(f"cannot bind with {SECRET}")
    for spans in [tracing.spans] if together else [[span] for span in tracing.spans]:
        traces.send(sqlite_store, spans)
    assert SECRET not in outside_the_arguments(sqlite_store, tracing.run_id)
    [failure], [end] = (
        sqlite_store.events(tracing.run_id, type=kind) for kind in ("tool.failed", "run.failed")
    )
    assert end.caused_by == failure.id
