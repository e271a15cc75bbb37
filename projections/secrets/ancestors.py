"""Finds the secrets that a child run was handed: those of the call that runs it, and of the calls above."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from firstcause.eventstore import log
from firstcause.eventstore.block_index import BLOCK, first_with
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, Record, as_written, content_of, event_key
from firstcause.eventstore.tables import events, runs
from firstcause.projections.secrets.echoes import arguments_named_in, secrets_of

_RUN_NO = select(runs.c.run_no).where(log.NAMED_RUN)
_BLOCKS_OF_STEP = (
    select(func.min(events.c.seq), func.max(events.c.seq))
    .where(events.c.run_id == bindparam("run_id"), events.c.tenant == bindparam("tenant"))
    .where(first_with("step", bindparam("step")))
    .where(events.c.event_key.between(bindparam("first"), bindparam("last")))
)


class HandedDown(NamedTuple):
    secrets: tuple[str, ...]
    is_complete: bool
    """False if a run above is missing, erased or damaged."""


def handed_down(connection: Connection, start: Record) -> HandedDown:
    """`start` is the child's first event."""
    secrets: list[str] = []
    seen = {start.run_id}  # observed runs may name each other
    try:
        while (parent := start.facts.get("parent")) and parent.get("tool_call_id"):
            if parent["run_id"] in seen:
                break
            seen.add(parent["run_id"])
            run_no = connection.scalar(_RUN_NO, {"tenant": start.tenant, "run_id": parent["run_id"]})
            run = RunKey(run_no or 0, parent["run_id"])
            above = None if run_no is None else next(log.read_run(connection, run, until=1), None)
            if above is None or content_of(above)[1] is None:
                return HandedDown(tuple(secrets), is_complete=False)
            for arguments in _arguments_of_call(connection, start.tenant, run, parent):
                secrets += secrets_of(arguments)
            start = above
    except (Refused, ValueError):
        return HandedDown(tuple(secrets), is_complete=False)
    return HandedDown(tuple(secrets), is_complete=True)


def _arguments_of_call(
    connection: Connection, tenant: str, run: RunKey, call: dict[str, Any]
) -> Iterator[Any]:
    """Only the call's step is read, or each child of a long run would read all of it."""
    step, after, until = call.get("step"), 0, MAX_SEQ
    if step is not None:
        keys = {"first": event_key(run.run_no, 1), "last": event_key(run.run_no, MAX_SEQ)}
        named = {"tenant": tenant, "run_id": run.run_id, "step": step}
        first, last = connection.execute(_BLOCKS_OF_STEP, named | keys).one()
        if first is None:
            return
        after, until = first - 1, last + BLOCK
    for record in log.read_run(connection, run, after=after, until=until):
        if step in (None, record.step) and (record.tool_call_id or "calls" in record.facts):
            data = content_of(as_written(record))[0]
            for call_id, arguments in arguments_named_in(record.type, record.tool_call_id, data):
                if call_id == call["tool_call_id"]:
                    yield arguments
