"""Importing a run of any size, whole or not at all."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Annotated

from anyio import to_thread
from fastapi import Query, Request
from fastapi.responses import StreamingResponse

from firstcause.api.access.caller import Caller
from firstcause.api.http.bodies import parse_json, read_lines
from firstcause.api.http.routing import PathName, Writer, new_router
from firstcause.api.scratch import scratch_file
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Draft

router = new_router("appending")

_BATCH = 500
_BATCH_BYTES = 2**20
_CHUNK_BYTES = 2**18
_EVENT_LINES = {"required": True, "content": {"application/jsonl": {"schema": {"type": "string"}}}}


@router.post(
    "/v1/runs/{run_id}/import", response_model=list[Event], openapi_extra={"requestBody": _EVENT_LINES}
)
async def import_run(
    request: Request,
    caller: Writer,
    run_id: PathName,
    expected_seq: Annotated[int | None, Query(description="Refuse unless the run ends at this seq.")] = None,
) -> StreamingResponse:
    """`observe` for any number of events, one on each line. Stores all of them durably, or none."""
    with scratch_file() as body, ExitStack() as on_failure:
        reply = on_failure.enter_context(scratch_file())
        batches = _batches(caller, await read_lines(request, body))

        def note(stored: list[Event]) -> None:
            for event in stored:
                reply.write(b"," * bool(reply.tell()) + event.model_dump_json().encode())

        await to_thread.run_sync(caller.store.observe_in_batches, run_id, batches, expected_seq, note)
        on_failure.pop_all()
    return StreamingResponse(_as_array(reply), media_type="application/json")


def _batches(caller: Caller, lines: Iterable[bytes]) -> Iterator[list[Draft]]:
    batch: list[Draft] = []
    size = 0
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            batch += caller.draft_observed(parse_json(line))
        except Refused as refusal:
            detail = f"line {number} of the request: {refusal.detail}"
            raise Refused(refusal.code, detail, refusal.data | {"index": number - 1}) from None
        size += len(line)
        if len(batch) == _BATCH or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _as_array(items: IO[bytes]) -> Iterator[bytes]:
    with items:
        items.seek(0)
        yield b"["
        yield from iter(lambda: items.read(_CHUNK_BYTES), b"")
        yield b"]"
