"""Every transaction locks a run before the runs above it, so none in a family can deadlock."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import firstcause
from tests.support.forking import Till, refund

LOCK = "SELECT 1 FROM firstcause.runs WHERE run_id = %s FOR UPDATE NOWAIT"
WAITERS = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"

pytestmark = pytest.mark.undistributed  # a coordinator's pg_locks lacks the waits on its workers


@pytest.fixture
def store(postgres_db):
    with firstcause.open(postgres_db) as opened:
        yield opened


def start_below(store, parent_id, run_id):
    parent = {"run_id": parent_id, "step": 0, "tool_call_id": "c"}
    store.append(run_id, [{"type": "run.started", "data": {"parent": parent}}])


def while_locking_upwards(url, lower, upper, act):
    """Takes the upper run once `act` waits for the lower, which fails if `act` has taken it first."""
    with ThreadPoolExecutor(1) as threads:
        with psycopg.connect(url) as rival:
            rival.execute(LOCK, [lower])
            acting = threads.submit(act)
            while not rival.execute(WAITERS).fetchone():
                assert not acting.done()
                time.sleep(0.01)
            rival.execute(LOCK, [upper])
        return acting.result()


def test_a_change_deep_below_a_fork_locks_the_runs_between_before_the_fork(store, postgres_db):
    Till(store).start(refund())
    store.fork("r", 0, "f")
    start_below(store, "f", "middle")
    start_below(store, "middle", "low")
    batch = [
        {"type": "message.added", "data": {"role": "user", "content": "Mail me."}},
        {"type": "tool.started", "tool_call_id": "m", "data": {"name": "mail", "arguments": {}}},
    ]
    with firstcause.open(postgres_db) as other:
        assert len(while_locking_upwards(postgres_db, "middle", "f", lambda: other.append("low", batch))) == 2


def test_a_fork_locks_a_child_before_its_parent_although_the_child_was_stored_first(store, postgres_db):
    Till(store).start(refund())
    start_below(store, "middle", "low")
    start_below(store, "r", "middle")
    assert while_locking_upwards(postgres_db, "low", "middle", lambda: store.fork("r", 0, "f")).run_id == "f"


def test_an_erasure_holds_no_run_while_it_waits_for_another(store, postgres_db):
    """It takes a fork before its source, which is against the order of locks."""
    Till(store).start(refund())
    store.fork("r", 0, "f")
    store.cancel("f")
    result = while_locking_upwards(postgres_db, "r", "f", lambda: store.erase("r", reason="asked"))
    assert [run.run_id for run in result.erased] == ["r", "f"] and store.verify().ok
