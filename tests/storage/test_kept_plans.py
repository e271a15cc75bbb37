import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import firstcause
from firstcause.eventstore.postgres_session import PLAN_FOR_GROWTH, Statement
from firstcause.recorder.store import Claim
from tests.faults.load import wait_for
from tests.support.story import run_started, said


def test_a_direct_connection_keeps_its_plans_and_survives_losing_them(postgres_db):
    with firstcause.open(postgres_db) as store:
        store.append("run", run_started())
        store.append("run", said())
        session = store.database._held
        kept = [text for (text,) in session.execute("SELECT statement FROM pg_prepared_statements")]
        assert all(
            any(f"firstcause.{table} " in text for text in kept) for table in ("runs", "events", "bodies")
        )
        session.execute("DEALLOCATE ALL")
        assert [store.append("run", said())[0].seq for _ in range(4)] == [3, 4, 5, 6]
        assert store.verify().problems == []


@pytest.mark.undistributed
def test_a_plan_that_is_made_for_one_run_still_goes_straight_to_its_row(postgres_db):
    with firstcause.open(postgres_db) as store:
        store.append("run", run_started())
        store.append("run", said())
        plan = kept_plan(store.database._held, "UPDATE firstcause.runs")
        assert "run_id =" in re.search("Index Cond: .*", plan)[0]


def kept_plan(session, words):
    session.execute("ANALYZE; SET plan_cache_mode = force_generic_plan")
    [(text, name)] = [each for each in session._plan_names.items() if words in each[0]]
    explain = Statement(f"EXPLAIN EXECUTE {name}({', '.join(['NULL'] * text.count('%s'))})")
    result = session.send([*PLAN_FOR_GROWTH, explain], keep_plans=False)[-1]
    return "\n".join(result.get_value(row, 0).decode() for row in range(result.ntuples))


def pooled_session(store):
    with store.database.reading() as connection:
        return connection.connection.driver_connection


@pytest.mark.parametrize("looks_first", [False, True])
def test_messages_and_workers_survive_the_loss_of_their_plans(postgres_db, looks_first):
    with firstcause.open(postgres_db) as store:
        store.send("first", "Hello", agent="shop")
        store.ready_runs(["shop"])
        assert pooled_session(store).execute("SELECT 1 FROM pg_prepared_statements").fetchone()
        pooled_session(store).execute("DEALLOCATE ALL")
        if looks_first:
            assert len(store.ready_runs(["shop"])) == 1
        assert store.send("second", "Hello", agent="shop").seq == 2
        assert [ready.run_id for ready in store.ready_runs(["shop"])] == ["first", "second"]


@pytest.mark.undistributed
def test_ctrl_c_while_a_new_plan_waits_for_a_lock_does_not_fail_the_next_call(postgres_db):
    with firstcause.open(postgres_db) as other:
        other.append("run", run_started())
    with (
        firstcause.open(postgres_db) as store,
        psycopg.connect(postgres_db) as holder,
        ThreadPoolExecutor(1) as user,
    ):
        holder.execute("SELECT 1 FROM firstcause.runs FOR UPDATE")
        blocked = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"

        def interrupt():
            wait_for(lambda: holder.execute(blocked).fetchone(), 15)
            os.kill(os.getpid(), signal.SIGINT)

        user.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            store.send("run", "Hello")
        holder.rollback()
        assert store.send("run", "Hello again").seq == 2


@pytest.mark.undistributed
@pytest.mark.parametrize(
    ("statement", "indexed_by"),
    [("FOR UPDATE", "run_id ="), ("ORDER BY firstcause.runs.ready_at", "ready_at <="), ("JOIN", "run_id =")],
)
def test_the_plans_of_a_claim_in_a_small_store_suit_a_large_one(postgres_db, statement, indexed_by):
    with firstcause.open(postgres_db) as store:
        store.send("run", "Hello", agent="shop")
        store.ready_runs(["shop"])
        store.claim("run", Claim())
        plan = kept_plan(pooled_session(store), statement)
        conditions = re.findall("Index Cond: .*", plan)
        assert len(conditions) == plan.count(" Scan ") > 0, plan
        assert all(indexed_by in condition for condition in conditions), plan
