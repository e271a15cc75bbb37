"""Find the programs that tests run. A missing one, or missing data, skips the test, but in CI fails it."""

import os
import shutil
from typing import NoReturn

import pytest

REQUIRE_PROGRAMS = "FIRSTCAUSE_TEST_REQUIRE_PROGRAMS"


def missing(reason: str) -> NoReturn:
    if os.environ.get(REQUIRE_PROGRAMS):
        pytest.fail(f"{reason} ({REQUIRE_PROGRAMS} is set, so this may not be skipped)", pytrace=False)
    pytest.skip(reason)


def require_program(*names: str) -> str:
    """The path of the first of these programs that is installed."""
    # Debian installs PgBouncer in /usr/sbin, which is on root's PATH alone.
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    missing(f"{names[0]} is not installed")
