"""Verifying, sealing, exporting, restoring and erasing."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from firstcause.api.surface.log import Log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import checked
from firstcause.projections.proof.seals import parse_seal
from firstcause.projections.proof.views import (
    EraseRequest,
    Erasure,
    ExportQuery,
    Rebuilt,
    Restored,
    Seal,
    Verification,
)
from firstcause.projections.run.views import RunSummary

SealOrPath = Seal | str | os.PathLike[str]
OnProgress = Callable[[int, int | None], None]
"""Gets how much is done and, if known, how much there is."""


class Proving(Log):
    @abstractmethod
    def verify_steps(self, seal: Seal | None = None) -> Iterator[Verification]:
        """Reports of progress, and last the result."""

    def verify(self, seal: SealOrPath | None = None, on_progress: OnProgress | None = None) -> Verification:
        """Rechecks every chain, body and projection, and with a seal, that no sealed history has changed."""
        for step in self.verify_steps(None if seal is None else load_seal(seal)):
            if on_progress:
                on_progress(step.events, step.total_events)
        return step

    @abstractmethod
    def seal(self, *run_ids: str) -> Seal:
        """Where these runs, or all, end now. Keep it where the database's admins cannot change it."""

    @abstractmethod
    def rebuild(self, on_progress: OnProgress | None = None) -> Rebuilt:
        """Makes the stored projections again from the log, run by run. Writers may go on meanwhile."""

    @abstractmethod
    def export_lines(self, query: ExportQuery) -> Iterator[str]: ...

    def export(self, *run_ids: str, **more: Any) -> Iterator[str]:
        """The lines of an export, lazily and with their endings. `more` takes `ExportQuery`'s fields."""
        return self.export_lines(checked(ExportQuery, run_ids=list(run_ids), **more))

    @abstractmethod
    def restore(self, run_lines: Iterable[str | bytes]) -> Restored:
        """Stores one exported run, all or none of it, with its hashes. `import` does this for a file."""

    @abstractmethod
    def adopt(self, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
        """Lets a restored run be resumed here. Do it only once the original is known to have stopped."""

    @abstractmethod
    def erasure(self, request: EraseRequest) -> Erasure: ...

    def erase(self, run_id: str | None = None, *, reason: str, **more: Any) -> Erasure:
        """Removes a run's and its descendants' content, for good. `more` takes `EraseRequest`'s fields."""
        return self.erasure(checked(EraseRequest, run_id=run_id, reason=reason, **more))

    @abstractmethod
    def hold(self, run_id: str, *, reason: str, actor: str | None = None, lift: bool = False) -> RunSummary:
        """Places or lifts a legal hold, which spares the run and its descendants from every erasure."""


def load_seal(seal: SealOrPath) -> Seal:
    if isinstance(seal, Seal):
        return seal
    try:
        return parse_seal(Path(seal).read_bytes())
    except OSError as error:
        raise Refused(
            "invalid_request", f"the seal {str(seal)[:200]} cannot be read: {error.strerror}"
        ) from None
