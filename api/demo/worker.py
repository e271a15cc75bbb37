"""A worker in a process of its own, to be killed between paying a refund and recording it."""

import os
import subprocess
import sys
from pathlib import Path

from firstcause.api import backends
from firstcause.api.demo.shop import Shop
from firstcause.eventstore.errors import Unavailable
from firstcause.projections.policy import Policy

_PAID = b"paid"


def kill_after_refund(target: str, tenant: str | None, shop: Shop) -> int:
    """Returns the id of the process that was killed."""
    # A URL may hold a password, and anyone on the machine can read a command line.
    settings = {"FIRSTCAUSE_DB": target, **({"FIRSTCAUSE_TENANT": tenant} if tenant else {})}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(shop.ledger), shop.agent],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as worker:
        assert worker.stdout
        last = b""
        try:
            for line in worker.stdout:
                if (last := line.strip()) == _PAID:
                    return worker.pid
        finally:
            worker.kill()
    raise Unavailable(f"the demo's worker ended before the refund: {last.decode(errors='replace')}")


def _wait_to_be_killed() -> None:
    os.write(sys.stdout.fileno(), _PAID + b"\n")
    sys.stdin.read()
    os._exit(1)  # the demo itself has died


if __name__ == "__main__":
    with backends.open(policy=Policy(), create=False) as store:
        Shop(Path(sys.argv[1]), sys.argv[2], _wait_to_be_killed).work(store, "first-worker")
