"""The events that a timeline leaves out unless it is asked for all."""

from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import RunSummary


def is_bookkeeping(event: Event) -> bool:
    """What a framework keeps in order to resume, and the note that a trace leaves of each span."""
    if event.type == "write.known":  # the history shows the others
        return (event.facts["fork"], event.facts["bearing"]) != (event.run_id, "later")
    if event.type == "inheritance.used":
        return True
    if event.type == "x.span":
        return not (isinstance(event.data, dict) and event.data.get("role") == "step")
    return event.type.startswith(("x.langgraph.", "x.phaseo.")) and event.type != "x.langgraph.deleted"


def is_told_by_another(event: Event, run: RunSummary) -> bool:
    if event.type == "message.queued":  # once delivered, it is a `message.added` too
        return run.status == "completed" and run.ready_at is None
    if event.type == "tool.started":
        return run.mode == "observed" and "arguments" not in event.data and event.seq < run.seq
    return event.type == "error.classified" or (event.type == "model.requested" and event.seq < run.seq)
