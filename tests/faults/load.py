"""Writers that behave as a service should: each resends an event, under its id, until it is acknowledged."""

import itertools
import threading
import time

import firstcause
from firstcause.recorder.store import Claim
from tests.support.story import called, event, run_started, started, succeeded


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def _numbered(name, number):
    call, id = f"c{number // 4}", f"{name}-{number}"
    return (
        event("x.note", id=id, text=f"{number} " * 100),
        called("refund", call, {"order": call}, id=id),
        started(call, id=id),
        succeeded(call, id=id),
    )[number % 4]


class Load:
    """Each writer holds a run of its own, where it pays refunds, and adds notes to one that all share."""

    def __init__(self, stores, writers=6, name="w"):
        self.stores = stores
        self.acknowledged = {f"{name}{number}": [] for number in range(writers)}
        self.errors, self.surprises = [], []
        self._stop, self._epochs = threading.Event(), {}
        pairs = zip(itertools.cycle(stores), self.acknowledged, strict=False)
        self._threads = [threading.Thread(target=self._write, args=pair, daemon=True) for pair in pairs]

    def __enter__(self):
        for run_id in ("shared", *self.acknowledged):
            self.stores[0].append(run_id, run_started(id="start"))
        for name in self.acknowledged:
            self._epochs[name] = self.stores[0].claim(name, Claim(lease_s=3600)).epoch
        for thread in self._threads:
            thread.start()
        return self.goes_on()

    def __exit__(self, kind, *_):
        if kind is None:
            self.goes_on()
        self._stop.set()
        if kind is None:
            for thread in self._threads:
                thread.join()
            self._check()

    def _write(self, store, name):
        for number in itertools.takewhile(lambda _: not self._stop.is_set(), itertools.count()):
            sent = _numbered(name, number)
            run_id, epoch = ("shared", None) if sent["type"] == "x.note" else (name, self._epochs[name])
            while True:
                try:
                    self.acknowledged[name] += store.append(run_id, sent, epoch=epoch)
                    break
                except firstcause.Unavailable as error:
                    self.errors.append(str(error))
                    if self._stop.wait(0.05):
                        return
                except Exception as error:
                    self.surprises.append(error)
                    return

    def goes_on(self):
        """Waits until every writer has had more acknowledged."""
        goal = {name: len(events) + 5 for name, events in self.acknowledged.items()}
        wait_for(lambda: self.surprises or all(len(self.acknowledged[name]) >= goal[name] for name in goal))
        assert self.surprises == []
        return self

    def is_told(self, words):
        """Waits for an error that names the cause."""
        wait_for(lambda: self.surprises or any(words in error for error in self.errors))
        assert self.surprises == []

    def _check(self):
        store = self.stores[0]
        shared = list(store.events("shared", type="x.note"))
        for name, acknowledged in self.acknowledged.items():
            own = list(store.events(name, exact=True))
            stored = [each for each in (*own, *shared) if each.id.startswith(f"{name}-")]
            assert sorted(stored, key=lambda each: int(each.id.partition("-")[2])) == acknowledged
            # A start that was wrongly allowed again would have an id of the store's making.
            assert all(each.data["attempt"] == 1 for each in own if each.type == "tool.started")
        assert store.verify().ok
