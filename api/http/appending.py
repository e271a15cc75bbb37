"""Appends, which are most of a server's work. Small ones that arrive together share a round.

A round is one trip to a thread, one query for its tokens, and one commit.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.routing import compile_path
from starlette.types import Receive, Scope

from firstcause.api.access.caller import Caller
from firstcause.api.access.tokens import Tokens, active
from firstcause.api.http.authentication import digest_in
from firstcause.api.http.bodies import parse_json, read_body
from firstcause.api.http.derived_routes import endpoint_for
from firstcause.api.http.requests import request_model
from firstcause.api.http.rounds import Rounds
from firstcause.api.http.routing import Handler, PathName, new_router, serves
from firstcause.api.local.appends import Append, commit_together
from firstcause.api.local.new_runs import start_together
from firstcause.api.local.store import LocalStore
from firstcause.api.operations import operation_of
from firstcause.api.store import Store
from firstcause.eventstore.stored import Event

_THREADS = 64
# A larger body would keep the others of its round waiting. So much is received without a token anyway.
_SMALL_BYTES = 2**16

_APPEND = operation_of(Store.append)
_PATH = compile_path(_APPEND.path)[0]
_Batch: Any = request_model(_APPEND)
_RUN_ID: TypeAdapter[str] = TypeAdapter(PathName)
_STORED = TypeAdapter(list[Event])


@dataclass(slots=True)
class _Small:
    """A request in a round. The round gives it a caller, if its token is active."""

    scope: Scope
    digest: bytes
    body: bytes


_Outcome = bytes | Append | Exception
"""The reply's body, an append that needs its run's lock, or why there is neither."""


class Appender:
    def __init__(self, store: LocalStore, tokens: Tokens, max_body_bytes: int) -> None:
        self._store = store
        self._tokens = tokens
        self._small_bytes = min(_SMALL_BYTES, max_body_bytes)
        self._threads = ThreadPoolExecutor(_THREADS, "firstcause-append")
        self._rounds = Rounds(self._commit_round)
        # Apart from the other appends, which need not wait for a second commit.
        self._starts = Rounds(partial(start_together, store))

    def is_small_append(self, scope: Scope) -> bool:
        if scope["method"] != _APPEND.verb or not _PATH.match(scope["path"]):
            return False
        headers = dict(scope["headers"])
        if b"content-encoding" in headers or b"transfer-encoding" in headers:
            return False
        return int(headers.get(b"content-length", 0)) <= self._small_bytes

    async def in_a_round(self, scope: Scope, receive: Receive) -> Response:
        """Answers a small append whose token has not been checked yet."""
        scope["route"] = router.routes[0]
        outcome = await self._rounds.ask(
            _Small(scope, digest_in(scope), await Request(scope, receive).body())
        )
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(outcome, bytes):
            return _reply(outcome)
        if outcome.drafts and outcome.starts_run and (stored := await self._starts.ask(outcome)):
            return _reply(_as_shown(scope["caller"], stored))
        return await self.alone(scope["caller"], lambda: outcome)

    async def alone(self, caller: Caller, prepare: Callable[[], Append]) -> Response:
        def commit() -> bytes:
            return _STORED.dump_json(caller.commit(prepare()))

        return _reply(await asyncio.get_running_loop().run_in_executor(self._threads, commit))

    def _commit_round(self, requests: list[_Small]) -> list[_Outcome]:
        # The query begins after each of these requests has arrived, so a revocation holds at once.
        tokens = self._tokens.find_all({each.digest for each in requests})
        callers: dict[bytes, Caller] = {}
        outcomes: list[_Outcome] = []
        for request in requests:
            try:
                if request.digest not in callers:
                    callers[request.digest] = Caller(self._store, active(tokens.get(request.digest)))
                caller = request.scope["caller"] = callers[request.digest]
                _check_role(caller)
                outcomes.append(_prepared(caller, request.scope["path"], request.body))
            except Exception as error:
                outcomes.append(error)
        pending = {place: each for place, each in enumerate(outcomes) if isinstance(each, Append)}
        committed = commit_together(self._store.writer, list(pending.values()))
        for place, stored in zip(pending, committed, strict=True):
            if stored:
                outcomes[place] = _as_shown(callers[requests[place].digest], stored)
        return outcomes


def _check_role(caller: Caller) -> None:
    """Before the body is read. Each event's type is checked against the role later."""
    if not caller.may(_APPEND.permission):
        caller.require("write")


def _prepared(caller: Caller, path: str, body: bytes) -> Append:
    run_id = _valid(_RUN_ID.validate_python, _PATH.findall(path)[0], "path", "run_id")
    batch = _valid(_Batch.model_validate, parse_json(body), "body")
    return caller.prepare(run_id, batch.events, batch.expected_seq, batch.epoch)


def _valid(validate: Any, value: Any, *place: str) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        problems = [{**each, "loc": (*place, *each["loc"])} for each in error.errors(include_input=False)]
        raise RequestValidationError(problems) from None


def _as_shown(caller: Caller, stored: list[Event]) -> bytes:
    return _STORED.dump_json(list(map(caller.shown, stored)))


def _reply(body: bytes) -> Response:
    return Response(body, media_type="application/json")


class _LargeAppendRoute(APIRoute):
    """For the appends that no round takes. Its endpoint only describes the route to FastAPI."""

    def get_route_handler(self) -> Handler:
        async def handle(request: Request) -> Response:
            caller: Caller = request.scope["caller"]
            _check_role(caller)
            body = await read_body(request)
            appender: Appender = request.app.state.appender
            return await appender.alone(caller, lambda: _prepared(caller, request.scope["path"], body))

        return handle


router = new_router()
serves(router, Store.append, route_class_override=_LargeAppendRoute)(endpoint_for(_APPEND))
