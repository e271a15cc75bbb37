"""`show`: a run as a timeline, step by step."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.next_steps import print_next, print_writes
from firstcause.api.cli.options import Exact, RunId, Step
from firstcause.api.cli.output import Output, Span, clock_time
from firstcause.api.cli.runs import print_heading
from firstcause.api.narration import CallStory
from firstcause.api.narration.events import BRIEF
from firstcause.api.narration.minor import is_bookkeeping, is_told_by_another
from firstcause.api.store import Store
from firstcause.eventstore.catalog import is_newer
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.history import classified
from firstcause.projections.causes.views import Causes
from firstcause.projections.run.views import RunSummary
from firstcause.projections.usage.views import RunUsage, StepUsage

_EVENTS_HELD_BACK = 1000
_MOST_UNSHOWN = 100
"""Linking errors and adding up usage take the whole run. `--last` reads at most so many further events."""


def show(
    cli: Cli,
    run: RunId,
    step: Step = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest events.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Content whole, with credentials masked.")] = False,
    exact: Exact = False,
) -> None:
    """Read a run as a timeline, step by step."""
    store = cli.open()
    summary = store.run(run)

    def readable(events: Iterable[Event]) -> None:
        notes: dict[str, Span] = {}
        causes = None
        is_only_the_end = last and summary.seq > last + _MOST_UNSHOWN
        if summary.errors and is_only_the_end:
            events = list(events)
            notes = _classifications(events)
        elif summary.errors:
            notes = explanations(causes := store.causes(run))
        print_heading(cli, summary)
        counts = [narration.counted(summary.seq, "event"), narration.counted(summary.errors, "error")]
        cli.out.wrapped([], Span(", ".join([f"Started {clock_time(summary.started_at)}", *counts]), "dim"))
        usage = None if is_only_the_end else store.run_usage(run)
        for line in _usage_lines(usage) if usage else ():
            cli.out.wrapped([], Span(line, "dim"))
        limit, steps = None if full or exact else BRIEF, usage.steps if usage else []
        print_timeline(cli.out, store, summary, events, notes, limit, exact=exact, usage=steps)
        state = store.state(run)
        print_writes(cli, store, summary, state, causes)
        if summary.mode == "guarded":
            print_next(cli, store, summary, state)
        if summary.errors:
            cli.out.line()
            cli.out.line("For the causes: ", Span(cli.command("why", ids=[run]), "name"))

    cli.print_all(store.events(run, step, last=last, exact=exact), readable)


def print_timeline(
    out: Output,
    store: Store,
    run: RunSummary,
    events: Iterable[Event],
    notes: Mapping[str, Span],
    limit: int | None = BRIEF,
    *,
    exact: bool = False,
    usage: Iterable[StepUsage] = (),
) -> None:
    """`notes` has what to say below an event, by its id."""
    printer = _Printer(out, store, run, notes, limit, exact)
    spent: dict[int | None, str] = {each.step: narration.spent_words(each) for each in usage}
    step = None
    shown = (event for event in events if limit is None or not is_bookkeeping(event))
    for number, passage in enumerate(narration.passages(shown, wait=_EVENTS_HELD_BACK)):
        begins_step = passage.step is not None and passage.step != step
        if begins_step or not number:
            out.line()
        if begins_step:
            step = passage.step
            out.line(Span(f"Step {step}", "bold"), Span(_step_notes(passage.first, spent.get(step)), "dim"))
        printer.print_items(passage.items)


@dataclass
class _Printer:
    out: Output
    store: Store
    run: RunSummary
    notes: Mapping[str, Span]
    limit: int | None
    exact: bool

    def print_items(self, items: Sequence[Event | CallStory]) -> None:
        calls = [item for item in items if isinstance(item, CallStory)]
        # A step's only call needs no heading, if the line before it has its arguments.
        is_plain = len(calls) == 1 and bool(calls[0].named_in and calls[0].events)
        for item in items:
            if isinstance(item, Event):
                self._print_event(item, words=None if is_plain else self._without_arguments(item))
                continue
            if not is_plain:
                self._print_heading(item)
            for event in item.events:
                self._print_event(event, "" if is_plain else "  ")

    def _without_arguments(self, event: Event) -> str | None:
        """Of a response whose calls follow, each under its own heading."""
        calls = event.data.get("tool_calls") if event.type == "model.responded" else None
        if not calls or event.late or is_newer(event.type, event.version):
            return None
        text, made = (
            narration.brief(event.data.get("content"), self.limit),
            narration.counted(len(calls), "call"),
        )
        return f"model: {text} → makes {made}" if text else f"model makes {made}"

    def _print_heading(self, call: CallStory) -> None:
        arguments = call.arguments if call.named_in else self._look_up_arguments(call)
        words = f"{narration.call_words(call.tool, arguments, self.limit)}  [{call.id}]"
        self.out.wrapped([self._margin], Span(words + ", passed over" * call.is_passed_over, "bold"))

    def _look_up_arguments(self, call: CallStory) -> Any:
        """Of a call that began before the events that are shown."""
        if call.tool is None or "name" in call.events[0].data:
            return None
        run_id = self.run.run_id
        with suppress(Refused):
            seq = self.store.call(run_id, call.id, call.step).named_seq
            query = EventQuery(run_id=run_id, after_seq=seq - 1, exact=self.exact)
            return narration.arguments_of(self.store.event_page(query, limit=1).items[0], call.id)
        return None

    def _print_event(self, event: Event, indent: str = "", words: str | None = None) -> None:
        if is_told_by_another(event, self.run):
            return
        lead = [Span(f"{f'#{event.seq}  ':>{len(self._margin)}}{indent}", "dim")]
        call = f"  [{event.tool_call_id}]" if event.tool_call_id else ""
        kind = f"{event.type}: " if event.type.startswith("x.") else ""
        words = words or narration.summary(event, self.limit) or event.type
        self.out.wrapped(lead, Span(kind + words + call, narration.tone(event)))
        if note := self.notes.get(event.id):
            self.out.wrapped([self._margin + indent], note)

    @property
    def _margin(self) -> str:
        return " " * len(f"  #{self.run.seq}  ")


def explanations(causes: Causes) -> dict[str, Span]:
    errors = {error.event_id: error for error in causes.errors}
    notes = {}
    for error in causes.errors:
        if error.event_id == causes.first_cause:
            role = "first cause"
        elif error.caused_by in errors:
            role = f"follows from #{errors[error.caused_by].seq}"
        else:
            role = "" if error.recovered else "separate error"
        parts = filter(None, [role, f"{error.category} → {error.action}", "recovered" * error.recovered])
        notes[error.event_id] = Span(" · ".join(parts), "dim" if error.recovered else "warn")
    return notes


def _classifications(events: Sequence[Event]) -> dict[str, Span]:
    """What the end of a run says of its errors by itself, since a classification follows its error."""
    # Whether a person's doubt outlasts their later corrections depends on the call's state.
    questioned = {
        event.caused_by
        for event in events
        if event.type == "error.reclassified" and event.facts.get("action") == "query_receipt"
    }
    notes = {}
    for error in classified([event for event in events if not is_newer(event.type, event.version)]):
        is_unsure = error.event.id in questioned and error.action != "query_receipt"
        notes[error.event.id] = Span(
            error.category if is_unsure else f"{error.category} → {error.action}", "warn"
        )
    return notes


def _usage_lines(usage: RunUsage) -> Iterable[str]:
    if own := narration.spent_words(usage.own):
        yield f"Used {own}"
    if usage.total != usage.own and (total := narration.spent_words(usage.total)):
        yield f"With child runs: {total}"


def _step_notes(event: Event, spent: str | None) -> str:
    # An event with no time of its own has that of its import, which says nothing of the run.
    notes = [event.provider, event.model, event.at != event.recorded_at and clock_time(event.at), spent]
    return "".join(f"  {note}" for note in notes if note)
