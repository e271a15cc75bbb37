"""What every module of routes is made of."""

import warnings
from collections.abc import Callable, Coroutine
from inspect import getdoc
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.routing import APIRoute
from pydantic import BeforeValidator

from firstcause.api.access.caller import Caller
from firstcause.api.http.bodies import parse_json, read_body
from firstcause.api.operations import Method, operation_of
from firstcause.api.roles import Permission
from firstcause.eventstore.events import Name

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

# The gate leaves the path encoded, so that a slash in an id is not taken for a separator.
PathName = Annotated[
    Name, BeforeValidator(lambda part: unquote(part, errors="strict")), Path(description="Percent-encoded.")
]


def may(permission: Permission) -> Any:
    """For a parameter `Annotated[Caller, may(...)]`: the request's caller, if their role allows this."""

    async def permitted(request: Request) -> Caller:
        caller = await _caller_of(request)
        caller.require(permission)
        return caller

    return Depends(permitted)


async def _caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


Permitted = Annotated[Caller, Depends(_caller_of)]
"""The caller of a route that `serves` an operation, and so has checked their role."""
Reader = Annotated[Caller, may("read")]
Writer = Annotated[Caller, may("write")]


class _ParsedRequest(Request):
    def __init__(self, request: Request, value: Any) -> None:
        super().__init__({**request.scope, "headers": [(b"content-type", b"application/json")]})
        self._value = value

    async def body(self) -> bytes:
        return b"parsed"

    async def json(self) -> Any:
        return self._value


class JsonRoute(APIRoute):
    """Reads the body within the limits, and with the store's own codec."""

    def room_for(self, request: Request) -> int:
        """The size of body that this route takes even where the server's limit is lower."""
        return 0

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()
        # Our models are built on first use, by when FastAPI no longer silences a warning that it causes.
        with warnings.catch_warnings(action="ignore"):
            for parameter in (*self.dependant.query_params, *self.dependant.body_params):
                parameter.validate(None)

        async def parse_and_handle(request: Request) -> Response:
            value = parse_json(await read_body(request, self.room_for(request)))
            return await handle(_ParsedRequest(request, value))

        return parse_and_handle if self.body_field else handle


def new_router(*tags: str) -> APIRouter:
    """A route's name is that of its operation in the OpenAPI document and in the metrics."""
    return APIRouter(
        tags=list(tags), route_class=JsonRoute, generate_unique_id_function=lambda route: route.name
    )


def serves(router: APIRouter, method: Callable[..., Any], **options: Any) -> Callable[[Method], Method]:
    """Makes an endpoint the route of this method of `Store`, with its declared path, name and permission."""
    operation = operation_of(method)

    def add(endpoint: Method) -> Method:
        options.setdefault("description", getdoc(endpoint) or getdoc(method))
        router.add_api_route(
            operation.path,
            endpoint,
            methods=[operation.verb],
            name=operation.route_name,
            tags=[operation.subject],
            dependencies=[may(operation.permission)],
            **options,
        )
        return endpoint

    return add
