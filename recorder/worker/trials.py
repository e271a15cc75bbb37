"""A suspect is a run whose worker has died twice. It has a worker to itself for its third try.

So a third death cannot be the doing of another run, or of the load of many, and it harms no other run.
"""

import random
import time
from collections.abc import Iterable

from firstcause.projections.run.views import ReadyRun
from firstcause.recorder.assignment import Assignment
from firstcause.recorder.store import RunStore

CLEARING_S = 5.0
"""About how long a worker lets its jobs go on, before it suspends them to make way for a suspect."""
LONGEST_SLEEP_ON_TRIAL_S = 0.1
"""Any death of its worker counts against a suspect, so it is held for no wait longer than a claim takes."""
_LONGEST_CLEARING_S, _LONGEST_TRIAL_S = 15.0, 60.0
"""A job that hangs, in the suspect's way or as its trial, holds the worker up for no longer."""
_SPELL_S = 10.0
_OTHER_WORK_A_SPELL = 2
"""After a spell of trials, other runs come first for this many times as long."""
_PROGRESS = ("model.responded", "tool.succeeded")


class Trials:
    def __init__(self, store: RunStore) -> None:
        self._store = store
        self.suspects: set[str] = set()
        self._trial: Assignment | None = None
        self._tried_at = self._next_spell_at = 0.0
        self._spell_began_at: float | None = None
        # So that one worker makes way, and the others then see that the suspect is taken.
        self._clearing_s = CLEARING_S * random.uniform(0.5, 1.5)

    def first_among(self, found: list[ReadyRun]) -> ReadyRun | None:
        """Forgets the suspects that are no longer ready."""
        self.suspects &= {ready.run_id for ready in found}
        if not self.suspects:
            self._spell_began_at = None
        return next((ready for ready in found if ready.run_id in self.suspects), None)

    def come_first(self) -> bool:
        return time.monotonic() >= self._next_spell_at

    def make_way(self, others: Iterable[Assignment]) -> bool:
        """Whether the trial can begin. Until then the worker must take nothing else."""
        now = time.monotonic()
        self._spell_began_at = self._spell_began_at or now
        waited_s, in_the_way = now - self._spell_began_at, list(others)
        if waited_s >= self._clearing_s:
            for assignment in in_the_way:
                assignment.suspend()
        return not in_the_way or waited_s >= _LONGEST_CLEARING_S

    def begin(self, trial: Assignment) -> None:
        self.suspects.discard(trial.run_id)
        self._trial, self._tried_at = trial, time.monotonic()

    def is_under_way(self, running: Iterable[Assignment]) -> bool:
        """Until the suspect's job has ended or made progress."""
        if (trial := self._trial) is None:
            return False
        now = time.monotonic()
        if trial in running and now - self._tried_at < _LONGEST_TRIAL_S and not self._has_progressed(trial):
            return True
        self._trial = None
        if (spell_s := now - (self._spell_began_at or self._tried_at)) >= _SPELL_S:
            self._spell_began_at, self._next_spell_at = None, now + spell_s * _OTHER_WORK_A_SPELL
        return False

    def _has_progressed(self, trial: Assignment) -> bool:
        return any(
            any(self._store.events(run_id, type=kind, after_seq=seq, last=1))
            for run_id, seq in trial.taken_at_seq.copy().items()
            for kind in _PROGRESS
        )
