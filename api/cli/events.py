"""`events`: audit queries."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Unpack

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.filters import EventFilters
from firstcause.api.cli.indexing import catch_up
from firstcause.api.cli.options import Exact, Limit, Since, Until
from firstcause.api.cli.output import Output, Span, clock_time
from firstcause.api.narration.events import BRIEF
from firstcause.eventstore.signals import RESTRICTED_FIELDS
from firstcause.eventstore.stored import Event
from firstcause.projections.secrets.redaction import mask


def events(
    cli: Cli,
    since: Since = None,
    until: Until = None,
    recorded: Annotated[
        bool, typer.Option("--recorded", help="Go by when events were stored, not by when they happened.")
    ] = False,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --run: only the newest so many.")
    ] = None,
    limit: Limit = None,
    exact: Exact = False,
    restricted: Annotated[
        bool, typer.Option("--restricted", help="With errors' stack and body. The read is recorded.")
    ] = False,
    **filters: Unpack[EventFilters],
) -> None:
    """Find events, in one run or across all."""
    run = filters["run_id"]
    if last and run is None:
        raise typer.BadParameter("it needs --run", param_hint="--last")
    store = cli.open()
    if run is not None:
        store.run(run)
    if filters["tool_call_id"]:
        catch_up(cli, "requested_calls")
    found = store.events(
        since=since, until=until, recorded=recorded, last=last, exact=exact, restricted=restricted, **filters
    )

    def readable(found: Iterable[Event]) -> None:
        event = None
        for event in found:
            print_event(cli.out, event, with_run=run is None, whole=exact, recorded=recorded)
        if event is None:
            cli.err.line("No event matches.")

    cli.print_all(itertools.islice(found, limit), readable)


def masked(event: Event) -> Event:
    """An event that `append` returned, as an audit view shows it."""
    return event.model_copy(update={"data": mask(event.data)})


def print_event(
    out: Output, event: Event, *, with_run: bool = True, whole: bool = False, recorded: bool = False
) -> None:
    where = [
        "" if event.step is None else f"step {event.step}",
        event.tool_call_id and f"call {event.tool_call_id}",
        event.request_id and f"request {event.request_id}",
        # An actor is only claimed. On a server, the token's name says who sent the event.
        event.actor and event.recorded_by not in (None, "local", event.actor) and f"via {event.recorded_by}",
    ]
    tone = narration.tone(event)
    lead = [
        Span(clock_time(event.recorded_at if recorded else event.at) + "  ", "dim"),
        Span(f"{event.run_id}  " if with_run else "", "name"),
        Span(f"#{event.seq:<3} ", "dim"),
        Span(f"{event.type:<18} ", "plain" if tone == "dim" else tone),
        Span("".join(f"{part}  " for part in where if part), "dim"),
    ]
    out.wrapped(lead, narration.summary(event, None if whole else BRIEF), hang="    ")
    if event.type.endswith(".failed") and isinstance(event.data, dict):
        error = event.data.get("error") or {}
        # They are there only if they were asked for.
        for name in RESTRICTED_FIELDS:
            for line in narration.brief(error.get(name), None).splitlines():
                out.line(Span(f"    {name} │ ", "dim"), line)
