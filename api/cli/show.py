"""`show`: a run as a timeline, step by step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.next_steps import print_next
from firstcause.api.cli.options import Exact, RunId, Step
from firstcause.api.cli.output import Output, Span, clock_time
from firstcause.api.cli.runs import print_heading
from firstcause.api.narration.events import BRIEF
from firstcause.api.narration.minor import is_bookkeeping, is_told_by_another
from firstcause.eventstore.catalog import is_newer
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.history import classified
from firstcause.projections.causes.views import Causes
from firstcause.projections.run.views import RunSummary

_MOST_UNSHOWN = 100
"""Linking errors takes the whole run. `--last` reads at most so many further events for that."""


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
        if summary.errors and last and summary.seq > last + _MOST_UNSHOWN:
            events = list(events)
            notes = _classifications(events)
        elif summary.errors:
            notes = explanations(store.causes(run))
        print_heading(cli, summary)
        counts = [narration.counted(summary.seq, "event"), narration.counted(summary.errors, "error")]
        cli.out.wrapped([], Span(", ".join([f"Started {clock_time(summary.started_at)}", *counts]), "dim"))
        print_timeline(cli.out, summary, events, notes, None if full or exact else BRIEF)
        if summary.mode == "guarded":
            print_next(cli, store, summary, store.state(run))
        if summary.errors:
            cli.out.line()
            cli.out.line("For the causes: ", Span(cli.command("why", ids=[run]), "name"))

    cli.print_all(store.events(run, step, last=last, exact=exact), readable)


def print_timeline(
    out: Output,
    run: RunSummary,
    events: Iterable[Event],
    notes: Mapping[str, Span],
    limit: int | None = BRIEF,
) -> None:
    """`notes` has what to say below an event, by its id."""
    digits = len(str(run.seq)) + 1
    step = None
    shown = (event for event in events if limit is None or not is_bookkeeping(event))
    for number, event in enumerate(shown):
        begins_step = event.step is not None and event.step != step
        if begins_step or not number:
            out.line()
        if begins_step:
            step = event.step
            out.line(Span(f"Step {step}", "bold"), Span(_step_notes(event), "dim"))
        if is_told_by_another(event, run):
            continue
        lead = [Span(f"  {f'#{event.seq}':>{digits}}  ", "dim")]
        call = f"  [{event.tool_call_id}]" if event.tool_call_id else ""
        kind = f"{event.type}: " if event.type.startswith("x.") else ""
        words = narration.summary(event, limit) or event.type
        out.wrapped(lead, Span(kind + words + call, narration.tone(event)))
        if note := notes.get(event.id):
            out.wrapped([" " * (digits + 4)], note)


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


def _step_notes(event: Event) -> str:
    # An event with no time of its own has that of its import, which says nothing of the run.
    notes = [event.provider, event.model, event.at != event.recorded_at and clock_time(event.at)]
    return "".join(f"  {note}" for note in notes if note)
