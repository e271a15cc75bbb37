"""Where a trial keeps its store."""

import os
from contextlib import ExitStack, contextmanager

from tests.support.postgres import Postgres, scratch_database

DATABASES = ("sqlite", "postgres")


@contextmanager
def empty_store(database, folder):
    """A file in `folder`, or a scratch database on the server in FIRSTCAUSE_TEST_DB or on a new one."""
    if database == "sqlite":
        yield folder / "runs.db"
        return
    with ExitStack() as stack:
        server = os.environ.get("FIRSTCAUSE_TEST_DB") or stack.enter_context(Postgres()).url
        yield stack.enter_context(scratch_database(server))
