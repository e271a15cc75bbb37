"""What the worker that holds a run knows of it, mostly without a read.

That may lack what others have just appended. It is safe to go on by, since the store judges every intent.
"""

from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.run import Run


def known_call(run: Run, tool_call_id: str, step: int | None = None) -> CallState:
    """Where a call stands. The store is asked about any that is not simply waiting to be run."""
    return run._held.journal.call(tool_call_id, step)


def known_next(run: Run) -> list[Next]:
    """`run.state().next`. The store is asked unless that is only to run tools or to ask the model."""
    return run._held.journal.due()


def known_types(run: Run, after_seq: int, before_seq: int) -> list[str] | None:
    """The types of the events between these two. None if the worker would have to read them."""
    return run._held.journal.types_between(after_seq, before_seq)
