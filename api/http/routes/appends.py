"""Appending to a run."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from firstcause.api.access.caller import Caller
from firstcause.api.http.bodies import parse_json, read_body
from firstcause.api.http.requests import request_model
from firstcause.api.http.rounds import Rounds
from firstcause.api.http.routing import Handler, PathName, Permitted, new_router, serves
from firstcause.api.local.appends import Append, commit_together
from firstcause.api.local.writer import Writer
from firstcause.api.operations import operation_of
from firstcause.api.store import Store
from firstcause.eventstore.stored import Event

_THREADS = 64
# A larger body would keep the others of its round waiting.
_SMALL_BYTES = 2**16


router = new_router()

_APPEND = operation_of(Store.append)
_Batch: Any = request_model(_APPEND)
_RUN_ID: TypeAdapter[str] = TypeAdapter(PathName)
_STORED = TypeAdapter(list[Event])


class Appender:
    """Commits the appends that arrive together in one thread. One that needs its run's lock gets a thread."""

    def __init__(self, writer: Writer) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "firstcause-append")
        self._together: Rounds[Append, list[Event] | None] = Rounds(partial(commit_together, writer))

    async def commit(self, caller: Caller, pending: Append) -> list[Event]:
        if stored := await self._together.ask(pending):
            return list(map(caller.shown, stored))
        return await self.alone(lambda: caller.commit(pending))

    async def alone(self, work: Callable[[], list[Event]]) -> list[Event]:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


class _AppendRoute(APIRoute):
    """Fills in the endpoint's arguments itself. FastAPI's way of doing so costs more than the append."""

    def get_route_handler(self) -> Handler:
        async def handle(request: Request) -> Response:
            caller: Caller = request.scope["caller"]
            if not caller.may(_APPEND.permission):
                caller.require("write")
            body = await read_body(request)
            run_id = _valid(_RUN_ID.validate_python, request.path_params["run_id"], "path", "run_id")
            batch = _valid(_Batch.model_validate, parse_json(body), "body")
            appender: Appender = request.app.state.appender
            if len(body) > _SMALL_BYTES:
                stored = await appender.alone(lambda: append(caller, run_id, batch))
            else:
                pending = caller.prepare(run_id, batch.events, batch.expected_seq, batch.epoch)
                stored = await appender.commit(caller, pending)
            return Response(_STORED.dump_json(stored), media_type="application/json")

        return handle


def _valid(validate: Any, value: Any, *place: str) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        problems = [{**each, "loc": (*place, *each["loc"])} for each in error.errors(include_input=False)]
        raise RequestValidationError(problems) from None


@serves(router, Store.append, route_class_override=_AppendRoute)
def append(caller: Permitted, run_id: PathName, batch: _Batch) -> list[Event]:
    return caller.append(run_id, batch.events, batch.expected_seq, batch.epoch)
