"""Reads runs' charges from the log."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, or_, select

from firstcause.eventstore import log
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.feed import Stretch
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, Record, content_of, event_key
from firstcause.eventstore.tables import events, runs
from firstcause.projections.providers.provider import tokens
from firstcause.projections.usage.charges import (
    CHARGED_TYPES,
    REPLIES,
    Charge,
    kept_recounts,
    needs_recount,
    noted_counts,
    recounted,
)

_RUNS_AT_ONCE = 32
_BODIES_AT_ONCE = 100
RUNS = select(*runs.c["run_no", "run_id", "seq", "agent", "parent_id"])

# Always as many ranges, so that the statement is compiled once.
_ENVELOPES = log.ENVELOPES.add_columns(events.c.run_no).where(
    events.c.run_id.in_(bindparam("run_ids", expanding=True)),
    or_(
        *(
            events.c.event_key.between(bindparam(f"from{n}"), bindparam(f"to{n}"))
            for n in range(_RUNS_AT_ONCE)
        )
    ),
    unindexed(events.c.type).in_(bindparam("types", expanding=True)),
)
_WITH_CONTENT = log.RECORDS.add_columns(events.c.run_no).where(
    events.c.run_id.in_(bindparam("run_ids", expanding=True)),
    events.c.event_key.in_(bindparam("keys", expanding=True)),
)


class Found(NamedTuple):
    run: RunKey
    record: Record


class Request(NamedTuple):
    """The event that ended a model request, and the right counts of its tokens."""

    run: RunKey
    record: Record
    counts: list[int]

    def charge(self, agent: str | None) -> Charge:
        record = self.record
        names = (agent or "", record.provider or "", record.model or "")
        is_failed = int(record.type == "model.failed")
        numbers: list[Any] = [record.seq, record.happened_at, *names, is_failed, *self.counts]
        return Charge._make([*self.run, *numbers, tokens(record.facts, "cost")])


def is_charged(record: Record) -> bool:
    """Every count and cost that is shown, of a run or across runs, is of the events that pass this."""
    return record.type in REPLIES or (record.type in CHARGED_TYPES and "cached" in record.facts)


def requests_in(connection: Connection, tenant: str, stretches: Sequence[Stretch]) -> list[Request]:
    """Each run's in order. Only for those that version 0.1.0 stored is content read."""
    found = [each for each in envelopes_in(connection, stretches, CHARGED_TYPES) if is_charged(each.record)]
    old = [each for each in found if needs_recount(each.record.facts)]
    right: dict[tuple[RunKey, int], list[int] | None] = {}
    erased = set()
    for run, record, data in with_content(connection, old):
        right[run, record.seq] = recounted(record.type, data)
        if data is None:
            erased.add(run)
    for run in erased:
        erasures = log.BareLog(connection, tenant, run).backwards(MAX_SEQ, "run.erased")
        if erasure := next(erasures, None):
            right |= {(run, seq): counts for seq, counts in kept_recounts(erasure.facts).items()}
    return [
        Request(run, record, right.get((run, record.seq)) or noted_counts(record.facts))
        for run, record in found
    ]


def recounts_to_keep(connection: Connection, tenant: str, run: RunKey) -> list[list[int]]:
    """What `run.erased` must hold, so that the run's counts outlive its content."""
    return [
        [request.record.seq, *request.counts]
        for request in requests_in(connection, tenant, [whole(run)])
        if request.counts != noted_counts(request.record.facts)
    ]


def whole(run: RunKey, until: int = MAX_SEQ) -> Stretch:
    return Stretch(run, 1, until)


def envelopes_in(connection: Connection, stretches: Sequence[Stretch], types: Sequence[str]) -> list[Found]:
    found = []
    for start in range(0, len(stretches), _RUNS_AT_ONCE):
        some = stretches[start : start + _RUNS_AT_ONCE]
        ranges = {f"{end}{n}": -1 for n in range(_RUNS_AT_ONCE) for end in ("from", "to")}
        for n, (run, first_seq, last_seq) in enumerate(some):
            ranges[f"from{n}"], ranges[f"to{n}"] = (
                event_key(run.run_no, seq) for seq in (first_seq, last_seq)
            )
        given = {"run_ids": [each.run.run_id for each in some], "types": types, **ranges}
        found += [_found(row) for row in connection.execute(_ENVELOPES, given)]
    return sorted(found, key=lambda each: (each.run, each.record.seq))


def with_content(connection: Connection, envelopes: Sequence[Found]) -> Iterator[tuple[RunKey, Record, Any]]:
    """In any order, each with its data: None if that is erased or damaged, which `verify` reports."""
    for start in range(0, len(envelopes), _BODIES_AT_ONCE):
        some = envelopes[start : start + _BODIES_AT_ONCE]
        keys = [event_key(run.run_no, record.seq) for run, record in some]
        given = {"run_ids": list({run.run_id for run, _ in some}), "keys": keys}
        for run, record in map(_found, connection.execute(_WITH_CONTENT, given).all()):
            data, size = None, None
            with suppress(Refused):
                data, size = content_of(record)
            yield run, record, None if size is None else data


def _found(row: Any) -> Found:
    return Found(RunKey(row.run_no, row.run_id), log.to_record(row[:-1]))
