"""One trial's folder: a ledger that does not deduplicate, and the signals that put workers in step."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import firstcause

RUN_ID, CALL_ID, REQUEST, ANSWER = "r1", "c1", "Refund order A-1.", "Refunded."
ARGUMENTS = {"order_id": "A-1"}
PATIENCE_S = 120
_CHANCE_S = 5


def wait_until(is_so) -> None:
    give_up_at = time.monotonic() + PATIENCE_S
    while not is_so():
        if time.monotonic() > give_up_at:
            raise TimeoutError("the other worker never came")
        time.sleep(0.01)


@dataclass
class Trial:
    folder: Path
    fault: str | None = None
    """`kill` just after paying, `hold` the reply until the rival has paid or left, or `meet` it and hold."""
    is_recorded: bool = False

    def note(self, name: str, line: str = "yes") -> None:
        with (self.folder / name).open("a") as file:
            file.write(line + "\n")

    def notes(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def is_first(self) -> bool:
        self.note("arrivals", str(os.getpid()))
        return self.notes("arrivals")[0] == str(os.getpid())

    def wait_for_the_end(self, is_over) -> None:
        """A runtime's worker is never refused. One that is not paying leaves once it has had its chance."""
        wait_until(lambda: self.notes("ledger"))
        leaves_at = time.monotonic() + _CHANCE_S
        wait_until(lambda: is_over() or time.monotonic() > leaves_at)
        if self.fault and not (is_over() or str(os.getpid()) in self.notes("payers")):
            raise TimeoutError("another worker has the refund")
        wait_until(is_over)

    def has_loaded(self) -> None:
        """Called when a worker has read the paused run, and has not yet acted on it."""
        if self.fault == "meet":
            self.note("loaded")
            wait_until(lambda: len(self.notes("loaded")) == 2)

    def refund(self, order_id: str) -> str:
        self.note("payers", str(os.getpid()))
        self.note("ledger", firstcause.current_call().operation_id if self.is_recorded else order_id)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault:
            wait_until(lambda: len(self.notes("ledger")) > 1 or self.notes("left"))
        return "paid"

    @property
    def recording(self) -> dict:
        """All that an integration is told."""
        receipt = firstcause.Receipt(lambda key: "paid" if key in self.notes("ledger") else None, settle_s=1)
        return {
            "store": firstcause.open(str(self.folder / "runs.db")),
            "tools": [firstcause.Tool(name="refund", effect="write", receipt=receipt)],
            "lease_s": 1 if self.fault == "kill" else 15,
            "wait_s": 0 if self.fault else 30,
        }

    def in_a_process(self, work) -> int:
        """Forks a worker, which notes its answer or the name of its exception."""
        if pid := os.fork():
            return pid
        with suppress(BaseException):
            try:
                self.note("endings", str(work(self)))
            except Exception as error:
                self.note("endings", getattr(error, "code", None) or type(error).__name__)
            self.note("left")
        os._exit(0)
