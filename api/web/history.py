"""What people have said of a run, as its log has it."""

from collections.abc import Iterable

from sqlalchemy import Connection

from firstcause.api import narration
from firstcause.api.access.caller import Caller
from firstcause.api.local.store import LOCAL_AUTHOR
from firstcause.api.web.reading import masked
from firstcause.eventstore import scattered
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event

OF_A_CALL = ("decision.recorded", "receipt.checked", "decision.withdrawn")
OF_A_RUN = ("run.cancelled", "run.reopened")


def newest(
    caller: Caller,
    run_id: str,
    kinds: Iterable[str],
    count: int,
    step: int | None = None,
    tool_call_id: str | None = None,
) -> list[Event]:
    """The newest events of these types, masked and in order."""
    found: list[Event] = []
    for kind in kinds:
        query = EventQuery(run_id=run_id, type=kind, step=step, tool_call_id=tool_call_id, last=count)
        found += caller.event_page(query).items
    return sorted(found, key=lambda event: event.seq)[-count:]


def latest_answers(connection: Connection, tenant: str, run: RunKey, count: int) -> list[Event]:
    """What people have said of the run or of any of its calls, masked and in order."""
    found = scattered.of_types(connection, tenant, [run], (*OF_A_CALL, *OF_A_RUN), slice(-count, None))
    return [masked(record) for record in found[run.run_id][-count:]]


def via(event: Event) -> str | None:
    """An actor is only claimed. This is the name of the token that sent the event, where that differs."""
    is_other = event.actor and event.recorded_by not in (None, LOCAL_AUTHOR, event.actor)
    return event.recorded_by if is_other else None


def in_words(event: Event) -> str:
    sender = via(event)
    return narration.summary(event) + (f" (via {sender})" if sender else "")


def event_at(
    caller: Caller, run_id: str, seq: int, *, exact: bool = False, restricted: bool = False
) -> Event:
    query = EventQuery(run_id=run_id, after_seq=max(seq - 1, 0), exact=exact, restricted=restricted)
    found = caller.event_page(query, limit=1).items if seq else []
    if not found:
        raise Refused("not_found", f"run {run_id} has no event {seq}")
    return found[0]
