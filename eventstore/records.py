"""An event as the database holds it, and the hash that chains it to the one before."""

import dataclasses
import hashlib
import operator
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from firstcause.eventstore import bodies, catalog, codec
from firstcause.eventstore.clock import to_micros, to_time
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event

NO_HASH = bytes(32)
"""Stands before a run's first event, and for an absent restricted part."""

SEQ_BITS = 24
MAX_SEQ = 2**SEQ_BITS - 1

COPIED = "copied"
"""The first fact of an event that a fork has from another run. It names that run."""

EARLY = "early"
"""The fact of an error, and of its classification, that may quote arguments which the log still lacked."""

Facts = TypeVar("Facts", default=dict[str, Any])


def event_key(run_no: int, seq: int) -> int:
    """The run's number followed by the seq: one integer that orders and locates an event."""
    return run_no << SEQ_BITS | seq


@dataclass(slots=True)
class Record(Generic[Facts]):
    """`Record[ToolStarted.Facts]` is one whose type is known. All but the last two fields are as stored."""

    tenant: str
    run_id: str
    seq: int
    id: str
    type: str
    version: int
    step: int | None
    tool_call_id: str | None
    request_id: str | None
    caused_by: str | None
    at: int | None
    recorded_at: int
    recorded_by: str | None
    tool: str | None = None
    provider: str | None = None
    model: str | None = None
    category: str | None = None
    actor: str | None = None
    late: bool = False
    facts_json: bytes = b""
    hash: bytes = b""
    content: bytes = b""
    restricted: bytes | None = None
    facts: Facts = field(default_factory=dict)  # type: ignore[assignment]
    """In the newest version of the event's type."""
    upcast_to: int | None = None
    """That version, if the event is stored in an older one."""

    @property
    def happened_at(self) -> int:
        return self.recorded_at if self.at is None else self.at

    def note(self, facts: Facts) -> None:
        """Adds those of the facts that say something: an absent fact means null or false."""
        for name, value in facts.items():  # type: ignore[attr-defined]
            if value:
                self.facts[name] = value  # type: ignore[index]


def upcast(record: Record) -> Record:
    """For a record that has just been read, from a database or an export. What its hash covers stays."""
    version = catalog.version_to_read(record.type, record.version)
    if version != record.version:
        record.upcast_to = version
        record.facts = catalog.upcast_facts(record.type, record.version, record.facts)
    return record


_FIELDS = [each.name for each in dataclasses.fields(Record)]
ENVELOPE = tuple(_FIELDS[: _FIELDS.index("facts_json")])
envelope_of = operator.attrgetter(*ENVELOPE)


def chain_hash(
    previous: bytes, record: Record, content_digest: bytes, restricted_digest: bytes | None
) -> bytes:
    # Three parts of fixed length, then a JSON array that ends itself: no two events give the same bytes.
    envelope = codec.dumps(envelope_of(record))
    digests = previous + content_digest + (restricted_digest or NO_HASH)
    return hashlib.sha256(digests + envelope + record.facts_json).digest()


def content_of(record: Record, *, restricted: bool = False) -> tuple[Any, int | None]:
    """The event's `data`, upcast if need be, and its size in bytes: None once it is erased."""
    try:
        text = bodies.text_of(record.content)
        if text is None:
            return {}, None
        data = codec.loads(text)
        if restricted and record.restricted and (extra := bodies.text_of(record.restricted)):
            data["error"] |= codec.loads(extra)
    except ValueError:
        raise damaged(record.run_id, record.seq) from None
    if record.upcast_to:
        data = catalog.upcast_data(record.type, record.version, data)
    return data, len(text)


def as_written(record: Record) -> Record:
    """The record without the masked copy of its content, if it has one."""
    if not bodies.has_masked_copy(record.content):
        return record
    return dataclasses.replace(record, content=bodies.as_written(record.content))


def damaged(run_id: str, seq: int) -> Refused:
    return Refused("incompatible_store", f"event {seq} of run {run_id} is damaged: run firstcause verify")


def to_event(record: Record, data: Any, *, erased: bool = False) -> Event:
    facts = record.facts
    if "data" in facts:
        data, erased = facts["data"], False
    elif record.type == "tool.started" and not erased:
        data = {**data, "operation_id": facts.get("operation_id"), "attempt": facts.get("attempt")}
    recorded_at = to_time(record.recorded_at)
    return Event(
        run_id=record.run_id,
        seq=record.seq,
        id=record.id,
        type=record.type,
        version=record.upcast_to or record.version,
        step=record.step,
        tool_call_id=record.tool_call_id,
        request_id=record.request_id,
        caused_by=record.caused_by,
        at=recorded_at if record.at is None else to_time(record.at),
        recorded_at=recorded_at,
        recorded_by=record.recorded_by,
        tool=record.tool,
        provider=record.provider,
        model=record.model,
        category=record.category,
        actor=record.actor,
        late=record.late,
        erased=erased,
        facts=facts,
        data=data,
        hash=record.hash.hex(),
    )


def record_of(event: Event) -> Record:
    """The event's envelope and facts, which are all that the state's fold reads."""
    return Record(
        "",
        event.run_id,
        event.seq,
        event.id,
        event.type,
        event.version,
        event.step,
        event.tool_call_id,
        event.request_id,
        event.caused_by,
        None if event.at == event.recorded_at else to_micros(event.at),
        to_micros(event.recorded_at),
        event.recorded_by,
        event.tool,
        event.provider,
        event.model,
        event.category,
        event.actor,
        event.late,
        facts=event.facts,
    )


def read_event(record: Record) -> Event:
    """The event with its exact content."""
    data, size = content_of(record)
    return to_event(record, data, erased=size is None)
