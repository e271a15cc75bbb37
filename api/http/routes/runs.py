"""Two routes whose body or answer is not quite that of their operation."""

from typing import Any

from firstcause.api.http.requests import request_model
from firstcause.api.http.routing import PathName, Permitted, new_router, serves
from firstcause.api.operations import operation_of
from firstcause.api.store import Store
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import Event
from firstcause.recorder.store import Decision

router = new_router()

_Release: Any = request_model(operation_of(Store.release))


class Released(Frozen):
    run_id: str


@serves(router, Store.release)
def release(caller: Permitted, run_id: PathName, body: _Release) -> Released:
    caller.store.release(run_id, body.epoch)
    return Released(run_id=run_id)


@serves(router, Store.decide)
def decide(caller: Permitted, run_id: PathName, body: Decision) -> Event:
    """Approves, rejects or answers one call. The same decision again changes nothing."""
    # The body tells a `result` that is null from one that is missing, which the method cannot.
    return caller.append(run_id, [body.event])[0]
