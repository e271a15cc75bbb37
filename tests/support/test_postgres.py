import psycopg
import pytest

from tests.support.postgres import scratch_database
from tests.support.programs import REQUIRE_PROGRAMS, require_program


def test_a_killed_server_drops_its_connections_and_recovers_what_was_committed(own_postgres):
    with psycopg.connect(own_postgres.url, autocommit=True) as connection:
        connection.execute("CREATE TABLE kept AS SELECT 7")
        own_postgres.kill()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
    own_postgres.start()
    assert "automatic recovery in progress" in own_postgres.log.read_text()
    own_postgres.restart()
    with psycopg.connect(own_postgres.url) as connection:
        assert connection.execute("SELECT * FROM kept").fetchall() == [(7,)]


@pytest.mark.undistributed
@pytest.mark.parametrize("as_parameter", [False, True])
def test_a_store_in_the_database_that_names_the_test_server_is_left_alone(postgres_db, as_parameter):
    with psycopg.connect(postgres_db, autocommit=True) as real:
        real.execute("CREATE SCHEMA firstcause")
        parameter = f"{'&' if '?' in postgres_db else '?'}dbname={real.info.dbname}" if as_parameter else ""
        schemas = "SELECT count(*) FROM pg_namespace WHERE nspname = 'firstcause'"
        with scratch_database(postgres_db + parameter) as url, psycopg.connect(url) as scratch:
            assert scratch.execute(schemas).fetchone() == (0,)
        assert real.execute(schemas).fetchone() == (1,)


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_program_skips_the_test_but_fails_it_in_ci(monkeypatch, required, outcome):
    monkeypatch.setenv(REQUIRE_PROGRAMS, required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="not installed") as raised:
        require_program("firstcause-no-such-program")
    assert raised.type is outcome.Exception
