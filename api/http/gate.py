"""Stands before every route, so that none can be reached without a token, not even one added later."""

import time

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstcause.api.access.caller import Caller
from firstcause.api.http import problems
from firstcause.api.http.appending import Appender
from firstcause.api.http.authentication import Authenticator
from firstcause.api.http.metrics import Metrics
from firstcause.api.local.store import LocalStore

HEALTH_PATH = "/healthz"
CONSOLE_PATH = "/ui"
_SAFE_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        store: LocalStore,
        authenticator: Authenticator,
        appender: Appender,
        metrics: Metrics,
    ) -> None:
        self._app = app
        self._store = store
        self._authenticator = authenticator
        self._appender = appender
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        arrived, replying = time.perf_counter(), False

        async def reply(message: Message) -> None:
            nonlocal replying
            if message["type"] == "http.response.start":
                replying = True
                message["headers"] = [*message["headers"], *_SAFE_HEADERS]
                operation = getattr(scope.get("route"), "name", "none")
                # Requests that have no valid token count for the tenant with which the server was started.
                tenant = scope["caller"].token.tenant if "caller" in scope else self._store.tenant
                self._metrics.answered(tenant, operation, message["status"], time.perf_counter() - arrived)
            await send(message)

        try:
            # The console signs its users in by itself, with a cookie.
            if f"{scope['path']}/".startswith(f"{CONSOLE_PATH}/"):
                return await self._app(scope, receive, send)
            scope["path"] = scope["raw_path"].decode("latin-1")
            if self._appender.is_small_append(scope):  # its round checks the token
                response = await self._appender.in_a_round(scope, receive)
                return await response(scope, receive, reply)
            if scope["path"] != HEALTH_PATH:
                scope["caller"] = Caller(self._store, await self._authenticator.check(scope))
            await self._app(scope, receive, reply)
        except Exception as error:
            if not isinstance(error, problems.EXPECTED):
                problems.log_failure(error)
            if not replying:
                response = await problems.answer(Request(scope), error)
                await response(scope, receive, reply)
