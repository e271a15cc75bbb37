"""An event-sourced log for AI agent runs: resume safely, find the first cause, audit everything."""

from firstcause.api.asynchronous import AsyncStore
from firstcause.api.backends import open, open_async
from firstcause.api.importers.verify import verify_export
from firstcause.api.replays import replay, replay_async
from firstcause.api.store import Store
from firstcause.eventstore import events
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.events import Budget
from firstcause.eventstore.signals import Classification, NotApplied, Signal
from firstcause.eventstore.stored import Event
from firstcause.projections.causes import Causes
from firstcause.projections.classification import classify
from firstcause.projections.policy import Policy
from firstcause.projections.run.views import State
from firstcause.recorder.context import CallContext, current_call
from firstcause.recorder.outcomes import Cancelled, Failed, Paused, Rejected, Stopped, Unrecorded
from firstcause.recorder.replay.views import Replay
from firstcause.recorder.replies import Reply
from firstcause.recorder.run import AsyncRun, Run
from firstcause.recorder.tools import Receipt, Tool
from firstcause.recorder.worker.worker import Worker

__all__ = [
    "AsyncRun",
    "AsyncStore",
    "Budget",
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
    "Replay",
    "Reply",
    "Run",
    "Signal",
    "State",
    "Stopped",
    "Store",
    "Tool",
    "Unavailable",
    "Unrecorded",
    "Worker",
    "classify",
    "current_call",
    "events",
    "open",
    "open_async",
    "replay",
    "replay_async",
    "verify_export",
]
