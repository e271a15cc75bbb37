"""Appending to a run."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Union

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import Field, PlainValidator, StrictInt, TypeAdapter, ValidationError

from firstcause.api.access.caller import Caller
from firstcause.api.http.bodies import parse_json, read_body
from firstcause.api.http.limits import MAX_BATCH
from firstcause.api.http.rounds import Rounds
from firstcause.api.http.routing import Handler, PathName, may, new_router
from firstcause.api.local.appends import Append
from firstcause.api.local.writer import Writer
from firstcause.eventstore.catalog import WRITER_EVENTS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import CustomEvent
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import Event

_THREADS = 64
# A larger body would keep the others of its round waiting.
_SMALL_BYTES = 2**16


def _within_limit(events: Any) -> list[Any]:
    if not isinstance(events, list):
        raise ValueError("expected a list of events")
    if len(events) > MAX_BATCH:
        raise Refused("too_large", f"a batch may hold at most {MAX_BATCH:,} events", {"max_batch": MAX_BATCH})
    return events


_AnyEvent: Any = Union[*WRITER_EVENTS.values(), CustomEvent]
# The document describes each type of event. The store checks them, once, and names what is wrong.
Events = Annotated[
    list[Any],
    PlainValidator(
        _within_limit, json_schema_input_type=Annotated[list[_AnyEvent], Field(max_length=MAX_BATCH)]
    ),
]


class Observation(Frozen, defer_build=False):
    events: Events
    expected_seq: StrictInt | None = Field(
        default=None, description="Refuse unless the run ends at this seq."
    )


class Batch(Observation):
    epoch: StrictInt | None = Field(default=None, description="That of the lease, while the run is held.")


_RUN_ID: TypeAdapter[str] = TypeAdapter(PathName)
_STORED = TypeAdapter(list[Event])


class Appender:
    """Commits the appends that arrive together in one thread. One that needs its run's lock gets a thread."""

    def __init__(self, writer: Writer) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "firstcause-append")
        self._together: Rounds[Append, list[Event] | None] = Rounds(
            lambda appends: writer.try_together([(each.author, each.run_id, each.make) for each in appends])
        )

    async def commit(self, pending: Append) -> list[Event]:
        return await self._together.ask(pending) or await self.alone(pending.commit)

    async def alone(self, work: Callable[[], list[Event]]) -> list[Event]:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


class _AppendRoute(APIRoute):
    """Fills in the endpoint's arguments itself. FastAPI's way of doing so costs more than the append."""

    def get_route_handler(self) -> Handler:
        async def handle(request: Request) -> Response:
            caller: Caller = request.scope["caller"]
            if not caller.may("intervene"):
                caller.require("write")
            body = await read_body(request)
            run_id = _valid(_RUN_ID.validate_python, request.path_params["run_id"], "path", "run_id")
            batch = _valid(Batch.model_validate, parse_json(body), "body")
            appender: Appender = request.app.state.appender
            if len(body) > _SMALL_BYTES:
                stored = await appender.alone(lambda: append(caller, run_id, batch))
            else:
                pending = caller.prepare(run_id, batch.events, batch.expected_seq, batch.epoch)
                stored = list(map(caller.shown, await appender.commit(pending)))
            return Response(_STORED.dump_json(stored), media_type="application/json")

        return handle


def _valid(validate: Any, value: Any, *place: str) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        problems = [{**each, "loc": (*place, *each["loc"])} for each in error.errors(include_input=False)]
        raise RequestValidationError(problems) from None


def append(caller: Annotated[Caller, may("intervene")], run_id: PathName, batch: Batch) -> list[Event]:
    """Stores all of the events durably, or none, and answers them, each error with its classification.

    Give each event an `id`, and the same request can be sent again after a lost reply.
    """
    return caller.append(run_id, batch.events, batch.expected_seq, batch.epoch)


router = new_router("appending")
router.add_api_route("/runs/{run_id}/events", append, methods=["POST"], route_class_override=_AppendRoute)


@router.post("/runs/{run_id}/observe")
def observe(caller: Annotated[Caller, may("write")], run_id: PathName, batch: Observation) -> list[Event]:
    """Appends for imports and telemetry: refuses to touch a guarded run."""
    return caller.observe(run_id, batch.events, batch.expected_seq)
