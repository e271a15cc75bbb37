"""One page of a run's events, grouped by step. A page is a fixed range of `seq`, so links to it last."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from firstcause.api import narration
from firstcause.api.local.store import LocalStore
from firstcause.api.narration.events import NEWER, NO_CALL
from firstcause.api.narration.minor import is_bookkeeping, is_told_by_another
from firstcause.api.web.history import OF_A_CALL, OF_A_RUN, via
from firstcause.api.web.text import Excerpt, clock, excerpt
from firstcause.eventstore.catalog import OWN_EVENTS, is_newer
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import RunSummary

EVENTS_A_PAGE = 200
_CALLS_SHOWN = 20
_BEGUN_BY = {
    "model.responded": "model.requested",
    "model.failed": "model.requested",
    "tool.succeeded": "tool.started",
    "tool.failed": "tool.started",
}
_DECIDED = {"approve": "approved", "reject": "rejected", "supply": "answered"}


@dataclass
class Entry:
    event: Event
    """Without its content, of which `parts` keeps what is shown."""
    title: str
    kind: str
    parts: list[Excerpt]
    notes: list[str]
    took: timedelta | None = None
    continued_in: str | None = None


@dataclass
class Step:
    number: int | None
    seq: int
    entries: list[Entry] = field(default_factory=list)
    model: str | None = None
    tokens: int = 0
    first: datetime | None = None
    last: datetime | None = None


def page_of(seq: int) -> int:
    return max(seq - 1, 0) // EVENTS_A_PAGE + 1


def timeline(
    store: LocalStore, run: RunSummary, seqs: range, *, every: bool, wanted: int | None
) -> list[Step]:
    """Minor events are left out, unless `every` or `wanted` asks for them."""
    steps: list[Step] = []
    begun: dict[tuple[Any, ...], Event] = {}
    for event in islice(store.events(run.run_id, after_seq=seqs.start - 1), len(seqs)):
        if not steps or _begins_group(event, steps[-1]):
            steps.append(Step(event.step, event.seq))
        step, timed = steps[-1], has_clock(run, event)
        step.model = step.model or event.model
        step.tokens += sum(event.facts.get("usage", ()))
        # The store's own events carry its clock, not the writer's.
        if timed and event.type not in OWN_EVENTS:
            step.first, step.last = (
                min(step.first or event.at, event.at),
                max(step.last or event.at, event.at),
            )
        if event.type in _BEGUN_BY.values():
            begun[event.type, event.step, event.tool_call_id] = event
        if not (every or event.seq == wanted) and _is_minor(run, event):
            continue
        entry = describe(event)
        if timed and event.type in _BEGUN_BY:
            start = begun.get((_BEGUN_BY[event.type], event.step, event.tool_call_id))
            start = start or (_start_before(store, event) if seqs.start > 1 else None)
            same_attempt = start and start.facts.get("attempt") == event.facts.get("attempt")
            entry.took = event.at - start.at if start and same_attempt and start.at < event.at else None
        if not every and step.entries and _says_nothing_more(step.entries[-1], event, wanted):
            step.entries.pop()
        step.entries.append(entry)
    return [step for step in steps if step.entries]


def has_clock(run: RunSummary, event: Event) -> bool:
    """An imported event with no time of its own has that of its import, which says nothing of the run."""
    return run.mode == "guarded" or event.at != event.recorded_at


def _begins_group(event: Event, step: Step) -> bool:
    if event.step is not None:
        return event.step != step.number
    return (
        step.number is not None
        and event.type.startswith(("message.", "run."))
        and event.type != "run.resumed"
    )


def _is_minor(run: RunSummary, event: Event) -> bool:
    return is_bookkeeping(event) or is_told_by_another(event, run)


def _says_nothing_more(before: Entry, event: Event, wanted: int | None) -> bool:
    """A call's plain start, when its outcome follows at once."""
    start = before.event
    plain = start.type == "tool.started" and not (before.parts or before.notes) and start.seq != wanted
    return plain and _BEGUN_BY.get(event.type) == start.type and event.tool_call_id == start.tool_call_id


def _start_before(store: LocalStore, end: Event) -> Event | None:
    """For a call or request that began on the page before."""
    query = EventQuery(
        run_id=end.run_id, step=end.step, tool_call_id=end.tool_call_id, type=_BEGUN_BY[end.type], last=5
    )
    return next((start for start in reversed(store.event_page(query).items) if start.seq < end.seq), None)


def describe(event: Event) -> Entry:
    known = not is_newer(event.type, event.version) and isinstance(event.data, dict)
    data = {**event.facts, **event.data} if known else {}
    title, kind, parts = _told(event, data) if known else _as_it_is(event)
    continued = data.get("run_id") if event.type == "x.continued" else None
    return Entry(
        event.model_copy(update={"data": None}),
        title,
        kind,
        parts,
        list(_notes(event)),
        continued_in=continued if isinstance(continued, str) else None,
    )


def _notes(event: Event) -> Iterator[str]:
    if is_newer(event.type, event.version):
        yield NEWER
        return
    # An actor is only claimed, and any writer may send an `x.` event. The token's name says who did.
    if event.type == "x.decision":
        yield f"only reported, by {event.recorded_by}"
    elif sender := via(event):
        yield f"via {sender}"
    if event.type in (*OF_A_CALL, *OF_A_RUN):
        yield f"{clock(event.at)} UTC"
    if (attempt := event.facts.get("attempt") or 1) > 1:
        yield f"attempt {attempt}"
    if usage := event.facts.get("usage"):
        yield f"{usage[0]:,} → {usage[1]:,} tokens"
    if event.facts.get("no_call"):
        yield NO_CALL
    if event.late:
        yield "late: its worker had lost the run"
    elif event.facts.get("ignored"):
        yield "ignored: the step had its answer"
    if event.erased:
        yield "content erased"


def _told(event: Event, data: dict[str, Any]) -> tuple[str, str, list[Excerpt]]:
    """The event's title, the kind of its marker, and its content."""
    tool = event.tool or f"call {event.tool_call_id}"
    by = f" by {event.actor}" if event.actor else ""

    def shown(*names: str, prose: bool = False) -> list[Excerpt]:
        given = (name for name in names if event.data.get(name) not in (None, "", [], {}))
        return [excerpt(name.replace("_", " "), event.data[name], prose=prose) for name in given]

    match event.type:
        case "run.started":
            tools = ", ".join(event.facts.get("tools", ()))
            return "Run started", "run", ([excerpt("tools", tools)] if tools else []) + shown("labels")
        case "message.added":
            return str(data.get("role")).capitalize(), "person", shown("content", prose=True)
        case "model.requested":
            return "Asked the model", "quiet", shown("params")
        case "model.responded":
            return "Model", "model", shown("content", prose=True) + _calls(event)
        case "model.failed":
            return "The model call failed", "bad", _error(event) + shown("partial")
        case "approval.requested":
            return f"{tool} waits for approval", "warn", shown("arguments", "reason")
        case "decision.recorded" | "x.decision":
            decided = _DECIDED.get(str(data.get("decision")), "decided")
            by = by or (f" by {data['actor']}" if isinstance(data.get("actor"), str) else "")
            if event.facts.get("expired"):
                return f"{tool} rejected, as its approval expired", "warn", []
            changed = ", with other arguments" if "edits" in event.facts else ""
            return f"{tool} {decided}{by}{changed}", "person", shown("arguments", "result", "reason")
        case "message.queued":
            return "A message came, to be answered in its turn", "person", shown("content", prose=True)
        case "tool.started":
            return f"{tool} started", "quiet", shown("arguments")
        case "tool.succeeded":
            # An empty result is news too.
            result = event.data.get("result")
            parts = [excerpt("result", '""' if result == "" else result)] if "result" in event.data else []
            return f"{tool} returned", "good", parts
        case "tool.failed":
            return f"{tool} failed", "bad", _error(event)
        case "receipt.checked":
            found = "took effect" if data.get("outcome") == "applied" else "did not take effect"
            return f"Receipt checked{by}: {tool} {found}", "good", shown("result", "reason")
        case "run.resumed":
            return (
                f"{data.get('worker') or 'A worker'} took the run, at epoch {data.get('epoch')}",
                "worker",
                [],
            )
        case "run.completed":
            return "Run completed", "good", shown("output", prose=True) + shown("stop_reason")
        case "run.failed":
            return "Run failed", "bad", _error(event) + shown("stop_reason")
        case "run.cancelled":
            return f"Run cancelled{by}", "warn", shown("reason")
    if event.type.startswith("x."):
        return _as_it_is(event)
    return narration.summary(event) or event.type, "bad" if narration.tone(event) == "bad" else "quiet", []


def _as_it_is(event: Event) -> tuple[str, str, list[Excerpt]]:
    return event.type, "quiet", [] if event.data in (None, {}) else [excerpt("data", event.data)]


def _calls(event: Event) -> list[Excerpt]:
    named = event.data.get("tool_calls") or [{"name": call[1]} for call in event.facts.get("calls", ())]
    parts = [excerpt(f"→ {call['name']}", call.get("arguments") or "") for call in named[:_CALLS_SHOWN]]
    if rest := len(named[_CALLS_SHOWN:]):
        parts.append(excerpt("→", f"and {rest:,} more calls"))
    return parts


def _error(event: Event) -> list[Excerpt]:
    error = dict(event.data.get("error") or {})
    message = error.pop("message", None)
    signal = {name: error[name] for name in ("code", "http_status", "exception") if name in error}
    words = ", ".join(
        f"HTTP {value}" if name == "http_status" else str(value) for name, value in signal.items()
    )
    text = f"{message} ({words})" if message and words else message or words
    return [excerpt("error", text)] if text else []
