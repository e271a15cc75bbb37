"""Tells an event that is sent again from a new one, and from another that has the same id."""

from collections.abc import Mapping

from firstcause.eventstore import bodies, codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import Record, as_written, content_of
from firstcause.projections.drafts import Draft
from firstcause.projections.run.digests import digest
from firstcause.projections.run.state import RunState

_OUTCOMES = ("tool.succeeded", "tool.failed", "receipt.checked")
_LINKS = ("type", "tool_call_id", "request_id", "caused_by")


def resent_ids(
    drafts: list[Draft], stored: Mapping[str, Record], state: RunState, epoch: int | None, key: bytes
) -> set[str]:
    """Those of the drafts that are answered from the log, and not judged again."""
    resent = set()
    known = [(draft, record) for draft in drafts if (record := stored.get(draft.event.id))]
    outcomes = {(each.step, each.tool_call_id): each.seq for _, each in known if each.type in _OUTCOMES}
    for draft, record in known:
        check_same(draft, record, key)
        # A start that is resent with its outcome is history, and asks no leave.
        told = outcomes.get((record.step, record.tool_call_id), 0) > record.seq
        if told or not _must_be_judged_again(record, state, epoch):
            resent.add(record.id)
    return resent


def _must_be_judged_again(record: Record, state: RunState, epoch: int | None) -> bool:
    """Only the worker that got leave for a write may be told so twice, and only until it has acted."""
    if record.type != "tool.started" or not state.guarded:
        return False
    call = state.find(record.tool_call_id, record.step)
    if call is None or call.effect != "write":
        return False
    still_open = call.in_flight and call.newest_attempt == record.facts["attempt"]
    return not (still_open and epoch == state.epoch == record.facts.get("epoch"))


def check_same(draft: Draft, record: Record, key: bytes) -> None:
    """A writer's clock may differ between two sendings, and erased content cannot be compared."""
    event, record = draft.event, as_written(record)
    # The store itself fills in a step, and the call of a reclassified error.
    same = event.step in (None, record.step) and all(
        getattr(event, name) == getattr(record, name)
        for name in _LINKS
        if (event.type, name) != ("error.reclassified", "tool_call_id")
    )
    if same and bodies.text_of(record.content) not in (None, draft.text):
        if as_sent := record.facts.get("as_sent"):
            same = as_sent == digest(key, draft.data)
        else:
            same = codec.canonical(content_of(record)[0]) == codec.canonical(draft.data)
    if not same:
        raise Refused(
            "id_conflict", f"event {event.id} is already stored, as seq {record.seq}, with other content"
        )
