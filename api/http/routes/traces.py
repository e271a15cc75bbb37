"""OTLP/HTTP intake."""

from functools import partial
from typing import Any

from anyio import to_thread
from fastapi import Request, Response

from firstcause.api.access.caller import Caller
from firstcause.api.http.bodies import read_body
from firstcause.api.http.routing import Writer, new_router
from firstcause.api.importers.otlp import receive

router = new_router("telemetry")

_CONTENT = {
    "application/json": {"schema": {"type": "object"}},
    "application/x-protobuf": {"schema": {"type": "string", "format": "binary"}},
}
_OTLP = {
    "requestBody": {"description": "An ExportTraceServiceRequest.", "required": True, "content": _CONTENT},
    "responses": {
        "200": {"description": "An ExportTraceServiceResponse.", "content": _CONTENT},
        "400": {"description": "The body cannot be decoded.", "content": _CONTENT},
    },
}


class _Intake:
    """The caller's store, with every write checked against their role."""

    def __init__(self, caller: Caller) -> None:
        self.observe = caller.observe
        self.new_runs = partial(caller.store.new_runs, check_types=caller.require_to_append)
        self._store = caller.store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


@router.post("/v1/traces", response_class=Response, openapi_extra=_OTLP)
async def export_traces(request: Request, caller: Writer) -> Response:
    """Turns GenAI and OpenInference spans into observed runs. Those are for audit, and cannot be resumed."""
    content_type = request.headers.get("content-type", "")
    reply = await to_thread.run_sync(receive, _Intake(caller), await read_body(request), content_type)
    return Response(reply.body, reply.status, media_type=reply.content_type)
