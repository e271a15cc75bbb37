import itertools
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import firstcause
from tests.support.citus import DistributedStores, workers_of
from tests.support.postgres import Postgres, PostgresNotInstalled, scratch_database
from tests.support.programs import missing

# Set on import, before any framework reads them, and inherited by every process that a test starts.
NO_TELEMETRY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DBOS__CLOUD": "false",
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PHASEO_DEVTOOLS": "false",
}
CALLERS_SETTINGS = ("FIRSTCAUSE_", "DBOS_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_", "PHASEO_")

for name in list(os.environ):
    if name.startswith(CALLERS_SETTINGS) and not name.startswith("FIRSTCAUSE_TEST_"):
        del os.environ[name]
os.environ.update(NO_TELEMETRY)
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        missing("needs the real data in ../shared, which is not part of the repository")
    return folder


@pytest.fixture(scope="session")
def postgres_url():
    """The server on which tests create their databases. No test writes to this URL's own database."""
    if url := os.environ.get("FIRSTCAUSE_TEST_DB"):
        yield url
        return
    try:
        server = Postgres()
    except PostgresNotInstalled as error:
        missing(f"{error}, and FIRSTCAUSE_TEST_DB is not set")
    with server:
        yield server.url


@pytest.fixture
def own_postgres():
    """A server of this test's own, to stop, kill and restart."""
    try:
        server = Postgres(durable=True)
    except PostgresNotInstalled as error:
        missing(str(error))
    with server:
        yield server


@pytest.fixture(scope="session")
def distributed_stores(postgres_url):
    """None, unless the server is the coordinator of a Citus cluster."""
    with DistributedStores(postgres_url) as stores:
        yield stores if workers_of(postgres_url) else None


@pytest.fixture
def new_postgres_db(postgres_url, distributed_stores, request):
    plain = distributed_stores is None or request.node.get_closest_marker("undistributed")
    with ExitStack() as databases:
        yield lambda: databases.enter_context(
            scratch_database(postgres_url) if plain else distributed_stores.new()
        )


@pytest.fixture
def postgres_db(new_postgres_db):
    """The URL of an empty PostgreSQL store."""
    return new_postgres_db()


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def new_db(backend, request, tmp_path):
    """Each call gives the target of another empty store, on the same backend as `db`."""
    if backend == "postgres":
        return request.getfixturevalue("new_postgres_db")
    numbers = itertools.count(1)
    return lambda: str(tmp_path / f"store-{next(numbers)}.db")


@pytest.fixture
def db(new_db):
    """The path or URL of an empty store. The test runs once on SQLite and once on PostgreSQL."""
    return new_db()


@pytest.fixture
def store(db):
    with firstcause.open(db) as opened:
        yield opened


@pytest.fixture
def sqlite_store(tmp_path):
    with firstcause.open(str(tmp_path / "sqlite-store.db")) as opened:
        yield opened
