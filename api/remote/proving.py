"""Verifying, sealing, exporting, restoring and erasing."""

import io
from collections.abc import Iterable, Iterator

from firstcause.api.remote.base import RemoteBase
from firstcause.api.remote.connection import run_path
from firstcause.api.surface.proving import OnProgress, Proving
from firstcause.eventstore.queries import checked
from firstcause.projections.proof.views import (
    EraseRequest,
    Erasure,
    ExportQuery,
    Justified,
    Rebuilt,
    Restored,
    Seal,
    SealQuery,
    Verification,
)
from firstcause.projections.run.views import RunSummary


class RemoteProving(RemoteBase, Proving):
    def verify_steps(self, seal: Seal | None = None) -> Iterator[Verification]:
        body = {"seal": seal and seal.model_dump(mode="json"), "progress": True}
        with self.server.stream("POST", "/v1/verify", body=body) as reply:
            yield from map(Verification.model_validate_json, _lines(reply.iter_bytes()))

    def seal(self, *run_ids: str) -> Seal:
        body = checked(SealQuery, run_ids=list(run_ids)).model_dump()
        return Seal.model_validate(self.server.post("/v1/seal", body, timeout_s=None))

    def rebuild(self, on_progress: OnProgress | None = None) -> Rebuilt:
        return Rebuilt.model_validate(self.server.post("/v1/rebuild", {}, timeout_s=None))

    def export_lines(self, query: ExportQuery) -> Iterator[str]:
        with self.server.stream("POST", "/v1/export", body=query.model_dump(mode="json")) as reply:
            yield from (line.decode() for line in _lines(reply.iter_bytes()))

    def restore(self, run_lines: Iterable[str | bytes]) -> Restored:
        lines = (
            line.encode(errors="backslashreplace") if isinstance(line, str) else line for line in run_lines
        )
        return Restored.model_validate(self.server.post_lines("/v1/restore", lines))

    def adopt(self, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
        return self._justified(run_path(run_id, "/adopt"), reason, actor)

    def hold(self, run_id: str, *, reason: str, actor: str | None = None, lift: bool = False) -> RunSummary:
        return self._justified(run_path(run_id, "/lift-hold" if lift else "/hold"), reason, actor)

    def _justified(self, path: str, reason: str, actor: str | None) -> RunSummary:
        body = checked(Justified, reason=reason, actor=actor).model_dump()
        return RunSummary.model_validate(self.server.post(path, body))

    def erasure(self, request: EraseRequest) -> Erasure:
        body = request.model_dump(mode="json")
        return Erasure.model_validate(self.server.post("/v1/erase", body, timeout_s=None))


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Unlike httpx's own, these keep their endings, and break at nothing but a line feed."""
    line = bytearray()
    for chunk in chunks:
        for part in io.BytesIO(chunk):
            line += part
            if part.endswith(b"\n"):
                yield bytes(line)
                line.clear()
