"""Makes a seal of where each run ends, and checks a later history against one."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from pydantic import ValidationError

from firstcause.eventstore.clock import to_micros, to_time
from firstcause.eventstore.errors import Refused, describe
from firstcause.eventstore.records import NO_HASH, Record
from firstcause.projections.proof.sketch import Sketch
from firstcause.projections.proof.views import Problem, Seal, SealedRest

LISTED_RUNS = 500
QUIET_MICROS = 60_000_000
"""No append that commits after a seal was recorded this long before it, if writers' clocks roughly agree."""

_SEQ_BYTES = 4


class Head(NamedTuple):
    run_id: str
    seq: int
    hash: bytes

    def packed(self) -> bytes:
        return self.seq.to_bytes(_SEQ_BYTES) + self.hash + self.run_id.encode()

    @classmethod
    def unpacked(cls, item: bytes) -> "Head":
        end = _SEQ_BYTES + len(NO_HASH)
        return cls(
            item[end:].decode(errors="replace"), int.from_bytes(item[:_SEQ_BYTES]), item[_SEQ_BYTES:end]
        )


FindAgain = Callable[[Collection[Head]], Iterable[Head]]
"""Those of the heads that the history has after all. A slow clock or a restore can hide a summed-up one."""


def make_seal(tenant: str, heads: Iterable[tuple[Head, int]], now: int, *, list_all: bool = False) -> Seal:
    """Each head comes with the time of its event. For a quiet run, that time is enough to find it again."""
    quiet = now - QUIET_MICROS
    listed: list[tuple[str, int, str]] = []
    rest = Sketch()
    # As early as it can be, so that as few later events as possible look like sealed ones.
    until = events = 0
    for head, recorded_at in heads:
        events += head.seq
        if list_all or len(listed) < LISTED_RUNS or recorded_at > quiet:
            listed.append((head.run_id, head.seq, head.hash.hex()))
        else:
            rest.add(head.packed())
            until = max(until, recorded_at)
    sketch = [f"{cell:x}" for cell in rest.cells]
    summary = SealedRest(until=to_time(until), runs=rest.count, digest=rest.digest(), sketch=sketch)
    return Seal(
        firstcause_seal=1,
        tenant=tenant,
        sealed_at=to_time(now),
        runs=len(listed) + rest.count,
        events=events,
        heads=listed,
        rest=summary if rest.count else None,
    )


def parse_seal(document: bytes) -> Seal:
    try:
        return Seal.model_validate(json.loads(document))
    except ValidationError as error:
        raise Refused("invalid_request", f"this is not a seal: {describe(error)}") from None
    except (ValueError, RecursionError):
        raise Refused("invalid_request", "this is not a seal: it is not one whole JSON document") from None


class SealCheck:
    """Give it every event whose hash has been checked, run by run in the store's order, and each run once."""

    def __init__(self, seal: Seal) -> None:
        self._seal = seal
        self._listed = {run_id: Head(run_id, seq, bytes.fromhex(hash)) for run_id, seq, hash in seal.heads}
        self._reached: dict[str, Head] = {}
        self._until = to_micros(seal.rest.until) if seal.rest else 0
        self._candidates = [Sketch()]
        """The summed-up runs are the first quiet ones: of all, or else from the first listed run on."""
        self._quiet_head: Head | None = None

    def see(self, record: Record) -> None:
        if record.seq == 1:
            self._close_run()
        if record.tenant != self._seal.tenant:
            return
        head = Head(record.run_id, record.seq, record.hash)
        if sealed := self._listed.get(record.run_id):
            if not self._reached and self._candidates[0].count:
                self._candidates.append(Sketch())
            if record.seq <= sealed.seq:
                self._reached[record.run_id] = head
        elif record.recorded_at <= self._until:
            self._quiet_head = head

    def _close_run(self) -> None:
        head, self._quiet_head = self._quiet_head, None
        if head and self._seal.rest:
            for sketch in self._candidates:
                # Past the sealed number come old runs that were restored since.
                if sketch.count < self._seal.rest.runs:
                    sketch.add(head.packed())

    def problems(self, find_again: FindAgain) -> Iterator[Problem]:
        self._close_run()
        for sealed in self._listed.values():
            if (found := self._reached.get(sealed.run_id)) != sealed:
                yield _differs(sealed, found)
        if self._seal.rest:
            yield from self._problems_of(self._seal.rest, find_again)

    def _problems_of(self, rest: SealedRest, find_again: FindAgain) -> Iterator[Problem]:
        cells = [int(cell, 16) for cell in rest.sketch]
        for sketch in self._candidates:
            gone, new, complete = sketch.differences(cells)
            if complete:
                break
        instead = {head.run_id: head for head in map(Head.unpacked, new)}
        missed = set(map(Head.unpacked, gone))
        lost = sorted(missed.difference(find_again(missed))) if missed else []
        for sealed in lost:
            yield _differs(sealed, instead.get(sealed.run_id))
        if not complete:
            yield Problem(kind="seal", detail="more runs differ from the seal than it can name")
        elif not lost and sketch.digest(gone, without=new) != rest.digest:
            yield Problem(kind="seal", detail="the runs that the seal sums up do not give its digest")


def _differs(sealed: Head, found: Head | None) -> Problem:
    if found is None:
        seq, detail = 1, f"the run is gone: it was sealed with {sealed.seq} events"
    elif found.seq < sealed.seq:
        seq, detail = found.seq + 1, f"the run was cut short: it was sealed with {sealed.seq} events"
    else:
        seq, detail = sealed.seq, "the history up to here was rewritten: its hash is not the sealed one"
    return Problem(kind="seal", run_id=sealed.run_id, seq=seq, detail=detail)
