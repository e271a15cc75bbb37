"""What every module of routes is made of."""

import warnings
from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, Field

from firstcause.api.access.caller import Caller
from firstcause.api.http.bodies import parse_json, read_body
from firstcause.api.roles import Permission
from firstcause.api.surface.log import PAGE
from firstcause.eventstore.events import Name
from firstcause.eventstore.queries import MAX_PAGE, Model
from firstcause.eventstore.signals import Frozen

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

# The gate leaves the path encoded, so that a slash in an id is not taken for a separator.
PathName = Annotated[
    Name, BeforeValidator(lambda part: unquote(part, errors="strict")), Path(description="Percent-encoded.")
]


class Paging(Frozen):
    after: str | None = Field(default=None, description="The `next` of the page before.")
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = PAGE


def only(model: type[Model], query: BaseModel) -> Model:
    """The part of a route's query that the store takes."""
    return model(**query.model_dump(include=set(model.model_fields)))


def may(permission: Permission) -> Any:
    """For a parameter `Annotated[Caller, may(...)]`: the request's caller, if their role allows this."""

    async def permitted(request: Request) -> Caller:
        caller: Caller = request.scope["caller"]
        caller.require(permission)
        return caller

    return Depends(permitted)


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


def new_router(subject: str, prefix: str = "/v1") -> APIRouter:
    """A route's function gives its operation a name in the OpenAPI document and in the metrics."""
    return APIRouter(
        prefix=prefix,
        tags=[subject],
        route_class=JsonRoute,
        generate_unique_id_function=lambda route: route.name,
    )
