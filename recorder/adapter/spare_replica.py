"""Carries a worker's replica from one invocation to the next, so that a turn does not fold the whole chat."""

import threading
from collections.abc import Callable

from firstcause.projections.run.next import state_view
from firstcause.projections.run.views import State
from firstcause.recorder.replica import Replica


class SpareReplica:
    """It belongs to the readings of one run's log. While a worker folds into the replica, it is not here."""

    def __init__(self) -> None:
        self._replica: Replica | None = None
        self._lock = threading.Lock()
        self.is_reused = False
        """An earlier invocation has held the run, so more are likely to follow."""

    def keep(self, replica: Replica | None) -> None:
        with self._lock:
            self._replica, self.is_reused = replica, True

    def take(self, is_in_the_log: Callable[[int, str], bool]) -> Replica | None:
        """None also if the log lacks its last event, by seq and hash, as after a restore from a backup."""
        with self._lock:
            replica, self._replica = self._replica, None
        return replica if replica and is_in_the_log(replica.state.seq, replica.hash) else None

    def state_at(self, hash: str) -> State | None:
        """If the replica ends with the event that has this hash."""
        with self._lock:
            replica = self._replica
            return state_view(replica.state) if replica and replica.hash == hash else None
