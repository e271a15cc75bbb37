"""What a person can tell a run."""

from typing import Annotated, Any, Literal

from firstcause.api.access.caller import Caller
from firstcause.api.http.routing import PathName, may, new_router
from firstcause.eventstore.events import Attempt, Count, ErrorReclassifiedData, Name, RunReopenedData
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import Event
from firstcause.recorder.store import Decision

router = new_router("people")

Intervening = Annotated[Caller, may("intervene")]


class Receipt(Frozen):
    tool_call_id: Name
    outcome: Literal["applied", "not_applied"]
    step: Count | None = None
    attempt: Attempt | None = None
    result: Any = None
    actor: Name | None = None
    reason: str | None = None


class Cancellation(Frozen):
    reason: str = "user"
    actor: Name | None = None


class Correction(ErrorReclassifiedData):
    event_id: Name


@router.post("/runs/{run_id}/decide")
def decide(caller: Annotated[Caller, may("decide")], run_id: PathName, body: Decision) -> Event:
    """Approves, rejects or answers one call. The same decision again changes nothing."""
    return caller.append(run_id, [body.event])[0]


@router.post("/runs/{run_id}/receipt")
def record_receipt(caller: Intervening, run_id: PathName, body: Receipt) -> Event:
    """Settles a write of unknown outcome by what a person found at the service."""
    return caller.shown(caller.store.receipt(run_id, **_signed(caller, body)))


@router.post("/runs/{run_id}/cancel")
def cancel(caller: Intervening, run_id: PathName, body: Cancellation) -> Event:
    """Stops the run and the open runs below it, and voids the approvals that no attempt has used."""
    return caller.shown(caller.store.cancel(run_id, **_signed(caller, body)))


@router.post("/runs/{run_id}/reopen")
def reopen(caller: Intervening, run_id: PathName, body: RunReopenedData) -> Event:
    """Lets a cancelled or failed run go on. It runs nothing."""
    return caller.shown(caller.store.reopen(run_id, **_signed(caller, body)))


@router.post("/runs/{run_id}/reclassify")
def reclassify(caller: Intervening, run_id: PathName, body: Correction) -> Event:
    """Corrects an error's classification. It never settles an unknown outcome."""
    return caller.shown(caller.store.reclassify(run_id, **_signed(caller, body)))


def _signed(caller: Caller, body: Receipt | Cancellation | RunReopenedData | Correction) -> dict[str, Any]:
    return {**dict(body), "actor": body.actor or caller.token.name}
