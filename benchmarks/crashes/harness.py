"""Forks workers from one warm process, strikes them, and judges what they leave behind."""

import gc
import itertools
import os
import random
import secrets
import signal
import threading
import time
from collections import Counter

import firstcause
from benchmarks.crashes.processes import BROKE, DONE, KILLED, die, end_of, fork
from benchmarks.crashes.scripts import SCRIPTS, Agent
from benchmarks.crashes.world import Boundaries, Ledger

PAUSED, REFUSED = 3, 4
POLICY = firstcause.Policy(backoff_s=0.0)
_LONGEST_DELAY_S = 0.004
_MOST_LIVES = 200


class Harness:
    def __init__(self, store, folder, seed):
        self.store, self.folder, self.random = store, folder, random.Random(seed)
        self.counts, self.faults = Counter(), []
        self.boundaries = Boundaries()
        self.boundaries.surround_writes_to(store)
        self._renewing = threading.Lock()
        self._heartbeat, store.heartbeats = store.heartbeats, self._renew
        self.agent = Agent(store, None, self.boundaries)
        self._expected = {script.name: self._undisturbed(script) for script in SCRIPTS}
        gc.freeze()

    def _renew(self, *args):
        with self._renewing:
            return self._heartbeat(*args)

    def _new_run(self, *, honours_ids=False):
        self.agent.ledger = Ledger(self.folder / "ledger", honours_ids=honours_ids)
        self.counts["runs"] += 1
        return f"crash-{secrets.token_hex(8)}"

    def _undisturbed(self, script):
        """For each stretch between pauses its number of boundaries, and the final transcript."""
        run_id, stretches = self._new_run(), []
        while True:
            self.boundaries.arm(None, None)
            try:
                self.agent.work(script, run_id)
            except firstcause.Paused:
                stretches.append(self.boundaries.passed)
                self.agent.answer_as_a_person(run_id)
            else:
                return [*stretches, self.boundaries.passed], self.store.transcript(run_id)

    def boundaries_of(self, script):
        stretches = self._expected[script.name][0]
        return [(stretch, at) for stretch, count in enumerate(stretches) for at in range(1, count + 1)]

    def _fork(self, script, run_id, at=None, strike=None, **hold):
        def work():
            self.boundaries.arm(at, strike)
            try:
                self.agent.work(script, run_id, **hold)
            except firstcause.Paused:
                return PAUSED
            except firstcause.Refused as refusal:
                if refusal.code not in ("run_held", "stale_epoch", "run_stopped"):
                    raise
                return REFUSED
            return DONE

        return fork(work)

    def _live(self, script, run_id, at=None, *, later=False):
        """One worker's life. It is killed at its boundary number `at`, or with `later` a moment after it."""
        if not later:
            status = end_of(self._fork(script, run_id, at, die, take_over=True))
        else:
            reached, reaches = os.pipe()
            pid = self._fork(script, run_id, at, lambda: os.write(reaches, b"!"), take_over=True)
            os.close(reaches)
            if os.read(reached, 1):
                time.sleep(self.random.uniform(0, _LONGEST_DELAY_S))
                os.kill(pid, signal.SIGKILL)
            status = end_of(pid)
            os.close(reached)
        self.counts["kills at random moments" if later else "kills at boundaries"] += status == KILLED
        if status == PAUSED:
            self.agent.answer_as_a_person(run_id)
        return status

    @property
    def kills(self):
        return self.counts["kills at boundaries"] + self.counts["kills at random moments"]

    def _reach(self, script, run_id, stretch):
        for _ in range(stretch):
            self._live(script, run_id)

    def _finish(self, script, run_id, trial, lives):
        for status in itertools.islice(lives, _MOST_LIVES):
            if status not in (KILLED, PAUSED):
                break
        self._judge(script, run_id, trial, status)

    def _judge(self, script, run_id, trial, status):
        paid = self.agent.ledger.payments()
        faults = {
            "written twice": any(count > 1 for count in paid.values()),
            "lost": not paid.keys() >= set(script.payments),
            "not asked for": not paid.keys() <= set(script.payments),
            "unfinished": status != DONE or self.store.run(run_id).status != "completed",
            "another transcript": self.store.transcript(run_id) != self._expected[script.name][1],
        }
        self.faults += [
            (fault, f"{script.name}, {trial}, {run_id}") for fault, found in faults.items() if found
        ]

    def kill_once(self, script, stretch, at):
        run_id = self._new_run()
        self._reach(script, run_id, stretch)
        self._live(script, run_id, at)
        self._finish(
            script, run_id, f"killed at {stretch}.{at}", iter(lambda: self._live(script, run_id), None)
        )

    def kill_again_and_again(self, script):
        """Every worker is struck early in its life, so recoveries are killed as well."""
        run_id = self._new_run()

        # The span widens, since a child run takes more than 12 boundaries to get any further.
        spans = (12 + lives // 3 for lives in itertools.count())

        def life():
            at = self.random.randint(1, next(spans))
            return self._live(script, run_id, at, later=self.random.random() < 0.5)

        self._finish(script, run_id, "killed again and again", iter(life, None))

    def redeploy(self, script, stretch, at):
        """A worker gets SIGTERM. Nobody ends its lease for it, and the next does not wait for one."""
        run_id = self._new_run()
        self._reach(script, run_id, stretch)

        def terminate():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_LONGEST_DELAY_S)  # so that the shutdown begins at this boundary

        def work():
            self.boundaries.arm(at, terminate)
            self.agent.worker_for(script, run_id).run(until_idle=True)
            return DONE

        def life():
            if (status := end_of(self._fork(script, run_id))) == PAUSED:
                self.agent.answer_as_a_person(run_id)
            return status

        trial = f"redeployed at {stretch}.{at}"
        # While it sends, it is no worker yet, and the signal ends it.
        status = end_of(fork(work))
        may_time_out = any(
            tool == "pay_and_time_out" for step in script.steps if isinstance(step, list) for tool, _ in step
        )
        if status not in (DONE, -signal.SIGTERM) or (self._is_in_doubt(run_id) and not may_time_out):
            self.faults.append(("not shut down in order", f"{script.name}, {trial}, {run_id}"))
        self.counts["redeploys"] += 1
        self._finish(script, run_id, trial, iter(life, None))

    def _is_in_doubt(self, run_id):
        try:
            return any(due.action == "query_receipt" for due in self.store.state(run_id).next)
        except firstcause.Refused as refusal:
            if refusal.code != "not_found":
                raise
            return False

    def race(self, script, workers=3):
        """They start, and after each pause resume, all at once."""
        run_id = self._new_run()

        def together():
            gate, opens = os.pipe()
            pids = [self._fork(script, run_id, 1, lambda: os.read(gate, 1)) for _ in range(workers)]
            os.write(opens, b"!" * workers)
            statuses = [end_of(pid) for pid in pids]
            os.close(gate), os.close(opens)
            self.counts["races"] += 1
            self.counts["losers refused"] += statuses.count(REFUSED)
            self.agent.answer_as_a_person(run_id)
            return next(each for each in (BROKE, DONE, PAUSED, REFUSED) if each in statuses)

        self._finish(script, run_id, "race", iter(together, None))

    def freeze(self, script, stretch, at):
        """A worker stands still past its lease, another finishes the run, and the first goes on."""
        run_id = self._new_run(honours_ids=True)
        self._reach(script, run_id, stretch)
        frozen = self._fork(script, run_id, at, self._stand_still, lease_s=0.1)
        if not os.WIFSTOPPED(os.waitpid(frozen, os.WUNTRACED)[1]):
            self.faults.append(("unfinished", f"{script.name}, never frozen at {stretch}.{at}"))
            return
        try:
            while (status := end_of(self._fork(script, run_id, wait_s=30))) == PAUSED:
                self.agent.answer_as_a_person(run_id)
        finally:
            os.kill(frozen, signal.SIGCONT)
        self.counts["freezes"] += 1
        self._judge(script, run_id, f"frozen at {stretch}.{at}", BROKE if end_of(frozen) == BROKE else status)

    def _stand_still(self):
        with self._renewing:  # frozen inside a transaction, it would hold everyone else up
            signal.raise_signal(signal.SIGSTOP)  # to this thread, which else might run on a little
