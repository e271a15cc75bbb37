"""Makes a child run of an agent that a tool runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from firstcause.recorder.adapter.adapter import Adapter
from firstcause.recorder.context import CallContext
from firstcause.recorder.journal import logger
from firstcause.recorder.outcomes import Paused

_UNDER_A_WRITE = (
    "run %r: a sub-agent waits inside the write %r, which cannot run again unasked. Decide the sub-agent's "
    "calls, then record not_applied as the receipt of call %r if all else in that tool is safe to repeat. "
    'Declare it effect="idempotent_write", and new runs go on by themselves.'
)


@dataclass
class ParentCall:
    """The call whose tool is running. An agent that the tool runs becomes its child run."""

    call: CallContext
    adapter: Adapter
    children: Counter[str] = field(default_factory=Counter)

    def name_for(self, agent: str | None) -> str:
        """The same on each attempt, as long as the tool runs its agents in the same order."""
        name = (agent or "child")[:40]
        self.children[name] += 1
        return f"{name}-{self.children[name]}"


_parent: ContextVar[ParentCall | None] = ContextVar("firstcause_parent_call", default=None)


def parent_call() -> ParentCall | None:
    """The guarded call that this code runs inside, if there is one."""
    return _parent.get()


@contextmanager
def inside_call(inner: ParentCall | None) -> Iterator[None]:
    """Around a tool, so that its agents become child runs. With None, around an agent's own loop."""
    token = _parent.set(inner)
    try:
        yield
    except Paused:
        tool = inner.call.held.tools.get(inner.call.tool or "") if inner else None
        if inner and (tool is None or (tool.spec.effect == "write" and not tool.receipt)):
            logger.warning(_UNDER_A_WRITE, inner.call.run_id, inner.call.tool, inner.call.tool_call_id)
        raise
    finally:
        _parent.reset(token)
