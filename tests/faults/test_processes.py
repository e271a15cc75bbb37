"""Faults of the writing process. Each strikes under load, as in test_postgres.py."""

import os
import signal
import subprocess
import sys

import pytest

import firstcause
from firstcause.eventstore import sqlite
from tests.faults.load import Load

FREEZES = """
import os, signal, sys, firstcause
from firstcause.projections.drafts import draft_all
store = firstcause.open(sys.argv[1])
try:
    with store.writer.locked(store.author, "w0") as locked:
        locked.change.append(draft_all({"id": "frozen", "type": "x.frozen"}))
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
except firstcause.Unavailable:
    store.append("w0", {"id": "frozen", "type": "x.frozen"})
"""


@pytest.fixture
def freeze_a_writer(db):
    frozen = []

    def freeze():
        frozen.append(subprocess.Popen([sys.executable, "-c", FREEZES, db], stdout=subprocess.PIPE))
        os.waitid(os.P_PID, frozen[0].pid, os.WSTOPPED)
        return frozen[0]

    yield freeze
    for process in frozen:
        process.kill()
        process.communicate()


def test_a_writer_that_freezes_while_it_holds_a_runs_lock(db, freeze_a_writer, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_S", 0.5)
    with firstcause.open(db) as store:
        with Load([store]) as load:
            writer = freeze_a_writer()
            assert store.state("w0").status == "running"
            if "://" in db:
                load.goes_on()  # the server ends the frozen transaction
            else:
                load.errors.clear()
                load.is_told("locked")
            writer.send_signal(signal.SIGCONT)
            assert writer.wait() == 0
        assert len(list(store.events("w0", type="x.frozen"))) == 1


FORKS = """
import os, sys, threading, firstcause
from tests.faults.load import Load

store = firstcause.open(sys.argv[1])
reading = threading.Event()
def read():
    while not reading.is_set():
        store.state("shared")

may_go, go = os.pipe()
children = []
with Load([store]) as load:
    (reader := threading.Thread(target=read)).start()
    for number in range(4):
        if (child := os.fork()) == 0:
            with Load([store], 2, f"child{number}_") as own:
                own.goes_on()
            os.read(may_go, 1)
            store.append("shared", {"type": "x.last", "data": number})
            os._exit(0)
        children.append(child)
        load.goes_on()
    reading.set()
    reader.join()
assert load.errors == []
# A SQLite connection that believes itself the last deletes the WAL.
store.close()
os.write(go, b"1234")
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
"""


def test_a_process_that_forks_after_opening_the_store(db):
    subprocess.run([sys.executable, "-c", FORKS, db], check=True, timeout=240)
    with firstcause.open(db) as store:
        assert sorted(event.data for event in store.events("shared", type="x.last")) == [0, 1, 2, 3]
        assert store.verify().ok
