"""Makes a seal of where each run ends, and checks a later history against one."""

import json
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO

from pydantic import ValidationError

from firstcause.eventstore.clock import to_time
from firstcause.eventstore.errors import Refused, describe
from firstcause.eventstore.records import Record
from firstcause.projections.proof.dated_runs import DatedRuns
from firstcause.projections.proof.heads import LISTED_RUNS, Head
from firstcause.projections.proof.sketch import Sketch
from firstcause.projections.proof.views import MARK_BYTES, MarkedRest, Problem, Seal, SealedRest

FindNearest = Callable[[Collection[Head]], Iterable[Head]]
"""For each head whose run the history has: its event with that seq, or else the run's last."""


def make_seal(tenant: str, heads: Iterable[Head], now: int, *, list_all: bool = False) -> Seal:
    listed: list[tuple[str, int, str]] = []
    summed, marks, events = Sketch(), [], 0
    for head in heads:
        events += head.seq
        if list_all or len(listed) < LISTED_RUNS:
            listed.append((head.run_id, head.seq, head.hash.hex()))
        else:
            summed.add(head.packed())
            marks.append(head.hash[:MARK_BYTES])
    marks.sort()
    rest = MarkedRest(
        runs=summed.count,
        digest=summed.digest(),
        sketch=[f"{cell:x}" for cell in summed.cells],
        marks=b64encode(b"".join(marks)).decode(),
    )
    return Seal(
        firstcause_seal=2 if marks else 1,
        tenant=tenant,
        sealed_at=to_time(now),
        runs=len(listed) + summed.count,
        events=events,
        heads=listed,
        rest=rest if marks else None,
    )


def parse_seal(document: bytes) -> Seal:
    try:
        return Seal.model_validate(json.loads(document))
    except ValidationError as error:
        raise Refused("invalid_request", f"this is not a seal: {describe(error)}") from None
    except (ValueError, RecursionError):
        raise Refused("invalid_request", "this is not a seal: it is not one whole JSON document") from None


class _MarkedRuns:
    """Picks the summed-up heads out of any history by their hashes, whatever its order and its times."""

    def __init__(self, rest: MarkedRest) -> None:
        self._marks = b64decode(rest.marks)
        self._places = range(rest.runs)
        self._sketch = Sketch()

    def see(self, record: Record) -> None:
        mark = record.hash[:MARK_BYTES]
        # Another event that has a mark by chance does no harm: the sketch names it, and it is taken out.
        if self._mark_at(bisect_left(self._places, mark, key=self._mark_at)) == mark:
            self._sketch.add(Head.at(record).packed())

    def _mark_at(self, place: int) -> bytes:
        return self._marks[place * MARK_BYTES : (place + 1) * MARK_BYTES]

    def sketches(self) -> Iterator[Sketch]:
        yield self._sketch


class SealCheck:
    """Give it every event whose hash has been checked, run by run in the store's order, and each run once."""

    def __init__(self, seal: Seal, scratch: IO[bytes]) -> None:
        self._seal = seal
        self._listed = {run_id: Head(run_id, seq, bytes.fromhex(hash)) for run_id, seq, hash in seal.heads}
        self._reached: dict[str, Head] = {}
        self._summed: _MarkedRuns | DatedRuns | None = None
        if isinstance(seal.rest, MarkedRest):
            self._summed = _MarkedRuns(seal.rest)
        elif seal.rest:
            self._summed = DatedRuns(seal, seal.rest, scratch)

    def see(self, record: Record) -> None:
        if record.tenant != self._seal.tenant:
            return
        if (sealed := self._listed.get(record.run_id)) and record.seq <= sealed.seq:
            self._reached[record.run_id] = Head.at(record)
        if self._summed:
            self._summed.see(record)

    def problems(self, find_nearest: FindNearest) -> Iterator[Problem]:
        for sealed in self._listed.values():
            if (found := self._reached.get(sealed.run_id)) != sealed:
                yield _differs(sealed, found)
        if self._seal.rest and self._summed:
            yield from _problems_of(self._seal.rest, self._summed.sketches(), find_nearest)


def _problems_of(
    rest: SealedRest, sketches: Iterable[Sketch], find_nearest: FindNearest
) -> Iterator[Problem]:
    cells = [int(cell, 16) for cell in rest.sketch]
    missed: set[Head] = set()
    for sketch in sketches:
        gone, new, complete = sketch.differences(cells)
        missed.update(map(Head.unpacked, gone))
        if complete:
            break
    nearest = {head.run_id: head for head in find_nearest(missed)} if missed else {}
    lost = sorted(missed.difference(nearest.values()))
    for sealed in lost:
        yield _differs(sealed, nearest.get(sealed.run_id))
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
