"""Reads an export, and restores its runs with their hashes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from firstcause.api.importers.format import EffectOf, Format, Importable, Unreadable
from firstcause.api.scratch import scratch_file
from firstcause.eventstore.stored import Event
from firstcause.projections.proof import lines


@dataclass
class _ExportedRun:
    run_id: str
    spool: IO[bytes]

    def save(self, store: Any) -> Iterable[Event]:
        with self.spool:
            self.spool.seek(0)
            store.restore(self.spool)
        stored: Iterable[Event] = store.events(self.run_id, exact=True)
        return stored


class Exports(Format):
    """Gathers each run's lines. The store checks them, since a server cannot take a client's word."""

    def __init__(self, effect_of: EffectOf) -> None:
        super().__init__(effect_of)
        self._run: _ExportedRun | None = None
        self._tally = lines.Tally()
        self._unended = False

    def recognises(self, record: Any) -> bool:
        return lines.is_event_line(record) or lines.is_end_line(record)

    def read(self, record: Any) -> Iterator[Importable]:
        self._unended = not lines.is_end_line(record)
        run_id, seq = lines.place_of(record)
        if self._run and (run_id != self._run.run_id or seq == 1):
            yield from self._gathered()
        if not self._unended:
            tally, self._tally = self._tally, lines.Tally()
            if fault := tally.fault_in(record):
                raise Unreadable(fault)
            return
        if run_id is None or seq is None:
            raise Unreadable("not an event of an export: it lacks its run_id or seq")
        self._run = self._run or _ExportedRun(run_id, scratch_file())
        self._run.spool.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        if seq == record["run_length"]:
            self._tally.add(seq, str(record["hash"]))
            yield from self._gathered()

    def _gathered(self) -> Iterator[Importable]:
        run, self._run = self._run, None
        if run:
            yield run

    def finish(self) -> Iterator[Importable | Unreadable]:
        yield from self._gathered()
        if self._unended:
            yield Unreadable(lines.CUT_SHORT)
