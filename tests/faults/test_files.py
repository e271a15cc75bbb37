"""Faults of a SQLite store's file. Each strikes under load, in a process of its own."""

import os
import subprocess
import sys

from tests.support.programs import require_program

START = """
import os, resource, sys, firstcause
from tests.faults.load import Load
path = sys.argv[1]
"""

FULL = """
with firstcause.open(path) as store, Load([store]) as load:
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path + "-wal"), before[1]))
    load.is_told("disk")
    assert store.state("shared").seq > 1
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
"""

READ_ONLY = """
with firstcause.open(path) as store, Load([store]) as load:
    os.chmod(path, 0o400)
    # A connection that is open keeps its right to write. A fork makes the store connect anew.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    load.is_told("readonly")
    with firstcause.open(path) as reader:
        assert reader.verify().ok
    os.chmod(path, 0o600)
"""


def run(scenario, tmp_path, *prefix):
    subprocess.run(
        [*prefix, sys.executable, "-c", START + scenario, tmp_path / "runs.db"], check=True, timeout=240
    )


def test_a_file_that_cannot_grow(tmp_path):
    run(FULL, tmp_path)


def test_a_read_only_file(tmp_path):
    # Root ignores a file's mode unless it gives up that right.
    as_owner = [require_program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    run(READ_ONLY, tmp_path, *as_owner)
