"""Holding a run."""

from pydantic import StrictInt

from firstcause.api.http.routes.appending import Events
from firstcause.api.http.routing import PathName, Writer, new_router
from firstcause.eventstore.events import Name
from firstcause.eventstore.signals import Frozen
from firstcause.projections.run.views import Heartbeats, Lease
from firstcause.recorder.store import LEASE_S, Claim, Hold, LeaseSeconds

router = new_router("leases")


class Start(Hold):
    events: Events


class Release(Frozen):
    epoch: StrictInt


class Heartbeat(Release):
    lease_s: LeaseSeconds = LEASE_S


class ManyHeartbeats(Frozen):
    epochs: dict[Name, StrictInt]
    lease_s: LeaseSeconds | None = None


class Released(Frozen):
    run_id: str


@router.post("/runs/{run_id}/heartbeat")
def heartbeat(caller: Writer, run_id: PathName, body: Heartbeat) -> Lease:
    """Extends the lease. Refuses with `stale_epoch` once the run is another worker's."""
    return caller.store.heartbeat(run_id, body.epoch, body.lease_s)


@router.post("/heartbeats")
def heartbeats(caller: Writer, body: ManyHeartbeats) -> Heartbeats:
    """Says which of a worker's runs are cancelled or lost. With `lease_s`, extends their leases."""
    return caller.store.heartbeats(body.epochs, body.lease_s)


@router.post("/runs/{run_id}/start")
def start(caller: Writer, run_id: PathName, body: Start) -> Lease:
    """Starts a guarded run with these events and holds it, at epoch 1."""
    return caller.begin(run_id, body.events, body)


@router.post("/runs/{run_id}/resume")
def resume(caller: Writer, run_id: PathName, body: Claim) -> Lease:
    """Holds the run at a new epoch. Only an admin may send `decisions` with it."""
    return caller.claim(run_id, body)


@router.post("/runs/{run_id}/release")
def release(caller: Writer, run_id: PathName, body: Release) -> Released:
    """Lets go of the run. Does nothing if it has become another worker's."""
    caller.store.release(run_id, body.epoch)
    return Released(run_id=run_id)
