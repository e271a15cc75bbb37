"""The index of usage under erasure, damage, rebuilds, tenants and growth."""

import dataclasses
import random
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import event as engine_events
from sqlalchemy import select

import firstcause
from firstcause.projections.indexes import consumer, upkeep
from firstcause.projections.indexes.usage import INDEX
from firstcause.projections.tables import charges, usage_counts, usage_labels
from tests.causes.test_across_runs import refuse_writes
from tests.support.spending import (
    CACHED,
    CACHED_USD,
    CLAUDE,
    NOON,
    append_as_first_released,
    failure,
    observed,
    reply,
    requests_by,
)

PERSON = "dana@example.org"


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


def all_rows(store):
    with store.database.reading() as connection:
        return repr(
            [connection.execute(select(table)).all() for table in (charges, usage_labels, usage_counts)]
        )


def rebuild_the_index(store):
    assert upkeep.rebuild(store.database, store.tenant, [INDEX.name])


@pytest.mark.parametrize("caught_up", [True, False])
def test_totals_outlive_an_erasure_and_labels_do_not(db, backend, store, caught_up):
    store.append("a", [observed(labels={"user": PERSON, "team": "t"}), reply(usage=CACHED, **CLAUDE)])
    store.append("held", [observed("a"), reply()])
    store.append("b", [observed(labels={"team": "t"}), reply()])
    store.hold("held", reason="a dispute")
    if caught_up:
        assert requests_by(store, "label:user") == {PERSON: 2, None: 1}
        assert PERSON in all_rows(store)
    store.erase("a", reason="asked")
    assert PERSON not in all_rows(store)
    if backend == "sqlite":
        assert not any(PERSON.encode() in file.read_bytes() for file in Path(db).parent.iterdir())
    store.append("a", reply(usage=CACHED, **CLAUDE))
    for _ in range(2):
        assert store.usage()[0].usd == pytest.approx(2 * CACHED_USD + 0.007)
        assert requests_by(store, "label:user") == {None: 4}
        assert requests_by(store, "label:team") == {"t": 1, None: 3}
        assert store.verify().ok
        rebuild_the_index(store)


def test_a_parent_that_is_erased_while_its_child_is_being_read_leaves_no_label(store):
    store.append("a", observed(labels={"user": PERSON}))
    store.usage()
    store.append("held", [observed("a"), reply()])
    store.hold("held", reason="a dispute")

    def read_and_erase(*arguments):
        entries = INDEX.read(*arguments)
        store.erase("a", reason="asked", vacuum=False)
        return entries

    consumer.catch_up(store.database, store.tenant, dataclasses.replace(INDEX, read=read_and_erase))
    assert "held" in all_rows(store) and PERSON not in all_rows(store)


@pytest.mark.parametrize("caught_up", [True, False])
def test_runs_of_the_first_release_are_counted_again_and_stay_right_once_erased(store, new_db, caught_up):
    cut_off = failure({"input_tokens": 1000, "output_tokens": 100})
    append_as_first_released(store, "old", [observed(), reply(usage=CACHED, **CLAUDE), *cut_off])
    assert next(store.events("old", type="model.responded")).facts["usage"] == [10, 100]
    assert store.state("old", at_seq=2).usage.input_tokens == 92_010

    def assert_right(store):
        [total] = store.usage()
        assert (total.input_tokens, total.usd) == (93_010, pytest.approx(CACHED_USD + 0.0035))
        assert store.run_usage("old").total.model_dump() == total.model_dump()
        assert store.state("old").usage.total_tokens == 93_210
        assert store.verify().ok

    if caught_up:
        assert_right(store)
    store.erase("old", reason="asked")
    assert_right(store)
    rebuild_the_index(store)
    assert_right(store)
    with firstcause.open(new_db()) as copy:
        copy.restore(store.export("old"))
        assert_right(copy)


@pytest.mark.parametrize(("read", "written"), [(10, 20), (910, 50)], ids=["left out", "included"])
def test_a_span_that_the_first_release_stored_is_counted_again(store, read, written):
    usage = {"input_tokens": read, "output_tokens": written, "cached_tokens": 900, "reasoning_tokens": 30}
    append_as_first_released(store, "old", [observed(), reply(usage=usage)])
    for _ in ("whole", "erased"):
        used = store.run_usage("old").total
        assert (used.input_tokens, used.cached_tokens) == (910, 900)
        assert (used.output_tokens, used.reasoning_tokens) == (50, 30)
        assert store.usage()[0].model_dump() == used.model_dump()
        store.erase("old", reason="asked")


@pytest.mark.parametrize(
    "damage",
    [
        charges.update().values(output=7),
        charges.delete().where(charges.c.run_id == "child"),
        usage_counts.update().where(usage_counts.c.label_text == b'"t"').values(input=1),
        usage_counts.update().values(model="gpt-5"),
        usage_counts.delete().where(usage_counts.c.span == 60_000_000),
        usage_labels.update().values(counted=b"no"),
        usage_labels.update().values(own=b"[]"),
        usage_labels.insert().values(tenant="default", run_id="none", run_no=99, own=b"[]", counted=b"[]"),
    ],
)
def test_verify_finds_damage_and_rebuild_mends_it(store, damage):
    store.append("a", [observed(labels={"team": "t"}), reply()])
    store.append("child", [observed("a"), reply()])
    before = store.usage(["label:team", "model"])
    with store.database.writing() as connection:
        connection.execute(damage)
    problems = store.verify().problems
    assert problems and all("usage" in problem.detail for problem in problems)
    assert store.rebuild().recounted
    assert store.verify().ok and store.usage(["label:team", "model"]) == before


def test_a_tenant_sees_only_its_own(store):
    other = store.acting_as("other", "someone")
    other.append("top", [observed(labels={"team": "theirs"}), reply()])
    other.append("below", [observed("mine"), reply()])
    store.append("mine", [observed("top"), reply()])
    assert requests_by(other, "label:team") == {"theirs": 1, None: 1}
    assert requests_by(store, "label:team") == {None: 1}
    assert store.usage(labels={"team": "theirs"}) == []
    assert store.run_usage("mine").total.requests == 1


def test_any_window_of_any_history_adds_up_even_on_a_store_that_cannot_be_written(store):
    chance, parents, labels, asked = random.Random(7), {}, {}, []
    spreads = (1, 100, 10**4, 10**7)

    def moment():
        return NOON + timedelta(seconds=chance.uniform(-1, 1) * chance.choice(spreads))

    def act():
        run_id = f"r{chance.randrange(12)}"
        if run_id not in parents:
            # Parents may come later, never, or in a circle.
            parents[run_id], labels[run_id] = chance.choice([None, f"r{chance.randrange(14)}"]), set()
            store.append(run_id, observed(None if parents[run_id] == run_id else parents[run_id]))
        if chance.random() < 0.15:
            labels[run_id].add(value := chance.choice("xyz"))
            store.label(run_id, {"order": value})
        asked.append((run_id, moment(), chance.randrange(1, 9000)))
        store.append(run_id, reply(asked[-1][2], 0, at=asked[-1][1]))

    def values_of(run_id, seen=()):
        is_known = run_id in parents and run_id not in seen
        return labels[run_id] | values_of(parents[run_id], (*seen, run_id)) if is_known else set()

    def check():
        since, until = sorted([moment(), moment()])
        expected = Counter()
        for run_id, at, tokens in asked:
            for value in (values_of(run_id) or [None]) if since <= at < until else ():
                expected[at.date(), value] += tokens
        rows = store.usage(["day", "label:order"], since=since, until=until)
        assert {(row.day, row.label): row.input_tokens for row in rows} == expected
        total = store.usage(labels={"order": "x"}, since=since, until=until)
        of_x = sum(tokens for (_, value), tokens in expected.items() if value == "x")
        assert sum(row.usd for row in total) == pytest.approx(of_x * 2.5e-6)

    for _ in range(12):
        for _ in range(6):
            act()
        check()
    assert store.verify().ok
    for _ in range(30):
        act()
    refuse_writes(store)
    for _ in range(8):
        check()


def test_no_total_works_harder_with_twenty_times_the_requests(sqlite_store):
    store, ticks = sqlite_store, []

    def add_runs(numbers):
        for n in numbers:
            replies = [reply(at=NOON + timedelta(hours=hours)) for hours in range(0, 100, 9)]
            store.append(f"r{n}", [observed(agent="a", labels={"team": n % 2, "order": n}), *replies])
        store.usage(), store.usage()

    window = {"since": NOON + timedelta(seconds=90), "until": NOON + timedelta(hours=80, seconds=1)}
    asks = [
        lambda: store.usage(["agent", "model"]),
        lambda: store.usage(["day", "label:team"], **window),
        lambda: store.usage(labels={"order": 3}, **window),
        lambda: store.run_usage("r3"),
    ]

    @engine_events.listens_for(store.database.engine, "checkout")
    def count(connection, *_):
        connection.set_progress_handler(lambda: ticks.append(1), 10)

    def work(ask):
        ticks.clear()
        assert ask()
        return len(ticks)

    add_runs(range(10))
    small = [work(ask) for ask in asks]
    add_runs(range(10, 200))
    assert min(small) > 0
    assert [work(ask) for ask in asks] == pytest.approx(small, rel=0.2)
