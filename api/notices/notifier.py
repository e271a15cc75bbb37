"""Serves each receiver in a thread of its own, so that none waits for another."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing
from pathlib import Path
from typing import Self

import tenacity
from pydantic import Field

from firstcause.api.notices.checkpoint import InUse, default_folder
from firstcause.api.notices.courier import Courier, Settings
from firstcause.api.notices.notice import Notice
from firstcause.api.notices.receivers import Undelivered, log, receiver_at, web_url
from firstcause.api.store import Store
from firstcause.api.web import links
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.stored import View

_LONGEST_PAUSE_S = 60
_LONGEST_RETRY_AFTER_S = 600
_TRIES_FOR_ONCE = 3
_STOP_WITHIN_S = 2


class Report(View):
    receiver: str = Field(description='Its place among the URLs, as in "receiver 2".')
    delivered: int
    problem: str | None = Field(default=None, description="Why notices are still owed to it.")


class Notifier:
    """Sends a store's notices to each URL. `with notifier:` does that in the background."""

    def __init__(
        self,
        store: Store,
        urls: str | Iterable[str],
        *,
        secret: str | None = None,
        console: str | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        observed: bool = False,
        interval_s: float = 1,
        on_delivery: Callable[[str, Notice], object] | None = None,
    ) -> None:
        """`on_delivery` gets the receiver's name and the notice, in that receiver's thread."""
        if not isinstance(store, Store):
            raise Refused(
                "invalid_request", "a notifier works in threads: give it a store from firstcause.open"
            )
        if not 0 < interval_s <= _LONGEST_PAUSE_S:
            raise Refused("invalid_request", f"interval_s: more than 0, and at most {_LONGEST_PAUSE_S}")
        names: dict[str, str] = {}
        for number, url in enumerate([urls] if isinstance(urls, str) else urls, 1):
            names.setdefault(url.strip(), f"receiver {number}")
        if not names:
            raise Refused("invalid_request", "give the URL of at least one receiver")
        secret = secret or os.environ.get("FIRSTCAUSE_WEBHOOK_SECRET")
        self._folder = Path(checkpoints or default_folder()).absolute()
        settings = Settings(store, self._folder, _console_base(console), observed, on_delivery)
        self._couriers = [
            Courier(settings, name, url, receiver_at(url, name, secret)) for url, name in names.items()
        ]
        self._interval_s = interval_s
        self._stopped = threading.Event()
        self._working: list[Future[Report]] = []

    def run(self, *, once: bool = False) -> list[Report]:
        """Until `stop`. With `once`, until each receiver has what is owed now, or fails three times."""
        self._start(once)
        try:
            # With a timeout, since Ctrl-C does not end an endless wait on Windows.
            while not self._stopped.is_set() and wait(self._working, 0.2, FIRST_EXCEPTION).not_done:
                pass
        finally:
            reports = self._end()
        return reports

    def stop(self) -> None:
        """Ends `run`, from any thread. What is still owed is sent after the next start."""
        self._stopped.set()

    def __enter__(self) -> Self:
        self._start(once=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def _start(self, once: bool) -> None:
        if not all(each.done() for each in self._working):
            raise Refused("invalid_request", "this notifier is still running")
        self._stopped.clear()
        self._working = [Future() for _ in self._couriers]
        for courier, outcome in zip(self._couriers, self._working, strict=True):
            # An executor's threads would keep the process alive for a receiver that hangs.
            threading.Thread(
                target=self._work,
                args=(courier, once, outcome),
                name=f"firstcause {courier.name}",
                daemon=True,
            ).start()

    def _end(self) -> list[Report]:
        self.stop()
        wait(self._working, _STOP_WITHIN_S)
        return [
            outcome.result() if outcome.done() else _report(courier, "it has not answered yet")
            for courier, outcome in zip(self._couriers, self._working, strict=True)
        ]

    def _work(self, courier: Courier, once: bool, outcome: Future[Report]) -> None:
        courier.delivered = 0
        try:
            with closing(courier):
                problem = self._serve(courier, once)
            outcome.set_result(_report(courier, problem))
        except BaseException as error:
            if isinstance(error, sqlite3.Error):
                error = Unavailable(
                    f"the checkpoint of {courier.name} in {self._folder} is unusable: {error}"
                )
            # In the background, nobody would learn of it before the block ends.
            log.error("Notices have stopped (%s).", type(error).__name__)
            outcome.set_exception(error)
            self.stop()

    def _serve(self, courier: Courier, once: bool) -> str | None:
        """Returns the problem that it ended on, if any."""
        problem = None
        stands_by = False
        while not self._stopped.is_set():
            before, pause_s = courier.delivered, self._interval_s
            try:
                is_all = self._retrying(courier, once)(courier.round, self._stopped)
            except InUse:
                if not stands_by:
                    log.warning("Another notifier serves %s.", courier.name)
                is_all = stands_by = True
            except (Undelivered, Unavailable) as failure:
                problem = str(failure)
                if once and courier.delivered == before:
                    break
                is_all, pause_s = False, max(pause_s, _asked_pause_s(failure))
                _warn(courier, failure, pause_s)
            else:
                problem, pause_s = None, pause_s if is_all else 0
            if once and is_all:
                break
            self._stopped.wait(pause_s)
        return problem

    def _retrying(self, courier: Courier, once: bool) -> tenacity.Retrying:
        """The pauses grow only while nothing gets through: after a delivery, `_serve` begins anew."""
        before = courier.delivered
        backoff = tenacity.wait_exponential_jitter(
            self._interval_s, _LONGEST_PAUSE_S, jitter=self._interval_s
        )

        def failure_of(tries: tenacity.RetryCallState) -> BaseException | None:
            return tries.outcome.exception() if tries.outcome else None

        def should_stop(tries: tenacity.RetryCallState) -> bool:
            is_spent = tries.attempt_number >= _TRIES_FOR_ONCE or tries.upcoming_sleep > _LONGEST_PAUSE_S
            return self._stopped.is_set() or courier.delivered > before or (once and is_spent)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Undelivered, Unavailable)),
            wait=lambda tries: max(backoff(tries), _asked_pause_s(failure_of(tries))),
            stop=should_stop,
            before_sleep=lambda tries: _warn(courier, failure_of(tries), tries.upcoming_sleep),
            sleep=tenacity.sleep_using_event(self._stopped),
            reraise=True,
        )


def _asked_pause_s(failure: BaseException | None) -> float:
    return min(failure.retry_after_s, _LONGEST_RETRY_AFTER_S) if isinstance(failure, Undelivered) else 0


def _warn(courier: Courier, failure: BaseException | None, pause_s: float) -> None:
    log.warning("Notices to %s wait: %s. The next try is in %.0f s.", courier.name, failure, pause_s)


def _report(courier: Courier, problem: str | None) -> Report:
    return Report(receiver=courier.name, delivered=courier.delivered, problem=problem)


def _console_base(address: str | None) -> str | None:
    if not address:
        return None
    url = web_url(address.strip())
    # It goes into every notice, so it may hold no password or key.
    if url is None or url.userinfo or url.query or url.fragment:
        raise Refused(
            "invalid_request", "the console's address is http(s)://host:port, with no password or query"
        )
    return str(url).rstrip("/").removesuffix(links.ROOT)
