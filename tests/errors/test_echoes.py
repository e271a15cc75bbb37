"""What is secret in a call's arguments stays out of the errors that quote it."""

import html
import itertools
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


def outside_the_arguments(store, run_id, restricted=True):
    """All that is stored but for the events that name calls, and all that is shown."""
    stored = store.events(run_id, exact=True, restricted=restricted)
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


KEY = "Zq81LmXw03TbVr55Hc7NdP2k"


@pytest.mark.parametrize(
    ("secret", "quoted", "left"),
    [
        (KEY, KEY[:10], "[redacted]"),
        (KEY, KEY[7:13], "[redacted]"),
        (KEY, f"{KEY[:4]}...{KEY[-4:]}", "[redacted]...[redacted]"),
        (KEY, f"****{KEY[-5:]}", "****[redacted]"),
        (KEY, f"{KEY[:12]}\n  {KEY[12:15]}", "[redacted]"),
        ("s3cr3t&more+still", "3t%26more%2Bst", "[redacted]"),
        ("s3cr3t&more+still", "3t&amp;more+st", "[redacted]"),
        ("пароль-на-вход", json.dumps("пароль-на")[1:-1], "[redacted]"),
        ("пароль-на-вход", repr("пароль-на".encode())[2:-1], "[redacted]"),
        ("hunter22", "hunter", "[redacted]"),
        ("correct horse battery staple", "horse battery", "[redacted]"),
        ("xkqjwhdbvnmzlporstuvw", "xkqjwhdb...", "[redacted]..."),
        ("expired-token-4711", "expired", "expired"),
        (KEY, KEY[5:9], KEY[5:9]),
    ],
    ids=range(14),
)
def test_a_part_of_a_secret_goes_unless_it_may_be_chance(secret, quoted, left):
    assert without_echoes(f"got ({quoted}), no", secrets_of({"password": secret})) == f"got ({left}), no"


def test_any_of_thousands_of_secrets_is_found_and_the_errors_own_words_stay():
    keys = [f"k{number:05}-Xw&{number * 7919}" for number in range(5000)]
    secrets = secrets_of({"secrets": [*keys, "p1n"]})
    text = f"neither {keys[-1]} nor {quote(keys[-2])} nor p1n is right"
    assert without_echoes(text, secrets) == "neither [redacted] nor [redacted] nor [redacted] is right"


@pytest.mark.parametrize(
    "secrets", [[f"p{n}" for n in range(10, 1500)], [KEY * 11_000]], ids=["many", "long"]
)
def test_with_too_much_to_search_for_the_errors_text_is_hidden_and_it_is_still_stored(sqlite_store, secrets):
    error = {"http_status": 503, "message": f"{secrets[-1][:30]} is wrong"}
    story = [run_started(), called("lookup", arguments={"secrets": secrets}), started(), failed(error=error)]
    sqlite_store.append("run", story)
    [failure] = sqlite_store.events("run", type="tool.failed", exact=True)
    assert (failure.category, failure.data["error"]["message"]) == ("unavailable", "[redacted]")


@pytest.mark.parametrize("first", [[], [started(name="lookup")]], ids=["unnamed", "named without arguments"])
@pytest.mark.parametrize(("together", "secret"), [(True, "swordfish"), (False, SECRET)])
def test_an_error_that_comes_before_the_arguments_loses_it(store, first, together, secret):
    error = {"code": "E4711x", "message": f"cannot bind with {secret}."}
    events = [
        run_started(mode="observed"),
        *first,
        failed(error=error),
        event("run.failed", error=error),
        called("lookup", arguments={"password": secret}),
    ]
    for batch in [events] if together else events:
        store.append("run", batch)
    assert secret not in outside_the_arguments(store, "run", restricted=together)
    [failure] = store.events("run", type="tool.failed", exact=True)
    assert failure.data["error"] == {"code": "E4711x", "message": "cannot bind with [redacted]."}


def test_arguments_count_that_came_between_a_calls_start_and_its_error(store):
    store.append("run", [run_started(mode="observed"), started(name="lookup")])
    store.append("run", called("lookup", arguments={"password": "swordfish"}))
    [failure, _] = store.append("run", failed(error={"message": "swordfish is wrong for order A-4711"}))
    assert failure.data["error"] == {"message": "[redacted] is wrong for order A-4711"}


def test_a_trace_without_content_keeps_its_errors_words(sqlite_store):
    tracing = traces.Tracing()
    with suppress(RuntimeError), tracing.agent():
        with tracing.span("chat", {"gen_ai.operation.name": "chat"}):
            pass
        with tracing.span("lookup", {"gen_ai.tool.name": "lookup"}):
            raise RuntimeError("no order A-4711")
    for span in tracing.spans:
        traces.send(sqlite_store, [span])
    errors = [
        each.data["error"] for each in sqlite_store.events(tracing.run_id) if each.type.endswith(".failed")
    ]
    assert [error["message"] for error in errors] == ["no order A-4711"] * 2


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_trace_loses_it_in_any_order_of_its_spans(sqlite_store, order):
    tracing = traces.Tracing()
    with suppress(RuntimeError), tracing.agent():
        tracing.turn([traces.says("user", "Log in")], traces.calls("c1", **LOGIN))
        with tracing.span("lookup", {"gen_ai.tool.name": "lookup", "gen_ai.tool.call.id": "c1"}):
            raise RuntimeError(f"cannot bind with {SECRET}")
    for number in order:
        traces.send(sqlite_store, [tracing.spans[number]])
    assert SECRET not in outside_the_arguments(sqlite_store, tracing.run_id, restricted=order[0] == 0)
    [failure] = sqlite_store.events(tracing.run_id, type="tool.failed")
    assert next(sqlite_store.events(tracing.run_id, type="run.failed", last=1)).caused_by == failure.id


def test_while_arguments_are_expected_a_numbered_id_stays_and_an_admin_can_read_the_rest(store):
    message = "no order A-4711 or #W2378156 for usr_8f3a2b with sk-" + "Ab3" * 16
    error = {"message": message, "stack": "File pay_v2.py", "body": "row 8f3a2b"}
    store.append("run", [run_started(mode="observed"), started(name="lookup"), failed(error=error)])
    [shown] = store.events("run", type="tool.failed", exact=True)
    assert shown.data["error"] == {"message": "no order A-4711 or #W2378156 for [redacted] with [redacted]"}
    [whole] = store.events("run", type="tool.failed", restricted=True)
    assert whole.data["error"]["body"] == "row 8f3a2b"
    assert whole.data["error"]["stack"] == f"{message.partition('sk-')[0]}[redacted]\n\nFile pay_v2.py"


def test_an_agents_error_keeps_its_ids_when_a_plain_span_holds_its_work(sqlite_store):
    tracing = traces.Tracing()
    with suppress(RuntimeError), tracing.agent():
        with tracing.span("attempt"):
            tracing.turn([traces.says("user", "Where is it?")], traces.says("assistant", "Soon."))
        raise RuntimeError("no order ord_8f3a2b")
    traces.send(sqlite_store, tracing.spans)
    [end] = sqlite_store.events(tracing.run_id, type="run.failed")
    assert end.data["error"]["message"] == "no order ord_8f3a2b"


@pytest.mark.parametrize("kind", ["agent", "result"])
def test_an_error_in_a_file_keeps_its_ids(sqlite_store, tmp_path, kind):
    said = "Error: no order ord_8f3a2b"
    if kind == "result":
        record = [{"role": "user", "content": "Hi"}, {"role": "tool", "tool_call_id": "c1", "content": said}]
    else:
        tracing = traces.Tracing()
        with suppress(RuntimeError), tracing.agent():
            raise RuntimeError(said)
        record = traces.as_export(tracing.spans)
    [run_id] = imported(sqlite_store, saved(tmp_path, record))
    [failure] = [each for each in sqlite_store.events(run_id) if each.type.endswith(".failed")]
    assert failure.data["error"]["message"] == said
