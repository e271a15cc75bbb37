"""What decides whether a person is asked about a call, and which answers they are offered."""

from datetime import UTC, datetime

from firstcause.eventstore.stored import Event
from firstcause.projections.run.decide_tool_events import ONLY_A_PERSON_ANSWERS
from firstcause.projections.run.views import CallState, RunSummary


def is_being_run(call: CallState, run: RunSummary) -> bool:
    """A live worker is running it, so its outcome is nobody else's to look up."""
    return call.in_flight and run.held and call.started_epoch == run.epoch


def has_expired(call: CallState) -> bool:
    """Its time for a decision has passed, though no worker has recorded that yet."""
    return call.expires_at is not None and call.expires_at <= datetime.now(UTC)


def asks_for_a_result(request: Event) -> bool:
    """Whether this `approval.requested` is of a tool that only a person can answer."""
    return bool(request.data.get("reason") == ONLY_A_PERSON_ANSWERS)
