from contextlib import ExitStack

import pytest

from firstcause.api.notices import Notifier
from tests.notices.receivers import SECRET, Hook
from tests.support.remote import backend, db, shared_service  # noqa: F401


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("FIRSTCAUSE_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def new_hook():
    with ExitStack() as hooks:
        yield lambda: hooks.enter_context(Hook())


@pytest.fixture
def hook(new_hook):
    return new_hook()


@pytest.fixture
def news(store, hook):
    """Each call starts a new notifier on the same checkpoint, and gives the notices that it delivered."""

    def since_last_time(**options):
        before = len(hook.accepted)
        [report] = Notifier(store, hook.url, interval_s=0.01, **options).run(once=True)
        assert (report.problem, report.delivered) == (None, len(hook.accepted) - before)
        return hook.notices[before:]

    return since_last_time
