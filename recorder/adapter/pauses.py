"""What a run and its children need of a person, with or without a tool call."""

from collections.abc import Iterable
from typing import Any

from firstcause.projections.run.views import Next
from firstcause.recorder.outcomes import Paused
from firstcause.recorder.run import Run
from firstcause.recorder.store import RunStore
from firstcause.recorder.tools import Tool

QUESTION = Tool(name="ask_a_person", effect="read")
"""A question is logged as a call of this tool, so that it waits, and is answered, as any other call."""


def ask_a_person(run: Run, question_id: str, question: Any) -> None:
    run.request_approval(
        question_id,
        name=QUESTION.name,
        arguments={"question": question},
        step=run.state().step,
        reason="a person supplies the answer",
    )


def children_of(store: RunStore, run_id: str, due: Iterable[Next]) -> list[str]:
    """The runs that these calls began."""
    begun = tuple(f"{each.operation_id}-" for each in due if each.operation_id)
    children = store.runs(parent_id=run_id) if begun else ()
    return [child.run_id for child in children if child.run_id.startswith(begun)]


def pause_of(store: RunStore, run_id: str) -> Paused | None:
    """What the run, or a run below it, needs of a person."""
    state = store.state(run_id)
    if state.halted:
        return Paused(run_id, [], state.halted)
    due = state.next
    # While a worker has the run, a write of unknown outcome is one in flight.
    wanted = ("await_decision",) if store.run(run_id).held else ("await_decision", "query_receipt")
    waiting = [each for each in due if each.action in wanted]
    # A write that a waiting child holds up has no outcome yet, so the child comes before its receipt.
    if not any(each.action == "await_decision" for each in waiting):
        for child in children_of(store, run_id, due):
            if paused := pause_of(store, child):
                return paused
    return Paused(run_id, waiting) if waiting else None
