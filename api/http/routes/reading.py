"""Reading runs, events and what follows from them."""

from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import Field, Json

from firstcause.api.http.routing import Paging, PathName, Reader, new_router, only
from firstcause.eventstore.queries import EventQuery, Page, checked
from firstcause.eventstore.stored import Event
from firstcause.projections.providers import FORMATS
from firstcause.projections.run.views import CallState, RunQuery, RunSummary, State

router = new_router("reading")

_Format: Any = Literal[FORMATS]


class EventPageQuery(Paging, EventQuery):
    pass


class RunPageQuery(Paging, RunQuery):
    labels: Json[Any] = Field(
        default=None, description='Runs that have all of these, as in {"team": "billing"}.'
    )


@router.get("/events")
def list_events(caller: Reader, query: Annotated[EventPageQuery, Query()]) -> Page[Event]:
    """The events that match, run by run and each run in order."""
    return caller.event_page(only(EventQuery, query), query.after, query.limit)


@router.get("/runs")
def list_runs(caller: Reader, query: Annotated[RunPageQuery, Query()]) -> Page[RunSummary]:
    """The runs that match, oldest first."""
    filters = query.model_dump(exclude={"after", "limit"}, exclude_none=True)
    return caller.store.run_page(checked(RunQuery, **filters), query.after, query.limit)


@router.get("/runs/{run_id}")
def get_run(caller: Reader, run_id: PathName) -> RunSummary:
    return caller.store.run(run_id)


@router.get("/runs/{run_id}/state")
def get_state(caller: Reader, run_id: PathName, at_seq: int | None = None) -> State:
    """The run's state now, or just after the event `at_seq`, with what a worker must do next."""
    return caller.store.state(run_id, at_seq)


@router.get("/runs/{run_id}/calls/{tool_call_id}")
def get_call(caller: Reader, run_id: PathName, tool_call_id: PathName, step: int | None = None) -> CallState:
    """Where one tool call stands. Without `step`, the newest call with that id."""
    return caller.store.call(run_id, tool_call_id, step)


@router.get("/runs/{run_id}/transcript")
def get_transcript(
    caller: Reader, run_id: PathName, format: _Format = "openai", last_steps: int | None = None
) -> dict[str, Any]:
    """The request fields that hold the run's history. Exact for writers and admins, and masked for others."""
    return caller.transcript(run_id, format, last_steps)
