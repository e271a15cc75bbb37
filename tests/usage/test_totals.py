"""What `usage` and `run_usage` answer, on each database and over HTTP."""

import asyncio
from datetime import date, timedelta

import pytest

import firstcause
from tests.support.cli import run
from tests.support.console import KEY
from tests.support.spending import CACHED, CACHED_USD, CLAUDE, NOON, failure, observed, reply, requests_by
from tests.support.story import event, refusal


def test_rows_have_their_keys_and_each_sort_of_token_at_its_own_rate(store):
    store.append("a", [observed(agent="support"), reply(), reply(), reply(usage=CACHED, **CLAUDE)])
    store.append("b", [observed(), reply()])
    dearest, *others = store.usage(by=["agent", "model"])
    assert dearest.model_dump() == {
        "agent": "support",
        "model": "claude-sonnet-4-5",
        "requests": 1,
        "failed_requests": 0,
        "input_tokens": 92_010,
        "cached_tokens": 90_000,
        "cache_write_tokens": 2000,
        "output_tokens": 100,
        "reasoning_tokens": 0,
        "usd": pytest.approx(CACHED_USD),
        "known_usd": pytest.approx(CACHED_USD),
        "unpriced_requests": 0,
    }
    assert [(row.agent, row.requests, row.usd) for row in others] == [
        ("support", 2, 0.007),
        (None, 1, 0.0035),
    ]
    assert requests_by(store, "provider", agent="support", model="gpt-4o") == {"openai": 2}


def test_reasoning_is_kept_apart_and_is_paid_for_once(store):
    usage = {"input_tokens": 1000, "output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 60}}
    store.append("a", [observed(), *failure(usage), reply(usage=usage)])
    [total], found = store.usage(), store.run_usage("a")
    assert (total.output_tokens, total.reasoning_tokens, total.usd) == (200, 120, 0.007)
    assert (found.total.reasoning_tokens, found.steps[0].reasoning_tokens) == (120, 120)


def test_an_unknown_cost_is_never_zero_and_makes_its_total_unknown(store):
    store.append("a", [observed(), reply(), reply(model="home-made"), reply(model="gpt-5", usage=None)])
    store.append("b", [observed(), *failure(model="never-answered")])
    assert {row.model: row.usd for row in store.usage(["model"])} == {
        "gpt-4o": 0.0035,
        "home-made": None,
        "gpt-5": None,
        "never-answered": None,
    }
    [total] = store.usage()
    assert (total.usd, total.known_usd, total.unpriced_requests) == (None, 0.0035, 2)


def test_failed_requests_count_and_only_their_tokens_cost(store):
    cut_off = {"input_tokens": 1000, "output_tokens": 100}
    store.append("a", [observed(), *failure(), *failure(cut_off), reply()])
    [total] = store.usage()
    assert (total.requests, total.failed_requests, total.input_tokens, total.usd) == (3, 2, 2000, 0.007)
    [step] = store.run_usage("a").steps
    assert step.model_dump() == total.model_dump() | {"step": 0}


def test_a_request_counts_when_it_happened_and_the_ends_are_exact(store):
    tick = timedelta(microseconds=1)
    times = [NOON - timedelta(days=400), NOON - tick, NOON, NOON + tick, NOON + timedelta(hours=12)]
    store.append("a", [observed(), *(reply(at=at) for at in times)])
    assert requests_by(store, "day") == {date(2025, 2, 3): 1, date(2026, 3, 10): 3, date(2026, 3, 11): 1}
    assert requests_by(store, "hour", since=NOON, until=times[-1]) == {NOON: 2}
    assert requests_by(store, "model", since=NOON - tick, until=NOON + tick) == {"gpt-4o": 2}
    assert store.usage(since=NOON, until=NOON) == []


def test_child_runs_count_for_the_runs_and_labels_above_them(store):
    store.append("grandchild", [observed("child", agent="finder"), reply()])
    store.append("other", [observed(), reply()])
    assert requests_by(store, "label:customer") == {None: 2}
    store.append("top", [observed(labels={"customer": 42}), reply()])
    store.append("child", [observed("top"), reply()])
    assert requests_by(store, "label:customer") == {"42": 3, None: 1}
    assert requests_by(store, "agent", labels={"customer": "42"}) == {None: 2, "finder": 1}
    found = store.run_usage("top")
    assert (found.own.usd, found.total.usd, len(found.steps)) == (0.0035, 0.0105, 1)
    assert store.verify().ok


def test_a_later_label_covers_the_whole_run_and_a_key_may_have_several_values(store):
    store.append("a", [observed(), reply(), reply()])
    store.append("below", [observed("a"), reply()])
    store.append("b", [observed(), reply()])
    store.usage()
    store.label("a", {"order": "A-1"})
    assert requests_by(store, "label:order") == {"A-1": 3, None: 1}
    store.label("below", {"order": "A-2"})
    assert requests_by(store, "label:order") == {"A-1": 3, "A-2": 1, None: 1}
    assert store.verify().ok


def test_a_credential_in_a_label_is_masked(store):
    store.append("a", [observed(labels={"note": f"uses {KEY}"}), reply()])
    [row] = store.usage(["label:note"])
    assert row.label.startswith("uses ") and KEY not in row.label


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ({"by": ["colour"]}, "'colour' is not one of agent"),
        ({"by": ["label"]}, "label:KEY"),
        ({"by": ["label:a"], "labels": {"b": "1"}}, "may name one key"),
        ({"sinse": NOON}, "sinse"),
    ],
)
def test_a_wrong_query_is_refused_with_its_cause(sqlite_store, query, cause):
    assert cause in refusal(sqlite_store.usage, **query).detail


def test_async_and_the_command_give_the_same(db, store):
    store.append("a", [observed(agent="s"), reply(), reply(model="home\x1b-made"), event("run.completed")])

    async def asked():
        async with await firstcause.open_async(db) as opened:
            return await opened.usage(by=["agent", "day"]), await opened.run_usage("a")

    rows, of_run = asyncio.run(asked())
    assert run("usage", "--by", "agent,day", "--json", "--db", db).values == [rows[0].model_dump(mode="json")]
    assert run("usage", "a", "--json", "--db", db).values == [of_run.model_dump(mode="json")]
    shown = run("usage", "--by", "model", "--since", "2026-03-10", "--db", db)
    assert [" ".join(line.split()) for line in shown.out.splitlines()[1:]] == [
        "gpt-4o 1 0 1,000 0 100 0 $0.0035",
        "home\\x1b-made 1 0 1,000 0 100 0 unknown",
        "total 2 0 2,000 0 200 0 $0.0035 + unknown",
    ]
    assert "1 request had no known price" in shown.err
    assert "this run  2" in run("usage", "a", "--db", db).out
