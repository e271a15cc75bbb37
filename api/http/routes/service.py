"""The service about itself."""

from typing import Any, Literal

from fastapi import Request
from fastapi.responses import PlainTextResponse

from firstcause.api.access.tokens import Token
from firstcause.api.http.gate import HEALTH_PATH
from firstcause.api.http.openapi import describe
from firstcause.api.http.routing import Reader, new_router
from firstcause.eventstore.stored import View

router = new_router("service")


class Health(View):
    status: Literal["ok"]


@router.get(HEALTH_PATH)
async def check_health(request: Request) -> Health:
    """Whether the database answers. The one route that takes no token."""
    await request.app.state.authenticator.find(b"")
    return Health(status="ok")


@router.get("/v1/token")
async def get_token(caller: Reader) -> Token:
    """The name, role and tenant of the token that was sent."""
    return caller.token


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request, caller: Reader) -> PlainTextResponse:
    """The token's tenant's backlog, and its requests to this server, in Prometheus's text format."""
    text = request.app.state.metrics.text_for(caller.token.tenant, caller.store.backlog())
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.get("/openapi.json")
async def get_openapi(request: Request, caller: Reader) -> dict[str, Any]:
    """This document."""
    return describe(request.app)
