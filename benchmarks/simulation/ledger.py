"""All that happened outside the store, in order. Nothing in it is read from the log."""

import json
import os
import tempfile
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace


def undoes_a_cancellation(reopening):
    """An explicit `resume` is on purpose, also if it is then refused until a call has its decision."""
    return reopening.refusal in (None, "decision_required")


class Ledger:
    def __init__(self):
        self.entries = []
        self.lock = threading.RLock()
        self._copy = None

    def note(self, kind, **facts):
        facts |= {"kind": kind, "at": time.time()}
        with self.lock:
            if self._copy:
                os.write(self._copy.fileno(), json.dumps(facts).encode() + b"\n")
            self.entries.append(entry := SimpleNamespace(**facts))
        return entry

    def of(self, kind):
        return [entry for entry in self.entries if entry.kind == kind]

    @contextmanager
    def shared_with_a_fork(self):
        """What a process that is forked in this block notes is kept, even if it is killed."""
        with tempfile.TemporaryFile() as self._copy:
            try:
                yield
                self._copy.seek(0)
                whole = [line for line in self._copy if line.endswith(b"\n")]
                self.entries += [SimpleNamespace(**json.loads(line)) for line in whole]
            finally:
                self._copy = None
