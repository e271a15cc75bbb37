"""What lies outside the store: a ledger, and the moments at which a worker can be struck."""

import fcntl
import json
import threading
from collections import Counter
from contextlib import contextmanager
from functools import wraps


class Ledger:
    """A file of payments. Unless it `honours_ids`, a payment that is sent twice is there twice."""

    def __init__(self, path, *, honours_ids=False):
        self.path, self.honours_ids = path, honours_ids
        path.write_text("")

    def pay(self, key, operation_id):
        with self.path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not (self.honours_ids and self.find(operation_id)):
                file.write(json.dumps([key, operation_id]) + "\n")
                file.flush()
        return {"paid": key}

    def find(self, operation_id):
        return next(({"paid": key} for key, paid_as in self._entries() if paid_as == operation_id), None)

    def payments(self):
        return Counter(key for key, _ in self._entries())

    def _entries(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]


class Boundaries:
    """Counts the moments before and after each write to the store and each side effect."""

    def __init__(self):
        self.arm(None, None)

    def arm(self, at, strike):
        self.passed, self._at, self._strike = 0, at, strike
        self._lock = threading.RLock()

    def cross(self):
        with self._lock:
            self.passed += 1
            if self.passed == self._at:
                self._strike()

    @contextmanager
    def uncounted(self):
        """For what someone else does from within the worker's process. No strike cuts it short."""
        with self._lock:
            at, self._at, passed = self._at, None, self.passed
            try:
                yield
            finally:
                self._at, self.passed = at, passed

    def around(self, function):
        @wraps(function)
        def between(*args, **keywords):
            self.cross()
            try:
                return function(*args, **keywords)
            finally:
                self.cross()

        return between

    def surround_writes_to(self, store):
        for name in ("append", "begin", "claim", "release", "park"):
            if hasattr(store, name):  # the simulation also runs on release 0.1.0
                setattr(store, name, self.around(getattr(store, name)))
