"""Keeps code that is being replayed from every store but the replay's own."""

from contextvars import ContextVar

from firstcause.eventstore.errors import Refused

confined_to: ContextVar[object | None] = ContextVar("firstcause_confined_to", default=None)
"""The one database that code in this context may use."""


def check_reachable(target: object) -> None:
    allowed = confined_to.get()
    if allowed is not None and allowed is not target:
        raise Refused("forbidden", "code that is being replayed cannot use a real store: use run.store")
