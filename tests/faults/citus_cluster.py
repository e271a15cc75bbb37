"""Needs the Citus extension, so it runs only when named: make test ARGS=tests/faults/citus_cluster.py"""

import re
from contextlib import ExitStack

import psycopg
import pytest

import firstcause
from firstcause.eventstore import citus
from tests.faults.load import Load
from tests.support import cli
from tests.support.citus import Cluster, sql
from tests.support.forking import race_over_a_family
from tests.support.service import serving
from tests.support.statistics import erasable_values, fill, first_format, sampled
from tests.support.story import called, run_started, said, started, succeeded

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def cluster():
    with Cluster(durable=True) as cluster:
        firstcause.open(cluster.url).close()
        yield cluster


def distribute(cluster):
    return cli.run("distribute", "--shards", "6", "--json", "--db", cluster.url).values


def test_a_store_in_use_is_distributed_and_then_each_run_touches_one_shard(cluster):
    with firstcause.open(cluster.url) as store, Load([store]):
        assert distribute(cluster) == [{"shards": 6, "workers": 2, "changed": True}]
    assert distribute(cluster) == [{"shards": 6, "workers": 2, "changed": False}]
    assert sql(cluster.url, "SELECT pg_relation_size('firstcause.bodies')") == [(0,)]
    of_runs = "information_schema.columns WHERE table_schema = 'firstcause' AND column_name = 'run_id'"
    spread = "SELECT logicalrelid FROM pg_dist_partition"
    assert (
        sql(
            cluster.url,
            f"SELECT 1 FROM {of_runs} AND ('firstcause.' || table_name)::regclass NOT IN ({spread})",
        )
        == []
    )
    for statement in ("UPDATE firstcause.events SET step = 1", "TRUNCATE firstcause.events"):
        with pytest.raises(psycopg.Error, match="append-only"):
            sql(cluster.url, statement)

    sql(cluster.url, "ALTER DATABASE postgres SET citus.log_remote_commands = on")
    sql(cluster.url, "ALTER DATABASE postgres SET log_min_messages = notice")
    before = cluster.coordinator.log.stat().st_size
    with firstcause.open(cluster.url) as store:
        store.append("one", [run_started(labels={"a": 1}), called("refund"), *(said() for _ in range(40))])
        with store.resume("one") as run:
            for event in (started(), succeeded(), called("refund", "c2")):
                run.append(event)
        store.state("one"), store.causes("one"), store.transcript("one"), list(store.events("one", step=0))
    touched = re.findall(rb"firstcause\.[a-z_]+_(\d{6})", cluster.coordinator.log.read_bytes()[before:])
    ranges = "SELECT DISTINCT shardminvalue FROM pg_dist_shard WHERE shardid = ANY(%s)"
    assert len(sql(cluster.url, ranges, sorted(set(map(int, touched))))) == 1


def test_two_servers_go_on_while_a_worker_is_killed_and_another_is_added(cluster, tmp_path):
    distribute(cluster)
    token = cli.run("token", "create", "--role", "admin", "--db", cluster.url).out.strip()
    with ExitStack() as stack:
        urls = [stack.enter_context(serving(cluster.url, tmp_path / f"{name}.log")).url for name in "ab"]
        stores = [stack.enter_context(firstcause.open(url, token=token)) for url in urls]
        with Load(stores, writers=8) as load:
            cluster.workers[0].kill()
            load.is_told("unavailable")
            cluster.workers[0].start()
            # Citus does this by itself within a minute.
            sql(cluster.url, "SELECT recover_prepared_transactions()")
            load.goes_on()
            cluster.add_worker()
            sql(cluster.url, "SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count')")
            placed = "SELECT count(*) FROM citus_shards WHERE table_name = 'firstcause.events'::regclass"
            assert sql(cluster.url, f"{placed} GROUP BY nodeport") == [(2,), (2,), (2,)]
        assert len(list(stores[0].tail(follow=False))) == len(list(stores[1].events()))


@pytest.mark.parametrize("distributed_first", [True, False])
def test_no_node_samples_what_an_erasure_removes(distributed_first):
    with Cluster() as cluster:

        def samples():
            return " ".join(sampled(node.url) for node in (cluster.coordinator, *cluster.workers))

        with first_format(cluster.url) as store:
            fill(store)
            sql(cluster.url, "ANALYZE")
            if distributed_first:
                citus.distribute(store.database, 4)
                sql(cluster.url, "ANALYZE")
            removed = erasable_values(store, keep="customer-run-0")
        assert any(value in samples() for value in removed)

        assert cli.run("migrate", "--db", cluster.url).status == 0
        distribute(cluster)
        left = samples()
        assert [value for value in removed if value in left] == []

        cluster.add_worker()
        sql(cluster.url, "SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count')")
        with firstcause.open(cluster.url, tenant="later") as store:
            fill(store)
            sql(cluster.url, "ANALYZE")
            removed = erasable_values(store)
            assert store.verify().ok
        left = samples()
        assert "customer-run-" in sampled(cluster.workers[-1].url)
        assert [value for value in removed if value in left] == []


def test_across_shards_racing_forks_leave_one_run_open_and_pay_nothing_twice(cluster):
    distribute(cluster)
    with firstcause.open(cluster.url) as store:
        assert race_over_a_family(store) == ([("A", 5), ("B", 5)], 1)
