"""Finds the runs that a seal of format 1 sums up, which tells only their number and their latest time.

That does not determine them once runs were restored or clocks were wrong, so the likely choices are tried in
turn. A wrong choice cannot pass, since the seal's digest decides.
"""

from collections.abc import Iterator
from itertools import islice, product
from typing import IO

from firstcause.eventstore.clock import to_micros
from firstcause.eventstore.records import Record
from firstcause.projections.proof.heads import LISTED_RUNS, Head
from firstcause.projections.proof.sketch import Sketch
from firstcause.projections.proof.views import DatedRest, Seal

# An admin writes these to many quiet runs at once, so one wrong clock can hide all of those.
_BY_ADMINS = ("run.erased", "run.adopted", "hold.placed", "hold.lifted", "restricted.read")
_LAST, _LAST_BUT_FOR_SLOW_ADMINS, _LAST_BUT_FOR_ADMINS = _ENDINGS = range(3)


class DatedRuns:
    def __init__(self, seal: Seal, rest: DatedRest, scratch: IO[bytes]) -> None:
        """`scratch` gets a line for each run that is old enough: when it began, and its possible heads."""
        self._scratch = scratch
        self._until = to_micros(rest.until)
        self._sealed_count = rest.runs
        self._listed = {run_id for run_id, _, _ in seal.heads}
        # In the sealed store, every summed-up run came after these.
        self._leading = {run_id for run_id, _, _ in seal.heads[:LISTED_RUNS]}
        self._leading_places: list[int] = []
        self._leading_began = 0
        self._count = self._began = self._previous_time = 0
        self._heads: list[Head] = []

    def see(self, record: Record) -> None:
        if record.seq == 1:
            self._close_run()
            self._began = record.recorded_at
            if record.run_id in self._leading:
                self._leading_places.append(self._count)
                self._leading_began = max(self._leading_began, self._began)
        if record.run_id not in self._listed and record.recorded_at <= self._until:
            head = Head.at(record)
            if record.type not in _BY_ADMINS or not self._heads:
                self._heads = [head] * len(_ENDINGS)
            # A writer whose clock is behind a run's last event takes that event's time.
            elif record.recorded_at > self._previous_time:
                self._heads[_LAST_BUT_FOR_SLOW_ADMINS] = head
            self._heads[_LAST] = head
        self._previous_time = record.recorded_at

    def _close_run(self) -> None:
        if self._heads:
            fields = [str(self._began), *(head.packed().hex() for head in self._heads)]
            self._scratch.write(" ".join(fields).encode() + b"\n")
            self._count += 1
            self._heads = []

    def sketches(self) -> Iterator[Sketch]:
        self._close_run()
        places = [0, *self._leading_places[:1], *self._leading_places[-1:]]
        places.append(max(self._count - self._sealed_count, 0))
        starts = dict.fromkeys([*((place, 0) for place in places), (0, self._leading_began)])
        for ending, (place, earliest) in product(_ENDINGS, starts):
            self._scratch.seek(0)
            runs = map(bytes.split, islice(self._scratch, place, None))
            chosen = (heads[ending] for began, *heads in runs if int(began) >= earliest)
            sketch = Sketch()
            for head in islice(chosen, self._sealed_count):
                sketch.add(bytes.fromhex(head.decode()))
            yield sketch
