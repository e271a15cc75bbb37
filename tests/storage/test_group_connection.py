import pytest

import firstcause
from tests.support.story import run_started, said


def test_a_direct_connection_keeps_its_plans_and_survives_losing_them(postgres_db):
    with firstcause.open(postgres_db) as store:
        store.append("run", run_started())
        store.append("run", said())
        session = store.database._held.connection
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
        session = store.database._held.connection
        session.execute(
            "ANALYZE firstcause.runs; SET enable_seqscan = off; SET plan_cache_mode = force_generic_plan"
        )
        [(name, count)] = session.execute(
            "SELECT name, cardinality(parameter_types) FROM pg_prepared_statements "
            "WHERE statement ~ 'UPDATE firstcause.runs'"
        )
        plan = session.execute(
            f"EXPLAIN (FORMAT JSON) EXECUTE {name}({', '.join(['NULL'] * count)})"
        ).fetchone()
        [scan] = plan[0][0]["Plan"]["Plans"][0]["Plans"]
        assert "run_id =" in scan["Index Cond"]
