"""Starting and resuming runs through the recorder."""

from typing import Unpack

from firstcause.api.surface.people import People
from firstcause.recorder.context import is_inside_a_call_on
from firstcause.recorder.hold import close_all
from firstcause.recorder.opening import Decisions, Opener, Options, StartOptions
from firstcause.recorder.run import Run


class Recording(People):
    def start(self, run_id: str | None = None, **options: Unpack[StartOptions]) -> Run:
        """Begins a run and holds it. Refuses an id that is taken."""
        return Run(Opener(self, run_id, options).start())

    def resume(
        self, run_id: str, decisions: Decisions = (), take_over: bool = False, **options: Unpack[Options]
    ) -> Run:
        """Records the decisions and holds the run, or refuses and stores none of them."""
        return Run(Opener(self, run_id, options, known=Options).resume(decisions, take_over))

    def start_or_resume(
        self, run_id: str, decisions: Decisions = (), take_over: bool = False, **options: Unpack[StartOptions]
    ) -> Run:
        """Safe to call any number of times: without its id, `message` counts only when the run begins.

        Raises `Paused` while the run waits for a decision, and `Cancelled` until a cancellation is undone.
        A completed run comes back with nothing to do.
        """
        return Run(Opener(self, run_id, options).start_or_resume(decisions, take_over))

    def _close_runs(self) -> None:
        """Releases the runs of this store, once their writes have ended. Every `close` calls it first."""
        close_all(self, can_wait=not is_inside_a_call_on(self))
