"""Queues a user's message for a worker, and starts its run if need be."""

import hashlib
from collections.abc import Mapping
from typing import Any

from firstcause.api.local.base import LocalBase
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Budget, new_event_id
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import check_name, draft_all, present


def send(
    store: LocalBase,
    run_id: str,
    message: Any,
    *,
    agent: str | None = None,
    message_id: str | None = None,
    labels: Mapping[str, str | int | float | bool] | None = None,
    budget: Budget | None = None,
) -> Event:
    """Under the run's lock from the start, since a worker has most likely appended since the last message."""
    if message is None:
        raise Refused("invalid_request", "message: it cannot be null")
    message_id = new_event_id() if message_id is None else message_id
    check_name("message_id", message_id)
    check_name("run_id", run_id)
    # Its own id follows from the message's, so that the store refuses the same id with other words.
    event_id = "queued-" + hashlib.sha256(message_id.encode()).hexdigest()[:32]
    data = {"message_id": message_id, "content": message}
    queued = draft_all([{"id": event_id, "type": "message.queued", "data": data}])
    advice = ": to start it, name its agent"
    with store.writer.locked(store.author, run_id, create=agent is not None, if_missing=advice) as locked:
        change, state = locked.change, locked.change.state
        if not state.seq:
            start = present(agent=agent, labels=labels, budget=budget)
            return change.append([*draft_all([{"type": "run.started", "data": start}]), *queued])[1]
        if agent is not None and agent != state.agent:
            raise Refused("invalid_request", f"agent: run {run_id} belongs to {state.agent or 'no agent'}")
        change.look_up([event_id])
        return change.append(queued)[0]
