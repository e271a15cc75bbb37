"""One page of a run's events, by step and call. A page is a fixed range of `seq`, so links to it last.

A call is shown whole on each page that has an event of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection

from firstcause.api import narration
from firstcause.api.narration import CallStory, Passage, Tone
from firstcause.api.narration.events import NEWER, NO_CALL
from firstcause.api.narration.minor import is_bookkeeping, is_told_by_another
from firstcause.api.web.allowance import Allowance
from firstcause.api.web.history import OF_A_CALL, OF_A_RUN, via
from firstcause.api.web.reading import ReadRun, masked
from firstcause.api.web.text import Excerpt, clock, excerpt
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.catalog import OWN_EVENTS, is_newer
from firstcause.eventstore.records import COPIED, Record, event_key, to_event
from firstcause.eventstore.scattered import SeqRange
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import events
from firstcause.projections import snapshots
from firstcause.projections.causes.failures import parsed
from firstcause.projections.run.calls import Call, CallKey
from firstcause.projections.run.next import standing_of
from firstcause.projections.run.views import RunSummary
from firstcause.projections.usage.charges import counts_in

EVENTS_A_PAGE = 200
_MOST_FROM_OTHER_PAGES = 2000
_NO_REASON = "no error or reason was recorded"
_TOO_LARGE = "too large for this page: see its details"
_BEGUN_BY = {
    "model.responded": "model.requested",
    "model.failed": "model.requested",
    "tool.succeeded": "tool.started",
    "tool.failed": "tool.started",
}
_DECIDED = {"approve": "approved", "reject": "rejected", "supply": "answered"}
_OUTCOMES: dict[str, tuple[Tone, str]] = {
    "succeeded": ("good", "succeeded"),
    "rejected": ("warn", "rejected"),
    "supplied": ("good", "answered by a person"),
    "not_started": ("dim", "not started"),
    "awaiting_decision": ("warn", "not decided"),
    "cut_off": ("warn", "no result recorded"),
    "failed": ("bad", "failed"),
    "not_applied": ("warn", "did not take effect"),
}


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
class ShownCall:
    anchor: str
    id: str
    step: int | None
    tool: str | None
    arguments: Excerpt | None
    named_seq: int | None
    entries: list[Entry]
    tone: Tone
    outcome: str | None
    operation_id: str | None


@dataclass
class Step:
    number: int | None
    seq: int
    items: list[Entry | ShownCall] = field(default_factory=list)
    model: str | None = None
    first: datetime | None = None
    last: datetime | None = None
    copied_from: str | None = None

    @property
    def entries(self) -> Iterator[Entry]:
        for item in self.items:
            yield from item.entries if isinstance(item, ShownCall) else [item]


def page_of(seq: int) -> int:
    return max(seq - 1, 0) // EVENTS_A_PAGE + 1


class Timeline:
    """Minor events are left out, unless `every` or `wanted` asks for them."""

    def __init__(
        self,
        connection: Connection,
        tenant: str,
        run: ReadRun,
        seqs: range,
        *,
        every: bool,
        wanted: int | None,
    ) -> None:
        self._run, self._seqs, self._every, self._wanted = run, seqs, every, wanted
        self._begun: dict[tuple[Any, ...], Event] = {}
        self.lacks_events = False
        """Its calls have too many events on other pages for all to be shown."""
        # The event before the page may be the request that the page's first response answers.
        page = SeqRange(run.key, max(seqs.start - 1, 1), seqs.stop - 1)
        self._allowance = Allowance(connection)
        records = self._allowance.read([run.key], page.holds_event())
        keys = {key for record in records if record.seq in seqs for key in _calls_in(record)}
        snapshots.load_calls(connection, run.key, run.state, keys)
        if len(seqs) < run.summary.seq:
            records += self._from_other_pages(tenant, page, keys)
        in_order = sorted({each.seq: each for each in records}.values(), key=lambda each: each.seq)
        shown = (to_event(each, {}) if self._allowance.lacks(each) else masked(each) for each in in_order)
        self.steps = [step for step in map(self._step, narration.passages(shown)) if step.items]

    def _from_other_pages(self, tenant: str, page: SeqRange, keys: set[CallKey]) -> list[Record]:
        run, state = self._run.key, self._run.state
        of_calls = self._allowance.read(
            [run],
            events.c.tenant == tenant,
            events.c.tool_call_id.in_({call_id for _, call_id in keys}),
            unindexed(events.c.step).in_({step for step, _ in keys}),
            SeqRange(run).holds_event(),
            ~unindexed(events.c.seq).between(page.first, page.last),
            newest=_MOST_FROM_OTHER_PAGES,
        )
        self.lacks_events = len(of_calls) >= _MOST_FROM_OTHER_PAGES
        naming = {call.unedited_seq for key in keys if (call := state.calls.loaded.get(key))}
        elsewhere = [event_key(run.run_no, seq) for seq in naming if not page.first <= seq <= page.last]
        named = self._allowance.read([run], events.c.event_key.in_(elsewhere))
        return named + [each for each in of_calls if (each.step, each.tool_call_id) in keys]

    def _step(self, passage: Passage) -> Step:
        step = Step(passage.step, passage.first.seq, copied_from=passage.first.facts.get(COPIED))
        for event in passage.events:
            step.model = step.model or event.model
            # The store's own events carry its clock, not the writer's.
            if has_clock(self._run.summary, event) and event.type not in OWN_EVENTS:
                step.first = min(step.first or event.at, event.at)
                step.last = max(step.last or event.at, event.at)
        for place, item in enumerate(passage.items):
            if isinstance(item, Event):
                entry = self._entry(item)
                step.items += [entry] if entry and item.seq in self._seqs else []
            elif any(each and each.seq in self._seqs for each in (item.named_in, *item.events)):
                step.items.append(self._call(item, f"c{step.seq}-{place}"))
        return step

    def _call(self, story: CallStory, anchor: str) -> ShownCall:
        entries: list[Entry] = []
        for event in story.events:
            if entry := self._entry(event, story.arguments):
                if not self._every and entries and _says_nothing_more(entries[-1], event, self._wanted):
                    entries.pop()
                entries.append(entry)
        key = (story.step or 0, story.id)
        call = None if story.is_passed_over else self._run.state.calls.loaded.get(key)
        tone, outcome = self._outcome(call) if call else ("dim", "passed over" * story.is_passed_over)
        label = "first asked" if call and call.before_edit else "arguments"
        return ShownCall(
            anchor=anchor,
            id=story.id,
            step=story.step,
            tool=story.tool,
            arguments=None if story.arguments is None else excerpt(label, story.arguments),
            named_seq=story.named_in.seq if story.named_in else None,
            entries=entries,
            tone=tone,
            outcome=outcome or None,
            operation_id=call.operation_id
            if call and call.effect != "read" and self._run.state.guarded
            else None,
        )

    def _outcome(self, call: Call) -> tuple[Tone, str]:
        """From the run's state, so it is the same on every page."""
        state = self._run.state
        if list(call.key) in state.repeated_writes:
            return "bad", "took effect twice"
        if call.inherited:
            return "good", "inherited"
        if call.in_flight and self._run.summary.held and call.attempts[-1].epoch == state.epoch:
            return "plain", "running"
        if call.unsettled_attempt:
            return "bad", "may have taken effect"
        if call.waits and not state.cancellation:
            return "warn", "waits for a decision"
        return _OUTCOMES[call.settled or standing_of(state, call).stage]

    def _entry(self, event: Event, arguments: Any = None) -> Entry | None:
        """`arguments` are shown above it already."""
        run = self._run.summary
        if event.type in _BEGUN_BY.values():
            self._begun[event.type, event.step, event.tool_call_id] = event
        is_minor = is_bookkeeping(event) or is_told_by_another(event, run)
        if is_minor and not (self._every or event.seq == self._wanted):
            return None
        entry = describe(event)
        if (event.run_id, event.seq) in self._allowance.left_out:
            entry.notes = [note for note in entry.notes if note != _NO_REASON] + [_TOO_LARGE]
        if event.type in ("tool.started", "approval.requested") and _repeats(event, arguments):
            entry.parts = [part for part in entry.parts if part.label != "arguments"]
        attempt = [event.step, event.tool_call_id, event.facts.get("attempt")]
        if event.type == "tool.started" and attempt in (each[:3] for each in self._run.state.cut_off_writes):
            entry.kind = "warn"
            entry.notes.append("its worker was lost before it had recorded a result")
        start = self._begun.get((_BEGUN_BY.get(event.type), event.step, event.tool_call_id))
        is_its_start = start and start.facts.get("attempt") == event.facts.get("attempt")
        if start and is_its_start and has_clock(run, event) and start.at < event.at:
            entry.took = event.at - start.at
        return entry


def _calls_in(record: Record) -> Iterator[CallKey]:
    if record.step is not None:
        if record.tool_call_id:
            yield record.step, record.tool_call_id
        for call_id, *_ in record.facts.get("calls", ()):
            yield record.step, call_id


def _repeats(event: Event, arguments: Any) -> bool:
    return bool(parsed(event.data.get("arguments")) == parsed(arguments))


def has_clock(run: RunSummary, event: Event) -> bool:
    """An imported event with no time of its own has that of its import, which says nothing of the run."""
    return run.mode == "guarded" or event.at != event.recorded_at


def _says_nothing_more(before: Entry, event: Event, wanted: int | None) -> bool:
    """A call's plain start, when its outcome follows at once."""
    start = before.event
    plain = start.type == "tool.started" and not (before.parts or before.notes) and start.seq != wanted
    return plain and _BEGUN_BY.get(event.type) == start.type and event.tool_call_id == start.tool_call_id


def describe(event: Event) -> Entry:
    known = not is_newer(event.type, event.version) and isinstance(event.data, dict)
    data = {**event.facts, **event.data} if known else {}
    title, kind, parts = _told(event, data) if known else _as_it_is(event)
    continued = _other_run_in(event, data)
    return Entry(
        event.model_copy(update={"data": None}),
        title,
        kind,
        parts,
        list(_notes(event)),
        continued_in=continued if isinstance(continued, str) else None,
    )


def _other_run_in(event: Event, data: dict[str, Any]) -> Any:
    match event.type:
        case "x.continued":
            return data.get("run_id")
        case "run.superseded":
            return data.get("fork_id")
        case "write.inherited":
            return data["uses"][0]
        case "write.known":
            return data["of"][0]
    return None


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
    if any(usage := counts_in(event)):
        yield f"{usage[0]:,} → {usage[1]:,} tokens"
    if event.facts.get("no_call"):
        yield NO_CALL
    if event.late:
        yield "late: its worker had lost the run"
    elif event.facts.get("ignored"):
        is_prompt = event.type == "message.added"
        yield "replaced by the fork's prompt" if is_prompt else "ignored: the step had its answer"
    if event.erased:
        yield "content erased"
    elif event.type == "run.failed" and not (event.data.get("error") or event.data.get("stop_reason")):
        yield _NO_REASON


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
            return (
                "Run started",
                "run",
                ([excerpt("tools", tools)] if tools else []) + shown("labels", "system"),
            )
        case "message.added":
            return str(data.get("role")).capitalize(), "person", shown("content", prose=True)
        case "model.requested":
            return "Asked the model", "quiet", shown("params")
        case "model.responded":
            return "Model", "model", shown("content", prose=True)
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
        case "write.inherited":
            return f"{tool} did not run, and has the result of the same write", "good", shown("result")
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


def _error(event: Event) -> list[Excerpt]:
    error = dict(event.data.get("error") or {})
    message = error.pop("message", None)
    signal = {name: error[name] for name in ("code", "http_status", "exception") if name in error}
    words = ", ".join(
        f"HTTP {value}" if name == "http_status" else str(value) for name, value in signal.items()
    )
    text = f"{message} ({words})" if message and words else message or words
    return [excerpt("error", text)] if text else []
