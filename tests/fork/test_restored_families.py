"""A family whose runs were restored from exports of different ages, or only in part."""

import json

import pytest

import firstcause
from firstcause import Refused
from tests.support.forking import Till, asks, refund
from tests.support.service import Service


@pytest.fixture
def store(backend, new_db, tmp_path):
    """A run is restored only into its own tenant, and the shared server gives each test another."""
    if backend == "http":
        with Service(str(tmp_path / "served.db")) as service:
            yield service.open()
    else:
        with firstcause.open(new_db()) as opened:
            yield opened


@pytest.fixture
def original(sqlite_store):
    return sqlite_store


@pytest.fixture
def till(original):
    return Till(original, delegate={"effect": "read"})


def exported(store, run_id):
    return list(store.export(run_id))


def delegated(till, original):
    """Runs r, whose child pays. Returns the child's id."""
    till.below = [[refund()]]
    till.start(asks("delegate", task="Pay."), message="I am a zebra.")
    return next(iter(original.runs(parent_id="r"))).run_id


@pytest.fixture
def exports(till, original):
    """Each run as it was before the next fork: r, its child, the fork f and then g, a second fork of r."""
    child = delegated(till, original)
    found = {"r": exported(original, "r"), "child": exported(original, child)}
    for name, text in (("f", "One."), ("g", "Two.")):
        original.fork("r", 0, name)
        if (waiting := till.resume(name, asks("mail", text=text))) != "done":
            till.approve(name, waiting)
            till.resume(name)
        found[name] = exported(original, name)
    return found


@pytest.mark.parametrize("order", ["r child f g", "g f child r", "g r child", "child g f r"])
def test_runs_that_are_older_than_their_fork_take_no_work_and_are_erased_with_it(store, exports, order):
    restored = [store.restore(exports[name]).run_id for name in order.split()]
    for run_id in set(restored) - {"g"}:
        with pytest.raises(Refused, match="not_resumable"):
            store.resume(run_id, message="Again.")
        with pytest.raises(Refused, match="has taken its place"):
            store.adopt(run_id, reason="moved")
    store.rebuild()
    assert store.verify().ok
    assert [run.run_id for run in store.runs() if not run.needs_adoption] == ["g"]

    store.fork("r", 0, "h")
    till = Till(store)
    assert (till.resume("h", refund(), asks("mail", text="Two.")), till.made) == ("done", [])
    assert {run.run_id for run in store.erase("r", reason="asked").erased} == {*restored, "h"}
    assert "zebra" not in "".join(store.export())


def test_a_newer_export_closes_such_a_run(store, original, exports):
    store.restore(exports["f"])
    assert store.restore(exports["r"]).needs_adoption
    assert not store.restore(exported(original, "r")).needs_adoption
    assert (store.run("r").forked_to, store.verify().ok) == ("f", True)


def test_a_run_is_not_forked_without_its_children_even_after_a_second_move(store, original, till, tmp_path):
    child = delegated(till, original)
    with firstcause.open(tmp_path / "between.db") as between:
        between.restore(exported(original, "r"))
        store.restore(exported(between, "r"))
    with pytest.raises(Refused, match=f"without its child run {child}"):
        store.fork("r", 0, "f")
    store.restore(exported(original, child))
    store.fork("r", 0, "f")
    again = Till(store)
    assert (again.resume("f", refund()), again.made) == ("done", [])


def test_a_run_is_not_adopted_while_it_could_start_a_missing_child_again(store, original):
    till = Till(original, mail={"needs_approval": True})
    till.below = [[refund(), asks("mail", text="Paid.")]]
    till.start(asks("delegate", task="Pay."))
    [child] = original.runs(parent_id="r")
    store.restore(exported(original, "r"))
    with pytest.raises(Refused, match="without its child run"):
        store.adopt("r", reason="moved")
    store.restore(exported(original, child.run_id))
    assert not store.adopt("r", reason="moved").needs_adoption


def test_an_admin_vouches_for_the_children_of_an_export_that_names_none(store, original, till):
    till.start(refund())
    first, *others = map(json.loads, exported(original, "r"))
    del first["children"]
    store.restore([json.dumps(line) for line in (first, *others)])
    with pytest.raises(Refused, match="does not name its child runs"):
        store.fork("r", 0, "f")
    store.adopt("r", reason="it has none")
    assert (store.fork("r", 0, "f").run_id, store.verify().ok) == ("f", True)


def test_a_fork_is_not_restored_beside_another_that_took_the_same_runs_place(store, original, till):
    """An erasure of the source would reach only one of the two, and neither knows the other's writes."""
    till.start(refund())
    store.restore(exported(original, "r"))
    store.fork("r", 0, "here")
    original.fork("r", 0, "there")
    with pytest.raises(Refused, match="id_conflict.*its fork here"):
        store.restore(exported(original, "there"))
    assert {run.run_id for run in store.runs()} == {"r", "here"}
