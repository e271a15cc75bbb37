"""Classifying an error."""

from pydantic import AliasChoices, Field

from firstcause.api.http.routing import Reader, new_router
from firstcause.eventstore.events import Attempt, Name
from firstcause.eventstore.signals import Classification, Effect, Frozen, Origin, Signal
from firstcause.projections import classification

router = new_router("causes")


class Failure(Frozen):
    error: Signal = Field(validation_alias=AliasChoices("error", "signal"))
    effect: Effect = "read"
    origin: Origin = "tool"
    failures: Attempt = Field(default=1, description="How often the call has failed, this time included.")
    operation_id: Name | None = None
    tool: Name | None = None


@router.post("/v1/classify")
def classify(caller: Reader, body: Failure) -> Classification:
    """What kind of error this is and what is safe to do next, by the server's policy. Stores nothing."""
    return classification.classify(**dict(body), policy=caller.store.policy)
