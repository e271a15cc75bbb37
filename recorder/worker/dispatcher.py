"""Finds the runs that have work, and gives each a job while the worker has room.

Runs are taken in the order in which they became ready, and go to the back after each turn. Behind a pooler
and over HTTP no database tells of new work, so there the worker only looks.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from contextlib import suppress
from functools import partial

from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.projections.run.views import ReadyRun
from firstcause.recorder.assignment import Assignment
from firstcause.recorder.journal import logger
from firstcause.recorder.keeper import POLL_S
from firstcause.recorder.steps import on_a_thread
from firstcause.recorder.store import RunStore
from firstcause.recorder.worker.job import Agent, Job
from firstcause.recorder.worker.trials import LONGEST_SLEEP_ON_TRIAL_S, Trials

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.25
_SLOWER_IF_TOLD = 2
"""A worker that the database tells of work looks only for timers and for leases that have run out."""
_REST_S = 1.0
"""How long a run is left alone after a job that could not work on it."""
_UNWINDING_S = 2.0
"""How long a shutdown waits for the agents' functions, once their runs are let go."""
_RENEWING_S = 5 * POLL_S
_MOST_A_LOOK = 1000


class Dispatcher:
    """Only the thread in `run` changes it. Others tell it things through `_news`."""

    def __init__(
        self,
        store: RunStore,
        agents: Mapping[str, Agent],
        concurrency: int,
        longest_sleep_s: float,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._store, self._agents = store, agents
        self._concurrency, self._longest_sleep_s = concurrency, longest_sleep_s
        self._loop, self._own_loop = loop, loop is None
        self._jobs: dict[str, tuple[Job, futures.Future[bool]]] = {}
        self._resting: dict[str, float] = {}
        # A signal's handler may put into this kind of queue.
        self._news: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._is_stopping = False
        self._trials = Trials(store)

    def stop(self) -> None:
        self._is_stopping = True
        self._news.put(None)

    def run(self, until_idle: bool) -> None:
        active_at, is_reachable = time.monotonic(), True
        has_ended, watching = threading.Event(), None
        try:
            # A remote store has no database, and asking it from time to time is enough.
            if not until_idle and isinstance(database := getattr(self._store, "database", None), Database):
                watching = on_a_thread(partial(database.watch, partial(self._news.put, None), has_ended))
            while not self._is_stopping:
                try:
                    if not is_reachable:
                        self._let_others_renew()
                    elif self._start_jobs():
                        active_at = time.monotonic()
                    elif until_idle and not self._jobs:
                        return
                    is_reachable = True
                except (Unavailable, Refused) as error:
                    if until_idle and isinstance(error, Refused):
                        raise
                    if is_reachable:
                        logger.warning("the worker waits for its store: %s", error)
                    is_reachable = False
                # Work tends to follow work, so it looks often at first.
                quiet_s = time.monotonic() - active_at
                longest_s = _LONGEST_PAUSE_S * (_SLOWER_IF_TOLD if watching and watching.running() else 1)
                self._hear(min(max(quiet_s / 10, _SHORTEST_PAUSE_S), longest_s))
        finally:
            has_ended.set()
            self._shut_down()

    def _let_others_renew(self) -> None:
        """Raises while the store is away. An outage lets the leases of living workers run out too."""
        self._store.ready_runs(list(self._agents), 1)
        time.sleep(_RENEWING_S)

    def _hear(self, timeout_s: float) -> None:
        """Waits until a job has ended or the database has news, or for so long."""
        with suppress(queue.Empty):
            run_id = self._news.get(timeout=timeout_s)
            while True:
                if run_id is not None:
                    self._forget(run_id)
                run_id = self._news.get_nowait()

    def _forget(self, run_id: str) -> None:
        job, ended = self._jobs.pop(run_id)
        if ended.cancelled() or ended.exception() or ended.result():
            self._resting[run_id] = time.monotonic() + _REST_S
        if job.assignment.must_be_alone:
            self._trials.suspects.add(run_id)

    def _assignments(self) -> Iterator[Assignment]:
        return (job.assignment for job, _ in self._jobs.values())

    def _start_jobs(self) -> bool:
        room, trials = self._concurrency - len(self._jobs), self._trials
        if trials.is_under_way(self._assignments()) or not room:
            return False
        now = time.monotonic()
        self._resting = {run_id: until for run_id, until in self._resting.items() if until > now}
        passed_over = {*self._jobs, *self._resting, *trials.suspects}
        found = self._store.ready_runs(list(self._agents), min(room + len(passed_over), _MOST_A_LOOK))
        new = [ready for ready in found if ready.run_id not in passed_over][:room]
        suspect = trials.first_among(found)
        if suspect and (trials.come_first() or not (new or self._jobs)):
            if has_way := trials.make_way(self._assignments()):
                trials.begin(self._start(suspect, is_alone=True))
            return has_way
        for ready in new:
            self._start(ready, is_alone=False)
        return bool(new)

    def _start(self, ready: ReadyRun, *, is_alone: bool) -> Assignment:
        agent = self._agents[ready.agent]
        longest_s = (
            min(self._longest_sleep_s, LONGEST_SLEEP_ON_TRIAL_S) if is_alone else self._longest_sleep_s
        )
        assignment = Assignment(ready.run_id, agent.options, longest_s, is_alone=is_alone)
        job = Job(self._store, agent, assignment)
        ended: futures.Future[bool]
        if agent.is_async:
            ended = asyncio.run_coroutine_threadsafe(job.work_async(), self._event_loop())
        else:
            ended = futures.Future()
            on_a_thread(job.work).add_done_callback(lambda work: ended.set_result(work.result().value))
        self._jobs[ready.run_id] = job, ended
        ended.add_done_callback(lambda _: self._news.put(ready.run_id))
        return assignment

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            loop = self._loop = asyncio.new_event_loop()
            on_a_thread(loop.run_forever).add_done_callback(lambda _: loop.close())
        return self._loop

    def _shut_down(self) -> None:
        assignments = list(self._assignments())
        for assignment in assignments:
            assignment.suspend()
        for assignment in assignments:
            for run in reversed(assignment.runs.copy()):
                run.let_go_after_its_writes(can_wait=True)
        running = [ended for _, ended in self._jobs.values()]
        futures.wait(running, _UNWINDING_S)
        if self._own_loop and self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
