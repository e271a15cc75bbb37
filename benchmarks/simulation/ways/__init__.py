"""The ways to run an agent. Each module has `work(world, job)`, which returns the final text.

`work` raises `Waits` where its framework pauses in its own way, and lets all else through.
A way whose messages are queued in the store also has `send(world, job)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.simulation.scenario import Scenario
from firstcause import Store

_FRAMEWORKS = ("phaseo", "openai_agents", "pydantic_ai", "langgraph", "langchain")
MIX = (*["plain"] * 9, *["worker"] * 3, *["plain_async"] * 3, *_FRAMEWORKS)
MOST_STEPS = 200
NEED_NEW_CALL_IDS = ("openai_agents",)
"""The SDK itself refuses a reply that uses an id again."""


@dataclass(frozen=True)
class Job:
    """A message, or decisions in the framework's own way. With neither, it is to go on from the log."""

    turn: int
    text: str | None = None
    message_id: str | None = None
    approved: dict[str, bool] = field(default_factory=dict)
    """By call id."""
    verdicts: dict[str, str] = field(default_factory=dict)
    """The same by label, for the ledger."""
    saved: Any = None
    """What the framework gave when it paused."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def identified(self):
        return {"message_id": self.message_id} if self.message_id else {}


class Waits(Exception):
    def __init__(self, saved):
        self.saved = saved


@dataclass(frozen=True)
class World:
    scenario: Scenario
    store: Store
    answer: Callable
