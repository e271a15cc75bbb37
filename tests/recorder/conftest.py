import pytest

import firstcause
from tests.support.agents import ThroughAsyncio, whole
from tests.support.remote import shared_service  # noqa: F401


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def quick(path):
    """A SQLite store whose retries do not wait."""
    with firstcause.open(path, policy=firstcause.Policy(backoff_s=0.0)) as opened:
        yield opened


DRIVERS = {
    "sync": lambda run: run,
    "async": ThroughAsyncio,
    "run.loop": whole,
    "async run.loop": lambda run: ThroughAsyncio(whole(run)),
}


@pytest.fixture(params=DRIVERS)
def driven(request):
    return DRIVERS[request.param]


@pytest.fixture
def take(quick, driven):
    """Starts or resumes the run "r" with these tools, once with each driver."""
    return lambda *tools, **more: driven(quick.start_or_resume("r", tools=tools, message="Pay.", **more))
