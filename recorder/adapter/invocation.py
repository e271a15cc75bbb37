"""What one call of a framework's agent brings to a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firstcause.recorder.adapter.run_log import RunLog
from firstcause.recorder.tools import Tool


@dataclass
class Invocation:
    """A message starts a run or a turn, and decisions answer a pause. With neither, the run goes on."""

    agent: str | None = None
    tools: list[Tool] = field(default_factory=list)
    system: str | None = None
    message: Any = None
    message_id: str | None = None
    implied_id: Callable[[RunLog], str | None] = lambda _: None
    """For a message that was given no id."""
    earlier: list[Any] = field(default_factory=list)
    """Kept only if this call starts the run."""
    with_message: list[dict[str, Any]] = field(default_factory=list)
    """Events to store with the message, if that is new."""
    decisions: Callable[[RunLog], list[dict[str, Any]]] = lambda _: []
    """Each has `tool_call_id`, `step` and `decision`, and may have `actor`, `reason` and `result`."""
    with_decisions: list[dict[str, Any]] = field(default_factory=list)
    """Events to store with the decisions, if those are new. `RunLog.sent` reads them."""
    known_log: RunLog | None = None
    """An earlier reading of the run, so that only what has been added since is read."""
