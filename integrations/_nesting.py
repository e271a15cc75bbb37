"""Makes a child run of an agent that a tool runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from firstcause import CallContext, Paused
from firstcause.recorder.journal import logger

if TYPE_CHECKING:
    from firstcause.integrations._setup import Setup

_UNDER_A_WRITE = (
    "run %r: a sub-agent waits inside the write %r, which cannot run again unasked. Decide the sub-agent's "
    "calls, then record not_applied as the receipt of call %r if all else in that tool is safe to repeat. "
    'Declare it effect="idempotent_write", and new runs go on by themselves.'
)


@dataclass
class Nest:
    """The call whose tool is running. An agent that the tool runs becomes its child run."""

    call: CallContext
    setup: "Setup"
    children: Counter[str] = field(default_factory=Counter)

    def name_for(self, agent: str | None) -> str:
        """The same on each attempt, as long as the tool runs its agents in the same order."""
        name = (agent or "child")[:40]
        self.children[name] += 1
        return f"{name}-{self.children[name]}"


nest: ContextVar[Nest | None] = ContextVar("firstcause_nest", default=None)


@contextmanager
def nested_in(inner: Nest | None) -> Iterator[None]:
    token = nest.set(inner)
    try:
        yield
    except Paused:
        tool = inner.call.held.tools.get(inner.call.tool or "") if inner else None
        if inner and (tool is None or (tool.spec.effect == "write" and not tool.receipt)):
            logger.warning(_UNDER_A_WRITE, inner.call.run_id, inner.call.tool, inner.call.tool_call_id)
        raise
    finally:
        nest.reset(token)
