"""Runs each job in a real process, forked from one that has already imported the framework."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

import firstcause
from tests.integrations.drivers import Job
from tests.integrations.world import PATIENCE_S, World, call, calls, says

POLICY = {"backoff_s": 0.01, "max_backoff_s": 0.02}


@dataclass
class Outcome:
    """How a job ended: `completed`, `paused`, `refused`, `raised` or `killed`."""

    ending: str
    text: str | None = None
    code: str | None = None
    calls: list = field(default_factory=list)
    trace: str | None = None

    def __repr__(self):
        return self.trace or f"{self.ending}: {self.text}"


class Workers:
    def __init__(self, framework):
        self.framework = framework
        self._warm = subprocess.Popen(
            [sys.executable, "-m", __name__, framework],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.cannot = json.loads(self._warm.stdout.readline())
        self._numbers = count()

    def start(self, world, target, token, job):
        report = Path(world.folder, f"outcome-{next(self._numbers)}")
        order = [asdict(world), target, token, asdict(job), str(report)]
        print(json.dumps(order), file=self._warm.stdin, flush=True)
        return Worker(int(self._warm.stdout.readline()), report)

    def close(self):
        self._warm.communicate()


@dataclass
class Worker:
    pid: int
    report: Path

    @property
    def has_ended(self):
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        return False

    def outcome(self):
        give_up_at = time.monotonic() + PATIENCE_S
        while not self.has_ended:
            if time.monotonic() > give_up_at:
                os.kill(self.pid, signal.SIGKILL)
                raise TimeoutError("the worker hangs")
            time.sleep(0.005)
        return Outcome(**json.loads(self.report.read_text())) if self.report.exists() else Outcome("killed")


def _outcome_of(driver, world, target, token, job):
    policy = firstcause.Policy(**POLICY)
    try:
        with firstcause.open(target, token=token, policy=policy) as store:
            job.approver = job.approver and firstcause.open(target, token=job.approver)
            return Outcome("completed", driver.work(world, store, job))
    except firstcause.Paused as paused:
        return Outcome("paused", str(paused), calls=[call.tool_call_id for call in paused.calls])
    except firstcause.Refused as refusal:
        return Outcome("refused", refusal.detail, refusal.code, trace=traceback.format_exc())
    except BaseException as error:
        return Outcome("raised", str(error), type(error).__name__, trace=traceback.format_exc())


def _warm_up(driver):
    """Most of a first run's time goes on lazy imports and on building schemas."""
    with tempfile.TemporaryDirectory() as folder:
        script = [calls(call("c1", "refund", order_id="A-1", amount_cents=1)), says("Done.")]
        for job in (Job(), Job(decisions={"c1": "approve"}), Job(stream=True)):
            _outcome_of(driver, World(folder, script), f"{folder}/warm.db", None, job)
    gc.freeze()


def _serve(framework):
    replies, sys.stdout = sys.stdout, sys.stderr
    driver = importlib.import_module(f"tests.integrations.drivers.{framework}")
    for module in (
        "firstcause.api.local.store",
        "firstcause.api.remote.store",
        "sqlalchemy.dialects.postgresql",
        "psycopg",
    ):
        importlib.import_module(module)
    _warm_up(driver)
    print(json.dumps(getattr(driver, "CANNOT", {})), file=replies, flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        world, target, token, job, report = json.loads(line)
        if pid := os.fork():
            print(pid, file=replies, flush=True)
            continue
        with suppress(BaseException):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            outcome = _outcome_of(driver, World(**world), target, token, Job(**job))
            Path(report).write_text(json.dumps(asdict(outcome)))
        os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
