"""The store on a server."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from firstcause.api.operations import operation_of
from firstcause.api.remote.connection import Connection
from firstcause.api.remote.requests import as_params, method_for, segment, sends_operations_of, with_ids
from firstcause.api.store import Store
from firstcause.eventstore import codec
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch
from firstcause.projections.policy import Policy
from firstcause.projections.proof.views import ExportQuery, Restored, Seal, Verification
from firstcause.projections.providers import provider_of_format

_APPEND = operation_of(Store.append)
_get_transcript = method_for(operation_of(Store.transcript))


@sends_operations_of(Store)
class RemoteStore(Store):
    """Written out are `append` (for speed), `transcript` (for bytes) and the operations that stream."""

    def __init__(self, url: str, token: str | None, policy: Policy) -> None:
        self.server = Connection(url, token)
        self.policy = policy

    def append(
        self, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        body = {"events": with_ids(events), **codec.json_safe({"expected_seq": expected_seq, "epoch": epoch})}
        path = _APPEND.path.format(run_id=segment("run_id", run_id))
        return list(map(Event.model_validate, self.server.post(path, body, resend=_APPEND.resend_is_safe)))

    def observe(self, run_id: str, events: Batch, expected_seq: int | None = None) -> list[Event]:
        # Unlike the operation's own route, this one takes any number of events.
        path, lines = f"/v1/runs/{segment('run_id', run_id)}/import", map(codec.dumps, with_ids(events))
        answered = self.server.post_lines(path, lines, as_params({"expected_seq": expected_seq}))
        # An event that the run repeats is answered each time.
        stored = {event.seq: event for event in map(Event.model_validate, answered)}
        return [stored[seq] for seq in sorted(stored)]

    def transcript(
        self, run_id: str, format: str = "openai", *, last_steps: int | None = None
    ) -> dict[str, Any]:
        transcript = _get_transcript(self, run_id, format, last_steps=last_steps)
        return provider_of_format(format).with_bytes(transcript)

    def verify_steps(self, seal: Seal | None = None) -> Iterator[Verification]:
        body = {"seal": seal and seal.model_dump(mode="json"), "progress": True}
        yield from map(Verification.model_validate_json, self._lines_from(Store.verify_steps, body))

    def export_lines(self, query: ExportQuery) -> Iterator[str]:
        yield from (
            line.decode() for line in self._lines_from(Store.export_lines, query.model_dump(mode="json"))
        )

    def restore(self, run_lines: Iterable[str | bytes]) -> Restored:
        lines = (
            line.encode(errors="backslashreplace") if isinstance(line, str) else line for line in run_lines
        )
        return Restored.model_validate(self.server.post_lines(operation_of(Store.restore).path, lines))

    def _lines_from(self, method: Any, body: Any) -> Iterator[bytes]:
        with self.server.stream(operation_of(method).path, body) as reply:
            yield from _lines(reply.iter_bytes())

    def _disconnect(self) -> None:
        self.server.close()


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Unlike httpx's own, these keep their endings, and break at nothing but a line feed."""
    line = bytearray()
    for chunk in chunks:
        for part in io.BytesIO(chunk):
            line += part
            if part.endswith(b"\n"):
                yield bytes(line)
                line.clear()
