"""Advances the plans of a store's async runs on one thread, and stores their events in shared commits.

Threads that all compute only pass the interpreter back and forth, which costs more than their work. So one
thread leads: it advances each waiting plan in turn, commits what they offer, and answers the event loop in
one call. A plan that is about to block hands the lead to another thread first. If one blocks unannounced, as
the user's code may, a second thread that stands by takes the lead.
"""

import asyncio
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from firstcause.recorder.steps import Ended, Offer, Plan, Step, advance, ended_by

_MOST_IN_A_ROUND = 32
"""One run that has moved costs its whole round a second commit."""
_MOST_ADVANCED_IN_A_ROUND = 3 * _MOST_IN_A_ROUND
"""Plans that append by themselves fill no round, and must not keep one open."""
_STUCK_S = 0.02


class _Leading(threading.local):
    hand_over: Callable[[], None] | None = None


_leading = _Leading()


def is_leading() -> bool:
    """Whether other plans wait for this thread."""
    return _leading.hand_over is not None


def before_blocking() -> None:
    """Lets another thread serve the plans that wait for this one."""
    if hand_over := _leading.hand_over:
        _leading.hand_over = None
        hand_over()


@dataclass(slots=True)
class _Job:
    plan: Plan[Any]
    context: contextvars.Context
    answer: asyncio.Future[Step | Ended]
    latest: Any
    """How the plan's last step ended. Once the plan has been advanced, its next step or its end."""


class Committer:
    def __init__(self, threads: Executor) -> None:
        self.threads = threads
        self._lock = threading.Lock()
        self._waiting: deque[_Job] = deque()
        self._offering: list[_Job] = []
        self._answered: list[_Job] = []
        self._leader: object | None = None
        self._is_watched = False
        self._tasks_begun = self._advanced_in_the_round = 0

    def advance(
        self, plan: Plan[Any], ended: Ended | None, context: contextvars.Context
    ) -> asyncio.Future[Step | Ended]:
        """The plan's next step that is not an `Offer`, or how it ended. Nobody may cancel the future."""
        job = _Job(plan, context, asyncio.get_running_loop().create_future(), ended)
        with self._lock:
            self._waiting.append(job)
            self._see_to_the_work()
        return job.answer

    def _see_to_the_work(self) -> None:
        is_alone = self._leader is None and len(self._waiting) <= 1
        if self._leader is None:
            self._appoint()
        if not (is_alone or self._is_watched):
            self.threads.submit(self._stand_by)
            self._is_watched = True

    def _appoint(self) -> None:
        self._leader = None
        if self._waiting or self._offering or self._answered:
            leader = object()
            self.threads.submit(self._lead, leader)
            self._leader = leader

    def _hand_over(self, leader: object) -> None:
        with self._lock:
            if self._leader is leader:
                self._appoint()

    def _stand_by(self) -> None:
        seen = None
        while True:
            with self._lock:
                if self._leader is None:
                    self._is_watched = False
                    return
                if seen == self._tasks_begun and (self._waiting or self._offering or self._answered):
                    self._is_watched, self._leader = False, (leader := object())
                    self._see_to_the_work()
                    break
                seen = self._tasks_begun
            time.sleep(_STUCK_S)
        self._lead(leader)

    def _lead(self, leader: object) -> None:
        _leading.hand_over = partial(self._hand_over, leader)
        try:
            while task := self._next_task(leader):
                task()
        finally:
            _leading.hand_over = None

    def _next_task(self, leader: object) -> Callable[[], None] | None:
        with self._lock:
            if self._leader is not leader:
                return None
            self._tasks_begun += 1
            size = max(len(self._offering), len(self._answered))
            if not size:
                self._advanced_in_the_round = 0
            has_room = size < _MOST_IN_A_ROUND and self._advanced_in_the_round < _MOST_ADVANCED_IN_A_ROUND
            if self._waiting and has_room:
                self._advanced_in_the_round += 1
                return partial(self._advance, self._waiting.popleft(), leader)
            # First, so that the event loop works while the commit waits for the disk.
            if self._answered:
                jobs, self._answered = self._answered, []
                return partial(_answer, jobs)
            if self._offering:
                jobs, self._offering = self._offering, []
                return partial(self._commit, jobs, leader)
            self._leader = None
            return None

    def _advance(self, job: _Job, leader: object) -> None:
        job.latest = job.context.run(advance, job.plan, job.latest)
        with self._lock:
            leads = self._leader is leader
            if isinstance(job.latest, Offer):
                self._offering.append(job)
                if not leads:
                    self._see_to_the_work()
                return
            if leads:
                self._answered.append(job)
                return
        _answer([job])

    def _commit(self, jobs: list[_Job], leader: object) -> None:
        offers: list[Offer] = [job.latest for job in jobs]
        # Whatever went wrong comes again when each plan appends by itself, and there to that plan alone.
        stored = ended_by(partial(offers[0].store.try_appends, [offer.append for offer in offers])).value
        for job, events in zip(jobs, stored or [None] * len(jobs), strict=True):
            job.latest = Ended(events)
        with self._lock:
            self._waiting.extendleft(reversed(jobs))
            if self._leader is not leader:
                self._see_to_the_work()


def _answer(jobs: list[_Job]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
    for job in jobs:
        by_loop.setdefault(job.answer.get_loop(), []).append(job)
    for loop, its_jobs in by_loop.items():
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_set_answers, its_jobs)


def _set_answers(jobs: list[_Job]) -> None:
    for job in jobs:
        job.answer.set_result(job.latest)
