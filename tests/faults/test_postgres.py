"""Each fault strikes under load. `Load` then checks that nothing is lost or doubled, and verifies."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

import firstcause
from tests.faults.load import Load, wait_for
from tests.support.forking import race_over_a_family
from tests.support.postgres import Postgres, free_port, unprivileged
from tests.support.programs import require_program
from tests.support.spending import observed, reply, requests_by
from tests.support.story import called, event, run_started, said, started

OURS = "FROM pg_stat_activity WHERE application_name = 'firstcause' AND datname = current_database()"


def test_a_server_that_is_killed_and_restarted(own_postgres):
    with firstcause.open(own_postgres.url) as store, Load([store]) as load:
        for _ in range(2):
            own_postgres.kill()
            load.errors.clear()
            load.is_told("is unavailable")
            own_postgres.start()
            load.goes_on()


def test_connections_that_are_cut(postgres_db):
    with (
        firstcause.open(postgres_db) as store,
        Load([store]) as load,
        psycopg.connect(postgres_db, autocommit=True) as admin,
    ):
        for _ in range(10):
            assert admin.execute(f"SELECT pg_terminate_backend(pid) {OURS}").fetchall()
            load.goes_on()


def test_a_server_whose_default_is_not_durable_still_waits_for_its_disk():
    lazy = {"synchronous_commit": "off", "wal_writer_delay": "10s"}
    with Postgres(durable=True, settings=lazy) as server, firstcause.open(server.url) as store:
        acknowledged = store.append("run", [run_started(), called("refund")]) + store.append(
            "run", [started()]
        )
        server.kill()
        server.start()
        assert list(store.events("run")) == acknowledged


def test_a_server_that_has_gone_read_only(postgres_db):
    with (
        firstcause.open(postgres_db) as store,
        Load([store]) as load,
        psycopg.connect(postgres_db, autocommit=True) as admin,
    ):
        name = admin.info.dbname
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        admin.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
        load.is_told("read-only")
        admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")


@pytest.fixture
def pooled(own_postgres):
    """The URL of a PgBouncer in transaction mode, with fewer server connections than it has clients."""
    port, folder = free_port(), Path(own_postgres.folder)
    (folder / "users").write_text('"postgres" ""\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={own_postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {folder}/users\npool_mode = transaction\ndefault_pool_size = 3\n"
        "server_round_robin = 1\nserver_reset_query_always = 1\n"
    )
    command = [require_program("pgbouncer"), folder / "pgbouncer.ini"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **unprivileged()) as pooler:
        url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        wait_for(lambda: psycopg.pq.PGconn.ping(url.encode()) == psycopg.pq.Ping.OK)
        yield url
        pooler.kill()


def test_a_transaction_pooler(pooled):
    with firstcause.open(pooled) as first, firstcause.open(pooled) as second:
        with Load([first, second]) as load:
            for _ in range(5):
                load.goes_on()
                with first.resume("shared", take_over=True) as run:
                    assert second.state("shared").epoch == run.epoch
        assert load.errors == []
        assert len(list(second.tail(follow=False))) == len(list(first.events()))


def test_behind_a_pooler_readers_keep_the_index_of_causes_together(pooled):
    def fail_and_count(number):
        store.append(f"run-{number}", [run_started(), event("run.failed")])
        return store.first_causes()[0].runs

    with firstcause.open(pooled) as store, ThreadPoolExecutor(4) as pool:
        assert max(pool.map(fail_and_count, range(12))) == 12
        assert store.verify().ok


def test_behind_a_pooler_each_search_sees_what_was_stored_before_it(pooled):
    def say_and_find(number):
        store.append(f"run-{number}", [run_started(), said(f"Order A-{number}")])
        return [hit.run_id for hit in store.search(f"a-{number}")]

    with firstcause.open(pooled) as store, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(say_and_find, range(12))) == [[f"run-{number}"] for number in range(12)]
        assert len(list(store.search("order"))) == 12 and store.verify().ok


def test_behind_a_pooler_usage_is_counted_once_while_runs_are_erased(pooled):
    def spend_and_count(number):
        store.append(f"run-{number}", [observed(labels={"odd": number % 2}), reply()])
        store.usage()
        if number % 2:
            store.erase(f"run-{number}", reason="asked")

    with firstcause.open(pooled) as store, ThreadPoolExecutor(3) as pool:
        list(pool.map(spend_and_count, range(12)))
        assert requests_by(store, "label:odd") == {"0": 6, None: 6}
        assert store.verify().ok


def test_behind_a_pooler_an_append_still_needs_no_lock(pooled, monkeypatch):
    with firstcause.open(pooled) as store:
        store.append("run", run_started())
        monkeypatch.setattr(store.writer, "locked", lambda *_, **__: pytest.fail("the one round trip failed"))
        assert [store.append("run", said())[0].seq for _ in range(3)] == [2, 3, 4]


def test_behind_a_pooler_racing_forks_leave_one_run_open_and_pay_nothing_twice(pooled):
    with firstcause.open(pooled) as store:
        assert race_over_a_family(store) == ([("A", 5), ("B", 5)], 1)
