"""A primary and its streaming standby, both real, behind one URL."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import firstcause
from tests.faults.load import Load, wait_for
from tests.support.postgres import Postgres
from tests.support.story import refusal, run_started, said


@pytest.fixture
def primary(own_postgres):
    firstcause.open(own_postgres.url).close()
    return own_postgres


@pytest.fixture
def standby(primary):
    with Postgres(standby_of=primary) as server:
        yield server


@pytest.fixture
def both(primary, standby):
    return f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"


def ask(server, statement):
    with psycopg.connect(server.url, autocommit=True) as admin:
        result = admin.execute(statement)
        return result.fetchall() if result.description else None


def make_synchronous(primary):
    ask(primary, "ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.restart()
    wait_for(lambda: ask(primary, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])


def test_writers_find_the_primary_and_lose_nothing_in_a_synchronous_failover(primary, standby, both):
    make_synchronous(primary)
    with firstcause.open(both) as store, Load([store]) as load:
        primary.kill()
        load.is_told(f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres is unavailable")
        standby.promote()
        load.goes_on()


def test_a_standby_can_be_read_when_it_is_named_alone_or_asked_for(standby, both, monkeypatch):
    def is_on_standby(url):
        with firstcause.open(url) as store, store.database.reading() as connection:
            return connection.exec_driver_sql("SELECT pg_is_in_recovery()").scalar()

    assert is_on_standby(standby.url) and is_on_standby(f"{both}?target_session_attrs=standby")
    assert not is_on_standby(both)
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "standby")
    assert is_on_standby(both)


def test_no_append_is_acknowledged_to_a_run_that_an_asynchronous_failover_lost(primary, standby, both):
    with firstcause.open(both) as store:
        store.append("cut", run_started())
        wait_for(lambda: ask(standby, "SELECT run_id FROM firstcause.runs"))
        standby.stop()
        store.append("cut", said("lost"))
        store.append("lost", run_started())
        seal = store.seal()
        primary.kill()
        standby.start()
        standby.promote()
        assert store.append("cut", said("kept"))[0].seq == 2
        assert refusal(store.append, "lost", said()).code == "not_found"
        assert store.verify().ok
        assert [problem.run_id for problem in store.verify(seal).problems] == ["cut", "lost"]


@pytest.mark.parametrize("ending", ["pg_cancel_backend", "pg_terminate_backend"])
def test_a_commit_that_the_synchronous_standby_lacks_is_never_acknowledged(primary, standby, both, ending):
    make_synchronous(primary)
    note = {"id": "note", "type": "x.note"}
    with firstcause.open(both) as store, ThreadPoolExecutor(1) as thread:
        store.append("run", run_started())
        standby.stop()
        for _ in range(2):  # the resend finds the event on the primary
            sent = thread.submit(store.append, "run", note)
            while not sent.done():
                ask(primary, f"SELECT {ending}(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            assert isinstance(sent.exception(), firstcause.Unavailable)
        standby.start()
        assert store.append("run", note)[0].seq == 2
