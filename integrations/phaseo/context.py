"""A run's context in the log. Each event holds only what changed, so a context that grows stays linear."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from firstcause import Refused, Run, Unavailable
from firstcause.adapter import RunLog, json_safe

CONTEXT = "x.phaseo.context"
LIVE: Any = object()
"""Stands for a context that is not JSON, such as one that holds a connection, and so is not in the log."""


def context_in(log: RunLog) -> Any:
    context, as_of = None, {0: None}
    for event in log.sent(CONTEXT):
        base = as_of[event.data["after"]] if "after" in event.data else context
        context = as_of[event.seq] = _changed(base, json_safe(event.data))
    return context


def events_for(context: Any, log: RunLog) -> list[dict[str, Any]]:
    """For a context that comes with a message or a decision. A worker may yet change the one in `log`."""
    if context is None or (now := _as_logged(context)) == (logged := context_in(log)):
        return []
    after = max((event.seq for event in log.sent(CONTEXT)), default=0)
    return [{"type": CONTEXT, "data": _change(logged, now) | {"after": after}}]


class ContextLog:
    def __init__(self, run: Run, log: RunLog) -> None:
        self._run, self._logged = run, context_in(log)
        self._current: Any = None
        self._lock = threading.RLock()

    def keep(self, context: Any) -> None:
        with self._lock:
            self._current, now = context, _as_logged(context)
            if now != self._logged:
                self._run.append([{"type": CONTEXT, "data": _change(self._logged, now)}])
                self._logged = now

    @contextmanager
    def kept_afterwards(self) -> Iterator[None]:
        """Around a tool, which may change the context in place. Its outcome must not be lost over this."""
        try:
            yield
        finally:
            with self._lock, suppress(Refused, Unavailable):
                self.keep(self._current)


def _as_logged(context: Any) -> Any:
    with suppress(Refused, RuntimeError):  # it is too large, or a parallel tool is changing it
        copy = json_safe(context)
        return copy if copy == context else LIVE
    return LIVE


def _change(old: Any, new: Any) -> dict[str, Any]:
    if new is LIVE:
        return {"live": True}
    if isinstance(old, list) and isinstance(new, list) and new[: len(old)] == old:
        return {"add": new[len(old) :]}
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys():
        changed = [key for key in new if new[key] != old.get(key, LIVE)]
        inner = [key for key in changed if isinstance(new[key], list | dict)]
        # A plain value stays directly under its name, by which masking knows a secret.
        plain = {key: new[key] for key in changed if not isinstance(new[key], list | dict)}
        return {"set": plain, "in": {key: _change(old.get(key), new[key]) for key in inner}}
    return {"is": new}


def _changed(old: Any, change: dict[str, Any]) -> Any:
    if "add" in change:
        return old + change["add"]
    if "in" in change:
        inner = {key: _changed(old.get(key), each) for key, each in change["in"].items()}
        return old | change["set"] | inner
    return change.get("is", LIVE)
