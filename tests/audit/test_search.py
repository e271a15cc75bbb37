import asyncio
import json
import shutil
import sqlite3
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import firstcause
from firstcause.projections.indexes import consumer
from firstcause.projections.indexes.search import in_postgres, in_sqlite, queries, storage, text
from firstcause.projections.indexes.search.terms import digests_of, unpacked
from firstcause.projections.search import SearchQuery
from tests.causes.test_across_runs import refuse_writes
from tests.log.test_queries import paged
from tests.support import cli
from tests.support.releases import RELEASES
from tests.support.statistics import sampled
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
from tests.support.tampering import named, set_content, sql

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"
local = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


def found(store, typed, **filters):
    return [(hit.run_id, hit.seq) for hit in store.search(typed, **filters)]


def chat(store, run_id, *words, **start):
    store.append(run_id, [run_started(**start), *map(said, words), event("run.completed")])


def test_messages_arguments_results_and_errors_are_searched_as_soon_as_they_are_stored(store):
    arguments = json.dumps({"order": "A-1", "note": "first\nsecond 退款"})
    store.append("a", [run_started(), said([{"type": "text", "text": "Refund order A-1, please."}])])
    [hit] = store.search("a-1")
    assert (hit.type, hit.snippet, hit.match) == ("message.added", "Refund order A-1, please.", (13, 16))
    store.append(
        "a",
        [
            called("lookup", arguments=arguments),
            started(),
            failed(error={"message": "A-1 is locked", "stack": "in frobnicate"}),
            started(),
            succeeded(result={"A-1": {"email": "mia@example.com", "total": 49.99}}),
            answered("Not A-10."),
            event("x.note", ticket="#W123"),
        ],
    )
    assert [seq for _, seq in found(store, "A-1")] == [2, 3, 5, 8]
    for typed, seq in [("second", 3), ("退款", 3), ("MIA@example.com", 8), ("49.99", 8), ("#w123", 10)]:
        assert found(store, typed) == [("a", seq)]
    assert found(store, "frobnicate") == found(store, "please refund", phrase=True) == []
    assert found(store, "please A-1 refund") == [("a", 2)]


def test_whatever_is_typed_is_text(store):
    chat(store, "a", "cats AND dogs", "cats", "100% of o'brien's")
    assert found(store, "cats AND dogs") == found(store, '"cats & and:* | !dogs') == [("a", 2)]
    assert found(store, "O'Brien") == [("a", 4)]
    for typed in (
        "",
        " ",
        '"',
        "*",
        "cat*",
        "cats OR dogs",
        "terms:cats",
        "\\",
        "%",
        "\0",
        "'; --",
        "a " * 500,
    ):
        assert found(store, typed) == []
    assert "text" in refusal(store.search, "a" * 1001).detail
    assert "text" in refusal(store.search, "\ud800").detail
    for after in ("nonsense", "indexing.x"):
        assert "after" in refusal(store.search_page, SearchQuery(text="cats"), after).detail


def test_no_search_confirms_a_credential_or_shows_one(store):
    hidden = json.dumps({"note": f"key {KEY}"}).replace("sk-", "\\u0073k-")
    chat(store, "a", f"my key {KEY} works", "password=hunter2", {"password": "tr0ub4dor"}, hidden)
    for secret in (KEY, KEY[8:], "hunter2", "password=hunter2", "tr0ub4dor"):
        assert found(store, secret) == []
    assert [hit.snippet for hit in store.search("key")] == [
        "my key [redacted] works",
        '{"note": "key [redacted]"}',
    ]
    store.label("a", {"key": KEY})
    assert "credential" in refusal(found, store, "works", labels={"key": KEY}).detail


def test_a_word_after_a_line_break_is_found_in_what_python_printed(sqlite_store):
    printed = repr(
        {"note": f"paid\nrefund A-1\t{KEY}", "path": "C:\\new", "json": json.dumps({"a": "x\nlate"})}
    )
    chat(sqlite_store, "a", printed)
    for typed in ("refund", "new", "late"):
        assert found(sqlite_store, typed) == [("a", 2)]
    assert found(sqlite_store, KEY) == found(sqlite_store, KEY[8:]) == []


def test_what_masking_hides_today_is_not_found_though_it_was_indexed(sqlite_store, monkeypatch):
    chat(sqlite_store, "a", "password=hunter2")
    with monkeypatch.context() as earlier:
        earlier.setattr(text, "mask", lambda value: value)
        assert found(sqlite_store, "hunter2") == [("a", 2)]
    assert found(sqlite_store, "hunter2") == []
    assert named(sqlite_store.verify()) == [("projection", "a", None)]
    assert sqlite_store.rebuild().recounted and sqlite_store.verify().ok


@pytest.mark.parametrize("few_runs", [0, 50])
def test_hits_come_once_and_in_order_under_the_filters_of_runs(store, few_runs, monkeypatch):
    monkeypatch.setattr(storage, "KEYS_AT_ONCE", 3)
    monkeypatch.setattr(in_postgres, "_COMMON", 2)
    monkeypatch.setattr(queries, "_FEW_RUNS", few_runs)
    for number, run_id in enumerate("abcd"):
        store.append(
            run_id, [run_started(agent="ab"[number % 2], labels={"n": number}), said("pay"), said("pay")]
        )
    store.append("b", [said("pay"), called("refund")])
    every = sorted([(run_id, seq) for run_id in "abcd" for seq in (2, 3)] + [("b", 4)])
    for filters, run_ids in [
        ({}, "abcd"),
        ({"agent": "b"}, "bd"),
        ({"labels": {"n": 2}}, "c"),
        ({"tool": "refund"}, "b"),
        ({"run_id": "d"}, "d"),
        ({"run_id": "d", "agent": "a"}, ""),
        ({"status": "failed"}, ""),
    ]:
        expected = [place for place in every if place[0] in run_ids]
        assert found(store, "pay", **filters) == expected
        hits = paged(store.search_page, SearchQuery(text="pay", newest_first=True, **filters))
        assert [(hit.run_id, hit.seq) for hit in hits] == expected[::-1]


def test_a_page_that_runs_out_of_time_says_where_to_go_on(sqlite_store, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_S", -1)
    chat(sqlite_store, "a", "whale blue", "blue whale", "whale blue", "blue whale")
    page = sqlite_store.search_page(SearchQuery(text="blue whale", phrase=True))
    assert page.items == [] and page.next
    assert found(sqlite_store, "blue whale", phrase=True) == [("a", 3), ("a", 5)]


def test_a_long_catch_up_shows_progress_and_writers_cannot_prolong_it(store, monkeypatch):
    monkeypatch.setattr(consumer, "EVENTS_AT_ONCE", 3)
    monkeypatch.setattr(consumer, "A_WHILE_S", 0)
    chat(store, "a", *["word"] * 8)
    reports = []

    def write_more(done, total):
        reports.append((done, total))
        chat(store, f"more-{done}", *["other"] * 8)

    assert len(found(store, "word", on_progress=write_more)) == 8
    assert reports == [(3, 10), (6, 10), (9, 10)]


@local
def test_a_result_with_more_words_than_a_tsvector_holds_is_searched_to_its_end(store):
    numbers = " ".join(f"n{number}" for number in range(140_000))
    picture = "iVBORw0K/Gg+o" * 5000
    chat(store, "a", f"{numbers} {'x' * 5000} data:image/png;base64,{picture} the end", "n1 n139999")
    [hit] = store.search("n139997 n139998 n139999")
    assert hit.snippet[slice(*hit.match)] == "n139997 n139998 n139999" and len(hit.snippet) < 200
    assert found(store, "n1") == [("a", 2), ("a", 3)]
    assert found(store, "Gg") == [] and store.verify().ok


def test_an_event_or_an_operation_is_found_by_its_id_even_after_an_erasure(store):
    story = [run_started(), said(id="M/1"), called("lookup"), started(operation_id="op-7"), succeeded()]
    store.append("a", [*story, event("run.completed")])
    for _ in range(2):
        assert found(store, "M/1", is_id=True) + found(store, "op-7", is_id=True) == [("a", 2), ("a", 4)]
        assert found(store, "m/1", is_id=True) == found(store, "hello", is_id=True) == []
        store.erase("a", reason="asked", vacuum=False)
    assert store.verify().ok


@local
def test_a_tenant_finds_only_its_own(store):
    other = store.acting_as("other", "someone")
    chat(store, "a", "shared mine")
    chat(other, "a", "x", "shared theirs")
    assert (found(store, "shared"), found(other, "shared")) == ([("a", 2)], [("a", 3)])
    sql(store, "DELETE FROM search_terms WHERE tenant = 'default'")
    store.rebuild()
    assert (found(store, "theirs"), found(other, "theirs")) == ([], [("a", 3)])


@local
def test_a_store_that_cannot_be_written_to_is_searched_whole(store):
    chat(store, "a", "pay")
    chat(store, "b", "pay")
    found(store, "pay")
    store.append("a", said("pay"))
    chat(store, "c", "other", "pay")
    refuse_writes(store)
    hits = paged(store.search_page, SearchQuery(text="pay"))
    assert [(hit.run_id, hit.seq) for hit in hits] == [("a", 2), ("a", 4), ("b", 2), ("c", 3)]


def terms_in_the_files(store, words):
    """FTS5 stores a term without the start that it shares with the one before."""
    held = b"".join(path.read_bytes() for path in Path(store.database.path).parent.iterdir())
    digests = (digests_of(store.tenant, [word]) for word in words)
    return [each for each in digests if each in held or each.hex()[2:].encode() in held]


@pytest.mark.parametrize("others", [0, 3, 40])
def test_an_erasure_leaves_no_term_in_the_files(sqlite_store, others):
    for number in range(others):  # each search adds a segment, and some of them are merged
        chat(sqlite_store, f"other-{number}", "kept")
        found(sqlite_store, "kept")
    for run_id in "abc":
        words = [f"{run_id}secret{number}" for number in range(5)]
        chat(sqlite_store, run_id, " ".join(words))
        assert found(sqlite_store, words[0]) and len(terms_in_the_files(sqlite_store, words)) == 5
        assert sqlite_store.erase(run_id, reason="asked").warning is None
        assert found(sqlite_store, words[0]) == terms_in_the_files(sqlite_store, words) == []
    assert len(found(sqlite_store, "kept")) == others and sqlite_store.verify().ok


def test_while_an_erasure_fills_fts5_anew_others_write_search_and_erase(sqlite_store, monkeypatch):
    store = sqlite_store
    for run_id in "abcde":
        chat(store, run_id, "kept", f"{run_id}secret")
    assert found(store, "kept")
    expected, pauses = [(run_id, 2) for run_id in "bcde"], []

    def meanwhile(_):
        pauses.append(f"new-{len(pauses)}")
        if len(pauses) <= 3:
            chat(store, pauses[-1], "kept")
            store.append("b", said("kept"))
            expected.extend([(pauses[-1], 2), ("b", 4 + len(pauses))])
        if len(pauses) == 2:
            store.erase("e", reason="asked", vacuum=False)
            expected.remove(("e", 2))
        assert found(store, "kept") == found(store, "kept", newest_first=True)[::-1] == sorted(expected)
        assert store.verify().ok

    monkeypatch.setattr(storage, "KEYS_AT_ONCE", 3)
    monkeypatch.setattr(in_sqlite, "_TURN_S", 0)
    monkeypatch.setattr(in_sqlite, "time", SimpleNamespace(sleep=meanwhile, monotonic=time.monotonic))
    assert store.erase("a", reason="asked").warning is None
    assert len(pauses) > 5 and sql(store, "SELECT * FROM search_refill") == []
    assert terms_in_the_files(store, ["asecret", "esecret"]) == []
    assert found(store, "kept") == sorted(expected) and store.verify().ok


def test_postgres_keeps_nothing_that_confirms_an_erased_word(postgres_db):
    """GIN keeps its keys for ever, so they must mean nothing once the word's last event is erased."""
    with firstcause.open(postgres_db) as store:
        for number in range(20):
            chat(store, f"run-{number}", "diagnosis", "rare" if number < 2 else "usual")
        assert len(found(store, "diagnosis")) == 20
        digests = {word: unpacked(digests_of(store.tenant, [word]))[0] for word in ("diagnosis", "rare")}
        given_to_gin = str(
            sql(store, "ANALYZE search_terms, search_aliases", "SELECT terms FROM search_terms")
        )
        for digest in digests.values():
            assert f"{digest:x}" not in given_to_gin and str(digest) not in sampled(postgres_db)
        uses = "SELECT uses FROM search_aliases WHERE digest = :digest"
        for run_id, left in [("run-0", [[(19,)], [(1,)]]), ("run-1", [[(18,)], []])]:
            store.erase(run_id, reason="asked")
            assert [sql(store, uses, digest=digest) for digest in digests.values()] == left
        assert (len(found(store, "diagnosis")), found(store, "rare")) == (18, []) and store.verify().ok
        sql(store, "UPDATE search_aliases SET uses = uses + 1")
        assert named(store.verify()) == [("projection", None, None)]
        assert store.rebuild().recounted and store.verify().ok


@local
@pytest.mark.parametrize("change", ["DELETE FROM search_terms", "UPDATE search_terms SET terms = 'nonsense'"])
def test_verify_finds_a_changed_index_and_rebuild_mends_it(store, change):
    chat(store, "a", "needle")
    assert found(store, "needle") and store.verify().ok
    sql(store, change)
    assert ("projection", "a", None) in named(store.verify())
    store.rebuild()
    assert found(store, "needle") == [("a", 2)] and store.verify().ok


def test_verify_finds_that_fts5_has_lost_its_terms(sqlite_store):
    chat(sqlite_store, "a", "needle")
    found(sqlite_store, "needle")
    with sqlite3.connect(sqlite_store.database.path) as connection:
        connection.execute("INSERT INTO search_words (search_words) VALUES ('delete-all')")
    connection.close()
    assert named(sqlite_store.verify()) == [("projection", None, None)]
    sqlite_store.rebuild()
    assert found(sqlite_store, "needle") == [("a", 2)]


def test_a_damaged_body_holds_up_no_search(sqlite_store):
    chat(sqlite_store, "a", "needle", "needle")
    set_content(sqlite_store, "a", 2, b"\x01 not what was stored")
    assert found(sqlite_store, "needle") == [("a", 3)]


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_released_store_is_searched(release, tmp_path):
    with firstcause.open(shutil.copy(release / "store.db", tmp_path)) as store:
        assert "in-doubt" in dict(found(store, "refund order a1"))
        assert store.verify(release / "seal.json").ok


def test_the_async_store_and_the_command_search_too(store, db):
    async def search():
        async with firstcause.open_async(db) as other:
            return [hit async for hit in other.search("order A-1", agent="desk")]

    chat(store, "a", "Order\nA-1 \x1b[2Jis late", agent="desk")
    [hit] = asyncio.run(search())
    assert cli.run("search", "order", "A-1", "--json", "--db", db).values == [hit.model_dump(mode="json")]
    assert cli.run("search", "late", "--db", db).out.endswith("Order A-1 \\x1b[2Jis late\n")
    assert "No event" in cli.run("search", "late", "--agent", "other", "--db", db).err
