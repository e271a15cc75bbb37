"""Drives one of a release's refund examples: `python drive.py pause|finish EXAMPLE`.

It runs on whichever firstcause is installed, on the store in FIRSTCAUSE_DB. Each run has a ledger of its own
in the working directory.
"""

import importlib
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import firstcause

WAYS = ("plain", "langgraph", "openai_agents", "phaseo", "pydantic_ai")
PAUSES = ("waiting", "killed-before-paying", "killed-after-paying")


def work(example, run_id):
    os.environ["LEDGER_FILE"] = f"{run_id}.jsonl"
    with firstcause.open() as store:
        # A scripted model has answers for one run.
        return importlib.reload(example).refund_order(store, run_id)


def approve(run_id):
    with firstcause.open() as store:
        store.decide(run_id, "call_refund", "approve", actor="ops")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def pause(example, run_id, how):
    socket.gethostname = lambda: "host"
    with suppress(firstcause.Paused):
        work(example, run_id)
    if how == "waiting":
        return
    approve(run_id)
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return
    # The first and the last thing that the shop's `refund` does.
    if how == "killed-before-paying":
        example.shop._payments_url = die
    else:
        os.fsync = die
    work(example, run_id)
    sys.exit("the refund was never called")


def finish(example, run_id, how):
    if how == "waiting":
        with suppress(firstcause.Paused):
            sys.exit(f"it went on unapproved: {work(example, run_id)}")
        approve(run_id)
    for _ in range(2):
        print(work(example, run_id))


if __name__ == "__main__":
    action, path = {"pause": pause, "finish": finish}[sys.argv[1]], Path(sys.argv[2])
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem)
    for how in PAUSES:
        action(module, f"{path.stem}-{how}", how)
