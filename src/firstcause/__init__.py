"""An event-sourced log for AI agent runs: resume safely, find the first cause, audit everything."""

from firstcause.api.asynchronous import AsyncStore, open_async
from firstcause.api.importers.verify import verify_export
from firstcause.api.recorder.context import CallContext, current_call
from firstcause.api.recorder.outcomes import Cancelled, Failed, Paused, Rejected, Stopped, Unrecorded
from firstcause.api.recorder.replies import Reply
from firstcause.api.recorder.run import AsyncRun, Run
from firstcause.api.recorder.tools import Receipt, Tool
from firstcause.api.store import Store, open
from firstcause.eventstore import events
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.signals import Classification, NotApplied, Signal
from firstcause.eventstore.stored import Event
from firstcause.projections.causes import Causes
from firstcause.projections.classification import classify
from firstcause.projections.policy import Policy
from firstcause.projections.views import State

__all__ = [
    "AsyncRun",
    "AsyncStore",
    "CallContext",
    "Cancelled",
    "Causes",
    "Classification",
    "Event",
    "Failed",
    "NotApplied",
    "Paused",
    "Policy",
    "Receipt",
    "Refused",
    "Rejected",
    "Reply",
    "Run",
    "Signal",
    "State",
    "Stopped",
    "Store",
    "Tool",
    "Unavailable",
    "Unrecorded",
    "classify",
    "current_call",
    "events",
    "open",
    "open_async",
    "verify_export",
]
