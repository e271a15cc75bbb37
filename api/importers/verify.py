"""Checks or reads an export file with no store."""

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from firstcause.api.importers.records import CountedBytes, NotJson, Value, values_in
from firstcause.api.scratch import scratch_file
from firstcause.api.seals import SealOrPath, load_seal
from firstcause.api.store import OnProgress
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.records import MAX_SEQ, read_event
from firstcause.eventstore.stored import Event
from firstcause.projections.proof import lines
from firstcause.projections.proof.chain import Chain, Damaged
from firstcause.projections.proof.export_check import ExportCheck
from firstcause.projections.proof.views import Verification


def verify_export(
    path: str | os.PathLike[str], seal: SealOrPath | None = None, on_progress: OnProgress | None = None
) -> Verification:
    """Checks an export with no store. `-` is standard input. Progress is in bytes."""
    sealed = None if seal is None else load_seal(seal)
    with scratch_file() as hashes, scratch_file() as scratch:
        check = ExportCheck(sealed, hashes, scratch)
        try:
            for found in _values_of(path, on_progress):
                if isinstance(found, NotJson):
                    check.fault(*found)
                    continue
                for value in found.value if isinstance(found.value, list) else [found.value]:
                    check.read(value, f"line {found.line}")
            return check.finish()
        except OSError as error:
            raise Unavailable(f"a temporary file cannot be written: {error.strerror}") from None


def events_in_export(path: str | os.PathLike[str], run_id: str) -> list[Event]:
    """The exact events of one run, each checked against its hash."""
    values = (found.value for found in _values_of(path, None) if not isinstance(found, NotJson))
    each_line = (line for value in values for line in (value if isinstance(value, list) else [value]))
    events: list[Event] = []
    reader = None
    try:
        for line in each_line:
            if lines.is_event_line(line) and lines.place_of(line)[0] == run_id:
                if line.get("withheld"):
                    detail = f"the export withholds content of run {run_id} that holds a credential"
                    raise Refused("invalid_request", detail)
                reader = reader or lines.RunLines(Chain(line.get("tenant"), run_id, exported_until=MAX_SEQ))
                events.append(read_event(reader.read(line)))
                if events[-1].seq == line["run_length"]:
                    break
        if reader is None:
            raise Refused("not_found", f"{path} is no export that holds run {run_id}")
        reader.finish()
    except Damaged as damage:
        raise Refused("invalid_request", f"the export {path} is damaged: {damage.problem.detail}") from None
    return events


def _values_of(path: str | os.PathLike[str], on_progress: OnProgress | None) -> Iterator[Value | NotJson]:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            size = os.path.getsize(path) if os.path.isfile(path) else None
            source = CountedBytes(stream)
            for found in values_in(source):
                yield found
                if on_progress:
                    on_progress(source.count, size)
    except OSError as error:
        raise Refused("invalid_request", f"the export {path} cannot be read: {error.strerror}") from None
