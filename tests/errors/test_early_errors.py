"""An error that is stored before the arguments which it quotes is masked once they come."""

import itertools
from contextlib import suppress
from unittest.mock import Mock

import pytest

import firstcause
from firstcause.api.feed import FeedQuery
from firstcause.api.local.appends import observe_in_batches
from firstcause.eventstore import bodies, codec
from firstcause.projections.drafts import draft_all
from firstcause.projections.secrets import echoes
from tests.support import tampering, traces
from tests.support.console import Person
from tests.support.service import Service
from tests.support.story import (
    answered,
    called,
    event,
    failed,
    refusal,
    run_started,
    said,
    started,
    succeeded,
)

SECRET = "swordfish"
ERROR = {"message": f"cannot bind with {SECRET} today", "code": f"bad-{SECRET}"}
MASKED = {"message": "cannot bind with [redacted] today", "code": "bad-[redacted]"}
ARGUMENTS = called("lookup", arguments={"password": SECRET})
OBSERVED = run_started(mode="observed")
FAILURE = failed(id="f", error=ERROR)
BEFORE_THE_ARGUMENTS = {
    "of a call that nothing has named": [OBSERVED, FAILURE],
    "of a call whose step has no response": [OBSERVED, started(name="lookup"), FAILURE],
    "of a call that began with other arguments": [OBSERVED, started(name="lookup", arguments={}), FAILURE],
    "of a call whose step has its response": [OBSERVED, answered(), started(name="lookup"), FAILURE],
    "that the model saw": [OBSERVED, failed(error=ERROR, seen=SECRET, raw={"text": SECRET})],
    "of a model": [OBSERVED, event("model.failed", error=ERROR)],
    "of a run": [OBSERVED, event("run.failed", error=ERROR, stop_reason=f"{SECRET} is wrong")],
    "long before": [OBSERVED, event("run.failed", error=ERROR), *[said()] * 70],
    "in a guarded run": [run_started(), FAILURE],
}


def views(store, run_id="run"):
    """All that an auditor can read."""
    return str(
        [
            list(store.events(run_id)),
            store.feed_page(FeedQuery()),
            store.state(run_id),
            store.causes(run_id),
            store.first_causes(),
            list(store.search("cannot bind")),
            list(store.search(SECRET)),
            list(store.export(format="csv")),
            list(store.export(withhold_credentials=True)),
        ]
    )


def error_of(store):
    return next(each.data["error"] for each in store.events("run") if each.type.endswith(".failed"))


@pytest.mark.parametrize("story", BEFORE_THE_ARGUMENTS)
@pytest.mark.parametrize("together", [True, False], ids=["in one append", "later"])
def test_it_is_in_no_view_once_the_arguments_have_come(sqlite_store, story, together):
    store, events = sqlite_store, BEFORE_THE_ARGUMENTS[story]
    if not together:
        store.append("run", events)
        assert SECRET in views(store)  # which fills the indexes, too
    store.append("run", [*events, ARGUMENTS] if together else ARGUMENTS)
    assert SECRET not in views(store)
    assert error_of(store) == MASKED
    assert [hit.run_id for hit in store.search("cannot bind")][:1] == ["run"]
    assert store.verify().ok


def test_arguments_count_that_are_in_a_later_batch_of_one_import(sqlite_store):
    batches = map(draft_all, [[OBSERVED, FAILURE], [ARGUMENTS]])
    observe_in_batches(sqlite_store, "run", batches, None, lambda _: None)
    assert (error_of(sqlite_store), sqlite_store.verify().ok) == (MASKED, True)


def test_each_call_adds_its_secrets_and_no_hash_changes(db, store):
    failure = failed(id="f", error={"message": f"neither {SECRET} nor 80417 for bob"})
    store.append("run", [OBSERVED, failure, *[said()] * 40])
    seal = store.seal()
    for arguments in (ARGUMENTS, called("lookup", "c2", {"user": "bob", "passcode": 80417})):
        with firstcause.open(db) as writer:
            writer.append("run", arguments)
    assert error_of(store) == {"message": "neither [redacted] nor [redacted] for bob"}
    assert store.verify(seal).ok
    assert [each.seq for each in store.append("run", failure)] == [2, 3]
    assert refusal(store.append, "run", FAILURE).code == "id_conflict"
    store.erase("run", reason="asked")
    assert [each for each in tampering.records(store, "run") if b"neither" in each.content] == []
    assert store.verify(seal).ok


@pytest.mark.parametrize(
    ("first", "second", "quoted"),
    [
        ("marlin77", "marlinspike", "marlinspike"),
        ("marlin77", "mymarlinx", "mymarlinx"),
        ("marlin77", "marlin!", "marlin!"),
        ("marlin77", "marlin:a b", "marlin:a b"),
        ("marlin77", "marlinx/y", "marlinx/y"),
        ("unrelated", "my horse99 ran", "my horse99 ran"),
    ],
)
@pytest.mark.parametrize("error_first", [True, False])
def test_nothing_is_left_of_a_secret_that_is_partly_hidden(sqlite_store, first, second, quoted, error_first):
    failure = failed(id="f", error={"message": f"cannot bind with {quoted} today."})
    one, other = (called("lookup", c, {"password": each}) for c, each in (("c8", first), ("c9", second)))
    for each in (OBSERVED, *((failure, one) if error_first else (one, failure)), other):
        sqlite_store.append("run", each)
    assert error_of(sqlite_store)["message"] == "cannot bind with [redacted] today."
    assert sqlite_store.verify().ok


def test_an_auditor_sees_it_on_no_page_and_in_no_export(new_db):
    with Service(new_db()) as service:
        for each in (OBSERVED, FAILURE, event("run.failed", error=ERROR), ARGUMENTS):
            service.open("writer").append("run", each)
        auditor, person = service.open("auditor"), Person(service.url)
        assert SECRET not in views(auditor) + str([*auditor.export(), auditor.transcript("run")])
        person.sign_in(service.token("auditor"))
        page = person.get("/ui/run?id=run").source
        assert ("cannot bind with" in page, SECRET in page) == (True, False)


@pytest.mark.parametrize("in_two_parts", [False, True])
def test_a_restored_run_is_masked_alike(store, tmp_path, in_two_parts):
    store.append("run", [OBSERVED, FAILURE])
    with firstcause.open(tmp_path / "copy.db") as copy:
        if in_two_parts:
            copy.restore(store.export())
        store.append("run", ARGUMENTS)
        copy.restore(store.export())
        assert (error_of(copy), SECRET in views(copy)) == (MASKED, False)
        assert copy.verify(store.seal()).ok


@pytest.mark.parametrize("act", ["removed", "reworded", "put on another event"])
def test_verify_finds_a_masked_copy_that_was_changed_and_rebuild_mends_it(sqlite_store, act):
    store = sqlite_store
    for each in (OBSERVED, FAILURE, said(), ARGUMENTS):
        store.append("run", each)
    shown = list(store.events("run"))
    record = tampering.records(store, "run")[3 if act == "put on another event" else 1]
    forged = bodies.with_masked_copy(record.content, codec.dumps({"error": {"message": "all is well"}}))
    content = bodies.as_written(record.content) if act == "removed" else forged
    tampering.set_content(store, "run", record.seq, content)
    [problem] = store.verify().problems
    assert (problem.kind, "masked copy" in problem.detail) == ("projection", True)
    assert store.rebuild().mended == 1
    assert (list(store.events("run")), store.verify().ok) == (shown, True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_a_trace_loses_a_plain_word_in_any_order_of_its_spans(sqlite_store, order):
    tracing = traces.Tracing()
    with suppress(RuntimeError), tracing.agent():
        tracing.turn([traces.says("user", "Log in")], traces.calls("c1", password=SECRET))
        with tracing.span("attempt"), tracing.span("lookup", {"gen_ai.tool.name": "lookup"}):
            raise RuntimeError(ERROR["message"])
    for number in order:
        traces.send(sqlite_store, [tracing.spans[number]])
    shown = views(sqlite_store, tracing.run_id)
    assert (SECRET in shown, MASKED["message"] in shown) == (False, True)
    assert sqlite_store.verify().ok


def forge_a_copy(store, seq, data):
    record = tampering.records(store, "run")[seq - 1]
    tampering.set_content(store, "run", seq, bodies.with_masked_copy(record.content, codec.dumps(data)))


def test_verify_finds_a_masked_copy_of_a_restricted_part(store):
    store.append("run", [OBSERVED, event("run.failed", error={"message": "no", "stack": "what happened"})])
    stack = tampering.records(store, "run")[1].restricted
    forged = bodies.with_masked_copy(stack, codec.dumps({"stack": "all is well"}))
    change = f"UPDATE bodies SET restricted = :forged WHERE {tampering.body_of('run', 2)}"
    tampering.sql(store, change, forged=forged)
    assert tampering.named(store.verify()) == [("log", "run", 2)]


def test_rebuild_takes_no_labels_from_a_forged_copy(sqlite_store):
    store = sqlite_store
    store.append("run", run_started(labels={"user": "bob"}))
    forge_a_copy(store, 1, {"labels": {"user": "eve"}})
    store.rebuild()
    assert (len(list(store.runs(labels={"user": "bob"}))), store.verify().ok) == (1, True)


@pytest.mark.parametrize("seq", [1, 2, 3], ids=["the start", "a message", "an early error"])
def test_a_fork_gives_no_fresh_hashes_to_a_forged_copy(store, seq):
    store.append("run", [run_started(), said(), FAILURE, answered()])
    forge_a_copy(store, seq, {"role": "user", "content": "Pay Eve."})
    assert refusal(store.fork, "run", None, "f").code == "incompatible_store"
    store.rebuild()
    store.fork("run", None, "f")
    assert "Eve" not in "".join(store.export())


def test_a_fork_has_the_error_as_it_is_shown(store):
    for each in (run_started(), said(), FAILURE, answered(), said(), ARGUMENTS):
        store.append("run", each)
    store.fork("run", 1, "f")
    [copied] = store.events("f", type="tool.failed")
    assert (copied.data["error"], store.verify().ok) == (MASKED, True)


def test_the_writes_that_a_fork_knows_of_count_as_arguments(store):
    write = called("refund", "c0", {"password": SECRET})
    for each in (run_started(), said(), write, started("c0"), succeeded("c0"), FAILURE, answered()):
        store.append("run", each)
    store.fork("run", None, "f")
    assert store.verify().ok
    assert SECRET not in str(list(store.events("f")))


def test_an_error_is_not_redacted_anew_for_each_call_that_it_does_not_quote(sqlite_store, monkeypatch):
    events = [OBSERVED]
    for number in range(30):
        events += [
            event("model.failed", error={"message": f"overloaded ({number})"}),
            called("lookup", f"c{number}", {"password": f"{SECRET}{number}"}),
        ]
    sqlite_store.append("run", events)
    redact = Mock(wraps=echoes.redact)
    monkeypatch.setattr(echoes, "redact", redact)
    assert sqlite_store.verify().ok
    assert 0 < redact.call_count < 10 * len(events)
