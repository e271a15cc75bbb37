"""What holds for any history."""

import random
from functools import partial

import pytest

import firstcause
from firstcause.eventstore.own_events import RunErasedData
from firstcause.projections.causes import explain, links_to_keep
from firstcause.projections.causes.wording import REASONS
from tests.causes.story import BAD, CANCELLED, DENIED, MISSING, TIMEOUT, Story

ERRORS = [BAD, MISSING, MISSING, TIMEOUT, DENIED, CANCELLED, {"code": "bad_argument", "message": "no ORD-2"}]
FROM_CONTENT = {"errors": {"__all__": {"safe_message", "evidence", "note"}}}


def any_story(given, seed):
    pick = random.Random(seed)
    run = given("About ORD-1.")
    errors = []

    def any_call():
        arguments = {pick.choice(["order_id", "ref"]): pick.choice(["ORD-1", "ORD-2", "ORD-3", ""])}
        return pick.choice(["lookup", "refund", "strict"]), arguments

    run.turn(c0=any_call())
    for number in range(pick.randrange(5, 30)):
        id, error, call = f"e{number}", pick.choice(ERRORS), pick.choice(list(run.steps)[-3:])
        match pick.choice("tttffffffssmrkcx"):
            case "t":
                run.turn(**{f"c{number}-{n}": any_call() for n in range(2)})
            case "s":
                run.attempt_succeeds(call)
            case "r":
                run.add("receipt.checked", call=call, outcome=pick.choice(["applied", "not_applied"]))
            case "k" if errors:
                run.add("error.reclassified", caused_by=pick.choice(errors), category="data")
            case "c":
                run.add("run.cancelled", id=id)
            case "x":
                run.run_fails(pick.choice([None, error]), id=id)
            case "m":
                run.model_fails(id, error)
            case _:
                declared = f"e{pick.randrange(30)}" if pick.random() < 0.15 else None
                run.attempt_fails(call, error, id=id, caused_by=declared)
                errors.append(id)
    return run.send()


def stored(run):
    return list(run.store.events(run.run_id, exact=True))


def erased(events):
    data = RunErasedData(links=links_to_keep(events)).model_dump(mode="json")
    record = {"seq": len(events) + 1, "id": f"erased-{len(events)}", "type": "run.erased", "data": data}
    bare = [
        e if e.type == "run.erased" else e.model_copy(update={"data": {}, "erased": True}) for e in events
    ]
    return [*bare, events[0].model_copy(update=record)]


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    with firstcause.open(str(tmp_path_factory.mktemp("histories") / "store.db")) as store:
        return [stored(any_story(partial(Story, store), seed)) for seed in range(200)]


def test_erasure_keeps_every_role_link_recovery_and_first_cause(histories):
    reasons = set()
    for events in histories:
        before = explain(events).model_dump(exclude=FROM_CONTENT)
        once = erased(events)
        assert explain(once).model_dump(exclude=FROM_CONTENT) == before
        assert explain(erased(once)).model_dump(exclude=FROM_CONTENT) == before
        assert "ORD" not in str(once[-1].data) + explain(once).model_dump_json()
        reasons |= {link["evidence"] for link in once[-1].data["links"]}
    assert reasons >= REASONS.keys() - {"same_refusal"}


def test_every_chain_ends_in_a_root_and_no_lasting_error_repeats_a_recovered_one(histories):
    for causes in map(explain, histories):
        errors = {error.event_id: error for error in causes.errors}
        assert causes.first_cause is None or errors[causes.first_cause].role == "root"
        for error in causes.errors:
            assert errors[error.root].role == "root"
            assert (error.role == "cascade") == bool(error.caused_by) == bool(error.evidence)
            if error.caused_by:
                assert error.root == errors[error.caused_by].root
            if error.link in ("repeat", "bad_value") and not error.recovered:
                assert not errors[error.caused_by].recovered


def test_a_chain_of_three_thousand_errors_has_one_root(given):
    run = given().turn(c=("lookup", {}))
    for number in range(3000):
        run.add("tool.failed", id=f"e{number}", call="c", caused_by=f"e{number - 1}", error=TIMEOUT)
        if number % 400 == 0:
            run.send()
    assert {error.root for error in run.causes().errors} == {"e0"}


def test_events_of_a_newer_release_are_named_and_not_guessed_at(given):
    events = stored(given().fails("a", "lookup", {}, BAD).send())
    unknown = events[-1].model_copy(update={"seq": 90, "id": "x", "type": "future.failed", "data": [1]})
    newer = unknown.model_copy(update={"seq": 91, "id": "y", "type": "tool.failed", "version": 2})
    assert explain([*events, unknown, newer]) == explain(events).model_copy(update={"newer_seqs": [90, 91]})
