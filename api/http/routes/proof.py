"""Verifying, exporting and restoring, which stream."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from anyio import to_thread
from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import Field

from firstcause.api.http.bodies import read_lines
from firstcause.api.http.limits import MAX_PROOF_BYTES
from firstcause.api.http.routing import JsonRoute, Permitted, new_router, serves
from firstcause.api.scratch import scratch_file
from firstcause.api.store import Store
from firstcause.eventstore.signals import Frozen
from firstcause.projections.proof.views import (
    ExportQuery,
    Restored,
    Seal,
    Verification,
)

router = new_router()

_JSON_LINES = "application/jsonl"
_CSV = "text/csv"
_TEXT = {"schema": {"type": "string"}}
_CHUNK_CHARACTERS = 2**16


class VerifyRequest(Frozen):
    seal: Seal | None = None
    progress: bool = Field(default=False, description="Answer in JSON Lines: progress, and last the result.")


class _SealRoute(JsonRoute):
    def room_for(self, request: Request) -> int:
        return MAX_PROOF_BYTES if request.scope["caller"].may("verify") else 0


@serves(
    router,
    Store.verify_steps,
    response_model=Verification,
    responses={200: {"content": {_JSON_LINES: _TEXT}}},
    route_class_override=_SealRoute,
)
def verify(caller: Permitted, body: VerifyRequest) -> Any:
    """Rechecks the tenant's runs. A check that fails is still a 200: read `ok`."""
    if not body.progress:
        return caller.store.verify(body.seal)
    steps = caller.store.verify_steps(body.seal)
    return StreamingResponse((f"{step.model_dump_json()}\n" for step in steps), media_type=_JSON_LINES)


@serves(
    router,
    Store.export_lines,
    response_class=StreamingResponse,
    responses={200: {"content": {_JSON_LINES: _TEXT, _CSV: _TEXT}}},
)
def export(caller: Permitted, body: ExportQuery) -> StreamingResponse:
    """Whole runs. For an auditor, `withhold_credentials` is always on. Only an admin gets `restricted`."""
    if body.restricted:
        caller.require("read_restricted")
    if not caller.may("read_exact"):
        body = body.model_copy(update={"withhold_credentials": True})
    chunks = _in_chunks(caller.store.export_lines(body))
    return StreamingResponse(chunks, media_type=_CSV if body.format == "csv" else _JSON_LINES)


@serves(
    router, Store.restore, openapi_extra={"requestBody": {"required": True, "content": {_JSON_LINES: _TEXT}}}
)
async def restore(request: Request, caller: Permitted) -> Restored:
    """Stores the exported lines of one run. No rule judges them, so this takes an admin."""
    with scratch_file() as body:
        return await to_thread.run_sync(
            caller.store.restore, await read_lines(request, body, MAX_PROOF_BYTES)
        )


def _in_chunks(lines: Iterable[str]) -> Iterator[str]:
    """Each item of a streamed reply costs a trip to a thread."""
    chunk = io.StringIO()
    for line in lines:
        chunk.write(line)
        if chunk.tell() >= _CHUNK_CHARACTERS:
            yield chunk.getvalue()
            chunk = io.StringIO()
    yield chunk.getvalue()
