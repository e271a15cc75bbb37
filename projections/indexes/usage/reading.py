"""Reads runs' model requests from the log, with the right counts of their tokens."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection

from firstcause.eventstore import scattered
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import BareLog, RunKey
from firstcause.eventstore.records import COPIED, MAX_SEQ, Record, content_of
from firstcause.eventstore.scattered import SeqRange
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

_BODIES_AT_ONCE = 100


class Request(NamedTuple):
    """The event that ended a model request, and the counts of its tokens."""

    run: RunKey
    record: Record
    counts: list[int]

    def charge(self, agent: str | None) -> Charge:
        record = self.record
        names = (agent or "", record.provider or "", record.model or "")
        is_failed = int(record.type == "model.failed")
        cost = tokens(record.facts, "cost")
        return Charge._make(
            [*self.run, record.seq, record.happened_at, *names, is_failed, *self.counts, cost]
        )


def is_charged(record: Record) -> bool:
    """The index and `run_usage` count the events that pass this. A summary may have taken no request."""
    return COPIED not in record.facts and (record.type in REPLIES or "cached" in record.facts)


def requests_in(connection: Connection, tenant: str, ranges: Sequence[SeqRange]) -> list[Request]:
    """Given one range for each run. Content is read only for the requests that version 0.1.0 stored."""
    envelopes = scattered.envelopes_in(connection, ranges, CHARGED_TYPES)
    found = [(run, record) for run, _, _ in ranges for record in envelopes[run.run_id] if is_charged(record)]
    right = _recounts(
        connection, tenant, [(run, each.seq) for run, each in found if needs_recount(each.facts)]
    )
    return [Request(run, each, right.get((run, each.seq)) or noted_counts(each.facts)) for run, each in found]


def recounts_to_keep(
    connection: Connection, tenant: str, runs: Sequence[RunKey]
) -> dict[RunKey, list[list[int]]]:
    """What each run's `run.erased` must hold, so that its counts outlive its content."""
    kept: dict[RunKey, list[list[int]]] = {run: [] for run in runs}
    for run, record, counts in requests_in(connection, tenant, list(map(SeqRange, runs))):
        if counts != noted_counts(record.facts):
            kept[run].append([record.seq, *counts])
    return kept


def data_of(record: Record) -> dict[str, Any] | None:
    """None if it is erased or damaged. One bad body must not hold up the index, and `verify` names it."""
    with suppress(Refused):
        data, size = content_of(record)
        if size is not None and isinstance(data, dict):
            return data
    return None


def _recounts(
    connection: Connection, tenant: str, events: Sequence[tuple[RunKey, int]]
) -> dict[tuple[RunKey, int], list[int] | None]:
    right: dict[tuple[RunKey, int], list[int] | None] = {}
    erased = set()
    for start in range(0, len(events), _BODIES_AT_ONCE):
        seqs: dict[RunKey, list[int]] = {}
        for run, seq in events[start : start + _BODIES_AT_ONCE]:
            seqs.setdefault(run, []).append(seq)
        runs = {run.run_id: run for run in seqs}
        for record in chain.from_iterable(scattered.at_seqs(connection, seqs).values()):
            run = runs[record.run_id]
            if (data := data_of(record)) is None:
                erased.add(run)
            else:
                right[run, record.seq] = recounted(record.type, data)
    for run in erased:
        if erasure := next(BareLog(connection, tenant, run).backwards(MAX_SEQ, "run.erased"), None):
            right |= {(run, seq): counts for seq, counts in kept_recounts(erasure.facts).items()}
    return right
