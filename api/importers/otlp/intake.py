"""Stores a trace's spans in its run, once each, whichever servers they reach and in whatever order."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import tenacity

from firstcause.api.importers.format import EffectOf, Standalone
from firstcause.api.importers.otlp import conventions, roots
from firstcause.api.importers.otlp.batch import Batch
from firstcause.api.importers.otlp.continuation import close_paused_runs
from firstcause.api.importers.otlp.notes import Known
from firstcause.api.importers.otlp.recall import keep, recall
from firstcause.api.importers.otlp.spans import Span, moment
from firstcause.api.importers.otlp.translation import Translation
from firstcause.api.importers.otlp.values import as_name
from firstcause.api.importers.snapshots import declared
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.records import Record
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present

_TRIES = 12
_EVENTS_OF_A_SPAN = 3
# Correctness rests on `expected_seq`. These only keep one process's requests from racing each other.
_TURNS = [threading.Lock() for _ in range(64)]


@dataclass
class Trace(Standalone):
    run_id: str
    spans: list[Span]
    effect_of: EffectOf
    is_whole: bool
    """No more of it is to come."""
    unused_root: Span | None = field(init=False)
    """A span among these that may yet end the run, but cannot until more has come."""
    _known_as_new: Known | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.unused_root = roots.plain_root_among(self.spans)

    @property
    def is_about_an_agent(self) -> bool:
        return any(conventions.role_of(span) != "plain" for span in self.spans)

    @property
    def size(self) -> int:
        return _EVENTS_OF_A_SPAN * len(self.spans)

    def as_new(self) -> list[dict[str, Any]]:
        if not self.is_about_an_agent:
            return []
        self._known_as_new = Known()
        return self._first_events(self._known_as_new)

    def after_new(self, store: Any, stored: list[Record]) -> None:
        known, self._known_as_new = self._known_as_new, None
        if known:
            self._finish(store, known, stored)
            self._complete_from_a_server(store)

    def save(self, store: Any) -> Iterable[Event]:
        self.add_to(store)
        self._complete_from_a_server(store)
        stored: Iterable[Event] = store.events(self.run_id)
        return stored

    def _complete_from_a_server(self, store: Any) -> None:
        """The root that a file lacks may have been sent to a server."""
        if self.is_whole and hasattr(store, "waiting_roots") and all(span.parent_id for span in self.spans):
            add_waiting_roots(store, [self])

    def add_to(self, store: Any) -> bool:
        """Stores all that is new, or none of it. False if the trace has no run and these spans begin none."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_lost_a_race),
            wait=tenacity.wait_random_exponential(multiplier=0.005, max=0.3),
            stop=tenacity.stop_after_attempt(_TRIES),
        )
        try:
            return retrying(self._try_in_turn, store)
        except tenacity.RetryError:
            raise Unavailable(
                f"other writers keep adding to run {self.run_id}: send the spans again"
            ) from None

    def _try_in_turn(self, store: Any) -> bool:
        with _TURNS[hash(self.run_id) % len(_TURNS)]:
            return self._try(store)

    def _try(self, store: Any) -> bool:
        seq = self._last_seq(store)
        if seq == 0 and not self.is_about_an_agent:
            return False
        known = recall(store, self.run_id) if seq else Known()
        events = self._further_events(store, known) if seq else self._first_events(known)
        self._finish(store, known, store.observe(self.run_id, events, expected_seq=seq) if events else [])
        return True

    def _finish(self, store: Any, known: Known, stored: list[Event] | list[Record]) -> None:
        close_paused_runs(store, self.run_id, self.spans, known)
        if self.unused_root and (known.ending or self.unused_root.id in known.notes):
            self.unused_root = None
        keep(known, stored)

    def _first_events(self, known: Known) -> list[dict[str, Any]]:
        batch = Batch(self.spans, is_whole=self.is_whole)
        events = _translated(known, batch, lambda step: [])
        return [self._start(batch), *events] if events else []

    def _further_events(self, store: Any, known: Known) -> list[dict[str, Any]]:
        def responses_of(step: int) -> list[Any]:
            return [e.data for e in store.events(self.run_id, step=step, type="model.responded", exact=True)]

        batch = Batch([span for span in self.spans if span.id not in known.notes], is_whole=self.is_whole)
        return _translated(known, batch, responses_of)

    def _last_seq(self, store: Any) -> int:
        try:
            state = store.state(self.run_id)
        except Refused as refusal:
            if refusal.code == "not_found":
                return 0
            raise
        if state.mode != "observed":
            raise Refused("forbidden", f"run {self.run_id} is guarded, and telemetry never writes into one")
        if state.erased:
            raise Refused("forbidden", f"run {self.run_id} was erased, and takes no more spans")
        return int(state.seq)

    def _start(self, batch: Batch) -> dict[str, Any]:
        spans = sorted(batch.in_order, key=lambda span: (span.start, -span.end))
        work = [span for span in spans if batch.roles[span.id] != "plain"]
        tools = {name for span in work for name in conventions.offered_tools_of(span)}
        tools |= {conventions.call_of(span).name for span in work if batch.roles[span.id] == "tool"}
        service = as_name(work[0].service)
        service = None if service and service.startswith("unknown_service") else service
        data = present(
            agent=next(filter(None, map(conventions.agent_of, work)), service),
            mode="observed",
            tools=declared(tools, self.effect_of),
            labels=present(
                source="otlp",
                service=service,
                conversation_id=next(filter(None, map(conventions.conversation_of, work)), None),
            ),
        )
        return present(id="start", type="run.started", at=moment(spans[0].start), data=data)


def add_waiting_roots(store: Any, traces: Sequence[Trace]) -> None:
    """Call it once these traces' spans are stored. A root that is still of no use goes on waiting."""
    by_id, waiting = {trace.run_id: trace for trace in traces}, store.waiting_roots()
    for root in waiting.find(list(by_id)):
        rest = replace(
            by_id[root.trace_id], spans=[roots.from_stored(root.trace_id, root.span)], is_whole=False
        )
        with suppress(Refused):  # the request that brought it has had its answer
            rest.add_to(store)
            if rest.unused_root:
                continue
        waiting.drop(root)


def _translated(
    known: Known, batch: Batch, stored_responses: Callable[[int], list[Any]]
) -> list[dict[str, Any]]:
    """What the model said last stands for an output that the root span lacks."""
    events = Translation(known, batch).run()
    if events and events[-1]["type"] == "run.completed" and not events[-1]["data"] and known.turn:
        said = [event["data"] for event in events if event["type"] == "model.responded"]
        said = said or stored_responses(known.turn.step)
        events[-1]["data"] = present(output=said[-1].get("content") if said else None)
    return events


def _lost_a_race(error: BaseException) -> bool:
    return isinstance(error, Refused) and error.code in ("seq_conflict", "id_conflict")


def traces_of(spans: Iterable[Span], effect_of: EffectOf, *, are_whole: bool) -> list[Trace]:
    """In the order of each one's first span."""
    by_trace: dict[str, dict[str, Span]] = {}
    for span in spans:
        by_trace.setdefault(span.trace_id, {}).setdefault(span.id, span)
    return [
        Trace(trace_id, list(found.values()), effect_of, are_whole) for trace_id, found in by_trace.items()
    ]
