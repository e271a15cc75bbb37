"""Traces in files: OTLP/JSON as a collector writes it, and the exports of Tempo and Jaeger."""

import pickle
from collections.abc import Iterable, Iterator
from typing import IO, Any

from firstcause.api.importers.format import EffectOf, Format, Importable, Unreadable
from firstcause.api.importers.otlp import jaeger
from firstcause.api.importers.otlp.intake import traces_of
from firstcause.api.importers.otlp.spans import Span, read_export
from firstcause.api.scratch import scratch_file


class Traces(Format):
    """A trace may be spread over the whole file, so its spans wait in a scratch file until the end."""

    def __init__(self, effect_of: EffectOf) -> None:
        super().__init__(effect_of)
        self.broken: list[Unreadable] = []
        self._waiting: IO[bytes] | None = None
        self._places: dict[str, list[int]] = {}
        """Where each trace's spans are in that file."""

    def recognises(self, record: Any) -> bool:
        return _reader_of(record) is not None

    def read(self, record: Any) -> Iterable[Importable]:
        for item in _reader_of(record) or ():
            if isinstance(item, Span):
                self._put_aside(item)
            else:
                self.broken.append(item)
        return ()

    def _put_aside(self, span: Span) -> None:
        self._waiting = self._waiting or scratch_file()
        self._places.setdefault(span.trace_id, []).append(self._waiting.tell())
        pickle.dump(span, self._waiting)

    def finish(self) -> Iterable[Importable | Unreadable]:
        if self._waiting:
            with self._waiting as waiting:
                yield from self._runs(waiting)
        yield from self.broken

    def _runs(self, waiting: IO[bytes]) -> Iterator[Importable]:
        has_a_run = False
        for places in self._places.values():
            [trace] = traces_of(
                (_span_at(waiting, place) for place in places), self.effect_of, are_whole=True
            )
            if trace.is_about_an_agent:
                has_a_run = True
                yield trace
        if not has_a_run:
            self.broken.append(
                Unreadable("no span has GenAI or OpenInference attributes, so there is no run")
            )


def _span_at(waiting: IO[bytes], place: int) -> Span:
    waiting.seek(place)
    span: Span = pickle.load(waiting)
    return span


def _reader_of(record: Any) -> Iterator[Span | Unreadable] | None:
    """Lazy: nothing is read, and so nothing raised, until it is iterated."""
    match record:
        case {"resourceSpans": _} | {"resource_spans": _} | {"batches": [{"resource": _}, *_]}:
            return read_export(record)
        case {"trace": {"resourceSpans": _} as export} | {"result": {"resourceSpans": _} as export}:
            return read_export(export)
        case {"data": [{"traceID": _, "spans": _}, *_] as traces}:
            return (span for trace in traces for span in jaeger.read_trace(trace))
        case {"traceID": _, "spans": _}:
            return jaeger.read_trace(record)
    return None
