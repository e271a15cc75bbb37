import asyncio
import json
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import firstcause
from firstcause.projections.diff import alignment
from tests.support import cli
from tests.support.story import (
    called,
    calls,
    decided,
    failed,
    refusal,
    run_started,
    said,
    started,
    succeeded,
)

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"
DECLINED = object()


def record(store, run_id, *made, message="hello"):
    """Each call is a tool, its arguments and perhaps a result. No two runs share a call's id."""
    events = [run_started(), said(message)]
    for place, (tool, arguments, *result) in enumerate(made):
        call = f"{run_id}-{place}"
        declined = failed(call=call, error={"code": "card_declined", "not_applied": True})
        ended = declined if result == [DECLINED] else succeeded(call, *result)
        events += [called(tool, call, arguments, content=f"{run_id} thinks"), started(call), ended]
    store.append(run_id, events)


@pytest.fixture
def compare(sqlite_store):
    def compared(one, other, **more):
        record(sqlite_store, "a", *one, **more)
        record(sqlite_store, "b", *other, **more)
        return sqlite_store.diff("a", "b")

    return compared


def relations(diff):
    return [pair.relation for pair in diff.pairs]


def test_the_first_call_and_the_first_write_are_named_apart_and_masked(store):
    order = ("lookup", {"order": "A-1"})
    record(store, "bad", order, ("refund", {"cents": 900, "api_key": KEY}))
    record(store, "good", order, ("lookup", {"policy": "x"}), ("refund", {"cents": 500, "api_key": KEY}))
    diff = store.diff("bad", "good")
    assert relations(diff) == ["same", "only_other", "arguments"]
    assert (diff.divergence.step, diff.divergence.other.arguments) == (1, {"policy": "x"})
    write = diff.first_write
    assert (write.fields, write.call.arguments["cents"], write.other.step) == (["cents"], 900, 2)
    assert KEY not in diff.model_dump_json()
    assert asyncio.run(firstcause.AsyncStore(store).diff("bad", "good")) == diff
    assert store.diff("bad", "bad").divergence is None


def test_a_missing_or_erased_run_is_refused_with_the_cause(store):
    record(store, "a")
    record(store, "b")
    assert refusal(store.diff, "a", "c").detail == "there is no run c"
    store.cancel("b")
    store.erase("b", reason="asked")
    assert "run b was erased" in refusal(store.diff, "a", "b").detail


@pytest.mark.parametrize(
    ("tool", "one", "other", "relation"),
    [
        ("lookup", '{"a": 1, "b": 2}', {"b": 2, "a": 1}, "same"),
        ("lookup", {"thought": "It costs 5."}, {"thought": "Let me add 2 and 3."}, "equivalent"),
        ("refund", {"emailBody": "We paid 50 back."}, {"emailBody": "You get 50, sorry."}, "equivalent"),
        ("refund", {"emailBody": "We paid 50 back."}, {"emailBody": "We paid 500 back."}, "arguments"),
        ("refund", {"reason": "fraud"}, {"reason": "duplicate"}, "arguments"),
        ("refund", {"address": "12 Oak Street, Leeds"}, {"address": "12 Elm Street, Leeds"}, "arguments"),
        ("refund", {"sql": "delete from a where b"}, {"sql": "select * from a where b"}, "arguments"),
        ("refund", {"key": str(uuid.UUID(int=10))}, {"key": str(uuid.UUID(int=11))}, "equivalent"),
        ("refund", {"order_id": "ord_1"}, {"order_id": "ord_2"}, "arguments"),
        ("refund", {"key": KEY}, {"key": KEY[:-1] + "x"}, "arguments"),
    ],
)
def test_only_wording_and_made_up_ids_are_passed_over(compare, tool, one, other, relation):
    assert relations(compare([(tool, one)], [(tool, other)])) == [relation]


def test_two_uuids_that_the_user_named_are_not_alike(compare):
    one, other = str(uuid.UUID(int=10)), str(uuid.UUID(int=11))
    diff = compare([("refund", {"id": one})], [("refund", {"id": other})], message=f"{one}, not {other}.")
    assert relations(diff) == ["arguments"]


@pytest.mark.parametrize(
    "shape",
    [lambda id: {id: "open"}, "https://shop.example/orders/{}.json".format, "order:{}".format, str.upper],
)
def test_two_uuids_that_a_result_gave_are_not_alike_however_it_wrote_them(compare, shape):
    ids = [str(uuid.UUID(int=10)), str(uuid.UUID(int=11))]
    listed = ("lookup", {}, [shape(id) for id in ids])
    assert compare(*([listed, ("refund", {"id": id})] for id in ids)).first_write.fields == ["id"]


def test_a_call_of_both_runs_is_no_lone_write_though_only_one_declared_it_a_read(sqlite_store):
    record(sqlite_store, "undeclared", ("get", {"a": 1}))
    declared = {"type": "run.started", "data": {"tools": [{"name": "get", "effect": "read"}]}}
    sqlite_store.append("declared", [declared, called("get", "c1", {"a": 1}), started("c1"), succeeded("c1")])
    diff = sqlite_store.diff("undeclared", "declared")
    assert (diff.pairs[0].call.effect, diff.pairs[0].other.effect) == ("write", "read")
    assert (diff.divergence, diff.first_write) == (None, None)


@pytest.mark.parametrize(
    "shape", [lambda id: {"id": id}, lambda id: json.dumps({"id": id}), "Made {}.".format]
)
def test_an_id_that_a_result_gave_stands_for_where_it_came_from(compare, shape):
    def booking(id):
        return [("ping", {"seat": 1}, shape(id)), ("refund", {"booking": id})]

    diff = compare(booking("bk_81"), booking("bk_27"))
    assert (relations(diff), diff.divergence, diff.first_write) == (["same", "equivalent"], None, None)


def test_choosing_another_of_the_same_results_differs_whatever_their_order(compare):
    def picking(*ids):
        return [("lookup", {"to": "SEA"}, list(ids)), ("refund", {"flight": ids[0]})]

    assert compare(picking("HAT1", "HAT2"), picking("HAT2", "HAT1")).first_write.fields == ["flight"]


def test_a_write_differs_only_if_it_took_effect_in_one_run_alone(compare):
    pay, mail = ("refund", {"cents": 5}), ("ping", {"to": "ana"})
    diff = compare([("refund", {"cents": 9}, DECLINED), pay, mail], [mail, pay])
    assert sorted(relations(diff)) == ["moved", "only_run", "same"]
    assert (diff.divergence.call.outcome, diff.first_write) == ("failed", None)


def test_the_same_write_differs_by_its_outcome_and_by_being_made_twice(sqlite_store):
    mail = ("ping", {"to": "ana"})
    record(sqlite_store, "once", mail)
    record(sqlite_store, "twice", mail, mail)
    record(sqlite_store, "never", (*mail, DECLINED))
    assert sqlite_store.diff("never", "once").first_write.relation == "outcome"
    assert sqlite_store.diff("twice", "once").first_write.call.step == 1


def test_the_order_within_a_step_is_no_difference_and_a_persons_edit_is(sqlite_store):
    read, wire = ("lookup", "c1", {"a": 1}), ("wire", "c2", {"cents": 9})
    sqlite_store.append("a", [run_started(), calls(read, wire)])
    sqlite_store.append("b", [run_started(), calls(wire, read)])
    assert sqlite_store.diff("a", "b").divergence is None
    sqlite_store.append("b", [decided("approve", "c2", arguments={"cents": 5})])
    assert sqlite_store.diff("a", "b").divergence.other.arguments == {"cents": 5}


@given(st.text("abc", max_size=14), st.text("abc", max_size=14))
def test_the_alignment_is_a_longest_common_subsequence(left, right):
    lengths = [0] * (len(right) + 1)
    for item in left:
        before = lengths.copy()
        for at, other in enumerate(right):
            lengths[at + 1] = before[at] + 1 if item == other else max(lengths[at], before[at + 1])
    found = alignment.matches(left, right)
    assert len(found) == lengths[-1]
    assert all(left[one] == right[other] for one, other in found)
    assert all(list(side) == sorted(set(side)) for side in zip(*found, strict=True))


def test_the_work_of_aligning_repeats_grows_with_their_number_alone(monkeypatch):
    looks, bisect = [], alignment.bisect_left
    monkeypatch.setattr(alignment, "bisect_left", lambda *given: looks.append(1) or bisect(*given))
    assert len(alignment.matches("x" + "ab" * 1500, "y" + "ba" * 1500)) == 2999
    assert len(looks) <= 33 * 3000


def test_the_command_shows_both_sides_and_why_points_to_it(sqlite_store):
    db = ("--db", sqlite_store.database.name)
    order = ("lookup", {"order": "A-1"})
    record(sqlite_store, "bad", order, ("refund", {"cents": 900, "to": f"\x1b[2J {KEY}"}))
    record(sqlite_store, "good", order, ("refund", {"cents": 500, "to": "ana"}))
    shown = cli.run("diff", "bad", "good", *db).out
    assert "first write  refund at step 1 differs in cents, to" in shown
    assert "1 call alike" in shown
    assert '+ step 1   refund(cents=500, to="ana")' in shown
    assert KEY not in shown
    assert "\x1b" not in shown
    assert cli.run("diff", "bad", "good", "--json", *db).values[0]["divergence"]["step"] == 1
    record(sqlite_store, "undeclared", ("get", {"a": 1}), ("put", {"a": 1}))
    record(sqlite_store, "idle")
    assert "counts as a write" in cli.run("diff", "undeclared", "idle", *db).out
    assert "counts as a write" not in shown
    assert "firstcause diff bad OTHER" in cli.run("why", "bad", *db).out
